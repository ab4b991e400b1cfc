"""Folds each event at once, and makes it durable soon after: in groups, off the loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.control.journal import Journal
from moorage.core.control.subscribers import Subscribers
from moorage.core.events import Event, Gap, Record, Started
from moorage.core.fold.events import advance
from moorage.core.policy import Policy
from moorage.core.ports import RecordListener
from moorage.core.state.cluster import ClusterState

# How long records that nothing waits for may gather. Losing them costs history only: a relist brings the objects back.
_LINGER_SECONDS = 0.5


class Audience(NamedTuple):
    """Who is told of the records: at once, and when they are durable."""

    witness: RecordListener | None = None
    subscribers: Subscribers | None = None


class Recorder:
    def __init__(
        self,
        state: ClusterState,
        policy: Policy,
        journal: Journal | None,
        clock: Callable[[], float],
        audience: Audience | None = None,
    ) -> None:
        """With no journal, nothing is stored."""
        self.state = state
        # Set with each record, for whoever waits on the state.
        self.changed = asyncio.Event()
        self._policy = policy
        self._journal = journal
        self._clock = clock
        self._witness, self._subscribers = audience or Audience()
        self._being_written: Sequence[Record] = ()
        self._unwritten: list[Record] = []
        self._when_durable: list[Callable[[], None]] = []
        self._any_unwritten = asyncio.Event()
        self._urgent = asyncio.Event()
        self._closing = False
        self._listeners: list[asyncio.Event] = []

    def now(self) -> float:
        """The log's time never runs backwards, even if the clock does."""
        return max(self._clock(), self.state.time)

    def record(self, event: Event, *, at: float | None = None) -> None:
        self._note(*advance(self.state, event, self.now() if at is None else at, self._policy))

    async def begin(self, started: Started) -> None:
        """Make the first record, while nothing else can. It rebuilds every index, so it is folded off the loop."""
        self._note(*await asyncio.to_thread(advance, self.state, started, self.now(), self._policy))

    def _note(self, state: ClusterState, record: Record) -> None:
        before, self.state = self.state, state
        self._unwritten.append(record)
        if self._witness:
            self._witness.saw(record, before, self.state)
        self._any_unwritten.set()
        self.changed.set()
        for listener in self._listeners if self.state.jobs or before.jobs else ():
            listener.set()

    def mark_interruption(self) -> None:
        if self._journal and (gap := self._journal.take_interruption()):
            self.record(gap)

    @property
    def lag(self) -> float:
        oldest = next(chain(self._being_written, self._unwritten), None)
        return self.now() - oldest.time if oldest else 0.0

    def listen(self) -> asyncio.Event:
        """Return an event that is set now, and with each record while there are jobs."""
        self._listeners.append(listener := asyncio.Event())
        listener.set()
        return listener

    def preview(self, events: Iterable[Event]) -> ClusterState:
        """Return what the state would be after these events, and log nothing."""
        state = self.state
        for event in events:
            state, _ = advance(state, event, state.time, self._policy)
        return state

    def when_durable(self, action: Callable[[], None]) -> None:
        """Call back, in turn, once all that has been recorded so far is durable, or is known to be lost."""
        self._when_durable.append(action)
        self._hurry()

    async def run(self) -> None:
        """Write until `close` is called and nothing is left."""
        async with asyncio.TaskGroup() as tasks:
            mending = tasks.create_task(self._journal.mend(self._mark_gap, self._hurry)) if self._journal else None
            with self._subscribers or nullcontext():
                while self._unwritten or not self._closing:
                    await self._any_unwritten.wait()
                    if not (self._urgent.is_set() or self._closing):
                        with suppress(TimeoutError):
                            async with asyncio.timeout(_LINGER_SECONDS):
                                await self._urgent.wait()
                    await self._commit()
            if mending:
                mending.cancel()

    def close(self) -> None:
        self._closing = True
        self._hurry()

    def _hurry(self) -> None:
        self._any_unwritten.set()
        self._urgent.set()

    async def _commit(self) -> None:
        records, actions, state = self._unwritten, self._when_durable, self.state
        self._unwritten, self._when_durable = [], []
        self._any_unwritten.clear()
        self._urgent.clear()
        self._being_written = records
        wants_snapshot = self._journal and await self._journal.write(records)
        self._being_written = ()
        for action in actions:
            action()
        if self._subscribers:
            self._subscribers.publish(records)
        if self._journal and wants_snapshot:
            await self._journal.save(state)

    def _mark_gap(self, last_stored: int, gap: Gap) -> ClusterState:
        self.state = before = replace(self.state, seq=max(self.state.seq, last_stored + 1))
        self.record(gap)
        return before
