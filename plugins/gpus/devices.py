"""What is free on each node's GPUs, in units of which a device has 1,000 for each of its MiB."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moorage.core.api import GPU, GpuSeat, GpuShare, IntArray, NodeInfo, Nodes, Pod, gpu_memory

THOUSANDTHS = 1000


class Devices(NamedTuple):
    """Each has a row for each node."""

    total: IntArray
    # The MiB of each, or 0 where the node does not say.
    memory: IntArray
    # How many nobody uses. It is negative where room is held that is not free yet.
    whole: IntArray
    # What is left of each shared one, padded with zeros.
    rests: IntArray

    @staticmethod
    def of(nodes: Nodes) -> "Devices":
        summary = nodes.summary(_summarize)
        if not len(summary):
            summary = np.zeros((0, 3), np.int64)
        return Devices(summary[:, 0], summary[:, 1], summary[:, 2], summary[:, 3:])

    @property
    def size(self) -> IntArray:
        return np.maximum(self.memory, 1) * THOUSANDTHS

    def need(self, share: GpuShare) -> IntArray:
        """Return what it takes of one device. Where the memory is not known, a size in MiB fits none."""
        if share.memory:
            return np.where(self.memory > 0, share.memory * THOUSANDTHS, self.size + 1)
        return np.maximum(self.memory, 1) * share.thousandths


def rests_on(node: NodeInfo) -> dict[int, int]:
    """Give what is left of each slot that is in use."""
    size, rests = max(gpu_memory(node.node), 1) * THOUSANDTHS, dict[int, int]()
    for seat in seats(node.pods):
        taken = math.ceil(seat.part * size)
        for slot in seat.slots:
            rests[slot] = max(rests.get(slot, size) - taken, 0)
    return rests


def seats(pods: Iterable[Pod]) -> list[GpuSeat]:
    return [seat for pod in pods if pod.allotted and (seat := GpuSeat.of(pod))]


def _summarize(node: NodeInfo) -> list[int]:
    count, rests = node.node.allocatable.get(GPU, 0), rests_on(node)
    whole = count - node.requested.get(GPU, 0) - len(rests)
    return [count, gpu_memory(node.node), whole, *filter(None, rests.values())]
