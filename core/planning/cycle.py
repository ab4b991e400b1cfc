"""Tries one candidate: admission, then quota and nodes together, and failing that, whatever can be done for it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from moorage.core.errors import PluginError, did_you_mean
from moorage.core.events import Admit, Bind, Decision, Released
from moorage.core.framework.fit_errors import FitErrors
from moorage.core.model.pod import Cause
from moorage.core.planning import gathering
from moorage.core.planning.admission.hearing import Hearing
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.context import CycleContext
from moorage.core.planning.diagnosis import Diagnosis, Shortage
from moorage.core.planning.gang_release import goes_on
from moorage.core.planning.overdue import stuck_pods
from moorage.core.planning.placement.placer import NoFit, unreadable
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import Setback, Wakes
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, SchedulingUnit
from moorage.core.planning.waiting import Waiting
from moorage.core.reasons import INVALID_QUEUE, OVER_LIMIT, STOPPING, UNSCHEDULABLE, WAITING_FOR_GANG
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)


class Attempts:
    def __init__(self, cache: SchedulerCache, head_of: Callable[[str], SchedulingUnit | None]) -> None:
        """`head_of` gives the candidate that nobody in a queue may overtake."""
        self._cache = cache
        self._head_of = head_of
        self._waiting = Waiting(cache)

    def catch_up(self, changes: Changes) -> None:
        self._waiting.catch_up(changes)

    def attempt(self, unit: SchedulingUnit, now: float) -> Decision | Setback:
        try:
            outcome = self._attempt(unit, now)
        except PluginError as error:
            log.debug("a plugin failed", extra={"workload": unit.pending.key})
            outcome = _alone(unit, error.cause, Wakes(on_anything=True))
        if not isinstance(outcome, Setback):
            return outcome
        # Without queues there is no demand to leave it out of.
        outcome.stuck &= bool(self._cache.policy.queues)
        if not outcome.holding and unit.key in self._cache.state.holds:
            return Released(unit.pending.key, unit.key, outcome.lapse or message_of(outcome))
        return outcome

    def borrows(self, unit: SchedulingUnit, bind: Admit | Bind, now: float) -> bool:
        """Say whether the bind would take its queue beyond its share."""
        cache = self._cache
        if isinstance(bind, Admit):
            return cache.queues.several and Hearing(CycleContext(cache, unit, now)).borrows(bind)
        if (
            unit.pending.partly_bound
            or unit.pending.admission
            or not (cache.queues.several and cache.queues.shares.scarce)
        ):
            return False
        try:
            return (
                CycleContext(cache, unit, now)
                .entitlement()
                .borrows(cache.quota_cache.capacity.region(bind.bindings[0].node))
            )
        except PluginError:
            return True

    def could_reclaim(self, unit: SchedulingUnit, now: float) -> bool:
        try:
            if unit.pending.obstacle or unreadable(unit):
                return False
            ctx = CycleContext(self._cache, unit, now)
            if unit.pending.admission == "Wanted" and ctx.queue_node.queue.admission:
                return Hearing(ctx).could_do_without_borrowing()
            return ctx.could_reclaim
        except PluginError:
            return False

    def fit_errors(self, unit: SchedulingUnit, now: float) -> FitErrors | None:
        """Say node by node why the candidate does not fit, if it is admitted and does not."""
        ctx = self._admit(unit, now)
        if (
            isinstance(ctx, Setback)
            or ctx.pending.admission == "Wanted"
            or not isinstance(ctx.place(ctx.ignored), NoFit)
        ):
            return None
        return self._cache.placer.fit_errors(ctx.request, _showing_holds_to_blame(ctx))

    def diagnose(self, unit: SchedulingUnit, now: float) -> Diagnosis:
        outcome = self.attempt(unit, now)
        if not isinstance(outcome, Setback):
            return Diagnosis(outcome)
        found = Diagnosis(Cause(outcome.reason, message_of(outcome)), outcome.stuck)
        with suppress(PluginError):
            if outcome.reason in (OVER_LIMIT, UNSCHEDULABLE) and isinstance(
                ctx := self._admit(unit, now), CycleContext
            ):
                return Hearing(ctx).figures(found) if ctx.pending.admission == "Wanted" else _figures(ctx, found)
        return found

    def _attempt(self, unit: SchedulingUnit, now: float) -> Decision | Setback:
        if isinstance(ctx := self._admit(unit, now), Setback):
            return ctx
        if ctx.pending.admission == "Wanted":
            head = (
                self._head_of(ctx.queue_node.name)
                if ctx.queue_node.queue.order == "StrictFIFO" and not ctx.hold
                else None
            )
            return Hearing(ctx).run(head if head and head.rank < unit.rank else None)
        if ctx.queue_node.queue.order == "StrictFIFO" and unit.lane != URGENT and not ctx.hold:
            if ctx.pending.begun:
                ctx.wakes.queues.add(ctx.queue_node.name)
            if (head := self._head_of(ctx.queue_node.name)) and head.rank < unit.rank:
                return self._waiting.behind(ctx, head)
        placed = ctx.place(ctx.ignored)
        if not isinstance(placed, tuple):
            return gathering.begin(ctx) or self._waiting.unplaced(ctx, placed)
        queue_node = _bound_by_its_share(ctx, placed[0].node)
        return self._waiting.beyond_its_share(ctx, queue_node) if queue_node else ctx.bind(placed)

    def _admit(self, unit: SchedulingUnit, now: float) -> CycleContext | Setback:
        cache, pending = self._cache, unit.pending
        if cause := pending.obstacle or unreadable(unit):
            if cause.reason in (STOPPING, WAITING_FOR_GANG):
                cause = Cause(cause.reason, cause.message + stuck_pods(cache.state, pending.key))
            return _alone(unit, cause, Wakes())
        if cause := _awaited_from_operator(unit, cache.state) or cache.queues.enqueuer.objection(pending.key):
            return _alone(unit, cause, Wakes(workload=pending.key))
        queue_node = cache.quota_cache.queue_node(pending.workload.queue)
        granted = pending.admission == "Granted"
        if not granted and (
            queue_node.problem or queue_node.children or bool(queue_node.queue.admission) != bool(pending.admission)
        ):
            return _alone(unit, Cause(INVALID_QUEUE, self._refusal_by(queue_node.name)), Wakes())
        ctx = CycleContext(cache, unit, now)
        if pending.admission == "Wanted":
            cause = self._objection(ctx)
            return Hearing(ctx).refused(cause) if cause else ctx
        prechecked = cache.placer.precheck(pending, ctx.request)
        if isinstance(prechecked, Cause):
            ctx.wakes.failure = NoFit()
            ctx.wakes.failure.watch(applied.rule for batch in ctx.request.batches for applied in batch.shape.prechecks)
            return self._waiting.refused(ctx, prechecked)
        if prechecked is not ctx.request:
            ctx.left_out, ctx.request = ctx.request, prechecked
        if not granted and (cause := self._objection(ctx)):
            return self._waiting.refused(ctx, cause)
        return ctx

    def _objection(self, ctx: CycleContext) -> Cause | None:
        votes = self._cache.votes
        return votes.objection(ctx.applicant) if votes.concern(self._cache.queues.info(ctx.queue_node)) else None

    def _refusal_by(self, queue: str) -> str:
        queue_nodes = self._cache.quota_cache.tree.queue_nodes
        queue_node = queue_nodes[queue]
        if not queue_node.declared and queue_node.problem:
            return queue_node.problem + did_you_mean(
                queue, (name for name, other in queue_nodes.items() if other.declared)
            )
        if not (queue_node.problem or queue_node.children):
            return (
                f"queue {queue} {'takes only jobs that it admits' if queue_node.queue.admission else 'admits no jobs'}"
            )
        return (
            queue_node.problem
            or f"queue {queue} has children, and work goes to those, such as {min(queue_node.children)}"
        )


def _awaited_from_operator(unit: SchedulingUnit, state: ClusterState) -> Cause | None:
    """No room is held for the missing pods of a gang that goes on without them, since they might never come."""
    if not unit.pending.partly_bound:
        return None
    missing = sum(bool(member.membership and member.membership.replacement) for member in unit.members)
    if missing and goes_on(unit.pending.key, state):
        return Cause(WAITING_FOR_GANG, f"{unit.pending.title} waits for its operator to create more of its pods")
    return None


def _showing_holds_to_blame(ctx: CycleContext) -> QuotaFilter | None:
    """Held room is counted only where it is the cause. Return the case's fence."""
    cache, quota_filter = ctx.cache, ctx.quota_filter()
    cache.holds.show(cache.holds.pins)
    if cache.node_finder.fit(ctx.request, quota_filter):
        cache.holds.show(ctx.ignored)
    return quota_filter


