"""What is peculiar to SQLite. test_store_contract.py has the rest."""

import errno
import os
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from moorage.adapters.stores.directory import FILE_NAME
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import LogError, Term, UnreadableLogError
from moorage.core.replay import Replay
from tests.support.histories import churn, notes
from tests.support.scene import default_policy

WAL = f"{FILE_NAME}-wal"


def writing(directory, **limits):
    return SqliteStore.for_writing(directory, LogConfig(**limits))


def test_a_second_controller_is_refused_at_once(tmp_path):
    with writing(tmp_path), pytest.raises(MoorageError, match="another controller") as failure, writing(tmp_path):
        pass
    assert failure.type is MoorageError


@pytest.mark.parametrize("directory", ["file/data", "folder"])
def test_a_wrong_path_is_refused_at_once(tmp_path, directory):
    (tmp_path / "file").touch()
    (tmp_path / "folder" / FILE_NAME).mkdir(parents=True)
    with pytest.raises(MoorageError, match="a directory") as failure, writing(tmp_path / directory):
        pass
    assert failure.type is MoorageError


def crashed(directory, statement):
    """Leave a log as kill -9 does, with its last writes, and this one, only in the WAL."""
    with writing(directory / "live") as store:
        store.claim(Term())
        churn(store, pods=10)
        with closing(sqlite3.connect(directory / "live" / FILE_NAME)) as db, db:
            db.execute(statement)
        return shutil.copytree(directory / "live", directory / "crashed")


DAMAGE = {
    "newer": ("PRAGMA user_version = 99", None, "format version 99"),
    "foreign": ("PRAGMA application_id = 7", None, "not a Moorage log"),
    "a bad record": ("UPDATE records SET event = CAST(x'ff' AS TEXT) WHERE seq = 2", None, "record 2 is corrupt"),
    "a lost record": ("DELETE FROM records WHERE seq = 3", None, "lacks record 3"),
    "garbage": ("SELECT 1", b"garbage" * 1000, "not a database|malformed"),
    "truncated": ("SELECT 1", b"", "truncated"),
}


@pytest.mark.parametrize(("statement", "content", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_log_is_set_aside_byte_for_byte_even_after_a_claim(tmp_path, statement, content, message):
    directory = crashed(tmp_path, statement)
    if content is not None:
        (directory / FILE_NAME).write_bytes(content)
    before = {name: (directory / name).read_bytes() for name in (FILE_NAME, WAL)}
    with writing(directory) as store:
        with pytest.raises(MoorageError, match=message):  # noqa: PT012 - either may notice
            store.claim(Term())
            Replay(store, lambda _: default_policy()).run()
        folder = Path(store.set_aside(Term()))
        assert store.claim(Term()) == 0
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert (folder / f"{FILE_NAME}-shm").exists()


def test_the_wal_of_a_deleted_log_does_not_pass_to_the_new_one(tmp_path):
    directory = crashed(tmp_path, "SELECT 1")
    (directory / FILE_NAME).unlink()
    with writing(directory) as store:
        assert store.claim(Term()) == 0


def test_corruption_that_only_a_write_meets_fails_the_next_claim(tmp_path):
    with writing(tmp_path) as store:
        store.claim(Term())
        scene = churn(store, pods=50)
        store.save(Snapshot.of(scene.state))
    with (tmp_path / FILE_NAME).open("r+b") as file:
        file.seek(8 * 4096)
        file.write(b"\xff" * 4096)
    with writing(tmp_path) as store:
        last = store.claim(Term())
        with pytest.raises(UnreadableLogError, match="malformed"):
            store.save(Snapshot(seq=last + 1, time=1e9, policy=scene.state.policy))
        with pytest.raises(UnreadableLogError, match="malformed"):
            store.claim(Term())
        store.set_aside(Term())
        assert store.claim(Term()) == 0


@contextmanager
def no_file_may_grow():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("stored", [0, 5], ids=["a new log", "a log in use"])
def test_it_is_written_again_when_the_disk_has_room(tmp_path, stored):
    with writing(tmp_path) as store:
        store.append(notes(1, stored))
        with no_file_may_grow(), pytest.raises(LogError) as failure:
            store.append(notes(stored + 1, 100))
        assert failure.type is LogError
        assert store.claim(Term()) == stored
        store.append(notes(stored + 1, 9))
        assert list(store.records(after=0)) == notes(1, 9)


def test_a_disk_too_full_for_the_directory_fails_only_its_use(tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "mkdir", full)
    with writing(tmp_path / "data") as store:
        with pytest.raises(LogError, match="No space left"):
            store.claim(Term())
        monkeypatch.undo()
        assert store.claim(Term()) == 0
        with pytest.raises(MoorageError, match="another controller"), writing(tmp_path / "data"):
            pass


def test_the_oldest_history_goes_before_the_disk_is_full(tmp_path, monkeypatch):
    def small_disk(path):
        size, used = 17 * 2**20, sum(file.stat().st_size for file in path.iterdir())
        return SimpleNamespace(total=size, free=size - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    with writing(tmp_path, max_size="1Gi") as store:
        store.claim(Term())
        scene = churn(store, pods=800)
        assert Replay(store, lambda _: scene.policy).run().seq == scene.state.seq
    assert 2**19 < (tmp_path / FILE_NAME).stat().st_size <= 2**20
