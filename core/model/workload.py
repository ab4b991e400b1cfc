"""Workloads: pods that are scheduled together, in pod sets that each have a minimum."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from moorage.core.model.base import Value, require, seal
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources

# The name of the pod set that holds every member.
WHOLE = ""

DEFAULT_QUEUE = "default"
QUEUE_LABEL = "moorage.dev/queue"
# On a namespace: the queue of its work that names none.
DEFAULT_QUEUE_LABEL = "moorage.dev/default-queue"

# By (flavor, resource).
Charges = tuple[tuple[tuple[str, str], int], ...]

_MaybeCause = Cause | None


class PodSet(Value, frozen=True):
    """A role within a workload. Its minimum counts the pods of the sets nested in it too.

    Attributes:
        least_sets: How many of the sets directly in it must have their minimum, if not all. The others are extras, each
            of which starts whole.
        subset_minimum: For one with `least_sets`: its pods may be in sets that nobody declares, named `NAME/ANYTHING`.
            Each has this minimum.
    """

    name: str
    minimum: int
    parent: str = WHOLE
    least_sets: int | None = None
    subset_minimum: int = 0

    def __post_init__(self) -> None:
        require(self, name=str, minimum=int, parent=str)
        if self.least_sets is not None and self.least_sets < 0:
            raise ValueError(f"pod set {self.name!r} cannot need {self.least_sets} of its sets")


class Slice(Value, frozen=True):
    """Each run of `size` ranks in a pod set must share the values of these node labels."""

    labels: tuple[str, ...]
    size: int

    def __post_init__(self) -> None:
        require(self, labels=tuple, size=int)
        if self.size < 1 or not self.labels:
            raise ValueError("a slice needs a node label, and a size of at least 1")


class Topology(Value, frozen=True):
    """Node labels whose values a workload's pods must share, and should share. The preferred go from wide to narrow.

    Attributes:
        slices: From wide to narrow, each size a multiple of the next. They cut each pod set that is in no group.
        groups: Pod sets that have a topology of their own, within the domain of the whole.
    """

    required: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    slices: tuple[Slice, ...] = ()
    groups: tuple[PodSetGroup, ...] = ()

    def __post_init__(self) -> None:
        require(self, required=tuple, preferred=tuple, slices=tuple, groups=tuple)
        for wide, narrow in pairwise(self.slices):
            if wide.size % narrow.size:
                raise ValueError(f"a slice of {wide.size} pods cannot be cut into slices of {narrow.size}")
        names = [name for group in self.groups for name in group.sets]
        if len(set(names)) < len(names):
            raise ValueError("a pod set may be in only one group")

    @property
    def has_parts(self) -> bool:
        """Whether some of its pods need a domain of their own."""
        return bool(self.slices or self.groups)

    @property
    def has_slices(self) -> bool:
        return bool(self.slices) or any(group.topology.has_slices for group in self.groups)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that it names, but for those of its groups."""
        return (*self.required, *self.preferred, *(label for each in self.slices for label in each.labels))

    def of_set(self, name: str) -> Topology | None:
        """Return the topology of the group that has this pod set, if one does."""
        return next((group.topology for group in self.groups if name in group.sets), None)


class PodSetGroup(Value, frozen=True):
    """One or more pod sets, by name, whose pods share a topology. The sets that are nested in them belong to it too.

    Attributes:
        by_subset: Each of the innermost sets has that topology on its own.
    """

    sets: tuple[str, ...]
    topology: Topology
    by_subset: bool = False

    def __post_init__(self) -> None:
        require(self, sets=tuple, topology=Topology)


def within_levels(asked: Topology, levels: tuple[str, ...]) -> Topology:
    """Expand the asked levels with all the `levels` above them.

    A domain's name may recur under another domain of the level above, so it takes all those levels to tell it.
    """
    required, preferred = (max(map(levels.index, named), default=-1) + 1 for named in (asked.required, asked.preferred))
    slices = tuple(Slice(levels[: max(map(levels.index, each.labels)) + 1], each.size) for each in asked.slices)
    return Topology(levels[:required], levels[required:preferred], slices, asked.groups)


