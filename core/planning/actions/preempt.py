"""Whose held room a candidate may take: that of whoever it could evict, were they running.

Preemption within a queue and reclaim across queues, in one plan.
"""

from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from moorage.core.events import Bind, Evict, Held
from moorage.core.model.admission import Grant, Ground
from moorage.core.model.hold import Purpose
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.resources import total
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.fair_share import FairShareVictims
from moorage.core.planning.preemption.search import Plan, VictimSearch
from moorage.core.planning.quota.entitlement import Entitlement
from moorage.core.planning.quota.usage import Charge


def outranked_at_home(ctx: CycleContext) -> frozenset[str]:
    if not (ctx.queue_node.preemption and ctx.queue_node.preemption[1].within):
        return frozenset()
    holds, priority = ctx.cache.holds, ctx.pending.workload.priority
    return frozenset(
        key for key in ctx.cache.quota_cache.held_in.get(ctx.queue_node.name, ()) if holds.priorities[key] < priority
    )


def outranked(ctx: CycleContext) -> frozenset[str]:
    quota_cache = ctx.cache.quota_cache
    elsewhere = (key for queue, keys in quota_cache.held_in.items() if queue != ctx.queue_node.name for key in keys)
    if not (quota_cache.held_in and ctx.could_reclaim):
        return outranked_at_home(ctx)
    return outranked_at_home(ctx).union(key for key in elsewhere if _outranks(ctx, key, quota_cache.held[key]))


def _outranks(ctx: CycleContext, key: str, held: list[Charge]) -> bool:
    if held[0].workload == ctx.pending.key or not ctx.plain_entitlement.outranks(held):
        return False
    other, requests = ctx.cache.quota_cache.queue_node(held[0].queue), total(entry.requests for entry in held)
    return not (key in ctx.seniors and ctx.plain_entitlement.yields_to(other, requests, held[0].pools))


_MOST_PLANS = 4


def conceivable(ctx: CycleContext) -> bool:
    """Say from its own queue's figures whether it could evict anybody, or take anybody's held room."""
    if ctx.queue_node.preemption is None:
        return False
    lowest = ctx.cache.quota_cache.running_pods.lowest_priority(ctx.queue_node.name)
    if ctx.queue_node.preemption[1].within and lowest < ctx.pending.workload.priority:
        return True
    return any(member.pod.nominated for member in ctx.unit.members) or ctx.could_reclaim or bool(outranked_at_home(ctx))


def preempt(ctx: CycleContext) -> Bind | Evict | Held | None:
    ignored = ctx.ignored | outranked(ctx)
    if ignored != ctx.ignored and isinstance(bindings := ctx.place(ignored), tuple):
        return ctx.bind(bindings)
    if not ctx.may_evict:
        return None
    plan = _plan(ctx, ignored)
    # Claims and priorities together can form a circle, round which holds that cost nothing would be taken for ever.
    narrower = ctx.ignored | outranked_at_home(ctx)
    if plan and plan.going and ignored != narrower and all(pod.terminating for pod in plan.going):
        plan = _plan(ctx, narrower)
        plan = plan if plan and all(pod.terminating for pod in plan.going) else None
    message = f"evicted to make room for {ctx.pending.title} of queue {ctx.queue_node.name}"
    return decision_of(ctx, plan, Ground.PREEMPTED, message) if plan else None


def decision_of(
    ctx: CycleContext, plan: Plan, ground: Ground, message: str, grants: tuple[Grant, ...] = ()
) -> Bind | Evict | Held:
    if not plan.going:
        return ctx.bind(plan.bindings)
    hold = replace(ctx.new_hold(Purpose.PREEMPTION, plan.bindings, places_of(plan.going)), grants=grants)
    victims = places_of(pod for pod in plan.going if not pod.terminating)
    return Evict(ctx.pending.key, victims, ground, message, hold) if victims else Held(ctx.pending.key, hold)


def places_of(pods: Iterable[Pod]) -> tuple[Binding, ...]:
    return tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods)


def _plan(ctx: CycleContext, ignored: frozenset[str]) -> Plan | None:
    cache = ctx.cache
    cache.holds.show(ignored)
    for entitlement, across, on_credit in _ways(ctx):
        spared: set[Hashable] = set()
        for _ in range(_MOST_PLANS):
            victims = FairShareVictims(ctx, entitlement, across=across, on_credit=on_credit, spared=spared)
            with cache.node_cache.trial_removal():
                plan = VictimSearch(
                    cache.node_finder, cache.empty_cluster, ctx.request, ctx.quota(ignored), victims
                ).run()
            ctx.wakes.by(victims.retry_at)
            if plan is None:
                break
            if not (wrong := victims.in_the_wrong(plan.bindings)):
                return plan
            spared |= wrong
    return None


def _ways(ctx: CycleContext) -> Iterator[tuple[Entitlement, bool, bool]]:
    """Yield its rights, whether they reach other queues, and whether they are on credit."""
    entitlement, reclaiming = ctx.plain_entitlement, ctx.could_reclaim
    yield entitlement, reclaiming, False
    if entitlement.within and entitlement.across and not reclaiming:
        # It may be over its share only on account of work that it could itself replace.
        entitlement = ctx.entitlement(
            less=ctx.cache.quota_cache.running_pods.below(ctx.queue_node.name, entitlement.priority)
        )
        if entitlement.could_reclaim(ctx.sure_region):
            yield entitlement, True, True
