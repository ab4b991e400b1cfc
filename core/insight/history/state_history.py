"""The cluster's state at any point of a log."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

from moorage.core.events import Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.questions import RefusedError
from moorage.core.model.quantity import timestamp
from moorage.core.policy import Policy
from moorage.core.ports import EventSource
from moorage.core.replay import PolicyFor, Replay, Until
from moorage.core.state.cluster import ClusterState

T = TypeVar("T")

# A generator that returns its result, and yields wherever it may be paused for other questions.
LongRead = Generator[None, None, T]

_MOST_REMEMBERED = 24
_REMEMBER_EVERY = 2000
_RECORDS_AT_ONCE = 300
_SEARCHED_AT_ONCE = 20_000


class SearchableLog(EventSource, Protocol):
    """A log that can also be searched as text, which is far quicker than folding it."""

    def search(self, texts: Collection[str], after: int, last: int) -> list[Record]:
        """List the records in this range whose JSON contains any of the texts."""

    def gaps(self) -> list[Record]:
        """List the `Gap` records."""


class LoggedState(NamedTuple):
    """A state, with the policy that was in force."""

    state: ClusterState
    policy: Policy


class StateHistory:
    """Follows a log's present state, and rebuilds past ones, of which it caches a few. It is an `EventSource`.

    It may be read only while it is `opened`, but a `LongRead` may continue in a later opening. `generation` rises when
    the log turns out to be another one, as after the first was set aside.
    """

    def __init__(self, open_log: Callable[[], AbstractContextManager[SearchableLog]], policy_for: PolicyFor) -> None:
        self._open_log = open_log
        self.policy_for = policy_for
        self._store: SearchableLog
        self._following = Replay(self, self.policy_for)
        self._remembered: OrderedDict[int, LoggedState] = OrderedDict()
        self.generation = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the log and catch up with it. Left open, it would keep its writer from reusing freed space."""
        with self._open_log() as self._store:
            state = self._following.state
            if state.seq and not self.has(state.seq, state.time):
                self._following, self.generation = Replay(self, self.policy_for), self.generation + 1
                self._remembered.clear()
            for _ in self._following.steps(math.inf):
                pass
            yield

    @property
    def present(self) -> LoggedState:
        return LoggedState(self._following.state, self._following.policy)

    @property
    def beginning(self) -> tuple[int, float]:
        """The sequence number and time of the oldest state that is kept. Before the first record, that is empty."""
        first = next(self._store.records(after=0), None)
        return (0, first.time) if first and first.seq == 1 else next(iter(self.checkpoints()), (0, 0.0))

    @property
    def oldest(self) -> float:
        return self.beginning[1]

    def has(self, seq: int, time: float) -> bool:
        """Say whether this log, as far as it is kept, had this record at this time."""
        known = [(each.seq, each.time) for each in self._store.search([""], seq - 1, seq)] or self.checkpoints()
        return any(its_seq == seq and abs(its_time - time) < 1e-5 for its_seq, its_time in known)

    def require(self, time: float) -> None:
        """Refuse a time that is older than the log."""
        if time < self.oldest - 1e-3:
            raise RefusedError(HTTPStatus.GONE, f"the log goes back only to {timestamp(self.oldest)}")

    def seq_before(self, time: float) -> int:
        """Return the sequence number of the last snapshot before this time, or 0."""
        return max((seq for seq, saved in self.checkpoints() if saved < time), default=0)

    def remember(self, past: LoggedState) -> None:
        self._remembered[past.state.seq] = past
        self._remembered.move_to_end(past.state.seq)
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.popitem(last=False)

    def past(self, until: Until) -> LongRead[LoggedState]:
        """Rebuild a past state, from the nearest cached state or snapshot."""
        present = self.present
        if until.covers(present.state.seq, present.state.time):
            return present
        replay = Replay(self, self.policy_for, until)
        earlier = (each for each in self._remembered.values() if until.covers(each.state.seq, each.state.time))
        if nearest := max(earlier, key=lambda each: each.state.seq, default=None):
            replay.state, replay.policy = nearest
        for record, _, after in replay.steps(math.inf):
            if record.seq % _REMEMBER_EVERY == 0:
                self.remember(LoggedState(after, replay.policy))
            yield
        self.remember(found := LoggedState(replay.state, replay.policy))
        return found

    def ranges(self, after: int) -> Iterator[tuple[int, int]]:
        """Divide what follows this record into ranges that are quick to search."""
        first, last = next(self._store.records(after), None), self.present.state.seq
        starts = range(first.seq - 1, last, _SEARCHED_AT_ONCE) if first else ()
        return ((start, min(start + _SEARCHED_AT_ONCE, last)) for start in starts)

    def search(self, texts: Collection[str], after: int, last: int) -> list[Record]:
        return self._store.search(texts, after, last)

    def gaps(self) -> list[Record]:
        return self._store.gaps()

    def checkpoints(self) -> list[tuple[int, float]]:
        return self._store.checkpoints()

    def snapshot(self, seq: int) -> Snapshot:
        return self._store.snapshot(seq)

    def records(self, after: int) -> Iterator[Record]:
        """Read in batches, so that a paused read holds no cursor of a store that has since been closed."""
        size = 1
        while batch := list(islice(self._store.records(after), size)):
            yield from batch
            after, size = batch[-1].seq, _RECORDS_AT_ONCE
