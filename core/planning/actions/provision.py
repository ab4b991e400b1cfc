"""The action `provision`: holds quota in a pool that an autoscaler can grow, and then waits for the nodes."""

from collections import Counter

from moorage.core.events import Bind, Held, Released
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding, Cause
from moorage.core.model.quantity import format_seconds
from moorage.core.model.queue import Pool
from moorage.core.planning.cache.changes import CAPACITY_FREED, VICTIMS_CHANGED
from moorage.core.planning.context import CycleContext
from moorage.core.planning.messages import Shortage
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.quota.available import Limit
from moorage.core.planning.result import NEVER, NO_OUTCOME, Attempt, RetryOn, on
from moorage.core.reasons import OVER_LIMIT

# The backoff of a workload whose nodes did not come.
_FIRST_BACKOFF_SECONDS = 60.0
_LONGEST_BACKOFF_SECONDS = 3600.0


def provision(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Hold quota in the first scalable pool that can take the unit. The autoscaler then sees its pods."""
    if not ctx.scalable_pools or ctx.limit_reached:
        return NO_OUTCOME
    retry, backoff = on(CAPACITY_FREED, VICTIMS_CHANGED), ctx.last_requeue
    if backoff and backoff.purpose is Purpose.PROVISIONING and ctx.now < backoff.until:
        return Attempt(retry=retry | RetryOn(at=backoff.until, repeats=True))
    for pool in ctx.scalable_pools:
        if not (limit_in(ctx, pool) or pool_shortage(ctx, pool)):
            places = tuple(Binding(pod.key, pod.uid, "") for pod in ctx.request.minimum())
            return Attempt(Held(ctx.pending.key, ctx.new_hold(Purpose.PROVISIONING, places, pool=pool.name)))
    return Attempt(retry=retry)


def await_nodes(ctx: CycleContext, hold: Hold, attempt: Attempt) -> Attempt:
    """Go on waiting for a pool to grow, until the unit loses its quota there or the pool's timeout passes."""
    pool = next((pool for pool in ctx.scalable_pools if pool.name == hold.pool), None)
    if pool is None or not attempt.short_of_nodes or limit_in(ctx, pool):
        return Attempt(cause=Cause(OVER_LIMIT, f"pool {hold.pool} will no longer take it"))
    retry = NEVER
    if first_pods := _first_pods(ctx.request):
        ctx.cache.holds.apply_except(ctx.ignored_holds)
        if bindings := ctx.cache.node_finder.fit(first_pods, ctx.quota_filter()):
            return Attempt(Bind(ctx.pending.key, bindings))
        retry = on(CAPACITY_FREED)
    if ctx.now >= hold.since + pool.timeout:
        return Attempt(_give_up(ctx, hold, pool))
    return Attempt(retry=retry | RetryOn(at=hold.since + pool.timeout, repeats=ctx.last_requeue is not None))


def _first_pods(request: PlacementRequest) -> PlacementRequest | None:
    """Return the part of a gang that exists already, if its other pods are created only once these run.

    An autoscaler adds nodes only for pods that exist, so these must start without capacity for the others.
    """
    pod_classes, shortfall = list[PodClass](), Counter(request.shortfall)
    for pod_class in request.pod_classes:
        existing = [pod for pod in pod_class.pods if not pod.expected]
        shortfall.subtract(dict.fromkeys(pod_class.sets, len(pod_class.pods) - len(existing)))
        if existing:
            pod_classes.append(PodClass(pod_class.shape, pod_class.sets, existing))
    if not (pod_classes and +shortfall) or shortfall == Counter(request.shortfall):
        return None
    return PlacementRequest(pod_classes, +shortfall, request.topology, request.anchors)


def _give_up(ctx: CycleContext, hold: Hold, pool: Pool) -> Released:
    """Release the hold after the pool's timeout, with a backoff that doubles at each failure."""
    last, backoff = ctx.last_requeue, _FIRST_BACKOFF_SECONDS
    if last and last.purpose is Purpose.PROVISIONING:
        # A workload's pods may time out one after another, which is one failure.
        backoff = last.seconds * (2 if last.until <= hold.since else 1)
    message = f"pool {pool.name} did not grow within {format_seconds(pool.timeout)}"
    return Released(ctx.pending.key, hold.key, message, requeue=min(backoff, _LONGEST_BACKOFF_SECONDS), mentions=())


def could_ever_take(ctx: CycleContext, pool: Pool) -> bool:
    """Say whether the unit would be within its limits, and within the pool's maximum, if nothing else ran."""
    quota, requests = ctx.quota(ctx.request, ()), ctx.request.requests
    within_limits = not quota.exceeded(quota.left_if_idle(), (*ctx.sure_region, pool.name))
    return within_limits and all(requests.get(name, 0) <= most for name, most in (pool.maximum or {}).items())


def limit_in(ctx: CycleContext, pool: Pool) -> Limit | None:
    """Return a queue's limit that the unit would break in this pool."""
    quota = ctx.quota(ctx.request, ctx.ignored_holds)
    return quota.exceeded(quota.left(), (*ctx.sure_region, pool.name))


def pool_shortage(ctx: CycleContext, pool: Pool) -> Shortage | None:
    """Return a resource in which the unit would take the pool past its maximum."""
    for resource, most in sorted((pool.maximum or {}).items()):
        left, needed = most - ctx.cache.quota_cache.taken_of((pool.name, resource)), ctx.request.requests.get(resource)
        if needed is not None and needed > left:
            return Shortage("", (pool.name, resource), most, left, needed)
    return None
