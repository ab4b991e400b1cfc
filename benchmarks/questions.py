"""Drains one backlog with nobody asking, and again with ten questions a second.

Run it as `python -m benchmarks.questions`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
import click

from benchmarks.speed.backlog import RATE, drain
from benchmarks.speed.clusters import pods
from benchmarks.speed.contestants import free_address, is_ready, moorage_running
from benchmarks.speed.stage import create, staged
from moorage.core.insight.questions import PREFIX
from tests.support.kube import eventually

PER_SECOND = 10
LOSS_TARGET = 0.1


class Askers:
    """They ask on time, whether or not earlier questions have been answered."""

    def __init__(self, pod_count: int) -> None:
        self.statuses: Counter[int] = Counter()
        self.seconds: list[float] = []
        self._pod_count = pod_count
        self._rng = random.Random(1)

    async def run(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        await eventually(lambda: is_ready(session), seconds=60)
        began = time.monotonic()
        for number in count():
            await asyncio.sleep(began + number / PER_SECOND - time.monotonic())
            tasks.create_task(self._ask(session, self._question(number)))

    def _question(self, number: int) -> str:
        pod = f"namespace=default&kind=pod&name=pod-{self._rng.randrange(self._pod_count):05}"
        others = ["queues", "workloads?state=Waiting&limit=50", f"history?{pod}", "overview", "nodes?limit=100"]
        return f"explanation?{pod}" if number % 2 else others[number // 2 % len(others)]

    async def _ask(self, session: aiohttp.ClientSession, question: str) -> None:
        began = time.monotonic()
        async with session.get(f"{PREFIX}/{question}") as response:
            await response.read()
        self.statuses[response.status] += 1
        self.seconds += [time.monotonic() - began] * (response.status == 200)


def moorage_asked_by(askers: Askers | None):
    @asynccontextmanager
    async def contestant(plane, kube):
        address = free_address()
        async with (
            moorage_running(plane, "--listen", address) as process,
            aiohttp.ClientSession(f"http://{address}") as session,
            asyncio.TaskGroup() as tasks,
        ):
            asking = tasks.create_task(askers.run(session, tasks) if askers else asyncio.sleep(0))
            yield process
            asking.cancel()

    return contestant


async def race(askers: Askers, node_count: int, pod_count: int, rounds: int) -> tuple[list[float], list[float]]:
    """Return the rates with nobody asking, and with questions."""
    quiet, asked = [], []
    async with staged(node_count, lambda kube: create(kube, pods(pod_count))) as copy:
        for number in range(rounds):
            for rates, who in [(quiet, None), (asked, askers)][:: -1 if number % 2 else 1]:
                rates.append((await drain(copy, moorage_asked_by(who), pod_count))[RATE])
            click.echo(f"quiet {quiet[-1]:.0f}, asked {asked[-1]:.0f} pods/s", err=True)
    return quiet, asked


@click.command()
@click.option("--nodes", "node_count", default=1500, show_default=True)
@click.option("--pods", "pod_count", default=10_000, show_default=True)
@click.option("--rounds", default=1, show_default=True, help="Figures are medians over the rounds.")
def main(node_count: int, pod_count: int, rounds: int) -> None:
    askers = Askers(pod_count)
    quiet, asked = asyncio.run(race(askers, node_count, pod_count, rounds))
    loss = 1 - statistics.median(asked) / statistics.median(quiet)
    waits, statuses = statistics.quantiles(askers.seconds, n=100), dict(askers.statuses)
    click.echo(
        f"Pods/s: {statistics.median(quiet):.0f} with nobody asking, {statistics.median(asked):.0f} with questions"
    )
    click.echo(f"Loss: {loss:.1%} (target: under {LOSS_TARGET:.0%})")
    click.echo(f"Answered: {statuses.get(200, 0) / askers.statuses.total():.0%}, by status {statuses}")
    click.echo(f"Answers took {waits[49]:.2f} s at the median, and {waits[94]:.2f} s at the 95th percentile")
    sys.exit(loss >= LOSS_TARGET)


if __name__ == "__main__":
    main()
