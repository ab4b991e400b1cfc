"""A log that fails, hangs and comes back."""

import asyncio
import random
import threading
import time

import pytest

from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import PodBuilder
from moorage.core.config import LogConfig
from moorage.core.control import log_writer as log_writer_module
from moorage.core.control.log_writer import LogWriter
from moorage.core.control.state_store import StateStore
from moorage.core.events import Gap, Observed, Started, Stopped
from moorage.core.ports import LogError, Term
from moorage.core.replay import Replay
from moorage.core.state.cluster import ClusterState
from tests.support.kube import eventually
from tests.support.scene import decoded, default_policy

POLICY = default_policy()


class Unreliable:
    """`trouble` is called before and after each write."""

    def __init__(self, store):
        self.store = store
        self.trouble = lambda: None

    def __getattr__(self, name):
        def troubled(*arguments):
            self.trouble()
            result = getattr(self.store, name)(*arguments)
            self.trouble()
            return result

        return troubled if name in ("claim", "append", "save") else getattr(self.store, name)


def down():
    raise LogError("down")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer_module, "_FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(log_writer_module, "_LONGEST_RETRY_SECONDS", 0.004)
    with SqliteStore.for_writing(tmp_path, LogConfig()) as store:
        yield Unreliable(store)


class Writer:
    def __init__(self, store):
        self.log_writer = LogWriter(store, POLICY)

    async def __aenter__(self):
        self.state_store = StateStore(
            await self.log_writer.open(Term()) or ClusterState(), POLICY, self.log_writer, time.time
        )
        self.state_store.record(Started(POLICY.record))
        self._writing = asyncio.create_task(self.state_store.run())
        return self

    async def __aexit__(self, *exception):
        await eventually(lambda: asyncio.sleep(0, not self.log_writer.failing), every=0.002)
        self.state_store.close()
        await self._writing

    async def see(self, name):
        self.state_store.record(Observed(decoded(PodBuilder(name))))
        self.state_store.when_durable((done := asyncio.Event()).set)
        await asyncio.wait_for(done.wait(), 30)


def replayed(store):
    (history := Replay(store, lambda _: POLICY)).verify()
    gaps = [record.event.message for record in store.records(after=0) if isinstance(record.event, Gap)]
    return history.state, gaps


@pytest.mark.parametrize("seed", range(8))
async def test_whichever_writes_fail_the_log_ends_at_the_true_state_with_its_gaps_marked(store, seed):
    rng = random.Random(seed)
    async with Writer(store) as writer:
        store.trouble = lambda: rng.random() < 0.15 and down()
        for number in range(60):
            await writer.see(f"p{number}")
            await asyncio.sleep(0.001)
        store.trouble = lambda: None
    state, gaps = replayed(store)
    assert (state.seq, len(state.pods), set(gaps)) == (writer.state_store.state.seq, 60, {"down"})


async def test_one_that_is_down_at_the_start_is_continued_after_its_last_record(store):
    async with Writer(store) as writer:
        for name in "abcde":
            await writer.see(name)
    store.trouble = down
    async with Writer(store) as writer:
        await writer.see("z")
        assert writer.log_writer.failing
        store.trouble = lambda: None
    state, gaps = replayed(store)
    assert (list(state.pods), gaps, state.seq) == (["default/z"], ["down"], 8)


async def test_one_that_hangs_holds_up_no_decision_for_long(store, monkeypatch):
    monkeypatch.setattr(log_writer_module, "_APPEND_SECONDS", 0.05)
    async with Writer(store) as writer:
        store.trouble = (back := threading.Event()).wait
        for name in "ab":
            await writer.see(name)
        monkeypatch.setattr(log_writer_module, "_APPEND_SECONDS", 30)
        back.set()
    state, gaps = replayed(store)
    assert (len(state.pods), gaps) == (2, ["the store did not answer in time"])


async def test_a_writer_that_ends_during_a_gap_leaves_the_mark_to_the_next(store):
    async def interruption():
        await (log_writer := LogWriter(store, POLICY)).open(Term())
        return log_writer.take_interruption()

    assert await interruption() is None
    async with Writer(store) as writer:
        await writer.see("a")
    assert (await interruption()).since == writer.state_store.state.time
    async with Writer(store) as writer:
        writer.state_store.record(Stopped())
    assert await interruption() is None


async def test_a_standby_that_cannot_claim_the_log_still_has_what_it_read(store):
    async with Writer(store) as writer:
        await writer.see("a")
    store.shared, store.trouble, log_writer = True, down, LogWriter(store, POLICY)
    following = asyncio.create_task(log_writer.follow())
    await eventually(lambda: asyncio.sleep(0, log_writer._last_read))
    following.cancel()
    assert (list((await log_writer.open(Term())).pods), log_writer.failing) == (["default/a"], True)


async def test_a_reader_keeps_up_across_a_gap(store):
    reader = Replay(store, lambda _: POLICY)
    for names, trouble in (("ab", None), ("cd", down), ("e", None)):
        async with Writer(store) as writer:
            store.trouble = trouble or store.trouble
            for name in names:
                await writer.see(name)
            store.trouble = lambda: None
        reader.catch_up()
        assert (reader.state.seq, dict(reader.state.pods.items())) == (
            writer.state_store.state.seq,
            dict(writer.state_store.state.pods.items()),
        )
