"""What passes between a server and the process that answers for it: MessagePack, each part after its length."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.insight.questions import AnyQuestion
from moorage.core.visibility import Visibility

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

LENGTH_BYTES = 4


class LogAddress(msgspec.Struct, frozen=True, kw_only=True):
    """A directory, or else a database and the log's name in it."""

    data_dir: str = ""
    postgres: str = ""
    name: str = ""

    def open(self) -> "AbstractContextManager[SqliteStore | PostgresStore]":
        if self.postgres:
            return PostgresStore.for_reading(self.postgres, self.name)
        return SqliteStore.for_reading(Path(self.data_dir))


class Request(msgspec.Struct, frozen=True):
    question: AnyQuestion
    visibility: Visibility
    now: float


class Reply(msgspec.Struct, frozen=True):
    status: int
    # The answer as JSON, or else why there is none.
    body: bytes


def framed(message: Any) -> bytes:
    encoded = msgspec.msgpack.encode(message)
    return len(encoded).to_bytes(LENGTH_BYTES) + encoded
