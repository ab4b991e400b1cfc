"""What is free on each node's GPUs, which nodes have devices for a pod, and which of those it gets.

Amounts are in units of which a device has 1,000 for each of its MiB. A remainder is what is left of a shared device.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from moorage.core.api import GPU, GpuSeat, GpuShare, IntArray, Mask, NodeInfo, Nodes, Pod, Refusal, View, gpu_memory
from moorage.plugins.gpus.shared_gpus import SharedGpus

THOUSANDTHS = 1000


class Devices(NamedTuple):
    """The GPUs of some nodes, as arrays with a row for each node.

    Attributes:
        memory: The MiB of each, or 0 where the node does not say.
        whole: How many nobody uses. It is negative where capacity is held that is not free yet.
        lost: 1 where a GPU that is shared has lost its reservation pod to another pod, and else 0.
        remainders: What is left of each shared one, padded with zeros.
    """

    total: IntArray
    memory: IntArray
    whole: IntArray
    lost: IntArray
    remainders: IntArray

    @staticmethod
    def of(nodes: Nodes) -> "Devices":
        summary = nodes.summary(_summarize)
        if not len(summary):
            summary = np.zeros((0, 4), np.int64)
        return Devices(summary[:, 0], summary[:, 1], summary[:, 2], summary[:, 3], summary[:, 4:])

    @property
    def size(self) -> IntArray:
        return np.maximum(self.memory, 1) * THOUSANDTHS

    def need(self, share: GpuShare) -> IntArray:
        """Return what it takes of one device. Where the memory is not known, a size in MiB fits none."""
        if share.memory:
            return np.where(self.memory > 0, share.memory * THOUSANDTHS, self.size + 1)
        return np.maximum(self.memory, 1) * share.thousandths


def remainders_on(node: NodeInfo) -> dict[int, int]:
    """Give what is left of each slot that is in use."""
    size, remainders = max(gpu_memory(node.node), 1) * THOUSANDTHS, dict[int, int]()
    for seat in seats_of(node.pods):
        taken = math.ceil(seat.part * size)
        for slot in seat.slots:
            remainders[slot] = max(remainders.get(slot, size) - taken, 0)
    return remainders


def seats_of(pods: Iterable[Pod]) -> list[GpuSeat]:
    return [seat for pod in pods if pod.allotted and (seat := GpuSeat.of(pod))]


def _summarize(node: NodeInfo) -> list[int]:
    count, remainders = node.node.allocatable.get(GPU, 0), remainders_on(node)
    whole, lost = count - node.requested.get(GPU, 0), False
    if remainders:
        shared_gpus = SharedGpus(node.pods)
        whole, lost = whole - shared_gpus.taken, shared_gpus.is_beyond_recovery
    return [count, gpu_memory(node.node), whole, lost, *filter(None, remainders.values())]


_LACK = "node(s) didn't have enough resources: "
_NONE, _SHARED = Refusal(f"{_LACK}GPUs"), Refusal(f"{_LACK}GPUs that nobody shares", eviction_helps=True)
_FULL = Refusal(f"{_LACK}room on one GPU", eviction_helps=True)
_SMALL = Refusal(f"{_LACK}GPU memory")
_UNSTATED = Refusal("node(s) didn't state their GPU memory in the label nvidia.com/gpu.memory, which gpu-memory needs")
_LOST = Refusal("node(s) had a shared GPU that lost its reservation pod and went to another pod")


def check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    """Refuse the nodes that lack an unshared GPU, or enough left of one, for the pod."""
    devices = Devices.of(nodes)
    # A recovery that is still under way takes seconds. Pods wait for that on the node, and evict nobody elsewhere.
    if np.count_nonzero(devices.lost):
        yield _LOST, devices.lost > 0
    if pod.share is None:
        # Where even the sums say no, it is for the plugin `resources` to refuse.
        if np.count_nonzero(short := devices.whole < pod.requests[GPU]):
            yield _SHARED, short & (nodes.free(GPU) >= pod.requests[GPU])
        return
    need, few = devices.need(pod.share), devices.total < pod.share.devices
    unfit = few | (need > devices.size)
    if unfit.any():
        yield _NONE, few
        yield _UNSTATED, unfit & ~few & (devices.memory == 0)
        yield _SMALL, unfit & ~few & (devices.memory > 0)
    able = (devices.remainders >= need[:, None]).sum(axis=1) + devices.whole
    # While a hold waits for a device, joining any could keep it from coming free.
    yield _FULL, ~unfit & ((able < pod.share.devices) | (devices.whole < 0))


def room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> IntArray:
    """Bound how many of these pods fit on each node's GPUs."""
    devices = Devices.of(nodes)
    by_count = sum(np.minimum(_copies(pod, devices), number) for pod, number in copies)
    bounds: IntArray = np.minimum(by_count, _by_volume(copies, devices))
    return bounds


