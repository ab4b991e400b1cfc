"""KAI's bin packing: the node with the fewest free GPUs or, for a pod without any, free cores."""

from functools import partial

from moorage.core.api import GPU, ArrayScorer, Depends, GpuSeat, IntArray, NodeInfo, Nodes, Pod, View, normalize
from moorage.integrations.kai.keys import SCHEDULER


def _free(pod: Pod, nodes: Nodes, view: View) -> IntArray:
    if not (pod.share or GPU in pod.requests):
        return nodes.free("cpu").clip(0)
    free: IntArray = nodes.free(GPU) * 1000 - nodes.summary(_shared).sum(axis=1)
    return free.clip(0)


def _shared(node: NodeInfo) -> list[int]:
    """In thousandths of a GPU."""
    return [int(sum(seat.part * len(seat.slots) for seat in filter(None, map(GpuSeat.of, node.pods))) * 1000)]


SCORER = ArrayScorer(
    _free,
    reads=("requests", "share", "allotted"),
    depends=Depends.LOAD,
    when=lambda pod: pod.scheduler == SCHEDULER,
    normalize=partial(normalize, reverse=True),
)
