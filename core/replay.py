"""Folds the log again: to resume from it, to see a past state, or to check its decisions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage.core.errors import MoorageError
from moorage.core.events import PLANNER_VERSION, Decision, Evict, PolicyRecord, Record, Released, Started, Wait
from moorage.core.fold.events import apply
from moorage.core.fold.snapshot import Snapshot, audit
from moorage.core.model.quantity import timestamp
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.ports import EventSource
from moorage.core.state.cluster import ClusterState

PolicyFor = Callable[[PolicyRecord], Policy]

# Folding up to so many records is cheaper than restoring a snapshot.
_CHEAPER_THAN_A_SNAPSHOT = 20_000


@dataclass(frozen=True)
class Until:
    """A point in the log: the last record with at most this sequence number and time."""

    seq: float = float("inf")
    time: float = float("inf")

    def covers(self, seq: int, time: float) -> bool:
        return seq <= self.seq and time <= self.time


@dataclass(frozen=True)
class Mismatch:
    """A logged decision, what the planner decides now in its place, and the version of the planner that logged it."""

    record: Record
    replanned: Decision | None
    planner_version: int


@dataclass
class Verification:
    """What `replay --verify` found.

    `mismatches` are decisions of this planner version that it does not make again, and `unsound_indexes` are indexes
    of the last state that differ from a rebuild. Both are faults. `version_differences` are decisions that differ too,
    but that another version made, so they are not.
    """

    decisions: int = 0
    mismatches: list[Mismatch] = field(default_factory=list)
    unsound_indexes: list[str] = field(default_factory=list)
    version_differences: list[Mismatch] = field(default_factory=list)
    planner_version: int = PLANNER_VERSION


class Replay:
    """Folds a log into `state`, up to `until`. `policy_for` builds each policy that the log names."""

    def __init__(self, store: EventSource, policy_for: PolicyFor, until: Until = Until()) -> None:
        self._store = store
        self._policy_for = policy_for
        self._until = until
        self.state = ClusterState()
        self.policy = policy_for(self.state.policy)

    def run(self) -> ClusterState:
        """Fold from the last snapshot that `until` allows."""
        for record in self._records(start=self._starts()[-1]):
            self._fold(record)
        return self.state

    def catch_up(self) -> None:
        """Fold what has been written since, or from the last snapshot if some of that is gone."""
        following = next(self._store.records(after=self.state.seq), None)
        if self.state.seq and (following is None or following.seq == self.state.seq + 1):
            for record in self._records(start=0):
                self._fold(record)
        if not self.state.seq or self.state.seq < max((seq for seq, _ in self._store.checkpoints()), default=0):
            self.run()

    def steps(self, since: float) -> Iterator[tuple[Record, ClusterState, ClusterState]]:
        """Yield each record with the states before and after it, from the last snapshot by `since`, or else the first.

        It goes on from the state that it has, unless that snapshot spares it much folding.
        """
        starts, times = self._starts(), dict(self._store.checkpoints())
        start = max((seq for seq in starts if times.get(seq, 0) <= since), default=starts[0])
        goes_on = self.state.seq >= max(starts[0], start - _CHEAPER_THAN_A_SNAPSHOT, 1)
        for record in self._records(start=0 if goes_on else start):
            before = self.state
            yield record, before, self._fold(record)

    def verify(self) -> Verification:
        """Fold all the history that is kept, and plan each decision again from the state before it."""
        result, planner, planned_under = Verification(), None, None
        for record in self._records(start=self._starts()[0]):
            before = self.state
            self._fold(record)
            if not isinstance(logged := record.event, Decision):
                continue
            if planner is None or planned_under is not self.policy:
                planner, planned_under = Planner(self.policy), self.policy
            if isinstance(logged, Wait) and logged.review:
                replanned: Decision | None = planner.review(before, record.time, logged.pods[0])
            else:
                replanned = planner.decide(before, record.time)
            result.decisions += 1
            if replanned != _with_mentions_of(replanned, logged):
                version = before.policy.planner_version
                found = result.mismatches if version == PLANNER_VERSION else result.version_differences
                found.append(Mismatch(record, replanned, version))
        result.unsound_indexes = audit(self.state, self.policy)
        return result

    def _starts(self) -> list[int]:
        """List the sequence numbers that a fold can start from. 0 is the empty state."""
        checkpoints = self._store.checkpoints()
        first = next(self._store.records(after=0), None)
        whole = first.seq == 1 if first else not checkpoints
        starts = [0] * whole + [seq for seq, time in checkpoints if self._until.covers(seq, time)]
        if not starts and checkpoints:
            seq, time = checkpoints[0]
            raise MoorageError(f"the log goes back only to record {seq}, at {timestamp(time)}")
        return starts or [0]

    def _records(self, start: int) -> Iterator[Record]:
        """Yield the records to fold, from the snapshot numbered `start` or, given 0, from the present state."""
        if start:
            self._restore(self._store.snapshot(start))
        for record in self._store.records(after=self.state.seq):
            if not self._until.covers(record.seq, record.time):
                return
            if record.seq != self.state.seq + 1:
                self._cross_gap(record.seq)
            if isinstance(record.event, Started):
                self._change_policy(record.event.policy)
            yield record

    def _fold(self, record: Record) -> ClusterState:
        self.state = apply(self.state, self.policy.typed_record(record), self.policy)
        return self.state

    def _cross_gap(self, next_seq: int) -> None:
        """Skip missing records by restoring the snapshot that the writer saved at the end of the gap."""
        if all(seq != next_seq - 1 for seq, _ in self._store.checkpoints()):
            raise MoorageError(f"the log lacks record {self.state.seq + 1}")
        self._restore(self._store.snapshot(next_seq - 1))

    def _change_policy(self, record: PolicyRecord) -> None:
        before, self.policy = self.policy, self._policy_for(record)
        if self.policy is not before:
            # Bodies and slices take their types from the plugins in force.
            self.state = Snapshot.of(self.state).restore(self.policy)

    def _restore(self, snapshot: Snapshot) -> None:
        self.policy = self._policy_for(snapshot.policy)
        self.state = snapshot.restore(self.policy)


def _with_mentions_of(replanned: Decision | None, logged: Decision) -> Decision:
    """Return a decision of an old log, which lists no mentions, in a form that can equal the replanned one."""
    if isinstance(logged, Wait | Evict | Released) and logged.mentions is None:
        return replace(logged, mentions=getattr(replanned, "mentions", None))
    return logged
