"""Drains pods that are already waiting when the contestant starts."""

import time
from collections.abc import Callable, Iterable, Mapping

from benchmarks.speed.checks import check_placement, check_told, events_arrived, sightings, watching_binds
from benchmarks.speed.contestants import cpu_seconds, peak_memory_mib
from benchmarks.speed.figures import Figures, Rounds, percentile
from benchmarks.speed.stage import create, staged

RATE, CPU, MEMORY = "pods/s", "CPU, ms a pod", "peak memory, MiB"


async def race(
    title: str, contestants: Mapping[str, Callable], node_count: int, pods: Iterable, rounds: int
) -> dict[str, Figures]:
    results, backlog = Rounds(title), list(pods)
    async with staged(node_count, lambda kube: create(kube, backlog)) as copy:
        for _ in range(rounds):
            for name, contestant in contestants.items():
                results.add(name, await drain(copy, contestant, len(backlog)))
    return results.medians()


async def drain(copy, contestant, pod_count: int, check: Callable = check_placement) -> Figures:
    async with copy() as (plane, kube), watching_binds(kube) as watch:
        began = time.monotonic()
        async with contestant(plane, kube) as process:
            waits = [seen - began for seen in (await sightings(watch, pod_count)).values()]
            figures = {RATE: (pod_count - 1) / (waits[-1] - waits[0])}
            if process is None:
                return figures
            figures |= {CPU: 1000 * cpu_seconds(process) / pod_count, MEMORY: peak_memory_mib(process)}
            figures["first bind, s"] = waits[0]
            figures["median bind, s"] = percentile(waits, 50)
            figures["p99 bind, s"] = percentile(waits, 99)
            figures["last Event, s"] = await events_arrived(kube, pod_count) - began
            figures["CPU with Events, ms a pod"] = 1000 * cpu_seconds(process) / pod_count
            await check_told(kube, pod_count)
            await check(kube)
            return figures
