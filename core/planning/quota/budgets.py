"""What is left of each queue's budget of resource-hours.

A running pod counts for all the time that it may still run, in this period and in the next, so that work is never
started on hours that are promised already. So does one that waits for its victims or for new nodes. One with no time
limit may run for the whole of every period. So a balance changes only with an event or with the period.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from moorage.core.fold.usage import day_records, recorded_through, run_of
from moorage.core.model.hold import Purpose, is_held_by
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.usage import DAY, Period, Run, day_of, unpack
from moorage.core.model.workload import Member
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.messages import OverBudget
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.tree import MOST_LEVELS, QueueNode
from moorage.core.policy import Policy
from moorage.core.state.cluster import ENDED_RUN, ClusterState

HOUR = 3600
_HOLD = "hold"
_LONGEST = {"Day": DAY, "Week": 7 * DAY, "Month": 31 * DAY}

# Whole resource-seconds by queue and resource. They are integers, so that the order of adding them does not matter.
_Amounts = dict[tuple[QueueNode, str], int]


class _Part(NamedTuple):
    """What one run takes of the budgets: in this period, in the next, and in every one since it has no end."""

    spent: _Amounts
    carried: _Amounts
    endless: _Amounts


def seconds_needed(period: str, time_limit: float) -> float:
    """Return for how long a budget must cover work that is to start. With no time limit, that is a whole period."""
    return _LONGEST[period] if time_limit == math.inf else time_limit


def period_at(name: str, time: float) -> Period:
    """Return the Day, Week or Month of the UTC calendar. A week begins on Monday."""
    day = datetime.fromtimestamp(day_of(time), UTC)
    if name == "Month":
        first = day.replace(day=1)
        return Period(first.timestamp(), (first + timedelta(days=32)).replace(day=1).timestamp())
    first, days = (day - timedelta(days=day.weekday()), 7) if name == "Week" else (day, 1)
    return Period(first.timestamp(), first.timestamp() + days * DAY)


class Budgets:
    """The balances of the queues that have budgets, kept in step with the state. With none it costs nothing."""

    def __init__(self, quota_cache: QuotaCache, policy: Policy) -> None:
        self._quota_cache = quota_cache
        self._policy = policy
        self._periods: dict[QueueNode, Period] = {}
        self._parts: dict[tuple[str, str], _Part] = {}
        self._total = _Part({}, {}, {})
        self._through = self._metered_since = -math.inf

    @property
    def next_change(self) -> float:
        """When time alone next changes a balance."""
        return min((period.until for period in self._periods.values()), default=math.inf)

    def catch_up(self, state: ClusterState, changes: Changes, now: float) -> None:
        budgeted = self._quota_cache.tree.budgeted
        if not (budgeted or self._periods):
            return
        pods, runs, holds = changes.pods, changes.ended_runs, changes.holds
        moved = state.metered_since != self._metered_since
        moved |= any(not period.since <= now < period.until for period in self._periods.values())
        if moved or changes.tree_rebuilt or changes.usage_recorded or "" in runs:
            self._metered_since = state.metered_since
            self._periods = {each: period_at(each.queue.budget.period, now) for each in budgeted if each.queue.budget}
            self._start_from_records(state)
            pods, runs, holds = set(state.starts), set(state.ended_runs), set(state.holds)
            changes.budgets.update(each.name for each in budgeted)
        for key in pods:
            self._replace(("", key), self._of_running(key, state), changes)
        for key in runs:
            self._replace((ENDED_RUN, key), self._of(run) if (run := state.ended_runs.get(key)) else None, changes)
        for key in holds:
            self._replace((_HOLD, key), self._of_hold(key, state), changes)

    def used(self, queue_node: QueueNode, resource: str) -> float:
        """Return the hours of this period that are spent, or promised to running work."""
        return self._total.spent.get((queue_node, resource), 0) / HOUR

    def period(self, queue_node: QueueNode) -> Period:
        return self._periods[queue_node]

    def shortage(self, queue_node: QueueNode, requests: Resources, seconds: float, hold: str) -> OverBudget | None:
        """Find the budget on the queue's path that would not cover these requests, and keeps them waiting longest.

        The hours of their own `hold` are theirs. They may start at the very end of the period, so the next one must
        cover them too.
        """
        found, own = [], self._parts.get((_HOLD, hold), _Part({}, {}, {}))
        for each in queue_node.budgeted:
            assert each.queue.budget is not None
            period = each.queue.budget.period
            for resource, hours in each.queue.budget.hours.items():
                needed, account = requests.get(resource, 0) * seconds_needed(period, seconds) / HOUR, (each, resource)
                spent, carried, endless = (
                    (total.get(account, 0) - its.get(account, 0)) / HOUR
                    for total, its in zip(self._total, own, strict=True)
                )
                if needed and needed > (left := hours - max(spent, carried)) + 1e-9:
                    until = self._periods[each].until if needed + endless <= hours else math.inf
                    figures = hours, max(left, 0), needed
                    found.append(OverBudget(until, each.name, period, resource, *figures, seconds == math.inf))
        return max(found, default=None)

    def _start_from_records(self, state: ClusterState) -> None:
        self._parts, self._total = {}, _Part({}, {}, {})
        self._through = recorded_through(state, self._policy)
        earliest = min((period.since for period in self._periods.values()), default=math.inf)
        for record in (each for each in day_records(state) if each.since >= earliest):
            for consumer, seconds in unpack(record.totals) or ():
                for each, resource in self._accounts(consumer.queue, record.parents):
                    if record.since >= self._periods[each].since:
                        accrue(self._total.spent, {(each, resource): round(seconds.get(resource, 0))}, 1)

    def _accounts(self, queue: str, parents: Mapping[str, str]) -> Iterator[tuple[QueueNode, str]]:
        """Yield each budget that a queue's usage counts in. A deleted queue's counts where its parent's does."""
        queue_nodes = self._quota_cache.tree.queue_nodes
        for _ in range(MOST_LEVELS):
            if (queue in queue_nodes and queue_nodes[queue].declared) or queue not in parents:
                break
            queue = parents[queue]
        for each in queue_nodes[queue].budgeted if queue in queue_nodes else ():
            yield from ((each, resource) for resource in (each.queue.budget.hours if each.queue.budget else ()))

    def _of_running(self, key: str, state: ClusterState) -> _Part | None:
        if (start := state.starts.get(key)) is None or (member := state.members[key]).membership is None:
            return None
        # A limit that was shortened could be restored.
        limit = terms.time_limit if (terms := state.start_terms.get(key)) else self._time_limit_of(member)
        return self._of(run_of(member, start, start + (limit or math.inf)))

    def _of_hold(self, key: str, state: ClusterState) -> _Part | None:
        if (hold := state.holds.get(key)) is None or hold.purpose is Purpose.RESERVATION:
            return None
        part, members = _Part({}, {}, {}), ((place, state.members.get(place.pod)) for place in hold.places)
        for member in (member for place, member in members if member and is_held_by(hold, place, member)):
            limit, run = self._time_limit_of(member) or math.inf, run_of(member, 0, 0)
            for each, resource in self._accounts(run.consumer.queue, {}):
                amount = round(run.resources.get(resource, 0) * seconds_needed(_period_of(each), limit))
                for amounts in (part.spent, part.carried):
                    accrue(amounts, {(each, resource): amount}, 1)
        return part

    def _time_limit_of(self, member: Member) -> float | None:
        assert member.membership is not None
        default = self._quota_cache.queue_node(member.membership.queue).queue.default_time_limit
        return member.membership.time_limit or default

    def _of(self, run: Run) -> _Part:
        part = _Part({}, {}, {})
        for each, resource in self._accounts(run.consumer.queue, {}):
            (since, until), longest = self._periods[each], _LONGEST[_period_of(each)]
            amount = run.resources.get(resource, 0)
            part.spent[each, resource] = round(amount * run.seconds_within(max(since, self._through), until))
            part.carried[each, resource] = round(amount * run.seconds_within(until, until + longest))
            part.endless[each, resource] = round(amount * longest) if run.end == math.inf else 0
        return part

    def _replace(self, key: tuple[str, str], new: _Part | None, changes: Changes) -> None:
        old = self._parts.pop(key, None)
        if new:
            self._parts[key] = new
        for part, times in ((old, -1), (new, 1)) if old != new else ():
            if part:
                for total, amounts in zip(self._total, part, strict=True):
                    accrue(total, amounts, times)
                changes.budgets.update(each.name for each, _ in part.spent)


def _period_of(queue_node: QueueNode) -> str:
    assert queue_node.queue.budget is not None
    return queue_node.queue.budget.period
