"""Faults under load. After each, nothing is oversold, no gang is partial and no workload is forgotten."""

import asyncio
import json
import random
import resource
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from moorage.adapters.kubernetes.client import ApiError, connect
from moorage.adapters.testing import PodBuilder
from moorage.core.insight.questions import PREFIX
from tests.support.control_plane import write_kubeconfig
from tests.support.kube import eventually
from tests.support.proxy import refusal
from tests.support.traffic import (
    CANNOT_WRITE,
    arriving,
    assert_unharmed,
    batch,
    bound_count,
    harm,
    more_are_bound,
    nodes,
)


def backlog(count):
    return [pod for number in range(count) for pod in batch(f"b{number}")]


def test_the_check_can_fail():
    def pod(name, node=None, gang=None, **metadata):
        labels = {"moorage.dev/gang": gang} if gang else {}
        return {"metadata": {"name": name, "labels": labels, **metadata}, "spec": {"nodeName": node}}

    pods = [pod("a", "n0"), pod("b", "n0", "g"), pod("c", gang="g"), pod("d"), pod("e", "n1", deletionTimestamp="now")]
    found = harm(pods, [node.build() for node in nodes(2, cpu=1)])
    assert found == ["n0 is oversold", "g is partial", "d is forgotten", "e is evicted"]


async def test_kill_9_at_random_points(kube, start, proxy):
    rng = random.Random(8)
    await kube.create(nodes(18), backlog(40), at_once=8)
    for _ in range(3):
        passed, reached = rng.randrange(2, 25), asyncio.Event()

        async def fatal(call, forward, lands=rng.random() < 0.5, reached=reached):  # noqa: B008
            if lands:
                await forward()
            reached.set()
            await asyncio.Event().wait()

        proxy.inject("POST binding", lambda call, forward: forward(), times=passed)
        proxy.inject("POST binding", fatal, times=1000)
        scheduler = await start(via=proxy, ready=False)
        await asyncio.wait_for(reached.wait(), 60)
        await asyncio.sleep(rng.uniform(0, 0.05))
        await scheduler.kill()
        proxy.heal()
        if await bound_count(kube) > 110:
            break
    scheduler = await start()
    await assert_unharmed(kube)
    await scheduler.stop()
    assert {gap["message"] for gap in scheduler.replayed()["gaps"]} == {
        "its writer was killed or deposed, or could not write it"
    }


async def test_a_storm_of_refusals_and_lost_replies(kube, start, proxy):
    async def lost_reply(call, forward):
        await forward()

    async def lost_request(call, forward):
        return None

    rng = random.Random(8)
    faults = [refusal(429, **{"Retry-After": "1"}), refusal(500), refusal(503), lost_reply, lost_request]
    await kube.create(nodes(10), backlog(10), at_once=8)
    for verb in ("POST binding", "PATCH status"):
        for fault in rng.choices([*faults, *[lambda call, forward: forward()] * 5], k=80):
            proxy.inject(verb, fault)
    scheduler = await start(via=proxy)
    async with arriving(kube):
        for status in (410, 429, 500):
            await proxy.cut_watch("watch pods", refusal(status))
            await eventually(
                lambda status=status: asyncio.sleep(
                    0, scheduler.logged("watch interrupted", error=f"{status}: injected")
                )
            )
    await assert_unharmed(kube)


async def test_the_api_server_restarts_under_an_elected_leader(plane, kube, start):
    await kube.create(nodes(20, cpu=100))
    scheduler = await start("--leader-elect", "--lease-duration", "3s")
    async with arriving(kube):
        await more_are_bound(kube, 8)
        await asyncio.to_thread(plane.stop_api_server)
        await asyncio.to_thread(plane.start_api_server)
    await assert_unharmed(kube)
    await scheduler.stop()
    assert len(scheduler.logged("leading")) == 1


async def test_a_watch_that_stalls_in_silence_is_noticed(kube, start, proxy):
    async def silent(call, forward):
        async def nothing():
            await asyncio.Event().wait()
            yield b""

        return web.Response(body=nothing())

    await kube.create(nodes(1))
    proxy.inject("watch pods", silent)
    await start(via=proxy)
    await kube.create(PodBuilder("unseen").on("n0").requests(cpu=1), backlog(2))
    await assert_unharmed(kube)
    assert len(proxy.seen("watch pods")) > 1


@pytest.mark.parametrize("lost", ["node", "member"])
async def test_a_node_or_a_member_is_deleted_mid_bind(kube, start, proxy, lost):
    """The test is the garbage collector and the gang's owner too."""
    deleted = asyncio.Event()

    async def after_the_deletion(call, forward):
        await deleted.wait()
        return await forward()

    proxy.inject("POST binding", lambda call, forward: forward())
    proxy.inject("POST binding", after_the_deletion, times=2)
    gang = batch(0)[:3]
    await kube.create(nodes(4, cpu=1), gang)
    await start(via=proxy)
    await eventually(lambda: asyncio.sleep(0, len(proxy.seen("POST binding")) == 3))
    last = json.loads(proxy.seen("POST binding")[-1].body)
    name = last["metadata"]["name"]
    await (
        kube.delete_pod(name) if lost == "member" else kube.request("DELETE", f"/api/v1/nodes/{last['target']['name']}")
    )
    deleted.set()
    if lost == "node":
        await kube.bound(name)
        await kube.delete_pod(name)
    await kube.create(gang[int(name[-1])])
    await assert_unharmed(kube)
    assert set((await kube.nodes_of_pods()).values()) <= {node["metadata"]["name"] for node in await kube.items("Node")}


