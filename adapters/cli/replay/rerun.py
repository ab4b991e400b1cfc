"""`moorage replay --config`: simulates a log's workloads again under another config, and prints the comparison."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from moorage.adapters.cli.printing.tables import clock, print_json, print_table
from moorage.adapters.cli.printing.text import note
from moorage.adapters.cli.replay.source import LogSource, point_of
from moorage.adapters.documents import read_file
from moorage.adapters.registry import load_policy, load_registry, logged_policy, reading_config
from moorage.core.framework.systems import System
from moorage.core.framework.webhooks import Delegate
from moorage.core.insight.answers import QueueUsage, Usage
from moorage.core.insight.rerun.runner import Comparison, compare
from moorage.core.policy import Policy
from moorage.core.replay import Replay
from moorage.integrations.kueue.objects import WORKLOAD


def _duration(seconds: float | None) -> str:
    return clock(None if seconds is None else round(seconds, 1 if seconds < 60 else None))


_FIGURES: dict[str, Callable[[QueueUsage], str]] = {
    "Started": lambda each: str(each.started),
    "Median wait": lambda each: _duration(each.median_wait),
    "95th percentile": lambda each: _duration(each.p95_wait),
    "Longest wait": lambda each: _duration(each.longest_wait),
    "Still waiting": lambda each: str(each.waiting),
    "Pods evicted": lambda each: str(each.evicted_pods),
    "GPU-hours": lambda each: f"{each.gpu_hours:.1f}",
    "Core-hours": lambda each: f"{each.cpu_hours:.1f}",
}
_IDLE = QueueUsage(
    queue="",
    gpu_hours=0,
    cpu_hours=0,
    started=0,
    median_wait=None,
    p95_wait=None,
    longest_wait=None,
    evicted_pods=0,
    waiting=0,
)


def rerun(source: LogSource, until: int | float | None, config: Path, output: str) -> None:
    # Report a fault in the config before a long log is read.
    load_policy(config)
    with source.open() as store:
        history = Replay(store, partial(logged_policy, note=note), point_of(until))
        comparison = compare(history, partial(_alternative, config), mirror_kinds={WORKLOAD.id})
    if output == "json":
        print_json(comparison)
        return
    runs = (comparison.recorded, comparison.rerun, comparison.alternative)
    columns = ["RECORDED", "RE-RUN", f"RE-RUN WITH {config.name}"]
    print_table(f"From {runs[0].since} to {runs[0].until}", ["", *columns], _in_total(runs))
    print_table("By queue", ["QUEUE", "", *columns], _by_queue(runs))
    click.echo("\n".join(_assumptions(comparison)))


def _alternative(path: Path, logged: Policy) -> Policy:
    """Build the policy of a config file.

    It inherits from the logged policy what `run` got from its options, and the scheduler names unless it has its own.
    """
    names_its_own = any(document and "schedulerNames" in document for document in read_file(path))
    served = {each.scheduler for _, each in logged.systems if isinstance(each, System)}
    own_names = tuple(name for name in logged.record.scheduler_names if name not in served)
    with reading_config(path) as config:
        registry = load_registry(config)
        dialects = {*registry.take_up(None), *(name for name, each in logged.webhooks if isinstance(each, Delegate))}
        record = registry.resolve(
            config if names_its_own else replace(config, scheduler_names=own_names),
            logged.record.node_selector,
            also=[plugin.name for plugin in logged.record.plugins if plugin.name in dialects],
        )
        return registry.build(replace(record, shard=logged.record.shard))


def _in_total(runs: tuple[Usage, ...]) -> Iterator[list[str]]:
    for name, figure in _FIGURES.items():
        yield [name, *(figure(run.total) for run in runs)]
    gpus, cores = [run.gpu_utilisation for run in runs], [run.cpu_utilisation for run in runs]
    for name, parts in (("GPU utilisation", gpus), ("CPU utilisation", cores)):
        yield [name, *("-" if part is None else f"{part:.1%}" for part in parts)]


def _by_queue(runs: tuple[Usage, ...]) -> Iterator[list[str]]:
    """Yield the rows of each queue, but for figures that are zero in every run."""
    indexes = [{each.queue: each for each in run.items} for run in runs]
    for queue in sorted({name for index in indexes for name in index}):
        label = queue
        for name, figure in _FIGURES.items():
            cells = [figure(index.get(queue, _IDLE)) for index in indexes]
            if set(cells) != {figure(_IDLE)}:
                yield [label, name, *cells]
                label = ""


def _assumptions(comparison: Comparison) -> Iterator[str]:
    """Yield the sentences that say what the simulation had to assume."""
    yield "RE-RUN is under the recorded policy. Its distance from RECORDED is the error of the method."
    counts = ((comparison.pods, "pods"), (comparison.jobs, "jobs that need admission"))
    if unknown := " and ".join(f"{each.unknown} of {each.total} {what}" for each, what in counts if each.unknown):
        yield f"The run times of {unknown} are unknown, as they never ran to their end."
        yield "They are taken to run until their time limit, or until they were withdrawn, or else for ever."
    else:
        yield "Every run time is known."
    grace = _duration(comparison.grace_seconds)
    yield f"A victim is taken to leave after {grace}, and to start over unless it was seen to resume."
    if comparison.recorded.missing:
        yield f"The log lacks {_duration(comparison.recorded.missing)} of this period, in which no usage is counted."
    if comparison.policies > 1:
        yield f"The log was written under {comparison.policies} policies, and RE-RUN has the last throughout."
