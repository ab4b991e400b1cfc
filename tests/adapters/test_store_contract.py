"""What every event store must do."""

import json
import sqlite3
from contextlib import closing

import pytest

from moorage.adapters.stores.directory import FILE_NAME
from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.events import Gap, PolicyRecord, Record, Started
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import LogError, Term, UnreadableLogError
from moorage.core.replay import Replay, Until
from tests.support.histories import churn, notes, with_a_gap
from tests.support.scene import default_policy


class SqliteLog:
    make_newer = "PRAGMA user_version = 99"

    def __init__(self, directory):
        self.directory = directory
        self.options = ["--data-dir", directory]

    def writing(self, **limits):
        return SqliteStore.for_writing(self.directory, LogConfig(**limits))

    def reading(self):
        return SqliteStore.for_reading(self.directory)

    def alter(self, statement):
        with closing(sqlite3.connect(self.directory / FILE_NAME)) as db, db:
            db.execute(statement)

    def size(self):
        return (self.directory / FILE_NAME).stat().st_size


class PostgresLog:
    make_newer = "UPDATE head SET version = 99"

    def __init__(self, server, url):
        self.server, self.url = server, url
        self.options = ["--postgres", url]

    def writing(self, **limits):
        return PostgresStore.for_writing(self.url, "moorage", LogConfig(**limits))

    def reading(self):
        return PostgresStore.for_reading(self.url, "moorage")

    def alter(self, statement):
        self.server.execute(f"SET search_path = moorage; {statement}", self.url)

    def size(self):
        self.server.execute("VACUUM FULL moorage.records, moorage.snapshots", self.url)
        query = "SELECT pg_total_relation_size('moorage.records') + pg_total_relation_size('moorage.snapshots')"
        return self.server.execute(query, self.url)[0][0]


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, tmp_path):
    if request.param == "sqlite":
        return SqliteLog(tmp_path / "data")
    return PostgresLog(request.getfixturevalue("postgres"), request.getfixturevalue("url"))


@pytest.fixture
def store(log):
    with log.writing() as store:
        assert store.claim(Term()) == 0
        yield store


def snapshot_at(seq, time=1.0):
    return Snapshot(seq=seq, time=time, policy=PolicyRecord())


def test_a_log_that_does_not_exist_reads_as_empty_and_is_not_made_by_that(log):
    with log.writing() as store:
        assert (list(store.records(after=0)), store.checkpoints(), store.gaps()) == ([], [], [])
        assert not store.wants_snapshot()
    with pytest.raises(MoorageError, match="holds no log"), log.reading():
        pass


def test_what_was_stored_is_read_before_any_claim_and_the_claim_gives_the_last_number(log):
    records = notes(1, 2500)
    with log.writing() as store:
        store.claim(Term())
        store.append(records)
        store.append([])
        store.save(snapshot_at(2500))
    with log.writing() as store:
        assert (list(store.records(after=0)), list(store.records(after=2498))) == (records, records[-2:])
        assert (store.checkpoints(), store.snapshot(2500)) == ([(2500, 1.0)], snapshot_at(2500))
        assert store.claim(Term()) == 2500
        store.save(snapshot_at(3000))
        assert store.claim(Term()) == 3000
        store.append(notes(3001, 3002))
        assert store.claim(Term()) == 3002


@pytest.mark.parametrize("text", ["nul \0 and \\u0000", "'; %s {0} \\", "日本語 🙂", "x" * 2**21], ids=range(4))
def test_any_text_and_any_time_come_back_as_they_were(store, text):
    records = [Record(seq, 1798282514.1234567, Gap(0.1, text)) for seq in (1, 2)]
    store.append(records)
    store.save(saved := Snapshot(seq=2, time=2.0, policy=PolicyRecord(), slices={"text": text}))
    assert (list(store.records(after=0)), store.snapshot(2)) == (records, saved)


@pytest.mark.parametrize(
    "bad",
    [notes(1, 1, "another")[0], Record(700, 1.0, Started(PolicyRecord(), slices={"odd": object()}))],
    ids=["a number that is taken", "what cannot be encoded"],
)
def test_a_batch_is_stored_whole_or_not_at_all_and_the_log_goes_on(store, bad):
    store.append(notes(1, 1))
    with pytest.raises(LogError) as failure:
        store.append([*notes(2, 699), bad])
    assert failure.type is not UnreadableLogError
    assert store.claim(Term()) == 1
    store.append(notes(2, 3))
    assert list(store.records(after=0)) == notes(1, 3)


def test_a_reader_sees_one_moment(log, store):
    store.append(notes(1, 2))
    with log.reading() as reader:
        store.append(notes(3, 4))
        # Retention now drops all the records.
        store.save(snapshot_at(4))
        store.save(snapshot_at(5, time=1e9))
        assert list(store.records(after=0)) == []
        assert (list(reader.records(after=0)), reader.checkpoints()) == (notes(1, 2), [])


