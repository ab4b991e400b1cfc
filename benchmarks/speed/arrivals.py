"""Pods arrive at a steady rate, and each is timed from its creation to its bind."""

import asyncio
import time
from collections.abc import Callable, Mapping

from benchmarks.speed.checks import check_placement, sightings, watching_binds
from benchmarks.speed.clusters import pod_name, pods
from benchmarks.speed.contestants import cpu_seconds
from benchmarks.speed.figures import Figures, Rounds, percentile
from benchmarks.speed.stage import create, staged
from tests.support.kube import Kube

SECONDS = 20
# These are bound before the clock starts, so that no contestant is timed while it starts up.
WARMING_PODS = 200
MEDIAN, P99 = "median, ms", "p99, ms"


async def race(contestants: Mapping[str, Callable], node_count: int, rate: float, rounds: int) -> dict[str, Figures]:
    results = Rounds(f"{rate:.0f} arrivals a second on {node_count:,} nodes")
    async with staged(node_count, lambda kube: create(kube, pods(WARMING_PODS))) as copy:
        for _ in range(rounds):
            for name, contestant in contestants.items():
                results.add(name, await _latencies(copy, contestant, rate))
    return results.medians()


async def _latencies(copy, contestant, rate: float) -> Figures:
    arriving = [pod.build() for pod in pods(WARMING_PODS + round(rate * SECONDS))][WARMING_PODS:]
    async with copy() as (plane, kube), watching_binds(kube) as watch, contestant(plane, kube) as process:
        await sightings(watch, WARMING_PODS)
        await asyncio.sleep(2)
        cpu_before = cpu_seconds(process)
        created, bound = await asyncio.gather(_create_on_time(kube, arriving, rate), sightings(watch, len(arriving)))
        cpu = 1000 * (cpu_seconds(process) - cpu_before) / len(arriving)
        await check_placement(kube)
    waits = [1000 * (bound[name] - sent) for name, sent in created.items()]
    return {MEDIAN: percentile(waits, 50), P99: percentile(waits, 99), "CPU with Events, ms a pod": cpu}


async def _create_on_time(kube: Kube, manifests: list[dict], rate: float) -> dict[str, float]:
    """Return when each request was sent. None waits for an earlier one's answer."""
    began, sent = time.monotonic(), {}
    async with asyncio.TaskGroup() as requests:
        for index, manifest in enumerate(manifests):
            await asyncio.sleep(began + index / rate - time.monotonic())
            sent[pod_name(WARMING_PODS + index)] = time.monotonic()
            requests.create_task(kube.request("POST", "/api/v1/namespaces/default/pods", manifest))
    return sent
