"""A waiting workload against its queues' rules: the longest time limit, each user's limits, and the budgets.

The figures only choose which changes are worth a trial. The planner has the last word.
"""

import math
from collections.abc import Iterator, Sequence

from moorage.core.fold.queues import translate
from moorage.core.framework.queues import QueueInfo
from moorage.core.insight.answers import Change
from moorage.core.insight.context import QueryContext
from moorage.core.insight.forecast.changes import Action
from moorage.core.insight.status import Status
from moorage.core.insight.targets import Target
from moorage.core.model.gpus import cost_of
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.resources import total
from moorage.core.model.usage import HOUR_UNITS
from moorage.core.model.workload import Member, MemberPhase
from moorage.core.planning.quota.budgets import HOUR, seconds_needed
from moorage.core.reasons import OVER_BUDGET, OVER_TIME_LIMIT, OVER_USER_LIMIT

REASONS = (OVER_BUDGET, OVER_TIME_LIMIT, OVER_USER_LIMIT)


class QueueRules:
    """The rules on one workload's path. It copies what it needs, since the planner's view changes with each fork."""

    def __init__(self, context: QueryContext, target: Target, status: Status) -> None:
        view = context.planner.view(context.state, context.now)
        path = next((each.path for each in view.queues() if each.spec.name == status.queue), [])
        membership = status.pending.membership if status.pending else None
        waiting = [each.pod for each in target.members if each.phase is MemberPhase.PENDING]
        first = waiting[: max(membership.minimum - len(status.placed), 1)] if membership else []
        self._need = total(map(cost_of, first))
        self.longest = path[0].spec.max_time_limit if path else None
        default = path[0].spec.default_time_limit if path else None
        self.time_limit = (membership and membership.time_limit) or default or math.inf
        # A queue inherits its longest time limit, so only the objects say which of them set one.
        declared = translate(context.state, context.policy).queues if status.cause.reason in REASONS else {}
        self._queues = [declared[each.spec.name] for each in path if each.spec.name in declared]
        self._budgets = [
            (each.spec.name, resource, hours, each.budget_used(resource), self._hours(resource, budget.period))
            for each in path
            if (budget := each.spec.budget)
            for resource, hours in sorted(budget.hours.items())
            if self._need.get(resource)
        ]
        user = membership.user if membership else ""
        limited = [each for each in path if each.spec.user_limit or each.spec.user_max_running is not None]
        self._of_user = {each.spec.name: _running(context, user, each) for each in limited if self._queues}

    @property
    def never_allow_it(self) -> bool:
        """Whether it alone is more than a whole budget or a user's whole limit."""
        return any(needed > hours for _, _, hours, _, needed in self._budgets) or any(
            queue.user_max_running == 0
            or any(self._need.get(name, 0) > most for name, most in queue.user_limit.items())
            for queue in self._queues
        )

    def covered_seconds(self) -> float:
        """Return for how long what is left of the budgets would let it run."""
        left = ((hours - used) / self._need[resource] * HOUR for _, resource, hours, used, _ in self._budgets)
        return float(min(left, default=math.inf))

    def raised(self, times: int) -> list[Change]:
        """Return the changes that lift each rule in its way, with room for so many more like it."""
        return [*self._longer(), *self._more_for_each_user(times), *self._more_hours(times)]

    def _hours(self, resource: str, period: str) -> float:
        return self._need[resource] * seconds_needed(period, self.time_limit) / HOUR

    def _longer(self) -> Iterator[Change]:
        for queue in self._queues:
            if (queue.max_time_limit or math.inf) < self.time_limit:
                value = format_seconds(self.time_limit)
                yield Change(action=Action.RAISE_MAX_TIME_LIMIT, target=queue.name, value=value)

    def _more_for_each_user(self, times: int) -> Iterator[Change]:
        for queue in self._queues:
            members = self._of_user.get(queue.name, [])
            running, held = len({each.workload_key for each in members}), total(cost_of(each.pod) for each in members)
            if queue.user_max_running is not None and running >= queue.user_max_running:
                yield Change(action=Action.RAISE_USER_MAX_RUNNING, target=queue.name, value=str(running + 1 + times))
            for name, most in sorted(queue.user_limit.items()):
                if (need := self._need.get(name, 0)) and held.get(name, 0) + need > most:
                    value = format_amount(name, held.get(name, 0) + need * (1 + times))
                    yield Change(action=Action.RAISE_USER_LIMIT, target=queue.name, resource=name, value=value)

    def _more_hours(self, times: int) -> Iterator[Change]:
        for queue, name, hours, used, needed in self._budgets:
            if used + needed > hours:
                _, unit = HOUR_UNITS.get(name, (name, 1))
                value = format_amount(name, math.ceil((used + needed * (1 + times)) / unit) * unit)
                yield Change(action=Action.RAISE_BUDGET, target=queue, resource=name, value=value)


def _running(context: QueryContext, user: str, queue: QueueInfo) -> Sequence[Member]:
    """List a user's pods that run in a queue or below it."""
    names, below = set(), [queue]
    while below:
        names.add((each := below.pop()).spec.name)
        below += each.children
    members = (context.state.members[key] for key in context.state.starts)
    return [each for each in members if (its := each.membership) and its.user == user and its.queue in names]
