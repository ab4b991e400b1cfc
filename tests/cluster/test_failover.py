"""Several replicas, and several shards. benchmarks/failover.py times the handovers."""

import asyncio
import json
import signal

import pytest

from moorage.adapters.kubernetes import watcher
from moorage.adapters.kubernetes.client import connect
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.decode.decoder import Decoder
from moorage.core.model.objects import POD
from tests.support.kube import collection, eventually, pod_path
from tests.support.kueue import K, job, queue, roomy
from tests.support.process import moorage
from tests.support.proxy import refusal
from tests.support.scene import Scene
from tests.support.traffic import (
    CANNOT_WRITE,
    arriving,
    assert_unharmed,
    batch,
    bound_count,
    more_are_bound,
    nodes,
    replicas,
)
from tests.support.webhook import delete_kueue_objects, install_kueue_crds

LEASES = collection("coordination.k8s.io/v1", "Lease", "moorage-system")
JOBS = collection("batch/v1", "Job", "default")
SHARD = "moorage.dev/shard"
BRIEF, LONG = (("--leader-elect", "--lease-duration", each) for each in ("4s", "1h"))


@pytest.fixture
async def start(plane, kube, tmp_path):
    await kube.request("DELETE", LEASES)
    try:
        async with replicas(plane, tmp_path) as start:
            yield start
    finally:
        await kube.request("DELETE", LEASES)


async def test_a_standby_writes_nothing_and_takes_over_from_a_leader_that_is_killed(kube, start, proxy):
    await kube.create(nodes(40, cpu=100))
    leader = await start(*BRIEF)
    await leader.says("leading")
    async with arriving(kube, pause=0.2):
        standby = await start(*BRIEF, via=proxy)
        await more_are_bound(kube, 4)
        assert (proxy.writes(), standby.logged("leading")) == ([], [])
        await leader.kill()
        await standby.says("leading", term=1)
    await assert_unharmed(kube)
    await standby.stop()
    assert standby.replayed()["verification"]["mismatches"] == []


async def test_a_rolling_upgrade_and_a_rollback_under_load_evict_nothing(kube, start, tmp_path):
    """No lease runs out here, so each leader has to hand over."""
    (newer := tmp_path / "newer.yaml").write_text("plugins: {packing: {settings: {strategy: spread}}}")
    await kube.create(nodes(12, cpu=100))
    running = [await start(*LONG)]
    async with arriving(kube, pause=0.3):
        for term, settings in enumerate((("--config", newer), ()), start=1):
            running.append(await start(*LONG, *settings))
            await running[-2].stop()
            await running[-1].says("leading", term=term)
            await more_are_bound(kube, 4)
    await assert_unharmed(kube)
    assert [each.logged("evicting") for each in running] == [[]] * 3


async def test_a_successor_knows_what_was_admitted_and_gives_its_quota_to_nobody_else(kube, start):
    async def suspended():
        return {
            each["metadata"]["name"]: each["spec"]["suspend"] for each in (await kube.request("GET", JOBS))["items"]
        }

    async def runs(name):
        return not (await suspended())[name]

    await install_kueue_crds(kube)
    try:
        await kube.create(
            roomy(), queue("q", 2), job("second", cpu=2).suspend().queue("absent"), job("first", cpu=2).suspend()
        )
        leader, standby = await start(*LONG, "--serve", "kueue"), await start(*LONG, "--serve", "kueue")
        await eventually(lambda: runs("first"))
        await kube.patch(f"{JOBS}/second", {"metadata": {"labels": {f"{K}queue-name": "q"}}})
        await leader.stop()
        await standby.says("waiting", workload="default/Job/second")
        assert await suspended() == {"first": False, "second": True}
        await kube.request("DELETE", f"{JOBS}/first", propagationPolicy="Background")
        await eventually(lambda: runs("second"))
        await standby.stop()
        assert [each["workload"] for each in standby.logged("admitted")] == ["default/Job/second"]
    finally:
        await kube.request("DELETE", JOBS, propagationPolicy="Background")
        await delete_kueue_objects(kube)


