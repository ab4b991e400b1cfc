"""The action `consolidate`: moves pods out of a waiting workload's way, if each of them fits elsewhere."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from moorage.core.fold.devices.needs import replacement_of
from moorage.core.framework.eviction import Consolidation, Victim
from moorage.core.framework.queueing import Claim
from moorage.core.model.admission import Ground
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding
from moorage.core.model.queue import charges
from moorage.core.model.resources import Resources, add
from moorage.core.model.workload import Member
from moorage.core.nodes.table import Mask
from moorage.core.planning.actions.preempt import decision_of, unless_futile, weigh
from moorage.core.planning.cache.changes import ANY_CHANGE
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.placement.reserved_nodes import calendar_for
from moorage.core.planning.preemption.search import Plan, VictimSearch
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.quota.usage import VictimRank
from moorage.core.planning.result import NEVER, NO_OUTCOME, Attempt, RetryOn, on
from moorage.core.reasons import UNSCHEDULABLE

_MOST_PLANS = 8


def consolidate(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Evict pods that can start again elsewhere, for a workload that has its quota and lacks only nodes."""
    if ctx.limit_reached or ctx.pending.workload.running:
        return NO_OUTCOME
    return unless_futile(ctx, attempt, _move_pods) if most_moves(ctx) and ctx.may_evict else Attempt()


def most_moves(ctx: CycleContext) -> int:
    """Return how many pods may be moved for the unit. A job that wants admission moves none."""
    if ctx.wants_admission:
        return 0
    own, settings = ctx.pending.conduct.moves, ctx.cache.policy.tactic(Consolidation)
    return (settings.most if settings else 0) if own is None else own


def _move_pods(ctx: CycleContext) -> Attempt:
    """Find victims that all fit elsewhere. Those that do not are ruled out, and the search is run again."""
    cache, table, retry = ctx.cache, ctx.cache.node_cache.table, NEVER
    cache.holds.apply_except(ctx.ignored_holds)
    for name, amount in ctx.request.requests.items():
        # Moving pods frees nothing overall, so the cluster must have enough free in total. Only what pods request is
        # checked: a GPU partition also costs quota in whole GPUs, which no node need have.
        if any(name in pod.requests for pod in ctx.request.pods()):
            free = (table.allocatable(name) - table.requested(name)).clip(0)[table.in_pool]
            if sum(free.tolist()) < amount:
                return NO_OUTCOME
    immovable: set[str] = set()
    for _ in range(_MOST_PLANS):
        movable = _MovablePods(ctx, immovable)
        with cache.node_cache.trial_removal():
            plan = VictimSearch(cache, ctx.request, ctx.quota(ctx.request, ctx.ignored_holds), movable).run()
            retry |= RetryOn(at=movable.retry_at)
            if plan is None or sum(not pod.terminating for pod in plan.victims) > most_moves(ctx):
                break
            unplaceable, contested = _unplaceable(ctx, plan)
        if not unplaceable and (objection := weigh(ctx, plan, movable.work_to_weigh())):
            return Attempt(retry=retry | RetryOn(own_timer=objection.time), notes=([objection].copy,))
        if not unplaceable:
            return Attempt(decision_of(ctx, plan, Ground.CONSOLIDATED), retry=retry)
        retry |= on(ANY_CHANGE) if contested else NEVER
        immovable.update(unplaceable)
    return Attempt(retry=retry)


def _unplaceable(ctx: CycleContext, plan: Plan) -> tuple[list[str], bool]:
    """Place the unit, and then each workload's moved pods. Name those of the first workload that have nowhere to go.

    Also say whether that is only because a waiting pod could take their new place first.
    """
    cache, moved = ctx.cache, defaultdict[str, list[Member]](list)
    for pod in plan.victims:
        if not pod.terminating and (workload := (member := cache.state.members[pod.key]).workload_key):
            moved[workload].append(replace(member, pod=replacement_of(pod, cache.state, cache.policy)))
    with cache.node_cache.trial():
        _place(ctx, ctx.request, plan.bindings)
        for workload, members in sorted(moved.items(), key=lambda item: (-len(item[1]), item[0])):
            assert members[0].membership is not None
            queue_node, membership = cache.quota_cache.queue_node(members[0].membership.queue), members[0].membership
            queues, reservations = [each.name for each in queue_node.path], cache.quota_cache.declared.reservations
            calendar = calendar_for(reservations.values(), queues, membership.time_limit or math.inf, ctx.now)
            pod_classes, topology = cache.placer.classify(members, calendar.barring), membership.topology
            shortfall = Counter(name for each in pod_classes for name in each.sets for _ in each.pods)
            anchors = cache.placer.anchors(workload, topology) if topology else ()
            request = PlacementRequest(pod_classes, shortfall, topology, anchors)
            quota = AvailableQuota(cache.quota_cache, queue_node, request, reserved=cache.holds.reservations)
            left = quota.left(cache.state.members[member.pod.key].pod for member in members)
            quota_filter = quota.node_filter(left)
            bindings = None if quota.exceeded(left) else cache.node_finder.fit(request, quota_filter)
            if bindings is None or _is_contested(ctx, bindings):
                return [member.pod.key for member in members], bindings is not None
            _place(ctx, request, bindings)
    return [], False


