"""Leaves Moorage alone with a backlog that cannot run."""

import asyncio
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.speed.checks import events_arrived
from benchmarks.speed.clusters import unplaceable_pods
from benchmarks.speed.contestants import cpu_seconds, moorage
from benchmarks.speed.figures import Figures, Rounds
from benchmarks.speed.stage import create, staged
from moorage.adapters.stores.sqlite import SqliteStore
from tests.support.kube import Kube

SECONDS = 30
SETTLING_SECONDS = 10
CPU, WRITES, RECORDS = "percent of a core", "writes but to the Lease", "records logged"
_WRITING = ("POST", "PUT", "PATCH", "APPLY", "DELETE", "DELETECOLLECTION")


async def rest(node_count: int, pod_count: int, rounds: int) -> Figures:
    results = Rounds(f"Idle with {pod_count:,} unplaceable pods")
    async with (
        staged(node_count, lambda kube: create(kube, unplaceable_pods(pod_count))) as copy,
        copy() as (plane, kube),
        moorage(plane, kube) as process,
    ):
        await events_arrived(kube, pod_count)
        await asyncio.sleep(SETTLING_SECONDS)
        writes, records = await _writes(kube), _records(plane.directory / "data")
        for _ in range(rounds):
            began, cpu = time.monotonic(), cpu_seconds(process)
            await asyncio.sleep(SECONDS)
            results.add("Moorage", {CPU: 100 * (cpu_seconds(process) - cpu) / (time.monotonic() - began)})
        totals = {WRITES: await _writes(kube) - writes, RECORDS: _records(plane.directory / "data") - records}
    return results.medians()["Moorage"] | totals


async def _writes(kube: Kube) -> float:
    """As the API server counts them, whoever sent them."""
    async with kube.session.get("/metrics") as response:
        lines = [line for line in (await response.text()).splitlines() if line.startswith("apiserver_request_total{")]
    samples = (sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples)
    return sum(
        each.value for each in samples if each.labels["verb"] in _WRITING and each.labels["resource"] != "leases"
    )


def _records(data_dir: Path) -> int:
    with SqliteStore.for_reading(data_dir) as store:
        return max(record.seq for record in store.records(after=0))
