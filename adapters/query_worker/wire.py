"""The protocol between a server and its query worker: MessagePack, each message after its length."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.insight.questions import Query
from moorage.core.visibility import Visibility

LENGTH_BYTES = 4


class LogAddress(msgspec.Struct, frozen=True, kw_only=True):
    """Where the log is: a directory, or else a database and the log's name in it."""

    data_dir: str = ""
    postgres: str = ""
    name: str = ""

    def open(self) -> AbstractContextManager[SqliteStore | PostgresStore]:
        if self.postgres:
            return PostgresStore.for_reading(self.postgres, self.name)
        return SqliteStore.for_reading(Path(self.data_dir))


class Request(msgspec.Struct, frozen=True):
    """A question, with what its asker may see, and the server's time."""

    question: Query
    visibility: Visibility
    now: float


class Reply(msgspec.Struct, frozen=True):
    """An HTTP status, with the answer as JSON, or else the reason why there is none."""

    status: int
    body: bytes


def framed(message: Any) -> bytes:
    encoded = msgspec.msgpack.encode(message)
    return len(encoded).to_bytes(LENGTH_BYTES) + encoded