def _copies(pod: Pod, devices: Devices) -> IntArray:
    if pod.share is None:
        return np.floor_divide(np.maximum(devices.whole, 0), pod.requests[GPU], dtype=np.int64)
    need = np.maximum(devices.need(pod.share), 1)
    on_shared = (devices.remainders // need[:, None]).sum(axis=1)
    places: IntArray = on_shared + devices.whole.clip(0, 2**20) * (devices.size // need)
    places //= pod.share.devices
    return places


def _by_volume(copies: Sequence[tuple[Pod, int]], devices: Devices) -> IntArray:
    """Bound the pods by all that is free together: each takes at least as much as the smallest."""
    sizes = (devices.need(pod.share) * pod.share.devices if pod.share else devices.size for pod, _ in copies)
    free: IntArray = devices.remainders.sum(axis=1) + devices.whole.clip(0, 2**20) * devices.size
    free //= np.maximum(np.minimum.reduce(list(sizes)), 1)
    return free


def detail(pod: Pod, node: NodeInfo) -> list[str]:
    remainders, memory = remainders_on(node), gpu_memory(node.node)
    unused = max(node.node.allocatable.get(GPU, 0) - node.requested.get(GPU, 0) - len(remainders), 0)
    in_memory = bool(pod.share and pod.share.memory and memory)

    def formatted(units: int) -> str:
        return f"{units // THOUSANDTHS} MiB" if in_memory else f"{units // max(memory, 1) / THOUSANDTHS:g}"

    asked = f"{pod.requests.get(GPU, 0)} whole"
    if share := pod.share:
        each = f"{share.memory} MiB" if share.memory else f"{share.thousandths / THOUSANDTHS:g}"
        asked = f"{share.devices} x {each}"
    left = ", ".join(map(formatted, sorted(remainders.values(), reverse=True))) or "none"
    size = f"{memory} MiB" if memory else "not stated"
    figures = f"requested: {asked}, unused: {unused}, left of shared: {left}, memory: {size}"
    return [f"Node didn't have enough resources: GPUs, {figures}"]


def allot(pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
    """Give a share the fullest devices on which it fits."""
    (node,) = nodes
    return pick_devices(node, pod, first=None)


def pick_devices(node: NodeInfo, pod: Pod, first: int | None) -> Mapping[str, str]:
    """Return the allotment of a share on a node. `first` prefers a device that has so many thousandths left."""
    assert pod.share is not None
    memory, remainders = gpu_memory(node.node), remainders_on(node)
    part = Fraction(pod.share.thousandths, THOUSANDTHS)
    if pod.share.memory:
        part = Fraction(pod.share.memory, max(memory, pod.share.memory))
    need = math.ceil(part * max(memory, 1) * THOUSANDTHS)
    unused = islice((slot for slot in count() if slot not in remainders), pod.share.devices)
    options = [(remainder // max(memory, 1), slot) for slot, remainder in remainders.items() if remainder >= need]
    options += [(THOUSANDTHS, slot) for slot in unused]
    options.sort(key=lambda option: (option[0] != first, option))
    return GpuSeat(tuple(slot for _, slot in options[: pod.share.devices]), part).allotment()
