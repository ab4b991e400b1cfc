"""Copies one SQLite log into another, an excerpt at a time.

The copy says where it stands with a `Position`, and the original answers with the `Excerpt` that follows. Rows travel
as a small SQLite database, so no Python code runs for each. It would have to win the GIL from the event loop each time.
"""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from moorage.adapters.stores.sqlite import FORMAT_VERSION, SCHEMA, SqliteStore

_EXCERPT_ROWS, _EXCERPT_BYTES = 2000, 4 * 2**20
_LAST_THAT_FITS = f"""
    SELECT max(seq) FROM (
        SELECT seq, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
            SELECT seq, length(event) AS size FROM records WHERE seq > ? AND seq <= ?
            ORDER BY seq LIMIT {_EXCERPT_ROWS}
        )
    ) WHERE bytes_before < {_EXCERPT_BYTES}
"""


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """Identifies a record or a snapshot. A number is not enough, since two leaders may each have written one such.

    `checksum` is that of a record's event. A snapshot has none.
    """

    seq: int
    time: float
    checksum: int | None = None


class Position(msgspec.Struct, frozen=True):
    """How far a copy has come: its last record, and all its snapshots, in case the original lacks that record."""

    record: Mark | None = None
    snapshots: tuple[Mark, ...] = ()

    @property
    def marks(self) -> list[Mark]:
        """All of them, the latest first."""
        return sorted(filter(None, (self.record, *self.snapshots)), key=lambda mark: -mark.seq)

    @property
    def last(self) -> int:
        return max((mark.seq for mark in self.marks), default=0)


class Excerpt(msgspec.Struct, frozen=True):
    """The next part of a log: some records, and perhaps the snapshot that follows them.

    `after` is the latest point of the `Position` that the original has too, or 0. `rows` is a serialized database, or
    empty if nothing is new. With `more`, the log goes on beyond it.
    """

    version: int
    after: int
    rows: bytes = b""
    more: bool = False


class CopyableStore(SqliteStore):
    """A SQLite log that can give excerpts, and take those of another."""

    def position(self) -> Position:
        last = self._read("SELECT seq, time, event FROM records ORDER BY seq DESC LIMIT 1")
        record = next((Mark(seq, time, zlib.crc32(event)) for seq, time, event in last), None)
        return Position(record, tuple(Mark(seq, time) for seq, time in self.checkpoints()))

    def excerpt(self, position: Position) -> Excerpt:
        """Return what a copy at this position needs next. Call it once, on a store opened `for_reading`."""
        snapshots, end = dict(self.checkpoints()), self._last_seq()
        after = next((mark.seq for mark in position.marks if self._has(mark, snapshots)), 0)
        copied = {mark.seq for mark in position.snapshots if mark.seq <= after}
        # The copy drops old history as each snapshot arrives, so an excerpt stops at one.
        snapshot = min((seq for seq in snapshots if seq >= after and seq not in copied), default=None)
        if snapshot is None and after == end:
            return Excerpt(FORMAT_VERSION, after)
        limit = end if snapshot is None else snapshot
        last = self._read(_LAST_THAT_FITS, after, limit)[0][0] or limit
        with self._as_log_errors():
            db = self._reader or self._open_reader()
            db.execute("ATTACH ':memory:' AS other")
            db.execute("CREATE TABLE other.records AS SELECT * FROM records WHERE seq > ? AND seq <= ?", (after, last))
            db.execute("CREATE TABLE other.snapshots AS SELECT * FROM snapshots WHERE seq = ?", (last,))
            db.commit()
            return Excerpt(FORMAT_VERSION, after, db.serialize(name="other"), more=last < end)

    def add(self, excerpt: Excerpt) -> None:
        """Store an excerpt that follows this log's end, and drop the history that retention no longer covers."""
        with self._attached(":memory:") as db:
            db.deserialize(excerpt.rows, name="other")
            with self._transaction():
                db.execute("INSERT INTO records SELECT * FROM other.records")
                db.execute("INSERT OR REPLACE INTO snapshots SELECT * FROM other.snapshots")
                for (size,) in db.execute("SELECT length(state) FROM other.snapshots").fetchall():
                    self._drop_old_history(db, size)

    def set_aside_after(self, seq: int) -> str:
        """Move all that follows this point into a log of its own, and return its folder. With 0, move everything.

        That log also gets the snapshot at that point, so that it can be replayed.
        """
        with self._as_log_errors():
            if seq:
                folder = self._directory.set_aside(self._copy_of_tail(seq))
                with self._transaction() as db:
                    db.execute("DELETE FROM records WHERE seq > ?", (seq,))
                    db.execute("DELETE FROM snapshots WHERE seq > ?", (seq,))
            else:
                self._disconnect(intact=False)
                folder = self._directory.set_aside()
            self._directory.limit_diverged(folder, self._limits.max_bytes)
        return str(folder)

    def _has(self, mark: Mark, snapshots: dict[int, float]) -> bool:
        for time, event in self._read("SELECT time, event FROM records WHERE seq = ?", mark.seq):
            return bool(time == mark.time) and mark.checksum in (None, zlib.crc32(event))
        return snapshots.get(mark.seq) == mark.time

    def _copy_of_tail(self, seq: int) -> Path:
        with closing(sqlite3.connect(draft := self._directory.draft())) as new:
            new.executescript(SCHEMA)
        with self._attached(str(draft)) as db, db:
            db.execute("INSERT INTO other.records SELECT * FROM records WHERE seq > ?", (seq,))
            db.execute("INSERT INTO other.snapshots SELECT * FROM snapshots WHERE seq >= ?", (seq,))
        return draft

    @contextmanager
    def _attached(self, database: str) -> Iterator[sqlite3.Connection]:
        """Yield the writing connection, with this database attached as `other`."""
        with self._as_log_errors():
            db = self._writer or self._open_writer()
            db.execute("ATTACH ? AS other", (database,))
            try:
                yield db
            finally:
                db.execute("DETACH other")
