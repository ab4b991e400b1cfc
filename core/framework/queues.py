"""Queues as plugins declare them and see them, and how one admits whole jobs on the quota of flavors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from moorage.core.model.pod import Toleration
from moorage.core.model.queue import Account, Amounts, NodeSet
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Flavor(NodeSet):
    """Nodes whose quota a job is assigned on admission, whatever else they are in. No `Pool` may have its name."""

    # The job's pods are given these.
    tolerations: tuple[Toleration, ...] = ()
    # An autoscaler adds its nodes, so quota alone admits a job.
    scalable: bool = False
    # The node labels of its topology, from wide to narrow.
    levels: tuple[str, ...] = ()


@dataclass(frozen=True)
class ResourceGroup:
    """Resources that are granted together, as in Kueue: each role gets one of these flavors for all of them."""

    resources: tuple[str, ...]
    flavors: tuple[Flavor, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Contest:
    """A possible preemption: a job that asks to be admitted, and an admitted one of its own queue or of a borrower.

    Attributes:
        asked, held: The quota that the asker needs, and that the victim has.
        ours, theirs: The asker's and the victim's queues where their paths part. They are one if the jobs share a
            queue.
        our_usage, their_usage: The usage of each, without the victims so far.
        entitled: In what it lacks, the asker will stay within the guarantee of `ours`, or of a queue below that.
        lacking: The accounts in which the asker lacks quota, or all of `asked` if it lacks only nodes.
        branch: The queues from below the top down to the victim's, with the asker and without the victims so far.
        victim_rank: The victim's place by priority, or in its queue by past usage. The lowest goes first.
    """

    asker: Workload
    victim: Workload
    asked: Amounts
    held: Amounts
    ours: "QueueInfo"
    theirs: "QueueInfo"
    our_usage: Amounts
    their_usage: Amounts
    entitled: bool
    lacking: Collection[Account] = ()
    branch: "Sequence[QueueInfo]" = ()
    victim_rank: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The policy of a queue that admits whole jobs on the quota of flavors, as a Kueue ClusterQueue does.

    Its functions must compare equal where they do the same.

    Attributes:
        groups: A resource that none covers keeps a job out, but for `pods`.
        ignores_uncovered: Such a resource is free instead.
        borrow_first, evict_first: Whether to take the first flavor that fits by borrowing, or by evicting, and not look
            for one that fits without.
        rather_evict: Where none fits without, whether to evict rather than borrow.
        judge: Gives the cost of evicting the victim, the lowest going first, or None if it may stay. Without it, all
            may.
        only_lower_priorities, only_if_entitled: Promises that spare retries: the judge takes only lower priorities from
            the job's own queue; and takes from other queues only where the contest is `entitled`.
        order: The child that would have the lowest key with its next job goes next. More usage must not lower a key.
            Without it, the jobs of all below it go by how far they borrow, and then as if they were in one queue.
        only_by_order: A promise that spares retries: where the contest is not `entitled`, the judge takes from another
            queue only if the key of `ours`, with the asker, is below that of `theirs`, or at most what that will be.
            In the accounts that are asked for, `ours` then counts as using no less than it does now.
        always_reclaims: The judge takes any borrower if entitled, so a StrictFIFO head need keep no quota from them.
    """

    groups: tuple[ResourceGroup, ...] = ()
    borrow_first: bool = True
    evict_first: bool = False
    rather_evict: bool = False
    judge: Callable[[Contest], tuple[float, ...] | None] | None = None
    order: "Callable[[QueueInfo], tuple[float, ...]] | None" = None
    only_lower_priorities: bool = False
    only_if_entitled: bool = False
    only_by_order: bool = False
    ignores_uncovered: bool = False
    always_reclaims: bool = False


