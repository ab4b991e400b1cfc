"""Admits a backlog of suspended Jobs with Moorage, then makes the same writes with a bare loop.

Run it as `python -m benchmarks.admission`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import re
import statistics
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil
import yaml

from benchmarks.speed.checks import sightings, watching
from benchmarks.speed.contestants import moorage_running
from benchmarks.speed.stage import PATIENCE_SECONDS, RBAC
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.core.api import Admit
from tests.support.control_plane import ControlPlane
from tests.support.kube import Kube, administering, collection
from tests.support.kueue import VERSION, flavor, group, queue
from tests.support.programs import find_programs
from tests.support.webhook import install_kueue_crds

BARE_JOBS_AT_ONCE = 64
QUEUES = 20
TARGET = 0.6

JOBS = collection("batch/v1", "Job", "default")
WORKLOADS = collection(VERSION, "Workload", "default")
EVENTS = collection("v1", "Event", "default")
SET_BY_THE_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


@dataclass
class Run:
    jobs_per_second: float
    # By verb and resource, as the API server counted them.
    writes: Counter
    # For each job, by name: its Workload, itself as it was resumed, and its Event.
    written: dict[str, tuple[dict, dict, dict]]
    cpu_ms_per_job: float | None = None


def backlog(count: int) -> list:
    """Every job has two pods, and all fit their quota and the nodes."""
    nodes = [NodeBuilder(f"node-{index:04}").allocatable(cpu=64).label("for", "batch") for index in range(count // 10)]
    tolerant = flavor("batch", nodeLabels={"for": "batch"}, tolerations=[{"key": "batch", "operator": "Exists"}])
    queues = [queue(f"q{index}", groups=[group(batch=count)], cohort=f"c{index % 4}") for index in range(QUEUES)]
    jobs = [
        JobBuilder(f"job-{index:05}").parallelism(2).requests(cpu=1 + index % 3).queue(f"q{index % QUEUES}")
        for index in range(count)
    ]
    return [nodes, tolerant, queues, jobs]


@asynccontextmanager
async def prepared(count: int):
    with TemporaryDirectory() as directory, ControlPlane(find_programs(), Path(directory)) as plane:
        async with administering(plane) as kube, asyncio.timeout(PATIENCE_SECONDS):
            await kube.create(yaml.safe_load_all(RBAC.read_text()))
            await install_kueue_crds(kube)
            await kube.create(backlog(count), at_once=32)
            await asyncio.sleep(2)
            yield plane, kube


@asynccontextmanager
async def timed(kube: Kube, count: int):
    """Give a task that says when the last job has been resumed and has its Event."""
    async with watching(kube, JOBS) as jobs, watching(kube, EVENTS, "reason=Started") as events:

        async def last() -> float:
            resumed, told = await asyncio.gather(sightings(jobs, count, "MODIFIED"), sightings(events, count))
            return max(*resumed.values(), *told.values())

        yield asyncio.create_task(last())


async def with_moorage(count: int) -> Run:
    async with (
        prepared(count) as (plane, kube),
        timed(kube, count) as ending,
        moorage_running(plane, "--serve", "kueue") as process,
    ):
        ended = await ending + time.time() - time.monotonic()
        cpu = 1000 * sum(psutil.Process(process.pid).cpu_times()[:2]) / count
        rate = count / (ended - listed_at(plane.directory / "data"))
        return Run(rate, await writes_counted(kube, count), await what_was_written(kube), cpu)


def listed_at(data_dir: Path) -> float:
    """Return the time of the last record before its first decision."""
    with SqliteStore.for_reading(data_dir) as store:
        pairs = pairwise(store.records(after=0))
        return next(before.time for before, record in pairs if isinstance(record.event, Admit))


async def with_bare_loop(model: Run) -> Run:
    count = len(model.written)
    async with prepared(count) as (_, kube), timed(kube, count) as ending:
        jobs = (await kube.request("GET", JOBS))["items"]
        writes = iter([for_this_cluster(job, *model.written[job["metadata"]["name"]]) for job in jobs])

        async def write_some() -> None:
            for workload, status, job, event in writes:
                await kube.request("POST", WORKLOADS, workload)
                path = f"{WORKLOADS}/{workload['metadata']['name']}/status"
                await kube.request("PATCH", path, status, "application/json-patch+json")
                await kube.request("PUT", f"{JOBS}/{job['metadata']['name']}", job)
                await kube.request("POST", EVENTS, event)

        began = time.monotonic()
        await asyncio.gather(*(write_some() for _ in range(BARE_JOBS_AT_ONCE)))
        return Run(count / (await ending - began), await writes_counted(kube, count), await what_was_written(kube))


def for_this_cluster(job: dict, workload: dict, resumed: dict, event: dict) -> tuple[dict, list, dict, dict]:
    """Return the four bodies. The job keeps what this API server gave it, such as its uid and its selector."""

    def fresh(each: dict) -> dict:
        metadata = {key: value for key, value in each["metadata"].items() if key not in SET_BY_THE_SERVER}
        return {key: value for key, value in each.items() if key != "status"} | {"metadata": metadata}

    job["metadata"].pop("managedFields")
    job["metadata"]["annotations"] = resumed["metadata"]["annotations"]
    job["spec"]["template"]["spec"], job["spec"]["suspend"] = resumed["spec"]["template"]["spec"], False
    return fresh(workload), [{"op": "add", "path": "/status", "value": workload["status"]}], job, fresh(event)


async def what_was_written(kube: Kube) -> dict[str, tuple[dict, dict, dict]]:
    workloads, jobs, events = [(await kube.request("GET", path))["items"] for path in (WORKLOADS, JOBS, EVENTS)]
    admitted = {each["metadata"]["ownerReferences"][0]["name"]: each for each in workloads if is_admitted(each)}
    told = {each["involvedObject"]["name"]: each for each in events if each["reason"] == "Started"}
    written = {}
    for job in jobs:
        name = job["metadata"]["name"]
        if job["spec"]["suspend"] or name not in admitted or name not in told:
            raise click.ClickException(f"{name} is still suspended, or lacks its admitted Workload or its Event")
        written[name] = admitted[name], job, told[name]
    return written


def is_admitted(workload: dict) -> bool:
    conditions = workload.get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == ("Admitted", "True") for each in conditions)


async def writes_counted(kube: Kube, count: int) -> Counter:
    """Leave out the creation of the backlog."""
    async with kube.session.get("/metrics") as response:
        samples = re.findall(r"^apiserver_request_total\{(.*)\} (\d+)$", await response.text(), re.MULTILINE)
    writes = Counter({"POST jobs": -count})
    for text, number in samples:
        labels = dict(re.findall(r'(\w+)="([^"]*)"', text))
        if labels["verb"] in ("POST", "PUT", "PATCH") and labels["resource"] in ("jobs", "workloads", "events"):
            writes[f"{labels['verb']} {labels['resource']}"] += int(number)
    return +writes


@click.command()
@click.option("--jobs", "count", default=1000, show_default=True, type=click.IntRange(min=10))
@click.option("--rounds", default=1, show_default=True, help="Figures are medians over the rounds.")
def main(count: int, rounds: int) -> None:
    ours, bare = [], []
    for _ in range(rounds):
        ours.append(asyncio.run(with_moorage(count)))
        bare.append(asyncio.run(with_bare_loop(ours[-1])))
        if (bare[-1].writes - ours[-1].writes).total() > count // 100:
            raise click.ClickException(f"Moorage wrote {ours[-1].writes}, and the bare loop {bare[-1].writes}")
        for name, run in (("Moorage", ours[-1]), ("bare loop", bare[-1])):
            click.echo(f"{name}: {run.jobs_per_second:.0f} jobs/s, by {dict(sorted(run.writes.items()))}", err=True)
    rate, limit = (statistics.median(run.jobs_per_second for run in runs) for runs in (ours, bare))
    click.echo(
        f"Moorage:   {rate:.0f} jobs/s, {statistics.median(run.cpu_ms_per_job for run in ours):.1f} ms of CPU a job"
    )
    click.echo(f"Bare loop: {limit:.0f} jobs/s")
    click.echo(f"Rate: {rate / limit:.0%} of the bare loop's (target: at least {TARGET:.0%})")
    sys.exit(rate / limit < TARGET)


if __name__ == "__main__":
    main()
