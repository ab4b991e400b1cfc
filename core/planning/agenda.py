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
from moorage.core.planning.alarms import Alarms
from moorage.core.planning.bench import Bench
from moorage.core.planning.candidates import URGENT, Candidate, Need, Rank, need_of
from moorage.core.planning.changes import Changes
from moorage.core.planning.parking import Parking
from moorage.core.planning.setback import Setback

_ALL_MEMBERS = ""
# Up to here, comparing the due queues is cheaper than walking the line to the first of them.
_FEW_LANES = 16
# A workload's usage counts in steps of 9%, so that its pending pods are not all ranked again for each one placed.
_STEPS_PER_DOUBLING = 8


@dataclass(slots=True)
class _Entry:
    need: Need
    # It keeps its place in a strict order, but is not tried.
    resting: bool
    # By pod key, or one under _ALL_MEMBERS.
    candidates: dict[str, Candidate] = field(default_factory=dict)


class Agenda:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._entries: dict[str, _Entry] = {}
        self._parking = Parking()
        self._deferred: Alarms[str] = Alarms()
        # For each strict queue, the minimums that are not stuck; and the first of them when the others were told.
        self._lines: dict[str, SortedDict[Rank, Candidate]] = {}
        self._heads: dict[str, Candidate] = {}
        self._reordered: set[str] = set()
        self._now = -math.inf

    @property
    def next_timer(self) -> float:
        return min(self._deferred.next, self._parking.alarms.next)

    @property
    def next_repeat(self) -> float:
        return self._parking.repeating.next

    def first(self) -> Candidate | None:
        if urgent := self._parking.first_in(URGENT):
            return urgent
        first = self._first_in_line()
        if first is None or not self._bench.queues.has_flavors:
            return first
        book = self._bench.ledger.book
        merging = (
            each for each in book(first.lane).path[1:] if each.queue.admission and not each.queue.admission.order
        )
        if (top := next(reversed(list(merging)), None)) is None:
            return first
        due = (line.peekitem(0) for lane, line in self._parking.due.items() if top in book(lane).path)
        return min(due, key=lambda item: item[0], default=(None, first))[1]

    def _first_in_line(self) -> Candidate | None:
        parking, line = self._parking, self._bench.queues.line
        count = parking.count_lanes()
        if count > _FEW_LANES:
            return next(filter(None, map(parking.first_in, line)))
        lanes = [lane for some in parking.lanes() for lane in some]
        return parking.first_in(lanes[0] if count == 1 else min(lanes, key=line.position)) if count else None

    def rival(self, of: Candidate, could_reclaim: Callable[[Candidate], bool]) -> Candidate | None:
        """Return the first due candidate of another queue that could reclaim. Such a one is never asleep in a yard."""
        parking, book = self._parking, self._bench.ledger.book
        others = parking.stirred - {URGENT, own := of.need.workload.queue}
        lanes = (lane for lane in others if book(lane).realm is book(own).realm)
        for lane in sorted(lanes, key=self._bench.queues.line.position):
            if found := next(filter(could_reclaim, parking.due[lane].values()), None):
                return found
            parking.stirred.remove(lane)
        return None

    def head_of(self, queue: str) -> Candidate | None:
        return self._heads.get(queue)

    def candidate_of(self, workload: str, pod: str) -> Candidate | None:
        entry = self._entries.get(workload)
        return entry.candidates.get(_ALL_MEMBERS if entry.need.together else pod) if entry else None

    def places(self) -> dict[str, int]:
        counts, places = Counter[str](), {}
        for need in sorted((entry.need for entry in self._entries.values()), key=attrgetter("rank")):
            counts[need.workload.queue] += 1
            places[need.key] = counts[need.workload.queue]
        return places

    def place_of(self, workload: str) -> tuple[int, int] | None:
        if (entry := self._entries.get(workload)) is None:
            return None
        queue, rank = entry.need.workload.queue, entry.need.rank
        ahead = [need.rank < rank for each in self._entries.values() if (need := each.need).workload.queue == queue]
        return ahead.count(True) + 1, len(ahead)

    def parked(self) -> Iterator[Candidate]:
        return self._parking.parked()

    def park(self, candidate: Candidate, setback: Setback) -> None:
        self._parking.park(candidate, setback)

    def catch_up(self, changes: Changes, now: float) -> None:
        bench, workloads = self._bench, changes.workloads
        if changes.tree or now < self._now:
            self._start_over()
            workloads = {key: set() for key in bench.state.workloads}
        elif bench.ledger.resized:
            workloads = {key: set() for key, entry in self._entries.items() if entry.need.begun} | workloads
        if changes.jobs:
            # A job's terms can change without its expected pods doing so.
            workloads = {key: set() for key in changes.jobs & self._entries.keys()} | workloads
        if self._deferred.next <= now:
            workloads = {key: set() for key in self._deferred.ringing(now)} | workloads
        self._now = now
        for key, pods in workloads.items():
            self._update(key, pods)
        if changes.label_keys:
            self._reshape(changes.label_keys)
        # One that has been told something new, or has gained a hold, no longer belongs in its lot.
        retold = self._candidates_of(changes.retold) if changes.retold else set()
        for candidate in retold:
            if not self._entries[candidate.need.key].resting:
                self._parking.make_due(candidate)
        if self._lines:
            self._find_heads(retold, changes)
        self._parking.stirred.update(changes.prospects & self._parking.due.keys())
        everybody = bool(changes.nodes or changes.namespaces or changes.touched & bench.votes.uses)
        self._parking.catch_up(changes, now, everybody=everybody)

    def _start_over(self) -> None:
        self._entries, self._parking, self._heads = {}, Parking(), {}
        books = self._bench.ledger.tree.books
        self._lines = {name: SortedDict() for name, book in books.items() if book.queue.order == "StrictFIFO"}
        self._reordered.clear()

    def _update(self, key: str, pods: set[str]) -> None:
        state = self._bench.state
        workload_pods = state.workloads.get(key)
        need = need_of(key, workload_pods, self._bench.policy, self._usage_key) if workload_pods else None
        until = state.deferred_until(key) if need else -math.inf
        self._deferred.set(key, until if until > self._now else math.inf)
        if until > self._now and (refused := state.deferrals.get(key)) and refused.until > self._now:
            self._deferred.set(key, refused.until)
            need = None
        entry, resting = self._entries.get(key), until > self._now
        if entry and (entry.need, entry.resting) == (need, resting) and not entry.need.together:
            self._update_pods(entry, pods)
            return
        if entry:
            for candidate in self._entries.pop(key).candidates.values():
                self._remove(candidate)
        if need and workload_pods:
            entry, pending = _Entry(need, resting), workload_pods.pending()
            self._entries[key] = entry
            if need.admission == "Wanted":
                # A job that has only just been suspended may still have real pods, which are about to go.
                pending = [member for member in pending if member.pod.expected]
            if need.together:
                self._add(entry, _ALL_MEMBERS, Candidate(need, tuple(pending)))
            else:
                for member in pending:
                    self._add(entry, member.pod.key, Candidate(need, (member,)))

    def _update_pods(self, entry: _Entry, pods: set[str]) -> None:
        for pod in pods:
            if old := entry.candidates.pop(pod, None):
                self._remove(old)
            member = self._bench.state.members.get(pod)
            if member and member.workload_key == entry.need.key and member.phase is MemberPhase.PENDING:
                self._add(entry, pod, Candidate(entry.need, (member,)))

    def _usage_key(self, queue: str, workload_pods: WorkloadPods) -> float:
        ledger = self._bench.ledger
        if not workload_pods.allocated or ledger.book(queue).queue.order != "Fair":
            return -math.inf
        sizes = ((amount, ledger.capacity.size((CLUSTER, name))) for name, amount in workload_pods.allocated.items())
        return round(_STEPS_PER_DOUBLING * math.log2(max(amount / max(size, 1) for amount, size in sizes)))

    def _reshape(self, label_keys: set[str]) -> None:
        """These labels now tell pods apart, or no longer do, so their bearers may be parked with the wrong company."""
        for candidate in list(self._parking.parked()):
            if any(not label_keys.isdisjoint(member.pod.labels) for member in candidate.members):
                self._parking.make_due(candidate)

    def _add(self, entry: _Entry, slot: str, candidate: Candidate) -> None:
        entry.candidates[slot] = candidate
        self._line_up(candidate)
        if not entry.resting:
            self._parking.make_due(candidate)

    def _remove(self, candidate: Candidate) -> None:
        self._parking.remove(candidate)
        if candidate.lane in self._lines:
            self._lines[candidate.lane].pop(candidate.rank, None)
            self._reordered.add(candidate.lane)

    def _line_up(self, candidate: Candidate) -> None:
        if (line := self._lines.get(candidate.lane)) is None or candidate.need.begun:
            return
        self._reordered.add(candidate.lane)
        if candidate.need.obstacle or candidate.members[0].pod.key in self._bench.state.stuck:
            line.pop(candidate.rank, None)
        else:
            line[candidate.rank] = candidate

    def _find_heads(self, retold: Iterable[Candidate], changes: Changes) -> None:
        for candidate in retold:
            self._line_up(candidate)
        while self._reordered:
            queue = self._reordered.pop()
            former, line = self._heads.pop(queue, None), self._lines[queue]
            if line:
                self._heads[queue] = line.peekitem(0)[1]
            if former is not self._heads.get(queue):
                changes.queues.add(queue)
                for head in filter(None, (former, self._heads.get(queue))):
                    if head.rank in line and line[head.rank] is head and not self._entries[head.need.key].resting:
                        self._parking.make_due(head)

    def _candidates_of(self, pods: Iterable[str]) -> set[Candidate]:
        members = filter(None, map(self._bench.state.members.get, pods))
        return set(filter(None, (self.candidate_of(member.workload_key or "", member.pod.key) for member in members)))
