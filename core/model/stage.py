"""Facts about a workload's progress that its pods do not show."""

import enum

from moorage.core.model.base import Value


class Step(enum.StrEnum):
    """Whether a group is enqueued, as in Volcano, or how far its gang timeout has come, as in YuniKorn."""

    ENQUEUED = "Enqueued"
    """Its `Booking` is granted, so its pods may be scheduled."""
    GATHERING = "Gathering"
    """Its gang timeout is running."""
    GATHERED = "Gathered"
    """It has had all its members."""
    DISSOLVED = "Dissolved"
    """The time ran out, and its pods are scheduled one by one."""
    FAILED = "Failed"
    """The time ran out, and its waiting pods are failed."""


class Stage(Value, frozen=True):
    """The step that a workload is at, and when it got there."""

    step: Step
    since: float


class PinnedQueue(Value, frozen=True):
    """The queue that a job of pods alone keeps from its first bind until all have ended, whichever come and go.

    `created` is that of its first pod. Succeeded pods that are older belong to an earlier job of its name.
    """

    created: float
    queue: str
    accounts: tuple[str, ...] = ()
