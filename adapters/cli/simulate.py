"""`moorage simulate`."""

from collections.abc import Sequence
from pathlib import Path

import click

from moorage.adapters.cli.output import clock, note, print_json, print_nodes, print_table, print_waiting, print_why
from moorage.adapters.registry import load_policy
from moorage.adapters.simulator.admission import admit
from moorage.adapters.simulator.manifests import read_manifests
from moorage.adapters.simulator.report import Report, report_of
from moorage.adapters.simulator.simulation import Simulation


def simulate(paths: Sequence[Path], config: Path | None, output: str, why: str | None) -> None:
    _, policy = load_policy(config)
    simulation = Simulation(admit(read_manifests(paths, note), policy, note), policy).run()
    if not simulation.state.pods:
        note("the manifests hold no pod")
    if why:
        print_why(simulation.state, policy, why, output)
    elif output == "json":
        print_json(report_of(simulation))
    else:
        _print_tables(simulation, report_of(simulation))


def _print_tables(simulation: Simulation, report: Report) -> None:
    started = [pod for pod in report.pods if pod.node]
    rows = (
        [
            pod.namespace,
            pod.name,
            pod.workload,
            pod.node or "-",
            ",".join(map(str, pod.devices)) or "-",
            clock(pod.started),
            clock(pod.finished),
        ]
        for pod in report.pods
    )
    print_table("Pods", ["NAMESPACE", "POD", "WORKLOAD", "NODE", "GPUS", "STARTED", "FINISHED"], rows)
    print_waiting(simulation.state)
    print_nodes(simulation.state)
    click.echo(
        f"{len(started)} of {len(report.pods)} pods started. Nothing more happens after {clock(simulation.state.time)}."
    )
