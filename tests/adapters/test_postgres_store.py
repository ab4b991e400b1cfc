"""What is peculiar to PostgreSQL. test_store_contract.py has the rest."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import msgspec
import psycopg
import pytest

from moorage.adapters.stores import postgres_connection
from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.postgres_schema import FORMAT_VERSION
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.events import PolicyRecord
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import FencedError, LogError, Term
from tests.support.histories import notes

FIRST, SECOND = Term("lease", 1), Term("lease", 2)
OURS = "FROM pg_stat_activity WHERE application_name = 'moorage' AND datname = current_database()"


@pytest.fixture
def replica(url):
    """Open a store, and claim it if a term is given."""
    with ExitStack() as stack:

        def open_store(term=None, name="moorage", at=url):
            store = stack.enter_context(PostgresStore.for_writing(at, name, LogConfig()))
            if term is not None:
                store.claim(term)
            return store

        yield open_store


def test_a_deposed_leader_can_do_nothing_until_a_later_term(replica):
    old = replica(FIRST)
    old.append(notes(1, 2))
    new = replica()
    assert new.claim(SECOND) == 2
    for attempt in (
        lambda: old.append(notes(3, 3)),
        lambda: old.save(Snapshot(seq=2, time=1e9, policy=PolicyRecord())),
        lambda: old.claim(FIRST),
        lambda: replica(FIRST),
        lambda: replica().set_aside(FIRST),
    ):
        with pytest.raises(FencedError):
            attempt()
    new.append(notes(3, 3, "new"))
    assert (list(old.records(after=0)), old.checkpoints()) == ([*notes(1, 2), *notes(3, 3, "new")], [])
    assert old.claim(Term("lease", 3)) == 3


@pytest.mark.parametrize(("earlier", "later"), [(Term(), Term()), (SECOND, Term("another lease", 0))])
def test_where_terms_do_not_compare_the_latest_claim_wins_for_good(replica, earlier, later):
    old, new = replica(earlier), replica(later)
    # It has tried no write, so it has not been told.
    with pytest.raises(FencedError):
        old.claim(earlier)
    new.append(notes(1, 1))
    with pytest.raises(FencedError):
        old.append(notes(2, 2))


def test_the_term_outlives_a_log_that_is_set_aside(replica):
    old = replica(FIRST)
    replica().set_aside(SECOND)
    with pytest.raises(FencedError):
        old.append(notes(1, 1))
    with pytest.raises(FencedError):
        replica(FIRST)


@pytest.mark.parametrize("loss", ["UPDATE moorage.head SET term = 1, writer = 'old'", "DROP SCHEMA moorage CASCADE"])
def test_a_leader_whose_claim_the_database_has_lost_claims_again(postgres, url, replica, loss):
    store = replica(SECOND)
    postgres.execute(loss, url)
    with pytest.raises(LogError) as failure:
        store.append(notes(1, 1))
    assert (failure.type, store.claim(SECOND)) == (LogError, 0)


def test_nothing_is_appended_after_a_commit_that_the_database_has_lost(postgres, url, replica):
    (store := replica(FIRST)).append(notes(1, 2))
    postgres.execute("DELETE FROM moorage.records WHERE seq = 2", url)
    with pytest.raises(LogError, match="has lost record 2"):
        store.append(notes(3, 3))
    assert store.claim(FIRST) == 1


def test_no_acknowledged_record_comes_after_the_next_claim(replica):
    old, new = replica(FIRST), replica()
    old.append(notes(1, 1))

    def write_until_fenced():
        for seq in count(2):
            try:
                old.append(notes(seq, seq))
            except FencedError:
                break
        return seq - 1

    with ThreadPoolExecutor(1) as thread:
        acknowledged = thread.submit(write_until_fenced)
        last = new.claim(SECOND)
        assert acknowledged.result() <= last
    assert list(new.records(after=0)) == notes(1, last)


@pytest.mark.parametrize("lock", ["SELECT FROM moorage.head FOR SHARE", "LOCK moorage.head IN EXCLUSIVE MODE"])
def test_a_leader_frozen_in_a_transaction_is_ended_by_its_heir_alone(url, replica, lock):
    replica(FIRST)
    with psycopg.connect(url) as frozen:
        frozen.execute(lock)
        frozen.execute("INSERT INTO moorage.records VALUES (1, 1, '')")
        with pytest.raises(FencedError):
            replica(Term("lease", 0))
        frozen.execute("SELECT 1")
        assert replica().claim(SECOND) == 0
        with pytest.raises(psycopg.OperationalError):
            frozen.commit()


def test_logs_in_one_database_are_apart(replica, url, cli, monkeypatch, tmp_path):
    shard = "s" * 40
    main, other = replica(SECOND), replica(FIRST, f"moorage-{shard}")
    main.append(notes(1, 1))
    other.append(notes(1, 2))
    monkeypatch.setenv("MOORAGE_POSTGRES", url)

    def last(*options):
        return json.loads(cli("replay", "-o", "json", *options).stdout)["seq"]

    assert (last(), last("--shard", shard)) == (1, 2)
    other.set_aside(FIRST)
    assert (last(), last("--shard", shard), last("--shard", shard, "--set-aside", 1)) == (1, 0, 2)
    assert "holds no log.sqlite" in cli("replay", "--data-dir", tmp_path).stderr


def test_a_standby_follows_and_holds_no_transaction_even_halfway_through(postgres, url, replica):
    standby = replica()
    assert list(standby.records(after=0)) == []
    leader = replica(FIRST)
    leader.append(notes(1, 1500))
    reading = standby.records(after=0)
    assert next(reading).seq == 1
    assert postgres.execute(f"SELECT count(*), count(xact_start) {OURS}", url) == [(2, 0)]
    leader.append(notes(1501, 1502))
    assert list(reading) == notes(2, 1502)


def test_a_restart_while_idle_loses_nothing_and_an_outage_ends_with_a_claim(postgres, replica):
    store = replica(FIRST)
    postgres.stop()
    postgres.start()
    store.append(notes(1, 1))
    postgres.stop()
    with pytest.raises(LogError) as failure:
        store.append(notes(2, 2))
    assert failure.type is LogError
    postgres.start()
    assert store.claim(FIRST) == 1


def test_a_batch_whose_answer_was_lost_may_be_sent_again(replica):
    store = replica(FIRST)
    store.append(notes(1, 3))
    store.append(notes(1, 3))
    assert list(store.records(after=0)) == notes(1, 3)


def test_no_call_waits_long_for_a_frozen_server(postgres, replica, monkeypatch):
    store = replica(FIRST)
    postgres.freeze()
    monkeypatch.setattr(postgres_connection, "_SECONDS", 0.2)
    began = time.monotonic()
    for call in (lambda: store.append(notes(1, 1)), lambda: store.claim(FIRST), lambda: list(store.records(after=0))):
        with pytest.raises(LogError, match="timeout expired"):
            call()
    assert time.monotonic() - began < 10
    monkeypatch.undo()
    postgres.thaw()
    # The append may have landed late, but not after the claim.
    last = store.claim(FIRST)
    store.append(notes(last + 1, 3))
    assert list(store.records(after=0)) == notes(1, 3)


def test_a_role_that_cannot_make_schemas_uses_one_made_for_it(postgres, url, replica):
    database = url.rpartition("/")[2]
    postgres.execute(f"CREATE SCHEMA moorage; REVOKE CREATE ON DATABASE {database} FROM moorage", url)
    assert replica().claim(FIRST) == 0
    with pytest.raises(LogError, match="permission denied"):
        replica(FIRST, "moorage-other")


def test_another_programs_schema_is_left_alone(postgres, url, replica):
    postgres.execute("CREATE SCHEMA moorage; CREATE TABLE moorage.boats ()", url)
    for call in (replica().claim, replica().set_aside):
        with pytest.raises(LogError, match="other tables"):
            call(FIRST)
    assert postgres.execute("SELECT count(*) FROM moorage.boats", url) == [(0,)]


@pytest.mark.parametrize(
    "malformed",
    [
        "secret",
        "mysql://user:secret@127.0.0.1/db",
        "postgresql://user:secret%zz@127.0.0.1/db",
        "postgresql://user:top@secret@127.0.0.1/db",
        "postgresql://user:secret/top@127.0.0.1/db",
        "postgresql://user:secret@127.0.0.1/db?unknown=1",
    ],
)
def test_a_malformed_url_is_refused_at_once_and_not_quoted(malformed):
    with pytest.raises(MoorageError, match="malformed") as failure:
        PostgresStore.for_writing(malformed, "moorage", LogConfig()).__enter__()
    assert (failure.type, failure.value.__context__) == (MoorageError, None)
    assert "secret" not in str(failure.value)


def test_a_wrong_password_fails_only_its_use_and_is_not_quoted(postgres, url, replica):
    store = replica(at=url.replace(postgres.password, "secret"))
    with pytest.raises(LogError, match="password authentication failed") as failure:
        store.claim(FIRST)
    assert "secret" not in str(failure.value)


def test_without_psycopg_the_extra_is_named(url, cli, monkeypatch):
    monkeypatch.delitem(sys.modules, postgres_connection.__name__)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "pip install 'moorage[postgres]'" in cli("replay", "--postgres", url).stderr


def test_replay_needs_a_log(cli):
    assert "give --data-dir or --postgres" in cli("replay").stderr


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_log_opens_and_is_carried_on(postgres, url, replica, cli, version):
    postgres.execute((Path(__file__).parent / "logs" / f"postgres-v{version}.sql").read_text(), url)
    stored = [json.loads(event) for (event,) in postgres.execute("SELECT event FROM moorage.records ORDER BY seq", url)]
    store = replica()
    assert [json.loads(msgspec.json.encode(record.event)) for record in store.records(after=0)] == stored
    last = store.claim(SECOND)
    store.append(notes(last + 1, last + 1))
    state = json.loads(cli("replay", "--postgres", url, "-o", "json").stdout)
    pods, gaps = {
        1: (["Decided", "Succeeded", "Decided"], 1),
        2: (["Waiting", "Decided", "Bound", "Terminating"], 0),
        3: (["Bound"], 0),
    }[version]
    assert [pod["state"] for pod in state["pods"]] == pods
    assert (state["seq"], len(state.get("gaps", ()))) == (last + 1, gaps)
    assert postgres.execute("SELECT version FROM moorage.head", url) == [(FORMAT_VERSION,)]
