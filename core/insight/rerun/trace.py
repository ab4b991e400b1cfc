"""What a log says would have happened under any policy: its causes, without the consequences of its decisions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moorage.core.events import Deleted, Observed
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod
from moorage.core.state.cluster import ClusterState


@dataclass(eq=False, kw_only=True)
class Work:
    # When its latest run began, if it has had one.
    started: float | None = None
    # Of the run that reached its end. Without one it runs until its time limit, if it has any.
    runtime: float | None = None
    # By when they began, how long the runs lasted that evictions cut short.
    interrupted: dict[float, float] = field(default_factory=dict)
    # Its time limit ended it.
    hit_time_limit: bool = False
    # When its owner took it back while it waited.
    withdrawn: float | None = None

    @property
    def unknown(self) -> bool:
        return self.runtime is None and not self.hit_time_limit

    def left(self, done: float) -> float | None:
        """Say how long it has to go once earlier runs have lasted so long."""
        if self.runtime is None or self.runtime >= max(self.interrupted.values(), default=0.0):
            return self.runtime
        # Its last run was not its longest, so it must have kept its progress.
        return max(self.runtime + sum(self.interrupted.values()) - done, 0.0)


class DependentPod(NamedTuple):
    """A pod that an operator made so many seconds after another had started or ended."""

    delay: float
    traced: "TracedPod"


@dataclass(eq=False)
class TracedPod(Work):
    """A pod as it first came, standing also for those that replaced it after evictions."""

    pod: Pod
    succeeded: bool = False
    # When it was cleaned up after its end.
    deleted: float | None = None
    after_start: list[DependentPod] = field(default_factory=list)
    after_end: list[DependentPod] = field(default_factory=list)


@dataclass(eq=False)
class TracedJob(Work):
    """A job that gets pods only once it is admitted."""

    key: str
    object: Object[Any]


class Cleanup(NamedTuple):
    """The deletion of a job or a group, which must wait until its work has ended."""

    deletion: Deleted


TraceEvent = Observed | Deleted | Cleanup | TracedPod | TracedJob


@dataclass
class Trace:
    state: ClusterState
    since: float
    until: float
    # The work that the first state has, and all that came later, in order.
    inherited: list[TracedPod | TracedJob] = field(default_factory=list)
    events: list[tuple[float, TraceEvent]] = field(default_factory=list)
    # All of it, followers too.
    work: list[TracedPod | TracedJob] = field(default_factory=list)
    # The periods that the log lacks.
    gaps: list[tuple[float, float]] = field(default_factory=list)
    # How long each victim took to leave.
    graces: list[float] = field(default_factory=list)
