"""The figures behind a wait, for those who ask."""

from collections.abc import Mapping
from typing import NamedTuple

from moorage.core.events import Decision
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Account


class Shortage(NamedTuple):
    """A queue's limit that leaves too little."""

    queue: str
    account: Account
    limit: int
    left: int
    needed: int

    @property
    def short_by(self) -> int:
        return self.needed - self.left


class Diagnosis(NamedTuple):
    # What the planner would do for it if its turn were now, or else why it waits.
    verdict: Decision | Cause
    # No amount of waiting for others would start it.
    stuck: bool = False
    shortages: tuple[Shortage, ...] = ()
    # By plugin and reason, how many nodes refuse it.
    objections: Mapping[tuple[str, str], int] = {}