def test_history_is_kept_for_the_retention_time_and_little_longer(log):
    with log.writing(retention="160s") as store:
        store.claim(Term())
        scene = churn(store, pods=300, seconds_apart=1)
        assert 160 <= scene.now - store.checkpoints()[0][1] <= 160 + 2 * 30
        assert next(store.records(after=0)).seq == store.checkpoints()[0][0] + 1
        assert Replay(store, lambda _: scene.policy, Until(time=scene.now - 160)).run().time == scene.now - 160
        with pytest.raises(MoorageError, match="goes back only to record"):
            Replay(store, lambda _: scene.policy, Until(seq=5)).run()


def test_the_log_stays_within_its_size_and_what_is_left_verifies(log):
    with log.writing(max_size="1Mi") as store:
        store.claim(Term())
        scene = churn(store, pods=1200)
        history = Replay(store, lambda _: scene.policy)
        verification = history.verify()
    assert 2**19 < log.size() <= 2**20
    assert (verification.mismatches, history.state.seq) == ([], scene.state.seq)
    assert 200 < verification.decisions < 1000


def test_what_earlier_writers_appended_counts_towards_the_next_snapshot(log):
    wanted = []
    for seq in (1, 2, 3):
        with log.writing(max_size="1Mi") as store:
            store.claim(Term())
            store.append(notes(seq, seq, "x" * 50_000))
            wanted.append(store.wants_snapshot())
    assert wanted == [False, False, True]


def test_replay_crosses_a_gap_and_lists_it(log, store, cli):
    scene = with_a_gap(store)
    store.save(Snapshot.of(scene.state))
    replayed = json.loads(cli("replay", *log.options, "--verify", "-o", "json").stdout)
    assert (replayed["seq"], replayed["verification"]["decisions"]) == (scene.state.seq, 2)
    gap = {"since": "1970-01-01T00:01:00.000Z", "until": "1970-01-01T00:02:00.000Z", "message": "the disk is full"}
    assert replayed["gaps"] == [{"seq": store.checkpoints()[0][0] + 1} | gap]
    table = cli("replay", *log.options).stdout
    assert all(text in table for text in ("Gaps in the history", *gap.values()))


DAMAGE = {
    "newer": (None, "format version 99, and this Moorage reads up to"),
    "a bad record": ("UPDATE records SET event = '{' WHERE seq = 10", "record 10 is corrupt"),
    "an unknown event": ("""UPDATE records SET event = '{"type":"New"}' WHERE seq = 10""", "record 10 is corrupt"),
    "a bad snapshot": ("UPDATE snapshots SET state = 'rubbish'", "snapshot 8 is corrupt"),
    "a lost table": ("DROP TABLE snapshots", "snapshots"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_an_unreadable_log_is_named_and_set_aside_and_a_new_one_begins(log, cli, damage, message):
    with log.writing() as store:
        store.claim(Term())
        with_a_gap(store)
    log.alter(damage or log.make_newer)
    with log.writing() as store:
        with pytest.raises(UnreadableLogError, match=message):
            Replay(store, lambda _: default_policy()).run()
        assert store.set_aside(Term()).endswith("set-aside-1")
        assert store.claim(Term()) == 0
        store.append(notes(1, 1))
        assert (list(store.records(after=0)), store.checkpoints()) == (notes(1, 1), [])
    assert message in cli("replay", *log.options, "--set-aside", 1).stderr


def test_a_newer_log_cannot_be_claimed(log, store):
    log.alter(log.make_newer)
    with pytest.raises(UnreadableLogError, match="format version 99"):
        store.claim(Term())


def test_a_missing_snapshot_is_unreadable(store):
    with pytest.raises(UnreadableLogError, match="lacks snapshot 7"):
        store.snapshot(7)


def test_no_log_that_was_set_aside_is_overwritten(log, store, cli):
    for last in (1, 2):
        store.append(notes(1, last))
        store.set_aside(Term())
        store.claim(Term())
    kept = [json.loads(cli("replay", *log.options, "--set-aside", number, "-o", "json").stdout) for number in (1, 2)]
    assert [each["seq"] for each in kept] == [1, 2]


def test_a_search_takes_its_texts_literally_and_keeps_to_its_range(store):
    store.append([*notes(1, 2, "a%b"), *notes(3, 4, "axb"), *notes(5, 6, "日本")])
    found = [store.search(texts, 1, 5) for texts in (["a%b"], ["A%B"], ["日本", "x"], [""])]
    assert [[record.seq for record in each] for each in found] == [[2], [], [3, 4, 5], [2, 3, 4, 5]]
