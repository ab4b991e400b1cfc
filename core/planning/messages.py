"""The messages of waits that involve limits and holds."""

from collections.abc import Callable

from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.quota.available import Limit
from moorage.core.planning.unit import title_of

_MOST_NAMES = 3


def lack_of_nodes(ctx: CycleContext, failure: NoFit) -> str:
    """Held room is the cause only if it would fit there. Otherwise the nodes are described without their holds."""
    cache, ignored = ctx.cache, ctx.ignored
    if held := held_for_others(ctx, ctx.place):
        return held
    if cache.quota_cache.held.keys() - ignored:
        placed = ctx.place(ignored := frozenset(cache.quota_cache.held))
        failure = placed if isinstance(placed, NoFit) else failure
    cache.holds.show(ignored)
    quota = ctx.quota(ignored)
    message = cache.placer.message(ctx.pending, ctx.request, failure, quota.quota_filter(quota.left()))
    later = sum(pod.expected for pod in ctx.request.pods())
    if not later or ctx.pending.begun or ctx.pending.admission or cache.quota_cache.capacity.scalable:
        return message
    return (
        f"{message.rstrip('.')}. \n{later} of its pods are created only later, so an autoscaler adds no node for them "
        "unless a Pool with scaling lets the first ones start."
    )


def held_for_others(ctx: CycleContext, place: Callable[[frozenset[str]], tuple[Binding, ...] | NoFit | None]) -> str:
    """Return nothing unless it would fit but for holds. `place` is given those to ignore."""
    held, pins = ctx.cache.quota_cache.held, ctx.cache.holds.pins
    if not ((binding := held.keys() - ctx.ignored) and isinstance(placed := place(frozenset(held)), tuple)):
        return ""
    nodes = {each.node for each in placed}
    there = [key for key in binding if not nodes.isdisjoint(pins.get(key, ()))]
    return f"the room that it would fit is held for {_holders(ctx, there or list(binding))}"


def barred(message: Callable[[], str]) -> str:
    return f"{message().rstrip('.')}. \nIt has traded places with other work too often, so for now it evicts nobody."


def over_limit(ctx: CycleContext, limit: Limit) -> str:
    """As with nodes, holds are named only where they are the cause."""
    held = ctx.cache.quota_cache.held
    quota = ctx.quota(held)
    left, wanted = quota.left()[limit], ctx.request.requests.get(limit.account[1], 0)
    holders = [key for key in held.keys() - ctx.ignored if quota.counts(held[key], [limit])]
    if holders and wanted <= left:
        return f"{limit}, and what is left of that is held for {_holders(ctx, holders)}"
    taken, needed = (format_amount(limit.account[1], amount) for amount in (limit.amount - left, wanted))
    return f"{limit}, of which {taken} are taken, and {needed} more are needed"


def preempting(ctx: CycleContext, hold: Hold) -> str:
    leaving = len(ctx.cache.holds.awaited(hold))
    return f"{ctx.pending.title} waits for {leaving} pod(s) to leave the room that it has been given"


def with_hold(ctx: CycleContext, hold: Hold, message: str) -> str:
    if hold.purpose is Purpose.PREEMPTION:
        return message
    if hold.purpose is Purpose.PROVISIONING:
        return f"{message.rstrip('.')}. \nIt is admitted on quota, and waits for pool {hold.pool} to grow."
    what, when = f"Room on {len(hold.nodes)} node(s)" if hold.nodes else "Quota", _when(ctx, hold)
    if not (when or ctx.pending.shortfall):
        return message
    return (
        f"{message.rstrip('.')}. \n{what} is held for it{when or ', but not all that it waits for has a time limit'}."
    )


def _holders(ctx: CycleContext, keys: list[str]) -> str:
    state = ctx.cache.state
    holds = {state.holds[key].workload: state.holds[key] for key in sorted(keys)}
    named = [
        title_of(state.workloads[key].workload()) + _when(ctx, hold)
        for key, hold in holds.items()
        if key in state.workloads
    ]
    more = f" and {len(named) - _MOST_NAMES} more" if len(named) > _MOST_NAMES else ""
    return "; ".join(named[:_MOST_NAMES]) + more


def _when(ctx: CycleContext, hold: Hold) -> str:
    start = ctx.cache.holds.expected_start(hold)
    return "" if start is None else f", expected to start by {timestamp(start, 'seconds')}"
