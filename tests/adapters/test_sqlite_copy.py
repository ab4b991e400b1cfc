"""One SQLite log copied into another. tests/cluster/test_log_copy.py has the replicas that do so."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from moorage.adapters.stores.directory import FILE_NAME
from moorage.adapters.stores.sqlite import FORMAT_VERSION
from moorage.adapters.stores.sqlite_copy import CopyableStore
from moorage.core.config import LogConfig
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import Term
from moorage.core.replay import Replay
from tests.support.histories import churn, notes, with_a_gap
from tests.support.scene import default_policy


class Logs:
    """Opens logs by name, each in a folder of its own."""

    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack

    def open(self, name, **limits):
        return self._stack.enter_context(CopyableStore.for_writing(self.directory / name, LogConfig(**limits)))

    def excerpt(self, standby):
        with CopyableStore.for_reading(self.directory / "leader") as leader:
            return leader.excerpt(standby.position())

    def copy(self, standby):
        """Bring the standby up to date, and list the folders that it has set aside for that."""
        folders = []
        while (excerpt := self.excerpt(standby)).rows or excerpt.after < standby.position().last:
            if excerpt.after < standby.position().last:
                folders.append(Path(standby.set_aside_after(excerpt.after)))
            else:
                standby.add(excerpt)
        return folders


@pytest.fixture
def logs(tmp_path):
    with ExitStack() as stack:
        yield Logs(tmp_path, stack)


def contents(store):
    return list(store.records(after=0)), [store.snapshot(seq) for seq, _ in store.checkpoints()]


def snapshot(seq):
    return Snapshot(seq=seq, time=1.0, policy=default_policy().record)


@pytest.mark.parametrize(
    "history", [with_a_gap, lambda store: churn(store, pods=900)], ids=["a gap", "dropped history"]
)
def test_a_copy_has_the_same_records_and_snapshots_and_verifies(logs, history):
    leader, standby = logs.open("leader", max_size="1Mi"), logs.open("standby")
    scene = history(leader)
    assert logs.copy(standby) == []
    assert contents(standby) == contents(leader)
    verification = Replay(standby, lambda _: scene.policy).verify()
    assert (verification.decisions > 1, verification.mismatches) == (True, [])
    assert standby.claim(Term()) == scene.state.seq


def test_an_excerpt_is_bounded_and_says_whether_more_follows(logs):
    leader, standby = logs.open("leader"), logs.open("standby")
    leader.append(notes(1, 6, "x" * 2**20))
    standby.add(first := logs.excerpt(standby))
    assert (standby.position().last, first.more) == (4, True)
    standby.add(second := logs.excerpt(standby))
    assert (standby.position().last, second.more) == (6, False)
    assert logs.excerpt(standby).rows == b""


def test_a_snapshot_is_copied_that_was_saved_after_its_record_was(logs):
    leader, standby = logs.open("leader"), logs.open("standby")
    leader.append(notes(1, 3))
    logs.copy(standby)
    leader.save(snapshot(3))
    leader.append(notes(4, 5))
    assert logs.copy(standby) == []
    assert contents(standby) == contents(leader)


def test_a_copy_keeps_within_its_size(logs):
    leader, standby = logs.open("leader", max_size="1Mi"), logs.open("standby", max_size="1Mi")

    class Followed:
        append, wants_snapshot = leader.append, leader.wants_snapshot

        def save(self, snapshot):
            assert logs.copy(standby) == []
            leader.save(snapshot)

    churn(Followed(), pods=2000)
    standby.close()
    assert 2**19 < (logs.directory / "standby" / FILE_NAME).stat().st_size <= 2**20


@pytest.mark.parametrize("successors", [0, 2, 5], ids=["none", "as many", "more"])
def test_a_tail_that_the_leader_lacks_is_set_aside_from_the_last_common_snapshot(logs, successors):
    """The two tails have the same numbers and times."""
    leader, former = logs.open("leader"), logs.open("former")
    leader.append(notes(1, 3))
    leader.save(snapshot(3))
    leader.append(notes(4, 5))
    logs.copy(former)
    former.append(notes(6, 7, "lost"))
    leader.append(notes(6, 5 + successors))
    (folder,) = logs.copy(former)
    assert contents(former) == contents(leader)
    with CopyableStore.for_reading(folder) as aside:
        assert contents(aside) == ([*notes(4, 5), *notes(6, 7, "lost")], [snapshot(3)])
        assert Replay(aside, lambda _: default_policy()).run().seq == 7


def test_a_log_that_shares_nothing_with_the_leaders_is_set_aside_whole(logs):
    leader, standby = logs.open("leader"), logs.open("standby")
    leader.append(notes(1, 2))
    churn(standby, pods=10)
    before = contents(standby)
    (folder,) = logs.copy(standby)
    assert contents(standby) == contents(leader)
    with CopyableStore.for_reading(folder) as aside:
        assert contents(aside) == before


def test_diverged_logs_are_bounded_together_and_the_largest_and_the_unreadable_stay(logs):
    leader, standby = logs.open("leader"), logs.open("standby", max_size="1Mi")
    standby.append(notes(1, 1, "unreadable"))
    unreadable = Path(standby.set_aside(Term()))
    standby.append(notes(1, 6, "x" * 100_000))
    leader.append(notes(1, 1))
    leader.save(snapshot(1))
    (largest,) = logs.copy(standby)
    for _ in range(12):
        standby.append(notes(2, 2, "x" * 100_000))
        assert len(logs.copy(standby)) == 1
    diverged = set(largest.parent.glob("set-aside-*")) - {unreadable}
    assert (unreadable.exists(), largest in diverged, len(diverged) > 1) == (True, True, True)
    assert sum(file.stat().st_size for folder in diverged for file in folder.iterdir()) <= 2**20


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_log_can_be_copied(logs, version):
    (logs.directory / "leader").mkdir()
    with closing(sqlite3.connect(logs.directory / "leader" / FILE_NAME)) as db:
        db.executescript((Path(__file__).parent / "logs" / f"v{version}.sql").read_text())
    logs.copy(standby := logs.open("standby"))
    assert contents(standby) == contents(logs.open("leader")) != ([], [])
