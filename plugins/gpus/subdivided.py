"""Nodes whose `nvidia.com/gpu` is not a whole device: it is a MIG slice, or a replica made by time-slicing or MPS.

GPU Feature Discovery says so in labels. A reservation pod would hold only that slice or replica, and leave the rest of
the device to anybody.
"""

from collections.abc import Iterator

from moorage.core.api import GPU, Mask, Node, NodeInfo, Nodes, NodeTerm, Pod, Refusal, Requirement, View
from moorage.plugins.vendors import NVIDIA

# What the device plugin calls its replicas if it is told to rename them.
RENAMED = f"{GPU}.shared"

_STRATEGY = f"{GPU}.sharing-strategy"
# Releases before the first label have only the second.
_REPLICATED = (
    NodeTerm((Requirement(_STRATEGY, "In", ("time-slicing", "mps")),)),
    NodeTerm((Requirement(f"{GPU}.replicas", "Gt", ("1",)),)),
)

_SLICES = Refusal("node(s) had only MIG slices, which cannot be shared")
_REPLICAS = Refusal("node(s) already shared their GPUs by time-slicing or MPS")
_THROUGH_DRA = Refusal("node(s) offered their GPUs through DRA, where a share is asked for by a claim")
_NOT_SEVERAL = Refusal("node(s) offered time-sliced or MPS replicas, of which several are not several GPUs")


def why_unshareable(node: Node) -> Refusal | None:
    if node.devices and GPU in node.devices.offers:
        # A reservation pod takes its GPU from the device plugin.
        return _THROUGH_DRA
    if any(term.matches(node.name, node.labels) for term in _REPLICATED):
        return _REPLICAS
    return _SLICES if "-MIG-" in node.labels.get(NVIDIA.model_label, "") else None


def check_share(pod: Pod, node: NodeInfo, view: View) -> Refusal | None:
    return why_unshareable(node.node)


def wants_several(pod: Pod) -> bool:
    """Say whether the pod asks for several GPUs, and does not choose its nodes by their sharing strategy."""
    if pod.requests.get(GPU, 0) < 2:
        return False
    return not any(each.key == _STRATEGY for term in pod.node_terms or () for each in term.match_expressions)


def check_several(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    """Refuse replicas to a pod that asks for several GPUs.

    With time-slicing they may all be of one device. With MPS the kubelet fails a container that asks for several.
    """
    yield _NOT_SEVERAL, nodes.matching(_REPLICATED)
