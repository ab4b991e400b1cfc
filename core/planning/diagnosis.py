"""The last stage of a cycle: names the reason that a unit waits, and gathers the details for its message."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

from moorage.core.errors import PluginError
from moorage.core.events import Decision
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.queue import Pool
from moorage.core.model.resources import total
from moorage.core.planning.actions.consolidate import most_moves
from moorage.core.planning.actions.provision import limit_in, pool_shortage
from moorage.core.planning.cache.changes import ANY_CHANGE, CAPACITY_FREED, HOLD_OF, VICTIMS_CHANGED
from moorage.core.planning.context import CycleContext
from moorage.core.planning.demand import demand_of
from moorage.core.planning.flavors import Assignment
from moorage.core.planning.messages import (
    Detail,
    FlavorShortage,
    GangShortage,
    Holder,
    Message,
    NodesHeld,
    NodeShortage,
    QuotaHeld,
    Reserved,
    Shortage,
    message_of,
)
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.placement.reserved_nodes import reason_for
from moorage.core.planning.quota.available import Limit
from moorage.core.planning.quota.holds import overdue_at
from moorage.core.planning.result import Attempt, RetryOn, Unschedulable, on
from moorage.core.planning.unit import mention_of
from moorage.core.reasons import (
    NO_FLAVOR,
    NODES_RESERVED,
    OVER_LIMIT,
    POOL_AT_MAXIMUM,
    PREEMPTING,
    REQUEUED,
    UNSCHEDULABLE,
)

_IN_BACKOFF = Message("It has traded places with other work too often, so for now it evicts nobody.")


class _Why(NamedTuple):
    """The fields of an `Unschedulable` that say what is in the unit's way."""

    reason: str
    details: Callable[[], Sequence[Detail]]
    assignment: Assignment | None = None

    @classmethod
    def stated(cls, reason: str, text: str) -> "_Why":
        return cls(reason, lambda: [Message(text)])

    def adding(self, more: Callable[[], Sequence[Detail]]) -> "_Why":
        return self._replace(details=lambda: [*self.details(), *more()])

    def result(
        self, ctx: CycleContext, retry: RetryOn, *, stuck: bool = False, lacks_only_nodes: bool = False
    ) -> Unschedulable:
        result = ctx.unschedulable(self.reason, self.details, retry, stuck=stuck, lacks_only_nodes=lacks_only_nodes)
        return result._replace(assignment=self.assignment)


def message(result: Unschedulable) -> Message:
    """Make the message of a result, or that of a plugin that fails while the details are gathered."""
    try:
        return message_of(result.details())
    except PluginError as error:
        return Message(error.cause.message)


def why_it_waits(ctx: CycleContext, attempt: Attempt) -> Unschedulable:
    """Return the result for a unit that no action could help."""
    why = _Why.stated(attempt.cause.reason, attempt.cause.message) if attempt.cause else _obstacle(ctx, stuck=False)
    for note in attempt.notes:
        why = why.adding(note)
    if ctx.in_preemption_backoff and not attempt.cause:
        why = why.adding(lambda: [_IN_BACKOFF])
    if ctx.hold and attempt.decision:
        # The hold is faulty, but planning again gave the same one. Any change could give a better plan.
        return _holding(ctx, ctx.hold, why, attempt.retry | on(ANY_CHANGE))
    if ctx.hold and not (ctx.hold_fault or attempt.cause):
        return _holding(ctx, ctx.hold, why, attempt.retry)._replace(demand=demand_of(ctx, most_moves=most_moves(ctx)))
    # A starved unit under a limit also waits for the reservations of that limit's quota to end.
    lacks_only_nodes = not (attempt.cause or ctx.scalable_pools or (ctx.starved and ctx.queue_node.limited))
    result = why.result(ctx, attempt.retry, lacks_only_nodes=lacks_only_nodes)
    demand = None if attempt.cause else demand_of(ctx, most_moves=most_moves(ctx))
    return result._replace(hold_fault=ctx.hold_fault, demand=demand)


