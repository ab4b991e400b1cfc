"""`moorage simulate`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from moorage.adapters.cli.printing.state import print_nodes, print_queues, print_waiting, print_why
from moorage.adapters.cli.printing.tables import clock, print_json, print_table
from moorage.adapters.cli.printing.text import note
from moorage.adapters.manifests import read_manifests
from moorage.adapters.registry import load_policy
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.simulator.report import Report, report_of
from moorage.core.errors import MoorageError
from moorage.core.model.objects import pod_key
from moorage.core.model.pod import Cause
from moorage.core.simulation.simulation import Simulation


def simulate(paths: Sequence[Path], config: Path | None, output: str, why: str | None, until: float | None) -> None:
    _, policy = load_policy(config, serve=None)
    simulation = Simulation(to_arrivals(read_manifests(paths, note), policy, note), policy)
    simulation.run(math.inf if until is None else until)
    report = report_of(simulation)
    for problem in dict.fromkeys(_problems(simulation)):
        note(problem)
    if not report.pods:
        note("the manifests hold no pod" if simulation.is_over else "no pod has come by that time")
    if why and (evicted := _gone(simulation, pod_key(why))):
        raise MoorageError(f"{pod_key(why)} is gone by the end ({evicted.reason}): {evicted.message}")
    if why:
        print_why(simulation.state, policy, why, output, simulation.absent.get(pod_key(why)))
    elif output == "json":
        print_json(report)
    else:
        _print_tables(simulation, report, until)


def _problems(simulation: Simulation) -> Iterator[str]:
    view = simulation.view()
    yield from (queue.problem for queue in view.queues() if queue.problem and queue.declared)
    yield from (f"queue {queue.spec.name}: {warning}" for queue in view.queues() for warning in queue.warnings)
    yield from (f"pool {pool.name} is invalid: {pool.problem}" for pool in view.pools() if pool.problem)


def _gone(simulation: Simulation, key: str) -> Cause | None:
    """Say why a pod that ran was evicted, if it is not there at the end."""
    return simulation.runs[key].evicted if key in simulation.runs and key not in simulation.state.pods else None


def _print_tables(simulation: Simulation, report: Report, until: float | None) -> None:
    started = [pod for pod in report.pods if pod.node]
    rows = []
    for pod in report.pods:
        gpus, times = ",".join(map(str, pod.devices)) or "-", map(clock, (pod.started, pod.finished))
        rows.append([pod.namespace, pod.name, pod.workload, pod.node or "-", gpus, *times])
    print_table("Pods", ["NAMESPACE", "POD", "WORKLOAD", "NODE", "GPUS", "STARTED", "FINISHED"], rows)
    evictions = (
        [clock(each.time), each.namespace, each.name, each.reason, each.for_ or "-"] for each in report.evictions
    )
    print_table("Evictions", ["TIME", "NAMESPACE", "POD", "REASON", "FOR"], evictions)
    waiting = (pod for pod in report.pods if not pod.node)
    print_waiting((f"{pod.namespace}/{pod.workload}", Cause(pod.reason or "", pod.message or "")) for pod in waiting)
    print_queues(report.queues)
    print_nodes(simulation.state)
    end = (
        f"Nothing more happens after {clock(simulation.state.time)}"
        if simulation.is_over
        else f"It was stopped at {clock(until)}"
    )
    click.echo(f"{len(started)} of {len(report.pods)} pods started. {end}.")
