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
from moorage.core.planning.cache.changes import CAPACITY_FREED, POD_ENDED, RESERVATION_ENDED, VICTIMS_CHANGED
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.preemption.search import bindings_of, find_victims
from moorage.core.planning.preemption.victims import VictimGroup, VictimSource
from moorage.core.planning.quota.holds import overdue_at
from moorage.core.planning.result import NEVER, NO_OUTCOME, Attempt, RetryOn, on

# Pods end before their limits, so other nodes may come to free sooner than the held ones.
# That is checked seldom, unless one of those nodes could take one of its pods already.
_REVIEW_SECONDS, _PROMPT_REVIEW_SECONDS = 300.0, 60.0

# The pods of these owners seldom end, and are replaced when they do, so no reservation waits for one.
_SERVICES = ("ReplicaSet", "ReplicationController", "StatefulSet")


def reserve(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Begin, renew or end the unit's reservation. A job that wants admission must have its quota to get one."""
    settings = ctx.cache.policy.tactic(Reservation)
    if settings is None or not ctx.starved:
        return Attempt(retry=RetryOn(own_timer=ctx.starves_at))
    if (assignment := ctx.flavors.closest()) is None:
        return NO_OUTCOME
    if ctx.hold and not ctx.hold_fault:
        return _review(ctx, ctx.hold, assignment.request, settings)
    if (backoff := ctx.last_requeue) and ctx.now < backoff.until:
        return Attempt(retry=RetryOn(at=backoff.until, repeats=True))
    return _plan(ctx, assignment.request, settings.depth)


def _review(ctx: CycleContext, hold: Hold, request: PlacementRequest, settings: Reservation) -> Attempt:
    """Give up a reservation that has lasted too long, or move it to nodes that now free sooner."""
    retry = NEVER
    if hold.start is None:
        # It has no expected start. It expires, so that nodes do not idle for ever behind a pod that never ends, and
        # lasts twice as long the next time, so that a gang does not starve behind pods that are just long.
        last = ctx.last_requeue
        lasts = max(settings.patience, 2 * last.seconds if last and last.purpose is Purpose.RESERVATION else 0)
        if ctx.now >= hold.first_held + lasts:
            message = f"after {format_seconds(lasts)}, the pods that it waits for still run, and have no time limit"
            return Attempt(Released(ctx.pending.key, hold.key, message, requeue=lasts, mentions=()))
        retry = RetryOn(at=hold.first_held + lasts, repeats=True)
    if ctx.state.last_freed_at <= hold.since:
        return Attempt(retry=retry | on(POD_ENDED))
    if ctx.now < (due := hold.since + _PROMPT_REVIEW_SECONDS):
        return Attempt(retry=retry | RetryOn(own_timer=due))
    if ctx.now < (due := hold.since + _REVIEW_SECONDS) and not _fits_elsewhere_in_part(ctx, hold, request):
        return Attempt(retry=retry | on(POD_ENDED) | RetryOn(own_timer=due))
    better, expected = _plan(ctx, request, settings.depth).decision, ctx.cache.holds.expected_start(hold)
    if isinstance(better, Held) and expected is not None:
        is_later = (better.hold.start or expected + 1) > max(expected, ctx.now)
        better = None if is_later else better
    return Attempt(better or Held(ctx.pending.key, replace(hold, since=ctx.now, began=hold.first_held)))


def _fits_elsewhere_in_part(ctx: CycleContext, hold: Hold, request: PlacementRequest) -> bool:
    """Say whether a node that it does not hold has the requests of one of its pods free, whatever the other holds."""
    node_cache = ctx.cache.node_cache
    ctx.cache.holds.apply_except(ctx.cache.holds.nominated)
    table, outside = node_cache.table, ctx.cache.empty_cluster.usable(request).copy()
    outside[[table.rows[node] for node in hold.nodes if node in table.rows]] = False
    for pod in request.samples():
        enough = (table.allocatable(name) - table.requested(name) >= amount for name, amount in pod.requests.items())
        if np.logical_and.reduce([outside, *enough]).any():
            return True
    return False


def _plan(ctx: CycleContext, request: PlacementRequest, depth: int) -> Attempt:
    """Hold the capacity that frees soonest, unless `depth` other reservations have what the unit could use."""
    # It starts later, so it cannot backfill. It may take only the holds of lower priorities in its own queue, but those
    # that it outranks in other queues do not count towards the depth either.
    own = frozenset([ctx.hold.key] if ctx.hold else [])
    ignored = outranked_in_own_queue(ctx) | own
    competing = _competing_reservations(ctx, request) - own
    if len(competing) >= depth and len(competing - outranked(ctx)) >= depth:
        return Attempt(retry=on(RESERVATION_ENDED))
    retry = on(RESERVATION_ENDED, CAPACITY_FREED, *([VICTIMS_CHANGED] if len(request.pod_classes) > 1 else []))
    ctx.cache.holds.apply_except(ignored)
    plan = find_victims(ctx.cache, request, ctx.quota(request, ignored), _EndingPods(ctx))
    if plan is None or (ctx.wants_admission and not plan.victims):
        return Attempt(retry=retry)
    if not plan.victims:
        return Attempt(Bind(ctx.pending.key, plan.bindings))
    places, awaits = plan.bindings, bindings_of(plan.victims)
    if not plan.lacked_nodes:
        places = tuple(replace(each, node="", allotment=()) for each in places)
    start = max(ctx.now, *map(ctx.cache.holds.end, plan.victims))
    hold = ctx.new_hold(Purpose.RESERVATION, places, awaits=awaits, start=start if start < math.inf else None)
    return Attempt(Held(ctx.pending.key, hold), retry=retry)


def _competing_reservations(ctx: CycleContext, request: PlacementRequest) -> set[str]:
    """Name the reservations of nodes that it could use, or of quota alone under a limit that it shares."""
    cache, rows, usable = ctx.cache, ctx.cache.node_cache.table.rows, ctx.cache.empty_cluster.usable(request)

    def competes(key: str) -> bool:
        if nominated := cache.holds.nominated.get(key):
            return any(usable[rows[node]] for node in nominated if node in rows)
        holder = cache.quota_cache.queue_of_hold(key)
        return holder is not None and any(each in ctx.queue_node.limited for each in holder.limited)

    return set(filter(competes, cache.holds.reservations))


class _EndingPods(VictimSource):
    """The pods that a reservation may wait for. None is evicted, and each costs the time at which it will end.

    Where that is unknown, it waits for as few as it can, and prefers the nodes that it holds already.
    """

    nodes_to_compare = 16

    def __init__(self, ctx: CycleContext) -> None:
        super().__init__()
        self._cache = ctx.cache
        self._now = ctx.now
        self._held = ctx.hold.nodes if ctx.hold else set()

    def cheapest_first(self) -> Iterator[Pod]:
        state, table = self._cache.state, self._cache.node_cache.table
        running_pods = self._cache.quota_cache.running_pods
        yield from (pod for _, pod in sorted(running_pods.terminating.items()))
        yield from (state.members[key].pod for _, key in running_pods.deadlines)
        emptiest = (table.nodes[row].name for row in np.argsort(table.requested("pods"), kind="stable"))
        for nodes in (sorted(self._held), (node for node in emptiest if node not in self._held)):
            for load in filter(None, map(state.loads.get, nodes)):
                yield from (pod for pod in load.pods if self._cache.holds.end(pod) == math.inf)

    def group_of(self, pod: Pod) -> VictimGroup | None:
        member, end = self._cache.state.members.get(pod.key), self._cache.holds.end(pod)
        if member is None or not member.pod.node or overdue_at(pod) <= self._now:
            return None
        if end == math.inf and not (member.membership and _may_end(pod)):
            return None
        return VictimGroup({pod.key: pod}, (max(end, self._now),), 1, pod.node not in self._held)


def _may_end(pod: Pod) -> bool:
    return not (is_node_bound(pod) or any(owner.kind in _SERVICES for owner in pod.owners))
