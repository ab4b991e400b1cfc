"""A log's schema in PostgreSQL, and who may write to it.

The table `head` must keep its columns in every later format: by it, an older release tells that a log is newer, and
whether its own term allows it to set that aside.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from moorage.adapters.stores.encoding import GAP_PREFIX, refuse_newer
from moorage.adapters.stores.postgres_errors import BlockedError, DuplicateError
from moorage.core.ports import FencedError, LogError, Term, UnreadableLogError

if TYPE_CHECKING:
    from moorage.adapters.stores.postgres_connection import Connection

FORMAT_VERSION = 3

IS_GAP = f"substr(event, 1, {len(GAP_PREFIX)}) = '{GAP_PREFIX}'::bytea"

_TABLES = {"head", "records", "snapshots"}
# A segment is dropped at once and its space is soon wanted again, so vacuum comes early. It does not truncate, which
# would lock writers out. Events are bytes, so that neither \u0000 nor the database's encoding can refuse one.
_CREATE = """
    CREATE TABLE {0}.head (version integer NOT NULL, lease text NOT NULL, term bigint NOT NULL,
        writer text NOT NULL, claim bigint NOT NULL);
    INSERT INTO {0}.head VALUES ({version}, '', 0, '', 0);
    CREATE TABLE {0}.records (seq bigint PRIMARY KEY, time double precision NOT NULL, event bytea NOT NULL)
        WITH (autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = false);
    CREATE INDEX gaps ON {0}.records (seq) WHERE {is_gap};
    CREATE TABLE {0}.snapshots (seq bigint PRIMARY KEY, time double precision NOT NULL, state bytea NOT NULL,
        segment_bytes bigint NOT NULL)
        WITH (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = false);
    ALTER TABLE {0}.snapshots ALTER state SET STORAGE EXTERNAL;
"""
_LIST_TABLES = """
    SELECT relname::text FROM pg_namespace n LEFT JOIN pg_class ON relnamespace = n.oid AND relkind IN ('r', 'p')
    WHERE nspname = %(name)s
"""
_LOCK_HEAD = "SAVEPOINT unlocked; SET LOCAL lock_timeout = '500ms'; LOCK {0}.head IN EXCLUSIVE MODE"
_END_OTHER_WRITERS = """
    SELECT pg_stat_clear_snapshot();
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE usename = current_user AND datname = current_database() AND pid <> pg_backend_pid() AND pid IN (
        SELECT pid FROM pg_locks WHERE relation = '{0}.head'::regclass AND granted AND mode <> 'AccessShareLock')
