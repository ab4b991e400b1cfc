"""What to try next: the urgent, and then the first candidate of the queue whose turn it is."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sortedcontainers import SortedDict

from moorage.core.model.queue import CLUSTER
from moorage.core.model.workload import MemberPhase
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.queue.unschedulable_pool import Timers, UnschedulablePool
from moorage.core.planning.result import Unschedulable
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, PendingWorkload, Rank, SchedulingUnit, pending_workload_of

_ALL_MEMBERS = ""
# Up to here, comparing the due queues is cheaper than walking the line to the first of them.
_FEW_LANES = 16
# A workload's usage counts in steps of 9%, so that its pending pods are not all ranked again for each one placed.
_STEPS_PER_DOUBLING = 8


@dataclass(slots=True)
class _Entry:
    pending: PendingWorkload
    # It keeps its place in a strict order, but is not tried.
    resting: bool
    # By pod key, or one under _ALL_MEMBERS.
    units: dict[str, SchedulingUnit] = field(default_factory=dict)


class SchedulingQueue:
    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._entries: dict[str, _Entry] = {}
        self._pool = UnschedulablePool()
        self._deferred: Timers[str] = Timers()
        # For each strict queue, the minimums that are not stuck; and the first of them when the others were told.
        self._lines: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        self._heads: dict[str, SchedulingUnit] = {}
        self._reordered: set[str] = set()
        self._now = -math.inf

    @property
    def next_timer(self) -> float:
        return min(self._deferred.next, self._pool.timers.next)

    @property
    def next_repeat(self) -> float:
        return self._pool.repeating.next

    def first(self) -> SchedulingUnit | None:
        if urgent := self._pool.first_in(URGENT):
            return urgent
        first = self._first_in_line()
        if first is None or not self._cache.queues.has_flavors:
            return first
        queue_node = self._cache.quota_cache.queue_node
        merging = (
            each for each in queue_node(first.lane).path[1:] if each.queue.admission and not each.queue.admission.order
        )
        if (top := next(reversed(list(merging)), None)) is None:
            return first
        due = (line.peekitem(0) for lane, line in self._pool.due.items() if top in queue_node(lane).path)
        return min(due, key=lambda item: item[0], default=(None, first))[1]

    def _first_in_line(self) -> SchedulingUnit | None:
        pool, line = self._pool, self._cache.queues.line
        count = pool.count_lanes()
        if count > _FEW_LANES:
            return next(filter(None, map(pool.first_in, line)))
        lanes = [lane for some in pool.lanes() for lane in some]
        return pool.first_in(lanes[0] if count == 1 else min(lanes, key=line.position)) if count else None

    def rival(self, of: SchedulingUnit, could_reclaim: Callable[[SchedulingUnit], bool]) -> SchedulingUnit | None:
        """Return the first due candidate of another queue that could reclaim. Such a one is never asleep in a yard."""
        pool, queue_node = self._pool, self._cache.quota_cache.queue_node
        others = pool.newly_due - {URGENT, own := of.pending.workload.queue}
        lanes = (lane for lane in others if queue_node(lane).isolated_root is queue_node(own).isolated_root)
        for lane in sorted(lanes, key=self._cache.queues.line.position):
            if found := next(filter(could_reclaim, pool.due[lane].values()), None):
                return found
            pool.newly_due.remove(lane)
        return None

    def head_of(self, queue: str) -> SchedulingUnit | None:
        return self._heads.get(queue)

    def unit_of(self, workload: str, pod: str) -> SchedulingUnit | None:
        entry = self._entries.get(workload)
        return entry.units.get(_ALL_MEMBERS if entry.pending.together else pod) if entry else None

    def places(self) -> dict[str, int]:
        counts, places = Counter[str](), {}
        for pending in sorted((entry.pending for entry in self._entries.values()), key=attrgetter("rank")):
            counts[pending.workload.queue] += 1
            places[pending.key] = counts[pending.workload.queue]
        return places

    def place_of(self, workload: str) -> tuple[int, int] | None:
        if (entry := self._entries.get(workload)) is None:
            return None
        queue, rank = entry.pending.workload.queue, entry.pending.rank
        ahead = [
            pending.rank < rank for each in self._entries.values() if (pending := each.pending).workload.queue == queue
        ]
        return ahead.count(True) + 1, len(ahead)

    def parked(self) -> Iterator[SchedulingUnit]:
        return self._pool.parked()

    def park(self, unit: SchedulingUnit, result: Unschedulable) -> None:
        self._pool.park(unit, result)

    def catch_up(self, changes: Changes, now: float) -> None:
        cache, workloads = self._cache, changes.workloads
        if changes.tree or now < self._now:
            self._start_over()
            workloads = {key: set() for key in cache.state.workloads}
        elif cache.quota_cache.resized:
            workloads = {key: set() for key, entry in self._entries.items() if entry.pending.begun} | workloads
        if changes.jobs:
            # A job's terms can change without its expected pods doing so.
            workloads = {key: set() for key in changes.jobs & self._entries.keys()} | workloads
        if self._deferred.next <= now:
            workloads = {key: set() for key in self._deferred.due(now)} | workloads
        self._now = now
        for key, pods in workloads.items():
            self._update(key, pods)
        if changes.label_keys:
            self._reshape(changes.label_keys)
        # One that has been told something new, or has gained a hold, no longer belongs in its lot.
        retold = self._units_of(changes.retold) if changes.retold else set()
        for unit in retold:
            if not self._entries[unit.pending.key].resting:
                self._pool.make_due(unit)
        if self._lines:
            self._find_heads(retold, changes)
        self._pool.newly_due.update(changes.prospects & self._pool.due.keys())
        everybody = bool(changes.nodes or changes.namespaces or changes.touched & cache.votes.uses)
        self._pool.catch_up(changes, now, everybody=everybody)

    def _start_over(self) -> None:
        self._entries, self._pool, self._heads = {}, UnschedulablePool(), {}
        queue_nodes = self._cache.quota_cache.tree.queue_nodes
        self._lines = {
            name: SortedDict() for name, queue_node in queue_nodes.items() if queue_node.queue.order == "StrictFIFO"
        }
        self._reordered.clear()

    def _update(self, key: str, pods: set[str]) -> None:
        state = self._cache.state
        workload_pods = state.workloads.get(key)
        pending = (
            pending_workload_of(key, workload_pods, self._cache.policy, self._usage_key) if workload_pods else None
        )
        until = state.deferred_until(key) if pending else -math.inf
        self._deferred.set(key, until if until > self._now else math.inf)
        if until > self._now and (refused := state.deferrals.get(key)) and refused.until > self._now:
            self._deferred.set(key, refused.until)
            pending = None
        entry, resting = self._entries.get(key), until > self._now
        if entry and (entry.pending, entry.resting) == (pending, resting) and not entry.pending.together:
            self._update_pods(entry, pods)
            return
        if entry:
            for unit in self._entries.pop(key).units.values():
                self._remove(unit)
        if pending and workload_pods:
            entry, members = _Entry(pending, resting), workload_pods.pending()
            self._entries[key] = entry
            if pending.admission == "Wanted":
                # A job that has only just been suspended may still have real pods, which are about to go.
                members = [member for member in members if member.pod.expected]
            if pending.together:
                self._add(entry, _ALL_MEMBERS, SchedulingUnit(pending, tuple(members)))
            else:
                for member in members:
                    self._add(entry, member.pod.key, SchedulingUnit(pending, (member,)))

    def _update_pods(self, entry: _Entry, pods: set[str]) -> None:
        for pod in pods:
            if old := entry.units.pop(pod, None):
                self._remove(old)
            member = self._cache.state.members.get(pod)
            if member and member.workload_key == entry.pending.key and member.phase is MemberPhase.PENDING:
                self._add(entry, pod, SchedulingUnit(entry.pending, (member,)))

    def _usage_key(self, queue: str, workload_pods: WorkloadPods) -> float:
        quota_cache = self._cache.quota_cache
        if not workload_pods.allocated or quota_cache.queue_node(queue).queue.order != "Fair":
            return -math.inf
        sizes = (
            (amount, quota_cache.capacity.size((CLUSTER, name))) for name, amount in workload_pods.allocated.items()
        )
        return round(_STEPS_PER_DOUBLING * math.log2(max(amount / max(size, 1) for amount, size in sizes)))

    def _reshape(self, label_keys: set[str]) -> None:
        """These labels now tell pods apart, or no longer do, so their bearers may be parked with the wrong company."""
        for unit in list(self._pool.parked()):
            if any(not label_keys.isdisjoint(member.pod.labels) for member in unit.members):
                self._pool.make_due(unit)

    def _add(self, entry: _Entry, slot: str, unit: SchedulingUnit) -> None:
        entry.units[slot] = unit
        self._line_up(unit)
        if not entry.resting:
            self._pool.make_due(unit)

    def _remove(self, unit: SchedulingUnit) -> None:
        self._pool.remove(unit)
        if unit.lane in self._lines:
            self._lines[unit.lane].pop(unit.rank, None)
            self._reordered.add(unit.lane)

    def _line_up(self, unit: SchedulingUnit) -> None:
        if (line := self._lines.get(unit.lane)) is None or unit.pending.begun:
            return
        self._reordered.add(unit.lane)
        if unit.pending.obstacle or unit.members[0].pod.key in self._cache.state.stuck:
            line.pop(unit.rank, None)
        else:
            line[unit.rank] = unit

    def _find_heads(self, retold: Iterable[SchedulingUnit], changes: Changes) -> None:
        for unit in retold:
            self._line_up(unit)
        while self._reordered:
            queue = self._reordered.pop()
            former, line = self._heads.pop(queue, None), self._lines[queue]
            if line:
                self._heads[queue] = line.peekitem(0)[1]
            if former is not self._heads.get(queue):
                changes.queues.add(queue)
                for head in filter(None, (former, self._heads.get(queue))):
                    if head.rank in line and line[head.rank] is head and not self._entries[head.pending.key].resting:
                        self._pool.make_due(head)

    def _units_of(self, pods: Iterable[str]) -> set[SchedulingUnit]:
        members = filter(None, map(self._cache.state.members.get, pods))
        return set(filter(None, (self.unit_of(member.workload_key or "", member.pod.key) for member in members)))
