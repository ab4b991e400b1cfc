"""Workloads: pods that are scheduled together, in pod sets that each have a minimum."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Literal

from rpds import HashTrieMap

from moorage.core.model.base import Value, require, seal
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Cause, Pod, holds_room
from moorage.core.model.resources import Resources, add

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
    """A workload as a whole: it has the highest priority and the earliest creation time of its members."""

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


class Standing(enum.Enum):
    PENDING = enum.auto()
    # Placed or succeeded: it counts towards the minimum.
    STARTED = enum.auto()
    # Gated, failed or terminating.
    OUT = enum.auto()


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
    def standing(self) -> Standing:
        pod = self.pod
        if pod.succeeded:
            return Standing.STARTED
        if pod.finished or pod.terminating or pod.gates:
            return Standing.OUT
        return Standing.STARTED if pod.node else Standing.PENDING


class Traits(Value, frozen=True):
    membership: Membership
    standing: Standing
    namespace: str
    priority: int

    @classmethod
    def of(cls, member: Member) -> Traits:
        assert member.membership is not None
        pod = member.pod
        return cls(member.membership, member.standing, pod.namespace, pod.priority)


def eldest_of(members: Iterable[Member]) -> tuple[float, int]:
    times = [member.pod.created for member in members]
    earliest = min(times, default=math.inf)
    return earliest, times.count(earliest)


_NO_MEMBERS: HashTrieMap[str, Member] = HashTrieMap()


class Roster(Value, frozen=True):
    """A workload's members, grouped so that its totals cost the same however many pods it has."""

    groups: Mapping[Traits, HashTrieMap[str, Member]] = {}
    allocated: Resources = {}
    # The earliest creation time, and how many members have it.
    eldest: tuple[float, int] = (math.inf, 0)

    def with_member(self, member: Member) -> Roster:
        traits = Traits.of(member)
        groups = {**self.groups, traits: self.groups.get(traits, _NO_MEMBERS).insert(member.pod.key, member)}
        created, count = self.eldest
        eldest = (created, count + 1) if member.pod.created == created else min(self.eldest, (member.pod.created, 1))
        return Roster(groups, self._allocated_with(member.pod, times=1), eldest)

    def without_member(self, member: Member) -> Roster:
        traits = Traits.of(member)
        groups = dict(self.groups)
        if rest := groups.pop(traits).remove(member.pod.key):
            groups[traits] = rest
        created, count = self.eldest
        eldest = (created, count - (member.pod.created == created))
        if not eldest[1]:
            eldest = eldest_of(other for group in groups.values() for other in group.values())
        return Roster(groups, self._allocated_with(member.pod, times=-1), eldest)

    def _allocated_with(self, pod: Pod, times: int) -> Resources:
        return add(self.allocated, cost_of(pod), times) if holds_room(pod) else self.allocated

    def workload(self) -> Workload:
        first = next(iter(self.groups))
        return Workload(
            kind=first.membership.kind,
            namespace=first.namespace,
            name=first.membership.name,
            priority=self.priority,
            created=self.eldest[0],
            queue=min((traits.standing is not Standing.PENDING, traits.membership.queue) for traits in self.groups)[1],
            running=any(self.having(Standing.STARTED)) and not self.below_minimum(),
            accounts=min(traits.membership.accounts for traits in self.groups),
        )

    @property
    def conduct(self) -> Conduct:
        """Members seldom differ, and then any will do that does not depend on their order."""
        every = {traits.membership.conduct for traits in self.groups}
        return every.pop() if len(every) == 1 else min(every, key=repr)

    @property
    def priority(self) -> int:
        return max(traits.priority for traits in self.groups)

    def below_minimum(self, without: Iterable[Membership] = ()) -> bool:
        """Say whether the started members, less these, fall short of a minimum that one of them declares."""
        started = self.count(Standing.STARTED)
        for membership in without:
            started.subtract(enclosing_sets(membership))
        # A job's roles share one tuple of pod sets, and to go through it for each would be quadratic.
        distinct = {(each.minimum, id(each.pod_sets)): each for each, _ in self.having(Standing.STARTED)}
        declared = map(minimums, distinct.values())
        return any(started[name] < least for each in declared for name, least in each.items())

    def running(self) -> list[Member]:
        """List the members that are placed and have not ended."""
        members = (member for _, group in self.having(Standing.STARTED) for member in group.values())
        return sorted((member for member in members if not member.pod.finished), key=lambda member: member.pod.name)

    def holding(self) -> list[Member]:
        """List the members that hold room or quota and are not leaving, whatever their standing."""
        members = (member for group in self.groups.values() for member in group.values())
        staying = (member for member in members if holds_room(member.pod) and not member.pod.terminating)
        return sorted(staying, key=lambda member: member.pod.name)

    def having(self, standing: Standing) -> Iterator[tuple[Membership, HashTrieMap[str, Member]]]:
        return ((traits.membership, group) for traits, group in self.groups.items() if traits.standing is standing)

    def pending(self) -> list[Member]:
        members = (member for _, group in self.having(Standing.PENDING) for member in group.values())
        return sorted(members, key=lambda member: member.pod.name)

    def count(self, standing: Standing) -> Counter[str]:
        """Count such members in each pod set."""
        counts: Counter[str] = Counter()
        for membership, group in self.having(standing):
            for name in enclosing_sets(membership):
                counts[name] += len(group)
        return counts