async def test_a_leader_that_is_frozen_and_woken_starts_no_write(kube, start, proxy):
    """It is frozen with binds on their way, and many more decided."""
    thawed = asyncio.Event()

    async def unanswered(call, forward):
        await thawed.wait()

    proxy.inject("POST binding", unanswered, times=32)
    await kube.create(nodes(12), (pod for number in range(24) for pod in batch(number)), at_once=8)
    frozen = await start(*BRIEF, via=proxy)
    await eventually(lambda: asyncio.sleep(0, len(proxy.seen("POST binding")) == 32))
    frozen.process.send_signal(signal.SIGSTOP)
    successor = await start(*LONG)
    await successor.says("leading")
    await assert_unharmed(kube)

    before = len(proxy.calls)
    frozen.process.send_signal(signal.SIGCONT)
    thawed.set()
    await frozen.says("no longer leading")
    await frozen.ready()
    assert [call.verb for call in proxy.calls[before:] if call.method != "GET" and LEASES not in call.path] == []
    await successor.stop()
    await kube.create(NodeBuilder("late").allocatable(cpu=4), batch("late"))
    await assert_unharmed(kube)
    assert await bound_count(kube) == 100


async def test_a_leader_that_cannot_renew_stops_writing_and_goes_on_once_it_can(kube, start, proxy):
    await kube.create(nodes(1))
    leader = await start(*BRIEF, via=proxy)
    await leader.says("leading")
    proxy.inject("PUT moorage", refusal(500), times=1000)
    first = (await eventually(lambda: leader_refused(leader, proxy))).time
    await eventually(lambda: asyncio.sleep(0, proxy.seen("PUT moorage")[-1].time > first + 4))
    await kube.create(PodBuilder("p"))
    await leader.says("bind did not go through", error="this replica does not hold the lease")
    assert proxy.seen("POST binding") == []
    proxy.heal()
    await kube.bound("p")
    assert len(leader.logged("leading")) == 1


async def leader_refused(leader, proxy):
    return leader.logged("cannot renew the lease") and proxy.seen("PUT moorage")[-1]


@pytest.mark.parametrize("busy", [True, False], ids=["by following", "by listing a quiet kind"])
async def test_a_successor_catches_up(kube, proxy, monkeypatch, busy):
    monkeypatch.setattr(watcher, "FEW_OBJECTS", 0)
    monkeypatch.setattr(watcher, "_HEAD_START_SECONDS", 60 if busy else 0)
    await kube.create(PodBuilder(name) for name in ("stays", "bound", "goes"))

    async def first_list(watching):
        listed = asyncio.Queue()

        class Observer:
            changed = deleted = connected = staticmethod(lambda *_: None)
            listing = staticmethod(lambda _: asyncio.sleep(0))
            listed = staticmethod(lambda kind, objects: asyncio.sleep(0, listed.put_nowait(list(objects))))

        task = asyncio.create_task(watching.watch(Decoder(POD), Observer()))
        found = await asyncio.wait_for(listed.get(), 30)
        task.cancel()
        return found

    async with connect(proxy.kubeconfig) as client:
        former = watcher.KubernetesWatcher(client, SuspendedJobs())
        seen = Scene().state
        seen = type(seen)(pods=seen.pods.update({pod.key: pod for pod in await first_list(former)}))
        await kube.bind("bound", "n")
        await kube.delete_pod("goes")
        await kube.create(NodeBuilder("moves-the-revision-on"))
        catching_up = asyncio.create_task(first_list(former.successor(seen)))
        if busy:
            await eventually(
                lambda: asyncio.sleep(0, proxy.seen("list pods")[1:] and proxy.calls[-1].verb == "watch pods")
            )
            await kube.patch(pod_path("stays"), {"metadata": {"labels": {"changed": "later"}}})
        found = await catching_up
    assert {pod.name: pod.node for pod in found} == {"bound": "n", "stays": ""}
    assert [call.query["limit"] for call in proxy.seen("list pods")].count("500") == (1 if busy else 2)


