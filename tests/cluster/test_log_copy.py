"""History that passes from replica to replica, each with a SQLite log. test_api.py has who may read it."""

import asyncio
import json
import signal
from datetime import UTC, datetime

import pytest

from moorage.adapters.stores.directory import FILE_NAME
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import PodBuilder
from moorage.core.config import LogConfig
from moorage.core.events import Deleted, Record, Stopped
from moorage.core.insight.questions import PREFIX
from tests.support.kube import eventually
from tests.support.process import moorage
from tests.support.tenants import building_site
from tests.support.traffic import arriving, assert_unharmed, more_are_bound, nodes

COPIED, SET_ASIDE = "the leader's log is copied", "history is set aside"
YIELDING = "leaving the lease to a replica that has the log, if there is one"


@pytest.fixture
async def site(plane, kube, tmp_path, monkeypatch):
    """Its leader, whose lease is brief, has placed the pod `early`, which has ended."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    async with building_site(plane, tmp_path) as site:
        site.leader = await site.replica("first", lease="6s", env={})
        await site.register(site.leader)
        await kube.create(nodes(8, cpu=100), PodBuilder("early").requests(cpu=1))
        await kube.bound("early")
        await kube.delete_pod("early")

        async def logged():
            return (await history(site.leader))[-1]["state"] == "Gone"

        await eventually(logged)
        site.first_record = records(site.leader)[0]
        yield site


async def standby(site, name, lease="1h"):
    """Start a replica, which must have the copy by the time that it is ready."""
    replica = await site.replica(name, lease=lease, env={})
    await replica.ready()
    assert records(replica)[0] == site.first_record
    return replica


def records(replica):
    with SqliteStore.for_reading(replica.data_dir) as store:
        return list(store.records(after=0))


async def ask(replica, *question):
    server = f"127.0.0.1:{(await replica.says('listening'))['port']}"
    result = await asyncio.to_thread(moorage, *question, "--server", server, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


async def history(replica):
    return (await ask(replica, "history", "pod/early", "-n", "default"))["items"]


async def past(replica, until):
    found = await history(replica), await ask(replica, "usage", "--until", until)
    assert ("Placed" in [each["type"] for each in found[0]], found[1]["total"]["started"]) == (True, 1)
    return found


async def test_a_rolling_replacement_under_load_keeps_every_record(site, kube):
    before = await past(site.leader, until := datetime.now(UTC).isoformat())
    running = [site.leader]
    async with arriving(kube, pause=0.2):
        for term, name in enumerate(("second", "third"), start=1):
            running.append(await standby(site, name))
            await more_are_bound(kube, 4)
            await running[-2].stop()
            await running[-1].says("leading", term=term)
        await more_are_bound(kube, 4)
    await assert_unharmed(kube)
    assert await past(running[-1], until) == before
    await running[-1].stop()
    for former in map(records, running[:-1]):
        assert (records(running[-1])[: len(former)], former[-1].event) == (former, Stopped())
    assert [each.logged(YIELDING) for each in running] == [[]] * 3
    replayed = running[-1].replayed()
    assert (replayed["gaps"], replayed["verification"]["decisions"] > 6) == ([], True)


async def test_after_a_kill_the_successor_has_the_history_and_marks_a_gap(site, kube):
    before = await past(site.leader, until := datetime.now(UTC).isoformat())
    successor = await standby(site, "second")
    async with arriving(kube, pause=0.2):
        await more_are_bound(kube, 8)
        await site.leader.kill()
        await successor.says("leading")
    await assert_unharmed(kube)
    assert await past(successor, until) == before
    assert (await ask(successor, "usage"))["missing"] > 0
    await successor.stop()
    assert len(successor.replayed()["gaps"]) == 1


async def test_a_leader_that_stops_waits_only_briefly_for_a_standby_and_what_that_missed_is_a_gap(site, kube):
    successor = await standby(site, "second")
    successor.process.send_signal(signal.SIGSTOP)
    for name in ("answers-the-open-request", "missed"):
        await kube.create(PodBuilder(name))
        await kube.bound(name)
    await site.leader.stop()
    assert len(site.leader.logged("a standby lacks the log's last records")) == 1
    successor.process.send_signal(signal.SIGCONT)
    await successor.says("leading")
    await successor.ready()
    await successor.stop()
    assert len(successor.replayed()["gaps"]) == 1


async def test_a_standby_whose_log_is_unreadable_sets_it_aside_and_copies_the_leaders(site):
    (data_dir := site.directory / "second").mkdir()
    (data_dir / FILE_NAME).write_bytes(garbage := b"garbage" * 1000)
    await standby(site, "second")
    assert (data_dir / "set-aside-1" / FILE_NAME).read_bytes() == garbage


async def test_a_deposed_leader_sets_its_tail_aside_and_can_lead_again(site, kube):
    former, successor = site.leader, await standby(site, "second")
    before = await history(former)
    former.process.send_signal(signal.SIGSTOP)
    await successor.says("leading")
    await kube.create(PodBuilder("meanwhile"))
    await kube.bound("meanwhile")
    former.process.send_signal(signal.SIGCONT)
    await former.says(COPIED)
    await successor.stop()
    await former.says("leading", term=2)
    await kube.create(PodBuilder("late"))
    await kube.bound("late")
    assert await history(former) == before
    await former.stop()
    assert records(former)[: len(records(successor))] == records(successor)
    assert (len(former.replayed()["gaps"]), len(former.logged(SET_ASIDE))) == (1, 1)
    assert former.replayed("--set-aside", "1")["gaps"] == []


async def test_a_new_replica_waits_for_the_copy_before_it_is_ready_but_not_for_ever(site):
    leader = await standby(site, "second")
    await site.leader.stop()
    await leader.says("leading")
    leader.process.send_signal(signal.SIGSTOP)
    newcomer = await site.replica("third", env={})

    async def waits_for_the_copy():
        return await newcomer.get("/readyz") == (503, "the leader's log is not copied yet\n")

    await eventually(waits_for_the_copy)
    status, text = await newcomer.get(f"{PREFIX}/overview")
    assert (status, "has no copy of the log" in text) == (503, True)
    await newcomer.ready()
    await newcomer.says("ready without a copy of the leader's log")
    leader.process.send_signal(signal.SIGCONT)
    await newcomer.says(COPIED)
    assert records(newcomer)[0] == site.first_record


async def test_a_log_of_many_excerpts_is_copied_whole_before_a_replica_is_ready(site):
    await site.leader.stop()
    with SqliteStore.for_writing(site.leader.data_dir, LogConfig()) as store:
        last = records(site.leader)[-1]
        padding = Deleted("Pod", "x" * 2000, "")
        store.append([Record(last.seq + number, last.time, padding) for number in range(1, 25_000)])
    leader = await site.replica("first", lease="1h", env={})
    await leader.says("leading")
    await leader.ready()
    before = records(leader)
    newcomer = await standby(site, "second")
    assert records(newcomer)[: len(before)] == before
    await leader.stop()
    await newcomer.says("leading")
    await newcomer.stop()
    assert len(newcomer.replayed()["gaps"]) == 1


async def test_a_replica_with_an_empty_log_leads_only_if_no_other_does_and_destroys_no_history(site):
    await site.leader.stop()
    before = records(site.leader)
    newcomer = await site.replica("second", lease="1h", env={})
    await newcomer.says("leading")
    await newcomer.ready()
    assert len(newcomer.logged(YIELDING)) == 1
    restarted = await site.replica("first", env={})
    await restarted.ready()
    assert records(restarted)[0] == records(newcomer)[0]
    with SqliteStore.for_reading(restarted.data_dir / "set-aside-1") as aside:
        assert list(aside.records(after=0)) == before


@pytest.mark.parametrize("leader", ["has no --api", "answers 404"])
async def test_a_replica_is_ready_and_takes_over_where_no_copy_is_to_be_had(site, kube, leader, url):
    """One whose log is in PostgreSQL has no such route, like an older release."""
    await site.leader.stop()
    options = {"api": False, "env": {}} if leader == "has no --api" else {"env": {"MOORAGE_POSTGRES": url}}
    other = await site.replica("other", lease="1h", **options)
    await other.says("leading")
    newcomer = await site.replica("second", env={})
    await newcomer.says("the leader's log is not to be had")
    await newcomer.ready()
    assert newcomer.logged("ready without a copy of the leader's log") == []
    await other.stop()
    await kube.create(PodBuilder("late"))
    await kube.bound("late")
