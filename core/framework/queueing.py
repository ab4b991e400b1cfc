"""Where queues come from, how they share, and whom they admit."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from moorage.core.framework.jobs import Lookup
from moorage.core.framework.plugin import Uses
from moorage.core.framework.queues import Queue, QueueInfo, Share
from moorage.core.framework.view import View
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Account, Amounts, Pool
from moorage.core.model.resources import Resources
from moorage.core.model.workload import Workload


@dataclass(frozen=True)
class QueueSource:
    """Translates each object of a kind into queues and pools. Of two with one name, the first counts."""

    kind: Kind[Any]
    translate: Callable[[Object[Any]], Iterable[Queue | Pool]]

    @property
    def kinds(self) -> tuple[Kind[Any], ...]:
        return (self.kind,)


@dataclass(frozen=True)
class QueueForest:
    """The same for queues that follow from several objects together. It may look up only these kinds."""

    kinds: tuple[Kind[Any], ...]
    translate: Callable[[Lookup], Iterable[Queue | Pool]]
    _: KW_ONLY
    # Gives a queue that no object declares, which then lasts while it has pods. Its parent may be another such.
    sprout: Callable[[str, Lookup], Queue | None] | None = None


class Claim(enum.IntEnum):
    """How good a queue's right is to what a workload holds or asks for. It may reclaim where the right is less good."""

    BORROWED = 0
    FAIR = 1
    STRETCHED = 2
    """Within its guarantee, but beyond its share of something that goes with that."""
    GUARANTEED = 3


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """How sibling queues share. Queues name it; the first one serves the top level, and those that name none."""

    name: str
    # Divides a total of one account among queues that want more than that in all, each given with what it wants.
    # A queue whose `most` is below what it wants must get the same if it wants any other amount above that.
    divide: Callable[[Account, int, Sequence[tuple[QueueInfo, int]], View], Sequence[Share]]
    # The queue with the lowest key goes next. It may read the queue's usage and the capacity, but no share.
    order: Callable[[QueueInfo, View], tuple[float, ...]]
    # Judges a queue's usage, with the workload, of the accounts that the workload uses. The flag is True for one that
    # asks and False for one that runs. Where no account has a share, no borrower makes way for a better claim.
    claim: Callable[[QueueInfo, Amounts, bool], Claim]
    uses: Uses = ()
    # While a sibling waits below its share, a queue that holds anything borrows nothing more, even in free room.
    binding: bool = False
    # A victim is judged by its queue at this level alone, so no claim of those below protects it.
    conclusive: bool = False
    # False for one that serves only the queues that name it.
    by_default: bool = True


@dataclass(frozen=True, kw_only=True, slots=True)
class Applicant:
    """A workload that asks to start: with its minimum or, once it has that, with one more pod."""

    workload: Workload
    queue: QueueInfo
    # The least that starting would add to the queue's usage. It is nothing once a hold is counted there.
    requests: Resources
    # The pools that its pods are sure to land in, CLUSTER first.
    pools: tuple[str, ...]
    # What it holds, and its minimum less that.
    allocated: Resources
    in_queue: Resources
    # It already counts among its queue's running workloads.
    admitted: bool
    preemptible: bool


class Vote(enum.Enum):
    """A voter rejects by returning a `Cause` instead."""

    PERMIT = enum.auto()
    ABSTAIN = enum.auto()


@dataclass(frozen=True)
class Voter:
    """Tiers are asked in rising order. In each, any rejection decides, then any permit; if all abstain, it is admitted.

    No vote lifts a queue's limit. The built-in voters are tier 0.
    """

    vote: Callable[[Applicant, View], Vote | Cause]
    _: KW_ONLY
    tier: int = 1
    # If given, it is asked only about the queues for which this is true. It may read their spec, but no figures.
    when: Callable[[QueueInfo], object] | None = None
    # Picks the queues whose figures it reads, among the applicant's own and those above. It promises to read no others,
    # nor the workload's name or age. Without it, each waiting workload is put to the vote again after every change.
    watches: Callable[[Applicant, QueueInfo], object] | None = None
    uses: Uses = ()
