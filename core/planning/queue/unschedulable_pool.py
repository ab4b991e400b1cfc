"""The units that are due to be tried, and those that are parked because they would fail as they did before.

It is kube-scheduler's activeQ and unschedulable pods, with two levels of sharing:

- Units that failed alike form an equivalence class. When something happens that could help, only the first of the
  class is due, and the next only if that one fares otherwise. So a backlog costs as much as its distinct shapes.
- Classes that lack the same nodes form a failure group, across queues. Freed capacity wakes the group as a whole, and
  the first failure parks it again. So a backlog costs no more for being spread over a thousand queues.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

from moorage.core.planning.cache.changes import RESERVATION_ENDED, Changes
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.result import NEVER, RetryOn, Unschedulable
from moorage.core.planning.unit import Rank, SchedulingUnit

T = TypeVar("T")

# With a queue's name, the key of the classes whose `may_preempt` is asked when that queue's entitlement changes.
_ENTITLEMENT = "entitlement"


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


# A failure group with classes in up to so many lanes wakes them one by one, which is cheaper.
_FEW_LANES = 8


@dataclass(eq=False)
class _EquivalenceClass:
    """Parked units that fail alike. `representative` is the one that is due on behalf of all, if the class is awake."""

    key: Hashable
    lane: str
    retry: RetryOn = NEVER
    failure_key: Hashable = None
    parked: "SortedDict[Rank, SchedulingUnit]" = field(default_factory=SortedDict)
    representative: SchedulingUnit | None = None
    # Its keys in the index of watchers.
    watching: Collection[Hashable] = ()


@dataclass(eq=False)
class _FailureGroup:
    """The classes, by lane, that failed on the nodes in the same way."""

    no_fit: NoFit
    awaits_reservation: bool = False
    classes: dict[str, set[_EquivalenceClass]] = field(default_factory=dict)


class UnschedulablePool:
    """Every unit that is not in a backoff. `due` has those that are to be tried, by lane and in order."""

    def __init__(self) -> None:
        self.due: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        # The lanes in which some unit has become due since the caller last took them out of this set.
        self.newly_due: set[str] = set()
        self.timers: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self.repeating: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self._classes: dict[Hashable, _EquivalenceClass] = {}
        self._class_of: dict[SchedulingUnit, _EquivalenceClass] = {}
        self._watchers: dict[Hashable, set[_EquivalenceClass]] = defaultdict(set)
        self._groups: dict[Hashable, _FailureGroup] = {}
        # The groups that freed capacity could help; those that some other change could; and those that are awake.
        self._awaiting_capacity: set[_FailureGroup] = set()
        self._awaiting_others: set[_FailureGroup] = set()
        self._awake: set[_FailureGroup] = set()

    def parked(self) -> Iterator[SchedulingUnit]:
        return iter(self._class_of)

    def lanes(self) -> list[Iterable[str]]:
        """Name, some more than once, the lanes in which any unit is due."""
        return [self.due, *(group.classes for group in self._awake)]

    def count_lanes(self) -> int:
        return len(self.due) + sum(len(group.classes) for group in self._awake)

    def first_in(self, lane: str) -> SchedulingUnit | None:
        if not self._awake:
            return self.due[lane].peekitem(0)[1] if lane in self.due else None
        awake = [each.parked for group in self._awake for each in group.classes.get(lane, ())]
        firsts = (units.peekitem(0) for units in (*awake, self.due.get(lane)) if units)
        return min(firsts, key=lambda first: first[0], default=(None, None))[1]

    def make_due(self, unit: SchedulingUnit) -> None:
        if unit in self._class_of:
            self.remove(unit)
        self._add_due(unit)

    def remove(self, unit: SchedulingUnit) -> None:
        self._drop_due(unit)
        if (its_class := self._class_of.pop(unit, None)) is None:
            return
        self.timers.cancel(unit)
        del its_class.parked[unit.rank]
        if not its_class.parked:
            self._unwatch(self._classes.pop(its_class.key))
        elif its_class.representative is unit:
            its_class.representative = None
            self._wake([its_class])

    def park(self, unit: SchedulingUnit, result: Unschedulable) -> None:
        """Park the unit, and with it the rest of its class, which would have failed in the same way."""
        self.remove(unit)
        key = (result.equivalence_key, result.reason, result.stuck)
        if its_class := self._classes.get(key):
            self._unwatch(its_class)
        else:
            its_class = self._classes[key] = _EquivalenceClass(key, unit.lane)
        if its_class.representative is not None:
            self._drop_due(its_class.representative)
        its_class.retry, its_class.failure_key, its_class.representative = result.retry, result.failure_key, None
        its_class.parked[unit.rank], self._class_of[unit] = unit, its_class
        self.timers.set(unit, result.retry.own_timer)
        self._watch(its_class, unit.pending.workload.queue)

    def catch_up(self, changes: Changes, now: float, *, everybody: bool) -> None:
        """Wake the classes that these changes, or the time, could help."""
        if not self._classes:
            return
        for thing in (*self.timers.due(now), *self.repeating.due(now)):
            if isinstance(thing, SchedulingUnit):
                self.make_due(thing)
            else:
                self._wake([thing])
        if everybody:
            self._wake(self._classes.values())
        for event in changes.events():
            self._wake(self._watchers.get(event, ()))
        for queue in changes.prospects:
            asleep = [each for each in self._watchers.get((_ENTITLEMENT, queue), ()) if each.representative is None]
            self._wake(each for each in asleep if each.retry.may_preempt and each.retry.may_preempt())
        if changes.affect_placement:
            self._wake_groups(changes)

    def _wake_groups(self, changes: Changes) -> None:
        freed = changes.loosened or changes.unreserved
        for group in self._awaiting_others | self._awaiting_capacity if freed else self._awaiting_others:
            if (group.awaits_reservation and changes.unreserved) or group.no_fit.worth_retrying(changes):
                if len(group.classes) > _FEW_LANES:
                    self._awake.add(group)
                else:
                    self._wake(each for classes in group.classes.values() for each in classes)

    def _wake(self, classes: Iterable[_EquivalenceClass]) -> None:
        for each in classes:
            if each.representative is None and each.parked:
                each.representative = each.parked.peekitem(0)[1]
                self._add_due(each.representative)

    def _watch(self, its_class: _EquivalenceClass, queue: str) -> None:
        retry = its_class.retry
        its_class.watching = retry.events | {(_ENTITLEMENT, queue)} if retry.may_preempt else retry.events
        for key in its_class.watching:
            self._watchers[key].add(its_class)
        (self.repeating if retry.repeats else self.timers).set(its_class, retry.at)
        if retry.no_fit:
            group = self._groups.setdefault(its_class.failure_key or its_class, _FailureGroup(retry.no_fit))
            group.no_fit, group.awaits_reservation = retry.no_fit, RESERVATION_ENDED in retry.events
            group.classes.setdefault(its_class.lane, set()).add(its_class)
            self._unlist(group)
            if group.no_fit.retry_on_room or group.awaits_reservation:
                self._awaiting_capacity.add(group)
            if group.no_fit.restless:
                self._awaiting_others.add(group)

    def _unwatch(self, its_class: _EquivalenceClass) -> None:
        for key in its_class.watching:
            self._watchers[key].remove(its_class)
            if not self._watchers[key]:
                del self._watchers[key]
        self.timers.cancel(its_class)
        self.repeating.cancel(its_class)
        if its_class.retry.no_fit:
            group = self._groups[key := its_class.failure_key or its_class]
            group.classes[its_class.lane].remove(its_class)
            if not group.classes[its_class.lane]:
                del group.classes[its_class.lane]
            if not group.classes:
                self._unlist(self._groups.pop(key))

    def _unlist(self, group: _FailureGroup) -> None:
        for groups in (self._awake, self._awaiting_capacity, self._awaiting_others):
            groups.discard(group)

    def _add_due(self, unit: SchedulingUnit) -> None:
        if unit.lane not in self.due:
            self.due[unit.lane] = SortedDict()
        self.due[unit.lane][unit.rank] = unit
        self.newly_due.add(unit.lane)

    def _drop_due(self, unit: SchedulingUnit) -> None:
        if (due := self.due.get(unit.lane)) is None:
            return
        due.pop(unit.rank, None)
        if not due:
            del self.due[unit.lane]
            self.newly_due.discard(unit.lane)
