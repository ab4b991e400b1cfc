"""`moorage simulate` on a trace: policies side by side."""

import math
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
from msgspec.structs import replace
from rich.bar import Bar
from rich.table import Table
from rich.text import Text

from moorage.adapters.cli.printing.tables import console, print_json, print_table
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.registry import load_policy, load_registry, reading_config
from moorage.adapters.simulator.trace import Outcome, Trace, read_trace, replay
from moorage.core.config import PluginConfig
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.policy import Policy

_STRATEGIES = ("fragmentation", "fgd", "binpack", "spread")
_CHART_WIDTH = 50


class Comparison(NamedTuple):
    """The options of a comparison. `policies` are strategies of the plugin `packing`, or config files."""

    policies: tuple[str, ...]
    inflate: float | None
    seed: int | None
    runs: int | None


def compare(paths: Sequence[Path], config: Path | None, asked: Comparison, output: str) -> None:
    if asked.inflate is not None and math.isnan(asked.inflate):
        raise MoorageError("--inflate must be a number, such as 1.3")
    trace, names = read_trace(paths), list(dict.fromkeys(asked.policies or _STRATEGIES[:3]))
    seeds: Sequence[int | None] = [asked.seed]
    if asked.runs:
        seeds = range(asked.seed or 0, (asked.seed or 0) + asked.runs)
    for name in names:
        _policy(name, config, trace)
    with ProcessPoolExecutor() as pool:
        started = {
            name: [pool.submit(_run, trace, seed, asked.inflate, name, config) for seed in seeds] for name in names
        }
        results = [_summary(name, [run.result() for run in runs]) for name, runs in started.items()]
    if output == "json":
        print_json({"seeds": list(seeds), "inflate": asked.inflate, "policies": results})
        return
    rows = []
    for each in results:
        allocated = f"{each['allocated']:.2f}%", f"{min(each['runs']):.2f} to {max(each['runs']):.2f}"
        rows.append([each["name"], *allocated, f"{each['unplaced']:.0f}", f"{each['cpuSeconds']:.1f} s"])
    title = f"{len(trace.nodes):,} nodes, {trace.capacity // 1000:,} GPUs, mean of {len(seeds)} run(s)"
    print_table(title, ["POLICY", "GPUS ALLOCATED", "RANGE", "TASKS UNPLACED", "CPU TIME"], rows)
    _print_chart(results, trace.capacity // 1000)


def _run(trace: Trace, seed: int | None, inflate: float | None, name: str, config: Path | None) -> Outcome:
    return replay(trace.varied(seed, inflate), _policy(name, config, trace))


def _policy(name: str, config: Path | None, trace: Trace) -> Policy:
    if name not in _STRATEGIES:
        if not Path(name).is_file():
            hint = did_you_mean(name, _STRATEGIES)
            raise MoorageError(f"--policy {name} is neither a config file nor one of {', '.join(_STRATEGIES)}{hint}")
        return load_policy(Path(name))[1]
    with reading_config(config) as given:
        packing = given.plugins.get("packing", PluginConfig())
        settings = {**packing.settings, "strategy": name, "mix": trace.mix() if name == "fgd" else []}
        changed = replace(given, plugins={**given.plugins, "packing": replace(packing, settings=settings)})
        registry = load_registry(changed)
        return registry.build(registry.resolve(changed))


def _summary(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {
        "name": name,
        "allocated": round(statistics.fmean(each.allocated for each in outcomes), 3),
        "runs": [round(each.allocated, 3) for each in outcomes],
        "unplaced": statistics.fmean(each.unplaced for each in outcomes),
        "cpuSeconds": round(statistics.fmean(each.cpu_seconds for each in outcomes), 2),
        "curve": [round(statistics.fmean(point), 2) for point in zip(*(each.curve for each in outcomes), strict=False)],
    }


def _print_chart(results: Sequence[dict[str, Any]], gpus: int) -> None:
    idle = {each["name"]: (100 - each["allocated"]) * gpus / 100 for each in results}
    chart = Table.grid(padding=(0, 2))
    for name, amount in idle.items():
        bar = Bar(max(idle.values()) or 1, 0, amount, width=_CHART_WIDTH)
        chart.add_row(Text(printable(name)), bar, f"{amount:,.0f}")
    out = console()
    with out.capture() as rendered:
        out.print(Text("GPUs left unallocated", style="bold"), chart)
    click.echo(rendered.get(), nl=False)
