"""The planner: the next decision is a pure function of a state and a time.

A Planner object holds only a memo. A new one and one that has run for months decide the same.
"""

from collections.abc import Iterator

from moorage.core.errors import PluginError
from moorage.core.events import Bind, Decision, Record, Wait
from moorage.core.fold import advance
from moorage.core.model.pod import Cause
from moorage.core.model.workload import Standing
from moorage.core.planning.agenda import Agenda
from moorage.core.planning.attempt import Attempts
from moorage.core.planning.candidates import Candidate
from moorage.core.planning.failure import Failure
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.memo import Memo
from moorage.core.policy import Policy
from moorage.core.state import ClusterState


class Planner:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._memo = Memo(policy.pool)
        self._attempts = Attempts(self._memo, policy)
        self._agenda = Agenda(policy)
        self._now: float | None = None
        # Rises with each change that could alter a waiting pod's message.
        self.revision = 0

    def plan(self, state: ClusterState, now: float) -> Iterator[tuple[ClusterState, Record]]:
        """Decide until nothing more can happen, yielding each decision's record and the state after it."""
        while decision := self.decide(state, now):
            state, record = advance(state, decision, now, self._policy)
            yield state, record

    def decide(self, state: ClusterState, now: float) -> Decision | None:
        """Return the next decision, or None at rest."""
        while self.up_next(state, now):
            if decision := self.step(state, now):
                return decision
        return None

    def up_next(self, state: ClusterState, now: float) -> str | None:
        """Name the workload that `step` would try, or return None at rest."""
        self._catch_up(state, now)
        candidate = self._agenda.first()
        return candidate.need.key if candidate else None

    def step(self, state: ClusterState, now: float) -> Decision | None:
        """Try one workload. If it waits for the reason that it was already given, there is nothing to decide."""
        self._catch_up(state, now)
        candidate = self._agenda.first()
        if candidate is None:
            return None
        result = self._attempts.attempt(candidate)
        if not isinstance(result, Failure):
            return Bind(candidate.need.key, result)
        told = ((member.pod.key, state.causes.get(member.pod.key)) for member in candidate.members)
        if untold := tuple(pod for pod, cause in told if cause is None or cause.reason != result.reason):
            return Wait(candidate.need.key, untold, result.reason, self._attempts.message(candidate, result))
        self._agenda.park(candidate, result)
        return None

    @property
    def next_timer(self) -> float | None:
        """When the last state given will be worth planning again even if nothing changes."""
        return self._agenda.next_expiry

    def waiting(self, state: ClusterState, now: float) -> list[str]:
        """Name a pod of each parked candidate, for `review`."""
        self._catch_up(state, now)
        return sorted(candidate.members[0].pod.key for candidate in self._agenda.parked())

    def review(self, state: ClusterState, now: float, pod: str) -> Wait | None:
        """Reword the wait of this pod and those that wait with it, if the cluster has moved on since it was worded."""
        candidate = self._candidate_of(state, now, pod)
        if candidate is None or not isinstance(failure := self._attempts.attempt(candidate), Failure):
            return None
        cause = Cause(failure.reason, self._attempts.message(candidate, failure))
        stale = tuple(member.pod.key for member in candidate.members if state.causes.get(member.pod.key) != cause)
        return Wait(candidate.need.key, stale, cause.reason, cause.message, review=True) if stale else None

    def fit_errors(self, state: ClusterState, now: float, pod: str) -> FitErrors | None:
        """Say node by node why a pod, or the member that its gang is stuck on, does not fit."""
        candidate = self._candidate_of(state, now, pod)
        try:
            return self._attempts.fit_errors(candidate) if candidate else None
        except PluginError as error:
            return FitErrors({}, str(error))

    def _candidate_of(self, state: ClusterState, now: float, pod: str) -> Candidate | None:
        self._catch_up(state, now)
        member = state.members.get(pod)
        if member is None or member.workload_key is None or member.standing is not Standing.PENDING:
            return None
        return self._agenda.candidate_of(member.workload_key, pod)

    def _catch_up(self, state: ClusterState, now: float) -> None:
        if state is self._memo.state and now == self._now:
            return
        self._now = now
        changes = self._memo.catch_up(state)
        self.revision += bool(changes.affect_placement or changes.workloads)
        self._attempts.catch_up(changes)
        self._agenda.catch_up(state, changes, now)