def _figures(ctx: CycleContext, found: Diagnosis) -> Diagnosis:
    left = ctx.quota(ctx.ignored).left()
    limits = (Shortage(limit.queue_node.name, limit.account, limit.amount, amount, 0) for limit, amount in left.items())
    wanted = (each._replace(needed=ctx.request.requests.get(each.account[1], 0)) for each in limits)
    found = found._replace(shortages=tuple(each for each in wanted if each.needed > max(each.left, 0)))
    if not isinstance(ctx.place(ctx.ignored), NoFit):
        return found
    return found._replace(objections=ctx.cache.placer.objections(ctx.request, _showing_holds_to_blame(ctx)))


def _bound_by_its_share(ctx: CycleContext, node: str) -> QueueNode | None:
    """A queue that holds nothing may start one workload, or gangs larger than their shares would wait for ever."""
    if not (ctx.queue_node.capped and ctx.cache.queues.several) or ctx.hold or ctx.pending.partly_bound:
        return None
    region = ctx.cache.quota_cache.capacity.region(node)
    busy = (queue_node for queue_node in ctx.queue_node.capped if queue_node.total.running)
    return next(
        (queue_node for queue_node in busy if ctx.plain_entitlement.takes_from_a_sibling(queue_node, region)), None
    )


def message_of(setback: Setback) -> str:
    try:
        return setback.message()
    except PluginError as error:
        return error.cause.message


def _alone(unit: SchedulingUnit, cause: Cause, wakes: Wakes) -> Setback:
    return Setback(unit, cause.reason, lambda: cause.message, wakes, stuck=True)
