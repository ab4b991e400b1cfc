"""The list of nodes, with who has which of their devices."""

from collections import defaultdict
from itertools import count, islice

from moorage.core.insight.answers import NodeRow, Page, Tenant, numbers
from moorage.core.insight.context import QueryContext
from moorage.core.insight.listings.paging import page_of
from moorage.core.insight.questions import AskNodes
from moorage.core.insight.targets import key_of, ref_of
from moorage.core.model.gpus import GPU, GPU_MODEL, RESERVATIONS, GpuSeat, cost_of, with_profiles
from moorage.core.model.node import NO_USAGE, Node, NodeUsage
from moorage.core.model.pod import Pod
from moorage.core.model.resources import total
from moorage.core.visibility import Visibility

_MOST_DEVICES = 256
_MOST_ROWS = 20_000


class NodeMap:
    """Most nodes are as they were at the last question, and keep their rows."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Visibility], tuple[Node, NodeUsage, NodeRow]] = {}

    def page(self, context: QueryContext, asked: AskNodes) -> Page[NodeRow]:
        state = context.state
        held = {node for hold in state.holds.values() for node in hold.nodes}
        if len(self._rows) > _MOST_ROWS:
            self._rows.clear()

        def row(name: str) -> NodeRow:
            node, load, key = state.nodes[name], state.loads.get(name, NO_USAGE), (name, context.visibility)
            known = self._rows.get(key)
            if not (known and known[0] is node and known[1] is load and known[2].held == (name in held)):
                known = self._rows[key] = node, load, _row(node, context, held=name in held)
            return known[2]

        return page_of(sorted(state.nodes), row, asked, context)


def _row(node: Node, context: QueryContext, *, held: bool) -> NodeRow:
    state, allocatable = context.state, with_profiles(node.allocatable)
    gpus = min(allocatable.get(GPU, 0), _MOST_DEVICES)
    # A reservation pod only keeps a device for those who share it.
    pods = [pod for pod in state.loads.get(node.name, NO_USAGE).pods if pod.namespace != RESERVATIONS]
    devices = _devices(pods, gpus) if gpus else {}
    by_owner: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods:
        member = state.members[pod.key]
        shown = member.membership and context.visibility.sees(pod.namespace)
        by_owner[member.membership.queue if member.membership else "", key_of(member) if shown else ""].append(pod)
    tenants = [
        Tenant(
            queue=queue,
            workload=ref_of(key) if key else None,
            pods=len(own),
            requests=numbers(total(map(cost_of, own))),
            devices=[each for pod in own for each in devices.get(pod.key, ())],
        )
        for (queue, key), own in sorted(by_owner.items())
    ]
    return NodeRow(
        name=node.name,
        gpu_model=node.labels.get(GPU_MODEL, ""),
        gpus=gpus,
        cordoned=node.unschedulable,
        held=held,
        allocatable=numbers(allocatable),
        used=numbers(total(map(cost_of, pods))),
        tenants=tenants,
    )


def _devices(pods: list[Pod], gpus: int) -> dict[str, list[tuple[int, float]]]:
    """Shared ones come first. The eldest pod has the first whole ones, so that few move as others come."""
    seats = {pod.key: seat for pod in pods if (seat := GpuSeat.of(pod))}
    slots = {slot: at for at, slot in enumerate(sorted({slot for seat in seats.values() for slot in seat.slots}))}
    devices = {key: [(slots[slot], round(float(seat.part), 3)) for slot in seat.slots] for key, seat in seats.items()}
    free = islice(count(len(slots)), max(gpus - len(slots), 0))
    for pod in sorted((pod for pod in pods if pod.key not in seats), key=lambda pod: pod.created):
        devices[pod.key] = [
            (device, 1.0) for device in islice(free, min(with_profiles(pod.requests).get(GPU, 0), gpus))
        ]
    return devices
