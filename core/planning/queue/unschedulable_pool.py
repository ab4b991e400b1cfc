"""The active units, which are to be tried, and those that are parked because they would fail as they did before.

It is kube-scheduler's activeQ and unschedulable pods, with two levels of sharing:

- Units that failed alike form an equivalence class. When something happens that could help, only the first of the
  class is active, and the next only if that one fares otherwise. So a backlog costs as much as its distinct shapes.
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
    """A set of timers in time order, with at most one for each thing."""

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
        """Remove and yield the things whose time has come."""
        while self.next <= now:
            thing = self._by_time.popitem(0)[1]
            del self._times[thing]
            yield thing


# A failure group with classes in up to so many subqueues wakes them one by one, which is cheaper.
_FEW_SUBQUEUES = 8


@dataclass(eq=False)
class _EquivalenceClass:
    """Parked units that fail alike.

    Attributes:
        representative: The one that is active on behalf of all, if the class is awake.
        watching: The events under which it is listed in the pool's `_watchers`.
    """

    key: Hashable
    subqueue: str
    retry: RetryOn = NEVER
    failure_key: Hashable = None
    parked: "SortedDict[Rank, SchedulingUnit]" = field(default_factory=SortedDict)
    representative: SchedulingUnit | None = None
    watching: Collection[Hashable] = ()


@dataclass(eq=False)
class _FailureGroup:
    """The classes, by subqueue, that failed on the nodes in the same way."""

    no_fit: NoFit
    awaits_reservation: bool = False
    classes: dict[str, set[_EquivalenceClass]] = field(default_factory=dict)


class UnschedulablePool:
    """Every unit that is not in a backoff: each is active, or parked in an equivalence class, or both.

    Attributes:
        active: The units that are to be tried, by subqueue and in order.
        newly_active: The subqueues in which a unit has become active since the caller last took them out of this set.
        timers, repeating: The times of retries. `RetryOn.repeats` tells the two apart.
        _watchers: The classes that wait for each event.
        _awaiting_capacity, _awaiting_others: The failure groups that freed capacity, or some other change, could help.
        _awake: The groups that are awake as a whole. Their units count as active without being in `active`.
    """

    def __init__(self) -> None:
        self.active: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        self.newly_active: set[str] = set()
        self.timers: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self.repeating: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self._classes: dict[Hashable, _EquivalenceClass] = {}
        self._class_of: dict[SchedulingUnit, _EquivalenceClass] = {}
        self._watchers: dict[Hashable, set[_EquivalenceClass]] = defaultdict(set)
        self._groups: dict[Hashable, _FailureGroup] = {}
        self._awaiting_capacity: set[_FailureGroup] = set()
        self._awaiting_others: set[_FailureGroup] = set()
        self._awake: set[_FailureGroup] = set()

    def parked(self) -> Iterator[SchedulingUnit]:
        return iter(self._class_of)

    def subqueues(self) -> list[str]:
        """Name the subqueues that have an active unit, some more than once."""
        return [*self.active, *(name for group in self._awake for name in group.classes)]

    def count_subqueues(self) -> int:
        return len(self.active) + sum(len(group.classes) for group in self._awake)

    def first_in(self, subqueue: str) -> SchedulingUnit | None:
        if not self._awake:
            return self.active[subqueue].peekitem(0)[1] if subqueue in self.active else None
        awake = [each.parked for group in self._awake for each in group.classes.get(subqueue, ())]
        firsts = (units.peekitem(0) for units in (*awake, self.active.get(subqueue)) if units)
        return min(firsts, key=lambda first: first[0], default=(None, None))[1]

    def activate(self, unit: SchedulingUnit) -> None:
        """Make a unit active, taking it out of its class if it is parked."""
        if unit in self._class_of:
            self.remove(unit)
        self._add_active(unit)

    def remove(self, unit: SchedulingUnit) -> None:
        """Forget a unit. If it was its class's representative, the next of the class takes over."""
        self._drop_active(unit)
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
            its_class = self._classes[key] = _EquivalenceClass(key, unit.subqueue)
        if its_class.representative is not None:
            self._drop_active(its_class.representative)
        its_class.retry, its_class.failure_key, its_class.representative = result.retry, result.failure_key, None
        its_class.parked[unit.rank], self._class_of[unit] = unit, its_class
        self.timers.set(unit, result.retry.own_timer)
        self._watch(its_class, unit.pending.workload.queue)

    def catch_up(self, changes: Changes, now: float, *, wake_all: bool) -> None:
        """Wake the classes that these changes, or the time, could help."""
        if not self._classes:
            return
        for thing in (*self.timers.due(now), *self.repeating.due(now)):
            if isinstance(thing, SchedulingUnit):
                self.activate(thing)
            else:
                self._wake([thing])
        if wake_all:
            self._wake(self._classes.values())
        for event in changes.events():
            self._wake(self._watchers.get(event, ()))
        for queue in changes.entitlements:
            asleep = [each for each in self._watchers.get((_ENTITLEMENT, queue), ()) if each.representative is None]
            self._wake(each for each in asleep if each.retry.may_preempt and each.retry.may_preempt())
        if changes.affect_placement:
            self._wake_groups(changes)

    def _wake_groups(self, changes: Changes) -> None:
        freed = changes.capacity_freed or changes.reservation_ended
        groups = self._awaiting_others | self._awaiting_capacity if freed else self._awaiting_others
        for group in groups:
            if (group.awaits_reservation and changes.reservation_ended) or group.no_fit.worth_retrying(changes):
                if len(group.classes) > _FEW_SUBQUEUES:
                    self._awake.add(group)
                else:
                    self._wake(each for classes in group.classes.values() for each in classes)

    def _wake(self, classes: Iterable[_EquivalenceClass]) -> None:
        """Make the first unit of each class its representative, unless it has one."""
        for each in classes:
            if each.representative is None and each.parked:
                each.representative = each.parked.peekitem(0)[1]
                self._add_active(each.representative)

    def _watch(self, its_class: _EquivalenceClass, queue: str) -> None:
        """List the class under all that its retry names: events, a time, and its failure group."""
        retry = its_class.retry
        its_class.watching = retry.events | {(_ENTITLEMENT, queue)} if retry.may_preempt else retry.events
        for key in its_class.watching:
            self._watchers[key].add(its_class)
        (self.repeating if retry.repeats else self.timers).set(its_class, retry.at)
        if retry.no_fit:
            group = self._groups.setdefault(its_class.failure_key or its_class, _FailureGroup(retry.no_fit))
            group.no_fit, group.awaits_reservation = retry.no_fit, RESERVATION_ENDED in retry.events
            group.classes.setdefault(its_class.subqueue, set()).add(its_class)
            self._remove_from_sets(group)
            if group.no_fit.retry_on_capacity or group.awaits_reservation:
                self._awaiting_capacity.add(group)
            if group.no_fit.retry_on_other_changes:
                self._awaiting_others.add(group)

    def _unwatch(self, its_class: _EquivalenceClass) -> None:
        """Undo `_watch`."""
        for key in its_class.watching:
            self._watchers[key].remove(its_class)
            if not self._watchers[key]:
                del self._watchers[key]
        self.timers.cancel(its_class)
        self.repeating.cancel(its_class)
        if its_class.retry.no_fit:
            group = self._groups[key := its_class.failure_key or its_class]
            group.classes[its_class.subqueue].remove(its_class)
            if not group.classes[its_class.subqueue]:
                del group.classes[its_class.subqueue]
            if not group.classes:
                self._remove_from_sets(self._groups.pop(key))

    def _remove_from_sets(self, group: _FailureGroup) -> None:
        for groups in (self._awake, self._awaiting_capacity, self._awaiting_others):
            groups.discard(group)

    def _add_active(self, unit: SchedulingUnit) -> None:
        if unit.subqueue not in self.active:
            self.active[unit.subqueue] = SortedDict()
        self.active[unit.subqueue][unit.rank] = unit
        self.newly_active.add(unit.subqueue)

    def _drop_active(self, unit: SchedulingUnit) -> None:
        if (units := self.active.get(unit.subqueue)) is None:
            return
        units.pop(unit.rank, None)
        if not units:
            del self.active[unit.subqueue]
            self.newly_active.discard(unit.subqueue)