class UsageBudget(NamedTuple):
    """The hours of each resource, in the units of `Resources`, that a queue may use in a period of the UTC calendar."""

    period: Literal["Day", "Week", "Month"]
    hours: Resources


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A node of the queue tree. Its limit, cap, state and namespaces bind all the queues below it too.

    Attributes:
        guarantee, limit: What it can always get back, and the most that it may use. An unlisted account has neither.
        lending: How much of its guarantee other queues may borrow. Of an unlisted account, all.
        reserved_for_others: Its limit is at most the cluster less this, though never below its guarantee.
        namespaces, namespace_selector: A namespace may submit if it is listed or selected, or if both are None.
        sharing, preemption: The names of the `Sharing` among its children, and of the `Preemption` that its workloads
            may use. For these, `order` and `min_runtime`, None takes the parent's.
        by_past_usage: Its tenant with the least past usage goes next, before any priority or `order`. That with the
            most loses its jobs first.
        preemption_timing: Whether its workloads wait until an eviction is worth the work that it destroys. None takes
            the parent's. At the top that is `WhenWorthIt`, or `Immediate` for a tree that is `apart`.
        default_time_limit, max_time_limit: In seconds. None takes the parent's, and neither exceeds its maximum.
        max_grace: The most seconds of grace that its pods get at their time limit, or when another queue preempts them.
            None takes the parent's.
        user_limit, user_max_running: How much, and how many workloads, each user may have in and below it.
        shard: The one shard in which its work may run, if it has quota. None takes the parent's.
        admission: If set, its quota is that of flavors, and it takes only jobs, which it admits before they have pods.
        apart: For a top queue: its tree has rules of its own, and neither evicts nor is evicted by the others.
        details: Whatever else its plugin wants to know of it. It must compare equal where it means the same.
        problem: If set, nothing starts in or below it. What runs there keeps the guarantee.
    """

    name: str
    parent: str = ""
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    weight: float = 1
    priority: int = 0
    state: Literal["Open", "Draining", "Closed"] = "Open"
    max_running: int | None = None
    namespaces: tuple[str, ...] | None = None
    namespace_selector: Selector | None = None
    order: Literal["FIFO", "StrictFIFO", "Fair", "FairByUser"] | None = None
    by_past_usage: bool = False
    min_runtime: float | None = None
    sharing: str | None = None
    preemption: str | None = None
    preemption_timing: Literal["WhenWorthIt", "Immediate"] | None = None
    default_time_limit: float | None = None
    max_time_limit: float | None = None
    max_grace: int | None = None
    user_limit: Resources = field(default_factory=dict)
    user_max_running: int | None = None
    budget: UsageBudget | None = None
    shard: str | None = None
    admission: Admission | None = None
    lending: Amounts = field(default_factory=dict)
    reserved_for_others: Amounts = field(default_factory=dict)
    apart: bool = False
    details: Any = None
    problem: str = ""

    @property
    def has_turns(self) -> bool:
        """Whether its users or its tenants take turns."""
        return self.by_past_usage or self.order == "FairByUser"

    def takes_work_from(self, namespace: str, labels: Mapping[str, str]) -> bool:
        """Say whether this queue itself is open to a namespace with these labels. Those above it must be too."""
        if self.namespaces is None and self.namespace_selector is None:
            return True
        return namespace in (self.namespaces or ()) or bool(
            self.namespace_selector and self.namespace_selector.matches(labels)
        )


class Share(NamedTuple):
    """A queue's part of one account. It may reclaim up to `least`, and is safe from reclaim up to `most`."""

    amount: int
    least: int
    most: int


class QueueInfo(Protocol):
    """A live, read-only view. Its figures include the queues below it, and go by (pool, resource)."""

    @property
    def spec(self) -> Queue:
        """The queue as it was declared, with what it inherits filled in."""

    @property
    def declared(self) -> bool:
        """False for a `default` that has no object, and for a queue that only some pods name."""

    @property
    def problem(self) -> str:
        """Why nothing starts in it, if that is so."""

    @property
    def warnings(self) -> list[str]:
        """What looks wrong with it though it works, such as a resource that no node offers."""

    @property
    def among_declared(self) -> bool:
        """Whether the cluster declares any of Moorage's own queues."""

    @property
    def path(self) -> list["QueueInfo"]:
        """Itself, and then the queues above it."""

    @property
    def children(self) -> list["QueueInfo"]: ...

    @property
    def guarantee(self) -> Amounts:
        """It is at least its children's together."""

    def guaranteed(self, account: Account) -> int:
        """Return its guarantee of one account. In the whole cluster, that is at least its pools' or flavors' sum."""

    def brought_by(self, guaranteed: Account, resource: str) -> int:
        """Return how much of another resource the nodes have beside one account's guarantee, or 0 if none has both."""

    @property
    def usage(self) -> Amounts:
        """What its pods hold, terminating ones apart, and what is held for those that preempt or await new nodes."""

    @property
    def non_preemptible(self) -> Amounts:
        """The part of `usage` that cannot be taken back."""

    @property
    def pending(self) -> Amounts:
        """What its pending pods ask for, apart from those that waiting alone would never start."""

    @property
    def next_requests(self) -> Resources:
        """What its first waiting workload needs in order to start or to grow. It is for an order that `looks_ahead`."""

    @property
    def running(self) -> int:
        """How many workloads have pods on nodes, or are counted in `usage`."""

    @property
    def waiting(self) -> int:
        """How many other workloads have pending pods."""

    @property
    def stuck(self) -> Resources:
        """What the pending pods that are not in `pending` ask for, such as those that a vote holds back."""

    @property
    def top_priority(self) -> int | None:
        """The highest of its pending pods, also of those that a vote holds back, whose turn may be next."""

    def running_in(self, account: str) -> int:
        """Count the running workloads that have this among their own accounts."""

    @property
    def allocated(self) -> Resources:
        """What its pods hold in the cluster, terminating ones too."""

    @property
    def in_queue(self) -> Resources:
        """What its enqueued bookings have yet to be given."""

    @property
    def elastic(self) -> Resources:
        """What its bookings' pods hold beyond those."""

    def budget_used(self, resource: str) -> float:
        """Return the hours of its budget that are spent in this period, or promised to running work."""

    def share(self, account: Account) -> Share | None:
        """Return None where it and its siblings can all have what they want."""

    def fair_share(self) -> Amounts:
        """Return its share of every account, for show. Of what is not scarce, it has its want and some spare."""