class Conduct(Value, frozen=True, cache_hash=True, kw_only=True):
    """Overrides of the plugins' policy for one workload. Times are in seconds. None leaves a value to the plugins.

    Attributes:
        starves_after: How long it waits before capacity is reserved for it. Here and below, `math.inf` is never.
        evicts_after: How long it waits before it may preempt.
        release_after: How long it may be below its minimum before its pods are evicted.
        moves: How many pods may be moved to consolidate capacity for it.
        by_priority: Its priority counts for its place in its queue.
        ties_by_priority: Even if not, it decides between those of a Fair queue that use the same.
        by_minimum: Whether it has its minimum counts for that place.
        own_priorities: Each pod asks with its own priority, and not with the highest of the workload.
        gathers: The gang timeout: how long its job's roles are a gang, from when there is capacity for any.
        fails: If no pod has started by then, its pods fail, and are not scheduled one by one.
        failure_reason: The reason that they then fail with.
    """

    starves_after: float | None = None
    evicts_after: float = 0.0
    release_after: float | None = None
    moves: int | None = None
    by_priority: bool = True
    by_minimum: bool = True
    own_priorities: bool = False
    gathers: float | None = None
    fails: bool = False
    failure_reason: str = "GangTimeout"
    ties_by_priority: bool = False


USUAL = Conduct()


class Membership(Value, frozen=True, cache_hash=True, kw_only=True):
    """The workload and queue that a pod belongs to. Pods of one namespace with one `kind` and `name` are one workload.

    Attributes:
        minimum: How many of the workload's pods must start together.
        pod_sets: All of the workload's pod sets, each after its parent.
        pod_set: The one that this pod is in.
        obstacle: If set, the workload waits for this cause.
        time_limit: Seconds after this pod's start at which its whole workload is ended.
        timed_alone: Only this pod is ended then, and its job goes on.
        admission: The core sets this for a job that needs admission. An admitted one is evicted whole or not at all.
        accounts: Further names under which its queue counts its pods, as it does for pools. One may be a user, say.
        precedence: Among its workload's pods, the highest is scheduled first.
        worth: What it costs to evict this pod, for a `Preemption` to weigh.
        checkpoint_interval, last_checkpoint: How often the pod saves its work, in seconds, and when it last did.
        created: When its job or group was created. The workload is then that old, however new its pods are.
        start_only: The minimum is needed only to start. The gang is never released, and regains members one by one.
        replaceable: False if its job would fail for the loss of this pod, which is then evicted only with all others.
        fewest: How many pods of its set must stay when some are preempted, where that is fewer than the minimum.
        replacement: It is an expected pod that holds capacity for the replacement of a lost member.
        not_before: The time before which it must not start.
        user: Who submitted it. Empty if that is unknown.
        nice: Among workloads of one priority, those with a higher one are tried later.
    """

    kind: str
    name: str
    minimum: int = 1
    pod_sets: tuple[PodSet, ...] = ()
    pod_set: str = WHOLE
    obstacle: Cause | None = None
    queue: str = DEFAULT_QUEUE
    time_limit: float | None = None
    timed_alone: bool = False
    topology: Topology | None = None
    preemptible: bool = True
    admission: Literal["", "Wanted", "Granted"] = ""
    conduct: Conduct = USUAL
    accounts: tuple[str, ...] = ()
    precedence: int = 0
    worth: int = 0
    created: float | None = None
    start_only: bool = False
    replaceable: bool = True
    fewest: int | None = None
    replacement: bool = False
    checkpoint_interval: float | None = None
    last_checkpoint: float | None = None
    not_before: float | None = None
    user: str = ""
    nice: int = 0

    def __post_init__(self) -> None:
        require(self, kind=str, name=str, minimum=int, pod_sets=tuple, obstacle=_MaybeCause, queue=str)
        if not self.queue:
            raise ValueError("a queue must have a name")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise ValueError(f"a time limit must be a positive number of seconds, not {self.time_limit!r}")
        if self.topology is not None:
            require(self, topology=Topology)
        known = {WHOLE}
        for pod_set in self.pod_sets:
            if pod_set.name in known or pod_set.parent not in known:
                raise ValueError(f"pod set {pod_set.name!r} must have a name of its own and follow its parent")
            known.add(pod_set.name)
        if self.pod_set not in known and not undeclared_set(self.pod_set, self.pod_sets):
            raise ValueError(f"there is no pod set {self.pod_set!r}")

    @property
    def is_gang(self) -> bool:
        return self.minimum > 1 or bool(self.pod_sets)