def why_nothing_helps(ctx: CycleContext, attempt: Attempt, *, stuck: bool) -> Unschedulable:
    """Return the result for a unit for which no action is tried."""
    why, retry = _obstacle(ctx, stuck=stuck, check_backoff=False), attempt.retry
    if stuck and retry.no_fit:
        retry = retry._replace(no_fit=retry.no_fit.without_capacity_retry())
    if ctx.scalable_pools:
        retry |= on(VICTIMS_CHANGED)
    return why.result(ctx, retry, stuck=stuck, lacks_only_nodes=not ctx.scalable_pools)


def waits_for_victims(ctx: CycleContext, hold: Hold, attempt: Attempt) -> Unschedulable:
    """Return the result for a preemptor whose victims are still terminating."""
    awaited = len(ctx.cache.holds.awaited(hold))
    text = f"{ctx.pending.title} waits for {awaited} pod(s) to leave the room that it has been given"
    return _holding(ctx, hold, _Why.stated(PREEMPTING, text), attempt.retry)


def waits_for_nodes(ctx: CycleContext, hold: Hold, attempt: Attempt) -> Unschedulable:
    """Return the result for a unit that has asked a pool to grow. With a cause, it has lost its quota there."""
    if attempt.cause:
        why = _obstacle(ctx, stuck=False) if ctx.limit_reached else _Why.stated(OVER_LIMIT, attempt.cause.message)
        return why.result(ctx, attempt.retry)
    (assignment,) = attempt.short_of_nodes
    why = _Why(UNSCHEDULABLE, partial(_lack_of_nodes, ctx, assignment), assignment)
    return _holding(ctx, hold, why, attempt.retry)


def _holding(ctx: CycleContext, hold: Hold, why: _Why, retry: RetryOn) -> Unschedulable:
    """Return the result for a unit that keeps its hold. It is tried again if what that waits for changes."""
    overdue = (time for time in map(overdue_at, ctx.cache.holds.awaited(hold)) if time > ctx.now)
    retry |= on((HOLD_OF, hold.key)) | RetryOn(at=min(overdue, default=math.inf))
    if hold.purpose is Purpose.RESERVATION or ctx.wants_admission:
        retry |= on(CAPACITY_FREED)
    return why.adding(partial(_about_hold, ctx, hold)).result(ctx, retry)._replace(keeps_hold=True)


def _about_hold(ctx: CycleContext, hold: Hold) -> list[Detail]:
    if hold.purpose is Purpose.PROVISIONING:
        return [Message(f"It is admitted on quota, and waits for pool {hold.pool} to grow.")]
    if hold.purpose is Purpose.PREEMPTION:
        return []
    start = ctx.cache.holds.expected_start(hold)
    return [Reserved(len(hold.nodes), start)] if start is not None or ctx.pending.shortfall else []


def _obstacle(ctx: CycleContext, *, stuck: bool, check_backoff: bool = True) -> _Why:
    """Blame the first of these that is in the way: quota, a pool's maximum, and the nodes."""
    if (assignment := ctx.flavors.closest(stuck=stuck)) is None:
        return _lack_of_quota_in_flavors(ctx)
    if ctx.limit_reached:
        return _Why(OVER_LIMIT, partial(_lack_of_quota, ctx, ctx.limit_reached), assignment)
    if stuck and ctx.calendar.barring and _could_fit_but_for_reservations(ctx):
        return _Why.stated(NODES_RESERVED, _about_reservations(ctx))
    if ctx.scalable_pools and (why := _in_pools(ctx, assignment, check_backoff=check_backoff)):
        return why
    if ctx.queue_node.limited and (shortage := _beyond_autoscaling(ctx, stuck=stuck)):
        text = f"{shortage.subject}, which the pods that already wait for nodes would use up"
        return _Why(OVER_LIMIT, lambda: [Message(text)], assignment)
    return _Why(UNSCHEDULABLE, partial(_lack_of_nodes, ctx, assignment), assignment)


