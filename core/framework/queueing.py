"""Where queues come from, how they share, and which workloads they let start."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from moorage.core.framework.eviction import Victim
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.plugin import Uses
from moorage.core.framework.queues import Queue, QueueInfo, Share
from moorage.core.framework.view import View
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Account, Amounts, NodeReservation, Pool
from moorage.core.model.resources import Resources
from moorage.core.model.workload import Workload


@dataclass(frozen=True)
class QueueSource:
    """Translates each object of one kind into queues, pools or reservations. Of two with one name, the first counts."""

    kind: Kind[Any]
    translate: Callable[[Object[Any]], Iterable[Queue | Pool | NodeReservation]]

    @property
    def kinds(self) -> tuple[Kind[Any], ...]:
        return (self.kind,)


@dataclass(frozen=True)
class QueueForest:
    """Translates several objects together into queues and pools, as a dialect's tree needs.

    Attributes:
        kinds: The only kinds that it may look up.
        sprout: Returns a dynamic queue: one that no object declares, and that lasts while it has pods. Its parent may
            be dynamic too.
    """

    kinds: tuple[Kind[Any], ...]
    translate: Callable[[Lookup], Iterable[Queue | Pool | NodeReservation]]
    _: KW_ONLY
    sprout: Callable[[str, Lookup], Queue | None] | None = None


class Claim(enum.IntEnum):
    """How well a queue is entitled to what a workload holds or asks for. It may reclaim from work with a lower one."""

    BORROWED = 0
    FAIR = 1
    STRETCHED = 2
    """Within its guarantee, but beyond its share of something that goes with that."""
    GUARANTEED = 3


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """A named fair-share policy among sibling queues. The first serves the top level, and those that name none.

    Attributes:
        divide: Divides a total of one account among queues that want more than that in all, each given with what it
            wants. A queue whose `most` is below what it wants must get the same if it wants any other amount above
            that.
        order: The queue with the lowest key goes next. It may read the queue's usage and the capacity, but no share.
        looks_ahead: `order` may also read the queue's shares, its `pending` and its `next_requests`.
        claim: Judges a queue's usage, with the workload, of the accounts that the workload uses. The flag is True for a
            pending workload and False for a running one. Where no account has a share, no borrower makes way for a
            better claim. More usage must never give a better one.
        victim_cost: Ranks the victims of these queues' workloads, in place of the `cost` of their `Preemption`.
        binding: While a sibling waits below its share, a queue that holds anything borrows nothing more, even of free
            capacity.
        conclusive: A victim is judged by its queue at this level alone, so no claim of those below protects it.
        by_default: False for one that serves only the queues that name it.
        claims_by_guarantee: It promises that no claim is better than FAIR unless the usage is within the queue's
            guarantee. That spares retries.
        keeps_turns: Below it, a borrower whose turn it is starts, even if another queue that waits has a better claim.
    """

    name: str
    divide: Callable[[Account, int, Sequence[tuple[QueueInfo, int]], View], Sequence[Share]]
    order: Callable[[QueueInfo, View], tuple[float, ...]]
    claim: Callable[[QueueInfo, Amounts, bool], Claim]
    uses: Uses = ()
    looks_ahead: bool = False
    victim_cost: Callable[[Victim, View], tuple[float, ...]] | None = None
    binding: bool = False
    conclusive: bool = False
    by_default: bool = True
    claims_by_guarantee: bool = False
    keeps_turns: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Applicant:
    """A workload that voters are asked about. It asks to start its minimum or, once it has that, one more pod.

    A job that wants admission asks for its full size, even if it would take fewer pods.

    Attributes:
        requests: The least that starting would add to the queue's usage: a gang with members to spare may start larger
            ones. It is nothing once a `Hold` for it is counted there.
        pools: The pools that its pods are sure to land in, CLUSTER first.
        allocated: What its pods on nodes use. Its holds are not included; `view.holds()` has those.
        in_queue: What its minimum still lacks. It is nothing once the workload runs, whatever its extra pods ask for.
        admitted: It already counts among its queue's running workloads.
        replaces: What the non-preemptible pods of its Deployment's other ReplicaSets hold. They go as it rolls out.
        mends_gang: Its pods only replace members that its running gang has lost. Set only if it is not preemptible.
    """

    workload: Workload
    queue: QueueInfo
    requests: Resources
    pools: tuple[str, ...]
    allocated: Resources
    in_queue: Resources
    admitted: bool
    preemptible: bool
    replaces: Amounts = field(default_factory=dict)
    mends_gang: bool = False


class Vote(enum.Enum):
    """A voter's answer, unless it rejects the workload, which it does by returning a `Cause`."""

    PERMIT = enum.auto()
    ABSTAIN = enum.auto()


@dataclass(frozen=True)
class Voter:
    """A rule on whether a workload may start in its queue. No vote lifts a queue's limit.

    Tiers are asked in rising order, and the built-in voters are tier 0. In each tier any rejection decides, then any
    permit. If all abstain, the workload may start.

    Attributes:
        when: If given, it is asked only about the queues for which this is true. It may read their spec, but no
            figures.
        watches: Picks the queues whose figures it reads, among the applicant's own and those above. It promises to read
            no others, nor the workload's name or age. Without it, each waiting workload is put to the vote again after
            every change.
    """

    vote: Callable[[Applicant, View], Vote | Cause]
    _: KW_ONLY
    tier: int = 1
    when: Callable[[QueueInfo], object] | None = None
    watches: Callable[[Applicant, QueueInfo], object] | None = None
    uses: Uses = ()
