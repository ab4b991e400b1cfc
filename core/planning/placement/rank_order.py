"""Swaps the nodes of interchangeable pods, so that neighbouring ranks share a node or a topology domain."""

from collections.abc import Mapping, Sequence

from moorage.core.model.node import Node
from moorage.core.model.pod import Binding
from moorage.core.model.ranks import index_of, rank_order
from moorage.core.planning.placement.parts import parts_of
from moorage.core.planning.placement.request import PlacementRequest


def in_rank_order(
    request: PlacementRequest, bindings: Sequence[Binding], nodes: Mapping[str, Node]
) -> tuple[Binding, ...]:
    """Return the bindings with the same nodes, given to each class's pods by rank in the order of the nodes' labels.

    No pod leaves its slice. One that has devices or volumes picked for it on its node stays there.
    """
    by_pod = {binding.pod: binding for binding in bindings}
    _reorder(request, (), by_pod, nodes)
    return tuple(by_pod.values())


def _reorder(
    request: PlacementRequest, labels: tuple[str, ...], by_pod: dict[str, Binding], nodes: Mapping[str, Node]
) -> None:
    if request.topology:
        labels += (*request.topology.required, *request.topology.preferred)
    if request.has_parts:
        for part in parts_of(request, nodes):
            _reorder(part, labels, by_pod, nodes)
        return
    for pod_class in request.pod_classes:
        pods = [pod for pod in pod_class.pods if pod.key in by_pod and index_of(pod) and not by_pod[pod.key].allotment]
        used = [by_pod[pod.key].node for pod in pods]
        used.sort(key=lambda name: (*(nodes[name].labels.get(label, "") for label in labels), name))
        for pod, node in zip(sorted(pods, key=rank_order), used, strict=True):
            by_pod[pod.key] = Binding(pod.key, pod.uid, node)
