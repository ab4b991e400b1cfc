"""Honours topology spread constraints: DoNotSchedule as a filter, ScheduleAnyway as a score."""

from collections.abc import Iterator, Sequence

import numpy as np

from moorage.core.api import (
    SELECTED_LABELS,
    About,
    ArrayFilter,
    ArrayScorer,
    Depends,
    IntArray,
    Mask,
    Nodes,
    Pod,
    PodQuery,
    Refusal,
    SpreadConstraint,
    View,
    hookimpl,
    normalize,
)

_READS = ("spread", "namespace", SELECTED_LABELS, "node_terms", "tolerations")

_SKEWED = Refusal("node(s) didn't match pod topology spread constraints", eviction_helps=True)
_UNLABELLED = Refusal("node(s) didn't match pod topology spread constraints (missing required label)")


@hookimpl
def moorage_about() -> About:
    return About(rank=160)


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [ArrayFilter(_check, when=_hard, reads=_READS, depends=Depends.TOPOLOGY, helped_by=_is_counted, room=_room)]


@hookimpl
def moorage_scorers() -> list[ArrayScorer]:
    return [
        ArrayScorer(_crowding, when=_soft, reads=_READS, depends=Depends.TOPOLOGY, weight=2, normalize=_least_first)
    ]


def _hard(pod: Pod) -> list[SpreadConstraint]:
    return [constraint for constraint in pod.spread if constraint.required]


def _soft(pod: Pod) -> list[SpreadConstraint]:
    return [constraint for constraint in pod.spread if not constraint.required]


def _is_counted(pod: Pod, other: Pod) -> bool:
    return other.namespace == pod.namespace and any(_selects(constraint, other) for constraint in _hard(pod))


def _selects(constraint: SpreadConstraint, pod: Pod) -> bool:
    return constraint.selector is not None and constraint.selector.matches(pod.labels)


def _check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    constraints = _hard(pod)
    labelled = _labelled(constraints, nodes)
    yield _UNLABELLED, ~labelled
    for constraint in constraints:
        eligible = _eligible(constraint, pod, nodes, labelled)
        totals = _domain_totals(constraint, pod, nodes, eligible)
        enough_domains = _count_domains(constraint, nodes, eligible) >= constraint.min_domains
        fewest = totals[eligible].min() if enough_domains else 0
        yield _SKEWED, labelled & (totals + _selects(constraint, pod) - fewest > constraint.max_skew)


def _room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> int | None:
    """Bound how many of these pods fit: no domain can get more than the skew ahead of the one that fills up first."""
    pods = [pod for pod, _ in copies]
    if len({(pod.spread, pod.node_terms, pod.tolerations) for pod in pods}) > 1:
        return None
    constraints, bounds = _hard(pods[0]), []
    labelled = _labelled(constraints, nodes)
    for constraint in constraints:
        eligible = _eligible(constraint, pods[0], nodes, labelled)
        selector = constraint.selector
        counted = selector and selector.requirements and all(_selects(constraint, pod) for pod in pods)
        if not counted or (labelled & (slots > 0) & ~eligible).any():
            continue
        _, one_of_each = np.unique(nodes.domains(constraint.topology_key)[eligible], return_index=True)
        held = _domain_totals(constraint, pods[0], nodes, eligible)[eligible][one_of_each]
        spare = nodes.domain_totals(constraint.topology_key, slots * eligible)[eligible][one_of_each]
        fewest = (held + spare).min() if len(held) >= constraint.min_domains else 0
        bounds.append(int(np.minimum(spare, (fewest + constraint.max_skew - held).clip(0)).sum()))
    return min(bounds, default=None)


def _crowding(pod: Pod, nodes: Nodes, view: View) -> IntArray:
    """Score each node by the matching pods in its domains. Lower is better."""
    constraints = _soft(pod)
    labelled = _labelled(constraints, nodes)
    crowding = np.zeros(len(nodes), np.int64)
    for constraint in constraints:
        eligible = _eligible(constraint, pod, nodes, labelled)
        # One pod says more among many small domains than among a few large ones, and less where more skew is allowed.
        weight = 1 + 100 * _count_domains(constraint, nodes, eligible).bit_length() // constraint.max_skew
        crowding += _domain_totals(constraint, pod, nodes, eligible) * weight
    crowding[~labelled] = crowding.max(initial=0) + 1
    return crowding


def _least_first(crowding: IntArray) -> IntArray:
    return normalize(crowding - crowding.min(), reverse=True)


def _labelled(constraints: Sequence[SpreadConstraint], nodes: Nodes) -> Mask:
    labelled: Mask = np.logical_and.reduce([nodes.domains(constraint.topology_key) >= 0 for constraint in constraints])
    return labelled


def _eligible(constraint: SpreadConstraint, pod: Pod, nodes: Nodes, labelled: Mask) -> Mask:
    """Mark the nodes that make up the domains. The scheduler's own node selector counts as the pod's."""
    eligible = labelled.copy()
    if constraint.honor_node_affinity:
        eligible &= nodes.in_pool()
        if pod.node_terms is not None:
            eligible &= nodes.matching(pod.node_terms)
    if constraint.honor_taints:
        barring = nodes.count_taints(lambda taint: taint.effect != "PreferNoSchedule" and not taint.tolerated_by(pod))
        eligible &= barring == 0
    return eligible


def _domain_totals(constraint: SpreadConstraint, pod: Pod, nodes: Nodes, eligible: Mask) -> IntArray:
    # Unlike elsewhere in Kubernetes, an empty selector counts no pods here.
    if constraint.selector is None or not constraint.selector.requirements:
        return np.zeros(len(nodes), np.int64)
    query = PodQuery(selector=constraint.selector, namespaces=frozenset([pod.namespace]), with_terminating=False)
    return nodes.domain_totals(constraint.topology_key, nodes.count_pods(query) * eligible)


def _count_domains(constraint: SpreadConstraint, nodes: Nodes, eligible: Mask) -> int:
    return int(np.count_nonzero(np.bincount(nodes.domains(constraint.topology_key)[eligible])))
