"""What was agreed for a pod when it started."""

from collections.abc import Mapping

import msgspec

from moorage.core.model.base import Value
from moorage.core.model.devices import PodClaim
from moorage.core.model.resources import Resources

# The type of the pod condition whose message has the terms, as JSON. The role `edit` cannot write a pod's status.
CONDITION = "moorage.dev/StartTerms"
# A queue's `maxGracePeriod`, unless it has its own.
MAX_GRACE_SECONDS = 600


class GangTerms(Value, frozen=True):
    """When a gang started, and what its minimum asked for. Members that replace lost ones inherit them."""

    began: float
    size: Mapping[str, float]

    def covers(self, amounts: Resources) -> bool:
        return all(float(amount) <= self.size.get(name, 0) for name, amount in amounts.items())


class StartTerms(Value, frozen=True, kw_only=True):
    """The terms on which a pod started. They bind until it ends, however its labels and annotations are edited.

    Attributes:
        queue: Empty in a dialect's queue, where only `user` and `time_limit` bind.
        time_limit: Its owner may shorten this, and may not lengthen it.
        max_grace: The most grace that it gets at its time limit, or when another queue preempts it.
        gang: Those of its gang, unless it joined that as an extra.
        replica: A ReplicaSet owned it, so it may have gone beyond its queue's guarantee in a rollout.
        claims: The DRA devices that it has. Its tenant can delete its claims, which frees none of those.
    """

    queue: str = ""
    user: str = ""
    time_limit: float | None = None
    preemptible: bool = True
    max_grace: int = MAX_GRACE_SECONDS
    gang: GangTerms | None = None
    replica: bool = False
    claims: tuple[PodClaim, ...] = ()

    @classmethod
    def parse(cls, message: str) -> "StartTerms | None":
        """Read the condition's message. One that is malformed counts as absent, and so is written again."""
        try:
            terms = msgspec.json.decode(message, type=cls)
        except msgspec.DecodeError:
            return None
        return terms if terms.max_grace > 0 and (terms.time_limit is None or terms.time_limit > 0) else None

    @property
    def message(self) -> str:
        return msgspec.json.encode(self).decode()
