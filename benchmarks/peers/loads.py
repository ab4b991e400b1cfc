"""The three loads, and one run of a scheduler on one of them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import click

from benchmarks.peers.systems import QUEUES, Group, System
from benchmarks.speed import clusters
from benchmarks.speed.checks import check_placement, watching_binds
from benchmarks.speed.contestants import cpu_seconds, peak_memory_mib
from benchmarks.speed.figures import Figures
from benchmarks.speed.stage import create
from moorage.adapters.testing import PodBuilder
from tests.support.kube import Kube, KubeError

RATE, LAST, CPU = "pods/s", "last bind, s", "CPU, ms a pod"
GROUP_SIZE = 20
GPUS_PER_NODE = 8
# In the turnover, so many GPUs are free at the start, and each bind frees another.
FREE_GPUS = 80


class Load(NamedTuple):
    """What is in the cluster when a scheduler starts.

    Attributes:
        waiting: The groups of pods that wait.
        running: Each group of pods that run, with a node for each.
        binds: The run ends with so many binds.
    """

    nodes: int
    waiting: list[Group]
    running: list[tuple[Group, list[str]]]
    binds: int

    @property
    def has_gangs(self) -> bool:
        return self.waiting[0].minimum > 1


def _groups(prefix: str, pods: Iterator[PodBuilder], minimum: int = 1) -> list[Group]:
    return [Group(f"{prefix}-{at:03}", QUEUES[at % len(QUEUES)], pod.grace(0), minimum) for at, pod in enumerate(pods)]


def plain(nodes: int, groups: int) -> Load:
    """Each pod can start by itself. They come in groups, as a Deployment's do, which spares the peers work."""
    return Load(nodes, _groups("work", clusters.pods(groups)), [], groups * GROUP_SIZE)


def gangs(nodes: int, groups: int) -> Load:
    return Load(nodes, _groups("work", clusters.pods(groups), GROUP_SIZE), [], groups * GROUP_SIZE)


def turnover(nodes: int, groups: int) -> Load:
    """The GPUs are all but full, and as many pods wait as run."""
    pod = PodBuilder("").requests(cpu=4, memory="16Gi", gpus=1).tolerates(clusters.GPU)
    seats = [clusters.node_name(index) for index in range(0, nodes, 4) for _ in range(GPUS_PER_NODE)][FREE_GPUS:]
    count = len(seats) // GROUP_SIZE
    running = [
        (group, seats[at * GROUP_SIZE : (at + 1) * GROUP_SIZE])
        for at, group in enumerate(_groups("old", iter([pod] * count)))
    ]
    return Load(nodes, _groups("work", iter([pod] * count)), running, count * GROUP_SIZE // 2)


LOADS: dict[str, Callable[[int, int], Load]] = {each.__name__: each for each in (plain, gangs, turnover)}


async def fill(system: System, load: Load, kube: Kube) -> None:
    await system.install(kube)
    everything = [*load.running, *((group, [""] * GROUP_SIZE) for group in load.waiting)]
    members = [(group, nodes, *system.group(group)) for group, nodes in everything]
    await create(kube, (each for _, _, objects, _ in members for each in objects))
    named = (
        (pod.named(f"{group.name}-{at}"), node) for group, nodes, _, pod in members for at, node in enumerate(nodes)
    )
    await create(kube, (pod.on(node) if node else pod for pod, node in named))


async def run(copy, contestant: Callable, load: Load, patience: float) -> Figures:
    """A scheduler that has not finished within `patience` seconds is judged by what it has bound until then."""
    async with copy() as (plane, kube), watching_binds(kube) as watch:
        began, times = time.monotonic(), dict[str, float]()
        async with contestant(plane) as processes:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await _follow(kube, watch, load, times)
            ended = time.monotonic()
            cpu, memory = (sum(map(measure, processes)) for measure in (cpu_seconds, peak_memory_mib))
            if len(times) < 2:
                raise click.ClickException(f"nothing was bound in {patience:g} s")
            if len(times) == load.binds and not load.running:
                await check_placement(kube, prefix="work-")
        first = min(times.values())
        last = max(times.values()) if len(times) == load.binds else ended
        return {
            RATE: (len(times) - 1) / (last - first),
            "first bind, s": first - began,
            LAST: last - began,
            CPU: 1000 * cpu / len(times),
            "peak memory, MiB": memory,
            "bound, %": 100 * len(times) / load.binds,
        }


async def _follow(kube: Kube, watch, load: Load, times: dict[str, float]) -> None:
    """Note each bind, and end a running pod for it if there is any. As a kubelet would, remove what is terminating."""
    running = deque(f"{group.name}-{at}" for group, nodes in load.running for at in range(len(nodes)))

    async def remove(name: str) -> None:
        with suppress(KubeError):
            await kube.request("DELETE", f"/api/v1/namespaces/default/pods/{name}", {"gracePeriodSeconds": 0})

    async with asyncio.TaskGroup() as tasks:
        while len(times) < load.binds:
            change = await anext(watch)
            metadata = change.object.metadata
            if change.type == "MODIFIED" and metadata.deletion_timestamp:
                tasks.create_task(remove(metadata.name))
            elif change.type == "ADDED" and metadata.name.startswith("work-"):
                times[metadata.name] = time.monotonic()
                if running:
                    tasks.create_task(remove(running.popleft()))
