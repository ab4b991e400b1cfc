"""Refuses nodes where a host port that the pod needs is taken."""

from collections.abc import Sequence

from moorage.core.api import About, Depends, Filter, IntArray, NodeInfo, Nodes, Pod, Refusal, View, hookimpl, nobody

_ANY_ADDRESS = "0.0.0.0"
_TAKEN = Refusal("node(s) didn't have free ports for the requested pod ports", eviction_helps=True)


@hookimpl
def moorage_about() -> About:
    return About(rank=140)


@hookimpl
def moorage_filters() -> list[Filter]:
    return [
        Filter(
            _check,
            when=lambda pod: pod.host_ports,
            reads=("host_ports",),
            depends=Depends.LOAD,
            helped_by=nobody,
            room=_room,
        )
    ]


def _check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    return _TAKEN if any(other.host_ports and _clash(pod, other) for other in info.pods) else None


def _room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> IntArray | None:
    shared = set.intersection(*(set(pod.host_ports) for pod, _ in copies))
    return slots.clip(max=1) if shared else None


def _clash(pod: Pod, other: Pod) -> bool:
    addresses: dict[tuple[int, str], set[str]] = {}
    for mine in pod.host_ports:
        addresses.setdefault((mine.port, mine.protocol), set()).add(mine.address)
    return any(
        theirs.address in wanted or _ANY_ADDRESS in wanted or theirs.address == _ANY_ADDRESS
        for theirs in other.host_ports
        if (wanted := addresses.get((theirs.port, theirs.protocol)))
    )
