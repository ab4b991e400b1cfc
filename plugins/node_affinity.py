"""Honours nodeSelector, and required and preferred node affinity."""

from collections.abc import Iterator

import numpy as np

from moorage.core.api import (
    About,
    ArrayFilter,
    ArrayScorer,
    Depends,
    IntArray,
    Mask,
    Nodes,
    Pod,
    Refusal,
    View,
    hookimpl,
    normalize,
)

_MISMATCH = Refusal("node(s) didn't match Pod's node affinity/selector")


@hookimpl
def moorage_about() -> About:
    return About(rank=120)


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [
        ArrayFilter(_check, when=lambda pod: pod.node_terms is not None, reads=("node_terms",), depends=Depends.NODE)
    ]


@hookimpl
def moorage_scorers() -> list[ArrayScorer]:
    return [
        ArrayScorer(
            _sum_preferences,
            when=lambda pod: pod.node_preferences,
            reads=("node_preferences",),
            depends=Depends.NODE,
            weight=2,
            normalize=normalize,
        )
    ]


def _check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    yield _MISMATCH, ~nodes.matching(pod.node_terms or ())


def _sum_preferences(pod: Pod, nodes: Nodes, view: View) -> IntArray:
    total = np.zeros(len(nodes), np.int64)
    for preferred in pod.node_preferences:
        total[nodes.matching([preferred.preference])] += preferred.weight
    return total
