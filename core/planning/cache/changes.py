"""How a state differs from the last one, in the terms that decide what is worth trying again."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from moorage.core.model.objects import NAMESPACE, NODE, POD
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources
from moorage.core.nodes.table import IntArray
from moorage.core.state.cluster import (
    CAUSE,
    DEFERRAL,
    EVICTION_BACKOFF,
    HOLD,
    JOB,
    PREEMPTION_BACKOFF,
    SLICE,
    ClusterState,
)

# The events that a unit can wait for; see `RetryOn`. The first four are paired with a name, as in (QUEUE, "research").
# They are changes: to a queue's figures; to a workload's pods; to what a hold waits for; to the use of flavors below a
# top queue.
QUEUE, WORKLOAD, HOLD_OF, QUEUE_TREE = "queue", "workload", "hold", "queue tree"
CAPACITY_FREED = "capacity freed"
RESERVATION_ENDED = "reservation ended"
# Anything changed that a search for victims goes by.
VICTIMS_CHANGED = "victims changed"
ANY_CHANGE = "any change"


@dataclass(slots=True)
class Changes:
    # The pods that changed or were given another reason; the latter alone; and each changed workload's pods.
    pods: set[str] = field(default_factory=set)
    retold: set[str] = field(default_factory=set)
    workloads: dict[str, set[str]] = field(default_factory=dict)
    # A node or a namespace changed, a placed pod changed or left, or a hold let go of a node.
    loosened: bool = False
    # What is now free on each node where that happened.
    freed: list[Resources] = field(default_factory=list)
    arrivals: list[Pod] = field(default_factory=list)
    # The nodes that changed, or whose DaemonSet and static pods did; and those on which any pod did.
    nodes: set[str] = field(default_factory=set)
    loads: set[str] = field(default_factory=set)
    # Ids of kinds, and names of slices.
    touched: set[str] = field(default_factory=set)
    # The kind and key of each object behind those.
    objects: set[tuple[str, str]] = field(default_factory=set)
    # Label keys that came to be selected by, or ceased to.
    label_keys: set[str] = field(default_factory=set)
    # Each row's former number, if nodes came or went.
    former_rows: IntArray | None = None
    holds: set[str] = field(default_factory=set)
    # The holds whose nodes or awaited pods changed; and whether a reservation ended or moved.
    shaken: set[str] = field(default_factory=set)
    unreserved: bool = False
    # Any hold did.
    released: bool = False
    # Something that only victims are judged by: a refused eviction, a bout, a running workload's members, a share.
    victims: bool = False
    # Queues or pools were edited.
    tree: bool = False
    # The queues whose figures changed, and those whose workloads may have gained a right to evict.
    queues: set[str] = field(default_factory=set)
    prospects: set[str] = field(default_factory=set)
    # The jobs whose job states changed, and the top queues below which the use of flavors did.
    jobs: set[str] = field(default_factory=set)
    trees: set[str] = field(default_factory=set)

    @property
    def namespaces(self) -> bool:
        """Affinity terms select them by their labels, and no rule declares that."""
        return NAMESPACE.id in self.touched

    @property
    def affect_placement(self) -> bool:
        return bool(self.loosened or self.arrivals or self.touched or self.label_keys or self.holds)

    @property
    def affect_eviction(self) -> bool:
        return self.affect_placement or self.victims

    def events(self) -> Iterator[Hashable]:
        """Yield the events that have happened. RESERVATION_ENDED goes by `unreserved`, to wake a group at once."""
        for kind, names in (
            (QUEUE, self.queues),
            (WORKLOAD, self.workloads),
            (HOLD_OF, self.shaken),
            (QUEUE_TREE, self.trees),
        ):
            yield from ((kind, name) for name in names)
        if self.loosened or self.released:
            yield CAPACITY_FREED
        if self.affect_eviction:
            yield VICTIMS_CHANGED
        if self.affect_eviction or self.queues or self.workloads or self.pods:
            yield ANY_CHANGE


def differences(old: ClusterState, new: ClusterState) -> Iterator[tuple[str, str]]:
    """Compare two states that no change log joins: at the start, or after a long pause."""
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
        (SLICE, old.slices, new.slices),
        *((kind, old.objects(kind), new.objects(kind)) for kind in {*old.others, *new.others}),
    ]
    if old.last_outside_change != new.last_outside_change:
        yield PREEMPTION_BACKOFF, ""
    for kind, before, after in compared:
        was, now = dict(before.items()), dict(after.items())
        yield from ((kind, key) for key in was.keys() | now.keys() if was.get(key) != now.get(key))
