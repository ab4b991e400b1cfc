"""The victims of preemption and reclaim: lower priorities in the asker's queue, and worse claims in others."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import Reservation, Victim
from moorage.core.framework.queueing import Claim
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import total
from moorage.core.planning.case import Case
from moorage.core.planning.queues.tally import accrue
from moorage.core.planning.queues.tenancy import Footprint, Place, merged
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.room.leavers import Cost
from moorage.core.planning.room.rights import Rights, change_of
from moorage.core.planning.room.victims import Tenant, Victims

# A queue's own work goes after all that others have borrowed.
_OWN = max(Claim) + 1


class Preemptees(Victims):
    def __init__(
        self, case: Case, rights: Rights, *, across: bool, on_credit: bool, spared: Collection[Hashable]
    ) -> None:
        """`on_credit` says that the rights assume the going of all its own queue's lower priorities."""
        super().__init__(case)
        self._rights = rights
        self._across = across
        self._on_credit = on_credit
        self._spared = spared
        reservation = case.bench.policy.tactic(Reservation)
        self._starving = reservation.after if reservation else math.inf
        # What the victims so far take off each queue's usage.
        self._change: dict[Book, dict[Account, int]] = defaultdict(dict)
        self._claims: dict[tuple[Book, Footprint], Claim | None] = {}

    def justified(self) -> bool:
        return not self._on_credit or self._is_entitled(self._case.rights(self._own_victims()))

    def justifies(self, pod: Pod) -> bool:
        return not pod.terminating and self._ledger.pods[pod.key].queue == self._case.book.name

    def in_the_wrong(self, bindings: Collection[Binding]) -> set[Hashable]:
        """Name the sorts of victim that could come back and evict the asker, as the finished plan would leave things.

        Each was judged when it was taken, by the least that the asker might need. A larger victim may have followed it,
        and the members that are placed may be larger too.
        """
        others = [tenant for tenant in self._taken_tenants() if tenant.book is not self._case.book]
        if not others:
            return set()
        placed = total(self._ledger.pods[binding.pod].requests for binding in bindings)
        mine = self._case.rights(self._own_victims(), placed)
        sorts = {self._sort_of(tenant): tenant for tenant in others}
        if not self._is_entitled(mine):
            return set(sorts)
        return {sort for sort, tenant in sorts.items() if self._could_strike_back(tenant, mine)}

    def _could_strike_back(self, tenant: Tenant, mine: Rights) -> bool:
        region, book = self._ledger.pods[tenant.key].pools, tenant.book
        members = [tenant.pod] if tenant.gang.viable else [member.pod for member in tenant.gang.running]
        # It could count on its own queue's lower priorities going, as the asker can.
        lower = (
            self._ledger.tenancy.below(book.name, tenant.gang.priority)
            if book.preemption and book.preemption[1].within
            else {}
        )
        change = {each: dict(amounts) for each, amounts in self._change.items()}
        for other in self._taken_tenants() if lower else ():
            if other.book is book and other.pod.priority < tenant.gang.priority:
                accrue(lower, charges(cost_of(other.pod), self._ledger.pods[other.key].pools), -1)
        for each in book.path:
            accrue(change[each], lower, -1)
        theirs = Rights(self._queues, book, tenant.gang.priority, total(map(cost_of, members)), change)
        # A claim on credit is lost as soon as the queue's other work fills in again.
        return theirs.across and theirs.over(mine.book, region) + self._on_credit > mine.over(book, region)

    def _is_entitled(self, rights: Rights) -> bool:
        others = (tenant for tenant in self._taken_tenants() if tenant.book is not self._case.book)
        footprints = {(tenant.book, self._ledger.tenancy.footprint(tenant.key)) for tenant in others}
        return all(rights.against(book, footprint, {}) is not None for book, footprint in footprints)

    def _own_victims(self) -> Amounts:
        own = (self._ledger.pods[tenant.key] for tenant in self._taken_tenants() if tenant.book is self._case.book)
        return change_of(self._queues, own, 1)[self._case.book]

    def _taken_tenants(self) -> Iterator[Tenant]:
        return filter(None, map(self._tenant, self.taken))

    def _sort_of(self, tenant: Tenant) -> Hashable:
        pools = self._ledger.pods[tenant.key].pools
        return tenant.book, tenant.gang.priority, tenant.gang.size, pools, *sorted(cost_of(tenant.pod).items())

    @cached_property
    def _by_claim(self) -> dict[Claim, list[tuple[str, Iterable[Place]]]]:
        """Other queues' pods whose claim is worse before anybody is taken."""
        found: dict[Claim, list[tuple[str, Iterable[Place]]]] = defaultdict(list)
        for queue, footprints in self._ledger.tenancy.by_queue.items() if self._across else ():
            for footprint, places in footprints.items() if queue != self._case.book.name else ():
                if (claim := self._rights.against(self._ledger.book(queue), footprint, {})) is not None:
                    found[claim].append((queue, places))
        return found

    @cached_property
    def _exposed(self) -> set[str]:
        return {queue for lists in self._by_claim.values() for queue, _ in lists}

    def might_go(self, pod: Pod) -> bool:
        if pod.terminating or (entry := self._ledger.pods.get(pod.key)) is None:
            return pod.terminating
        return (
            pod.priority < self._rights.priority
            if entry.queue == self._case.book.name
            else entry.queue in self._exposed
        )

    def _places(self) -> Iterator[Place]:
        for _, lists in sorted(self._by_claim.items()):
            yield from merged(places for _, places in lists)
        if self._rights.within:
            own = self._ledger.tenancy.of_queue(self._case.book.name)
            yield from takewhile(lambda place: place[0] < self._rights.priority, own)

    def _standing(self, tenant: Tenant, extra: bool) -> int | None:
        if tenant.book is self._case.book:
            return _OWN if self._rights.within and tenant.gang.priority < self._rights.priority else None
        if not self._across or (self._spared and self._sort_of(tenant) in self._spared):
            return None
        key = (tenant.book, self._ledger.tenancy.footprint(tenant.key))
        if key not in self._claims:
            self._claims[key] = self._rights.against(*key, self._change)
        return None if self._claims[key] is None or (not extra and self._has_its_turn(tenant)) else self._claims[key]

    def _has_its_turn(self, tenant: Tenant) -> bool:
        """Having starved, it is safe from mere fair shares to its time limit, or else for as long as it waited."""
        if (waited := tenant.started - tenant.pod.created) < self._starving:
            return False
        until = self._ledger.tenancy.deadline(tenant.key)
        until = until if until < math.inf else tenant.started + waited
        region = self._ledger.pods[tenant.key].pools
        if until <= self._now or not self._rights.yields_to(tenant.book, tenant.gang.allocated, region):
            return False
        self.retry_at = min(self.retry_at, until)
        return True

    def _cost(self, victim: Victim) -> Cost:
        assert self._case.book.preemption is not None
        plugin, preemption = self._case.book.preemption
        try:
            return tuple(map(float, preemption.cost(victim)))
        except Exception as error:
            raise PluginError(plugin, error) from error

    def _counted(self, tenant: Tenant, times: int) -> None:
        if self._across:
            amounts = charges(cost_of(tenant.pod), self._ledger.pods[tenant.key].pools)
            for book in tenant.book.path:
                accrue(self._change[book], amounts, -times)
            self._claims.clear()
