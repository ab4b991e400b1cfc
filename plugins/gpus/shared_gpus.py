"""Which real GPUs the shares on a node use, and which of those a reservation pod still holds.

The kubelet frees a pod's GPU once the pod has ended, whatever finalizers it has, and no pod can ask for a given GPU.
So the sharing pods' own annotations say what is in use, and a reservation pod counts for the GPU that it reports.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from moorage.core.api import ALLOTTED, RESERVATIONS, RESERVED_SLOT, RESERVED_UUID, GpuSeat, Pod

# The GPUs of a bound pod's slots, in their order. Each is a UUID, or a CDI name that ends in one.
DEVICE_NAMES = f"{ALLOTTED}gpu-uuids"

_UUID = re.compile(r"GPU-[-0-9a-fA-F]{8,64}")


def slot_of(pod: Pod) -> int | None:
    """Return the slot that a reservation pod was made for, or None for any other pod."""
    slot = pod.labels.get(RESERVED_SLOT, "") if pod.namespace == RESERVATIONS else ""
    return int(slot) if slot.isdecimal() else None


def report_of(reservation: Pod) -> str:
    """Return what a reservation pod has said of its GPU, which is an error message if it got none."""
    return dict(reservation.allotted).get(RESERVED_UUID, "")


def uuid_of(reservation: Pod) -> str:
    return report if _UUID.fullmatch(report := report_of(reservation)) else ""


@lru_cache(maxsize=4096)
def _uuids_in(names: str) -> tuple[str, ...]:
    return tuple(_UUID.findall(names))


class SharedGpus:
    """The shared GPUs of one node, from the pods that occupy it.

    Attributes:
        slots: The UUIDs of each slot that has a pod. There is none until one of those is bound. There are several only
            if its reservation pod was replaced between two binds.
        in_use: All of those UUIDs.
        reservations: The reservation pods, terminating ones too, in name order.
        lost: The slots that use a GPU which no reservation pod holds. The kubelet could give that to any pod.
    """

    def __init__(self, pods: Iterable[Pod]) -> None:
        self.slots: dict[int, set[str]] = {}
        self.reservations: list[Pod] = []
        for pod in (pod for pod in pods if pod.allotted):
            if slot_of(pod) is not None:
                self.reservations.append(pod)
            elif seat := GpuSeat.of(pod):
                uuids = _uuids_in(dict(pod.allotted).get(DEVICE_NAMES, ""))
                for index, slot in enumerate(seat.slots):
                    self.slots.setdefault(slot, set()).update(uuids[index : index + 1])
        self.in_use = {uuid for uuids in self.slots.values() for uuid in uuids}
        held = {uuid_of(pod) for pod in self.reservations if not pod.terminating}
        self.lost = sorted(slot for slot, uuids in self.slots.items() if not uuids <= held)

    @property
    def taken(self) -> int:
        """How many GPUs the slots take."""
        return max(len(self.in_use) + sum(not uuids for uuids in self.slots.values()), len(self.slots))

    @property
    def is_beyond_recovery(self) -> bool:
        """Whether new reservation pods were made for a lost GPU, and all got others. Some other pod then has it."""
        if not (self.lost and all(uuid_of(pod) and not pod.terminating for pod in self.reservations)):
            return False
        return bool(self._unneeded())

    def holder_of_new(self, slot: int) -> Pod | None:
        """Return the reservation pod of a slot that has no UUID yet. One that got another slot's GPU is that slot's."""
        own = (pod for pod in self.reservations if slot_of(pod) == slot and not pod.terminating)
        return min((pod for pod in own if uuid_of(pod) not in self.in_use), key=_unreported, default=None)

    def leftovers(self) -> list[Pod]:
        """List the reservation pods that nothing needs.

        While a GPU is lost there are none, since each that stays leaves the device plugin one wrong choice fewer.
        """
        return [] if self.lost else self._unneeded()

    def _unneeded(self) -> list[Pod]:
        new = [self.holder_of_new(slot) for slot, uuids in self.slots.items() if not uuids]
        needed = {pod.key for pod in new if pod}
        return [
            pod
            for pod in self.reservations
            if pod.terminating or not (pod.key in needed or uuid_of(pod) in self.in_use)
        ]


def _unreported(reservation: Pod) -> bool:
    return not report_of(reservation)
