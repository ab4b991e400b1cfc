"""The command line of the benchmark of a full cluster."""

import asyncio
import gc
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click
import yaml

from benchmarks.busy.live import live
from benchmarks.busy.load import DIALECTS, Load
from benchmarks.busy.simulated import Outcome, simulated

dialect_option = click.option("--dialect", "dialects", type=click.Choice(DIALECTS), multiple=True, help="Repeatable.")


@click.group()
def main() -> None:
    """Measure a cluster that is always full."""
    # As `moorage run` does.
    gc.set_threshold(20_000, 20, 100)


def _medians(load: Load, seeds: int) -> Outcome:
    outcomes = [simulated(replace(load, seed=seed)) for seed in range(1, seeds + 1)]
    return Outcome(*map(statistics.median, zip(*outcomes, strict=True)))


@main.command()
@dialect_option
@click.option("--seeds", default=3, show_default=True)
@click.option("--hours", default=6.0, show_default=True, help="For how long jobs arrive on 32 nodes.")
@click.option("--large", is_flag=True, help="Also compare a backlog of 20,000 with one of 2,000.")
def cost(dialects: tuple[str, ...], seeds: int, hours: float, large: bool) -> None:
    """The CPU for each pod that starts, as the cluster fills and grows; and the work that is lost."""
    for dialect in dialects or DIALECTS:
        full = Load(dialect=dialect, hours=hours)
        larger = replace(full, nodes=320, queues=80, backlog=1000, hours=hours / 6)
        rows = {
            "room for all": (replace(full, growth=8), None),
            "32 nodes, 8 queues, backlog 100": (full, "room for all"),
            "320, 80, 1,000": (larger, "32 nodes, 8 queues, backlog 100"),
            "32, 8, 1,000": (replace(full, backlog=1000), "32 nodes, 8 queues, backlog 100"),
        }
        if large:
            rows["32, 8, 2,000"] = replace(full, backlog=2000), None
            rows["32, 8, 20,000"] = replace(full, backlog=20_000), "32, 8, 2,000"
        found: dict[str, Outcome] = {}
        for name, (load, beside) in rows.items():
            cpu, later, lost, used = found[name] = _medians(load, seeds)
            ratio = f" ({cpu / found[beside].cpu:.2f}x)" if beside else ""
            figures = f"{cpu * 1000:.1f} ms a pod{ratio}, {later * 1000:.1f} after the first moment"
            click.echo(f"{dialect}, {name}: {figures}; {lost:.1%} of the GPU-hours lost, {used:.1%} of the GPUs in use")


@main.command()
@click.option("--seeds", default=3, show_default=True)
@click.option("--hours", default=6.0, show_default=True, help="For how long jobs arrive.")
@click.option("--users", default=500, show_default=True)
def tenants(seeds: int, hours: float, users: int) -> None:
    """What the rules for users, time limits, budgets and reservations add to the CPU for each pod that starts."""
    loads = [Load(hours=hours, seed=seed) for seed in range(1, seeds + 1)]
    pairs = [(simulated(load).cpu, simulated(replace(load, users=users)).cpu) for load in loads]
    for load, (plain, ruled) in zip(loads, pairs, strict=True):
        click.echo(f"seed {load.seed}: {plain * 1000:.1f} ms a pod, and {ruled * 1000:.1f} with the rules")
    click.echo(f"With {users} users and all the rules: {statistics.median(b / a for a, b in pairs):.2f}x")


@main.command("live")
@click.option("--dialect", type=click.Choice(DIALECTS[:2]), default="native", show_default=True)
@click.option("--nodes", default=1000, show_default=True)
@click.option("--backlog", default=10_000, show_default=True)
def on_a_real_server(dialect: str, nodes: int, backlog: int) -> None:
    """The controller's CPU at rest with a long backlog, and how soon it binds capacity that frees."""
    printed = subprocess.check_output([Path(sys.executable).with_name("moorage"), "crds"])
    load = Load(nodes=nodes, queues=80, backlog=backlog, hours=0, dialect=dialect)
    told_after, at_rest, idle, freed = asyncio.run(live(load, list(yaml.safe_load_all(printed))))
    click.echo(f"It was at rest, and every waiting job had its reason, {told_after:.0f} s after its start")
    click.echo(f"At rest it uses {at_rest:.2%} of a core")
    click.echo(f"A pod is bound in {idle * 1000:.0f} ms on the idle cluster")
    if freed is not None:
        click.echo(f"Freed capacity is bound in {freed * 1000:.0f} ms ({freed / idle:.1f}x)")


if __name__ == "__main__":
    main()
