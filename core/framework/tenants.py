"""How a plugin has the past usage of tenants kept, so that they can take turns by it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moorage.core.framework.plugin import StateSlice
from moorage.core.model.objects import Kind, Object
from moorage.core.model.past_usage import PastUsage, UsageLedger

# A policy has this slice if it has a `TenantSource`. The core updates it, since that takes the whole state.
LEDGER = StateSlice("past-usage", type=UsageLedger, initial=UsageLedger())


class Tenant(NamedTuple):
    """What a tenant's object says: the weight that its usage is divided by, and that usage as it was last written."""

    weight: float = 1.0
    recorded: PastUsage | None = None


@dataclass(frozen=True, kw_only=True)
class TenantSource:
    """Makes each object of a kind a tenant, which a job names by that object's key in `Terms.tenant`.

    Attributes:
        read: A `recorded` usage can only raise the one that is known. Read it from a `Field`, since a change to this
            kind's `extra` alone has no job translated again.
        half_life: After so many seconds, usage counts half as much.
        interval: Tenants are compared anew so often, and whenever what one of them holds changes.
        entry_penalty: The part of what a job is admitted with that is added to its tenant's average at once.
        weights: What a core, a byte or a device of each resource counts, if not 1.
    """

    kind: Kind[Any]
    read: Callable[[Object[Any]], Tenant]
    half_life: float
    interval: float
    entry_penalty: float = 0.0
    weights: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 < self.half_life < math.inf and 1 <= self.interval < math.inf):
            raise ValueError("a half-life must be above 0, an interval at least a second, and both finite")

    def score(self, amounts: Mapping[str, float], weight: float) -> float:
        """Sum up a usage. The tenant with the lowest goes first, and one of weight 0 last."""
        weighed = math.fsum(amount * self.weights.get(name, 1) for name, amount in amounts.items())
        return weighed / weight if weight > 0 else math.inf
