"""Starts Moorage on the largest cluster that Kubernetes supports, and times how long its event loop stalls."""

import asyncio
import time
from contextlib import asynccontextmanager
from itertools import chain

import aiohttp
import click

from benchmarks.speed.backlog import MEMORY, RATE
from benchmarks.speed.checks import check_told, events_arrived, sightings, watching_binds
from benchmarks.speed.clusters import ZONE, pods, running_pods
from benchmarks.speed.contestants import chart_flags, free_address, moorage_running, peak_memory_mib
from benchmarks.speed.figures import Figures, Rounds
from benchmarks.speed.stage import create, staged
from moorage.adapters.testing import NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder
from tests.support.webhook import printed

STALL = "longest stall, s"
PENDING = 5000
PROBE_SECONDS = 0.05
LEASE = "/apis/coordination.k8s.io/v1/namespaces/moorage-system/leases/moorage"


async def carry(node_count: int, pod_count: int, rounds: int) -> Figures:
    results = Rounds(f"{pod_count:,} pods on {node_count:,} nodes")
    everybody = chain(running_pods(pod_count - PENDING, node_count), pods(PENDING))
    async with staged(node_count, lambda kube: create(kube, everybody)) as copy:
        for _ in range(rounds):
            results.add("Moorage", await _two_lives(copy))
    return results.medians()["Moorage"]


async def _two_lives(copy) -> Figures:
    """The second resumes from the log, stands by until the first one's lease has run out, and takes over."""
    figures, lives = {}, []
    async with copy() as (plane, kube), watching_binds(kube) as watch:
        await kube.create(printed("crds"))
        began = time.monotonic()
        async with _life(plane, kube, lives, term=0):
            first, *_, last = (await sightings(watch, PENDING)).values()
            figures |= {"first bind, s": first - began, RATE: (PENDING - 1) / (last - first)}
            await events_arrived(kube, PENDING)
            await check_told(kube, PENDING)
        began = time.monotonic()
        await kube.create(PodBuilder("late"))
        async with _life(plane, kube, lives, term=1):
            (bound,) = (await sightings(watch, 1)).values()
            figures["bind after kill -9, s"] = bound - began
            figures["bind after a new pool, s"] = await _after_wide_changes(kube, watch)
    return {figure: max(life[figure] for life in lives) for figure in (MEMORY, STALL)} | figures


async def _after_wide_changes(kube, watch) -> float:
    """A new pool has every pod's quota worked out again."""
    began = time.monotonic()
    await kube.create(NodeBuilder("late"), PoolBuilder("first", {ZONE: "zone-0"}), QueueBuilder("late"))
    await kube.create(PodBuilder("later").queue("late"))
    (bound,) = (await sightings(watch, 1)).values()
    return bound - began


@asynccontextmanager
async def _life(plane, kube, lives: list[Figures], term: int):
    address, stalls = free_address(), []
    async with (
        moorage_running(plane, *chart_flags(address), verify=bool(term)) as process,
        _probing(address, stalls) as session,
    ):
        yield
        async with session.get("/metrics", raise_for_status=True) as response:
            await response.read()
        lease = (await kube.request("GET", LEASE))["spec"]
        if lease["leaseTransitions"] != term or "no longer leading" in (plane.directory / "moorage.log").read_text():
            raise click.ClickException("the lease was lost")
        lives.append({MEMORY: peak_memory_mib(process), STALL: max(stalls)})
        click.echo(f"Life {term + 1}: {lives[-1]}", err=True)


@asynccontextmanager
async def _probing(address: str, stalls: list[float]):
    """The loop that answers the probe also answers the webhook and renews the lease."""

    async def probe() -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            sent = time.monotonic()
            try:
                async with session.get("/healthz", raise_for_status=True):
                    stalls.append(time.monotonic() - sent)
            except aiohttp.ClientConnectorError:
                # It is not listening yet.
                if stalls:
                    raise

    async with aiohttp.ClientSession(f"http://{address}") as session, asyncio.TaskGroup() as tasks:
        probing = tasks.create_task(probe())
        yield session
        probing.cancel()
