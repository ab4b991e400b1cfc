"""Hands records to plugins' subscribers, each on its own thread, so that none can hold up the loop.

Folds each event at once, and makes it durable soon after: in groups, off the loop.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.control.log_writer import LogWriter
from moorage.core.counters import plugin_failures
from moorage.core.events import Event, Gap, Record, Started
from moorage.core.fold.events import advance
from moorage.core.framework.plugin import Subscriber
from moorage.core.policy import Policy
from moorage.core.ports import RecordListener
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

MOST_BEHIND = 100_000
_PARTING_SECONDS = 1.0


class Subscribers:
    def __init__(self, policy: Policy) -> None:
        self._feeds = [_Feed(plugin, subscriber) for plugin, subscriber in policy.subscribers]

    def __enter__(self) -> None:
        for feed in self._feeds:
            feed.start()

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + _PARTING_SECONDS
        for feed in self._feeds:
            feed.inbox.put(None)
        for feed in self._feeds:
            feed.join(deadline - time.monotonic())

    def publish(self, records: Sequence[Record]) -> None:
        for feed in self._feeds:
            feed.offer(records)


class _Feed(threading.Thread):
    def __init__(self, plugin: str, subscriber: Subscriber) -> None:
        super().__init__(name=f"subscriber-{plugin}", daemon=True)
        self.inbox: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._plugin = plugin
        self._subscriber = subscriber
        self._lagging = False

    def offer(self, records: Sequence[Record]) -> None:
        room = max(0, MOST_BEHIND - self.inbox.qsize())
        for record in records[:room]:
            self.inbox.put(record)
        if len(records) > room and not self._lagging:
            log.warning(
                "a subscriber lags and misses records", extra={"plugin": self._plugin, "seq": records[room].seq}
            )
        self._lagging = len(records) > room

    def run(self) -> None:
        for record in iter(self.inbox.get, None):
            try:
                self._subscriber.receive(record)
            except Exception:
                plugin_failures[self._plugin] += 1
                log.exception("a subscriber failed", extra={"plugin": self._plugin, "seq": record.seq})


# How long records that nothing waits for may gather. Losing them costs history only: a relist brings the objects back.
_LINGER_SECONDS = 0.5


class Listeners(NamedTuple):
    """Who is told of the records: at once, and when they are durable."""

    listener: RecordListener | None = None
    subscribers: Subscribers | None = None


class StateStore:
    def __init__(
        self,
        state: ClusterState,
        policy: Policy,
        log_writer: LogWriter | None,
        clock: Callable[[], float],
        listeners: Listeners | None = None,
    ) -> None:
        """With no journal, nothing is stored."""
        self.state = state
        # Set with each record, for whoever waits on the state.
        self.changed = asyncio.Event()
        self._policy = policy
        self._log_writer = log_writer
        self._clock = clock
        self._listener, self._subscribers = listeners or Listeners()
        self._being_written: Sequence[Record] = ()
        self._unwritten: list[Record] = []
        self._when_durable: list[Callable[[], None]] = []
        self._any_unwritten = asyncio.Event()
        self._urgent = asyncio.Event()
        self._closing = False
        self._job_signals: list[asyncio.Event] = []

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
        if self._listener:
            self._listener.saw(record, before, self.state)
        self._any_unwritten.set()
        self.changed.set()
        for listener in self._job_signals if self.state.jobs or before.jobs else ():
            listener.set()

    def mark_interruption(self) -> None:
        if self._log_writer and (gap := self._log_writer.take_interruption()):
            self.record(gap)

    @property
    def lag(self) -> float:
        oldest = next(chain(self._being_written, self._unwritten), None)
        return self.now() - oldest.time if oldest else 0.0

    def listen(self) -> asyncio.Event:
        """Return an event that is set now, and with each record while there are jobs."""
        self._job_signals.append(listener := asyncio.Event())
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
            recovering = (
                tasks.create_task(self._log_writer.recover(self._mark_gap, self._hurry)) if self._log_writer else None
            )
            with self._subscribers or nullcontext():
                while self._unwritten or not self._closing:
                    await self._any_unwritten.wait()
                    if not (self._urgent.is_set() or self._closing):
                        with suppress(TimeoutError):
                            async with asyncio.timeout(_LINGER_SECONDS):
                                await self._urgent.wait()
                    await self._commit()
            if recovering:
                recovering.cancel()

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
        wants_snapshot = self._log_writer and await self._log_writer.write(records)
        self._being_written = ()
        for action in actions:
            action()
        if self._subscribers:
            self._subscribers.publish(records)
        if self._log_writer and wants_snapshot:
            await self._log_writer.save(state)

    def _mark_gap(self, last_stored: int, gap: Gap) -> ClusterState:
        self.state = before = replace(self.state, seq=max(self.state.seq, last_stored + 1))
        self.record(gap)
        return before
