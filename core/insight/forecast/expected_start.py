"""When a workload will start: the planner is run ahead, with all work ending at its time limit and none arriving."""

from typing import NamedTuple

from moorage.core.insight.context import OutOfTimeError, QueryContext
from moorage.core.insight.forecast.goal import Goal

_SECONDS = 2.0
_ASSUMING = "if no new work arrives and all work runs to its time limit"


class Forecast(NamedTuple):
    start: float | None
    # What that assumes, or why it is unknown.
    outlook: str


NEEDS_A_CHANGE = Forecast(None, "waiting alone will not start it")
_BEHIND_ENDLESS_WORK = Forecast(
    None, "it does not start when all work with a time limit has ended, and the rest has none"
)


def forecast(context: QueryContext, goal: Goal) -> Forecast:
    fork = context.fork()
    try:
        with context.planner.within(_SECONDS):
            start = next((now for now in fork.running() if goal.is_met(fork.state)), None)
    except OutOfTimeError:
        return _by_its_hold(context, goal)
    if start is not None:
        return Forecast(start, _ASSUMING)
    return _BEHIND_ENDLESS_WORK if fork.state.loads else NEEDS_A_CHANGE


def _by_its_hold(context: QueryContext, goal: Goal) -> Forecast:
    state = context.state
    keys = (key for member in goal.members(state) for key in (member.workload_key, member.pod.key))
    hold = next(filter(None, (state.holds.get(key or "") for key in keys)), None)
    if hold and (start := context.planner.expected_start(state, hold)) is not None:
        return Forecast(start, "at the latest, since room is held for it")
    return Forecast(None, "too much comes before it to work through in the time that a question has")
