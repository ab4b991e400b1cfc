"""What one question is answered from: a state, a time, a planner, and what the asker may see."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moorage.core.events import Decision, Record
from moorage.core.insight.answers import Moment
from moorage.core.insight.dialects import InstalledDialects
from moorage.core.model.quantity import timestamp
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.simulation.fork import Fork
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import Visibility

# Starts a timer of so many seconds, and returns a function that says whether it has expired.
StartTimer = Callable[[float], Callable[[], bool]]


class OutOfTimeError(Exception):
    """A question has used up its time for planning."""


class DeadlinePlanner(Planner):
    """A planner with a time limit.

    It raises `OutOfTimeError` only between two steps, or two records of a fork, where its caches are consistent.
    """

    def __init__(self, policy: Policy, start_timer: StartTimer) -> None:
        super().__init__(policy)
        self.policy = policy
        self.start_timer = start_timer
        self._expired: Callable[[], bool] | None = None

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Limit all the planning in this block to so many seconds."""
        self._expired = self.start_timer(seconds)
        try:
            yield
        finally:
            self._expired = None

    def step(self, state: ClusterState, now: float) -> Decision | None:
        self._check()
        return super().step(state, now)

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        self._check()

    def _check(self) -> None:
        if self._expired and self._expired():
            raise OutOfTimeError


@dataclass(frozen=True)
class QueryContext:
    """The moment that a question is about, and the means to answer it."""

    state: ClusterState
    now: float
    planner: DeadlinePlanner
    visibility: Visibility
    dialects: InstalledDialects

    @property
    def policy(self) -> Policy:
        return self.planner.policy

    @property
    def moment(self) -> Moment:
        return Moment(seq=self.state.seq, time=timestamp(self.now), cursor=cursor_of(self.state.seq, self.state.time))

    def fork(self) -> Fork:
        """Start a simulation from this moment, under the planner's time limit."""
        fork = Fork(self.state, self.policy, self.planner, self.now, punctual=True)
        fork.listener = self.planner
        return fork


def cursor_of(seq: int, time: float) -> str:
    """Name a record for the API. The time tells one log's record from another's."""
    return f"{seq}-{round(time * 1e6)}"
