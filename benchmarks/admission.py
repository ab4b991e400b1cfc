"""Admits a backlog of suspended Jobs with Moorage and with a real Kueue, and makes Moorage's writes with a bare loop.

Run it as `python -m benchmarks.admission`. Kueue takes part if KUEUE names its binary and KUEUE_CRDS the folder of its
CRDs. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import compileall
import importlib.util
import os
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import click

from benchmarks.speed.checks import sightings, watching
from benchmarks.speed.contestants import cpu_seconds, moorage_running
from benchmarks.speed.stage import copies_of, create
from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.core.model.quantity import parse_thousandths
from tests.support.control_plane import ControlPlane, free_port
from tests.support.kube import Kube, collection, eventually
from tests.support.kueue import VERSION, flavor, group, queue
from tests.support.real_kueue import are_active, install_kueue, kueue_running
from tests.support.webhook import attempt, install_kueue_crds

BARE_JOBS_AT_ONCE = 64
QUEUES = 20
NODE_LABELS = {"for": "batch"}
# As in Kueue's own manifests. With no such setting it has one worker for each kind.
KUEUE_WORKERS = {
    "Job.batch": 5,
    "Workload.kueue.x-k8s.io": 10,
    "LocalQueue.kueue.x-k8s.io": 5,
    "ClusterQueue.kueue.x-k8s.io": 5,
}
KUEUE_SETTINGS = {"controller": {"groupKindConcurrency": KUEUE_WORKERS}, "clientConnection": {"qps": -1}}

JOBS = collection("batch/v1", "Job", "default")
WORKLOADS = collection(VERSION, "Workload", "default")
EVENTS = collection("v1", "Event", "default")
QUEUE_PATHS = (collection(VERSION, "ClusterQueue"), collection(VERSION, "LocalQueue"))
SET_BY_THE_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


@dataclass
class Run:
    """One contestant's figures. Times are seconds from its start, and `cpu` is its CPU seconds by the `last` job."""

    first: float
    last: float
    cpu: float
    # Once the Events and the queues' statuses have been written too.
    cpu_in_all: float
    # By verb and resource, as the API server counted them.
    writes: Counter
    # For each job, by name: its Workload, itself as it was resumed, and its Event if it has one.
    written: dict[str, tuple[dict, dict, dict | None]]