async def test_shards_share_no_node_and_no_pod(kube, start, proxy):
    def pods(name, shard=None):
        pod = PodBuilder(name).requests(cpu=1)
        return (pod.node_selector(SHARD, shard) if shard else pod).replicas(3)

    await kube.create(
        NodeBuilder("plain").allocatable(cpu=2), NodeBuilder("gpu").allocatable(cpu=2).label(SHARD, "gpu")
    )
    rest, gpu = await start(*LONG), await start(*LONG, "--shard", "gpu", via=proxy)
    await kube.create(pods("a"), pods("b", "gpu"), pods("c", "nobody"))
    await asyncio.gather(kube.waiting("a-2"), kube.waiting("b-2"), kube.bound("a-0", "a-1", "b-0", "b-1"))
    assert [node for node in (await kube.nodes_of_pods()).values() if node] == ["plain"] * 2 + ["gpu"] * 2
    assert [lease["metadata"]["name"] for lease in (await kube.request("GET", LEASES))["items"]] == [
        "moorage",
        "moorage-gpu",
    ]
    written = {call.path.split("/")[-2] for call in proxy.writes() if "/pods/" in call.path}
    assert written == {"b-0", "b-1", "b-2"}
    for shard, own in ((rest, "a"), (gpu, "b")):
        await shard.stop()
        assert {pod["name"][0] for pod in shard.replayed()["pods"] if pod["workload"]} == {own}


@pytest.mark.parametrize("flags", [("--shadow", "--leader-elect"), ("--shard=a", "--serve=kueue"), ("--shard=A b",)])
def test_flags_that_cannot_work_are_refused(flags):
    assert moorage("run", *flags).returncode == 2


def history(url):
    result = moorage("replay", "--postgres", url, "--verify", "-o", "json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


async def test_history_in_postgres_survives_a_failover_and_a_deposed_leader_adds_nothing(kube, start, postgres, url):
    await kube.create(nodes(2), batch("early"))
    deposed = await start(*BRIEF, "--postgres", url)
    await assert_unharmed(kube)
    successor = await start(*LONG, env={"MOORAGE_POSTGRES": url})

    async def standby_knows_a_decision():
        result = await asyncio.to_thread(moorage, "history", f"pod/{early}", "--server", server, "-n", "default")
        assert result.returncode == 0, result.stderr
        return "Placed" in result.stdout

    early, server = min(await kube.nodes_of_pods()), f"127.0.0.1:{(await successor.says('listening'))['port']}"
    await eventually(standby_knows_a_decision)
    deposed.process.send_signal(signal.SIGSTOP)
    await successor.says("leading")
    await kube.create(batch("late"))
    await assert_unharmed(kube)
    deposed.process.send_signal(signal.SIGCONT)
    await deposed.says("no longer leading")
    await deposed.stop()
    await successor.stop()
    replayed = history(url)
    assert (replayed["verification"]["decisions"] >= 4, len(replayed["gaps"])) == (True, 1)
    assert {pod["name"]: pod["node"] for pod in replayed["pods"]} == await kube.nodes_of_pods()
    assert [line for each in (deposed, successor) for line in each.lines if postgres.password in line] == []


async def test_while_postgres_is_down_scheduling_and_failover_go_on_and_the_gap_is_marked(kube, start, postgres, url):
    flags = (*LONG, "--postgres", url)
    await kube.create(nodes(30, cpu=100))
    leader, standby = await start(*flags), await start(*flags)
    async with arriving(kube, pause=0.5):
        await more_are_bound(kube, 4)
        await asyncio.to_thread(postgres.stop)
        await leader.says(CANNOT_WRITE)
        await more_are_bound(kube, 4)
        await leader.stop()
        await standby.says(CANNOT_WRITE)
        await more_are_bound(kube, 4)
    await asyncio.to_thread(postgres.start)
    await standby.says("the log is written again")
    await assert_unharmed(kube)
    await standby.stop()
    replayed = history(url)
    assert len(replayed["gaps"]) == 1
    assert {pod["name"]: pod["node"] for pod in replayed["pods"]} == await kube.nodes_of_pods()
