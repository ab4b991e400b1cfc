"""The action `preempt`: evicts lower priorities in the unit's own queue, and reclaims what other queues borrowed.

The queue's policy says who may go: fair shares for pods, and Kueue's cohort rules for a job that wants admission. Both
use the same `VictimSearch`.
"""

import math
import sys
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from operator import itemgetter

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.events import Admit, Bind, Decision, Evict, Held
from moorage.core.model.admission import Grant, Ground
from moorage.core.model.hold import Purpose
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import total
from moorage.core.model.start_terms import MAX_GRACE_SECONDS
from moorage.core.model.usage import HOUR_UNITS
from moorage.core.planning.cache.capacity import Region, dominant_resource
from moorage.core.planning.cache.changes import ANY_CHANGE, VICTIMS_CHANGED
from moorage.core.planning.context import CycleContext
from moorage.core.planning.flavors import Assignment, FlavorAssigner, Preference, Victims
from moorage.core.planning.messages import Detail, Message, NotYetWorthIt
from moorage.core.planning.preemption.cohort import CohortVictims
from moorage.core.planning.preemption.fair_share import FairShareVictims
from moorage.core.planning.preemption.grace import capped_graces
from moorage.core.planning.preemption.lost_work import Progress, Review
from moorage.core.planning.preemption.reserved import OnReservedNodes
from moorage.core.planning.preemption.search import Plan, bindings_of, could_fit_without, find_victims
from moorage.core.planning.quota.available import AvailableQuota, Limit
from moorage.core.planning.quota.borrowing import branch_towards
from moorage.core.planning.quota.entitlement import Entitlement
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import NEVER, NO_OUTCOME, Attempt, RetryOn, on
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.reasons import OVER_LIMIT, UNSCHEDULABLE

# For how many of a job's assignments victims are sought; and how often a plan is made again without unsafe victims.
MOST_SEARCHES = 8
MOST_PLANS = 4

_LAST_RESORT: Preference = (sys.maxsize,)


