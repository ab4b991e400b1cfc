"""Writes the event log through an `EventStore`, in such a way that a failing store costs only history."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from moorage.core.errors import MoorageError
from moorage.core.events import Gap, Record, Stopped
from moorage.core.fold.snapshot import Snapshot
from moorage.core.policy import Policy
from moorage.core.ports import EventStore, LogCopier, LogError, Term, UnreadableLogError
from moorage.core.replay import Replay
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

T = TypeVar("T")

# Decisions wait this long for a disk or a database that does not answer.
_APPEND_SECONDS, _SAVE_SECONDS, _TAKEOVER_SECONDS = 5.0, 60.0, 3.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0
_FOLLOW_SECONDS = 1.0


class LogWriter:
    """Wraps the `EventStore` so that scheduling goes on while that fails or hangs.

    A failure sets `_broken` and opens a `_gap`, in which records are dropped. `recover` ends it by saving a snapshot,
    numbered `_recovered_at`. Later records wait in `_backlog` meanwhile, and the gap lasts until its own record is
    stored.

    All calls of the store share one thread, because one that timed out is still using it.

    `writes` counts its appends and snapshots. A `LogCopier` sets `copy_is_behind` while it has much left to fetch.
    """

    def __init__(self, storage: EventStore, policy: Policy) -> None:
        self.shared = storage.shared
        self.logs_set_aside = self.writes = 0
        self.copy_is_behind = False
        self._copier: LogCopier | None = None
        self._written = asyncio.Event()
        self.storage = storage
        self._policy = policy
        self._thread = ThreadPoolExecutor(1, "log-writer")
        self._term = Term()
        self._replay: Replay | None = None
        self._last_read: ClusterState | None = None
        self._interruption: Gap | None = None
        self._unreachable: Exception | None = None
        self._gap: Gap | None = None
        self._broken = asyncio.Event()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._backlog: list[Record] | None = None
        self._recovered_at = 0

    @property
    def failing(self) -> bool:
        return self._gap is not None or self._unreachable is not None

    def copy_with(self, copier: LogCopier) -> None:
        """Make the log a shared one: a standby no longer writes its own records, and the copier brings the leader's."""
        self._copier, self.shared = copier, True

    async def open(self, term: Term) -> ClusterState | None:
        """Become the log's writer, and return its last state.

        If that fails, there is a gap until `recover` ends it, and the state is the last that was read, if any was.
        """
        self._term, self._gap, self._backlog, self._recovered_at = term, None, None, 0
        self._broken.clear()
        try:
            if self._unreachable:
                raise self._unreachable
            resume = partial(self._or_set_aside, self._resume)
            state, self._interruption = await self._in_thread(resume, _TAKEOVER_SECONDS if self._last_read else None)
        except (LogError, TimeoutError) as error:
            self._fail(error)
            return self._last_read
        finally:
            self._replay = self._last_read = self._unreachable = None
        return state

    def take_interruption(self) -> Gap | None:
        """Return, once, the gap that the log's last writer left by not ending in good order."""
        gap, self._interruption = self._interruption, None
        return gap

    async def follow(self) -> None:
        """Keep up with what the leader writes to a shared log, so that `open` has little left to read."""
        async with asyncio.TaskGroup() as tasks:
            if self._copier:
                tasks.create_task(self._copier.run())
            await self._keep_reading()

    async def hand_over(self) -> None:
        """Give the standbys a moment to get the last records, if they copy the log."""
        if self._copier:
            await self._copier.hand_over()

    async def call_store(self, action: Callable[[], T]) -> T:
        """Run a copier's call of the store, in turn with the others."""
        return await self._in_thread(action)

    async def set_aside(self, action: Callable[[], str], why: str) -> None:
        """Run a copier's call that takes records out of the log and says where it keeps them, and forget their fold."""

        def run() -> None:
            self._replay = None
            log.warning("history is set aside", extra={"keptAs": action(), "detail": why})
            self.logs_set_aside += 1

        await self._in_thread(run)

    async def writes_again(self, writes: int, seconds: float) -> bool:
        """Wait up to so many seconds for `writes` to pass this count, and say whether it has."""
        if self.writes == writes:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._written.wait()
        return self.writes != writes

    async def _keep_reading(self) -> None:
        self._gap, self._replay, unreadable = None, None, False
        while True:
            try:
                # To fold a copy as it arrives would take far longer than to start from its last snapshot.
                if not self.copy_is_behind:
                    self._last_read = await self._in_thread(self._read)
                self._unreachable, unreadable = None, False
            except UnreadableLogError:
                # The leader may just have dropped what was being read, or be newer. Only a leader sets a log aside.
                self._replay = self._unreachable = None
                await asyncio.sleep(_LONGEST_RETRY_SECONDS * unreadable)
                unreadable = True
            except LogError as error:
                if self._unreachable is None:
                    log.warning("the log cannot be read", extra={"error": str(error)})
                self._unreachable = error
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def write(self, records: Sequence[Record]) -> bool:
        """Append records, and return once they are durable or lost. Say whether a snapshot is due."""
        fresh = [record for record in records if record.seq > self._recovered_at] if self._recovered_at else records
        if self._broken.is_set():
            if self._backlog is not None:
                self._backlog += fresh
            return False
        fresh, self._backlog = [*(self._backlog or ()), *fresh], None
        try:
            due = await self._in_thread(lambda: self._append(fresh), _APPEND_SECONDS)
        except Exception as error:  # noqa: BLE001 - not even a record that cannot be encoded may stop scheduling
            self._fail(error)
            return False
        if fresh:
            self._count_write()
        if self._gap and fresh:
            log.info("the log is written again", extra={"seq": self._recovered_at})
            self._gap, self._recovered_at, self._retry_seconds = None, 0, _FIRST_RETRY_SECONDS
        return due

    async def save(self, state: ClusterState) -> bool:
        """Store a snapshot, and say whether that worked."""
        try:
            await self._in_thread(lambda: self.storage.save(Snapshot.of(state)), _SAVE_SECONDS)
        except Exception as error:  # noqa: BLE001 - as above
            self._fail(error)
            return False
        self._count_write()
        return True

    async def recover(self, mark: Callable[[int, Gap], ClusterState], flush: Callable[[], None]) -> None:
        """End each gap as soon as the store allows, until cancelled.

        `mark` is given the log's last number. It records the gap with a later one, and returns the state before that.
        """
        while True:
            await self._broken.wait()
            await asyncio.sleep(self._retry_seconds)
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            try:
                last = await self._in_thread(lambda: self._or_set_aside(lambda: self.storage.claim(self._term)))
            except LogError as error:
                self._fail(error)
                continue
            assert self._gap is not None
            before = mark(last, self._gap)
            self._backlog, self._recovered_at = [], before.seq
            if await self.save(before):
                self._broken.clear()
                flush()

    def _count_write(self) -> None:
        self.writes += 1
        self._written.set()
        self._written = asyncio.Event()

    def _fail(self, error: Exception) -> None:
        message = str(error) or "the store did not answer in time"
        if self._gap is None:
            log.error("the log cannot be written; scheduling goes on, and history is lost", extra={"error": message})
            self._gap = Gap(time.time(), message)
        self._backlog = None
        self._broken.set()

    async def _in_thread(self, action: Callable[[], T], seconds: float | None = None) -> T:
        """Call the store, and raise TimeoutError if it has not answered in so many seconds."""
        running = asyncio.get_running_loop().run_in_executor(self._thread, action)
        if seconds is not None and not (await asyncio.wait([running], timeout=seconds))[0]:
            # It may have been the loop that was held up, as by a SIGSTOP.
            await asyncio.wait_for(running, seconds / 10)
        return await running

    def _append(self, records: Sequence[Record]) -> bool:
        self.storage.append(records)
        return self.storage.wants_snapshot()

    def _resume(self) -> tuple[ClusterState, Gap | None]:
        """Claim the log, and return its last state, with the gap that its last writer left, if any."""
        if not self.storage.shared:
            # First, so that a file that cannot be read is set aside as it was found.
            self._read()
        last = self.storage.claim(self._term)
        if (state := self._read()).seq != last:
            # It is another log than the one that was followed.
            self._replay = None
            state = self._read()
        final = next(self.storage.records(after=max(last - 1, 0)), None)
        if not last or (final and isinstance(final.event, Stopped)):
            return state, None
        return state, Gap(state.time, "its writer was killed or deposed, or could not write it")

    def _read(self) -> ClusterState:
        """Fold what has been written since the last read."""
        replay, self._replay = self._replay or Replay(self.storage, lambda _: self._policy), None
        try:
            replay.catch_up()
        except LogError as error:
            self._replay = None if isinstance(error, UnreadableLogError) else replay
            raise
        except Exception as error:
            cause = error if isinstance(error, MoorageError) else f"{type(error).__name__}: {error}"
            raise UnreadableLogError(f"record {replay.state.seq + 1} cannot be replayed: {cause}") from error
        self._replay = replay
        return replay.state

    def _or_set_aside(self, action: Callable[[], T]) -> T:
        """Run the action. If the log is unreadable, set it aside and run the action again, on a new one."""
        try:
            return action()
        except UnreadableLogError as error:
            kept = self.storage.set_aside(self._term)
            log.error("the log is set aside, and a new one begins", extra={"error": str(error), "keptAs": kept})
            self.logs_set_aside += 1
            return action()
