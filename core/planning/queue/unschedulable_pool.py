"""Where candidates wait while they are sure to fail as they did before.

Those that failed alike share a lot. When something happens that could help, only the first of the lot is due, and the
next only if that one fares otherwise. So a backlog that cannot run costs as much as its distinct shapes.

Lots that lack the same nodes share a yard, across queues. Room that frees wakes the yard as a whole, and the first
failure puts it back to sleep. So it does not cost more for being spread over a thousand queues.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.result import Setback, Wakes
from moorage.core.planning.unit import Rank, SchedulingUnit

T = TypeVar("T")


class Timers(Generic[T]):
    """At most one time for each thing."""

    def __init__(self) -> None:
        self._by_time: SortedDict[tuple[float, int], T] = SortedDict()
        self._times: dict[T, tuple[float, int]] = {}
        self._serial = count()

    @property
    def next(self) -> float:
        return self._by_time.peekitem(0)[0][0] if self._times else float("inf")

    def set(self, thing: T, time: float) -> None:
        self.cancel(thing)
        if time < float("inf"):
            self._times[thing] = (time, next(self._serial))
            self._by_time[self._times[thing]] = thing

    def cancel(self, thing: T) -> None:
        if thing in self._times:
            del self._by_time[self._times.pop(thing)]

    def due(self, now: float) -> Iterator[T]:
        while self.next <= now:
            thing = self._by_time.popitem(0)[1]
            del self._times[thing]
            yield thing


# Up to here, it is cheaper to wake a yard's lots one by one.
_SMALL_YARD = 8


@dataclass(eq=False)
class _EquivalenceClass:
    key: Hashable
    lane: str
    wakes: Wakes
    parked: "SortedDict[Rank, SchedulingUnit]" = field(default_factory=SortedDict)
    # The one that is due on behalf of all.
    representative: SchedulingUnit | None = None
    # Its keys in the index of watchers.
    watching: list[Hashable] = field(default_factory=list)


@dataclass(eq=False)
class _FailureGroup:
    failure: NoFit
    on_unreserved: bool = False
    lots: dict[str, set[_EquivalenceClass]] = field(default_factory=dict)


class UnschedulablePool:
    def __init__(self) -> None:
        self.due: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        # The lanes in which some candidate has become due since the caller last struck them out.
        self.stirred: set[str] = set()
        self._lots: dict[Hashable, _EquivalenceClass] = {}
        self._lot_of: dict[SchedulingUnit, _EquivalenceClass] = {}
        self._watchers: dict[Hashable, set[_EquivalenceClass]] = defaultdict(set)
        self._yards: dict[Hashable, _FailureGroup] = {}
        # Those that freed room could help, and those that anything else could.
        self._cramped: set[_FailureGroup] = set()
        self._restless: set[_FailureGroup] = set()
        self._awake: set[_FailureGroup] = set()
        self.timers: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self.repeating: Timers[_EquivalenceClass | SchedulingUnit] = Timers()

    def parked(self) -> Iterator[SchedulingUnit]:
        return iter(self._lot_of)

    def lanes(self) -> list[Iterable[str]]:
        """Name, some more than once, the lanes in which anybody is due."""
        return [self.due, *(yard.lots for yard in self._awake)]

    def count_lanes(self) -> int:
        return len(self.due) + sum(len(yard.lots) for yard in self._awake)

    def first_in(self, lane: str) -> SchedulingUnit | None:
        if not self._awake:
            return self.due[lane].peekitem(0)[1] if lane in self.due else None
        queues = [lot.parked for yard in self._awake for lot in yard.lots.get(lane, ())]
        firsts = (queue.peekitem(0) for queue in (*queues, self.due.get(lane)) if queue)
        return min(firsts, key=lambda first: first[0], default=(None, None))[1]

    def make_due(self, unit: SchedulingUnit) -> None:
        if unit in self._lot_of:
            self.remove(unit)
        self._add_due(unit)

    def remove(self, unit: SchedulingUnit) -> None:
        self._drop_due(unit)
        if (lot := self._lot_of.pop(unit, None)) is None:
            return
        self.timers.cancel(unit)
        del lot.parked[unit.rank]
        if not lot.parked:
            self._unwatch(self._lots.pop(lot.key))
        elif lot.representative is unit:
            lot.representative = None
            self._wake([lot])

    def park(self, unit: SchedulingUnit, setback: Setback) -> None:
        self.remove(unit)
        key = (setback.signature, setback.reason, setback.stuck)
        if lot := self._lots.get(key):
            self._unwatch(lot)
            lot.wakes = setback.wakes
        else:
            lot = self._lots[key] = _EquivalenceClass(key, unit.lane, setback.wakes)
        if lot.representative is not None:
            self._drop_due(lot.representative)
        lot.representative, lot.parked[unit.rank], self._lot_of[unit] = None, unit, lot
        self.timers.set(unit, setback.wakes.starves_at)
        self._watch(lot)

    def catch_up(self, changes: Changes, now: float, *, everybody: bool) -> None:
        if not self._lots:
            return
        for thing in (*self.timers.due(now), *self.repeating.due(now)):
            if isinstance(thing, SchedulingUnit):
                self.make_due(thing)
            else:
                self._wake([thing])
        self._wake(self._lots.values() if everybody else ())
        for key in _happenings(changes):
            self._wake(self._watchers.get(key, ()))
        for queue in changes.prospects:
            asleep = [lot for lot in self._watchers.get(("prospect", queue), ()) if lot.representative is None]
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

    def _wake(self, lots: Iterable[_EquivalenceClass]) -> None:
        for lot in lots:
            if lot.representative is None and lot.parked:
                lot.representative = lot.parked.peekitem(0)[1]
                self._add_due(lot.representative)

    def _watch(self, lot: _EquivalenceClass) -> None:
        wakes = lot.wakes
        lot.watching = [("queue", queue) for queue in wakes.queues]
        named = (("workload", wakes.workload), ("hold", wakes.hold), ("tree", wakes.tree))
        lot.watching += [(kind, name) for kind, name in named if name]
        lot.watching += [flag for flag in ("on_room", "on_victims", "on_anything") if getattr(wakes, flag)]
        if wakes.prospect:
            lot.watching.append(("prospect", lot.parked.peekitem(0)[1].pending.workload.queue))
        for key in lot.watching:
            self._watchers[key].add(lot)
        (self.repeating if wakes.repeats else self.timers).set(lot, wakes.at)
        if wakes.failure:
            yard = self._yards.setdefault(wakes.yard or lot, _FailureGroup(wakes.failure))
            yard.failure, yard.on_unreserved = wakes.failure, wakes.on_unreserved
            yard.lots.setdefault(lot.lane, set()).add(lot)
            self._awake.discard(yard)
            (self._cramped.add if yard.failure.retry_on_room or yard.on_unreserved else self._cramped.discard)(yard)
            (self._restless.add if yard.failure.restless else self._restless.discard)(yard)

    def _unwatch(self, lot: _EquivalenceClass) -> None:
        for key in lot.watching:
            self._watchers[key].remove(lot)
            if not self._watchers[key]:
                del self._watchers[key]
        self.timers.cancel(lot)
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

    def _add_due(self, unit: SchedulingUnit) -> None:
        if unit.lane not in self.due:
            self.due[unit.lane] = SortedDict()
        self.due[unit.lane][unit.rank] = unit
        self.stirred.add(unit.lane)

    def _drop_due(self, unit: SchedulingUnit) -> None:
        if (due := self.due.get(unit.lane)) is None:
            return
        due.pop(unit.rank, None)
        if not due:
            del self.due[unit.lane]
            self.stirred.discard(unit.lane)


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
