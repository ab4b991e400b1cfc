"""Holds Moorage against kube-scheduler and the API server's own limit, and says which targets it meets.

Run it as `python -m benchmarks.speed`. docs/benchmarks.md has the method and the figures.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from functools import partial

import click

from benchmarks.speed import arrivals, backlog, claims, clusters, full_size, idle, marginal
from benchmarks.speed.backlog import CPU, MEMORY, RATE
from benchmarks.speed.contestants import bare_binds, kube_scheduler, moorage
from benchmarks.speed.figures import Target

THEIRS, BARE, OURS = "kube-scheduler", "bare binds", "Moorage"
SCHEDULERS = {THEIRS: kube_scheduler, OURS: moorage}
# A fifth of the webhook's timeout, and of the time for which a lease lets its holder write.
LONGEST_STALL_SECONDS = 2


class Trials:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._their_top_rate: float | None = None

    async def backlog(self) -> AsyncIterator[Target]:
        ours, theirs, _ = await self._drain_three_ways(1000, 5000)
        self._their_top_rate = theirs[RATE]
        yield Target("rate, in kube-scheduler's", ours[RATE] / theirs[RATE], "at least", 2.8)
        yield Target("CPU a pod, in kube-scheduler's", ours[CPU] / theirs[CPU], "at most", 0.25)

    async def large(self) -> AsyncIterator[Target]:
        ours, theirs, bare = await self._drain_three_ways(5000, 10_000)
        yield Target("rate, in kube-scheduler's", ours[RATE] / theirs[RATE], "at least", 3.2)
        yield Target("rate, in that of bare binds", ours[RATE] / bare[RATE], "at least", 0.85)
        yield Target("memory, in kube-scheduler's", ours[MEMORY] / theirs[MEMORY], "at most", 1)

    async def spread(self) -> AsyncIterator[Target]:
        found = await backlog.race(
            "Anti-affinity and spread", SCHEDULERS, 1000, clusters.spread_pods(5000), self._rounds
        )
        yield Target("rate, in kube-scheduler's", found[OURS][RATE] / found[THEIRS][RATE], "at least", 2)

    async def unlike(self) -> AsyncIterator[Target]:
        found = await backlog.race("Pods that all differ", SCHEDULERS, 1000, clusters.unlike_pods(5000), self._rounds)
        yield Target("rate, in kube-scheduler's", found[OURS][RATE] / found[THEIRS][RATE], "at least", 2)

    async def claims(self) -> AsyncIterator[Target]:
        # Allocating on each node is most of kube-scheduler's work, so it also runs trying as few nodes as it can.
        hasty = "kube-scheduler, 100 nodes a pod"
        contestants = SCHEDULERS | {hasty: partial(kube_scheduler, percentageOfNodesToScore=1)}
        found = await claims.race(contestants, 1000, 5000, self._rounds)
        best = max(found[THEIRS][RATE], found[hasty][RATE])
        yield Target("rate, in kube-scheduler's best", found[OURS][RATE] / best, "at least", 2)

    async def arrivals(self) -> AsyncIterator[Target]:
        if self._their_top_rate is None:
            found = await backlog.race("Top rate", {THEIRS: kube_scheduler}, 1000, clusters.pods(5000), self._rounds)
            self._their_top_rate = found[THEIRS][RATE]
        found = await arrivals.race(SCHEDULERS, 1000, self._their_top_rate / 2, self._rounds)
        for name, figure in (("median", arrivals.MEDIAN), ("p99", arrivals.P99)):
            yield Target(f"{name}, in kube-scheduler's", found[OURS][figure] / found[THEIRS][figure], "at most", 1)

    async def marginal(self) -> AsyncIterator[Target]:
        found = marginal.race(self._rounds)
        for figure in (marginal.COST, marginal.WITH_ENDS):
            small, large, crowded = (found[name][figure] for name in (marginal.SMALL, marginal.LARGE, marginal.CROWDED))
            yield Target(f"{figure}, at ten times the size", large / small, "at most", 2)
            yield Target(f"{figure}, with 50,000 waiting", crowded / large, "at most", 2)

    async def idle(self) -> AsyncIterator[Target]:
        found = await idle.rest(1000, 5000, self._rounds)
        yield Target(idle.CPU, found[idle.CPU], "under", 1)
        yield Target("writes and records", found[idle.WRITES] + found[idle.RECORDS], "at most", 0)

    async def full(self) -> AsyncIterator[Target]:
        found = await full_size.carry(5000, 150_000, self._rounds)
        yield Target("peak memory, GiB", found[MEMORY] / 1024, "under", 1.5)
        yield Target(full_size.STALL, found[full_size.STALL], "under", LONGEST_STALL_SECONDS)

    async def _drain_three_ways(self, node_count: int, pod_count: int):
        contestants = SCHEDULERS | {BARE: partial(bare_binds, node_count, pod_count)}
        title = f"{pod_count:,} pods on {node_count:,} nodes"
        found = await backlog.race(title, contestants, node_count, clusters.pods(pod_count), self._rounds)
        return found[OURS], found[THEIRS], found[BARE]


TRIALS = [name for name in vars(Trials) if not name.startswith("_")]


async def judged(names: list[str], rounds: int) -> list[tuple[str, Target]]:
    trials = Trials(rounds)
    return [(name, target) for name in names async for target in getattr(trials, name)()]


@click.command()
@click.option("--only", multiple=True, type=click.Choice(TRIALS), help="Run just this trial. Repeatable.")
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True, help="Figures are medians over these.")
def main(only: tuple[str, ...], rounds: int) -> None:
    targets = asyncio.run(judged([name for name in TRIALS if name in (only or TRIALS)], rounds))
    for name, target in targets:
        click.echo(f"{name:9} {target}")
    sys.exit(not all(target.met for _, target in targets))


if __name__ == "__main__":
    main()
