"""What to try next. Part of the memo: it skips only candidates that are sure to fail as they did before.

Candidates that failed alike are parked together. When something happens that could help, only the first of them is
due, and the next only if that one is placed. So a large backlog that cannot run costs as much as its distinct shapes.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from moorage.core.model.workload import Standing
from moorage.core.planning.candidates import Candidate, Need, Rank, need_of
from moorage.core.planning.failure import Failure
from moorage.core.planning.memo import Changes
from moorage.core.policy import Policy
from moorage.core.state import ClusterState

_ALL_MEMBERS = ""


@dataclass(eq=False)
class _Lot:
    failure: Failure
    parked: "SortedDict[Rank, Candidate]" = field(default_factory=SortedDict)
    # The one that is due on behalf of all.
    scout: Candidate | None = None


@dataclass(slots=True)
class _Entry:
    need: Need
    # By pod key, or one under _ALL_MEMBERS.
    candidates: dict[str, Candidate] = field(default_factory=dict)


class Agenda:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._entries: dict[str, _Entry] = {}
        self._due: SortedDict[Rank, Candidate] = SortedDict()
        self._lots: dict[Hashable, _Lot] = {}
        self._restless: set[_Lot] = set()
        self._lot_of: dict[Candidate, _Lot] = {}
        self._deferred: dict[str, float] = {}
        self._now = float("-inf")
        self.next_expiry: float | None = None

    def first(self) -> Candidate | None:
        return self._due.peekitem(0)[1] if self._due else None

    def candidate_of(self, workload: str, pod: str) -> Candidate | None:
        entry = self._entries.get(workload)
        return entry.candidates.get(_ALL_MEMBERS if entry.need.together else pod) if entry else None

    def parked(self) -> Iterator[Candidate]:
        return iter(self._lot_of)

    def catch_up(self, state: ClusterState, changes: Changes, now: float) -> None:
        workloads = changes.workloads
        if now < self._now or (self.next_expiry is not None and self.next_expiry <= now):
            workloads = {
                key: set() for key in ([*state.deferrals, *state.rests] if now < self._now else self._deferred)
            } | workloads
        self._now = now
        for key, pods in workloads.items():
            self._update(state, key, pods)
        if workloads:
            self.next_expiry = min(self._deferred.values(), default=None)
        if changes.label_keys:
            self._reshape(changes.label_keys)
        if changes.affect_placement:
            for lot in self._lots.values() if changes.loosened else self._restless:
                if lot.scout is None and lot.failure.worth_retrying(changes):
                    self._send_scout(lot)

    def park(self, candidate: Candidate, failure: Failure) -> None:
        self._remove(candidate)
        lot = self._lots.get(failure.signature)
        if lot and lot.failure.reason != failure.reason:
            # The others have yet to be told the new reason.
            for other in list(lot.parked.values()):
                self._make_due(other)
        lot = self._lots.setdefault(failure.signature, _Lot(failure))
        lot.failure = failure
        lot.parked[candidate.rank] = candidate
        self._lot_of[candidate] = lot
        if failure.restless:
            self._restless.add(lot)
        if lot.scout is not None:
            del self._due[lot.scout.rank]
            lot.scout = None

    def _update(self, state: ClusterState, key: str, pods: set[str]) -> None:
        roster = state.workloads.get(key)
        need = need_of(key, roster, self._policy) if roster else None
        self._deferred.pop(key, None)
        if need and (until := state.deferred_until(key)) > self._now:
            self._deferred[key], need = until, None
        entry = self._entries.get(key)
        if entry and entry.need == need and not entry.need.together:
            self._update_pods(state, entry, pods)
            return
        if entry:
            for candidate in self._entries.pop(key).candidates.values():
                self._remove(candidate)
        if need and roster:
            entry, pending = _Entry(need), roster.pending()
            self._entries[key] = entry
            if need.together:
                self._add(entry, _ALL_MEMBERS, Candidate(need, tuple(pending)))
            else:
                for member in pending:
                    self._add(entry, member.pod.key, Candidate(need, (member,)))

    def _update_pods(self, state: ClusterState, entry: _Entry, pods: set[str]) -> None:
        for pod in pods:
            if old := entry.candidates.pop(pod, None):
                self._remove(old)
            member = state.members.get(pod)
            if member and member.workload_key == entry.need.key and member.standing is Standing.PENDING:
                self._add(entry, pod, Candidate(entry.need, (member,)))

    def _reshape(self, label_keys: set[str]) -> None:
        """These labels now tell pods apart, or no longer do, so their bearers may be parked with the wrong company."""
        for candidate in list(self._lot_of):
            if any(not label_keys.isdisjoint(member.pod.labels) for member in candidate.members):
                self._make_due(candidate)

    def _add(self, entry: _Entry, slot: str, candidate: Candidate) -> None:
        entry.candidates[slot] = self._due[candidate.rank] = candidate

    def _make_due(self, candidate: Candidate) -> None:
        self._remove(candidate)
        self._due[candidate.rank] = candidate

    def _remove(self, candidate: Candidate) -> None:
        self._due.pop(candidate.rank, None)
        if (lot := self._lot_of.pop(candidate, None)) is None:
            return
        del lot.parked[candidate.rank]
        if not lot.parked:
            del self._lots[lot.failure.signature]
            self._restless.discard(lot)
        elif lot.scout is candidate:
            self._send_scout(lot)

    def _send_scout(self, lot: _Lot) -> None:
        rank, lot.scout = lot.parked.peekitem(0)
        self._due[rank] = lot.scout