"""
_LOCK_TRIES = 4


class _Head(NamedTuple):
    """The one row of the table `head`: the format version, and the term and writer of the last claim."""

    version: int
    lease: str
    term: int
    writer: str


class Schema:
    """Creates a log's tables, and fences its writers: a claim records this writer in `head`, and writes check that."""

    def __init__(self, connection: "Connection", name: str) -> None:
        self.sql = f'"{name}"'
        # Each write selects from this. Its lock makes a claim wait for the write, or the write see the claim.
        self.fence = f"fence AS (SELECT FROM {self.sql}.head WHERE writer = %(writer)s AND claim = %(claim)s FOR SHARE)"
        self._connection = connection
        self._name = name
        self._writer = uuid.uuid4().hex
        # Each claim has a new number, so that a write that timed out cannot land after the next claim.
        self._claims = 0
        self._term: Term | None = None
        self._fenced_in: Term | None = None

    @property
    def token(self) -> dict[str, Any]:
        """The values for the parameters of `fence`."""
        return {"writer": self._writer, "claim": self._claims}

    def exists(self) -> bool:
        """Say whether there is a log. Raise if there is one that cannot be read."""
        if not (tables := self._tables()):
            return False
        self._check_format(self._head(), tables)
        return True

    def claim(self, term: Term) -> None:
        """Become the log's only writer, unless a later term has claimed it."""
        with self._exclusively(term) as head:
            self._check_format(head, self._tables())
            self._record_claim(term)
        self._term = term

    def set_aside(self, term: Term) -> str:
        """Rename an unreadable log's schema, claim a new one in its place, and return the old one's new name."""
        with self._exclusively(term):
            taken = {name for (name,) in self._connection.execute("SELECT nspname::text FROM pg_namespace")}
            aside = next(name for number in count(1) if (name := aside_name(self._name, number)) not in taken)
            self._connection.execute(f'ALTER SCHEMA {self.sql} RENAME TO "{aside}"')
            # The term passes to the new log, so that no earlier one can claim that.
            self._create()
            self._record_claim(term)
        self._term = term
        return aside

    def fence_error(self) -> LogError:
        """Return the error for a write that the fence stopped, or raise FencedError if there is a later writer.

        There may be none, if the database has only lost our claim.
        """
        if self._term is not None:
            self._check_term(self._head(), self._term)
        return LogError(f"the log {self._connection.log} must be claimed first")

    @contextmanager
    def _exclusively(self, term: Term) -> Iterator[_Head]:
        """Hold a transaction in which nobody else writes, if the term allows. Readers go on."""
        if term == self._fenced_in:
            raise self._fenced(term)
        if not self._tables():
            with suppress(DuplicateError):
                self._create()
        with self._connection.transaction():
            self._lock_head(term)
            self._check_term(head := self._head(), term)
            yield head

    def _lock_head(self, term: Term) -> None:
        for _ in range(_LOCK_TRIES):
            with suppress(BlockedError):
                self._connection.execute(_LOCK_HEAD.format(self.sql))
                return
            self._connection.execute("ROLLBACK TO SAVEPOINT unlocked")
            # A writer frozen in a transaction would keep its lock for good. Only a later leader may end its session.
            self._check_term(self._head(), term)
            self._connection.execute(_END_OTHER_WRITERS.format(self.sql))
        raise BlockedError(f"cannot use the log {self._connection.log}: another role's session has it locked")

    def _check_term(self, head: _Head, term: Term) -> None:
        """Raise FencedError if the last claim beats one for this term."""
        later = head.lease == term.lease and head.term > term.number
        if term == self._term and head.writer not in ("", self._writer):
            # We had it in this term, so whoever has it now came after us, unless our claim was lost in a restore.
            later = head.lease != term.lease or head.term >= term.number
        if later:
            raise self._fenced(term)

    def _fenced(self, term: Term) -> FencedError:
        self._fenced_in = term
        return FencedError(
            f"the log {self._connection.log} has a later writer; if none runs, delete the Lease or restart"
        )

    def _record_claim(self, term: Term) -> None:
        """Record this writer and term in `head`."""
        self._claims += 1
        # Each version so far only adds kinds of event, so its number is all that an older log needs.
        self._connection.execute(
            f"UPDATE {self.sql}.head SET version = {FORMAT_VERSION}, "
            "lease = %(lease)s, term = %(term)s, writer = %(writer)s, claim = %(claim)s",
            self.token | {"lease": term.lease, "term": term.number},
        )

    def _create(self) -> None:
        # An administrator may have made the schema for a role that cannot, and even IF NOT EXISTS needs that right.
        schema = "" if self._connection.execute(_LIST_TABLES, {"name": self._name}) else f"CREATE SCHEMA {self.sql};"
        self._connection.execute(schema + _CREATE.format(self.sql, version=FORMAT_VERSION, is_gap=IS_GAP))

    def _tables(self) -> set[str]:
        tables = {name for (name,) in self._connection.execute(_LIST_TABLES, {"name": self._name}) if name}
        if tables and "head" not in tables:
            # Not "unreadable", which would have another program's schema renamed.
            raise LogError(
                f"cannot use the log {self._connection.log}: that schema has other tables, and no Moorage log"
            )
        return tables

    def _head(self) -> _Head:
        rows = self._connection.execute(f"SELECT version, lease, term, writer FROM {self.sql}.head")
        return _Head(*rows[0]) if rows else _Head(0, "", 0, "")

    def _check_format(self, head: _Head, tables: set[str]) -> None:
        refuse_newer(head.version, FORMAT_VERSION, self._connection.log)
        if not head.version or not tables >= _TABLES:
            lacking = ", ".join(sorted(_TABLES - tables)) or "format version"
            raise UnreadableLogError(f"cannot use the log {self._connection.log}: it has lost its {lacking}")


def aside_name(name: str, number: int) -> str:
    """Name a log that was set aside. No log's own name has a dot, and this fits PostgreSQL's 63 bytes."""
    return f"{name}.set-aside-{number}"
