"""Volcano's enqueue action: a group's pods wait until its queue has taken on the group's `minResources`.

Such a request is a `Booking`. This keeps what the enqueued ones add to each queue, and picks the next to enqueue.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from moorage.core.counters import plugin_failures
from moorage.core.errors import PluginError
from moorage.core.events import Staged
from moorage.core.fold.jobs.ownership import ancestors
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.systems import Booking, BookingSource
from moorage.core.model.objects import Object
from moorage.core.model.pod import Cause
from moorage.core.model.queue import of_cluster
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.stage import Step
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.cache import QueueAccess
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_QUEUE, SUSPENDED
from moorage.core.state.cluster import ClusterState

# All that a vote depends on: the index of the source, the queue, the resources and, if the booking preempts, its
# priority. Equal bookings share a vote.
_VoteKey = tuple[int, str, tuple[tuple[str, int], ...], int | None]


class _Group(NamedTuple):
    """A group's booking, as the source with this index read it.

    `fault` is set if its plugin raised or its job is suspended. It then gets no vote, and is promised nothing.
    """

    source: int
    booking: Booking
    created: float
    fault: Cause | None = None
    preempts: bool = False

    @property
    def vote_key(self) -> _VoteKey:
        booking = self.booking
        priority = booking.priority if self.preempts else None
        return self.source, booking.queue, tuple(sorted(booking.resources.items())), priority


class _Status(NamedTuple):
    """What a group counts for in its queue.

    Attributes:
        waits: It is not enqueued yet.
        in_queue: What it is enqueued for, and its pods do not hold yet.
        elastic: What its pods hold beyond its booking.
        finishing: Some of its pods have succeeded.
    """

    group: _Group
    waits: bool
    in_queue: Resources
    elastic: Resources
    finishing: bool


class Enqueuer:
    """Keeps the bookings in step with the state, and decides which is enqueued next.

    Attributes:
        in_queue, elastic: The sums of the statuses of each queue, without those below it.
        _promised: The `in_queue` of the bookings that preempt, by queue and priority.
        _statuses: By workload.
        _reads: By workload, the (kind, key) of each object that was looked up to read its booking.
        _readers: The reverse of that: by object, each workload with the source and the key of its group.
        _waiting: The workloads that are not enqueued, in order of priority and then age.
        _refusals: The votes that said no. They are kept until something changes that could lift them.
    """

    def __init__(self, queues: QueueAccess, policy: Policy) -> None:
        self._queues = queues
        self._policy = policy
        self._sources = [(plugin, each) for plugin, each in policy.systems if isinstance(each, BookingSource)]
        self._used = {kind.id for _, source in self._sources for kind in source.uses}
        self._state = ClusterState()
        self._statuses: dict[str, _Status] = {}
        self._reads: dict[str, set[tuple[str, str]]] = {}
        self._readers: dict[tuple[str, str], dict[str, tuple[int, str]]] = defaultdict(dict)
        self.in_queue: dict[str, dict[str, int]] = defaultdict(dict)
        self.elastic: dict[str, dict[str, int]] = defaultdict(dict)
        self._promised: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
        self._waiting: dict[_VoteKey, SortedList[tuple[int, float, str]]] = {}
        self._refusals: dict[_VoteKey, Cause] = {}

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        self._state = state
        if changes.capacity_freed or changes.tree_rebuilt or changes.kinds & self._used:
            self._refusals.clear()
        stale = dict(self._to_read_again(changes)) if changes.objects and self._sources else {}
        for workload, (source, key) in stale.items():
            self._update(workload, self._read(workload, source, key), changes)
        for workload in (changes.workloads.keys() & self._statuses.keys()) - stale.keys():
            self._update(workload, self._statuses[workload].group, changes)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def next(self) -> Staged | None:
        """Return the decision to enqueue the first waiting group whose vote passes, if any."""
        if len(self._refusals) == len(self._waiting):
            return None
        unrefused = [key for key in self._waiting if key not in self._refusals]
        orders = {each: self._order(*each) for each in {key[:2] for key in unrefused}}
        for key in sorted(unrefused, key=lambda key: (orders[key[:2]], self._waiting[key][0])):
            if not (cause := self._vote(key)):
                return Staged(self._waiting[key][0][-1], Step.ENQUEUED)
            self._refusals[key] = cause
        return None

    def wait_cause(self, workload: str) -> Cause | None:
        """Say why it is not enqueued, if it has a booking that waits."""
        status = self._statuses.get(workload)
        if status is None or not status.waits:
            return None
        vote_key = status.group.vote_key
        return status.group.fault or self._vote(vote_key) or Cause("NotEnqueued", "it waits for its turn")

    def _to_read_again(self, changes: Changes) -> Iterator[tuple[str, tuple[int, str]]]:
        """Yield the workloads whose group changed, or an object that it was read with; each with its source and key."""
        for kind, key in changes.objects:
            for at, (_, source) in enumerate(self._sources):
                if source.kind.id == kind:
                    yield source.workload(key), (at, key)
            for read in ((kind, key), (kind, "")):
                yield from self._readers.get(read, {}).items()

    def _read(self, workload: str, at: int, key: str) -> _Group | None:
        """Read a group's booking, and record which objects that looked up."""
        (plugin, source), lookup = self._sources[at], Lookup(self._state.objects)
        found, group = self._state.objects(source.kind.id).get(key), None
        try:
            if found and not self._is_admitted(found, lookup) and (booking := source.read(found, lookup)):
                preempts = bool(source.preempts and source.preempts(found, lookup))
                group = _Group(at, Booking(*booking), found.created, self._suspension(found, lookup), preempts)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            group = _Group(at, Booking("", {}), 0.0, PluginError(plugin, error).cause)
        for read in self._reads.pop(workload, ()):
            del self._readers[read][workload]
            if not self._readers[read]:
                del self._readers[read]
        for read in lookup.reads:
            self._readers[read][workload] = (at, key)
            self._reads[workload] = lookup.reads
        return group

    def _is_admitted(self, group: Object[Any], lookup: Lookup) -> bool:
        """Say whether the group is of a job that needs admission, which is charged there and not a second time here."""
        if not (labels := self._policy.admitting_labels):
            return False
        return any(not labels.isdisjoint(job.labels) for job in ancestors(group, self._policy, lookup))

    def _suspension(self, group: Object[Any], lookup: Lookup) -> Cause | None:
        """Say that the group's job is suspended, if so. Some operators leave its group as it was."""
        for owner in ancestors(group, self._policy, lookup):
            if owner.job and owner.job.suspended and not (kind := self._policy.job_kinds[owner.kind]).apart:
                return Cause(SUSPENDED, f"{kind.name} {owner.key} is suspended")
        return None

    def _status_of(self, workload: str, group: _Group) -> _Status:
        workload_pods, wanted = self._state.workloads.get(workload), group.booking.resources
        held = workload_pods.allocated if workload_pods else {}
        started = sum(len(pods) for _, pods in workload_pods.having(MemberPhase.STARTED)) if workload_pods else 0
        waits = bool(wanted) and not (group.booking.enqueued or held or started or workload in self._state.stages)
        # Once some of its pods have succeeded, it does not need their capacity again.
        finishing = started > held.get("pods", 0)
        lacking = {} if waits or finishing or group.fault else _beyond(wanted, held)
        return _Status(group, waits or bool(group.fault), lacking, _beyond(held, wanted), finishing)

    def _update(self, workload: str, group: _Group | None, changes: Changes) -> None:
        """Replace a workload's status. Without a group it has none."""
        old, new = self._statuses.pop(workload, None), self._status_of(workload, group) if group else None
        if new:
            self._statuses[workload] = new
        if old == new:
            return
        if (old and old.waits) or (new and new.waits):
            changes.workloads.setdefault(workload, set())
        if _frees_quota(old, new):
            self._refusals.clear()
        for status, times in ((old, -1), (new, 1)):
            if status:
                self._count(workload, status, times)

    def _count(self, workload: str, status: _Status, times: int) -> None:
        group = status.group
        for sums, amounts in ((self.in_queue, status.in_queue), (self.elastic, status.elastic)):
            accrue(sums[group.booking.queue], amounts, times)
            if not sums[group.booking.queue]:
                del sums[group.booking.queue]
        if group.preempts:
            accrue(self._promised[level := (group.booking.queue, group.booking.priority)], status.in_queue, times)
            if not self._promised[level]:
                del self._promised[level]
        if status.waits and not group.fault:
            waiting = self._waiting.setdefault(group.vote_key, SortedList())
            (waiting.add if times > 0 else waiting.remove)((-group.booking.priority, group.created, workload))
            if not waiting:
                del self._waiting[group.vote_key]
                self._refusals.pop(group.vote_key, None)

    def _vote(self, vote_key: _VoteKey) -> Cause | None:
        at, name, resources, priority = vote_key
        (plugin, source), queue = self._sources[at], self._queues.peek(name)
        if queue.problem:
            return Cause(INVALID_QUEUE, queue.problem)
        try:
            cause = source.vote(dict(resources), queue, self._queues.view)
            if cause and priority is not None and source.vote_to_preempt:
                lower = self._below(name, priority)
                cause = source.vote_to_preempt(lower, dict(resources), queue, self._queues.view) and cause
            if not isinstance(cause, Cause | None):
                raise TypeError(f"a vote must be a Cause or None, not {cause!r}")
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            return PluginError(plugin, error).cause
        return cause

    def _below(self, queue: str, priority: int) -> Resources:
        """Return what the queue's lower priorities hold or are promised. A bind turns the one into the other."""
        amounts = of_cluster(self._queues.quota_cache.running_pods.below(queue, priority))
        for (their_queue, theirs), promised in self._promised.items():
            accrue(amounts, promised, their_queue == queue and theirs < priority)
        return amounts

    def _order(self, at: int, queue: str) -> tuple[float, ...]:
        try:
            return tuple(map(float, self._sources[at][1].order(self._queues.peek(queue), self._queues.view)))
        except Exception:  # noqa: BLE001 - a queue whose order fails goes last
            plugin_failures[self._sources[at][0]] += 1
            return (float("inf"),)


def _frees_quota(old: _Status | None, new: _Status | None) -> bool:
    """Say whether this change of status could lift a refusal. The freeing of capacity by pods is seen elsewhere."""
    if old is None or old.waits:
        # A vote may count differently what it did not enqueue itself: elastic pods, and groups that came enqueued.
        return bool(new and (new.elastic or (new.in_queue and new.group.booking.enqueued)))
    return new is None or new.waits or new.finishing != old.finishing or new.group.vote_key != old.group.vote_key


def _beyond(amounts: Resources, others: Resources) -> Resources:
    """Return by how much each amount exceeds the other, where it does."""
    return {name: amount - others.get(name, 0) for name, amount in amounts.items() if amount > others.get(name, 0)}
