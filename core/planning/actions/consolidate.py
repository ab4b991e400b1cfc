"""The action `consolidate`: moves pods out of a waiting workload's way, if each of them fits elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from moorage.core.framework.eviction import Consolidation, Victim
from moorage.core.model.admission import Ground
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding
from moorage.core.model.resources import Resources, add
from moorage.core.model.workload import Member
from moorage.core.nodes.table import Mask
from moorage.core.planning.actions.preempt import decision_of, unless_futile
from moorage.core.planning.cache.changes import ANY_CHANGE
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.preemption.search import Plan, VictimSearch
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.quota.usage import VictimRank
from moorage.core.planning.result import NEVER, Attempt, RetryOn, on
from moorage.core.reasons import UNSCHEDULABLE

_MOST_PLANS = 8


def consolidate(ctx: CycleContext, attempt: Attempt) -> Attempt:
    if (
        ctx.wants_admission
        or ctx.limit_reached
        or ctx.pending.workload.running
        or not (_most_moves(ctx) and ctx.may_evict)
    ):
        return Attempt()
    return unless_futile(ctx, attempt, _move_pods)


def _most_moves(ctx: CycleContext) -> int:
    own, settings = ctx.pending.conduct.moves, ctx.cache.policy.tactic(Consolidation)
    return (settings.most if settings else 0) if own is None else own


def _move_pods(ctx: CycleContext) -> Attempt:
    cache, table, retry = ctx.cache, ctx.cache.node_cache.table, NEVER
    cache.holds.show(ctx.ignored_holds)
    for name, amount in ctx.request.requests.items():
        # Moving frees nothing in all. What a partition of a device costs in whole devices, no node need have.
        if any(name in pod.requests for pod in ctx.request.pods()):
            free = (table.allocatable(name) - table.requested(name)).clip(0)[table.in_pool]
            if sum(free.tolist()) < amount:
                return Attempt()
    immovable: set[str] = set()
    for _ in range(_MOST_PLANS):
        movables = _Movables(ctx, immovable)
        with cache.node_cache.trial_removal():
            plan = VictimSearch(cache, ctx.request, ctx.quota(ctx.request, ctx.ignored_holds), movables).run()
            retry |= RetryOn(at=movables.retry_at)
            if plan is None or sum(not pod.terminating for pod in plan.going) > _most_moves(ctx):
                break
            homeless, coveted = _homeless(ctx, plan)
        if not homeless:
            return Attempt(decision_of(ctx, plan, Ground.CONSOLIDATED), retry=retry)
        retry |= on(ANY_CHANGE) if coveted else NEVER
        immovable.update(homeless)
    return Attempt(retry=retry)


def _homeless(ctx: CycleContext, plan: Plan) -> tuple[list[str], bool]:
    """Place the unit, and then each workload's moved pods. Name those of the first workload that have nowhere to go.

    Also say whether that is only because a waiting pod could take their new place first.
    """
    cache, moved = ctx.cache, defaultdict[str, list[Member]](list)
    for pod in plan.going:
        if not pod.terminating and (workload := (member := cache.state.members[pod.key]).workload_key):
            moved[workload].append(replace(member, pod=replace(pod, node="", allotted=())))
    with cache.node_cache.trial():
        _settle(ctx, ctx.request, plan.bindings)
        for workload, members in sorted(moved.items(), key=lambda item: (-len(item[1]), item[0])):
            assert members[0].membership is not None
            batches, topology = cache.placer.batches(members), members[0].membership.topology
            everyone = Counter(name for batch in batches for name in batch.sets for _ in batch.pods)
            request = PlacementRequest(batches, everyone, topology, cache.placer.anchors(workload) if topology else ())
            quota = AvailableQuota(
                cache.quota_cache,
                cache.quota_cache.queue_node(members[0].membership.queue),
                request,
                (),
                cache.holds.windows,
            )
            left = quota.left(cache.state.members[member.pod.key].pod for member in members)
            quota_filter = quota.node_filter(left)
            bindings = None if quota.exceeded(left) else cache.node_finder.fit(request, quota_filter)
            if bindings is None or _is_coveted(ctx, bindings):
                return [member.pod.key for member in members], bindings is not None
            _settle(ctx, request, bindings)
    return [], False


def _is_coveted(ctx: CycleContext, bindings: tuple[Binding, ...]) -> bool:
    """Say whether some pod that already waits could take this room first, since it cannot be held."""
    cache, state = ctx.cache, ctx.cache.state
    nodes = {binding.node for binding in bindings}
    spaces = [add(state.nodes[node].allocatable, state.loads.get(node, NO_USAGE).requested, times=-1) for node in nodes]
    rows = [cache.node_cache.table.rows[node] for node in nodes]
    for key, entry in cache.quota_cache.pods.items():
        if "pending" not in entry.columns or entry.workload == ctx.pending.key:
            continue
        member, told = state.members[key], state.causes.get(key)
        alone = member.membership is not None and member.membership.minimum <= 1
        fits = any(all(space.get(name, 0) >= amount for name, amount in entry.requests.items()) for space in spaces)
        if fits and (told is None or (alone and told.reason == UNSCHEDULABLE)):
            for batch in cache.placer.batches([member]):
                if cache.node_finder.slots(batch)[rows].any():
                    return True
    return False


def _settle(ctx: CycleContext, request: PlacementRequest, bindings: tuple[Binding, ...]) -> None:
    node_cache, pods = ctx.cache.node_cache, {pod.key: pod for pod in request.pods()}
    for binding in bindings:
        node_cache.place(pods[binding.pod], node_cache.table.rows[binding.node], binding.allotment)


class _Movables(EvictablePods):
    """Pods that something will start again, in a queue that will admit them, of no higher priority than the asker."""

    def __init__(self, ctx: CycleContext, immovable: set[str]) -> None:
        super().__init__(ctx)
        self._priority = ctx.pending.workload.priority
        self._immovable = immovable
        self._table = ctx.cache.node_cache.table
        self._free = {name: self._table.allocatable(name) - self._table.requested(name) for name in ctx.request.most}
        self._roomy: dict[tuple[tuple[str, int], ...], Mask] = {}

    def _places(self) -> Iterator[VictimRank]:
        return takewhile(lambda place: place[0] <= self._priority, self._quota_cache.running_pods.of_every_queue())

    def _standing(self, tenant: RunningPod, extra: bool) -> int | None:
        pod, queue_node, priority = tenant.pod, tenant.queue_node, tenant.gang.priority
        welcome = not (queue_node.problem or queue_node.children) and all(
            each.queue.state == "Open" for each in queue_node.path
        )
        queued = queue_node.queue.order == "StrictFIFO" and bool(queue_node.total.pending)
        restartable = any(owner.controller for owner in pod.owners) and not pod.problem
        if queued or not (welcome and restartable) or priority > self._priority or pod.key in self._immovable:
            return None
        roomy, row = self._with_room_for(pod.requests), self._table.rows.get(pod.node)
        # A share may move to another device of its own node.
        return 0 if row is not None and (pod.share or np.count_nonzero(roomy) > roomy[row]) else None

    def _cost(self, victim: Victim) -> Cost:
        return (victim.priority,)

    def _with_room_for(self, requests: Resources) -> Mask:
        key = tuple((name, requests.get(name, 0)) for name in self._free)
        if key not in self._roomy:
            self._roomy[key] = np.logical_and.reduce([self._free[name] >= amount for name, amount in key if amount])
        return self._roomy[key]
