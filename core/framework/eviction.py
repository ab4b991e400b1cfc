"""Eviction: which running pods are protected, and the settings of the built-in actions that evict or hold capacity."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Protocol, get_args

from moorage.core.events import ActionDecision
from moorage.core.framework.plugin import Uses
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Workload


@dataclass(frozen=True, kw_only=True, slots=True)
class Victim:
    """A running pod of one of our workloads, as a `Shield` or a `Preemption` sees it when it might be evicted.

    Attributes:
        priority, preemptible, started: Those of its workload.
        extra: Its workload is above its minimum, and goes on without this pod.
        broken: Its gang is below its minimum and is being released, so no other workload asks for its capacity.
        worth: Its `Membership.worth`.
        asker, asker_priority: The queue and the priority of the preempting workload, unless it is `broken`.
    """

    pod: Pod
    queue: QueueInfo
    priority: int
    preemptible: bool
    started: float
    extra: bool
    broken: bool = False
    worth: int = 0
    asker: QueueInfo | None = None
    asker_priority: int = 0


@dataclass(frozen=True)
class Shield:
    """A rule that protects running pods from eviction.

    Attributes:
        until: Returns the time until which the victim is safe, `math.inf` for ever, or None.
        uses: The only kinds and slices that it may read.
    """

    until: Callable[[Victim, View], float | None]
    _: KW_ONLY
    uses: Uses = ()


@dataclass(frozen=True)
class Budget:
    """A source of disruption budgets, such as PodDisruptionBudgets, which cap the evictions of a whole plan.

    Attributes:
        allowances: Names the budgets that a pod's eviction draws on, each with how many evictions it allows in all.
    """

    allowances: Callable[[Pod, View], Mapping[str, int]]
    _: KW_ONLY
    uses: Uses = ()


@dataclass(frozen=True, kw_only=True)
class Preemption:
    """A named policy of whom a queue's workloads may evict. The first one serves the queues that name none.

    Attributes:
        within: They may evict lower priorities in the same queue.
        across: They may evict other queues' work that has a worse `Claim`.
        cost: Ranks victims with equal claims, the cheapest going first. Among equals, the fewest and then the youngest
            go.
        for_extras: A workload may evict even when it has its minimum.
    """

    name: str
    within: bool
    across: bool
    cost: Callable[[Victim], tuple[float, ...]]
    for_extras: bool = True


@dataclass(frozen=True, kw_only=True)
class Consolidation:
    """Switches on moving pods: up to `most` are evicted for a waiting workload, if all of them fit elsewhere."""

    most: int


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """Switches on holding capacity for a starved workload, so that smaller ones cannot keep overtaking it.

    Attributes:
        after: How many seconds it must have waited.
        depth: It gets no hold while this many others hold nodes that it could use.
        patience: For how many seconds a hold with no expected start lasts. It then pauses for as long, and next lasts
            twice that.
    """

    after: float
    depth: int
    patience: float = math.inf


@dataclass(frozen=True, kw_only=True)
class GangRelease:
    """Switches on evicting what is left of a gang that has been below its minimum for `after` seconds."""

    after: float


class ActionContext(Protocol):
    """A workload that does not fit, as an `Action` is given it.

    pods: those that must start together. A job that waits for admission has only expected ones.
    over_quota: it lacks quota, and not only nodes.
    """

    workload: Workload
    pods: list[Pod]
    queue: QueueInfo
    view: View
    over_quota: bool

    def evict(self, cost: Callable[[Victim], tuple[float, ...] | None]) -> ActionDecision | None:
        """Return the decision to evict the cheapest victims that let it start, or None if there are none.

        A victim whose cost is None stays. Gangs, shields and disruption budgets are respected as in any preemption.
        """


# The keys of `BUILT_IN_ACTIONS`, in core/planning/cycle.py.
BuiltInAction = Literal["provision", "consolidate", "preempt", "shrink", "reserve"]


@dataclass(frozen=True)
class Action:
    """Something to try for a workload that does not fit, just before one of the built-in actions.

    `run` returns what `evict` gave it; or a Cause, to wait for that reason and try no other action; or None to go on.
    """

    run: Callable[[ActionContext], ActionDecision | Cause | None]
    _: KW_ONLY
    before: BuiltInAction = "reserve"

    def __post_init__(self) -> None:
        if self.before not in (names := get_args(BuiltInAction)):
            raise ValueError(f"an action goes before one of {', '.join(names)}, not {self.before!r}")


Tactic = Preemption | Consolidation | Reservation | GangRelease | Action