def _is_contested(ctx: CycleContext, bindings: tuple[Binding, ...]) -> bool:
    """Say whether a pod that already waits could take these places first. They cannot be held for moved pods."""
    cache, state = ctx.cache, ctx.cache.state
    nodes = {binding.node for binding in bindings}
    frees = [add(state.nodes[node].allocatable, state.loads.get(node, NO_USAGE).requested, times=-1) for node in nodes]
    rows = [cache.node_cache.table.rows[node] for node in nodes]
    for key, charge in cache.quota_cache.pod_charges.items():
        if "pending" not in charge.columns or charge.workload == ctx.pending.key:
            continue
        member, cause = state.members[key], state.causes.get(key)
        alone = member.membership is not None and member.membership.minimum <= 1
        fits = any(all(free.get(name, 0) >= amount for name, amount in charge.requests.items()) for free in frees)
        if fits and (cause is None or (alone and cause.reason == UNSCHEDULABLE)):
            for pod_class in cache.placer.classify([member]):
                if cache.node_finder.slots(pod_class)[rows].any():
                    return True
    return False


def _place(ctx: CycleContext, request: PlacementRequest, bindings: tuple[Binding, ...]) -> None:
    node_cache, pods = ctx.cache.node_cache, {pod.key: pod for pod in request.pods()}
    for binding in bindings:
        node_cache.place(pods[binding.pod], node_cache.table.rows[binding.node], binding.allotment)


class _MovablePods(EvictablePods):
    """The pods that may be moved: a controller will recreate them, and their queue will let them start.

    None has a higher priority than the unit.
    """

    def __init__(self, ctx: CycleContext, immovable: set[str]) -> None:
        super().__init__(ctx)
        self._priority = ctx.pending.workload.priority
        self._immovable = immovable
        self._table = ctx.cache.node_cache.table
        self._free = {name: self._table.allocatable(name) - self._table.requested(name) for name in ctx.request.most}
        self._masks: dict[tuple[tuple[str, int], ...], Mask] = {}

    def _ranked(self) -> Iterator[VictimRank]:
        return takewhile(lambda rank: rank[0] <= self._priority, self._running_pods.of_every_queue())

    def _tier(self, running: RunningPod, extra: bool) -> int | None:
        pod, queue_node, priority = running.pod, running.queue_node, running.gang.priority
        is_valid = not (queue_node.problem or queue_node.children)
        is_open = is_valid and all(each.queue.state == "Open" for each in queue_node.path)
        would_wait = queue_node.budgeted or (queue_node.queue.order == "StrictFIFO" and queue_node.total.pending)
        restartable = any(owner.controller for owner in pod.owners) and not pod.problem
        if would_wait or not (is_open and restartable) or priority > self._priority or pod.key in self._immovable:
            return None
        if self._is_better_entitled(running):
            return None
        fitting, row = self._nodes_with_free(pod.requests), self._table.rows.get(pod.node)
        # Some other node must have its requests free, unless it shares a GPU and so may move within its own node.
        return 0 if row is not None and (pod.share or np.count_nonzero(fitting) > fitting[row]) else None

    def _is_better_entitled(self, running: RunningPod) -> bool:
        """Only a guarantee may restart another queue's work that is within a guarantee of its own."""
        ctx, charge = self._ctx, self._quota_cache.pod_charges[running.key]
        if (
            running.queue_node is ctx.queue_node
            or ctx.plain_entitlement.claim(ctx.queue_node, charge.pools) > Claim.FAIR
        ):
            return False
        usage = running.queue_node.total.usage()
        used = {account: usage.get(account, 0) for account in sorted(charges(charge.requests, charge.pools))}
        return self._queues.claim(running.queue_node, used, asking=False) > Claim.FAIR

    def _cost(self, victim: Victim) -> Cost:
        return (victim.priority,)

    def _nodes_with_free(self, requests: Resources) -> Mask:
        key = tuple((name, requests.get(name, 0)) for name in self._free)
        if key not in self._masks:
            self._masks[key] = np.logical_and.reduce([self._free[name] >= amount for name, amount in key if amount])
        return self._masks[key]
