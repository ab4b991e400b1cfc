"""Where KAI places a pod: its filter by MIG strategy, and its bin packing."""

from functools import partial

from moorage.core.api import (
    GPU,
    ArrayScorer,
    Depends,
    Filter,
    GpuSeat,
    IntArray,
    NodeInfo,
    Nodes,
    Pod,
    Refusal,
    View,
    cost_of,
    normalize,
)
from moorage.integrations.kai.keys import SCHEDULER
from moorage.integrations.shared.gpus import MIG_PREFIX

_MIG_ENABLED, _STRATEGY = "node-role.kubernetes.io/mig-enabled", "nvidia.com/mig.strategy"


def _wants_a_gpu(pod: Pod) -> bool:
    return pod.scheduler == SCHEDULER and GPU in cost_of(pod)


def _check_strategy(pod: Pod, node: NodeInfo, view: View) -> Refusal | None:
    """Refuse a MIG node whose strategy does not serve the pod's sort of request."""
    labels, asks_for_profile = node.node.labels, any(name.startswith(MIG_PREFIX) for name in pod.requests)
    has_profiles = any(name.startswith(MIG_PREFIX) for name in node.node.allocatable)
    if labels.get(_MIG_ENABLED, str(has_profiles)).lower() != "true":
        return None
    strategy = labels.get(_STRATEGY)
    if (strategy == "mixed" and not asks_for_profile) or (strategy == "single" and GPU not in pod.requests):
        return Refusal(f"node(s) had the MIG strategy {strategy}, which does not serve this request")
    return None


FILTERS = (Filter(_check_strategy, when=_wants_a_gpu, reads=("requests", "share"), depends=Depends.NODE),)


def _free(pod: Pod, nodes: Nodes, view: View) -> IntArray:
    """Return each node's free GPUs or, for a pod without any, its free cores. The fewest win."""
    if not (pod.share or GPU in pod.requests):
        return nodes.free("cpu").clip(0)
    free: IntArray = nodes.free(GPU) * 1000 - nodes.summary(_shared).sum(axis=1)
    return free.clip(0)


def _shared(node: NodeInfo) -> list[int]:
    """Return how much of the node's GPUs is given to shares, in thousandths."""
    return [int(sum(seat.part * len(seat.slots) for seat in filter(None, map(GpuSeat.of, node.pods))) * 1000)]


SCORER = ArrayScorer(
    _free,
    reads=("requests", "share", "allotted"),
    depends=Depends.LOAD,
    when=lambda pod: pod.scheduler == SCHEDULER,
    normalize=partial(normalize, reverse=True),
)
