"""Whether and when a workload starts in a fork. A forecast assumes that all work ends at its time limit, and none
arrives.
"""

from typing import NamedTuple

from moorage.core.insight.context import OutOfTimeError, QueryContext
from moorage.core.insight.targets import LONE_POD, Target, key_of, target_of
from moorage.core.model.hold import Purpose
from moorage.core.model.workload import Member
from moorage.core.simulation.fork import Fork
from moorage.core.state.cluster import ClusterState

# Victims take their grace period to leave, and their going may have to be followed by others'.
LEAVING_SECONDS = 90.0


class Goal(NamedTuple):
    """The test of whether a workload has started in a fork.

    It is met when a pod of `workload`, or the one `pod` if that is set, gets a node and is not among the uids already
    `placed`. Admission counts too, since it places expected pods. The growth of an elastic job starts when the job
    that it `adds_to` has quota for more pods than the `granted`.
    """

    workload: str
    pod: str
    placed: frozenset[str]
    adds_to: str = ""
    granted: int = 0

    @classmethod
    def of(cls, target: Target, state: ClusterState) -> "Goal":
        if target.job_state and (job := target.job_state.resolved.id).is_growth:
            return cls(target.key, "", frozenset(), job.of_whole.key, _granted(job.of_whole.key, state))
        waiting = next((each for each in target.members if not (each.pod.node or each.pod.finished)), None)
        alone = waiting and (target.ref.kind == LONE_POD or key_of(waiting) != target.key)
        workload = key_of(waiting) if waiting else target.key
        goal = cls(workload, waiting.pod.key if waiting and alone else "", frozenset())
        return goal._replace(placed=frozenset(each.pod.uid for each in goal.members(state) if each.pod.node))

    def members(self, state: ClusterState) -> list[Member]:
        if self.pod:
            return list(filter(None, [state.members.get(self.pod)]))
        return target.members if (target := target_of(self.workload, state)) else []

    def is_met(self, state: ClusterState) -> bool:
        if self.adds_to:
            return _granted(self.adds_to, state) > self.granted
        pods = (member.pod for member in self.members(state))
        return any(pod.node and not pod.terminating and pod.uid not in self.placed for pod in pods)

    def is_met_now(self, fork: Fork) -> bool:
        """Say whether it starts at once in this fork. It may wait for its own victims to leave, but for nothing
        else.
        """
        fork.settle()
        if not self.is_met(fork.state) and self.is_preempting(fork.state):
            return any(self.is_met(fork.state) for _ in fork.running(until=fork.now + LEAVING_SECONDS))
        return self.is_met(fork.state)

    def is_preempting(self, state: ClusterState) -> bool:
        holds = (hold for hold in state.holds.values() if hold.purpose is Purpose.PREEMPTION)
        held = {place.pod for hold in holds for place in hold.places}
        return bool(held) and any(member.pod.key in held for member in self.members(state))


def _granted(job: str, state: ClusterState) -> int:
    return sum(grant.count for grant in state.jobs[job].overrides.grants.values()) if job in state.jobs else 0


_SECONDS = 2.0
_ASSUMING = "if no new work arrives and all work runs to its time limit"


class Forecast(NamedTuple):
    """An expected start. `outlook` says what it assumes, or why it is unknown."""

    start: float | None
    outlook: str


NEEDS_A_CHANGE = Forecast(None, "waiting alone will not start it")
_BEHIND_ENDLESS_WORK = "it does not start when all work with a time limit has ended, and the rest has none"


def forecast(context: QueryContext, goal: Goal) -> Forecast:
    fork = context.fork()
    try:
        with context.planner.within(_SECONDS):
            start = next((now for now in fork.running() if goal.is_met(fork.state)), None)
    except OutOfTimeError:
        return _by_its_hold(context, goal)
    if start is not None:
        return Forecast(start, _ASSUMING)
    return Forecast(None, _BEHIND_ENDLESS_WORK) if fork.state.loads else NEEDS_A_CHANGE


def _by_its_hold(context: QueryContext, goal: Goal) -> Forecast:
    """Fall back on the start that the workload's reservation expects, when the fork has run out of time."""
    state = context.state
    keys = (key for member in goal.members(state) for key in (member.workload_key, member.pod.key))
    hold = next(filter(None, (state.holds.get(key or "") for key in keys)), None)
    if hold and (start := context.planner.expected_start(state, hold)) is not None:
        return Forecast(start, "at the latest, since room is held for it")
    return Forecast(None, "too much comes before it to work through in the time that a question has")
