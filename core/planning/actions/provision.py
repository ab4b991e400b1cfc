"""Admits work on quota alone where a pool can grow to take it."""

from collections import Counter

from moorage.core.events import Bind, Held, Released
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.queue import Pool
from moorage.core.planning import messages as wording
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.reasons import OVER_LIMIT, POOL_AT_MAXIMUM, REQUEUED

_FIRST_PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 3600.0


def pools_for(ctx: CycleContext) -> list[Pool]:
    """List the scalable pools whose nodes would suit the bulk of its pods."""
    if not (scalable := ctx.cache.quota_cache.capacity.scalable):
        return []
    pod = max(ctx.request.batches, key=lambda batch: len(batch.pods)).pods[0]
    return [pool for pool in scalable if _suits(pool, pod)]


def could_ever_take(pool: Pool, ctx: CycleContext) -> bool:
    quota = ctx.quota(())
    within_limits = not quota.exceeded(quota.unused(), (*ctx.sure_region, pool.name))
    return within_limits and all(
        ctx.request.requests.get(name, 0) <= most for name, most in (pool.maximum or {}).items()
    )


def provision(ctx: CycleContext, pools: list[Pool]) -> Held | Cause:
    """Hold quota in the first pool that can take it, or say why none can."""
    if ctx.last_pause(Purpose.PROVISIONING) and (pause := ctx.pausing):
        wait = format_seconds(pause.seconds)
        return Cause(REQUEUED, f"the nodes that {ctx.pending.title} needs did not come, and it asks again after {wait}")
    causes = []
    for pool in pools:
        if (cause := obstacle_in(pool, ctx)) is None:
            places = tuple(Binding(pod.key, pod.uid, "") for pod in ctx.request.minimum())
            return Held(ctx.pending.key, ctx.new_hold(Purpose.PROVISIONING, places, pool=pool.name))
        causes.append(cause)
    return causes[0]


def start_first_pods(ctx: CycleContext) -> Bind | None:
    """Bind the pods that exist, without room for those that come later, for a workload whose pool can grow.

    An autoscaler adds nodes only for pods that exist, and the later ones are created only once these run.
    """
    request, batches, shortfall = ctx.request, list[PodClass](), Counter(ctx.request.shortfall)
    for batch in request.batches:
        existing = [pod for pod in batch.pods if not pod.expected]
        shortfall.subtract(dict.fromkeys(batch.sets, len(batch.pods) - len(existing)))
        if existing:
            batches.append(PodClass(batch.shape, batch.sets, existing))
    if not (batches and +shortfall) or shortfall == Counter(request.shortfall):
        return None
    ctx.wakes.on_room = True
    ctx.cache.holds.show(ctx.ignored)
    bindings = ctx.cache.node_finder.fit(
        PlacementRequest(batches, +shortfall, request.topology, request.anchors), ctx.quota_filter()
    )
    return ctx.bind(bindings) if bindings else None


def obstacle_in(pool: Pool, ctx: CycleContext) -> Cause | None:
    quota, quota_cache, requests = ctx.quota(ctx.ignored), ctx.cache.quota_cache, ctx.request.requests
    if limit := quota.exceeded(quota.left(), (*ctx.sure_region, pool.name)):
        return Cause(OVER_LIMIT, wording.over_limit(ctx, limit))
    for name, most in sorted((pool.maximum or {}).items()):
        used = quota_cache.taken_of((pool.name, name))
        if name in requests and used + requests[name] > most:
            size, taken, needed = (format_amount(name, amount) for amount in (most, used, requests[name]))
            figures = f"{size} {name}, of which {taken} are taken or promised, and {needed} more are needed"
            return Cause(POOL_AT_MAXIMUM, f"pool {pool.name} can grow to {figures}")
    return None


def give_up(ctx: CycleContext, hold: Hold, pool: Pool) -> Released:
    last = ctx.last_pause(Purpose.PROVISIONING)
    # A workload's pods may time out one after another, which is one failure.
    pause = _FIRST_PAUSE_SECONDS if last is None else last.seconds * (2 if last.until <= hold.since else 1)
    message = f"pool {pool.name} did not grow within {format_seconds(pool.timeout)}"
    return Released(ctx.pending.key, hold.key, message, requeue=min(pause, _LONGEST_PAUSE_SECONDS))


def _suits(pool: Pool, pod: Pod) -> bool:
    """Of a new node, only the pool's labels and taints are known. Other labels may be whatever the pod wants."""
    offered, wanted = pool.maximum or {}, cost_of(pod) if pod.share else pod.requests
    if offered.keys().isdisjoint(wanted) or any("/" in name and name not in offered for name in wanted):
        return False
    if any(taint.effect != "PreferNoSchedule" and not taint.tolerated_by(pod) for taint in pool.taints):
        return False
    return pod.node_terms is None or any(
        term.match_expressions
        and not term.match_fields
        and all(each.accepts(pool.labels[each.key]) for each in term.match_expressions if each.key in pool.labels)
        for term in pod.node_terms
    )
