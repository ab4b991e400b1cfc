"""The event log in a PostgreSQL schema, which all the replicas share."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from moorage.adapters.stores.encoding import Row, decode_records, encode_records, pack, unpack
from moorage.adapters.stores.postgres_errors import DuplicateError
from moorage.adapters.stores.postgres_schema import IS_GAP, Schema
from moorage.adapters.stores.retention import Retention
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.events import Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import LogError, Term, UnreadableLogError

if TYPE_CHECKING:
    from moorage.adapters.stores.postgres_connection import Connection

_BATCH_ROWS, _BATCH_BYTES = 1000, 2 * 2**20
# A row's header, number, time and index entry. Sizes are summed, since files do not shrink when rows are deleted.
_ROW_OVERHEAD = 72

# Each write is one statement, so one round trip and one transaction. It returns a row if it passed the fence.
_IS_CONTIGUOUS = """(
    %(before)s = 0 OR EXISTS (SELECT FROM {0}.records WHERE seq = %(before)s)
    OR EXISTS (SELECT FROM {0}.snapshots WHERE seq = %(before)s)
)"""
_APPEND = f"""
    INSERT INTO {{0}}.records SELECT seq, time, event
    FROM fence, unnest(%(seqs)b::bigint[], %(times)b::float8[], %(events)b::bytea[]) AS batch (seq, time, event)
    WHERE {_IS_CONTIGUOUS}
"""
_SAVE = f"""
    INSERT INTO {{0}}.snapshots SELECT %(seq)s, %(time)s, %(state)b, (
        SELECT coalesce(sum(octet_length(event) + {_ROW_OVERHEAD}), 0) FROM {{0}}.records
        WHERE seq <= %(seq)s AND seq > (SELECT coalesce(max(seq), 0) FROM {{0}}.snapshots WHERE seq < %(seq)s)
    ) FROM fence
    ON CONFLICT (seq) DO UPDATE SET time = excluded.time, state = excluded.state
"""
_DROP_BEFORE = (
    "DELETE FROM {0}.records USING fence WHERE seq <= %(seq)s",
    "DELETE FROM {0}.snapshots USING fence WHERE seq < %(seq)s",
    "UPDATE {0}.snapshots SET segment_bytes = 0 FROM fence WHERE seq = %(seq)s AND segment_bytes > 0",
)
_BATCH = f"""
    SELECT seq, time, event FROM (
        SELECT *, sum(octet_length(event)) OVER (ORDER BY seq) - octet_length(event) AS bytes_before
        FROM (SELECT seq, time, event FROM {{0}}.records WHERE seq > %(after)s ORDER BY seq LIMIT {_BATCH_ROWS}) AS next
    ) AS sized WHERE bytes_before < {_BATCH_BYTES} ORDER BY seq
"""
_SEARCH = """
    SELECT seq, time, event FROM {0}.records WHERE seq > %(after)s AND seq <= %(last)s
    AND EXISTS (SELECT FROM unnest(%(texts)b::bytea[]) AS text WHERE position(text IN event) > 0) ORDER BY seq
"""
_TAIL = f"""
    WITH last AS (SELECT coalesce(max(seq), 0) AS seq FROM {{0}}.snapshots)
    SELECT coalesce(max(seq), (TABLE last)), coalesce(sum(octet_length(event) + {_ROW_OVERHEAD}), 0), min(time)
    FROM {{0}}.records WHERE seq > (TABLE last)
