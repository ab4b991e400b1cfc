"""The current `ClusterState`, and the only way to change it: by recording an event."""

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

# How many records a subscriber may be behind, and how long all have to finish at a shutdown.
MOST_BEHIND = 100_000
_SHUTDOWN_SECONDS = 1.0
# How long records that nothing waits for may gather. Losing them costs history only: a relist brings the objects back.
_LINGER_SECONDS = 0.5


class Listeners(NamedTuple):
    """Who is told of the records: `listener` at once, and the plugins' `subscribers` once they are durable."""

    listener: RecordListener | None = None
    subscribers: "Subscribers | None" = None


class StateStore:
    """Folds each event into `state` at once, and commits the records to the log in groups, off the event loop.

    Whoever acts on a decision waits for `when_durable`. `changed` is set with each record, for the planning loop, and
    `jobs_changed` too while there are jobs, for the job reconciler. With no `log_writer`, nothing is stored.
    """

    def __init__(
        self,
        state: ClusterState,
        policy: Policy,
        log_writer: LogWriter | None,
        clock: Callable[[], float],
        listeners: Listeners | None = None,
    ) -> None:
        self.state = state
        self.changed = asyncio.Event()
        self.jobs_changed = asyncio.Event()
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

    def now(self) -> float:
        """Return the time for a new record. It never runs backwards, even if the clock does."""
        return max(self._clock(), self.state.time)

    def record(self, event: Event, *, at: float | None = None) -> None:
        self._append(*advance(self.state, event, self.now() if at is None else at, self._policy))

    async def begin(self, started: Started) -> None:
        """Make the first record, while nothing else can. It rebuilds every index, so it is folded off the loop."""
        self._append(*await asyncio.to_thread(advance, self.state, started, self.now(), self._policy))

    def _append(self, state: ClusterState, record: Record) -> None:
        before, self.state = self.state, state
        self._unwritten.append(record)
        if self._listener:
            self._listener.saw(record, before, self.state)
        self._any_unwritten.set()
        self.changed.set()
        if self.state.jobs or before.jobs:
            self.jobs_changed.set()

    def mark_interruption(self) -> None:
        """Record a `Gap` if the log's last writer did not end in good order."""
        if self._log_writer and (gap := self._log_writer.take_interruption()):
            self.record(gap)

    @property
    def lag(self) -> float:
        """The age in seconds of the oldest record that is not yet durable."""
        oldest = next(chain(self._being_written, self._unwritten), None)
        return self.now() - oldest.time if oldest else 0.0

    def preview(self, events: Iterable[Event]) -> ClusterState:
        """Return what the state would be after these events, and log nothing."""
        state = self.state
        for event in events:
            state, _ = advance(state, event, state.time, self._policy)
        return state

    def when_durable(self, action: Callable[[], None]) -> None:
        """Call back, in turn, once all that has been recorded so far is durable, or is known to be lost."""
        self._when_durable.append(action)
        self._flush_soon()

    async def run(self) -> None:
        """Write until `close` is called and nothing is left."""
        async with asyncio.TaskGroup() as tasks:
            writer = self._log_writer
            recovering = tasks.create_task(writer.recover(self._mark_gap, self._flush_soon)) if writer else None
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
        self._flush_soon()

    def _flush_soon(self) -> None:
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
        """Record a `Gap`, numbered after all that the log has. Return the state before it, to save as a snapshot."""
        self.state = before = replace(self.state, seq=max(self.state.seq, last_stored + 1))
        self.record(gap)
        return before


class Subscribers:
    """Hands records to the plugins' subscribers, each on its own thread, so that none can hold up the event loop."""

    def __init__(self, policy: Policy) -> None:
        self._threads = [_SubscriberThread(plugin, subscriber) for plugin, subscriber in policy.subscribers]

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for thread in self._threads:
            thread.inbox.put(None)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def publish(self, records: Sequence[Record]) -> None:
        for thread in self._threads:
            thread.offer(records)


class _SubscriberThread(threading.Thread):
    """One subscriber's thread and queue. Records that do not fit in the queue are dropped."""

    def __init__(self, plugin: str, subscriber: Subscriber) -> None:
        super().__init__(name=f"subscriber-{plugin}", daemon=True)
        self.inbox: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._plugin = plugin
        self._subscriber = subscriber
        self._lagging = False

    def offer(self, records: Sequence[Record]) -> None:
        free = max(0, MOST_BEHIND - self.inbox.qsize())
        for record in records[:free]:
            self.inbox.put(record)
        if len(records) > free and not self._lagging:
            facts = {"plugin": self._plugin, "seq": records[free].seq}
            log.warning("a subscriber lags and misses records", extra=facts)
        self._lagging = len(records) > free

    def run(self) -> None:
        for record in iter(self.inbox.get, None):
            try:
                self._subscriber.receive(record)
            except Exception:
                plugin_failures[self._plugin] += 1
                log.exception("a subscriber failed", extra={"plugin": self._plugin, "seq": record.seq})
