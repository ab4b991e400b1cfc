"""Shares of GPUs, and what they and MIG profiles cost in quota.

A node's shared devices go by slot. A slot is in use while it has a pod, and a reservation pod gives it a real GPU.
Whole GPUs are only counted, since the kubelet picks them.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, cast

from moorage.core.model.node import Node
from moorage.core.model.pod import ALLOTTED, Allotment, GpuShare, Pod
from moorage.core.model.resources import Resources, add

GPU = "nvidia.com/gpu"
# Of the resources that are slices of a GPU.
MIG_PREFIX = "nvidia.com/mig-"
GPU_MODEL = "nvidia.com/gpu.product"
# In MiB.
GPU_MEMORY = "nvidia.com/gpu.memory"
THOUSANDTHS = 1000

RESERVATIONS, RESERVED_SLOT, RESERVED_UUID = "moorage-gpu-reservations", "moorage.dev/gpu-slot", "uuid"

_SLOTS, _PART = f"{ALLOTTED}gpu-slots", f"{ALLOTTED}gpu-part"
_SLOT_LIST = r"[0-9]{1,4}(,[0-9]{1,4}){0,1023}"
_MIG_PROFILE = re.compile(rf"{MIG_PREFIX}(?:[0-9]+c\.)?([0-9]{{1,2}})g\.[0-9]+gb.*")


class GpuSeat(NamedTuple):
    """The slots that a pod has on its node, and its part of each."""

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


def gpu_memory(node: Node) -> int:
    """Return the MiB of each of its GPUs, or 0 if it does not say."""
    stated = node.labels.get(GPU_MEMORY, "")
    return int(stated) if stated.isdecimal() and len(stated) < 10 else 0


def part_of(share: GpuShare, memory: int) -> Fraction:
    """Return what it would take of a device with so many MiB. With none, next to nothing: quota is not why it waits."""
    return Fraction(share.memory, memory) if share.memory and memory else Fraction(share.thousandths or 1, THOUSANDTHS)


def exactly(amount: Fraction) -> int:
    """In quota, and nowhere else, an amount of GPUs may be a Fraction. It mixes with integers and loses nothing."""
    return amount.numerator if amount.denominator == 1 else cast(int, amount)


def cost_of(pod: Pod) -> Resources:
    """Return what the pod counts in its queue: its requests, with its share and its MIG profiles as GPUs."""
    if seat := GpuSeat.of(pod) if pod.allotted else None:
        return add(pod.requests, {GPU: exactly(seat.part * len(seat.slots))})
    if share := pod.share:
        return add(pod.requests, {GPU: exactly(part_of(share, share.counted_on) * share.devices)})
    return with_profiles(pod.requests)


def with_profiles(amounts: Resources) -> Resources:
    """A profile of g compute slices counts as g GPUs."""
    counted = amounts
    for name in amounts:
        if name.startswith(MIG_PREFIX) and (profile := _MIG_PROFILE.fullmatch(name)):
            counted = add(counted, {GPU: int(profile[1]) * amounts[name]})
    return counted
