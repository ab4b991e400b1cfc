"""What changed between two states. The caches catch up from it, and it decides which units are tried again."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from moorage.core.model.objects import NAMESPACE, NODE, POD
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources
from moorage.core.nodes.table import IntArray
from moorage.core.state.cluster import (
    CAUSE,
    DEFERRAL,
    ENDED_RUN,
    EVICTION_BACKOFF,
    HOLD,
    JOB,
    PREEMPTION_BACKOFF,
    SLICE,
    ClusterState,
)

# The events that a unit can wait for; see `RetryOn`. The first six are paired with a name, as in (QUEUE, "research").
QUEUE = "queue"  # Its usage or demand changed.
WORKLOAD = "workload"  # Its pods changed.
HOLD_OF = "hold"  # Its nodes changed, or the pods that it waits for.
QUEUE_TREE = "queue tree"  # The use of flavors changed below this top queue.
USER = "user"  # What they hold changed.
BUDGET = "budget"  # This queue's balance changed. Only the units whose `RetryOn.budget_matters` are tried.
CAPACITY_FREED = "capacity freed"
# It comes with CAPACITY_FREED, but is never left to the retry filter, so it is for when any end matters.
POD_ENDED = "pod ended"
RESERVATION_ENDED = "reservation ended"
# Something changed that a search for victims depends on.
VICTIMS_CHANGED = "victims changed"
ANY_CHANGE = "any change"


@dataclass(slots=True)
class Changes:
    """The changes since the caches last caught up. Each cache reads those of the ones before it, and adds more.

    Attributes:
        pods: The pods that changed, or that were given another reason to wait.
        new_reasons: The pods that were given another reason to wait.
        workloads: The workloads that changed, each with its changed pods.
        capacity_freed: A node or a namespace changed, a placed pod changed or left, or a hold let go of a node.
        free_on_nodes: What is now free on each node where that happened.
        placed_pods: The pods that were placed, or that changed on their nodes.
        nodes: The nodes that changed, or whose DaemonSet and static pods did.
        loads: The nodes on which any pod changed.
        kinds: The ids of the other kinds of object that changed, and the names of the changed state slices.
        objects: The kind and the key of each of those objects.
        label_keys: The label keys that some pod's selector began or ceased to use.
        former_rows: The former number of each row of the node table, if nodes came or went.
        holds: The holds that began, changed or ended.
        affected_holds: Those, and the holds whose nodes or awaited pods changed.
        reservation_ended, hold_ended: A reservation, or any hold, ended or was replaced.
        victims_changed: Something changed that matters only to the choice of victims: an eviction or preemption
            backoff, a running workload's members, or a fair share.
        tree_rebuilt: The queue tree was built anew, as when a queue or a pool is edited.
        queues: The queues whose usage or demand changed.
        entitlements: The queues whose workloads may have gained a right to preempt.
        jobs: The jobs whose `JobState` changed.
        admission_unblocked: The last of the jobs that blocked admission became ready, or lost its admission.
        queue_trees: The top queues below which the use of flavors changed.
        users: The users whose usage changed, if any queue tells them apart.
        ended_runs, usage_recorded: The keys of the runs that ended, where an empty one is all; a UsageRecord changed.
        budgets: The queues whose budget's balance changed.
    """

    pods: set[str] = field(default_factory=set)
    new_reasons: set[str] = field(default_factory=set)
    workloads: dict[str, set[str]] = field(default_factory=dict)
    capacity_freed: bool = False
    free_on_nodes: list[Resources] = field(default_factory=list)
    placed_pods: list[Pod] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    loads: set[str] = field(default_factory=set)
    kinds: set[str] = field(default_factory=set)
    objects: set[tuple[str, str]] = field(default_factory=set)
    label_keys: set[str] = field(default_factory=set)
    former_rows: IntArray | None = None
    holds: set[str] = field(default_factory=set)
    affected_holds: set[str] = field(default_factory=set)
    reservation_ended: bool = False
    hold_ended: bool = False
    victims_changed: bool = False
    tree_rebuilt: bool = False
    queues: set[str] = field(default_factory=set)
    entitlements: set[str] = field(default_factory=set)
    jobs: set[str] = field(default_factory=set)
    admission_unblocked: bool = False
    queue_trees: set[str] = field(default_factory=set)
    users: set[str] = field(default_factory=set)
    ended_runs: set[str] = field(default_factory=set)
    usage_recorded: bool = False
    budgets: set[str] = field(default_factory=set)

    @property
    def namespaces(self) -> bool:
        """Whether a namespace changed. Affinity terms read their labels, and no rule declares that."""
        return NAMESPACE.id in self.kinds

    @property
    def affect_placement(self) -> bool:
        return bool(self.capacity_freed or self.placed_pods or self.kinds or self.label_keys or self.holds)

    @property
    def affect_eviction(self) -> bool:
        return self.affect_placement or self.victims_changed

    def events(self) -> Iterator[Hashable]:
        """Yield the events that have happened."""
        yield from ((QUEUE, name) for name in self.queues)
        yield from ((WORKLOAD, key) for key in self.workloads)
        yield from ((HOLD_OF, key) for key in self.affected_holds)
        yield from ((QUEUE_TREE, name) for name in self.queue_trees)
        yield from ((USER, name) for name in self.users)
        if self.capacity_freed or self.hold_ended:
            yield from (CAPACITY_FREED, POD_ENDED)
        if self.reservation_ended:
            yield RESERVATION_ENDED
        if self.affect_eviction:
            yield VICTIMS_CHANGED
        if self.affect_eviction or self.queues or self.workloads or self.pods or self.admission_unblocked:
            yield ANY_CHANGE


def differences(old: ClusterState, new: ClusterState) -> Iterator[tuple[str, str]]:
    """Yield each (kind, key) in which two states differ, where no change log joins them, as at the start."""
    compared = [
        (POD.id, old.members, new.members),
        (POD.id, old.causes, new.causes),
        (POD.id, old.starts, new.starts),
        (CAUSE, old.stuck, new.stuck),
        (NODE.id, old.nodes, new.nodes),
        (DEFERRAL, old.deferrals, new.deferrals),
        (DEFERRAL, old.search_backoff, new.search_backoff),
        (DEFERRAL, old.requeued, new.requeued),
        (DEFERRAL, old.stages, new.stages),
        (JOB, old.jobs, new.jobs),
        (HOLD, old.holds, new.holds),
        (EVICTION_BACKOFF, old.eviction_backoff, new.eviction_backoff),
        (PREEMPTION_BACKOFF, old.preemption_backoff, new.preemption_backoff),
        (ENDED_RUN, old.ended_runs, new.ended_runs),
        (SLICE, old.slices, new.slices),
        *((kind, old.objects(kind), new.objects(kind)) for kind in {*old.others, *new.others}),
    ]
    if old.last_outside_change != new.last_outside_change:
        yield PREEMPTION_BACKOFF, ""
    for kind, before, after in compared:
        was, now = dict(before.items()), dict(after.items())
        yield from ((kind, key) for key in was.keys() | now.keys() if was.get(key) != now.get(key))
