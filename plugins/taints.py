"""Refuses nodes with untolerated taints, and avoids those tainted PreferNoSchedule."""

from functools import partial

from moorage.core.api import (
    About,
    ArrayScorer,
    Depends,
    Filter,
    IntArray,
    NodeInfo,
    Nodes,
    Pod,
    Refusal,
    View,
    hookimpl,
    normalize,
)


@hookimpl
def moorage_about() -> About:
    return About(rank=110)


@hookimpl
def moorage_filters() -> list[Filter]:
    return [Filter(_check, reads=("tolerations",), depends=Depends.NODE)]


@hookimpl
def moorage_scorers() -> list[ArrayScorer]:
    fewest_first = partial(normalize, reverse=True)
    return [
        ArrayScorer(_count_soft_taints, reads=("tolerations",), depends=Depends.NODE, weight=3, normalize=fewest_first)
    ]


def _check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    for taint in info.node.taints:
        if taint.effect != "PreferNoSchedule" and not taint.tolerated_by(pod):
            return Refusal(f"node(s) had untolerated taint {{{taint.key}: {taint.value}}}")
    return None


def _count_soft_taints(pod: Pod, nodes: Nodes, view: View) -> IntArray | None:
    counts = nodes.count_taints(lambda taint: taint.effect == "PreferNoSchedule" and not taint.tolerated_by(pod))
    return counts if counts.any() else None