def preempt(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Find victims for the unit: on its queue's reserved nodes, and then by the rules of its queue."""
    first = _clear_reserved_nodes(ctx) if ctx.calendar.own and not ctx.wants_admission else NO_OUTCOME
    return first if first.decision else first.then(_preempt_by_queue_rules(ctx, attempt))


def _clear_reserved_nodes(ctx: CycleContext) -> Attempt:
    ctx.cache.holds.apply_except(ctx.ignored_holds)
    victims, quota = OnReservedNodes(ctx), ctx.quota(ctx.request, ctx.ignored_holds)
    plan = find_victims(ctx.cache, ctx.request, quota, victims) if ctx.may_evict else None
    decision = plan and decision_of(ctx, plan._replace(past_budgets=victims.met_a_budget), Ground.PREEMPTED)
    return Attempt(decision, retry=on(VICTIMS_CHANGED) | RetryOn(at=victims.retry_at))


def _preempt_by_queue_rules(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Go by its cohort's rules if it wants admission, and else by fair shares."""
    if ctx.wants_admission:
        result = Attempt()
        for assignment in attempt.short_of_nodes:
            if (result := result.then(preempt_in_cohort(ctx, assignment))).decision:
                break
        return result
    if not may_preempt(ctx):
        return Attempt(retry=RetryOn(may_preempt=partial(_may_preempt_now, ctx.cache, ctx.unit, ctx.now)))
    ignored = ctx.ignored_holds | outranked(ctx)
    if ignored != ctx.ignored_holds:
        (assignment,) = ctx.flavors.assignments({})
        if isinstance(bindings := ctx.place(assignment, ignored), tuple):
            return Attempt(Bind(ctx.pending.key, bindings))
    retry = on(VICTIMS_CHANGED)
    if not ctx.may_evict:
        return Attempt(retry=retry)
    if _is_between_reviews(ctx):
        retry |= RetryOn(next_review=Review.at(ctx.waiting_since, ctx.now).next.time)
        if _has_searched(ctx):
            return Attempt(retry=retry, notes=(partial(_preview, ctx, ignored),))
    return Attempt(retry=retry).then(unless_futile(ctx, attempt, _preempt_by_fair_share))


def unless_futile(ctx: CycleContext, attempt: Attempt, search: Callable[[CycleContext], Attempt]) -> Attempt:
    """Run a search for victims, unless it has failed for an equivalent unit and nothing has changed since."""
    key, futile = (search, ctx.equivalence_key, ctx.older_reservations), ctx.cache.futile_searches
    if (again := futile.get(key, ctx.now)) > ctx.now:
        return Attempt(retry=RetryOn(frozenset([VICTIMS_CHANGED]), at=again))
    result, no_fit = search(ctx), attempt.retry.no_fit
    if not (result.decision or result.notes or ANY_CHANGE in result.retry.events or (no_fit and no_fit.undeclared)):
        futile[key] = min(result.retry.at, ctx.timer)
    return result._replace(retry=result.retry | on(VICTIMS_CHANGED))


def decision_of(ctx: CycleContext, plan: Plan, ground: Ground, grants: tuple[Grant, ...] = ()) -> Decision:
    """Evict a plan's victims and hold their capacity. If all are terminating already, only hold; with none, start."""
    key, preemptor = ctx.pending.key, ctx.pending.mention
    if not plan.victims:
        return Admit(key, grants) if grants else Bind(key, plan.bindings)
    hold = ctx.new_hold(Purpose.PREEMPTION, plan.bindings, awaits=bindings_of(plan.victims), grants=grants)
    message = f"evicted to make room for {preemptor.name} of queue {ctx.queue_node.name}"
    if ground is Ground.CONSOLIDATED:
        message = f"moved to open room for {preemptor.name}"
    victims = bindings_of(pod for pod in plan.victims if not pod.terminating)
    if not victims:
        return Held(key, hold)
    graces = capped_graces(plan.victims, ctx.cache)
    return Evict(
        key, victims, ground, message, hold, past_budgets=plan.past_budgets, graces=graces, mentions=(preemptor,)
    )


# A job that wants admission.


def preempt_in_cohort(ctx: CycleContext, assignment: Assignment) -> Attempt:
    """Find victims that let a job have an assignment.

    There are two searches, as in Kueue. In one the job may borrow. In the other it evicts enough of its own queue's
    jobs to stay within that queue's guarantee, which entitles it against every borrower. A guarantee need cover only
    what the job lacks, so borrowing a resource that is plentiful does not keep it from reclaiming another. Without fair
    sharing it must cover the job's main resource too, which is the one that the retry filter watches.
    """
    flavors, amounts, retry = ctx.flavors, assignment.amounts, NEVER
    assert isinstance(flavors, FlavorAssigner)
    if amounts is None or flavors.policy.judge is None or ctx.in_preemption_backoff:
        return NO_OUTCOME
    ctx.cache.holds.apply_except(ctx.ignored_holds)
    plain = flavors.quota(amounts, evicts=True)
    tight = plain.tight(plain.left())
    if not tight and assignment.quota and assignment.quota.tight(assignment.quota.left()):
        # All that it lacks is kept for a strict head whose turn is earlier.
        return NO_OUTCOME
    contested = {limit.account for limit in tight} or set(amounts)
    to_cover = set(contested)
    if flavors.policy.only_if_entitled or not flavors.policy.order:
        to_cover.update(account for account in amounts if account[1] == flavors.main_resource)
    if ctx.pending.topology and not (assignment.scalable or ctx.cache.node_finder.fit(assignment.request)):
        # It lacks a domain too, and a job may be in the way there that holds none of the quota that it lacks.
        contested = set(amounts)
    for within_guarantee in _searches_in_cohort(ctx, flavors, amounts, to_cover):
        quota = flavors.quota(amounts, to_cover, evicts=True) if within_guarantee else plain
        if quota.exceeded(quota.left_if_idle()):
            continue
        victims = CohortVictims(ctx, flavors, amounts, contested, to_cover, within_guarantee=within_guarantee)
        retry |= on(VICTIMS_CHANGED)
        if not victims.could_suffice(quota):
            continue
        if not (assignment.scalable or could_fit_without(ctx.cache, assignment.request, victims.candidates())):
            continue
        plan = find_victims(ctx.cache, assignment.request, quota, victims, nodes=not assignment.scalable)
        retry |= RetryOn(at=victims.retry_at)
        # If all the victims are its own, borrowing may need fewer of them.
        if plan and (victims.any_foreign or not within_guarantee):
            decision = decision_of(ctx, plan, Ground.PREEMPTED, assignment.grants)
            if isinstance(decision, Evict):
                decision = replace(decision, borrowing=not victims.all_reclaimed)
            elif isinstance(decision, Admit) and not assignment.scalable:
                decision = replace(decision, grants=assignment.grants_within_domain(plan.bindings, ctx.state.nodes))
            return Attempt(decision, retry=retry)
    return Attempt(retry=retry)


def _searches_in_cohort(
    ctx: CycleContext, flavors: FlavorAssigner, amounts: Amounts, to_cover: set[Account]
) -> tuple[bool, ...]:
    """Say for each search, in order, whether the job must stay within its queue's guarantee."""
    own, usage = ctx.queue_node, flavors.usage_with(amounts)
    if len(own.path) == 1 or not usage.borrows(own, to_cover):
        return (False,)
    if flavors.policy.only_by_order:
        return (False,)
    if not flavors.policy.only_if_entitled or not all(usage.borrows(each, to_cover) for each in own.path[1:-1]):
        return False, True
    return True, False


def preference_for(ctx: CycleContext, assignment: Assignment, decision: Decision) -> Preference:
    """Say how much its queue likes a preemption: by whose jobs go, and by how far the job then borrows.

    To reclaim one resource while it borrows another is the last resort, so that it changes no flavor that Kueue gives.
    """
    flavors, amounts, quota_cache = ctx.flavors, assignment.amounts or {}, ctx.cache.quota_cache
    assert isinstance(flavors, FlavorAssigner)
    usage, whose, losers = flavors.usage_with(amounts), Victims.BORROWERS, set[QueueNode]()
    for victim in decision.victims if isinstance(decision, Evict) else ():
        charge = quota_cache.pod_charges[victim.pod]
        usage.without(quota_cache.queue_node(charge.queue), [charge])
        whose = Victims.OWN if charge.queue == ctx.queue_node.name else whose
        losers.add(quota_cache.queue_node(charge.queue))
    if isinstance(decision, Evict) and not (decision.borrowing or flavors.policy.order):
        for ours in (branch_towards(ctx.queue_node, each) for each in losers - {ctx.queue_node}):
            if all(usage.borrows(each, amounts) for each in ctx.queue_node.path if ours in each.path):
                return _LAST_RESORT
    return flavors.preference(whose, usage.level(ctx.queue_node, amounts))


# Pods.


def may_preempt(ctx: CycleContext) -> bool:
    """Say from its own queue's usage whether it could evict anybody, or take capacity that is held for anybody."""
    if ctx.queue_node.preemption is None:
        return False
    is_nominated = any(member.pod.nominated for member in ctx.unit.members)
    return ctx.might_preempt or is_nominated or bool(outranked_in_own_queue(ctx))


def _may_preempt_now(cache: SchedulerCache, unit: SchedulingUnit, now: float) -> bool:
    try:
        return may_preempt(CycleContext(cache, unit, now))
    except PluginError:
        return True


def preempt_within_share(ctx: CycleContext, queue_node: QueueNode, region: Region) -> Attempt:
    """Evict its own queue's lower priorities, for a unit that fits but may not take this queue beyond its share."""
    if not (ctx.has_lower_priorities and ctx.may_evict):
        return NO_OUTCOME
    entitlement, ignored, holds = ctx.plain_entitlement, ctx.ignored_holds, ctx.cache.holds
    shares = [Limit(queue_node, *each) for each in sorted(entitlement.most_within_share(queue_node, region).items())]
    reserved = (key for key in holds.reservations if key not in ignored)
    quota = AvailableQuota(ctx.cache.quota_cache, ctx.queue_node, ctx.request, ignored, reserved, further=shares)
    victims = FairShareVictims(ctx, entitlement, across=False, with_own_victims=False, spared=())
    holds.apply_except(ignored)
    plan = find_victims(ctx.cache, ctx.request, quota, victims)
    if plan is None or all(pod.terminating for pod in plan.victims):
        return Attempt(retry=RetryOn(at=victims.retry_at))
    if objection := weigh(ctx, plan, victims.work_to_weigh()):
        return Attempt(retry=RetryOn(own_timer=objection.time))
    return Attempt(decision_of(ctx, plan, Ground.PREEMPTED))


def _preempt_by_fair_share(ctx: CycleContext) -> Attempt:
    """Find victims, taking also the capacity of the holds that it outranks."""
    ignored = ctx.ignored_holds | outranked(ctx)
    plan, attempt = _plan(ctx, ignored)
    # A plan that evicts nobody must not take another queue's hold. Claims and priorities together can form a circle, in
    # which units would take each other's holds for ever.
    narrower = ctx.ignored_holds | outranked_in_own_queue(ctx)
    if plan and plan.victims and ignored != narrower and all(pod.terminating for pod in plan.victims):
        plan, later = _plan(ctx, narrower)
        plan, attempt = plan if plan and all(pod.terminating for pod in plan.victims) else None, attempt.then(later)
    return Attempt(decision_of(ctx, plan, Ground.PREEMPTED)) if plan else attempt


def _plan(
    ctx: CycleContext, ignored: frozenset[str], *, thorough: bool = False, past_budgets: bool = False
) -> tuple[Plan | None, Attempt]:
    """Find victims that are worth it, and of whom none could come back and evict the unit in turn.

    Unless it is `thorough`, a unit that has searched before does so again only if the victims that it can afford would
    be enough. That gives the same decision, but no figures for its message. Where disruption budgets are in the
    way of a native guarantee, it searches once more, `past_budgets`.
    """
    ctx.cache.holds.apply_except(ignored)
    may_pass_budgets = not (past_budgets or ctx.queue_node.isolated_root)
    retry, too_dear, is_skipped = NEVER, list[NotYetWorthIt](), False
    checks_first, met_a_budget = not thorough and ctx.weighs_evictions and _has_searched(ctx), False
    for entitlement, across, with_own_victims in _entitlements(ctx):
        if ctx.could_reclaim and not across and not (too_dear or is_skipped):
            # Its own queue's pods were among the victims of the searches so far, and those found no plan at all.
            continue
        source = partial(FairShareVictims, ctx, entitlement, across=across, with_own_victims=with_own_victims)
        if checks_first and (later := _first_affordable(ctx, source(spared=()))) > ctx.now:
            retry, is_skipped = retry | RetryOn(own_timer=later), True
            continue
        spared: set[Hashable] = set()
        for _ in range(MOST_PLANS):
            victims = source(spared=spared, past_budgets=past_budgets)
            plan = find_victims(ctx.cache, ctx.request, ctx.quota(ctx.request, ignored), victims)
            retry, met_a_budget = retry | RetryOn(at=victims.retry_at), met_a_budget or victims.met_a_budget
            if plan is None:
                break
            if unsafe := victims.unsafe_victims(plan.bindings):
                spared |= unsafe
                continue
            is_slow = any(pod.terminating and pod.leaves > ctx.now + MAX_GRACE_SECONDS for pod in plan.victims)
            if is_slow and met_a_budget and may_pass_budgets and ctx.plain_entitlement.has_guarantee():
                break
            if (objection := weigh(ctx, plan, victims.work_to_weigh())) is None:
                return plan._replace(past_budgets=past_budgets), Attempt(retry=retry)
            too_dear.append(objection)
            retry |= RetryOn(own_timer=objection.time)
            break
    if met_a_budget and may_pass_budgets and ctx.plain_entitlement.has_guarantee():
        plan, attempt = _plan(ctx, ignored, thorough=thorough, past_budgets=True)
        return plan, Attempt(retry=retry).then(attempt)
    soonest = sorted(too_dear, key=lambda each: each.time)[:1]
    note = partial(_preview, ctx, ignored) if is_skipped else soonest.copy
    return None, Attempt(retry=retry, notes=(note,) if is_skipped or soonest else ())


def _first_affordable(ctx: CycleContext, victims: FairShareVictims) -> float:
    """Return a time before which no plan can be worth it, since the pods that are each worth it would not be enough."""
    size, _ = dominant_resource(ctx.request.requests, ctx.cache.quota_cache.capacity)
    losses, review = victims.least_losses(), Review.at(ctx.waiting_since, ctx.now)

    def suffice(count: int) -> bool:
        pods = [pod for _, pod in losses[:count]]
        return victims.could_justify(pods) and could_fit_without(ctx.cache, ctx.request, pods)

    if suffice(affordable := bisect(losses, size * review.seconds_justified, key=itemgetter(0))):
        return ctx.now
    if affordable == len(losses) or not suffice(len(losses)):
        return math.inf
    while losses[affordable][0] > size * review.seconds_justified:
        review = review.next
    return review.time


def weigh(ctx: CycleContext, plan: Plan, work: list[Progress]) -> NotYetWorthIt | None:
    """Object to destroying this work, unless the unit has waited long enough or its queue does not ask for that."""
    if not (work and ctx.weighs_evictions):
        return None
    capacity, review = ctx.cache.quota_cache.capacity, Review.at(ctx.waiting_since, ctx.now)
    size, resource = dominant_resource(ctx.request.requests, capacity)
    if (later := review.first_to_justify(work, size, ctx.now)) == review:
        return None
    hours = capacity.size((CLUSTER, resource)) / HOUR_UNITS.get(resource, (resource, 1))[1] / 3600
    lost, justified = sum(each.lost_at(ctx.now) for each in work), review.allowance(work, size, ctx.now)
    pods = sum(not pod.terminating for pod in plan.victims)
    return NotYetWorthIt(pods, resource, lost * hours, justified * hours, later.time, in_part=len(work) < pods)


def _is_between_reviews(ctx: CycleContext) -> bool:
    """Say whether it must wait for its next review to look for victims. A guarantee never does."""
    if not (ctx.weighs_evictions and ctx.might_preempt) or Review.at(ctx.waiting_since, ctx.now).is_on(
        ctx.state.last_freed_at
    ):
        return False
    return not (ctx.could_reclaim and ctx.plain_entitlement.has_guarantee())


def _has_searched(ctx: CycleContext) -> bool:
    """Say whether it has got this far before and found no victims, unlike a preemptor that must plan again."""
    cause = ctx.state.causes.get(ctx.unit.members[0].pod.key)
    has_found = (ctx.hold and ctx.hold.purpose is Purpose.PREEMPTION) or any(
        each.pod.nominated for each in ctx.unit.members
    )
    return cause is not None and cause.reason in (UNSCHEDULABLE, OVER_LIMIT) and not has_found


def _preview(ctx: CycleContext, ignored: frozenset[str]) -> list[Detail]:
    """Say what its next review would find if nothing changed."""
    plan, attempt = _plan(ctx, ignored, thorough=True)
    if plan is None:
        return [detail for note in attempt.notes for detail in note()]
    when = timestamp(Review.at(ctx.waiting_since, ctx.now).next.time, "seconds")
    return [Message(f"It could preempt, and looks for victims again at {when}.")]


def _entitlements(ctx: CycleContext) -> Iterator[tuple[Entitlement, bool, bool]]:
    """Yield each with whether it reaches other queues, and whether it assumes that its own lower priorities go."""
    entitlement = ctx.plain_entitlement
    yield entitlement, ctx.could_reclaim, False
    if ctx.best_entitlement is not entitlement:
        yield ctx.best_entitlement, True, False
    if ctx.could_reclaim and ctx.has_lower_priorities and ctx.weighs_evictions:
        # Other queues' pods go first, but may be too dear where its own are not.
        yield entitlement, False, False
    if entitlement.within and entitlement.across and not ctx.could_reclaim:
        # It may be over its share only on account of work that it could itself replace.
        lower = ctx.cache.quota_cache.running_pods.below(ctx.queue_node.name, entitlement.priority)
        if (entitlement := ctx.entitlement(less=lower)).could_reclaim(ctx.sure_region):
            yield entitlement, True, True


def outranked(ctx: CycleContext) -> frozenset[str]:
    """Name the holds whose capacity it may take: those of whoever it could evict, were they running."""
    holds_by_queue = ctx.cache.quota_cache.holds_by_queue
    if not (holds_by_queue and ctx.could_reclaim):
        return outranked_in_own_queue(ctx)
    elsewhere = (key for queue, keys in holds_by_queue.items() if queue != ctx.queue_node.name for key in keys)
    return outranked_in_own_queue(ctx).union(key for key in elsewhere if _outranks(ctx, key))


def outranked_in_own_queue(ctx: CycleContext) -> frozenset[str]:
    """Name the holds of lower priorities in its own queue, if it may preempt those."""
    if not ctx.queue_node.preempts_within or ctx.is_extra_that_waits:
        return frozenset()
    keys = ctx.cache.quota_cache.holds_by_queue.get(ctx.queue_node.name, ())
    return frozenset(key for key in keys if ctx.cache.holds.priorities[key] < ctx.pending.workload.priority)


def _outranks(ctx: CycleContext, hold: str) -> bool:
    """Say whether it may take another queue's hold. An older reservation may be safe; see `Entitlement.yields_to`."""
    held = ctx.cache.quota_cache.hold_charges[hold]
    if held[0].workload == ctx.pending.key or not ctx.best_entitlement.outranks(held):
        return False
    other, requests = ctx.cache.quota_cache.queue_node(held[0].queue), total(charge.requests for charge in held)
    return not (hold in ctx.older_reservations and ctx.best_entitlement.yields_to(other, requests, held[0].pools))
