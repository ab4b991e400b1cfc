"""The action `reserve`: holds, for a starved unit, the capacity that frees soonest. Others may backfill it."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from moorage.core.events import Bind, Held, Released
from moorage.core.framework.eviction import Reservation
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Pod, is_node_bound
from moorage.core.model.quantity import format_seconds
from moorage.core.planning.actions.preempt import outranked, outranked_in_own_queue
from moorage.core.planning.cache.changes import CAPACITY_FREED, RESERVATION_ENDED, VICTIMS_CHANGED
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.preemption.search import find_victims, places_of
from moorage.core.planning.preemption.victims import VictimGroup, VictimSource
from moorage.core.planning.quota.holds import overdue_at
from moorage.core.planning.result import NEVER, Attempt, RetryOn, on

# Pods end before their limits, so other nodes may come to free sooner than the held ones.
_REVIEW_SECONDS = 60.0

# Their pods are replaced when they end, and seldom do.
_SERVICES = ("ReplicaSet", "ReplicationController", "StatefulSet")


def reserve(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Begin, renew or end the unit's reservation. A job that wants admission must have its quota to get one."""
    settings = ctx.cache.policy.tactic(Reservation)
    if settings is None or not ctx.starved:
        return Attempt(retry=RetryOn(own_timer=ctx.starves_at))
    if (assignment := ctx.flavors.closest()) is None:
        return Attempt()
    if ctx.hold and not ctx.hold_fault:
        return _review(ctx, ctx.hold, assignment.request, settings)
    if (pause := ctx.last_requeue) and ctx.now < pause.until:
        return Attempt(retry=RetryOn(at=pause.until, repeats=True))
    return _plan(ctx, assignment.request, settings.depth)


def _review(ctx: CycleContext, hold: Hold, request: PlacementRequest, settings: Reservation) -> Attempt:
    """Give up a reservation that has lasted too long, or move it to nodes that now free sooner."""
    retry = NEVER
    if hold.start is None:
        # Nodes must not idle for ever behind a pod that never ends, nor a gang starve behind pods that are just long.
        last = ctx.last_requeue
        lasts = max(settings.patience, 2 * last.seconds if last and last.purpose is Purpose.RESERVATION else 0)
        if ctx.now >= hold.first_held + lasts:
            message = f"after {format_seconds(lasts)}, the pods that it waits for still run, and have no time limit"
            return Attempt(Released(ctx.pending.key, hold.key, message, requeue=lasts, mentions=()))
        retry = RetryOn(at=hold.first_held + lasts, repeats=True)
    due = hold.since + _REVIEW_SECONDS if ctx.state.last_freed_at > hold.since else math.inf
    if ctx.now < due:
        return Attempt(retry=retry | RetryOn(at=due))
    better, promised = _plan(ctx, request, settings.depth).decision, ctx.cache.holds.expected_start(hold)
    if isinstance(better, Held) and promised is not None:
        is_later = (better.hold.start or promised + 1) > max(promised, ctx.now)
        better = None if is_later else better
    return Attempt(better or Held(ctx.pending.key, replace(hold, since=ctx.now, began=hold.first_held)))


def _plan(ctx: CycleContext, request: PlacementRequest, depth: int) -> Attempt:
    """Hold the capacity that frees soonest, unless `depth` other reservations have what the unit could use."""
    # It will start later, so it can backfill nothing. Another queue's hold is not its to take, but costs it no turn.
    own = frozenset([ctx.hold.key] if ctx.hold else [])
    ignored = outranked_in_own_queue(ctx) | own
    if len(rivals := _rivals(ctx, request) - own) >= depth and len(rivals - outranked(ctx)) >= depth:
        return Attempt(retry=on(RESERVATION_ENDED))
    retry = on(RESERVATION_ENDED, CAPACITY_FREED, *([VICTIMS_CHANGED] if len(request.batches) > 1 else []))
    ctx.cache.holds.show(ignored)
    plan = find_victims(ctx.cache, request, ctx.quota(request, ignored), _Departures(ctx))
    if plan is None or (ctx.wants_admission and not plan.going):
        return Attempt(retry=retry)
    if not plan.going:
        return Attempt(Bind(ctx.pending.key, plan.bindings))
    # If it lacks only quota, it holds no nodes.
    places = (
        plan.bindings if plan.lacked_nodes else tuple(replace(each, node="", allotment=()) for each in plan.bindings)
    )
    start = max(ctx.now, *map(ctx.cache.holds.end, plan.going))
    hold = ctx.new_hold(
        Purpose.RESERVATION, places, awaits=places_of(plan.going), start=start if start < math.inf else None
    )
    return Attempt(Held(ctx.pending.key, hold), retry=retry)


def _rivals(ctx: CycleContext, request: PlacementRequest) -> set[str]:
    """Name the reservations of nodes that it could use, or of quota alone under a limit that it shares."""
    cache, rows, usable = ctx.cache, ctx.cache.node_cache.table.rows, ctx.cache.empty_cluster.usable(request)

    def is_rival(key: str) -> bool:
        if pins := cache.holds.pins.get(key):
            return any(usable[rows[node]] for node in pins if node in rows)
        queue_nodes = (
            queue_node
            for entry in cache.quota_cache.held[key][:1]
            for queue_node in cache.quota_cache.queue_node(entry.queue).limited
        )
        return any(queue_node in ctx.queue_node.limited for queue_node in queue_nodes)

    return set(filter(is_rival, cache.holds.windows))


class _Departures(VictimSource):
    """Pods cost the time at which they will have gone. Where that is unknown, the fewest are awaited."""

    patience = 16

    def __init__(self, ctx: CycleContext) -> None:
        super().__init__()
        self._cache = ctx.cache
        self._now = ctx.now
        self._held = ctx.hold.nodes if ctx.hold else set()

    def stream(self) -> Iterator[Pod]:
        state, running_pods, table = (
            self._cache.state,
            self._cache.quota_cache.running_pods,
            self._cache.node_cache.table,
        )
        yield from (pod for _, pod in sorted(running_pods.leaving.items()))
        yield from (state.members[key].pod for _, key in running_pods.deadlines)
        emptiest = (table.nodes[row].name for row in np.argsort(table.requested("pods"), kind="stable"))
        for nodes in (sorted(self._held), (node for node in emptiest if node not in self._held)):
            for load in filter(None, map(state.loads.get, nodes)):
                yield from (pod for pod in load.pods if self._cache.holds.end(pod) == math.inf)

    def unit(self, pod: Pod) -> VictimGroup | None:
        member, end = self._cache.state.members.get(pod.key), self._cache.holds.end(pod)
        if member is None or not member.pod.node or overdue_at(pod) <= self._now:
            return None
        if end == math.inf and (
            not member.membership or is_node_bound(pod) or any(owner.kind in _SERVICES for owner in pod.owners)
        ):
            return None
        return VictimGroup({pod.key: pod}, (max(end, self._now),), 1, pod.node not in self._held)
