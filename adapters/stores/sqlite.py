"""The event log in one SQLite file.

It is read through a read-only connection, which cannot alter a log that turns out to be unreadable. The last connection
to close folds the WAL into the file if it may write, so the order in which the two close matters.
"""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self

from moorage.adapters.stores.directory import FILE_NAME, DataDirectory
from moorage.adapters.stores.encoding import GAP_PREFIX, decode_records, encode_records, pack, refuse_newer, unpack
from moorage.adapters.stores.retention import Retention
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.events import Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import LogError, Term, UnreadableLogError

FORMAT_VERSION = 6

_APPLICATION_ID = int.from_bytes(b"moor")
_IS_GAP = f"substr(event, 1, {len(GAP_PREFIX)}) = '{GAP_PREFIX}'"
# Each version so far only adds kinds of event, so this is all that an older log needs.
_UPGRADE = (
    f"CREATE INDEX IF NOT EXISTS gaps ON records (seq) WHERE {_IS_GAP}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (seq INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT NOT NULL);
    CREATE TABLE snapshots (seq INTEGER PRIMARY KEY, time REAL NOT NULL, state BLOB NOT NULL);
    PRAGMA application_id = {_APPLICATION_ID};
    {"; ".join(_UPGRADE)};
    COMMIT;
    PRAGMA journal_mode = WAL;
"""
# Some builds overwrite what is deleted, which takes as much space in the WAL as it frees.
_SETTINGS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608;
    PRAGMA secure_delete = FAST;
"""
_CHECKPOINTS = "SELECT seq, CAST(time AS REAL) FROM snapshots ORDER BY seq"
# With fixed statements, the generic error means that a table or a column is missing.
_CORRUPTION = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_ROWS_PER_STATEMENT = 300


class SqliteStore:
    """The `EventStore` port in a data directory, which one controller has to itself."""

    shared = False

    def __init__(self, directory: Path, limits: LogConfig) -> None:
        self._directory = DataDirectory(directory)
        self._name = str(self._directory.log)
        self._limits = limits
        self._retention = Retention(limits)
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection | None = None
        self._outdated = self._unreadable = False
        # Corruption that a write met. The next claim raises it, since it would not find it by itself.
        self._corruption: UnreadableLogError | None = None

    @classmethod
    @contextmanager
    def for_writing(cls, directory: Path, limits: LogConfig) -> Iterator[Self]:
        """Open the store. Only another controller or a bad path fails now; other trouble shows on use."""
        with closing(cls(directory, limits)) as store:
            with suppress(LogError):
                store._directory.lock()
            yield store

    @classmethod
    @contextmanager
    def for_reading(cls, directory: Path) -> Iterator[Self]:
        """Read the log as it is at this moment, even while a controller writes to it."""
        with closing(cls(directory, LogConfig())) as store:
            with store._as_log_errors():
                if not store._directory.has_log():
                    raise MoorageError(f"{directory} holds no {FILE_NAME}; give the --data-dir of a `moorage run`")
                store._open_reader(consistent=True)
            yield store

    def close(self) -> None:
        self._disconnect(intact=self._unreadable)
        self._directory.unlock()

    def claim(self, term: Term) -> int:
        """Open the log for writing, and return its last seq. The directory's lock stands in for the term."""
        if self._corruption:
            raise self._corruption
        with self._as_log_errors():
            self._open_writer()
        return self._last_seq()

    def set_aside(self, term: Term) -> str:
        with self._as_log_errors():
            self._lock()
            self._disconnect(intact=True)
            folder = self._directory.set_aside()
        self._unreadable, self._corruption = False, None
        return str(folder)

    def append(self, records: Sequence[Record]) -> None:
        if not (rows := encode_records(records)):
            return
        with self._transaction() as db:
            # executemany gives up the GIL for each row, and must then win it back from a busy event loop.
            for start in range(0, len(rows), _ROWS_PER_STATEMENT):
                some = rows[start : start + _ROWS_PER_STATEMENT]
                places = ", ".join(["(?, ?, CAST(? AS TEXT))"] * len(some))
                db.execute(f"INSERT INTO records VALUES {places}", list(chain.from_iterable(some)))
        self._retention.appended(rows)

    def wants_snapshot(self) -> bool:
        return self._retention.wants_snapshot()

    def save(self, snapshot: Snapshot) -> None:
        packed = pack(snapshot)
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?)", (snapshot.seq, snapshot.time, packed))
            self._drop_old_history(db, len(packed))
        self._retention.begin_segment()

    def checkpoints(self) -> list[tuple[int, float]]:
        return self._read(_CHECKPOINTS)

    def snapshot(self, seq: int) -> Snapshot:
        found = self._read("SELECT state FROM snapshots WHERE seq = ?", seq)
        with self._as_log_errors():
            return unpack(found[0][0] if found else None, seq, self._name)

    def records(self, after: int) -> Iterator[Record]:
        # In batches, since an open cursor would keep the WAL from being reused.
        query = f"SELECT * FROM records WHERE seq > ? ORDER BY seq LIMIT {_ROWS_PER_STATEMENT}"
        while rows := self._read(query, after):
            with self._as_log_errors():
                yield from decode_records(rows, self._name)
            after = rows[-1][0]

    def search(self, texts: Collection[str], after: int, last: int) -> list[Record]:
        """List the records in this range whose JSON has any of the texts."""
        anywhere = " OR ".join(["instr(event, ?)"] * len(texts))
        query = f"SELECT * FROM records WHERE seq > ? AND seq <= ? AND ({anywhere}) ORDER BY seq"
        return list(decode_records(self._read(query, after, last, *texts), self._name))

    def gaps(self) -> list[Record]:
        return list(decode_records(self._read(f"SELECT * FROM records WHERE {_IS_GAP} ORDER BY seq"), self._name))

    def _last_seq(self) -> int:
        last = "SELECT max(seq) AS seq FROM records UNION ALL SELECT max(seq) FROM snapshots"
        return int(self._read(f"SELECT coalesce(max(seq), 0) FROM ({last})")[0][0])

    def _drop_old_history(self, db: sqlite3.Connection, snapshot_bytes: int) -> None:
        """Apply retention, in the transaction that has just stored a snapshot of this size."""
        self._retention.fit(self._directory.capacity())
        for seq in self._retention.cuts(db.execute(_CHECKPOINTS).fetchall(), snapshot_bytes, lambda: _bytes_used(db)):
            db.execute("DELETE FROM records WHERE seq <= ?", (seq,))
            db.execute("DELETE FROM snapshots WHERE seq < ?", (seq,))

    def _read(self, query: str, *values: int | str) -> list[Any]:
        with self._as_log_errors():
            if not self._reader:
                self._lock()
                if not self._directory.has_log():
                    return []
            return (self._reader or self._open_reader()).execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._as_log_errors(), self._writer or self._open_writer() as db:
                db.execute("BEGIN IMMEDIATE")
                if self._outdated:
                    for statement in _UPGRADE:
                        db.execute(statement)
                yield db
        except UnreadableLogError as error:
            self._corruption = error
            raise
        self._outdated = False

    def _lock(self) -> None:
        try:
            self._directory.lock()
        except MoorageError as error:
            raise LogError(str(error)) from error

    def _open_reader(self, *, consistent: bool = False) -> sqlite3.Connection:
        path = self._directory.log
        if not path.stat().st_size:
            # SQLite would delete the WAL.
            raise UnreadableLogError(f"cannot use the log {path}: it has been truncated")
        db = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, check_same_thread=False)
        try:
            db.text_factory = bytes
            if consistent:
                db.execute("BEGIN")
            if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise UnreadableLogError(f"{path} is not a Moorage log")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            refuse_newer(version, FORMAT_VERSION, self._name)
        except BaseException:
            db.close()
            raise
        self._reader, self._outdated = db, version < FORMAT_VERSION
        return db

    def _open_writer(self) -> sqlite3.Connection:
        self._lock()
        self._disconnect(intact=True)
        if not self._directory.has_log():
            with closing(sqlite3.connect(draft := self._directory.draft())) as db:
                db.executescript(SCHEMA)
            self._directory.adopt(draft)
        tail = "FROM records WHERE seq > (SELECT coalesce(max(seq), 0) FROM snapshots)"
        size, began = self._read(f"SELECT total(length(event)), CAST(min(time) AS REAL) {tail}")[0]
        self._retention.fit(self._directory.capacity())
        self._retention.begin_segment(int(size), began)
        self._writer = db = sqlite3.connect(self._directory.log, check_same_thread=False)
        db.executescript(_SETTINGS)
        return db

    def _disconnect(self, *, intact: bool) -> None:
        """Close both connections. With `intact` the writer closes first, so that the files stay as they are."""
        order = (self._writer, self._reader) if intact else (self._reader, self._writer)
        for db in filter(None, order):
            db.close()
        self._reader = self._writer = None

    @contextmanager
    def _as_log_errors(self) -> Iterator[None]:
        """Turn SQLite's and the system's errors into LogErrors, and note whether the log is corrupt."""
        try:
            yield
        except UnreadableLogError:
            self._unreadable = True
            raise
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            # SQLite's message quotes a corrupt schema, which may not be text.
            corrupt = code in _CORRUPTION or isinstance(error, UnicodeDecodeError)
            self._unreadable |= corrupt
            raise (UnreadableLogError if corrupt else LogError)(f"cannot use the log {self._name}: {error}") from error


def _bytes_used(db: sqlite3.Connection) -> int:
    pragmas = ("page_count", "freelist_count", "page_size")
    pages, free, size = (int(db.execute(f"PRAGMA {name}").fetchone()[0]) for name in pragmas)
    return (pages - free) * size
