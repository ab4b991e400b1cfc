"""What a waiting unit needs, as numbers. `queue/retry_filter.py` compares those with what the cluster could offer.

The numbers may understate the need, which costs a needless retry. They must never overstate it, or the unit would wait
though it could start.
"""

from typing import NamedTuple

import numpy as np

from moorage.core.model.hold import Purpose
from moorage.core.model.resources import Resources, accrue
from moorage.core.nodes.table import Mask
from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.context import CycleContext
from moorage.core.planning.flavors import FlavorAssigner
from moorage.core.planning.placement.request import PlacementRequest, enforce_requests
from moorage.core.planning.result import Choice, Demand, Need

# A job with more assignments than this may have others that are not listed now.
_MOST_CHOICES = 16


class _Quota(NamedTuple):
    """The quota that a unit needs, and the requests by which it could be placed."""

    amounts: Resources
    placements: list[PlacementRequest]
    choices: frozenset[Choice] = frozenset()


def demand_of(ctx: CycleContext, *, most_moves: int) -> Demand | None:
    """Describe a unit that lacks only capacity, or return None if the filter could not tell when it may start."""
    cache, request = ctx.cache, ctx.request
    if ctx.hold and (ctx.hold.purpose is not Purpose.RESERVATION or ctx.wants_admission or ctx.queue_node.limited):
        return None
    if ctx.scalable_pools or cache.plugin_actions or cache.quota_cache.growing_pools or ctx.calendar.own:
        return None
    if ctx.awaits_gang_timeout or request is not ctx.all_pods or any(each.pod.nominated for each in ctx.unit.members):
        return None
    if (quota := _quota_of(ctx)) is None:
        return None
    # Any one class bounds the whole. That of the largest pods is the likeliest to be the one that does not fit.
    capacity = cache.quota_cache.capacity
    needed = ((each, count) for each in request.pod_classes if (count := request.needed_of(each)) > 0)
    sized = ((dominant_resource(each.pods[0].requests, capacity), count, each) for each, count in needed)
    if (largest := max(sized, key=lambda item: item[:2], default=None)) is None:
        return None
    (_, resource), count, pod_class = largest
    if not enforce_requests(pod_class.shape.filters):
        return None
    masks = [cache.empty_cluster.usable(each) for each in quota.placements]
    usable: Mask = np.logical_or.reduce(masks) if len(masks) > 1 else masks[0]
    if isinstance(ctx.flavors, FlavorAssigner):
        quota_resource = ctx.flavors.main_resource
    else:
        _, quota_resource = dominant_resource(quota.amounts, capacity)
    need = Need(
        queue=ctx.queue_node.name,
        priority=ctx.pending.workload.priority,
        resource=resource,
        per_pod=_rounded_down(pod_class.pods[0].requests[resource]),
        pods=count if ctx.flavors.fewest == ctx.flavors.counts else 1,
        usable=usable.tobytes(),
        uses_all=len(masks) == 1,
        quota_resource=quota_resource,
        quota=_rounded_down(quota.amounts[quota_resource]),
        resources=frozenset(quota.amounts),
        moves=bool(most_moves),
        choices=quota.choices,
    )
    since = ctx.waiting_since if ctx.weighs_evictions and ctx.might_preempt else None
    return Demand(need, quota.amounts, ctx.time_limit, ctx.starved and not ctx.hold, bool(ctx.hold), since)


def _quota_of(ctx: CycleContext) -> _Quota | None:
    """For a job that wants admission, go by its fewest pods in every assignment of flavors that it could ever get."""
    if not isinstance(ctx.flavors, FlavorAssigner):
        return _Quota(ctx.request.requests, [ctx.request])
    assignments = list(ctx.flavors.assignments(ctx.flavors.fewest))
    if not assignments or any(each.scalable for each in assignments):
        return None
    amounts: dict[str, int] = {}
    for (_, resource), amount in (assignments[0].amounts or {}).items():
        accrue(amounts, {resource: amount}, 1)
    is_plain = ctx.preemptible and ctx.flavors.fewest == ctx.flavors.counts and len(assignments) <= _MOST_CHOICES
    listed = assignments if ctx.flavors.policy.only_by_order and is_plain else []
    choices = frozenset(frozenset((each.amounts or {}).items()) for each in listed)
    return _Quota(amounts, [each.request for each in assignments], choices) if amounts else None


def _rounded_down(amount: int) -> float:
    """Keep four significant bits, so that a backlog in which every pod differs still has few distinct needs."""
    shift = max(int(amount).bit_length() - 4, 0)
    return float(int(amount) >> shift << shift) if shift else float(amount)