def undeclared_set(name: str, declared: Iterable[PodSet]) -> PodSet | None:
    """Return the set of this name, if it is one that a `subset_minimum` allows."""
    outer = name.rpartition("/")[0]
    return next(
        (PodSet(name, each.subset_minimum, outer) for each in declared if each.subset_minimum and each.name == outer),
        None,
    )


def _known_sets(membership: Membership) -> tuple[PodSet, ...]:
    own = undeclared_set(membership.pod_set, membership.pod_sets) if "/" in membership.pod_set else None
    return (*membership.pod_sets, own) if own else membership.pod_sets


def minimums(membership: Membership) -> dict[str, int]:
    """Return the minimum of each pod set that it knows, with the workload's own under `WHOLE`."""
    return {WHOLE: membership.minimum} | {pod_set.name: pod_set.minimum for pod_set in _known_sets(membership)}


def enclosing_sets(membership: Membership) -> tuple[str, ...]:
    """Return the pod's own set and each one round it."""
    return _enclosing_sets(membership) if membership.pod_sets else (WHOLE,)


@lru_cache(maxsize=4096)
def _enclosing_sets(membership: Membership) -> tuple[str, ...]:
    parents = {pod_set.name: pod_set.parent for pod_set in _known_sets(membership)}
    names = [membership.pod_set]
    while names[-1] != WHOLE:
        names.append(parents[names[-1]])
    return tuple(names)


class Workload(Value, frozen=True, kw_only=True):
    """A workload as a whole: it has its members' highest priority, and is as old as its job or else its oldest pod."""

    kind: str
    namespace: str
    name: str
    priority: int
    created: float
    queue: str = DEFAULT_QUEUE
    # It has its minimum, so its pending pods are extras.
    running: bool = False
    accounts: tuple[str, ...] = ()
    user: str = ""
    nice: int = 0


class Allocation(Value, frozen=True):
    """What a workload's pods hold on nodes."""

    pods: int
    resources: Resources

    def __post_init__(self) -> None:
        seal(self, "resources")


class MemberPhase(enum.Enum):
    """Whether a member waits, counts towards its gang's minimum, or does neither."""

    PENDING = enum.auto()
    # Placed or succeeded: it counts towards the minimum.
    STARTED = enum.auto()
    # Gated, failed or terminating.
    OUT = enum.auto()

    # Enum's own is written in Python.
    __hash__ = object.__hash__


class Member(Value, frozen=True):
    """A pod as the planner sees it: on the node that was decided, even if the watch has not confirmed that yet."""

    pod: Pod
    # None for another scheduler's pod, unless we admitted its job.
    membership: Membership | None
    # The key of its job, and what it costs in the flavors that the job was given.
    job: str = ""
    charges: Charges = ()

    @property
    def workload_key(self) -> str | None:
        if self.membership is None:
            return None
        return f"{self.pod.namespace}/{self.membership.kind}/{self.membership.name}"

    @property
    def created(self) -> float:
        """The time that gives it its place in its queue."""
        membership = self.membership
        return self.pod.created if membership is None or membership.created is None else membership.created

    @property
    def phase(self) -> MemberPhase:
        pod = self.pod
        if pod.succeeded:
            return MemberPhase.STARTED
        if pod.finished or pod.terminating or pod.gates:
            return MemberPhase.OUT
        return MemberPhase.STARTED if pod.node else MemberPhase.PENDING


def in_sets(members: Iterable[Member], sets: set[str]) -> list[Member]:
    """Keep the members that are in one of these pod sets, or in a set below one."""
    return [each for each in members if each.membership and not sets.isdisjoint(enclosing_sets(each.membership))]


class Orphan(Value, frozen=True, kw_only=True):
    """The terms that a pod had from an owner that is gone or being deleted.

    Without them the pod would fall into the queue `default`, which has no limit, and lose its time limit. `kind` and
    `name` are the owner's, the first as a `Kind.id`. `Membership` and `Member` describe the rest.
    """

    kind: str
    name: str
    queue: str
    time_limit: float | None = None
    preemptible: bool = True
    accounts: tuple[str, ...] = ()
    charges: Charges = ()
    priority: int = 0
