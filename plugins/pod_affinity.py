"""Honours inter-pod affinity and anti-affinity, required and preferred, in both directions."""

from collections.abc import Iterator, Sequence

import numpy as np

from moorage.core.api import (
    NAMESPACE,
    SELECTED_LABELS,
    About,
    AffinityTerm,
    ArrayFilter,
    ArrayScorer,
    Depends,
    IntArray,
    Mask,
    Nodes,
    Pod,
    PodQuery,
    Refusal,
    Selector,
    View,
    hookimpl,
    nobody,
    normalize,
)

_READS = ("affinity", "namespace", SELECTED_LABELS)

_NO_MATCH = Refusal("node(s) didn't match pod affinity rules")
_OWN_ANTI_AFFINITY = Refusal("node(s) didn't match pod anti-affinity rules", eviction_helps=True)
_OTHERS_ANTI_AFFINITY = Refusal("node(s) didn't satisfy existing pods anti-affinity rules", eviction_helps=True)

# How much a placed pod's required affinity draws the pods that it selects; kube-scheduler's default.
_REQUIRED_AFFINITY_WEIGHT = 1


@hookimpl
def moorage_about() -> About:
    return About(rank=170)


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [
        ArrayFilter(
            _check_affinity, when=_required_affinity, reads=_READS, depends=Depends.TOPOLOGY, helped_by=_may_satisfy
        ),
        # No `when`: a placed pod's anti-affinity also binds pods that have no affinity of their own.
        ArrayFilter(_check_anti_affinity, reads=_READS, depends=Depends.TOPOLOGY, helped_by=nobody, room=_room),
    ]


@hookimpl
def moorage_scorers() -> list[ArrayScorer]:
    return [ArrayScorer(_score, reads=_READS, depends=Depends.TOPOLOGY, weight=2, normalize=_from_lowest)]


def _required_affinity(pod: Pod) -> list[AffinityTerm]:
    return [term for term in pod.affinity if term.weight is None and not term.anti]


def _required_anti_affinity(pod: Pod) -> list[AffinityTerm]:
    return [term for term in pod.affinity if term.weight is None and term.anti]


def _check_affinity(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    terms = _required_affinity(pod)
    # Only a pod that matches all the terms counts for any of them.
    matches = _count_selected(terms, nodes, view)
    has_match = [nodes.domain_totals(term.topology_key, matches) > 0 for term in terms]
    labels = view.namespace_labels(pod.namespace)
    if not np.any(has_match) and all(term.selects(pod, labels) for term in terms):
        # The first of a series that wants its own kind for company may go wherever the keys are.
        has_match = [nodes.domains(term.topology_key) >= 0 for term in terms]
    yield _NO_MATCH, ~np.logical_and.reduce(has_match)


def _may_satisfy(pod: Pod, other: Pod) -> bool:
    """Say whether placing the other pod could satisfy this one's required affinity."""
    terms = _required_affinity(pod)
    if not all(term.selector and term.selector.matches(other.labels) for term in terms):
        return False
    # A fellow member under the same terms can only go where this pod already could.
    twin = not other.node and _required_affinity(other) == terms
    return not (twin and all(term.selector and term.selector.matches(pod.labels) for term in terms))


def _check_anti_affinity(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for term in _required_anti_affinity(pod):
        selected = _count_selected([term], nodes, view, held=True)
        yield _OWN_ANTI_AFFINITY, nodes.domain_totals(term.topology_key, selected) > 0
    for term in view.terms_selecting(pod):
        if term.anti and term.weight is None:
            carriers = nodes.count_pods(PodQuery(carrying=term, with_held=True))
            yield _OTHERS_ANTI_AFFINITY, nodes.domain_totals(term.topology_key, carriers) > 0


def _room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> int | None:
    """Bound pods that all repel each other to one for each domain. Nodes without the key take any number."""
    pods = [pod for pod, _ in copies]
    labels = view.namespace_labels(pods[0].namespace)
    terms = _required_anti_affinity(pods[0])
    mutual = (term for term in terms if all(term in pod.affinity and term.selects(pod, labels) for pod in pods))
    labelings = (nodes.domains(term.topology_key) for term in mutual)
    bounds = (
        len(np.unique(domains[(domains >= 0) & (slots > 0)])) + int(slots[domains < 0].sum()) for domains in labelings
    )
    return min(bounds, default=None)


def _score(pod: Pod, nodes: Nodes, view: View) -> IntArray | None:
    counted_terms = [(term, _count_selected([term], nodes, view)) for term in pod.affinity if term.weight is not None]
    counted_terms += [
        (term, nodes.count_pods(PodQuery(carrying=term)))
        for term in view.terms_selecting(pod)
        if term.weight is not None or not term.anti
    ]
    if not counted_terms:
        return None
    total = np.zeros(len(nodes), np.int64)
    for term, counts in counted_terms:
        weight = term.weight or _REQUIRED_AFFINITY_WEIGHT
        total += nodes.domain_totals(term.topology_key, counts) * (-weight if term.anti else weight)
    return total


def _from_lowest(scores: IntArray) -> IntArray:
    return normalize(scores - scores.min())


def _count_selected(terms: Sequence[AffinityTerm], nodes: Nodes, view: View, *, held: bool = False) -> IntArray:
    """Count on each node the pods that all the terms select."""
    selectors = [term.selector for term in terms if term.selector is not None]
    if len(selectors) < len(terms):
        return np.zeros(len(nodes), np.int64)
    selector = Selector(tuple(requirement for each in selectors for requirement in each.requirements))
    scopes = [scope for term in terms if (scope := _namespaces(term, view)) is not None]
    namespaces = frozenset.intersection(*scopes) if scopes else None
    return nodes.count_pods(PodQuery(selector=selector, namespaces=namespaces, with_held=held))


def _namespaces(term: AffinityTerm, view: View) -> frozenset[str] | None:
    """Return the namespaces that the term selects, or None for all."""
    if term.namespace_selector is None:
        return frozenset(term.namespaces)
    if not term.namespace_selector.requirements:
        return None
    selected = (each.name for each in view.objects(NAMESPACE) if term.namespace_selector.matches(each.labels))
    return frozenset((*term.namespaces, *selected))
