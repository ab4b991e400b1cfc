"""Workloads: pods that are scheduled together, in pod sets that each have a minimum.

What a pod keeps when its job is deleted before it.
"""

from __future__ import annotations

import enum
import math
from functools import lru_cache
from typing import Literal

from moorage.core.model.base import Value, require, seal
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources

# The name of the pod set that holds every member.
WHOLE = ""

DEFAULT_QUEUE = "default"

# By (flavor, resource).
Charges = tuple[tuple[tuple[str, str], int], ...]

_MaybeCause = Cause | None


class PodSet(Value, frozen=True):
    """A role within a workload. Its minimum counts the pods of the sets nested in it too."""

    name: str
    minimum: int
    parent: str = WHOLE

    def __post_init__(self) -> None:
        require(self, name=str, minimum=int, parent=str)


class Topology(Value, frozen=True):
    """Node labels whose values a workload's pods must share, and should share. The preferred go from wide to narrow."""

    required: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self, required=tuple, preferred=tuple)


def within_levels(asked: Topology, levels: tuple[str, ...]) -> Topology:
    """A level's name may recur in another of the level above, so a domain is told by all the levels down to it."""
    required, preferred = (max(map(levels.index, named), default=-1) + 1 for named in (asked.required, asked.preferred))
    return Topology(levels[:required], levels[required:preferred])


class Conduct(Value, frozen=True, cache_hash=True, kw_only=True):
    """Where a workload departs from the plugins' tactics and orders. Times are seconds; None leaves it to them."""

    # After how long it holds room; may evict; and, below its minimum, is released. `math.inf` is never.
    starves_after: float | None = None
    evicts_after: float = 0.0
    release_after: float | None = None
    # How many pods may be moved for it.
    moves: int | None = None
    # Whether its turn goes by its priority, and by whether it has its minimum.
    by_priority: bool = True
    by_minimum: bool = True
    # Each pod asks with its own priority, and those that have started lend it none.
    own_priorities: bool = False
    # How long its job's roles are a gang, from when there is room for any. If none has started by then, it `fails`.
    gathers: float | None = None
    fails: bool = False
    failure_reason: str = "GangTimeout"


USUAL = Conduct()


class Membership(Value, frozen=True, cache_hash=True, kw_only=True):
    """Where a pod belongs. Pods of one namespace with the same `kind` and `name` are one workload."""

    kind: str
    name: str
    minimum: int = 1
    # All of the workload's pod sets, each after its parent, and the one that this pod is in.
    pod_sets: tuple[PodSet, ...] = ()
    pod_set: str = WHOLE
    # If set, the workload waits for this cause.
    obstacle: Cause | None = None
    queue: str = DEFAULT_QUEUE
    # Seconds after this pod's start at which its whole workload is ended.
    time_limit: float | None = None
    # Only this pod is ended then, and its job goes on.
    timed_alone: bool = False
    topology: Topology | None = None
    preemptible: bool = True
    # The core sets this for a job that must be admitted. One that is admitted is evicted whole or not at all.
    admission: Literal["", "Wanted", "Granted"] = ""
    conduct: Conduct = USUAL
    # Its pods count in these too, as in pools, in its queue's figures. They keep a user's usage, say.
    accounts: tuple[str, ...] = ()
    # Among its workload's pods, the highest goes first. What it costs to evict is for a `Preemption` to weigh.
    precedence: int = 0
    worth: int = 0
    # When its job or group was created. The workload is then that old, however new its pods are.
    created: float | None = None
    # Its workload needs its minimum only to start: it is never released, and gets missing members back one by one.
    start_only: bool = False
    # False if its job would fail for the loss of this pod, which is then evicted only with its whole workload.
    replaceable: bool = True
    # How many pods of its set must stay when some are preempted, where that is fewer than the minimum to start.
    fewest: int | None = None
    # It is an expected pod that holds room for the replacement of a lost member.
    replacement: bool = False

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
        if self.pod_set not in known:
            raise ValueError(f"there is no pod set {self.pod_set!r}")

    @property
    def is_gang(self) -> bool:
        return self.minimum > 1 or bool(self.pod_sets)


def minimums(membership: Membership) -> dict[str, int]:
    return {WHOLE: membership.minimum} | {pod_set.name: pod_set.minimum for pod_set in membership.pod_sets}


def enclosing_sets(membership: Membership) -> tuple[str, ...]:
    """Return the pod's own set and each one round it."""
    return _enclosing_sets(membership) if membership.pod_sets else (WHOLE,)


@lru_cache(maxsize=4096)
def _enclosing_sets(membership: Membership) -> tuple[str, ...]:
    parents = {pod_set.name: pod_set.parent for pod_set in membership.pod_sets}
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


class Allocation(Value, frozen=True):
    """What a workload's pods hold on nodes."""

    pods: int
    resources: Resources

    def __post_init__(self) -> None:
        seal(self, "resources")


class MemberPhase(enum.Enum):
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


class Orphan(Value, frozen=True, kw_only=True):
    """The terms that a pod had from an owner that is gone or being deleted.

    Without them the pod would fall into the queue `default`, which has no limit, and lose its time limit.
    """

    # The owner's `Kind.id` and name.
    kind: str
    name: str
    # `Membership` and `Member` describe these.
    queue: str
    time_limit: float | None = None
    preemptible: bool = True
    accounts: tuple[str, ...] = ()
    charges: Charges = ()
    priority: int = 0
