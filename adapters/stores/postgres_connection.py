"""A connection to PostgreSQL that is made when needed, never waits for long, and fails only with a LogError."""

import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from moorage.adapters.stores.postgres_errors import BlockedError, DuplicateError
from moorage.core.errors import MoorageError
from moorage.core.ports import LogError, UnreadableLogError

T = TypeVar("T")

_SECONDS = 4.0
_SLOWEST_BYTES_PER_SECOND = 4 * 2**20

# The URL may override these. With them, the kernel notices a peer that has vanished sooner than our deadline does.
_DEFAULTS = {
    "application_name": "moorage",
    "connect_timeout": "2",
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "tcp_user_timeout": "2500",
}
# Fencing relies on this isolation, and the server must not go on waiting for a client that has given up.
_SETTINGS = "SET default_transaction_isolation = 'read committed'; SET lock_timeout = '3s'"
_LOST = (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN)
_CORRUPTION = (errors.DataCorrupted, errors.IndexCorrupted, errors.UndefinedColumn)


class _TimedConnection(psycopg.Connection[tuple[Any, ...]]):
    """A psycopg connection with a client-side timeout. The server's own are no help when it is frozen."""

    seconds = _SECONDS

    def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        return super().wait(gen, interval, self.seconds)


class Connection:
    """Connects on first use, and again after a failure, except inside a transaction.

    `log` names the log in messages, with no password.
    """

    def __init__(self, url: str, log: str) -> None:
        self._parameters: dict[str, Any] = _DEFAULTS | _parse(url)
        self._connection: _TimedConnection | None = None
        self._in_transaction = False
        self.log = f"{log} in PostgreSQL"

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def execute(self, query: str, values: Mapping[str, Any] | None = None, *, size: int = 0) -> list[Any]:
        """Run an idempotent query, with extra time to move `size` bytes. Without values, it may be a script."""
        began = monotonic()
        may_be_stale = self._connection is not None and not self._in_transaction
        try:
            return self._execute(query, values, size)
        except LogError:
            # A connection that died while idle fails quickly. A second wait for a frozen server would be in vain.
            if not may_be_stale or self._connection or monotonic() - began >= _SECONDS:
                raise
        return self._execute(query, values, size)

    def begin_consistent_read(self) -> None:
        """Begin a read-only transaction that lasts until `close`, and sees nothing written later."""
        self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        self._in_transaction = True

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        self._in_transaction = True
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            # This rolls back without waiting for an answer.
            self.close()
            raise
        finally:
            self._in_transaction = False

    def _execute(self, query: str, values: Mapping[str, Any] | None, size: int) -> list[Any]:
        try:
            connection = self._connection or self._connect()
            connection.seconds = _SECONDS + size / _SLOWEST_BYTES_PER_SECOND
            cursor = connection.execute(query, values, binary=values is not None)
            return cursor.fetchall() if cursor.description is not None else []
        except (psycopg.Error, OSError, UnicodeError) as error:
            if self._connection and self._connection.info.transaction_status in _LOST:
                self.close()
            raise self._as_log_error(error) from error

    def _connect(self) -> _TimedConnection:
        if self._in_transaction:
            raise psycopg.OperationalError("the connection was lost")
        connected: Future[_TimedConnection] = Future()

        def connect() -> None:
            try:
                # Prepared statements would not pass through every pooler.
                connection = _TimedConnection.connect(autocommit=True, prepare_threshold=None, **self._parameters)
                connection.execute(_SETTINGS)
                connected.set_result(connection)
            except Exception as error:  # noqa: BLE001 - the caller raises it
                connected.set_exception(error)

        # Looking up a name has no timeout of its own.
        threading.Thread(target=connect, name="postgres-connect", daemon=True).start()
        try:
            self._connection = connected.result(_SECONDS)
        except TimeoutError:
            connected.add_done_callback(_discard)
            raise psycopg.OperationalError("connection timeout expired") from None
        return self._connection

    def _as_log_error(self, error: Exception) -> LogError:
        kind = LogError
        if isinstance(error, _CORRUPTION):
            kind = UnreadableLogError
        elif isinstance(error, errors.LockNotAvailable):
            kind = BlockedError
        elif isinstance(error, errors.UniqueViolation | errors.DuplicateSchema | errors.DuplicateTable):
            kind = DuplicateError
        # The details may quote users' data.
        cause = (isinstance(error, psycopg.Error) and error.diag.message_primary) or " ".join(str(error).split())
        return kind(f"cannot use the log {self.log}: {cause}")


def _discard(connected: Future[_TimedConnection]) -> None:
    """Close a connection that was made after we had stopped waiting for it."""
    if not connected.exception():
        connected.result().close()


def _parse(url: str) -> dict[str, Any]:
    """Parse the URL without leaking its password.

    libpq's errors quote the URL, and it takes part of a password with a bare @ or / for a host or a port.
    """
    with suppress(psycopg.Error, UnicodeError):
        parts: dict[str, Any] = conninfo_to_dict(url)
        if (
            url.startswith(("postgresql://", "postgres://"))
            and "@" not in parts.get("host", "") + parts.get("dbname", "")
            and re.fullmatch("[0-9,]*", parts.get("port", ""))
        ):
            return parts
    raise MoorageError(
        "the PostgreSQL URL is malformed; give postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with special characters percent-encoded"
    )