def _could_fit_but_for_reservations(ctx: CycleContext) -> bool:
    unbarred = replace(ctx.request, pod_classes=ctx.cache.placer.classify(ctx.unit.members))
    return ctx.cache.empty_cluster.could_fit(unbarred)


def _about_reservations(ctx: CycleContext) -> str:
    nodes, usable = ctx.cache.node_cache.table.nodes, ctx.cache.empty_cluster.usable
    unbarred = replace(ctx.request, pod_classes=ctx.cache.placer.classify(ctx.unit.members))
    wanted = list(compress(nodes, usable(unbarred)))
    in_the_way = [each for each in ctx.calendar.barring if any(map(each.covers, wanted))] or ctx.calendar.barring
    first = min(in_the_way, key=lambda each: (each.start, each.name))
    text = f"the nodes that it needs are {reason_for(first)}"
    if first.start <= ctx.now:
        return text
    why = "it has no time limit" if ctx.time_limit == math.inf else "its time limit ends after that begins"
    return f"{text}, and {why}"


def _lack_of_quota_in_flavors(ctx: CycleContext) -> _Why:
    """No assignment has its quota, so blame that of the queue's first choice."""
    first = next(ctx.flavors.assignments(ctx.flavors.fewest, even_impossible=True), None)
    if first is None or (quota := first.quota) is None:
        return _Why.stated(NO_FLAVOR, "the flavors that its resources could have differ in a node label")

    def details() -> list[Detail]:
        limit = quota.exceeded(quota.left_if_idle()) or quota.exceeded(quota.left())
        assert limit is not None
        return [FlavorShortage(quota.shortage(limit, quota.left()))]

    return _Why(OVER_LIMIT, details, first)


def _lack_of_quota(ctx: CycleContext, limit: Limit) -> list[Detail]:
    """Describe a limit that is reached. Holds are named only if it would leave enough without them."""
    held = ctx.cache.quota_cache.hold_charges
    quota = ctx.quota(ctx.request, held)
    shortage = quota.shortage(limit, quota.left())
    holds = [key for key in held.keys() - ctx.ignored_holds if quota.counts_against(held[key], [limit])]
    return [QuotaHeld(shortage, _holders(ctx, holds)) if holds and shortage.short_by <= 0 else shortage]


def _in_pools(ctx: CycleContext, assignment: Assignment, *, check_backoff: bool) -> _Why | None:
    """Say why no scalable pool can grow for it, if none can."""
    backoff = ctx.last_requeue
    if check_backoff and backoff and backoff.purpose is Purpose.PROVISIONING and ctx.now < backoff.until:
        wait = format_seconds(backoff.seconds)
        text = f"the nodes that {ctx.pending.title} needs did not come, and it asks again after {wait}"
        return _Why.stated(REQUEUED, text)

    def obstacle_in(pool: Pool) -> _Why | None:
        if limit := limit_in(ctx, pool):
            return _Why(OVER_LIMIT, partial(_lack_of_quota, ctx, limit), assignment)
        if (shortage := pool_shortage(ctx, pool)) is None:
            return None
        _, (_, resource), most, left, needed = shortage
        size, taken, more = (format_amount(resource, amount) for amount in (most, most - left, needed))
        figures = f"{size} {resource}, of which {taken} are taken or promised, and {more} more are needed"
        return _Why.stated(POOL_AT_MAXIMUM, f"pool {pool.name} can grow to {figures}")

    obstacles = list(map(obstacle_in, ctx.scalable_pools))
    return obstacles[0] if all(obstacles) else None


def _beyond_autoscaling(ctx: CycleContext, *, stuck: bool) -> Shortage | None:
    """Return the limit that the unit would break if it and all other Unschedulable pods got new nodes.

    An autoscaler adds nodes for each pod with that reason, so no more may be given it than the limits let run.
    """
    causes, quota = ctx.state.causes, ctx.quota(ctx.request, ())
    keys = (member.pod.key for member in ctx.unit.members)
    own = (key for key in keys if (cause := causes.get(key)) and cause.reason == UNSCHEDULABLE)
    left = quota.left_for_new_nodes(total(ctx.cache.quota_cache.pod_charges[key].requests for key in own), stuck=stuck)
    limit = quota.exceeded(left)
    return limit and quota.shortage(limit, left)


