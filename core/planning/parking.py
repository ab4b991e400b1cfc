"""Where candidates wait while they are sure to fail as they did before.

Those that failed alike share a lot. When something happens that could help, only the first of the lot is due, and the
next only if that one fares otherwise. So a backlog that cannot run costs as much as its distinct shapes.

Lots that lack the same nodes share a yard, across queues. Room that frees wakes the yard as a whole, and the first
failure puts it back to sleep. So it does not cost more for being spread over a thousand queues.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from moorage.core.planning.alarms import Alarms
from moorage.core.planning.candidates import Candidate, Rank
from moorage.core.planning.changes import Changes
from moorage.core.planning.failure import Failure
from moorage.core.planning.setback import Setback, Wakes

# Up to here, it is cheaper to wake a yard's lots one by one.
_SMALL_YARD = 8


@dataclass(eq=False)
class _Lot:
    key: Hashable
    lane: str
    wakes: Wakes
    parked: "SortedDict[Rank, Candidate]" = field(default_factory=SortedDict)
    # The one that is due on behalf of all.
    scout: Candidate | None = None
    # Its keys in the index of watchers.
    watching: list[Hashable] = field(default_factory=list)


@dataclass(eq=False)
class _Yard:
    failure: Failure
    on_unreserved: bool = False
    lots: dict[str, set[_Lot]] = field(default_factory=dict)


class Parking:
    def __init__(self) -> None:
        self.due: dict[str, SortedDict[Rank, Candidate]] = {}
        # The lanes in which some candidate has become due since the caller last struck them out.
        self.stirred: set[str] = set()
        self._lots: dict[Hashable, _Lot] = {}
        self._lot_of: dict[Candidate, _Lot] = {}
        self._watchers: dict[Hashable, set[_Lot]] = defaultdict(set)
        self._yards: dict[Hashable, _Yard] = {}
        # Those that freed room could help, and those that anything else could.
        self._cramped: set[_Yard] = set()
        self._restless: set[_Yard] = set()
        self._awake: set[_Yard] = set()
        self.alarms: Alarms[_Lot | Candidate] = Alarms()
        self.repeating: Alarms[_Lot | Candidate] = Alarms()

    def parked(self) -> Iterator[Candidate]:
        return iter(self._lot_of)

    def lanes(self) -> list[Iterable[str]]:
        """Name, some more than once, the lanes in which anybody is due."""
        return [self.due, *(yard.lots for yard in self._awake)]

    def count_lanes(self) -> int:
        return len(self.due) + sum(len(yard.lots) for yard in self._awake)

    def first_in(self, lane: str) -> Candidate | None:
        if not self._awake:
            return self.due[lane].peekitem(0)[1] if lane in self.due else None
        queues = [lot.parked for yard in self._awake for lot in yard.lots.get(lane, ())]
        firsts = (queue.peekitem(0) for queue in (*queues, self.due.get(lane)) if queue)
        return min(firsts, key=lambda first: first[0], default=(None, None))[1]

    def make_due(self, candidate: Candidate) -> None:
        if candidate in self._lot_of:
            self.remove(candidate)
        self._add_due(candidate)

    def remove(self, candidate: Candidate) -> None:
        self._drop_due(candidate)
        if (lot := self._lot_of.pop(candidate, None)) is None:
            return
        self.alarms.cancel(candidate)
        del lot.parked[candidate.rank]
        if not lot.parked:
            self._unwatch(self._lots.pop(lot.key))
        elif lot.scout is candidate:
            lot.scout = None
            self._wake([lot])

    def park(self, candidate: Candidate, setback: Setback) -> None:
        self.remove(candidate)
        key = (setback.signature, setback.reason, setback.stuck)
        if lot := self._lots.get(key):
            self._unwatch(lot)
            lot.wakes = setback.wakes
        else:
            lot = self._lots[key] = _Lot(key, candidate.lane, setback.wakes)
        if lot.scout is not None:
            self._drop_due(lot.scout)
        lot.scout, lot.parked[candidate.rank], self._lot_of[candidate] = None, candidate, lot
        self.alarms.set(candidate, setback.wakes.starves_at)
        self._watch(lot)

    def catch_up(self, changes: Changes, now: float, *, everybody: bool) -> None:
        if not self._lots:
            return
        for thing in (*self.alarms.ringing(now), *self.repeating.ringing(now)):
            if isinstance(thing, Candidate):
                self.make_due(thing)
            else:
                self._wake([thing])
        self._wake(self._lots.values() if everybody else ())
        for key in _happenings(changes):
            self._wake(self._watchers.get(key, ()))
        for queue in changes.prospects:
            asleep = [lot for lot in self._watchers.get(("prospect", queue), ()) if lot.scout is None]
            self._wake(lot for lot in asleep if lot.wakes.prospect and lot.wakes.prospect())
        if changes.affect_placement:
            self._wake_yards(changes)

    def _wake_yards(self, changes: Changes) -> None:
        for yard in self._restless | self._cramped if changes.loosened or changes.unreserved else self._restless:
            if (yard.on_unreserved and changes.unreserved) or yard.failure.worth_retrying(changes):
                if len(yard.lots) > _SMALL_YARD:
                    self._awake.add(yard)
                else:
                    self._wake(lot for lots in yard.lots.values() for lot in lots)

    def _wake(self, lots: Iterable[_Lot]) -> None:
        for lot in lots:
            if lot.scout is None and lot.parked:
                lot.scout = lot.parked.peekitem(0)[1]
                self._add_due(lot.scout)

    def _watch(self, lot: _Lot) -> None:
        wakes = lot.wakes
        lot.watching = [("queue", queue) for queue in wakes.queues]
        named = (("workload", wakes.workload), ("hold", wakes.hold), ("tree", wakes.tree))
        lot.watching += [(kind, name) for kind, name in named if name]
        lot.watching += [flag for flag in ("on_room", "on_victims", "on_anything") if getattr(wakes, flag)]
        if wakes.prospect:
            lot.watching.append(("prospect", lot.parked.peekitem(0)[1].need.workload.queue))
        for key in lot.watching:
            self._watchers[key].add(lot)
        (self.repeating if wakes.repeats else self.alarms).set(lot, wakes.at)
        if wakes.failure:
            yard = self._yards.setdefault(wakes.yard or lot, _Yard(wakes.failure))
            yard.failure, yard.on_unreserved = wakes.failure, wakes.on_unreserved
            yard.lots.setdefault(lot.lane, set()).add(lot)
            self._awake.discard(yard)
            (self._cramped.add if yard.failure.retry_on_room or yard.on_unreserved else self._cramped.discard)(yard)
            (self._restless.add if yard.failure.restless else self._restless.discard)(yard)

    def _unwatch(self, lot: _Lot) -> None:
        for key in lot.watching:
            self._watchers[key].remove(lot)
            if not self._watchers[key]:
                del self._watchers[key]
        self.alarms.cancel(lot)
        self.repeating.cancel(lot)
        if lot.wakes.failure:
            yard = self._yards[key := lot.wakes.yard or lot]
            yard.lots[lot.lane].remove(lot)
            if not yard.lots[lot.lane]:
                del yard.lots[lot.lane]
            if not yard.lots:
                del self._yards[key]
                self._cramped.discard(yard)
                self._restless.discard(yard)
                self._awake.discard(yard)

    def _add_due(self, candidate: Candidate) -> None:
        if candidate.lane not in self.due:
            self.due[candidate.lane] = SortedDict()
        self.due[candidate.lane][candidate.rank] = candidate
        self.stirred.add(candidate.lane)

    def _drop_due(self, candidate: Candidate) -> None:
        if (due := self.due.get(candidate.lane)) is None:
            return
        due.pop(candidate.rank, None)
        if not due:
            del self.due[candidate.lane]
            self.stirred.discard(candidate.lane)


def _happenings(changes: Changes) -> Iterator[Hashable]:
    yield from (("queue", queue) for queue in changes.queues)
    yield from (("workload", workload) for workload in changes.workloads)
    yield from (("hold", hold) for hold in changes.shaken)
    yield from (("tree", queue) for queue in changes.trees)
    if changes.loosened or changes.released:
        yield "on_room"
    if changes.affect_eviction:
        yield "on_victims"
    if changes.affect_eviction or changes.queues or changes.workloads or changes.pods:
        yield "on_anything"