async def fill(count: int, with_kueue: bool, plane: ControlPlane, kube: Kube) -> None:
    """Every job has two pods, and all fit their quota and the nodes."""
    port = free_port()
    await (install_kueue(kube, port) if with_kueue else install_kueue_crds(kube))
    nodes = [NodeBuilder(f"node-{index:04}").allocatable(cpu=64).label("for", "batch") for index in range(count // 10)]
    tolerant = flavor("batch", nodeLabels=NODE_LABELS, tolerations=[{"key": "batch", "operator": "Exists"}])
    queues = [queue(f"q{index}", groups=[group(batch=count)], cohort=f"c{index % 4}") for index in range(QUEUES)]
    await kube.create(nodes, tolerant, queues, at_once=8)
    if with_kueue:
        # Its very first start makes certificates, which must not count against it.
        with kueue_running(plane, port):
            await eventually(lambda: are_active(kube, "LocalQueue"), seconds=180, every=0.5)
    jobs = (
        JobBuilder(f"job-{index:05}").parallelism(2).requests(cpu=1 + index % 3).queue(f"q{index % QUEUES}")
        for index in range(count)
    )
    await create(kube, jobs)


@asynccontextmanager
async def warmed(copy: Callable):
    """The API server sets a custom kind up at the first request for it, and that must not count against anybody."""
    async with copy() as (plane, kube):
        served = await eventually(lambda: attempt(kube.request("GET", f"/apis/{VERSION}")))
        kinds = [f"/apis/{VERSION}/{each['name']}" for each in served["resources"] if "/" not in each["name"]]
        for path in (JOBS, *kinds):
            probe = partial(kube.request, "GET", path, resourceVersion="0", fieldSelector="metadata.name=none")
            await eventually(lambda probe=probe: attempt(probe()))
        yield plane, kube


def moorage(plane: ControlPlane):
    return moorage_running(plane, "--serve", "kueue")


@asynccontextmanager
async def kueue(plane: ControlPlane):
    with kueue_running(plane, free_port(), **KUEUE_SETTINGS) as process:
        yield process


async def with_controller(controller: Callable, copy: Callable, count: int) -> Run:
    async with warmed(copy) as (plane, kube), watching(kube, JOBS) as jobs:
        began = time.monotonic()
        async with controller(plane) as process:
            resumed = (await sightings(jobs, count, "MODIFIED")).values()
            cpu = cpu_seconds(process)
            await settled(kube, count)
            cpu_in_all = cpu_seconds(process)
            writes, written = await writes_counted(kube), await what_was_written(kube)
    return Run(min(resumed) - began, max(resumed) - began, cpu, cpu_in_all, writes, written)


async def settled(kube: Kube, count: int) -> None:
    """Wait until the queues' statuses count every job, and no more Events come."""

    async def all_are_counted(path: str) -> bool:
        queues = (await kube.request("GET", path))["items"]
        return sum(each.get("status", {}).get("admittedWorkloads", 0) for each in queues) == count

    for path in QUEUE_PATHS:
        await eventually(partial(all_are_counted, path), seconds=120, every=0.5)
    former = None
    while (events := (await kube.request("GET", EVENTS, limit="1"))["metadata"].get("remainingItemCount", 0)) != former:
        former = events
        await asyncio.sleep(1)


async def with_bare_loop(model: Run, copy: Callable) -> Run:
    """It sends the bodies that Moorage sent, in Moorage's order: the Events follow the rest."""
    async with warmed(copy) as (_, kube), watching(kube, JOBS) as jobs:
        listed = (await kube.request("GET", JOBS))["items"]
        bodies = [to_send(job, *model.written[job["metadata"]["name"]]) for job in listed]
        remaining = iter(bodies)

        async def admit_some() -> None:
            for workload, status, job in remaining:
                await kube.request("POST", WORKLOADS, workload)
                path = f"{WORKLOADS}/{workload['metadata']['name']}/status"
                await kube.request("PATCH", path, status, "application/json-patch+json")
                await kube.request("PUT", f"{JOBS}/{job['metadata']['name']}", job)

        began = time.monotonic()
        loops = (admit_some() for _ in range(BARE_JOBS_AT_ONCE))
        resumed = (await asyncio.gather(sightings(jobs, len(listed), "MODIFIED"), *loops))[0].values()
        writes, written = await writes_counted(kube), await what_was_written(kube)
    return Run(min(resumed) - began, max(resumed) - began, 0, 0, writes, written)


def to_send(job: dict, workload: dict, resumed: dict, _: dict | None) -> tuple[dict, list, dict]:
    """Return the bodies of a job's three writes."""
    metadata = {key: value for key, value in workload["metadata"].items() if key not in SET_BY_THE_SERVER}
    created = {key: value for key, value in workload.items() if key != "status"} | {"metadata": metadata}
    job["metadata"].pop("managedFields")
    job["metadata"]["annotations"], job["spec"] = resumed["metadata"]["annotations"], resumed["spec"]
    return created, [{"op": "add", "path": "/status", "value": workload["status"]}], job


async def what_was_written(kube: Kube) -> dict[str, tuple[dict, dict, dict | None]]:
    workloads, jobs, events = [(await kube.request("GET", path))["items"] for path in (WORKLOADS, JOBS, EVENTS)]
    by_job = {each["metadata"]["ownerReferences"][0]["name"]: each for each in workloads}
    told = {each["involvedObject"]["name"]: each for each in events if each["reason"] == "Started"}
    written = {}
    for job in jobs:
        name = job["metadata"]["name"]
        if not (name in by_job and is_admitted(by_job[name], job) and is_resumed(job)):
            raise click.ClickException(f"{name} was not admitted and resumed as it should be: {job} {by_job.get(name)}")
        written[name] = by_job[name], job, told.get(name)
    return written


def is_admitted(workload: dict, job: dict) -> bool:
    """In the job's own queue, and charged for both its pods."""
    status, spec = workload.get("status", {}), job["spec"]["template"]["spec"]
    if not any((each["type"], each["status"]) == ("Admitted", "True") for each in status.get("conditions", ())):
        return False
    (assignment,) = status["admission"]["podSetAssignments"]
    charged, asked = assignment["resourceUsage"]["cpu"], spec["containers"][0]["resources"]["requests"]["cpu"]
    return (
        status["admission"]["clusterQueue"] == job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]
        and assignment["flavors"] == {"cpu": "batch"}
        and parse_thousandths(charged) == 2 * parse_thousandths(asked)
    )


def is_resumed(job: dict) -> bool:
    """In its flavor, and by its only edit, since the first edit is what stops the clock."""
    spec = job["spec"]["template"]["spec"]
    in_flavor = spec.get("nodeSelector") == NODE_LABELS and [each["key"] for each in spec["tolerations"]] == ["batch"]
    return in_flavor and not job["spec"]["suspend"] and job["metadata"]["generation"] == 2


async def writes_counted(kube: Kube) -> Counter:
    async with kube.session.get("/metrics") as response:
        samples = re.findall(r"^apiserver_request_total\{(.*)\} (\d+)$", await response.text(), re.MULTILINE)
    writes, resources = Counter(), ("jobs", "workloads", "events", "clusterqueues", "localqueues")
    for text, number in samples:
        labels = dict(re.findall(r'(\w+)="([^"]*)"', text))
        if labels["verb"] in ("POST", "PUT", "PATCH", "APPLY") and labels["resource"] in resources:
            writes[f"{labels['verb']} {labels['resource']}"] += int(number)
    return writes


def compile_moorage() -> None:
    """As pip does when it installs. A checkout with no bytecode would otherwise be compiled at each start."""
    for package in ("core", "plugins", "integrations", "adapters"):
        compileall.compile_dir(importlib.util.find_spec(f"moorage.{package}").submodule_search_locations[0], quiet=1)


async def race(count: int, rounds: int, with_kueue: bool, with_bare: bool) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {}

    def note(name: str, run: Run) -> Run:
        runs.setdefault(name, []).append(run)
        click.echo(f"{name}: {run.last:.1f} s, {run.cpu:.1f} s of CPU, {dict(sorted(run.writes.items()))}", err=True)
        return run

    async with copies_of(partial(fill, count, with_kueue)) as copy:
        for _ in range(rounds):
            ours = note("Moorage", await with_controller(moorage, copy, count))
            if untold := [name for name, (_, _, event) in ours.written.items() if event is None]:
                raise click.ClickException(f"{len(untold)} jobs, such as {untold[0]}, lack their Event")
            if with_kueue:
                note("Kueue", await with_controller(kueue, copy, count))
            if with_bare:
                note("Bare loop", await with_bare_loop(ours, copy))
    return runs


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, and the least and the most if there are several."""
    extremes = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{unit}{extremes}"


def ratios(above: Sequence[Run], below: Sequence[Run], figure: Callable[[Run], float]) -> str:
    """Each ratio is of two runs in one round, since the machine's speed drifts."""
    return spread([figure(one) / figure(other) for one, other in zip(above, below, strict=True)], "x")


@click.command()
@click.option("--jobs", "count", default=1000, show_default=True, type=click.IntRange(min=10))
@click.option("--rounds", default=1, show_default=True, type=click.IntRange(min=1), help="Figures are their medians.")
@click.option("--bare/--no-bare", default=True, show_default=True, help="Run the bare loop too.")
def main(count: int, rounds: int, bare: bool) -> None:
    if not (with_kueue := bool(os.environ.get("KUEUE") and os.environ.get("KUEUE_CRDS"))):
        click.echo("Kueue takes no part, since KUEUE and KUEUE_CRDS are not both set.", err=True)
    compile_moorage()
    runs = asyncio.run(race(count, rounds, with_kueue, bare))
    for name, each in runs.items():
        first, last = spread([run.first for run in each], " s"), spread([run.last for run in each], " s")
        click.echo(f"{name}: the first job after {first}, and the last after {last}")
        if each[0].cpu:
            cpu, in_all = spread([run.cpu for run in each], " s"), spread([run.cpu_in_all for run in each], " s")
            click.echo(f"{name}: CPU {cpu}, and with the Events and statuses that follow {in_all}")
    ours = runs["Moorage"]
    if theirs := runs.get("Kueue"):
        click.echo(f"Speed, of Kueue's: {ratios(theirs, ours, lambda run: run.last)}")
        click.echo(f"  from the first job to the last: {ratios(theirs, ours, lambda run: run.last - run.first)}")
        click.echo(f"CPU, of Kueue's: {ratios(ours, theirs, lambda run: run.cpu)}")
        click.echo(f"  with Events and statuses: {ratios(ours, theirs, lambda run: run.cpu_in_all)}")
    if bare:
        click.echo(f"Speed, of the bare loop's: {ratios(runs['Bare loop'], ours, lambda run: run.last)}")


if __name__ == "__main__":
    main()