def _lack_of_nodes(ctx: CycleContext, assignment: Assignment) -> list[Detail]:
    """Describe why it does not fit: by the holds if it would fit without them, and else by the filters."""
    cache, request, pending = ctx.cache, assignment.request, ctx.pending
    every_hold = frozenset(cache.quota_cache.hold_charges)
    placed = ctx.place(assignment, every_hold)
    if isinstance(placed, tuple) and (others := every_hold - ctx.ignored_holds):
        nodes = {each.node for each in placed}
        there = [key for key in others if not nodes.isdisjoint(cache.holds.nominated.get(key, ()))]
        return [NodesHeld(_holders(ctx, there or others))]
    cache.holds.apply_except(every_hold)
    no_fit = placed if isinstance(placed, NoFit) else NoFit()
    quota = assignment.quota or ctx.quota(request, every_hold)
    fitted, member, refusals = cache.placer.explain(request, no_fit, quota.node_filter(quota.left()))
    details: list[Detail] = [NodeShortage(refusals, member if request.shortfall else "")]
    if request.shortfall:
        needed, topology = max(*request.shortfall.values(), fitted + 1), request.topology
        required = topology.required if topology else ()
        details.insert(0, GangShortage(pending.title, pending.partly_bound, fitted, needed, required, no_fit.gave_up))
    later = sum(pod.expected for pod in request.pods())
    if ctx.wants_admission:
        names = ", ".join(dict.fromkeys(flavor.name for flavor in assignment.flavors))
        details.append(Message(f"It lacks nodes of {names}." if names else "It lacks nodes."))
    elif later and not (pending.begun or pending.admission or cache.quota_cache.capacity.scalable):
        text = "of its pods are created only later, so an autoscaler adds no node for them"
        details.append(Message(f"{later} {text} unless a Pool with scaling lets the first ones start."))
    return details


def _holders(ctx: CycleContext, keys: Iterable[str]) -> list[Holder]:
    state = ctx.state
    holds = {state.holds[key].workload: state.holds[key] for key in sorted(keys)}
    return [
        Holder(mention_of(state.workloads[workload].workload()), ctx.cache.holds.expected_start(hold))
        for workload, hold in holds.items()
        if workload in state.workloads
    ]


class Diagnosis(NamedTuple):
    """What `moorage explain` is told of a unit that was tried out of turn.

    Attributes:
        outcome: What the planner would do for it if its turn were now, or else why it waits.
        stuck: It would not start even if all other work ended.
        shortages: The limits that leave it too little.
        refusals: How many nodes refuse it, by plugin and reason.
    """

    outcome: Decision | Cause
    stuck: bool = False
    shortages: tuple[Shortage, ...] = ()
    refusals: Mapping[tuple[str, str], int] = {}


def with_figures(ctx: CycleContext, found: Diagnosis, assignment: Assignment) -> Diagnosis:
    """Add every limit that leaves too little, and what the nodes say."""
    quota = assignment.quota or ctx.quota(assignment.request, ctx.ignored_holds)
    left = quota.left()
    shortages = (quota.shortage(limit, left) for limit in left)
    found = found._replace(shortages=tuple(each for each in shortages if each.needed > max(each.left, 0)))
    if not show_why_no_fit(ctx, assignment):
        return found
    return found._replace(refusals=ctx.cache.placer.refusal_counts(assignment.request, ctx.quota_filter()))


def show_why_no_fit(ctx: CycleContext, assignment: Assignment) -> bool:
    """Say whether it lacks nodes. If so, leave the node cache showing the holds only if those are the cause."""
    if not isinstance(ctx.place(assignment, ctx.ignored_holds), NoFit):
        return False
    holds = ctx.cache.holds
    holds.apply_except(holds.nominated)
    if ctx.cache.node_finder.fit(assignment.request, ctx.quota_filter()):
        holds.apply_except(ctx.ignored_holds)
    return True
