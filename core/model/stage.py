"""How far a workload has come and how it began, where its pods do not show that."""

import enum

from moorage.core.model.base import Value


class Step(enum.StrEnum):
    ENQUEUED = "Enqueued"
    """Its booking is granted."""
    GATHERING = "Gathering"
    """Its time to gather its gang runs."""
    GATHERED = "Gathered"
    """It has had all its members."""
    DISSOLVED = "Dissolved"
    """The time ran out, and its pods go one by one."""
    FAILED = "Failed"
    """The time ran out, and so have its pods."""


class Stage(Value, frozen=True):
    step: Step
    since: float


class PinnedQueue(Value, frozen=True):
    """What a job that is only pods keeps from its first bind until all have ended, whichever come and go."""

    # Of its first pod. Those that succeeded and are older belong to an earlier job of its name.
    created: float
    queue: str
    accounts: tuple[str, ...] = ()
