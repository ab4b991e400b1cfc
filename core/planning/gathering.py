"""Starts the time in which a gang must gather."""

from moorage.core.events import Staged
from moorage.core.model.stage import Step
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.quota.available import AvailableQuota


def begin(ctx: CycleContext) -> Staged | None:
    """It begins once there is room for any member, and for one gang of a queue at a time: as if that took the room."""
    if not ctx.untimed:
        return None
    cache = ctx.cache
    ctx.wakes.on_room = True
    ctx.wakes.queues.add(ctx.queue_node.name)
    whole = ctx.quota(())
    if cache.deadlines.is_anybody_gathering(ctx.queue_node.name) or whole.exceeded(whole.unused()):
        return None
    cache.holds.show(ctx.ignored)
    for batch in ctx.request.batches:
        one = PlacementRequest([PodClass(batch.shape, batch.sets, batch.pods[:1])], {})
        quota = AvailableQuota(cache.quota_cache, ctx.queue_node, one, ctx.ignored)
        if not quota.exceeded(quota.left()) and cache.node_finder.fit(one, None):
            return Staged(ctx.pending.key, Step.GATHERING)
    return None
