"""What becomes of an admitted candidate that cannot start now: a remedy if there is one, and else a reason."""

import dataclasses
import logging
from collections.abc import Callable, Hashable
from functools import partial

from moorage.core.errors import PluginError
from moorage.core.events import Decision, Held
from moorage.core.framework.eviction import Consolidation
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Pool
from moorage.core.model.resources import total
from moorage.core.planning import messages as wording
from moorage.core.planning.actions import provision as provisioning
from moorage.core.planning.actions.consolidate import consolidate
from moorage.core.planning.actions.preempt import conceivable, preempt
from moorage.core.planning.actions.reserve import starve
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.quota.holds import overdue_at, repeats
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import Setback, Wakes
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.reasons import OVER_LIMIT, OVER_SHARE, PREEMPTING, UNSCHEDULABLE, WAITING_IN_LINE

log = logging.getLogger(__name__)

_MOST_FUTILE = 4096

# A reason, and how to word it.
_Why = tuple[str, Callable[[], str]]


class Waiting:
    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._moves = tactic.most if (tactic := cache.policy.tactic(Consolidation)) else 0
        # The signatures for which no victims could be found, with when to look again.
        self._futile: dict[Hashable, float] = {}

    def catch_up(self, changes: Changes) -> None:
        if self._futile and (changes.affect_eviction or len(self._futile) > _MOST_FUTILE):
            self._futile.clear()

    def refused(self, ctx: CycleContext, cause: Cause) -> Setback:
        return self._setback(ctx, _fixed(cause), stuck=True)

    def beyond_its_share(self, ctx: CycleContext, queue_node: QueueNode) -> Setback:
        ctx.wakes.on_anything = True
        message = f"queue {queue_node.name} has its share, and the room that is free is due to other queues"
        return self._setback(ctx, _fixed(Cause(OVER_SHARE, message)))

    def behind(self, ctx: CycleContext, head: SchedulingUnit) -> Decision | Setback:
        """One that could never start says so instead, since that is what its owner needs to know."""
        if self._is_stuck(ctx, provisioning.pools_for(ctx)) and not isinstance(placed := ctx.place(ctx.ignored), tuple):
            return self.unplaced(ctx, placed)
        message = (
            f"queue {ctx.queue_node.name} starts its workloads strictly in order, and {head.pending.title} is ahead"
        )
        return self._setback(ctx, _fixed(Cause(WAITING_IN_LINE, message)))

    def unplaced(self, ctx: CycleContext, failure: NoFit | None) -> Decision | Setback:
        """A failure of None means that a limit kept it from the nodes."""
        pools = provisioning.pools_for(ctx)
        stuck = self._is_stuck(ctx, pools)
        ctx.wakes.failure = failure.whatever_ends() if stuck and failure else failure
        ctx.wakes.queues.update(queue_node.name for queue_node in ctx.queue_node.limited)
        over_limit = self._over_limit(ctx)
        if stuck or ctx.unit.members[0].pod.key in self._cache.state.stuck:
            # One that is no longer stuck is first told so, since its queue's share does not count it until then.
            why = over_limit or self._in_pools(ctx, pools) or self._lack_of_nodes(ctx, failure, stuck=stuck)
            return self._setback(ctx, why, stuck=stuck, shared=not pools)
        try:
            return self._remedy(ctx, failure, pools, over_limit)
        except PluginError as error:
            log.debug("a plugin failed", extra={"workload": ctx.pending.key})
            ctx.wakes.on_anything = True
            return self._setback(ctx, _fixed(error.cause))

    def _remedy(
        self, ctx: CycleContext, failure: NoFit | None, pools: list[Pool], over_limit: _Why | None
    ) -> Decision | Setback:
        hold, why = ctx.hold, over_limit
        if hold and hold.purpose is Purpose.PROVISIONING:
            return self._await_nodes(ctx, hold, failure, pools, over_limit)
        lapse = self._fault(ctx, hold, over_limit) if hold else ""
        if hold and hold.purpose is Purpose.PREEMPTION and not lapse:
            return self._holding(ctx, hold, (PREEMPTING, partial(wording.preempting, ctx, hold)))
        if pools and not over_limit:
            ctx.wakes.on_room = ctx.wakes.on_victims = True
            if isinstance(provided := provisioning.provision(ctx, pools), Held):
                return provided
            why = _fixed(provided)
        decision = self._evict(ctx, over_limit) or starve(ctx, sound=bool(hold and not lapse))
        if decision and not (hold and lapse and repeats(decision, hold)):
            return decision
        why = why or self._lack_of_nodes(ctx, failure, stuck=False)
        if ctx.barred:
            why = why[0], partial(wording.barred, why[1])
        if hold and (decision or not lapse):
            # A faulty hold that is kept only because no plan is better hangs on all that a plan does.
            ctx.wakes.on_anything |= bool(decision)
            return self._holding(ctx, hold, why)
        setback = self._setback(ctx, why, shared=not (pools or (ctx.starved and ctx.queue_node.limited)))
        setback.lapse = lapse
        return setback

    def _evict(self, ctx: CycleContext, over_limit: _Why | None) -> Decision | None:
        moves = self._moves if ctx.pending.conduct.moves is None else ctx.pending.conduct.moves
        moves *= ctx.may_evict and not (over_limit or ctx.pending.workload.running)
        evicts = conceivable(ctx)
        ctx.wakes.on_victims |= ctx.barred
        if not (moves or evicts):
            ctx.wakes.prospect = partial(_has_prospects, self._cache, ctx.unit, ctx.now)
            return None
        ctx.wakes.on_victims = True
        if (again := self._futile.get(key := (ctx.signature, ctx.seniors), ctx.now)) > ctx.now:
            ctx.wakes.by(again)
            return None
        decision = (consolidate(ctx, moves) if moves else None) or (preempt(ctx) if evicts else None)
        if decision is None and not ctx.wakes.on_anything and not (ctx.wakes.failure and ctx.wakes.failure.undeclared):
            self._futile[key] = ctx.wakes.at
        return decision

    def _fault(self, ctx: CycleContext, hold: Hold, over_limit: _Why | None) -> str:
        if hold.purpose is Purpose.RESERVATION and not ctx.starved:
            return "it is no longer starved"
        if not (hold.nodes or over_limit):
            return "it has its quota, and lacks nodes"
        return self._cache.holds.fault(hold, ctx.request, ctx.now)

    def _await_nodes(
        self, ctx: CycleContext, hold: Hold, failure: NoFit | None, pools: list[Pool], over_limit: _Why | None
    ) -> Decision | Setback:
        pool, quota = next((pool for pool in pools if pool.name == hold.pool), None), ctx.quota(ctx.ignored)
        if pool is None or failure is None or quota.exceeded(quota.left(), (*ctx.sure_region, pool.name)):
            return self._setback(ctx, over_limit or (OVER_LIMIT, lambda: f"pool {hold.pool} will no longer take it"))
        if bind := provisioning.start_first_pods(ctx):
            return bind
        if ctx.now >= hold.since + pool.timeout:
            return provisioning.give_up(ctx, hold, pool)
        ctx.wakes.by(hold.since + pool.timeout, repeats=ctx.pending.key in self._cache.state.requeued)
        return self._holding(ctx, hold, (UNSCHEDULABLE, partial(wording.lack_of_nodes, ctx, failure)))

    def _holding(self, ctx: CycleContext, hold: Hold, why: _Why) -> Setback:
        reason, message = why
        ctx.wakes.hold = hold.key
        ctx.wakes.on_room |= hold.purpose is Purpose.RESERVATION
        for time in map(overdue_at, self._cache.holds.awaited(hold)):
            if time > ctx.now:
                ctx.wakes.by(time)
        setback = self._setback(ctx, (reason, lambda: wording.with_hold(ctx, hold, message())))
        setback.holding = True
        return setback

    def _is_stuck(self, ctx: CycleContext, pools: list[Pool]) -> bool:
        if not self._cache.policy.queues:
            return False
        quota = ctx.quota(())
        if quota.exceeded(unused := quota.unused()):
            return True
        if any(provisioning.could_ever_take(pool, ctx) for pool in pools):
            return False
        return not self._cache.empty_cluster.could_fit(ctx.request, quota.quota_filter(unused, of_pools=False))

    def _over_limit(self, ctx: CycleContext) -> _Why | None:
        """A pool's limit is to blame if it would keep the pods off the nodes even were those empty."""
        if not ctx.queue_node.limited:
            return None
        empty_cluster, quota = self._cache.empty_cluster, ctx.quota(ctx.ignored)
        limit = quota.exceeded(left := quota.left())
        if (
            limit is None
            and (quota_filter := quota.quota_filter(left, of_pools=False))
            and not empty_cluster.could_fit(ctx.request, quota_filter)
            and empty_cluster.could_fit(ctx.request)
        ):
            limit = next(limit for limit, amount in left.items() if amount < ctx.request.most[limit.account[1]])
        return None if limit is None else (OVER_LIMIT, partial(wording.over_limit, ctx, limit))

    def _in_pools(self, ctx: CycleContext, pools: list[Pool]) -> _Why | None:
        causes = [provisioning.obstacle_in(pool, ctx) for pool in pools]
        ctx.wakes.on_victims |= bool(pools)
        return _fixed(causes[0]) if causes and causes[0] and all(causes) else None

    def _lack_of_nodes(self, ctx: CycleContext, failure: NoFit | None, *, stuck: bool) -> _Why:
        """No more of a queue's pods may ask an autoscaler for nodes than its limits would let run."""
        assert failure is not None
        if ctx.queue_node.limited:
            causes, quota = self._cache.state.causes, ctx.quota(())
            pods = (member.pod for member in ctx.unit.members)
            marked = (pod for pod in pods if (cause := causes.get(pod.key)) and cause.reason == UNSCHEDULABLE)
            if limit := quota.exceeded(
                quota.left_by_marks(
                    total(self._cache.quota_cache.pods[pod.key].requests for pod in marked), stuck=stuck
                )
            ):
                return OVER_LIMIT, lambda: f"{limit}, which the pods that already wait for nodes would use up"
        return UNSCHEDULABLE, partial(wording.lack_of_nodes, ctx, failure)

    def _setback(self, ctx: CycleContext, why: _Why, *, stuck: bool = False, shared: bool = False) -> Setback:
        wakes: Wakes = ctx.wakes
        if (votes := self._cache.votes).concern(self._cache.queues.info(ctx.queue_node)):
            wakes.queues.update(votes.watched(ctx.applicant))
            wakes.on_anything |= votes.undeclared
        if ctx.now < ctx.evicts_at:
            wakes.starves_at = min(wakes.starves_at, ctx.evicts_at)
        if ctx.singular:
            wakes.workload = ctx.pending.key
        quota_filter = ctx.quota_filter()
        # What a growing pool has left changes with every queue's holds.
        pooled = bool(quota_filter and self._cache.quota_cache.growing)
        wakes.on_room |= pooled
        if shared and wakes.failure and not (ctx.singular or ctx.left_out or pooled):
            wakes.yard = (ctx.request.signature, ctx.time_limit, ctx.starved, quota_filter and quota_filter.key, stuck)
        else:
            wakes.failure = _watching(wakes.failure, ctx)
        return Setback(ctx.signature, *why, wakes, stuck=stuck)


def _watching(failure: NoFit | None, ctx: CycleContext) -> NoFit:
    """Whatever its rules use bears on whether it is stuck, and on which members a precheck leaves out."""
    watching = NoFit() if failure is None else dataclasses.replace(failure, retry_on=set(failure.retry_on))
    watching.watch((ctx.left_out or ctx.request).rules())
    return watching


def _fixed(cause: Cause) -> _Why:
    return cause.reason, lambda: cause.message


def _has_prospects(cache: SchedulerCache, unit: SchedulingUnit, now: float) -> bool:
    try:
        return conceivable(CycleContext(cache, unit, now))
    except PluginError:
        return True
