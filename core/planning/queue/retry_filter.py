"""Decides, for a whole backlog at once, which parked units could now fare otherwise. The rest are not tried.

On a full cluster each event could matter to every waiting unit, and trying them all costs as much as the backlog is
long. So each class of units that lacks only capacity is a row of arrays, with its `Demand`. After a change, the rows
are compared with the bounds of `Supply` in a few NumPy operations. A row passes if it could:

1. fit into what is free, or into a reservation that it would end before;
2. get a reservation;
3. or preempt: take a hold, evict lower priorities of its own queue, reclaim from another, or move pods.

A row that does not pass would fail as it did before, so skipping it changes no decision.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import Reservation
from moorage.core.framework.queueing import Claim
from moorage.core.model.resources import Resources
from moorage.core.nodes.table import Mask
from moorage.core.planning.cache.changes import RESERVATION_ENDED, VICTIMS_CHANGED, Changes
from moorage.core.planning.preemption.lost_work import reviews_at
from moorage.core.planning.queue.share_bounds import ShareBounds
from moorage.core.planning.queue.supply import NO_QUOTA, Floats, Supply
from moorage.core.planning.result import Need, Unschedulable
from moorage.core.planning.scheduler_cache import SchedulerCache

T = TypeVar("T", bound=Hashable)

# Each distinct size of pod on each distinct set of nodes costs some passes over the nodes, so their number is bounded.
_MOST_SHAPES = 256
# Amounts are compared as floats, and a share of a GPU is not exact as one.
_SLACK = 1e-6

# A resource, how much of it one pod needs, and the nodes that the pod could use.
_Shape = tuple[str, float, bytes]


class _Table(Generic[T]):
    """One NumPy array for each column, with a row for each key. A removed key's row is all zeros, and is reused."""

    def __init__(self, **columns: type) -> None:
        self.rows: dict[T, int] = {}
        self.keys: list[T | None] = []
        self.columns: dict[str, NDArray[Any]] = {name: np.zeros(0, kind) for name, kind in columns.items()}
        self._unused: list[int] = []

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.columns[column]

    def add(self, key: T, **values: Any) -> int:
        if not self._unused:
            size, more = len(self.keys), max(len(self.keys) // 2, 8)
            self.columns = {name: np.append(each, np.zeros(more, each.dtype)) for name, each in self.columns.items()}
            self.keys += [None] * more
            self._unused += reversed(range(size, size + more))
        row = self.rows[key] = self._unused.pop()
        self.keys[row] = key
        for name, value in values.items():
            self.columns[name][row] = value
        return row

    def remove(self, key: T) -> None:
        self._unused.append(row := self.rows.pop(key))
        self.keys[row] = None
        for column in self.columns.values():
            column[row] = 0


class _Numbers(Generic[T]):
    """Gives each key a small number for as long as it is in use, so that it can stand in an array. None is 0."""

    def __init__(self) -> None:
        self.of: dict[T, int] = {}
        self.keys: list[T | None] = [None]
        self._uses: dict[T, int] = {}
        self._unused: list[int] = []

    def take(self, key: T | None) -> int:
        if key is None:
            return 0
        if key not in self.of:
            if not self._unused:
                self._unused.append(len(self.keys))
                self.keys.append(None)
            self.of[key], self._uses[key] = self._unused.pop(), 0
            self.keys[self.of[key]] = key
        self._uses[key] += 1
        return self.of[key]

    def give_back(self, number: int) -> None:
        if (key := self.keys[number]) is not None:
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key], self.of[key]
                self.keys[number] = None
                self._unused.append(number)


@dataclass
class _Shared:
    """How many rows have one need, and the least that any of them has asked for."""

    rows: int
    requests: Resources


