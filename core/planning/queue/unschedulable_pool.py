"""The active units, which are to be tried, and those that are parked because they would fail as they did before.

It is kube-scheduler's activeQ and unschedulable pods, with two levels of sharing:

- Units that failed alike form an equivalence class. When something happens that could help, only the first of the
  class is active, and the next only if that one fares otherwise. So a backlog costs as much as its distinct shapes.
- Classes that lack only capacity are left to `retry_filter.py`, which rules out most of them together.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

from moorage.core.planning.cache.changes import (
    BUDGET,
    CAPACITY_FREED,
    QUEUE_TREE,
    RESERVATION_ENDED,
    VICTIMS_CHANGED,
    Changes,
)
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.queue.retry_filter import RetryFilter
from moorage.core.planning.queue.turns import Turns, first_of_each_taker
from moorage.core.planning.result import NEVER, RetryOn, Unschedulable
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import Rank, SchedulingUnit

T = TypeVar("T")

# With a queue's name, the key of the classes whose `may_preempt` is asked when that queue's entitlement changes.
_ENTITLEMENT = "entitlement"
_FILTERED_EVENTS = frozenset([CAPACITY_FREED, RESERVATION_ENDED, VICTIMS_CHANGED])
# Each pick among the classes that pass the filter looks at all of them. After so many failures they are sorted instead.
_MANY_FAILURES = 8
_FIRST, _RANK = attrgetter("first"), attrgetter("rank")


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


@dataclass(eq=False)
class _EquivalenceClass:
    """Parked units that fail alike.

    Attributes:
        first: The first of the parked units.
        representative: The one that is active on behalf of all, if the class is awake.
        watching: The events under which it is listed in the pool's `_watchers`.
        no_fit: The changes on the nodes that wake it, other than those that are left to the retry filter.
    """

    key: Hashable
    subqueue: str
    first: SchedulingUnit
    parked: "SortedDict[Rank, SchedulingUnit]" = field(default_factory=SortedDict)
    retry: RetryOn = NEVER
    representative: SchedulingUnit | None = None
    watching: Collection[Hashable] = ()
    no_fit: NoFit | None = None


class UnschedulablePool:
    """Every unit that is not in a backoff: each is active, or parked in an equivalence class, or both.

    The first unit of a class that passes the retry filter counts as active too, without being in `active`.

    Attributes:
        active: The units that are to be tried, by subqueue and position.
        newly_active: The subqueues in which a unit has become active since the caller last took them out of this set.
        timers, repeating: The times of retries. `RetryOn.repeats` tells the two apart.
        _watchers: The classes that wait for each event.
        _awaiting_capacity, _awaiting_others: The classes that freed capacity, or some other change, could help.
        _watching_binds: The classes that a bind could wake, or let pass the retry filter.
        _failures: How many units have been parked since the state last changed.
    """

    def __init__(self, cache: SchedulerCache) -> None:
        self.active: dict[str, SortedDict[Rank, SchedulingUnit]] = {}
        self.newly_active: set[str] = set()
        self.timers: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self.repeating: Timers[_EquivalenceClass | SchedulingUnit] = Timers()
        self.turns = Turns(cache)
        self._filter: RetryFilter[_EquivalenceClass] = RetryFilter(cache)
        self._classes: dict[Hashable, _EquivalenceClass] = {}
        self._class_of: dict[SchedulingUnit, _EquivalenceClass] = {}
        self._watchers: dict[Hashable, set[_EquivalenceClass]] = defaultdict(set)
        self._awaiting_capacity: set[_EquivalenceClass] = set()
        self._awaiting_others: set[_EquivalenceClass] = set()
        self._watching_binds: set[_EquivalenceClass] = set()
        self._failures = 0

    @property
    def is_woken_by_binds(self) -> bool:
        """Whether a bind could make a parked unit active."""
        return bool(self._watching_binds)

    @property
    def next_timer(self) -> float:
        return min(self.timers.next, self._filter.next_review)

    def parked(self) -> Iterator[SchedulingUnit]:
        return iter(self._class_of)

    def subqueues(self) -> Collection[str]:
        """Name the subqueues that have an active unit."""
        passing = self._filter.passing()
        return self.active.keys() | passing.keys() if self.active and passing else self.active or passing

    def first_in(self, subqueue: str) -> SchedulingUnit | None:
        units, in_turns = list[SchedulingUnit](), self.turns.apply_in(subqueue)
        if active := self.active.get(subqueue):
            units += first_of_each_taker(active) if in_turns else [active.peekitem(0)[1]]
        if (rows := self._filter.passing().get(subqueue)) is not None:
            units += map(_FIRST, self._filter.classes(rows))
        return min(units, key=self.turns.rank_of_unit if in_turns else _RANK, default=None)

    def reclaimers(self) -> dict[str, list[SchedulingUnit]]:
        """Return, by subqueue, the units that pass the retry filter and may be able to reclaim."""
        found: dict[str, list[SchedulingUnit]] = defaultdict(list)
        for each in self._filter.reclaimers():
            found[each.subqueue].append(each.first)
        return found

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
            return
        # Only the first of a class is tried again, so only its own timer is sure to be up to date.
        had_the_timer = its_class.first is unit and its_class.retry.own_timer < math.inf
        its_class.first = its_class.parked.peekitem(0)[1]
        if its_class.representative is unit:
            its_class.representative = None
            self._wake([its_class])
        elif had_the_timer:
            self._wake([its_class])

    def park(self, unit: SchedulingUnit, result: Unschedulable) -> None:
        """Park the unit, and with it the rest of its class, which would have failed in the same way."""
        self.remove(unit)
        key = (result.equivalence_key, result.reason, result.stuck, unit.pending.taker)
        if its_class := self._classes.get(key):
            self._unwatch(its_class)
            its_class.first = min(its_class.first, unit, key=_RANK)
        else:
            its_class = self._classes[key] = _EquivalenceClass(key, unit.subqueue, unit)
        if its_class.representative is not None:
            self._drop_active(its_class.representative)
        its_class.retry, its_class.representative = result.retry, None
        its_class.parked[unit.rank], self._class_of[unit] = unit, its_class
        self.timers.set(unit, result.retry.own_timer)
        self._watch(its_class, result, unit.pending.workload.queue)
        self._failures += 1
        if self._failures == _MANY_FAILURES:
            self._wake(self._filter.take_passing())

    def catch_up(self, changes: Changes, now: float, *, wake_all: bool) -> None:
        """Wake the classes that these changes, or the time, could help."""
        self._filter.catch_up(changes, now)
        self._failures = 0
        if not self._classes:
            return
        for thing in (*self.timers.due(now), *self.repeating.due(now)):
            if isinstance(thing, SchedulingUnit):
                self.activate(thing)
            else:
                self._wake([thing])
        if wake_all:
            self._wake(self._classes.values())
        if self._watchers:
            for event in changes.events():
                self._wake(self._watchers.get(event, ()))
            for queue in changes.budgets:
                watchers = self._watchers.get((BUDGET, queue), ())
                self._wake(each for each in watchers if each.retry.budget_matters and each.retry.budget_matters())
            for queue in changes.entitlements:
                watchers = self._watchers.get((_ENTITLEMENT, queue), ())
                asleep = [each for each in watchers if each.representative is None]
                self._wake(each for each in asleep if each.retry.may_preempt and each.retry.may_preempt())
        if changes.affect_placement:
            waiting = (
                self._awaiting_others | self._awaiting_capacity if changes.capacity_freed else self._awaiting_others
            )
            self._wake(each for each in waiting if each.no_fit and each.no_fit.worth_retrying(changes))

    def _wake(self, classes: Iterable[_EquivalenceClass]) -> None:
        """Make the first unit of each class its representative, unless it has one."""
        for each in classes:
            if each.representative is None and each.parked:
                each.representative = each.first
                self._add_active(each.first)

    def _watch(self, its_class: _EquivalenceClass, result: Unschedulable, queue: str) -> None:
        """List the class under all that its retry names. Capacity is left to the retry filter, if that can take it."""
        retry = its_class.retry
        if result.demand and self._filter.add(
            its_class, its_class.subqueue, its_class.first.pending.workload.created, result
        ):
            its_class.watching = [each for each in retry.events - _FILTERED_EVENTS if not _is_of_flavors(each)]
            its_class.no_fit = retry.no_fit and retry.no_fit.without_capacity_retry()
        else:
            its_class.watching = retry.events | {(_ENTITLEMENT, queue)} if retry.may_preempt else retry.events
            its_class.no_fit = retry.no_fit
            retry |= RetryOn(at=retry.next_review)
        for key in its_class.watching:
            self._watchers[key].add(its_class)
        no_fit = retry.no_fit or NoFit()
        if result.demand or its_class.watching or no_fit.gave_up or no_fit.undeclared or no_fit.retry_on_placement:
            self._watching_binds.add(its_class)
        (self.repeating if retry.repeats else self.timers).set(its_class, retry.at)
        if its_class.no_fit and its_class.no_fit.retry_on_capacity:
            self._awaiting_capacity.add(its_class)
        if its_class.no_fit and its_class.no_fit.retry_on_other_changes:
            self._awaiting_others.add(its_class)

    def _unwatch(self, its_class: _EquivalenceClass) -> None:
        """Undo `_watch`."""
        for key in its_class.watching:
            self._watchers[key].remove(its_class)
            if not self._watchers[key]:
                del self._watchers[key]
        self.timers.cancel(its_class)
        self.repeating.cancel(its_class)
        self._awaiting_capacity.discard(its_class)
        self._awaiting_others.discard(its_class)
        self._watching_binds.discard(its_class)
        self._filter.discard(its_class)

    def _add_active(self, unit: SchedulingUnit) -> None:
        if unit.subqueue not in self.active:
            self.active[unit.subqueue] = SortedDict()
        self.active[unit.subqueue][unit.position] = unit
        self.newly_active.add(unit.subqueue)

    def _drop_active(self, unit: SchedulingUnit) -> None:
        if (units := self.active.get(unit.subqueue)) is None:
            return
        units.pop(unit.position, None)
        if not units:
            del self.active[unit.subqueue]
            self.newly_active.discard(unit.subqueue)


def _is_of_flavors(event: Hashable) -> bool:
    return isinstance(event, tuple) and event[0] == QUEUE_TREE
