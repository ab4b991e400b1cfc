"""Devices, their shares and partitions, and what those cost in quota. No vendor is known here.

A node's shared GPUs go by slot. A slot is in use while it has a pod, and a reservation pod gives it a real GPU.
Whole GPUs are only counted, since the kubelet picks them.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, cast

from moorage.core.model.devices import DeviceResult
from moorage.core.model.node import Node
from moorage.core.model.pod import ALLOTTED, Allotment, GpuShare, Partitions, Pod
from moorage.core.model.resources import Resources, add, total

THOUSANDTHS = 1000

RESERVATIONS, RESERVED_SLOT, RESERVED_UUID = "moorage-gpu-reservations", "moorage.dev/gpu-slot", "uuid"

_SLOTS, _PART = f"{ALLOTTED}gpu-slots", f"{ALLOTTED}gpu-part"
_SLOT_LIST = r"[0-9]{1,4}(,[0-9]{1,4}){0,1023}"


@dataclass(frozen=True)
class DeviceType:
    """One vendor's kind of device, as its device plugin and its node labels present it.

    Attributes:
        resource: The extended resource of one whole device.
        memory_label: The node label that gives the MiB of each device.
        model_label: The node label that names their model.
        partitions: A regular expression for the whole names of the resources that are partitions of a device. In
            quota each also counts as `resource`: as many times as the first group says, or once if there is none.
        classes: The DeviceClasses of its DRA driver. A device of any of them counts as one `resource`.
    """

    resource: str
    _: KW_ONLY
    memory_label: str = ""
    model_label: str = ""
    partitions: str = ""
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        re.compile(self.partitions)


class DeviceTypes:
    """All the device types that a policy knows. `gpu` is the one that pods can share and that reports count."""

    def __init__(self, gpu: DeviceType, *others: DeviceType) -> None:
        self.gpu, self._all = gpu, (gpu, *others)
        self.resources = frozenset(each.resource for each in self._all)
        self.by_class = {name: each.resource for each in self._all for name in each.classes}
        self._partitions = lru_cache(maxsize=4096)(self._find_partitions)

    def partitions_in(self, amounts: Resources) -> Partitions:
        return self._partitions(tuple(amounts))

    def with_partitions(self, amounts: Resources) -> Resources:
        """Return the amounts with their partitions also counted as whole devices."""
        return _with_partitions(amounts, self.partitions_in(amounts))

    def model_on(self, node: Node) -> str:
        return next(filter(None, (node.labels.get(each.model_label) for each in self._all)), "")

    def _find_partitions(self, names: tuple[str, ...]) -> Partitions:
        found = []
        for device in self._all:
            for name in sorted(names):
                if device.partitions and (match := re.fullmatch(device.partitions, name)):
                    size = match[1] if match.lastindex else ""
                    found.append((name, device.resource, int(size) if size and size.isdecimal() else 1))
        return tuple(found)


class GpuSeat(NamedTuple):
    """The shared GPUs that a pod was given: their slots on its node, and its part of each."""

    slots: tuple[int, ...]
    part: Fraction

    @staticmethod
    def of(pod: Pod) -> "GpuSeat | None":
        return _seat(pod.allotted) if pod.allotted else None

    def allotment(self) -> dict[str, str]:
        return {_SLOTS: ",".join(map(str, sorted(self.slots))), _PART: str(self.part)}


@lru_cache(maxsize=4096)
def _seat(allotted: Allotment) -> GpuSeat | None:
    slots, part = (dict(allotted).get(key, "") for key in (_SLOTS, _PART))
    if not (re.fullmatch(_SLOT_LIST, slots) and re.fullmatch(r"1|[0-9]{1,9}/[1-9][0-9]{0,8}", part)):
        return None
    return GpuSeat(tuple(sorted({*map(int, slots.split(","))})), min(Fraction(part), Fraction(1)))


def claimed_devices(pod: Pod) -> list[DeviceResult]:
    """List the devices that the pod's claims have been allocated."""
    claims = pod.devices.claims if pod.devices else ()
    return [result for claim in claims if claim.allocation for result in claim.allocation.results]


def claimed_indexes(pod: Pod, node: Node, resources: Collection[str]) -> list[int]:
    """Give the places of the pod's claimed devices among those that the node offers as one of these resources."""
    if not (pod.devices and node.devices):
        return []
    own = {(each.pool_key, each.device) for each in claimed_devices(pod) if not each.admin_access}
    listed = (each for resource in sorted(resources) for each in node.devices.by_resource.get(resource, ()))
    return [at for at, each in enumerate(listed) if each in own]


def stated_memory(node: Node, label: str) -> int:
    """Return the MiB that this label gives for each of the node's devices, or 0 if it does not say."""
    stated = node.labels.get(label, "")
    return int(stated) if stated.isdecimal() and len(stated) < 10 else 0


def part_of(share: GpuShare, memory: int) -> Fraction:
    """Return the part that a share takes of a device with so many MiB.

    A share of memory is next to nothing where that size is unknown, so that quota is not given as why its pod waits.
    """
    return Fraction(share.memory, memory) if share.memory and memory else Fraction(share.thousandths or 1, THOUSANDTHS)


def exactly(amount: Fraction) -> int:
    """Pass a Fraction off as an amount. Only quota may hold one; it mixes with integers and loses nothing."""
    return amount.numerator if amount.denominator == 1 else cast(int, amount)


def cost_of(pod: Pod) -> Resources:
    """Return what the pod counts in its queue: its requests, with its claims, share and partitions as whole devices."""
    cost = _with_partitions(pod.requests, pod.partitions) if pod.partitions else pod.requests
    if pod.devices and pod.devices.cost:
        cost = add(cost, pod.devices.cost)
    if not pod.shared_device:
        return cost
    if seat := GpuSeat.of(pod):
        return add(cost, {pod.shared_device: exactly(seat.part * len(seat.slots))})
    if share := pod.share:
        return add(cost, {pod.shared_device: exactly(part_of(share, share.counted_on) * share.devices)})
    return cost


def total_cost(pods: Iterable[Pod]) -> Resources:
    """Return what pods that start together count in their queue. A claim that they share counts once."""
    costs, shared = [], set[str]()
    for pod in pods:
        costs.append(cost_of(pod))
        for claim in (
            (each for each in pod.devices.claims if each.key and not each.paid_by_other) if pod.devices else ()
        ):
            costs += [add({}, claim.cost(), -1)] if claim.key in shared else []
            shared.add(claim.key)
    return total(costs)


def _with_partitions(amounts: Resources, partitions: Partitions) -> Resources:
    for name, device, size in partitions:
        amounts = add(amounts, {device: size * amounts.get(name, 0)})
    return amounts
