"""Keeps pods off cordoned nodes, and off nodes that could not be read."""

from moorage.core.api import About, Depends, Filter, NodeInfo, Pod, Refusal, Taint, View, hookimpl

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_CORDONED = Refusal("node(s) were unschedulable")
_UNREADABLE = Refusal("node(s) could not be read")


@hookimpl
def moorage_about() -> About:
    return About(rank=100)


@hookimpl
def moorage_filters() -> list[Filter]:
    return [Filter(_check, reads=("tolerations",), depends=Depends.NODE)]


def _check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    if info.node.problem:
        return _UNREADABLE
    return _CORDONED if info.node.unschedulable and not _CORDON.tolerated_by(pod) else None