"""


class PostgresStore:
    """The `EventStore` port in PostgreSQL. Writes are fenced, so a deposed leader's fail.

    In its SQL, `{0}` stands for the schema.
    """

    shared = True

    def __init__(self, url: str, name: str, limits: LogConfig) -> None:
        if not re.fullmatch("[-.a-z0-9]{1,63}", name):
            raise MoorageError(f"{name!r} cannot be the name of a log")
        self._connection = _new_connection(url, name)
        self._schema = Schema(self._connection, name)
        self._retention = Retention(limits)
        # Corruption that a write met. The next claim raises it, since it would not find it by itself.
        self._corruption: UnreadableLogError | None = None

    @classmethod
    @contextmanager
    def for_writing(cls, url: str, name: str, limits: LogConfig) -> Iterator["PostgresStore"]:
        """Connect only when first used. Nothing is created until a claim."""
        with closing(cls(url, name, limits)) as store:
            yield store

    @classmethod
    @contextmanager
    def for_reading(cls, url: str, name: str) -> Iterator["PostgresStore"]:
        """Read the log as it is at this moment, even while a controller writes to it."""
        with closing(cls(url, name, LogConfig())) as store:
            store._connection.begin_consistent_read()
            if not store._schema.exists():
                raise MoorageError(f"that database holds no log named {name}")
            yield store

    def close(self) -> None:
        self._connection.close()

    def claim(self, term: Term) -> int:
        if self._corruption:
            raise self._corruption
        self._schema.claim(term)
        last, size, began = self._query(_TAIL)[0]
        self._retention.begin_segment(size, began)
        return int(last)

    def set_aside(self, term: Term) -> str:
        aside, self._corruption = self._schema.set_aside(term), None
        return aside

    def append(self, records: Sequence[Record]) -> None:
        if not (rows := encode_records(records)):
            return
        seqs, times, events = map(list, zip(*rows, strict=True))
        try:
            batch = {"seqs": seqs, "times": times, "events": events, "before": seqs[0] - 1}
            if not self._write(_APPEND, size=sum(map(len, events)), returning=_IS_CONTIGUOUS, **batch):
                # As when a replica that was behind has been promoted. After a hole, nothing would replay.
                raise LogError(f"the log {self._connection.log} has lost record {seqs[0] - 1}")
        except DuplicateError:
            # A write is retried if the connection breaks, which may have happened after the commit.
            if not self._contains(rows):
                raise
        self._retention.appended(rows, _ROW_OVERHEAD)

    def wants_snapshot(self) -> bool:
        return self._retention.wants_snapshot()

    def save(self, snapshot: Snapshot) -> None:
        packed = pack(snapshot)
        self._write(_SAVE, size=len(packed), seq=snapshot.seq, time=float(snapshot.time), state=packed)
        self._retention.begin_segment()
        for seq in self._retention.cuts(self.checkpoints(), len(packed), self._bytes_used):
            self._write(*_DROP_BEFORE, size=len(packed), seq=seq)

    def checkpoints(self) -> list[tuple[int, float]]:
        return self._query("SELECT seq, time FROM {0}.snapshots ORDER BY seq") if self._schema.exists() else []

    def snapshot(self, seq: int) -> Snapshot:
        query = "SELECT octet_length(state) FROM {0}.snapshots WHERE seq = %(seq)s"
        if found := self._schema.exists() and self._query(query, seq=seq):
            found = self._query("SELECT state FROM {0}.snapshots WHERE seq = %(seq)s", size=found[0][0], seq=seq)
        return unpack(found[0][0] if found else None, seq, self._connection.log)

    def records(self, after: int) -> Iterator[Record]:
        if self._schema.exists():
            yield from decode_records(self._rows(after), self._connection.log)

    def search(self, texts: Collection[str], after: int, last: int) -> list[Record]:
        """List the records in this range whose JSON has any of the texts."""
        rows = self._query(_SEARCH, after=after, last=last, texts=[text.encode() for text in texts])
        return list(decode_records(rows, self._connection.log))

    def gaps(self) -> list[Record]:
        # The condition has a brace, so it cannot be formatted.
        query = f"SELECT seq, time, event FROM {self._schema.sql}.records WHERE {IS_GAP} ORDER BY seq"
        rows = self._connection.execute(query) if self._schema.exists() else []
        return list(decode_records(rows, self._connection.log))

    def _rows(self, after: int) -> Iterator[tuple[int, float, bytes]]:
        while rows := self._query(_BATCH, after=after):
            yield from rows
            if len(rows) < _BATCH_ROWS and sum(len(event) for _, _, event in rows) < _BATCH_BYTES:
                return
            after = rows[-1][0]

    def _contains(self, rows: list[Row]) -> bool:
        return list(islice(self._rows(after=rows[0].seq - 1), len(rows))) == rows

    def _bytes_used(self) -> int:
        return int(self._query("SELECT sum(segment_bytes + octet_length(state)) FROM {0}.snapshots")[0][0] or 0)

    def _query(self, query: str, *, size: int = 0, **values: Any) -> list[Any]:
        return self._connection.execute(query.format(self._schema.sql), values, size=size)

    def _write(self, *changes: str, size: int, returning: str = "true", **values: Any) -> bool:
        """Run the changes as one fenced statement, and return the value of the SQL condition `returning`."""
        steps = ", ".join(f"step{index} AS ({change})" for index, change in enumerate(changes))
        query = f"WITH {self._schema.fence}, {steps} SELECT {returning} FROM fence"
        try:
            passed = self._query(query, size=size, **values, **self._schema.token)
        except UnreadableLogError as error:
            self._corruption = error
            raise
        if not passed:
            raise self._schema.fence_error()
        return bool(passed[0][0])


def _new_connection(url: str, name: str) -> "Connection":
    """Import psycopg only now, since it is an optional dependency."""
    try:
        from moorage.adapters.stores.postgres_connection import Connection
    except ImportError as error:
        raise MoorageError(f"a log in PostgreSQL needs `pip install 'moorage[postgres]'`: {error}") from error
    return Connection(url, name)
