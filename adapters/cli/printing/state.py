"""The nodes, queues and waits of a simulated or replayed state."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import click

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.simulator.report import QueueResult, why_unplaced
from moorage.core.api import GPU
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.model.gpus import cost_of
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import pod_key
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_amount
from moorage.core.model.workload import DEFAULT_QUEUE
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_FIRST_RESOURCES = ("cpu", "memory", GPU, "pods")


def print_nodes(state: ClusterState) -> None:
    """Print each node's used and allocatable resources."""
    nodes = sorted(state.nodes.values(), key=lambda node: node.name)
    asked = {name for member in state.members.values() for name in member.pod.requests}
    offered = {name for node in nodes for name in node.allocatable}
    resources = [name for name in _FIRST_RESOURCES if name in offered] + sorted(asked & offered - set(_FIRST_RESOURCES))

    def usage(node: Node, resource: str) -> str:
        pods, capacity = state.loads.get(node.name, NO_USAGE).pods, node.allocatable.get(resource, 0)
        used = sum((cost_of(pod) if pod.share else pod.requests).get(resource, 0) for pod in pods)
        return f"{format_amount(resource, used)} / {format_amount(resource, capacity)}" if used or capacity else "-"

    rows = ([node.name, *(usage(node, name) for name in resources)] for node in nodes)
    print_table("Nodes", ["NODE", *resources], rows)


def print_queues(queues: Sequence[QueueResult]) -> None:
    """Print each queue's allocation and fair share, unless the only queue is `default`."""
    if [queue.name for queue in queues] == [DEFAULT_QUEUE] and not queues[0].message:
        return
    offered = {name for queue in queues for name in queue.fair_share}
    resources = [name for name in _FIRST_RESOURCES if name in offered]
    resources += sorted({name for queue in queues for name in queue.allocated} - set(resources))
    rows = (
        [
            queue.name,
            queue.parent or "-",
            *(f"{queue.allocated.get(name, 0)} / {queue.fair_share.get(name, 0)}" for name in resources),
            queue.message,
        ]
        for queue in queues
    )
    print_table("Queues (allocated / fair share)", ["QUEUE", "PARENT", *resources, ""], rows)


def waits_of(state: ClusterState) -> Iterator[tuple[str, Cause]]:
    """Yield the workload and the cause of each pod that has no node, those that jobs have yet to create among them."""
    for _, member in sorted(state.members.items(), key=lambda item: item[0]):
        if not member.pod.node:
            name = member.membership.name if member.membership else member.pod.name
            yield f"{member.pod.namespace}/{name}", why_unplaced(state, member.pod)


def print_waiting(waits: Iterable[tuple[str, Cause]]) -> None:
    """Give one row to the pods of a workload that wait for the same cause."""
    counts = Counter(waits)
    rows = ([workload, str(pods), cause.reason, cause.message] for (workload, cause), pods in counts.items())
    print_table("Waiting", ["WORKLOAD", "PODS", "REASON", "MESSAGE"], rows)


def print_why(state: ClusterState, policy: Policy, pod: str, output: str, absent: Cause | None = None) -> None:
    """Print where a pod is or, node by node, why it waits. `absent` is why its job has not created it."""
    key = pod_key(pod)
    if (member := state.members.get(key)) is None and absent is None:
        raise MoorageError(f"there is no pod {key}{did_you_mean(key, state.pods)}")
    node = member.pod.node if member else ""
    cause = why_unplaced(state, member.pod) if member and not node else absent
    errors = Planner(policy).fit_errors(state, state.time, key)
    by_node = errors.by_node if errors else {}
    if output == "json":
        verdict = {"reason": cause.reason if cause else None, "message": cause.message if cause else None}
        print_json({"pod": key, "node": node or None, **verdict, "nodes": list(by_node.values())})
    elif cause is None:
        click.echo(printable(f"{key} is {'planned for' if key in state.assumed else 'on'} {node}."))
    else:
        click.echo(printable(f"{key} waits ({cause.reason}): {cause.message}\n"))
        rows = ([node, error.refusals[0].plugin or "-", "\n".join(error.details)] for node, error in by_node.items())
        print_table("By node", ["NODE", "PLUGIN", "DETAIL"], rows)
