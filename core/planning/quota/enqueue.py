"""Bookings: what the enqueued ones add to each queue's figures, and which of the others is enqueued next."""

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
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.stage import Step
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.cache import QueueAccess
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_QUEUE
from moorage.core.state.cluster import ClusterState

# The source's place, the queue and the resources: all that a vote goes by.
_Request = tuple[int, str, tuple[tuple[str, int], ...]]


class _Slip(NamedTuple):
    source: int
    booking: Booking
    created: float
    # What its plugin raised.
    fault: Cause | None = None

    @property
    def request(self) -> _Request:
        return self.source, self.booking.queue, tuple(sorted(self.booking.resources.items()))


class _Posting(NamedTuple):
    slip: _Slip
    waits: bool
    in_queue: Resources
    elastic: Resources
    finishing: bool


class Enqueuer:
    def __init__(self, queues: QueueAccess, policy: Policy) -> None:
        self._queues = queues
        self._policy = policy
        self._sources = [(plugin, each) for plugin, each in policy.systems if isinstance(each, BookingSource)]
        self._used = {kind.id for _, source in self._sources for kind in source.uses}
        self._state = ClusterState()
        # By workload; and by (kind, key), the bookings that looked an object up.
        self._postings: dict[str, _Posting] = {}
        self._reads: dict[str, set[tuple[str, str]]] = {}
        self._readers: dict[tuple[str, str], dict[str, tuple[int, str]]] = defaultdict(dict)
        # By queue, without those below it.
        self.in_queue: dict[str, dict[str, int]] = defaultdict(dict)
        self.elastic: dict[str, dict[str, int]] = defaultdict(dict)
        self._lines: dict[_Request, SortedList[tuple[int, float, str]]] = {}
        self._refusals: dict[_Request, Cause] = {}

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        self._state = state
        if changes.loosened or changes.tree or changes.touched & self._used:
            self._refusals.clear()
        stale = dict(self._stale(changes)) if changes.objects and self._sources else {}
        for workload, (source, key) in stale.items():
            self._post(workload, self._read(workload, source, key), changes)
        for workload in (changes.workloads.keys() & self._postings.keys()) - stale.keys() if self._postings else ():
            self._post(workload, self._postings[workload].slip, changes)

    def next(self) -> Staged | None:
        if len(self._refusals) == len(self._lines):
            return None
        open_requests = [request for request in self._lines if request not in self._refusals]
        orders = {each: self._order(*each) for each in {request[:2] for request in open_requests}}
        for request in sorted(open_requests, key=lambda request: (orders[request[:2]], self._lines[request][0])):
            if not self._refusal(request):
                return Staged(self._lines[request][0][-1], Step.ENQUEUED)
        return None

    def objection(self, workload: str) -> Cause | None:
        """Say why it is not enqueued, if it has a booking that waits."""
        posting = self._postings.get(workload)
        if posting is None or not posting.waits:
            return None
        request = posting.slip.request
        return posting.slip.fault or self._vote(request) or Cause("NotEnqueued", "it waits for its turn")

    def _stale(self, changes: Changes) -> Iterator[tuple[str, tuple[int, str]]]:
        for kind, key in changes.objects:
            for at, (_, source) in enumerate(self._sources):
                if source.kind.id == kind:
                    yield source.workload(key), (at, key)
            for read in ((kind, key), (kind, "")):
                yield from self._readers.get(read, {}).items()

    def _read(self, workload: str, at: int, key: str) -> _Slip | None:
        (plugin, source), lookup = self._sources[at], Lookup(self._state.objects)
        found, slip = self._state.objects(source.kind.id).get(key), None
        try:
            if found and not self._is_admitted(found, lookup) and (booking := source.read(found, lookup)):
                slip = _Slip(at, Booking(*booking), found.created)
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            slip = _Slip(at, Booking("", {}), 0.0, PluginError(plugin, error).cause)
        for read in self._reads.pop(workload, ()):
            del self._readers[read][workload]
            if not self._readers[read]:
                del self._readers[read]
        for read in lookup.reads:
            self._readers[read][workload] = (at, key)
            self._reads[workload] = lookup.reads
        return slip

    def _is_admitted(self, group: Object[Any], lookup: Lookup) -> bool:
        """A job that needs admission is charged there, and not a second time for the group that its operator makes."""
        labels = self._policy.admitting_labels
        return (
            any(not labels.isdisjoint(job.labels) for job in ancestors(group, self._policy, lookup))
            if labels
            else False
        )

    def _posting(self, workload: str, slip: _Slip) -> _Posting:
        workload_pods, wanted = self._state.workloads.get(workload), slip.booking.resources
        held = workload_pods.allocated if workload_pods else {}
        started = sum(len(group) for _, group in workload_pods.having(MemberPhase.STARTED)) if workload_pods else 0
        waits = bool(wanted) and not (slip.booking.enqueued or held or started or workload in self._state.stages)
        # Once some of its pods have succeeded, it does not come back for their room.
        finishing = started > held.get("pods", 0)
        lacking = {} if waits or finishing else _beyond(wanted, held)
        return _Posting(slip, waits or bool(slip.fault), lacking, _beyond(held, wanted), finishing)

    def _post(self, workload: str, slip: _Slip | None, changes: Changes) -> None:
        old, new = self._postings.pop(workload, None), self._posting(workload, slip) if slip else None
        if new:
            self._postings[workload] = new
        if old == new:
            return
        if (old and old.waits) or (new and new.waits):
            changes.workloads.setdefault(workload, set())
        if _gives_back(old, new):
            self._refusals.clear()
        for posting, times in ((old, -1), (new, 1)):
            if posting:
                self._count(workload, posting, times)

    def _count(self, workload: str, posting: _Posting, times: int) -> None:
        slip = posting.slip
        for sums, amounts in ((self.in_queue, posting.in_queue), (self.elastic, posting.elastic)):
            accrue(sums[slip.booking.queue], amounts, times)
            if not sums[slip.booking.queue]:
                del sums[slip.booking.queue]
        if posting.waits and not slip.fault:
            line, place = self._lines.setdefault(slip.request, SortedList()), (-slip.booking.priority, slip.created)
            (line.add if times > 0 else line.remove)((*place, workload))
            if not line:
                del self._lines[slip.request]
                self._refusals.pop(slip.request, None)

    def _refusal(self, request: _Request) -> Cause | None:
        if cause := self._vote(request):
            self._refusals[request] = cause
        return cause

    def _vote(self, request: _Request) -> Cause | None:
        (plugin, source), queue = self._sources[request[0]], self._queues.peek(request[1])
        if queue.problem:
            return Cause(INVALID_QUEUE, queue.problem)
        try:
            if not isinstance(cause := source.vote(dict(request[2]), queue, self._queues.view), Cause | None):
                raise TypeError(f"a vote must be a Cause or None, not {cause!r}")
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            return PluginError(plugin, error).cause
        return cause

    def _order(self, at: int, queue: str) -> tuple[float, ...]:
        try:
            return tuple(map(float, self._sources[at][1].order(self._queues.peek(queue), self._queues.view)))
        except Exception:  # noqa: BLE001 - a queue whose order fails goes last
            plugin_failures[self._sources[at][0]] += 1
            return (float("inf"),)


def _gives_back(old: _Posting | None, new: _Posting | None) -> bool:
    """Say whether a queue may now have more to promise, other than by the going of pods."""
    if old is None or old.waits:
        # A vote may disregard promises that it never made.
        return bool(new and (new.elastic or (new.in_queue and new.slip.booking.enqueued)))
    return new is None or (new.waits, new.finishing, new.slip.request) != (False, old.finishing, old.slip.request)


def _beyond(amounts: Resources, others: Resources) -> Resources:
    return {name: amount - others.get(name, 0) for name, amount in amounts.items() if amount > others.get(name, 0)}
