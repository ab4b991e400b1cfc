"""The scheduling queue: a unit for all that is pending, and the order in which they are tried.

Each unit waits in a subqueue. URGENT goes first. The others are named for the users' queues, and take turns in the
order of `QueueOrder`. Within a subqueue, units go by their rank, and by the turns of `turns.py`.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sortedcontainers import SortedDict

from moorage.core.model.queue import CLUSTER
from moorage.core.model.workload import MemberPhase, Workload
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.flavors import HeadClaims
from moorage.core.planning.queue.next_up import NextUp
from moorage.core.planning.queue.strict_heads import StrictHeads
from moorage.core.planning.queue.turns import first_of_each_taker
from moorage.core.planning.queue.unschedulable_pool import Timers, UnschedulablePool
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import Unschedulable
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, PendingWorkload, Rank, SchedulingUnit, pending_workload_of

_ALL_MEMBERS = ""
# Up to so many active subqueues, comparing them is cheaper than walking the queue order to the first of them.
_FEW_SUBQUEUES = 16
# A workload's usage counts in steps of 9%, so that its pending pods are not all ranked again for each one placed.
_STEPS_PER_DOUBLING = 8
# Below every step that usage can have; and so small that no two priorities are a whole step apart.
_NO_USAGE, _STEP_PER_PRIORITY = -10_000.0, 2.0**-33
# Scores that tend to values closer than this might never change places, for rounding.
_SURELY_LESS = 1 - 1e-6


@dataclass(slots=True)
class _Entry:
    """A pending workload and its units.

    Attributes:
        in_backoff: It is not tried for now, but keeps its position in a StrictFIFO queue.
        units: By pod key, or one under _ALL_MEMBERS.
    """

    pending: PendingWorkload
    in_backoff: bool
    units: dict[str, SchedulingUnit] = field(default_factory=dict)


class SchedulingQueue:
    """Keeps the units in step with the state, and picks the next one to try.

    Attributes:
        _strict_queues: For each StrictFIFO queue, by position, the units that may not be overtaken: those that have
            not begun and are not stuck.
        _heads: The first of each of those.
        _passing_heads: The queues whose head will in time be overtaken, as their tenants' past usage changes.
        _reordered: The StrictFIFO queues whose head may have changed.
        _claims: What the heads keep from borrowers in the present state.
    """

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._entries: dict[str, _Entry] = {}
        self._pool = UnschedulablePool(self._cache)
        self._backoff_ends: Timers[str] = Timers()
        self._strict_queues: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        self._heads: dict[str, SchedulingUnit] = {}
        self._passing_heads: set[str] = set()
        self._reordered: set[str] = set()
        self._claims = StrictHeads(cache, self._heads)
        self._next_up = NextUp(cache)
        self._now = -math.inf

    @property
    def next_timer(self) -> float:
        sample = self._cache.queues.tenants.next_sample if self._passing_heads else math.inf
        return min(self._backoff_ends.next, self._pool.next_timer, sample)

    @property
    def next_repeat(self) -> float:
        """When a request that may fail for ever is next renewed; see `RetryOn.repeats`."""
        return self._pool.repeating.next

    def first(self) -> SchedulingUnit | None:
        """Return the next unit to try, without removing it."""
        if urgent := self._pool.first_in(URGENT):
            return urgent
        first = self._first_by_queue_order()
        if first is None or not self._cache.queues.has_flavors:
            return first
        # Below a cohort that gives its children no order, all jobs go by rank as if they were in one queue.
        queue_node = self._cache.quota_cache.queue_node
        above = reversed(queue_node(first.subqueue).path[1:])
        cohort = next((each for each in above if each.queue.admission and not each.queue.admission.order), None)
        if cohort is None:
            return first
        names = (name for name in self._pool.subqueues() if cohort in queue_node(name).path)
        return min(filter(None, map(self._pool.first_in, names)), key=attrgetter("rank"), default=first)

    def _first_by_queue_order(self) -> SchedulingUnit | None:
        pool, order = self._pool, self._cache.queues.order
        if len(names := pool.subqueues()) > _FEW_SUBQUEUES:
            return pool.first_in(next(name for name in order if name in names))
        return pool.first_in(min(names, key=order.position if len(names) > 1 else None)) if names else None

    def in_fixed_order(self, first: SchedulingUnit) -> Iterator[SchedulingUnit] | None:
        """Return the units that follow the first, unless binding it could put another queue or a parked unit ahead."""
        pool = self._pool
        if len(pool.active) != 1 or pool.is_woken_by_binds or pool.turns.apply_in(first.subqueue):
            return None
        units = pool.active[first.subqueue]
        return map(units.__getitem__, units.islice(1)) if len(units) > 1 else None

    def first_reclaimer(
        self, borrower: SchedulingUnit, could_reclaim: Callable[[SchedulingUnit], bool]
    ) -> SchedulingUnit | None:
        """Return the first active unit of another queue that could reclaim what this one would borrow."""
        pool, queue_node, passing = self._pool, self._cache.quota_cache.queue_node, self._pool.reclaimers()
        others = pool.newly_active.union(passing) - {URGENT, own := borrower.pending.workload.queue}
        reachable = (name for name in others if queue_node(name).isolated_root is queue_node(own).isolated_root)
        for subqueue in sorted(reachable, key=self._cache.queues.order.position):
            active = pool.active[subqueue].values() if subqueue in pool.newly_active else ()
            by_rank = attrgetter("rank")
            units: Iterable[SchedulingUnit] = heapq.merge(
                active, sorted(passing.get(subqueue, ()), key=by_rank), key=by_rank
            )
            if pool.turns.apply_in(subqueue):
                units = sorted(units, key=pool.turns.rank_of_unit)
            if found := next(filter(could_reclaim, units), None):
                return found
            pool.newly_active.discard(subqueue)
        return None

    def active_below(self, top: QueueNode) -> list[QueueNode]:
        """List the queues of a tree that have an active unit."""
        queue_nodes = (self._cache.quota_cache.queue_node(name) for name in self._pool.subqueues() if name != URGENT)
        return [each for each in queue_nodes if each.path[-1] is top and not each.children]

    def first_in(self, queue: str) -> SchedulingUnit | None:
        return self._pool.first_in(queue)

    @property
    def head_claims(self) -> HeadClaims | None:
        return self._claims.claims_against if self._heads else None

    def head_before(self, unit: SchedulingUnit) -> SchedulingUnit | None:
        """Return the unit that no other may overtake, if this one's queue is StrictFIFO and that one goes first."""
        head, rank_of = self._heads.get(unit.pending.workload.queue), self._pool.turns.rank_of_unit
        return head if head and rank_of(head) < rank_of(unit) else None

    def unit_of(self, workload: str, pod: str) -> SchedulingUnit | None:
        entry = self._entries.get(workload)
        return entry.units.get(_ALL_MEMBERS if entry.pending.together else pod) if entry else None

    def queue_positions(self) -> dict[str, int]:
        """Give each pending workload's position in its queue, from 1."""
        counts, positions = Counter[str](), {}
        for pending in sorted((entry.pending for entry in self._entries.values()), key=self._pool.turns.rank_of):
            counts[pending.workload.queue] += 1
            positions[pending.key] = counts[pending.workload.queue]
        return positions

    def queue_position(self, workload: str) -> tuple[int, int] | None:
        """Return one workload's position in its queue, and how many are pending there."""
        if (entry := self._entries.get(workload)) is None:
            return None
        queue, rank_of = entry.pending.workload.queue, self._pool.turns.rank_of
        rank, others = rank_of(entry.pending), (each.pending for each in self._entries.values())
        ahead = [rank_of(each) < rank for each in others if each.workload.queue == queue]
        return ahead.count(True) + 1, len(ahead)

    def parked(self) -> Iterator[SchedulingUnit]:
        return self._pool.parked()

    def park(self, unit: SchedulingUnit, result: Unschedulable) -> None:
        self._pool.park(unit, result)

    def catch_up(self, changes: Changes, now: float) -> None:
        """Update the units of the changed workloads, and activate the parked ones that the changes could help."""
        cache, workloads = self._cache, changes.workloads
        if changes.tree_rebuilt or now < self._now:
            self._start_over()
            workloads = {key: set() for key in cache.state.workloads}
        elif cache.quota_cache.nodes_resized:
            workloads = {key: set() for key, entry in self._entries.items() if entry.pending.begun} | workloads
        if changes.jobs:
            # A job's terms can change without its expected pods doing so.
            workloads = {key: set() for key in changes.jobs & self._entries.keys()} | workloads
        if self._backoff_ends.next <= now:
            workloads = {key: set() for key in self._backoff_ends.due(now)} | workloads
        self._now, self._claims = now, StrictHeads(cache, self._heads)
        for key, pods in workloads.items():
            self._update(key, pods)
        if changes.label_keys:
            self._activate_with_labels(changes.label_keys)
        # A unit with a new reason to wait may no longer belong in its equivalence class.
        new_reasons = self._units_of(changes.new_reasons) if changes.new_reasons else set()
        for unit in new_reasons:
            if not self._entries[unit.pending.key].in_backoff:
                self._pool.activate(unit)
        if self._next_up.queues:
            self._next_up.update(new_reasons)
            self._next_up.publish()
        self._pool.turns.forget()
        if self._strict_queues:
            self._update_heads(new_reasons, changes)
        self._pool.newly_active.update(changes.entitlements & self._pool.active.keys())
        wake_all = bool(changes.nodes or changes.namespaces or changes.kinds & cache.votes.uses)
        self._pool.catch_up(changes, now, wake_all=wake_all)

    def _start_over(self) -> None:
        self._entries, self._pool, self._heads = {}, UnschedulablePool(self._cache), {}
        queue_nodes = self._cache.quota_cache.tree.queue_nodes
        strict = (name for name, queue_node in queue_nodes.items() if queue_node.queue.order == "StrictFIFO")
        self._strict_queues = {name: SortedDict() for name in strict}
        self._next_up = NextUp(self._cache)
        self._reordered.clear()
        self._passing_heads.clear()

    def _update(self, key: str, pods: set[str]) -> None:
        """Make a workload's units again: only those of these changed pods, if nothing else about it changed."""
        state, policy = self._cache.state, self._cache.policy
        workload_pods = state.workloads.get(key)
        pending = pending_workload_of(key, workload_pods, policy, self._usage_and_taker) if workload_pods else None
        until = state.deferred_until(key) if pending else -math.inf
        self._backoff_ends.set(key, until if until > self._now else math.inf)
        if until > self._now and (deferral := state.deferrals.get(key)) and deferral.until > self._now:
            # Unlike the backoff after a costly search, this one also takes it out of a strict order.
            self._backoff_ends.set(key, deferral.until)
            pending = None
        entry, in_backoff = self._entries.get(key), until > self._now
        if entry and (entry.pending, entry.in_backoff) == (pending, in_backoff) and not entry.pending.together:
            self._update_pods(entry, pods)
            return
        if entry:
            for unit in self._entries.pop(key).units.values():
                self._remove(unit)
        if pending and workload_pods:
            entry, members = _Entry(pending, in_backoff), workload_pods.pending()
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

    def _usage_and_taker(self, key: str, workload: Workload, workload_pods: WorkloadPods) -> tuple[float, str | None]:
        """In a Fair queue, rank by dominant share of the cluster. In one that has turns, say whose it needs."""
        quota_cache = self._cache.quota_cache
        queue = quota_cache.queue_node(workload.queue).queue
        if queue.by_past_usage:
            job_state = self._cache.state.jobs.get(key)
            return -math.inf, job_state.resolved.terms.tenant if job_state else ""
        if queue.order != "Fair":
            return -math.inf, workload.user if queue.has_turns else None
        ahead = workload.priority * _STEP_PER_PRIORITY if workload_pods.conduct.ties_by_priority else 0
        if not workload_pods.allocated:
            return _NO_USAGE - ahead, None
        size = quota_cache.capacity.size
        share = max(amount / max(size((CLUSTER, name)), 1) for name, amount in workload_pods.allocated.items())
        return round(_STEPS_PER_DOUBLING * math.log2(share)) - ahead, None

    def _activate_with_labels(self, label_keys: set[str]) -> None:
        """Activate the units with labels that began or ceased to be selected by, since their shapes changed."""
        for unit in list(self._pool.parked()):
            if any(not label_keys.isdisjoint(member.pod.labels) for member in unit.members):
                self._pool.activate(unit)

    def _add(self, entry: _Entry, slot: str, unit: SchedulingUnit) -> None:
        entry.units[slot] = unit
        self._enter_strict_order(unit)
        if self._next_up.queues:
            self._next_up.update([unit])
        if not entry.in_backoff:
            self._pool.activate(unit)

    def _remove(self, unit: SchedulingUnit) -> None:
        self._pool.remove(unit)
        if self._next_up.queues:
            self._next_up.update([unit], gone=True)
        if unit.subqueue in self._strict_queues:
            self._strict_queues[unit.subqueue].pop(unit.position, None)
            self._reordered.add(unit.subqueue)

    def _enter_strict_order(self, unit: SchedulingUnit) -> None:
        """Add the unit to its queue's strict order if there is one, or take it out if it could not start."""
        if (units := self._strict_queues.get(unit.subqueue)) is None or unit.pending.begun:
            return
        self._reordered.add(unit.subqueue)
        if unit.pending.obstacle or unit.members[0].pod.key in self._cache.state.stuck:
            units.pop(unit.position, None)
        else:
            units[unit.position] = unit

    def _update_heads(self, new_reasons: Iterable[SchedulingUnit], changes: Changes) -> None:
        """Find the heads of the reordered queues. Where a head changed, both the old and the new are activated."""
        for unit in new_reasons:
            self._enter_strict_order(unit)
        if self._cache.queues.tenants.reordered:
            self._reordered.update(queue for queue in self._heads if self._pool.turns.apply_in(queue))
        while self._reordered:
            queue = self._reordered.pop()
            former, units = self._heads.pop(queue, None), self._strict_queues[queue]
            self._passing_heads.discard(queue)
            if units:
                self._heads[queue] = self._head_among(queue, units)
            if former is not self._heads.get(queue):
                changes.queues.add(queue)
                if (queue_node := self._cache.quota_cache.queue_node(queue)).queue.admission:
                    # The quota that the former head kept from borrowers may be free.
                    changes.queue_trees.add(queue_node.path[-1].name)
                for head in filter(None, (former, self._heads.get(queue))):
                    if units.get(head.position) is head and not self._entries[head.pending.key].in_backoff:
                        self._pool.activate(head)

    def _head_among(self, queue: str, units: "SortedDict[Rank, SchedulingUnit]") -> SchedulingUnit:
        """Return the first of a strict queue's units, and note whether time alone will put another before it."""
        if not self._pool.turns.apply_in(queue):
            return units.peekitem(0)[1]
        firsts = sorted(first_of_each_taker(units), key=self._pool.turns.rank_of_unit)
        own, *others = (self._cache.queues.tenants.final_score(each.pending.taker or "") for each in firsts)
        if any(other < own * _SURELY_LESS for other in others):
            self._passing_heads.add(queue)
        return firsts[0]

    def _units_of(self, pods: Iterable[str]) -> set[SchedulingUnit]:
        members = filter(None, map(self._cache.state.members.get, pods))
        return set(filter(None, (self.unit_of(member.workload_key or "", member.pod.key) for member in members)))
