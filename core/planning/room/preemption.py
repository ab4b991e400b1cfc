"""Preemption within a queue and reclaim across queues, in one plan."""

from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from moorage.core.events import Bind, Evict, Held
from moorage.core.model.admission import Grant, Ground
from moorage.core.model.hold import Purpose
from moorage.core.model.pod import Binding, Pod
from moorage.core.planning.case import Case
from moorage.core.planning.room.clearing import Clearing, Plan
from moorage.core.planning.room.precedence import outranked, outranked_at_home
from moorage.core.planning.room.preemptees import Preemptees
from moorage.core.planning.room.rights import Rights

_MOST_PLANS = 4


def conceivable(case: Case) -> bool:
    """Say from its own queue's figures whether it could evict anybody, or take anybody's held room."""
    if case.book.preemption is None:
        return False
    lowest = case.bench.ledger.tenancy.lowest_priority(case.book.name)
    if case.book.preemption[1].within and lowest < case.need.workload.priority:
        return True
    return (
        any(member.pod.nominated for member in case.candidate.members)
        or case.could_reclaim
        or bool(outranked_at_home(case))
    )


def preempt(case: Case) -> Bind | Evict | Held | None:
    ignored = case.ignored | outranked(case)
    if ignored != case.ignored and isinstance(bindings := case.place(ignored), tuple):
        return case.bind(bindings)
    if not case.may_evict:
        return None
    plan = _plan(case, ignored)
    # Claims and priorities together can form a circle, round which holds that cost nothing would be taken for ever.
    narrower = case.ignored | outranked_at_home(case)
    if plan and plan.going and ignored != narrower and all(pod.terminating for pod in plan.going):
        plan = _plan(case, narrower)
        plan = plan if plan and all(pod.terminating for pod in plan.going) else None
    message = f"evicted to make room for {case.need.title} of queue {case.book.name}"
    return decision_of(case, plan, Ground.PREEMPTED, message) if plan else None


def decision_of(
    case: Case, plan: Plan, ground: Ground, message: str, grants: tuple[Grant, ...] = ()
) -> Bind | Evict | Held:
    if not plan.going:
        return case.bind(plan.bindings)
    hold = replace(case.new_hold(Purpose.PREEMPTION, plan.bindings, places_of(plan.going)), grants=grants)
    victims = places_of(pod for pod in plan.going if not pod.terminating)
    return Evict(case.need.key, victims, ground, message, hold) if victims else Held(case.need.key, hold)


def places_of(pods: Iterable[Pod]) -> tuple[Binding, ...]:
    return tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods)


def _plan(case: Case, ignored: frozenset[str]) -> Plan | None:
    bench = case.bench
    bench.holds.show(ignored)
    for rights, across, on_credit in _ways(case):
        spared: set[Hashable] = set()
        for _ in range(_MOST_PLANS):
            victims = Preemptees(case, rights, across=across, on_credit=on_credit, spared=spared)
            with bench.memo.lifting():
                plan = Clearing(bench.fitter, bench.bare, case.ask, case.headroom(ignored), victims).run()
            case.wakes.by(victims.retry_at)
            if plan is None:
                break
            if not (wrong := victims.in_the_wrong(plan.bindings)):
                return plan
            spared |= wrong
    return None


def _ways(case: Case) -> Iterator[tuple[Rights, bool, bool]]:
    """Yield its rights, whether they reach other queues, and whether they are on credit."""
    rights, reclaiming = case.plain_rights, case.could_reclaim
    yield rights, reclaiming, False
    if rights.within and rights.across and not reclaiming:
        # It may be over its share only on account of work that it could itself replace.
        rights = case.rights(less=case.bench.ledger.tenancy.below(case.book.name, rights.priority))
        if rights.could_reclaim(case.sure_region):
            yield rights, True, True
