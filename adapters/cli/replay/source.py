"""Which log is read, and how far."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import click

from moorage.adapters.stores.directory import aside_folder
from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.postgres_schema import aside_name
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.replay import Until


@dataclass(frozen=True)
class LogSource:
    """The options that name a log: a data directory or a database, and perhaps a log that was set aside there."""

    data_dir: Path | None
    postgres: str | None
    shard: str
    set_aside: int | None

    def open(self) -> AbstractContextManager[SqliteStore | PostgresStore]:
        if directory := self.data_dir:
            if self.shard:
                raise click.UsageError("--shard is for --postgres; a --data-dir holds one shard's log")
            return SqliteStore.for_reading(aside_folder(directory, self.set_aside) if self.set_aside else directory)
        if not self.postgres:
            raise click.UsageError("give --data-dir or --postgres")
        name = f"moorage-{self.shard}" if self.shard else "moorage"
        return PostgresStore.for_reading(self.postgres, aside_name(name, self.set_aside) if self.set_aside else name)


def point_of(until: int | float | None) -> Until:
    """Read `--until`: an int is a record's number, and a float is a time."""
    return Until() if until is None else Until(seq=until) if isinstance(until, int) else Until(time=until)
