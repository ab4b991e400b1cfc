"""What one question is answered from: a state, a time, a planner, and what the asker may see."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moorage.core.events import Decision, Record
from moorage.core.insight.answers import Moment
from moorage.core.model.quantity import timestamp
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.simulation.fork import Fork
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import Visibility

_SLOWEST = 3


class OutOfTimeError(Exception):
    pass


class PacedPlanner(Planner):
    """It gives up between two steps, or two records of a fork, where its memo is sound."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.policy = policy
        self._deadlines = math.inf, math.inf

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """The seconds are of CPU, since a busy machine leaves this process little of that."""
        self._deadlines = time.process_time() + seconds, time.monotonic() + _SLOWEST * seconds
        try:
            yield
        finally:
            self._deadlines = math.inf, math.inf

    def step(self, state: ClusterState, now: float) -> Decision | None:
        self._check()
        return super().step(state, now)

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        self._check()

    def _check(self) -> None:
        if time.process_time() > self._deadlines[0] or time.monotonic() > self._deadlines[1]:
            raise OutOfTimeError


@dataclass(frozen=True)
class QueryContext:
    state: ClusterState
    now: float
    planner: PacedPlanner
    visibility: Visibility

    @property
    def policy(self) -> Policy:
        return self.planner.policy

    @property
    def moment(self) -> Moment:
        return Moment(seq=self.state.seq, time=timestamp(self.now), cursor=cursor_of(self.state.seq, self.state.time))

    def fork(self, state: ClusterState | None = None) -> Fork:
        fork = Fork(state or self.state, self.policy, self.planner, self.now, punctual=True)
        fork.witness = self.planner
        return fork


def cursor_of(seq: int, time: float) -> str:
    """The time tells one log's record from another's."""
    return f"{seq}-{round(time * 1e6)}"
