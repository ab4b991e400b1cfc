"""Which nodes have devices for a pod, and which of those it gets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import count, islice

import numpy as np

from moorage.core.api import GPU, GpuSeat, IntArray, Mask, NodeInfo, Nodes, Pod, Refusal, View, gpu_memory
from moorage.plugins.gpus.devices import THOUSANDTHS, Devices, rests_on
from moorage.plugins.vendors import NVIDIA

_LACK = "node(s) didn't have enough resources: "
_NONE, _SHARED = Refusal(f"{_LACK}GPUs"), Refusal(f"{_LACK}GPUs that nobody shares", eviction_helps=True)
_FULL = Refusal(f"{_LACK}room on one GPU", eviction_helps=True)
_SMALL = Refusal(f"{_LACK}GPU memory")
_UNSTATED = Refusal("node(s) didn't state their GPU memory in the label nvidia.com/gpu.memory, which gpu-memory needs")
_SLICED = Refusal("node(s) had only MIG slices, which cannot be shared")


def check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    devices = Devices.of(nodes)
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
    able = (devices.rests >= need[:, None]).sum(axis=1) + devices.whole
    # While a hold waits for a device, joining any could keep it from coming free.
    yield _FULL, ~unfit & ((able < pod.share.devices) | (devices.whole < 0))


def check_slices(pod: Pod, node: NodeInfo, view: View) -> Refusal | None:
    """With the strategy `single`, slices are offered as GPUs."""
    return _SLICED if "-MIG-" in node.node.labels.get(NVIDIA.model_label, "") else None


def room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> IntArray:
    devices = Devices.of(nodes)
    bounds: IntArray = np.minimum(
        sum(np.minimum(_copies(pod, devices), number) for pod, number in copies), _by_volume(copies, devices)
    )
    return bounds


def _copies(pod: Pod, devices: Devices) -> IntArray:
    if pod.share is None:
        return np.floor_divide(np.maximum(devices.whole, 0), pod.requests[GPU], dtype=np.int64)
    need = np.maximum(devices.need(pod.share), 1)
    places: IntArray = (devices.rests // need[:, None]).sum(axis=1) + devices.whole.clip(0, 2**20) * (
        devices.size // need
    )
    places //= pod.share.devices
    return places


def _by_volume(copies: Sequence[tuple[Pod, int]], devices: Devices) -> IntArray:
    """Unlike members take at least as much as the smallest each."""
    sizes = (devices.need(pod.share) * pod.share.devices if pod.share else devices.size for pod, _ in copies)
    free: IntArray = devices.rests.sum(axis=1) + devices.whole.clip(0, 2**20) * devices.size
    free //= np.maximum(np.minimum.reduce(list(sizes)), 1)
    return free


def detail(pod: Pod, node: NodeInfo) -> list[str]:
    rests, memory = rests_on(node), gpu_memory(node.node)
    unused = max(node.node.allocatable.get(GPU, 0) - node.requested.get(GPU, 0) - len(rests), 0)
    in_memory = bool(pod.share and pod.share.memory and memory)

    def spoken(units: int) -> str:
        return f"{units // THOUSANDTHS} MiB" if in_memory else f"{units // max(memory, 1) / THOUSANDTHS:g}"

    asked = f"{pod.requests.get(GPU, 0)} whole"
    if share := pod.share:
        asked = f"{share.devices} x " + (
            f"{share.memory} MiB" if share.memory else f"{share.thousandths / THOUSANDTHS:g}"
        )
    left = ", ".join(map(spoken, sorted(rests.values(), reverse=True))) or "none"
    size = f"{memory} MiB" if memory else "not stated"
    figures = f"requested: {asked}, unused: {unused}, left of shared: {left}, memory: {size}"
    return [f"Node didn't have enough resources: GPUs, {figures}"]


def allot(pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
    """The fullest devices that have room."""
    (node,) = nodes
    return seat_on(node, pod, first=None)


def seat_on(node: NodeInfo, pod: Pod, first: int | None) -> Mapping[str, str]:
    """`first` asks for a device that has so many thousandths left."""
    assert pod.share is not None
    memory, rests = gpu_memory(node.node), rests_on(node)
    part = Fraction(pod.share.thousandths, THOUSANDTHS)
    if pod.share.memory:
        part = Fraction(pod.share.memory, max(memory, pod.share.memory))
    need = math.ceil(part * max(memory, 1) * THOUSANDTHS)
    unused = islice((slot for slot in count() if slot not in rests), pod.share.devices)
    options = [(rest // max(memory, 1), slot) for slot, rest in rests.items() if rest >= need]
    options += [(THOUSANDTHS, slot) for slot in unused]
    options.sort(key=lambda option: (option[0] != first, option))
    return GpuSeat(tuple(slot for _, slot in options[: pod.share.devices]), part).allotment()
