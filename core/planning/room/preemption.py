"""Preemption within a queue and reclaim across queues, in one plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

from moorage.core.errors import PluginError
from moorage.core.events import Bind, Evict, Ground, Held
from moorage.core.extensions.eviction import Victim
from moorage.core.extensions.queueing import Claim
from moorage.core.model.hold import Purpose
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.queue import Account, charges
from moorage.core.planning.case import Case
from moorage.core.planning.queues.tally import accrue
from moorage.core.planning.queues.tenancy import Footprint, Place, merged
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.room.clearing import Clearing, Plan
from moorage.core.planning.room.leavers import Cost
from moorage.core.planning.room.rights import Rights
from moorage.core.planning.room.victims import Tenant, Victims

# A queue's own work goes after all that others have borrowed.
_OWN = max(Claim) + 1


def could_reclaim(case: Case) -> bool:
    return case.bench.queues.several and case.rights().could_reclaim(case.headroom(()).sure_region())


def conceivable(case: Case) -> bool:
    """Say from its own queue's figures whether it could evict anybody, or take anybody's held room."""
    ledger, rights = case.bench.ledger, case.rights()
    if rights.within and ledger.tenancy.lowest_priority(case.book.name) < rights.priority:
        return True
    if case.book.preemption and any(member.pod.nominated for member in case.candidate.members):
        return True
    return could_reclaim(case) or bool(outranked(case))


def outranked(case: Case) -> frozenset[str]:
    state, rights = case.bench.state, case.rights()
    return frozenset(
        key
        for key, held in case.bench.ledger.held.items()
        if held
        and held[0].workload != case.need.key
        and rights.outranks(held, state.workloads[held[0].workload].priority)
    )


def preempt(case: Case) -> Bind | Evict | Held | None:
    bench, ignored = case.bench, case.ignored | outranked(case)
    if ignored != case.ignored and isinstance(bindings := case.place(ignored), tuple):
        return case.bind(bindings)
    if not (case.may_evict and case.book.preemption):
        return None
    bench.holds.show(ignored)
    for victims in _ways(case):
        with bench.memo.lifting():
            plan = Clearing(bench.fitter, bench.bare, case.ask, case.headroom(ignored), victims).run()
        if plan:
            message = f"evicted to make room for {case.need.title} of queue {case.book.name}"
            return decision_of(case, plan, Ground.PREEMPTED, message)
        case.wakes.by(victims.retry_at)
    return None


def decision_of(case: Case, plan: Plan, ground: Ground, message: str) -> Bind | Evict | Held:
    if not plan.going:
        return case.bind(plan.bindings)
    hold = case.new_hold(Purpose.PREEMPTION, plan.bindings, places_of(plan.going))
    victims = places_of(pod for pod in plan.going if not pod.terminating)
    return Evict(case.need.key, victims, ground, message, hold) if victims else Held(case.need.key, hold)


def places_of(pods: Iterable[Pod]) -> tuple[Binding, ...]:
    return tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods)


def _ways(case: Case) -> Iterator["_Preemptees"]:
    rights, reclaiming = case.rights(), could_reclaim(case)
    yield _Preemptees(case, rights, across=reclaiming)
    if rights.within and rights.across and not reclaiming:
        # It may be over its share only on account of work that it could itself replace.
        ledger = case.bench.ledger
        rights = case.rights([ledger.pods[key] for _, _, key in _lower_priorities(case)])
        if rights.could_reclaim(case.headroom(()).sure_region()):
            yield _Preemptees(case, rights, across=True, on_credit=True)


def _lower_priorities(case: Case) -> Iterator[Place]:
    places = case.bench.ledger.tenancy.of_queue(case.book.name)
    return takewhile(lambda place: place[0] < case.need.workload.priority, places)


class _Preemptees(Victims):
    def __init__(self, case: Case, rights: Rights, *, across: bool, on_credit: bool = False) -> None:
        """`on_credit` says that the rights assume the going of all its own queue's lower priorities."""
        super().__init__(case.bench.state, case.bench.queues, case.bench.policy, case.need.key, case.now)
        self._case = case
        self._rights = rights
        self._across = across
        self._on_credit = on_credit
        # What the victims so far take off each queue's usage.
        self._change: dict[Book, dict[Account, int]] = defaultdict(dict)
        self._claims: dict[tuple[Book, Footprint], Claim | None] = {}

    def _places(self) -> Iterator[Place]:
        by_claim = defaultdict(list)
        for queue, footprints in self._ledger.tenancy.by_queue.items() if self._across else ():
            for footprint, places in footprints.items() if queue != self._case.book.name else ():
                by_claim[self._rights.against(self._ledger.book(queue), footprint, {})].append(places)
        for claim in Claim:
            yield from merged(by_claim[claim])
        if self._rights.within:
            yield from _lower_priorities(self._case)

    def _standing(self, tenant: Tenant) -> int | None:
        if tenant.book is self._case.book:
            return _OWN if self._rights.within and tenant.gang.priority < self._rights.priority else None
        if not self._across:
            return None
        key = (tenant.book, self._ledger.tenancy.footprint(tenant.key))
        if key not in self._claims:
            self._claims[key] = self._rights.against(*key, self._change)
        return self._claims[key]

    def _cost(self, victim: Victim) -> Cost:
        assert self._case.book.preemption is not None
        plugin, preemption = self._case.book.preemption
        try:
            return tuple(map(float, preemption.cost(victim)))
        except Exception as error:
            raise PluginError(plugin, error) from error

    def _counted(self, tenant: Tenant, times: int) -> None:
        if self._across:
            amounts = charges(tenant.pod.requests, self._ledger.pods[tenant.key].pools)
            for book in tenant.book.path:
                accrue(self._change[book], amounts, -times)
            self._claims.clear()

    def justified(self) -> bool:
        if not self._on_credit:
            return True
        entries = [(pod, self._ledger.pods[key]) for key, pod in self.taken.items() if not pod.terminating]
        rights = self._case.rights([entry for pod, entry in entries if self.justifies(pod)])
        others = {
            (entry.queue, self._ledger.tenancy.footprint(pod.key)) for pod, entry in entries if not self.justifies(pod)
        }
        return all(rights.against(self._ledger.book(queue), footprint, {}) is not None for queue, footprint in others)

    def justifies(self, pod: Pod) -> bool:
        return not pod.terminating and self._ledger.pods[pod.key].queue == self._case.book.name
