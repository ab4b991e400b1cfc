"""The stage that applies a queue's rules for each workload: its longest time limit, its users' limits and its budget.

Unlike a queue's own limit, none of these is made room under by evicting. Nor does any of them stop a gang from
replacing a member, which would destroy the work of the rest.
"""

from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.resources import add, total
from moorage.core.planning.context import CycleContext
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import RetryOn, Unschedulable
from moorage.core.reasons import OVER_BUDGET, OVER_TIME_LIMIT, OVER_USER_LIMIT


def check_queue_rules(ctx: CycleContext) -> Unschedulable | None:
    if ctx.agreed_terms:
        return None
    over_user_limits = (_over_user_limit(ctx, each) for each in ctx.queue_node.by_user)
    if cause := _over_time_limit(ctx) or next(filter(None, over_user_limits), None):
        return ctx.refused(cause, stuck=True)
    if ctx.queue_node.budgeted and (shortage := ctx.budget_shortage()):
        return ctx.unschedulable(OVER_BUDGET, lambda: [shortage], RetryOn(at=shortage.until), stuck=True)
    return None


def _over_time_limit(ctx: CycleContext) -> Cause | None:
    if (most := ctx.queue_node.queue.max_time_limit) is None or ctx.time_limit <= most:
        return None
    queue = next(each.name for each in reversed(ctx.queue_node.path) if each.queue.max_time_limit == most)
    asked, allowed = format_seconds(ctx.time_limit), format_seconds(most)
    return Cause(OVER_TIME_LIMIT, f"its time limit is {asked}, and queue {queue} allows at most {allowed}")


def _over_user_limit(ctx: CycleContext, queue_node: QueueNode) -> Cause | None:
    user, queue, usage = ctx.pending.workload.user, queue_node.queue, queue_node.total
    who, running = user or "work with no known user", usage.workloads_of_user.get(user, {})
    if (most := queue.user_max_running) is not None and ctx.pending.key not in running and len(running) >= most:
        rule = f"queue {queue.name} lets each user run {most} workload(s) at once"
        return Cause(OVER_USER_LIMIT, f"{rule}, and {who} runs {len(running)}")
    held = add(usage.of_user.get(user, {}), total(each.requests for each in ctx.own_charges), times=-1)
    for resource, limit in sorted(queue.user_limit.items()):
        if (needed := ctx.request.largest.get(resource, 0)) and needed + held.get(resource, 0) > limit:
            each, has, more = (format_amount(resource, amount) for amount in (limit, held.get(resource, 0), needed))
            rule = f"queue {queue.name} lets each user hold {each} {resource}"
            return Cause(OVER_USER_LIMIT, f"{rule}; {who} holds {has}, and {more} more are needed")
    return None
