"""Holds, for a starved workload, the room that frees soonest."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from moorage.core.events import Bind, Decision, Held, Released
from moorage.core.framework.eviction import Reservation
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Pod, is_node_bound
from moorage.core.model.quantity import format_seconds
from moorage.core.planning.actions.preempt import outranked, outranked_at_home, places_of
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.search import VictimSearch
from moorage.core.planning.preemption.victims import VictimGroup, VictimSource
from moorage.core.planning.quota.holds import overdue_at

# Pods end before their limits, so other nodes may come to free sooner than the held ones.
_REVIEW_SECONDS = 60.0

# Their pods are replaced when they end, and seldom do.
_SERVICES = ("ReplicaSet", "ReplicationController", "StatefulSet")


def starve(ctx: CycleContext, *, sound: bool) -> Decision | None:
    """Begin, renew or end its reservation, if it is time. `sound` says that the one that it has still serves."""
    hold, reservation = ctx.hold if sound else None, ctx.cache.policy.tactic(Reservation)
    if reservation is None or not ctx.starved:
        ctx.wakes.starves_at = ctx.starves_at
        return None
    if hold is None:
        return None if ctx.pausing else reserve(ctx, reservation.depth)
    if released := give_up(ctx, hold, reservation.patience):
        return released
    if ctx.now < (review := review_at(ctx, hold)):
        ctx.wakes.by(review)
        return None
    better, promised = reserve(ctx, reservation.depth), ctx.cache.holds.expected_start(hold)
    if (
        isinstance(better, Held)
        and promised is not None
        and (better.hold.start or promised + 1) > max(promised, ctx.now)
    ):
        better = None
    return better or Held(ctx.pending.key, replace(hold, since=ctx.now, began=hold.first_held))


def review_at(ctx: CycleContext, hold: Hold) -> float:
    return hold.since + _REVIEW_SECONDS if ctx.cache.state.last_freed_at > hold.since else math.inf


def give_up(ctx: CycleContext, hold: Hold, patience: float) -> Released | None:
    """Nodes must not idle for ever behind a pod that never ends, nor a gang starve behind pods that are merely long."""
    if hold.start is not None:
        return None
    last = ctx.last_pause(Purpose.RESERVATION)
    lasts = max(patience, 2 * last.seconds if last else 0)
    if ctx.now < hold.first_held + lasts:
        ctx.wakes.by(hold.first_held + lasts, repeats=True)
        return None
    message = f"after {format_seconds(lasts)}, the pods that it waits for still run, and have no time limit"
    return Released(ctx.pending.key, hold.key, message, requeue=lasts)


def reserve(ctx: CycleContext, depth: int) -> Bind | Held | None:
    cache, wakes = ctx.cache, ctx.wakes
    # It will start later, so it can backfill nothing. Another queue's hold is not its to take, but costs it no turn.
    own = frozenset([ctx.hold.key] if ctx.hold else [])
    ignored = outranked_at_home(ctx) | own
    wakes.on_unreserved = True
    if len(rivals := _rivals(ctx) - own) >= depth and len(rivals - outranked(ctx)) >= depth:
        return None
    wakes.on_room, wakes.on_victims = True, wakes.on_victims or len(ctx.request.batches) > 1
    cache.holds.show(ignored)
    with cache.node_cache.trial_removal():
        clearing = VictimSearch(
            cache.node_finder, cache.empty_cluster, ctx.request, ctx.quota(ignored), _Departures(ctx)
        )
        plan = clearing.run()
    if plan is None:
        return None
    if not plan.going:
        return ctx.bind(plan.bindings)
    places = (
        plan.bindings
        if clearing.lacked_nodes
        else tuple(replace(each, node="", allotment=()) for each in plan.bindings)
    )
    start = max(ctx.now, *map(cache.holds.end, plan.going))
    return Held(
        ctx.pending.key,
        ctx.new_hold(Purpose.RESERVATION, places, places_of(plan.going), start if start < math.inf else None),
    )


def _rivals(ctx: CycleContext) -> set[str]:
    """Name the reservations of nodes that it could use, or of quota alone under a limit that it shares."""
    cache, rows, usable = ctx.cache, ctx.cache.node_cache.table.rows, ctx.cache.empty_cluster.usable(ctx.request)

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
