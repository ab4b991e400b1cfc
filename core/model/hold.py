"""Holds: capacity and quota that are kept for pods that cannot take them yet."""

import enum

from moorage.core.model.admission import Grant
from moorage.core.model.base import Value
from moorage.core.model.pod import Binding
from moorage.core.model.workload import Member, MemberPhase


class Purpose(enum.StrEnum):
    """Why a workload has a hold."""

    PREEMPTION = "Preemption"
    """Its victims have yet to go."""
    RESERVATION = "Reservation"
    """It is starved, and waits for pods to end by themselves."""
    PROVISIONING = "Provisioning"
    """It is admitted on quota, and waits for a pool to grow."""


class Hold(Value, frozen=True, kw_only=True):
    """Capacity kept for a workload. It counts in the workload's queue, and on the nodes that its places name.

    Attributes:
        key: The workload's key if its minimum is held, and the pod's for a pod that starts alone.
        places: The node of each pod. A place with no node holds only quota, in `pool` if that is given.
        awaits: The pods that must go first.
        start: When their time limits say that they will have gone, as of the decision.
        seq, since: The state and the time that it was decided on.
        began: When the first hold was decided, if this one renews it.
        grants: For a job that is to be admitted, the flavors whose quota it holds.
    """

    key: str
    workload: str
    purpose: Purpose
    places: tuple[Binding, ...]
    pool: str = ""
    awaits: tuple[Binding, ...] = ()
    start: float | None = None
    seq: int = 0
    since: float = 0.0
    began: float | None = None
    grants: tuple[Grant, ...] = ()

    @property
    def first_held(self) -> float:
        """When it began, counting the earlier holds that it renews."""
        return self.since if self.began is None else self.began

    @property
    def nodes(self) -> set[str]:
        return {place.node for place in self.places if place.node}


def is_held_by(hold: Hold, place: Binding, member: Member) -> bool:
    """Say whether the pod of that name is still the one that the place was meant for."""
    return (member.pod.uid, member.workload_key, member.phase) == (place.uid, hold.workload, MemberPhase.PENDING)
