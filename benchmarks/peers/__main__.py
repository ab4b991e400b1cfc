"""The command: it runs each load on each system, and prints Moorage's ratios to that system's own scheduler."""

import asyncio
import statistics
from contextlib import asynccontextmanager
from functools import partial

import click

from benchmarks.peers.loads import CPU, LAST, LOADS, RATE, Load, fill, run
from benchmarks.peers.systems import SYSTEMS, System
from benchmarks.speed.contestants import chart_flags, free_address, moorage_running
from benchmarks.speed.figures import Figures, Rounds
from benchmarks.speed.stage import staged


@asynccontextmanager
async def _moorage(system: System, plane):
    async with moorage_running(plane, *chart_flags(free_address()), *system.moorage_options) as process:
        yield [process]


async def race(title: str, system: System, load: Load, rounds: int, patience: float) -> list[tuple[Figures, Figures]]:
    """Return the figures of Moorage and of the peer for each round in which both ran."""
    has_peer = system.is_given and not (load.has_gangs and not system.variable)
    results, pairs = Rounds(title), []
    async with staged(load.nodes, partial(fill, system, load)) as copy:
        for _ in range(rounds):
            results.add("Moorage", ours := await run(copy, partial(_moorage, system), load, patience))
            if has_peer:
                results.add(system.name, theirs := await run(copy, system.running, load, patience))
                pairs.append((ours, theirs))
    results.medians()
    return pairs


def _ratios(pairs: list[tuple[Figures, Figures]], figure: str) -> str:
    ratios = [ours[figure] / theirs[figure] for ours, theirs in pairs]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


@click.command()
@click.option("--load", "loads", multiple=True, type=click.Choice(list(LOADS)), help="Run just this. Repeatable.")
@click.option("--system", "systems", multiple=True, type=click.Choice(list(SYSTEMS)), help="The same for a scheduler.")
@click.option("--nodes", default=1000, type=click.IntRange(100), show_default=True)
@click.option("--groups", default=250, type=click.IntRange(1), show_default=True, help="Of 20 pods, in a backlog.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Figures are medians over these.")
@click.option("--patience", default=300.0, show_default=True, help="The seconds after which a run is cut short.")
def main(
    loads: tuple[str, ...], systems: tuple[str, ...], nodes: int, groups: int, rounds: int, patience: float
) -> None:
    lines = []
    for load in loads or LOADS:
        for name in systems or SYSTEMS:
            title = f"{load}, on the objects of {name}"
            if pairs := asyncio.run(race(title, SYSTEMS[name], LOADS[load](nodes, groups), rounds, patience)):
                rate, last, cpu = (_ratios(pairs, figure) for figure in (RATE, LAST, CPU))
                lines.append(f"{load:9}{name:15} rate {rate}, time from the start {last}, CPU {cpu}")
    click.echo("\n".join(["Moorage against each, as the median with the least and the most:", *lines]))


if __name__ == "__main__":
    main()
