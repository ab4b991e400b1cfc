"""A working day on the demo's cluster, as tables."""

from collections.abc import Iterator

import click
from rich.console import Console
from rich.progress import track

from moorage.adapters.cli.demo.driver import HOUR, DemoCluster
from moorage.adapters.cli.demo.workloads import STREAMS
from moorage.adapters.cli.printing.state import print_waiting, waits_of
from moorage.adapters.cli.printing.tables import clock, print_table
from moorage.core.api import GPU
from moorage.core.insight.answers import Usage
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.model.gpus import DeviceTypes, cost_of
from moorage.core.state.cluster import ClusterState
from moorage.plugins.vendors import NVIDIA

_BAR_WIDTH = 32
_HOURS, _LEAPS_AN_HOUR = 8, 10
# Work runs longer than on the dashboard, so that a day has no more of it than is quick to simulate.
_SLOWNESS = 3


def print_day() -> None:
    meter = UsageMeter(ClusterState(), 0.0, DeviceTypes(NVIDIA))
    cluster = DemoCluster(0.0, meter, _SLOWNESS)
    for stream in STREAMS:
        cluster.open(stream, 0.0)
    # States are immutable, so keeping one for each hour costs nothing.
    states: list[ClusterState] = []
    stderr = Console(stderr=True)
    leaps = range(_HOURS * _LEAPS_AN_HOUR + 1)
    for leap in track(leaps, "Scheduling", console=stderr, transient=True, disable=not stderr.is_terminal):
        cluster.leap(leap * HOUR / _LEAPS_AN_HOUR)
        states.append(cluster.state)
    cluster.review()
    gpus = sum(node.allocatable.get(GPU, 0) for node in cluster.state.nodes.values())
    click.echo(f"A simulated working day on {len(cluster.state.nodes)} nodes with {gpus} GPUs.\n")
    hours = _hours(states[::_LEAPS_AN_HOUR], gpus)
    print_table("Hour by hour", ["TIME", "GPUS IN USE", "", "RUNNING", "WAITING"], hours)
    headers = ["QUEUE", "GPU-HOURS", "STARTED", "MEDIAN WAIT", "LONGEST WAIT", "PODS EVICTED"]
    print_table("By team", headers, _teams(meter.usage(cluster.state, cluster.now)))
    print_waiting(waits_of(cluster.state))
    click.echo("On a terminal, or with --listen 127.0.0.1:8265, `moorage demo` serves this cluster's dashboard.")
    click.echo("Try your own manifests with `moorage simulate PATH`, or a cluster with `moorage run`.")


def _hours(states: list[ClusterState], gpus: int) -> Iterator[list[str]]:
    for hour, state in enumerate(states):
        running = [pod for node in state.nodes if node in state.loads for pod in state.loads[node].pods]
        used = float(sum(cost_of(pod).get(GPU, 0) for pod in running)) / gpus
        bar = ("█" * round(_BAR_WIDTH * used)).ljust(_BAR_WIDTH, "·")
        yield [f"{hour}h", bar, f"{used:.0%}", str(len(running)), str(len(state.causes))]


def _teams(usage: Usage) -> Iterator[list[str]]:
    for each in (each for each in usage.items if each.started):
        waits = map(clock, (each.median_wait, each.longest_wait))
        yield [each.queue, f"{each.gpu_hours:.0f}", str(each.started), *waits, str(each.evicted_pods)]