class RetryFilter(Generic[T]):
    """The classes of units that lack only capacity, and which of them are worth a try.

    The columns of `_rows`, one row for each class:
        fit, reserve, preempt: Since its last try, something has happened that could let it do that. `_refresh` clears
            those that the bounds rule out.
        may_fit, may_reserve, may_preempt: Its last try said that such a change could help it at all.
        hole: If only a node with certain requests free can help it, the number of those requests.
        failure: The number of its `failure_key`.
        has_reserved: It has a reservation, and so ignores that one and perhaps others.
        weighs, since: It waits until an eviction is worth it, and has waited since then.

    The columns of `_needs`, which have what follows from a `Need` and its queue:
        reclaims, reclaims_with_own: It may have a claim against other queues; or would, without its lower priorities.
        goes_first: It may be one of those that a borrower must let go first.
        any_claim: Its sharing policies may give it a better claim than a fair one though it has no guarantee left.
        has_lower, own_slots, own_quota: Its queue has such pods; without them, so many more of its pods would fit, and
            so much quota would be free.
    """

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._reservation = cache.policy.tactic(Reservation)
        self._clear()

    def _clear(self) -> None:
        self._supply: Supply | None = None
        self._share_bounds = ShareBounds(self._cache)
        flags = dict.fromkeys(
            ("may_fit", "may_reserve", "may_preempt", "fit", "reserve", "preempt", "has_reserved", "weighs"), bool
        )
        times = dict.fromkeys(("time_limit", "created", "since"), float)
        self._rows: _Table[T] = _Table(**flags, **times, need=int, subqueue=int, hole=int, failure=int)
        flags = dict.fromkeys(("reclaims", "reclaims_with_own", "has_lower", "goes_first"), bool)
        flags |= dict.fromkeys(("moves", "uses_all", "preempts", "any_claim"), bool)
        amounts = dict.fromkeys(("pods", "quota", "priority", "own_slots", "own_quota"), float)
        self._needs: _Table[Need] = _Table(**flags, **amounts, shape=int, queue=int, account=int)
        self._shared: dict[str, dict[Need, _Shared]] = defaultdict(dict)
        self._shapes: _Numbers[_Shape] = _Numbers()
        self._names: _Numbers[str] = _Numbers()
        self._accounts: _Numbers[tuple[str, str]] = _Numbers()
        self._holes: _Numbers[tuple[tuple[str, int], ...]] = _Numbers()
        self._failures: _Numbers[Hashable] = _Numbers()
        # The queues whose claims may have changed, and those whose pods or their neighbours have.
        self._stale_claims: set[str] = set()
        self._stale_victims: set[str] = set()
        self._is_stale = False
        self._passing: dict[str, NDArray[Any]] | None = {}
        self._now = -math.inf
        self._next_review = math.inf

    @property
    def next_review(self) -> float:
        """When the next review begins of a row that could otherwise preempt."""
        self.passing()
        return self._next_review

    def add(self, its_class: T, subqueue: str, created: float, result: Unschedulable) -> bool:
        """Take in a class that has just failed, with the age of its first unit. False means that the filter is full."""
        demand = result.demand
        assert demand is not None
        need, rows, retry, failure = demand.need, self._rows, result.retry, result.failure_key
        hole, is_job = (
            retry.no_fit and retry.no_fit.needs_free,
            self._cache.quota_cache.queue_node(need.queue).queue.admission,
        )
        shape = (need.resource, need.per_pod, need.usable)
        if shape not in self._shapes.of and len(self._shapes.of) >= _MOST_SHAPES:
            return False
        self._supply = self._supply or Supply(self._cache)
        if shared := self._shared[need.queue].get(need):
            shared.rows += 1
            shared.requests = {name: min(amount, demand.requests[name]) for name, amount in shared.requests.items()}
        else:
            self._add_need(need, shape, demand.requests)
        self._stale_claims.add(need.queue)
        row = rows.add(
            its_class,
            may_fit=bool(is_job or (retry.no_fit and retry.no_fit.retry_on_capacity)),
            may_reserve=demand.may_reserve and bool(is_job or RESERVATION_ENDED in retry.events),
            may_preempt=bool(is_job or retry.may_preempt or VICTIMS_CHANGED in retry.events),
            need=self._needs.rows[need],
            subqueue=self._names.take(subqueue),
            time_limit=demand.time_limit,
            created=created,
            has_reserved=demand.has_reserved,
            weighs=demand.waiting_since is not None,
            since=demand.waiting_since or 0.0,
            hole=self._holes.take(tuple(hole.items()) if hole else None),
            failure=self._failures.take(failure),
        )
        if failure is not None and self._passing != {}:
            # The other classes that lack the same nodes would not find them either.
            alike = rows["failure"] == rows["failure"][row]
            rows["fit"][alike] = rows["reserve"][alike] = False
            self._passing = None
        if demand.waiting_since is not None:
            is_open, upcoming = reviews_at(rows["since"][row : row + 1], self._now, self._cache.state.last_freed_at)
            self._next_review = self._next_review if is_open[0] else min(self._next_review, float(upcoming[0]))
        return True

    def discard(self, its_class: T) -> None:
        rows = self._rows
        if (row := rows.rows.get(its_class)) is None:
            return
        need = self._needs.keys[rows["need"][row]]
        assert need is not None
        for numbers, column in ((self._names, "subqueue"), (self._holes, "hole"), (self._failures, "failure")):
            numbers.give_back(rows[column][row])
        rows.remove(its_class)
        self._passing = None if self._passing else self._passing
        self._shared[need.queue][need].rows -= 1
        if not self._shared[need.queue][need].rows:
            self._remove_need(need)

    def catch_up(self, changes: Changes, now: float) -> None:
        """Note what each row might now be able to do. The bounds are checked later, when somebody asks."""
        # The rows' sets of nodes are out of date. The caller wakes every class for that anyway.
        if changes.nodes or (self._supply and not self._rows.rows):
            self._clear()
        self._now = now
        if self._supply is None:
            return
        self._supply.catch_up(changes)
        if trees := self._share_bounds.catch_up(changes):
            queue_nodes = map(self._cache.quota_cache.queue_node, self._shared)
            by_order = (each for each in queue_nodes if each.queue.admission and each.queue.admission.only_by_order)
            self._stale_claims.update(each.name for each in by_order if each.path[-1].name in trees)
        rows = self._rows
        if changes.queue_trees or (changes.capacity_freed and not self._holes.of):
            rows["fit"][:] = True
        elif changes.capacity_freed:
            rows["fit"][self._holes_opened(changes.free_on_nodes)[rows["hole"]]] = True
        if freed := bool(changes.capacity_freed or changes.hold_ended or changes.queue_trees):
            rows["reserve"][:] = True
        if freed or changes.affect_eviction or changes.entitlements or self._next_review <= now:
            rows["preempt"][:] = self._is_stale = True
            self._note_queues(changes)
        elif self._passing:
            self._is_stale = True

    def passing(self) -> Mapping[str, NDArray[Any]]:
        """Return the rows that are worth a try, by subqueue."""
        if self._is_stale:
            self._is_stale, self._passing = False, None
            self._refresh()
        if self._passing is None:
            found = self._flagged()
            by_number = _grouped(found, self._rows["subqueue"][found])
            self._passing = {self._names.keys[number] or "": rows for number, rows in by_number.items()}
        return self._passing

    def classes(self, rows: NDArray[Any]) -> Iterator[T]:
        return cast(Iterator[T], map(self._rows.keys.__getitem__, rows.tolist()))

    def reclaimers(self) -> Iterator[T]:
        """Yield the classes that are worth a try, and that may be able to reclaim."""
        if not self.passing():
            return iter(())
        found = self._flagged()
        return self.classes(found[self._needs["goes_first"][self._rows["need"][found]]])

    def take_passing(self) -> list[T]:
        """Return the classes that are worth a try, which the caller must now see to."""
        found = list(self.classes(self._flagged())) if self.passing() else []
        for flag in ("fit", "reserve", "preempt"):
            self._rows[flag][:] = False
        self._passing = {}
        return found

    def _flagged(self) -> NDArray[Any]:
        return np.flatnonzero(self._rows["fit"] | self._rows["reserve"] | self._rows["preempt"])

    def _add_need(self, need: Need, shape: _Shape, requests: Resources) -> None:
        queue_node = self._cache.quota_cache.queue_node(need.queue)
        has_quota = any(each.guarantee or each.queue.admission for each in queue_node.path)
        policies = (each.parent.sharing for each in queue_node.path if each.parent)
        self._shared[need.queue][need] = _Shared(1, requests)
        self._stale_victims.add(need.queue)
        self._needs.add(
            need,
            pods=need.pods,
            quota=need.quota - _SLACK,
            priority=need.priority,
            moves=need.moves,
            uses_all=need.uses_all,
            preempts=queue_node.preempts_within,
            any_claim=not all(sharing and sharing[1].claims_by_guarantee for sharing in policies),
            shape=self._shapes.take(shape),
            queue=self._names.take(need.queue),
            account=self._accounts.take((need.queue, need.quota_resource) if has_quota else None),
        )

    def _remove_need(self, need: Need) -> None:
        needs, row = self._needs, self._needs.rows[need]
        for numbers, column in ((self._shapes, "shape"), (self._names, "queue"), (self._accounts, "account")):
            numbers.give_back(needs[column][row])
        needs.remove(need)
        del self._shared[need.queue][need]
        if not self._shared[need.queue]:
            del self._shared[need.queue]

    def _holes_opened(self, free_on_nodes: list[Resources]) -> Mask:
        """Mark the numbers of `_holes` that one of these nodes now has free. Number 0 stands for any."""
        opened = np.zeros(len(self._holes.keys), np.bool_)
        opened[0] = True
        for hole, number in self._holes.of.items():
            opened[number] = any(all(free.get(name, 0) >= amount for name, amount in hole) for free in free_on_nodes)
        return opened

    def _note_queues(self, changes: Changes) -> None:
        cache = self._cache
        self._stale_claims |= (changes.entitlements | changes.queues) & self._shared.keys()
        self._stale_victims |= changes.queues & self._shared.keys()
        neighbours = (pod.key for node in changes.loads for pod in cache.node_cache.load(node).pods)
        self._stale_victims.update(each.queue for each in map(cache.quota_cache.pod_charges.get, neighbours) if each)

    def _refresh(self) -> None:
        """Clear the flags of the rows that the bounds rule out. If a plugin fails, the cycle is to say so."""
        rows = self._rows
        try:
            self._update_needs()
            fit, reserve, preempt = self._bounds()
        except PluginError:
            fit = reserve = preempt = np.ones(len(rows.keys), np.bool_)
            self._needs["goes_first"][:] = True
            self._next_review = math.inf
        rows["fit"][:] &= fit & rows["may_fit"]
        rows["reserve"][:] &= reserve & rows["may_reserve"]
        rows["preempt"][:] &= preempt & rows["may_preempt"]

    def _update_needs(self) -> None:
        assert self._supply is not None
        supply, needs, quota_cache = self._supply, self._needs, self._cache.quota_cache
        for queue in (self._stale_victims | self._stale_claims) & self._shared.keys():
            queue_node, lowest = quota_cache.queue_node(queue), quota_cache.running_pods.lowest_priority(queue)
            admission = queue_node.queue.admission
            for need, shared in self._shared[queue].items():
                row, below = needs.rows[need], need.priority if queue_node.preempts_within else -math.inf
                if admission and admission.judge:
                    below = need.priority if admission.only_lower_priorities else math.inf
                needs["has_lower"][row] = has_lower = lowest < below
                if queue in self._stale_victims:
                    victims = supply.own_victims(need, below) if has_lower else (0.0, 0.0)
                    needs["own_slots"][row], needs["own_quota"][row] = victims
                if need.choices:
                    could = map(partial(self._share_bounds.could_take_from_others, queue_node, below), need.choices)
                    needs["reclaims_with_own"][row], needs["reclaims"][row] = False, any(could)
                elif admission:
                    needs["reclaims_with_own"][row] = bool(admission.judge)
                    needs["reclaims"][row] = bool(admission.judge and not admission.only_if_entitled)
                elif queue in self._stale_claims:
                    with_own = supply.could_reclaim(need, shared.requests, with_own_victims=has_lower)
                    plain = with_own and (
                        not has_lower or supply.could_reclaim(need, shared.requests, with_own_victims=False)
                    )
                    needs["reclaims_with_own"][row], needs["reclaims"][row] = with_own, plain
        self._stale_victims, self._stale_claims = set(), set()

    def _bounds(self) -> tuple[Mask, Mask, Mask]:
        """Mark the rows that could fit, those that could reserve, and those that could preempt."""
        assert self._supply is not None
        rows, needs, of_need = self._rows, self._needs, self._rows["need"]
        unheld, soon, in_total = self._slots()[:, needs["shape"]]
        left_now, limit_left, guarantee_left, admits = self._quota_left()[:, needs["account"]]
        admits, has_quota = admits > 0, needs["quota"] <= left_now

        # Reclaiming, by need. A guarantee never waits for a review, and a cohort's queues reclaim only by guarantees.
        guaranteed = needs["reclaims"] & ((needs["quota"] <= guarantee_left) | needs["any_claim"])
        entitled = ~admits | (needs["quota"] <= guarantee_left + needs["own_quota"])
        reclaims = needs["reclaims"] | (needs["reclaims_with_own"] & entitled)
        needs["goes_first"][:] = np.where(admits, needs["quota"] <= guarantee_left, needs["reclaims"])
        has_own = (soon + needs["own_slots"] >= needs["pods"]) & (needs["quota"] <= limit_left + needs["own_quota"])
        moves = needs["moves"] & (in_total >= needs["pods"])

        # The holds, by row.
        lacking = (needs["pods"] - unheld)[of_need]
        backfill, taken, competing, outranked, outranks = self._holds(guaranteed, admits)
        fit = (lacking <= backfill) & has_quota[of_need]
        may_reserve = rows["may_reserve"] & has_quota[of_need]
        depth = self._reservation.depth if self._reservation else 0
        reserve = may_reserve & (competing < depth)
        takes_hold = outranks & (
            (lacking <= taken) | has_own[of_need] | (may_reserve & (competing - outranked < depth))
        )

        searches = (reclaims | (needs["has_lower"] & has_own))[of_need]
        searches = self._unless_between_reviews(searches, guaranteed[of_need])
        return fit, reserve, takes_hold | searches | moves[of_need]

    def _slots(self) -> Floats:
        """Return for each shape how many pods fit now, once terminating pods have gone, and with pods moved."""
        assert self._supply is not None
        slots = np.zeros((3, len(self._shapes.keys)))
        for (resource, amount, usable), number in self._shapes.of.items():
            free, mask = self._supply.free(resource), np.frombuffer(usable, np.bool_)
            slots[0, number] = (free.unheld[mask & (free.unheld >= amount)] // amount).sum()
            slots[1, number] = (free.soon[mask & (free.soon >= amount)] // amount).sum()
            slots[2, number] = free.now[free.now > 0].sum() // amount
        return slots

    def _quota_left(self) -> Floats:
        """Return for each queue and resource the fields of its `QuotaLeft`, and whether it admits jobs."""
        assert self._supply is not None
        left = np.zeros((4, len(self._accounts.keys)))
        left[:3, 0] = NO_QUOTA
        for (queue, resource), number in self._accounts.of.items():
            queue_node = self._cache.quota_cache.queue_node(queue)
            left[:, number] = *self._supply.left(queue_node, resource), queue_node.queue.admission is not None
        return left

    def _holds(self, guaranteed: Mask, admits: Mask) -> tuple[Any, Any, Any, Any, Any]:
        """Return for each row:

        - how many more pods would fit in the reservations that it can backfill, and in all holds that it can ignore;
        - how many reservations have nodes that it could use; and how many of those it outranks;
        - whether it outranks any hold.
        """
        assert self._supply is not None
        rows, needs, of_need = self._rows, self._needs, self._rows["need"]
        backfill: Any = 0
        taken: Any = 0
        competing: Any = 0
        outranked: Any = 0
        outranks: Any = False
        for key, nodes in self._supply.holds():
            gain, overlaps = np.zeros(len(self._shapes.keys)), np.zeros(len(self._shapes.keys), np.bool_)
            for (resource, amount, usable), number in self._shapes.of.items():
                free, there = self._supply.free(resource), nodes[np.frombuffer(usable, np.bool_)[nodes]]
                overlaps[number] = len(there)
                gain[number] = (free.now[there].clip(0) // amount - free.unheld[there].clip(0) // amount).sum()
            held = self._supply.held_capacity(key)
            is_own = needs["queue"] == self._names.of.get(held.queue, -1)
            by_priority = is_own & needs["preempts"] & (needs["priority"] > held.priority)
            by_claim = needs["reclaims"] & ~is_own & ~admits
            surely = by_priority | (by_claim & guaranteed & (held.claim < Claim.GUARANTEED))
            beats = surely[of_need]
            if held.claim < Claim.FAIR:
                beats = beats | (by_claim[of_need] & (rows["created"] <= held.safe_from))
            gains = gain[needs["shape"]][of_need]
            fills: Any = False
            if held.backfill_by is not None:
                fills = rows["has_reserved"] | (self._now <= held.backfill_by - rows["time_limit"])
            backfill, taken, outranks = backfill + gains * fills, taken + gains * (fills | beats), outranks | beats
            if held.backfill_by is not None:
                competes = (overlaps[needs["shape"]] & needs["uses_all"])[of_need]
                competing, outranked = competing + competes, outranked + (competes & beats)
        return backfill, taken, competing, outranked, outranks

    def _unless_between_reviews(self, searches: Mask, guaranteed: Mask) -> Mask:
        """Rule out the rows that weigh their evictions, unless their review is on. Note when the next one begins."""
        rows = self._rows
        patient = np.flatnonzero(searches & rows["weighs"] & ~guaranteed)
        self._next_review = math.inf
        if len(patient):
            is_open, upcoming = reviews_at(rows["since"][patient], self._now, self._cache.state.last_freed_at)
            searches[patient[~is_open]] = False
            self._next_review = float(upcoming[~is_open].min(initial=math.inf))
        return searches


def _grouped(rows: NDArray[Any], keys: NDArray[Any]) -> dict[int, NDArray[Any]]:
    """Split the rows by their keys."""
    if not len(rows):
        return {}
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=True))
