"""Holds: room that is kept for pods that cannot take it yet."""

import enum

from moorage.core.model.admission import Grant
from moorage.core.model.base import Value
from moorage.core.model.pod import Binding
from moorage.core.model.workload import Member, MemberPhase


class Purpose(enum.StrEnum):
    PREEMPTION = "Preemption"
    """Its victims have yet to go."""
    RESERVATION = "Reservation"
    """It is starved, and waits for pods to end by themselves."""
    PROVISIONING = "Provisioning"
    """It is admitted on quota, and waits for a pool to grow."""


class Hold(Value, frozen=True, kw_only=True):
    """It charges the workload's queue, and pins the nodes that its places name."""

    # The workload's key if its minimum is held, and the pod's for a pod that starts alone.
    key: str
    workload: str
    purpose: Purpose
    # A place with no node holds quota alone, in `pool` if that is given.
    places: tuple[Binding, ...]
    pool: str = ""
    # The pods that must go first.
    awaits: tuple[Binding, ...] = ()
    # When time limits say that they will have, as of the decision.
    start: float | None = None
    # The state and the time that it was decided on.
    seq: int = 0
    since: float = 0.0
    # When the first was, if this one renews it.
    began: float | None = None
    # The flavors whose quota it holds, for a job that is to be admitted.
    grants: tuple[Grant, ...] = ()

    @property
    def first_held(self) -> float:
        return self.since if self.began is None else self.began

    @property
    def nodes(self) -> set[str]:
        return {place.node for place in self.places if place.node}


def is_held_by(hold: Hold, place: Binding, member: Member) -> bool:
    """Say whether the pod of that name is still the one that the place was meant for."""
    return (member.pod.uid, member.workload_key, member.phase) == (place.uid, hold.workload, MemberPhase.PENDING)
