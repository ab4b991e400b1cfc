"""What may be done for a workload that does not fit, and who is safe from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

from moorage.core.framework.plugin import Uses
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.pod import Pod


@dataclass(frozen=True, kw_only=True, slots=True)
class Victim:
    """A running pod of one of our workloads that could be evicted."""

    pod: Pod
    queue: QueueInfo
    # Its workload's.
    priority: int
    preemptible: bool
    started: float
    # Its workload has more than its minimum, and goes on without it.
    extra: bool
    # Its gang is below its minimum, and is being released for nobody's sake.
    broken: bool = False
    # Its `Membership.worth`.
    worth: int = 0
    # The queue and the priority of the workload that would get its room, unless it is broken.
    asker: QueueInfo | None = None
    asker_priority: int = 0


@dataclass(frozen=True)
class Shield:
    """Returns the time until which a victim is safe, `math.inf` for ever, or None. It may read only what it `uses`."""

    until: Callable[[Victim, View], float | None]
    _: KW_ONLY
    uses: Uses = ()


@dataclass(frozen=True)
class Budget:
    """Names the budgets that a pod's eviction draws on, each with how many evictions it allows in all."""

    allowances: Callable[[Pod, View], Mapping[str, int]]
    _: KW_ONLY
    uses: Uses = ()


@dataclass(frozen=True, kw_only=True)
class Preemption:
    """Whom a queue's workloads may evict. Queues name it; the first one serves those that name none."""

    name: str
    # Lower priorities in the same queue.
    within: bool
    # Other queues' work that has a worse claim.
    across: bool
    # The cheapest go first, after the worst claims. Among equals, the fewest and then the youngest.
    cost: Callable[[Victim], tuple[float, ...]]


@dataclass(frozen=True, kw_only=True)
class Consolidation:
    """Move up to so many pods for a waiting workload, if all of them fit elsewhere."""

    most: int


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """Hold room for a workload that has waited so many seconds, unless `depth` others hold nodes that it could use."""

    after: float
    depth: int
    # For how many seconds a hold with no expected start lasts. It then pauses for as long, and next lasts twice that.
    patience: float = math.inf


@dataclass(frozen=True, kw_only=True)
class GangRelease:
    """Evict what is left of a gang that has been below its minimum for so many seconds."""

    after: float


Tactic = Preemption | Consolidation | Reservation | GangRelease