async def test_a_full_disk_costs_a_marked_gap_and_nothing_else(kube, start):
    await kube.create(nodes(20, cpu=100))
    scheduler = await start()
    pid, unlimited = scheduler.process.pid, resource.getrlimit(resource.RLIMIT_FSIZE)
    async with arriving(kube, pause=0.3):
        await more_are_bound(kube, 4)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))
        await scheduler.says(CANNOT_WRITE)
        status, text = await scheduler.get(f"{PREFIX}/overview")
        assert (status, "log cannot be written" in text) == (503, True)
        await more_are_bound(kube, 4)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, unlimited)
        await scheduler.says("the log is written again")
    await assert_unharmed(kube)
    await scheduler.stop()
    replayed = scheduler.replayed()
    assert len(replayed["gaps"]) == 1
    assert {pod["name"]: pod["node"] for pod in replayed["pods"]} == await kube.nodes_of_pods()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("PRAGMA user_version = 99", "format version 99"),
        ('UPDATE records SET event = \'{"type": "Dele\' WHERE seq = 3', "truncated"),
        ("DELETE FROM records WHERE seq = 3", "lacks record 3"),
        (None, "not a database"),
    ],
)
async def test_a_log_that_cannot_be_read_is_named_and_set_aside_intact(kube, start, tmp_path, damage, cause):
    (path := tmp_path / "data" / "log.sqlite").parent.mkdir()
    with closing(sqlite3.connect(path)) as db:
        db.executescript((Path(__file__).parents[1] / "adapters" / "logs" / "v1.sql").read_text())
        db.executescript(f"DELETE FROM snapshots; {damage or ''}")
    if damage is None:
        path.write_bytes(b"garbage!" * 1000)
    before = path.read_bytes()
    await kube.create(nodes(1), backlog(2))
    scheduler = await start()
    await assert_unharmed(kube)
    said = await scheduler.says("the log is set aside, and a new one begins")
    assert (cause in said["error"], (Path(said["keptAs"]) / "log.sqlite").read_bytes() == before) == (True, True)
    await scheduler.stop()
    assert len(scheduler.replayed()["pods"]) == 8


BROKEN_PLUGIN = """
from moorage.core.api import *

def fail(*arguments):
    raise RuntimeError("broken")

def reduce(value, record):
    return fail() if record.seq == 2 else value

def cursed(pod):
    return pod.name == "cursed"

moorage_filters = hookimpl(lambda: [Filter(fail, when=cursed)])
moorage_slices = hookimpl(lambda: [StateSlice("broken", type=int, initial=0, reduce=reduce)])
moorage_projectors = hookimpl(lambda: [Projector(fail)])
moorage_subscribers = hookimpl(lambda: [Subscriber(lambda record: record.seq == 2 and fail())])
"""


async def test_a_plugin_that_raises_holds_up_only_the_workload_that_it_was_asked_about(kube, start, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_PLUGIN)
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[moorage]\nbroken = broken\n")
    await kube.create(nodes(2), PodBuilder("cursed"), backlog(3))
    scheduler = await start(env={"PYTHONPATH": str(tmp_path)})
    await kube.waiting("cursed", "SchedulerError", "plugin broken failed: RuntimeError: broken")
    for what in ("a projector failed", "a subscriber failed", "a reducer failed, and its slice misses this record"):
        await scheduler.says(what, plugin="broken")
    await kube.delete_pod("cursed")
    await assert_unharmed(kube)


@pytest.mark.parametrize("source", ["exec", "tokenFile", "service account"])
async def test_a_token_that_is_refused_is_loaded_again(plane, tmp_path, monkeypatch, source):
    (token := tmp_path / "token").write_text("expired")
    kubeconfig = write_kubeconfig(tmp_path / "config", plane.url, "", plane.ca)
    status = f"{{'token': open({str(token)!r}).read(), 'expirationTimestamp': '2999-01-01T00:00:00Z'}}"
    version = "client.authentication.k8s.io/v1"
    code = (
        f"import json; print(json.dumps({{'apiVersion': '{version}', 'kind': 'ExecCredential', 'status': {status}}}))"
    )
    users = {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}, "tokenFile": str(token)}
    config = yaml.safe_load(kubeconfig.read_text())
    config["users"][0]["user"] = {source: users.get(source)}
    kubeconfig.write_text(yaml.safe_dump(config))
    if source == "service account":
        kubeconfig = None
        monkeypatch.delenv("KUBECONFIG")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.url.rpartition(":")[2])
        monkeypatch.setattr("moorage.adapters.kubeconfig.files._SERVICE_ACCOUNT", tmp_path)
        (tmp_path / "ca.crt").write_bytes(plane.ca.read_bytes())

    async def status_of(client):
        try:
            await client.request("GET", "/api/v1/nodes")
        except ApiError as error:
            return error.status
        return 200

    async def accepted(client):
        return await status_of(client) == 200

    async with connect(kubeconfig) as client:
        assert await status_of(client) == 401
        token.write_text(plane.moorage_token)
        await eventually(lambda: accepted(client))
