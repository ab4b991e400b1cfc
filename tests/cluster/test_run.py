"""`moorage run` on a healthy API server."""

import asyncio
import sqlite3
from contextlib import closing

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.kube import condition, eventually, pod_path
from tests.support.process import moorage

NODE = NodeBuilder("n1").allocatable(cpu=4, memory="8Gi")


async def test_a_pod_is_bound_and_told_so_and_other_pods_are_left_alone(kube, start):
    await kube.create(
        NODE, PodBuilder("theirs").scheduler("default-scheduler"), PodBuilder("gated").gate("example.com/hold")
    )
    scheduler = await start()
    await kube.create(PodBuilder("ours").requests(cpu=1))

    assert await kube.bound("ours") == ["n1"]
    assert await eventually(lambda: kube.events("ours")) == [
        ("Normal", "Scheduled", "Successfully assigned default/ours to n1")
    ]
    assert await kube.nodes_of_pods() == {"ours": "n1", "theirs": None, "gated": None}
    assert condition(await kube.pod("theirs")) == {}
    assert condition(await kube.pod("gated"))["reason"] == "SchedulingGated"

    await kube.patch(pod_path("gated"), {"spec": {"schedulingGates": []}})
    assert await kube.bound("gated") == ["n1"]
    assert await scheduler.status("/healthz") == 200
    await scheduler.stop()
    assert scheduler.replayed()["verification"]["decisions"] == 2


async def test_a_waiting_pod_is_told_why_and_starts_when_room_frees(kube, start):
    await kube.create(
        NODE, NodeBuilder("n2").allocatable(cpu=8).taint("spot"), PodBuilder("hog").requests(cpu=3).on("n1")
    )
    await kube.create(PodBuilder("late").requests(cpu=2))
    kept = {"type": "example.com/Checked", "status": "True"}
    await kube.patch(f"{pod_path('late')}/status", {"status": {"conditions": [kept]}})
    scheduler = await start()

    message = await kube.waiting("late")
    assert message == (
        "no nodes with enough resources were found: 1 node(s) didn't have enough resources: CPU cores. \n"
        "1 node(s) had untolerated taint {spot: }."
    )
    assert await eventually(lambda: kube.events("late")) == [("Warning", "FailedScheduling", message)]
    assert kept["type"] in [each["type"] for each in (await kube.pod("late"))["status"]["conditions"]]
    why = moorage("replay", "--data-dir", scheduler.data_dir, "--why", "late").stdout
    assert "CPU cores, requested: 2, used: 3, capacity: 4" in why

    # A terminating pod still holds its room, which a later pod's turn makes sure has been seen.
    await kube.request("DELETE", pod_path("hog"), gracePeriodSeconds="3600")
    await kube.create(PodBuilder("marker"))
    await kube.bound("marker")
    assert (await kube.nodes_of_pods())["late"] is None

    await kube.delete_pod("hog")
    assert await kube.bound("late") == ["n1"]
    assert condition(await kube.pod("late"))["status"] == "True"


async def test_a_message_follows_the_cluster_and_is_written_only_on_change(kube, start, proxy):
    await kube.create(NODE, PodBuilder("big").requests(cpu=100))
    first = await start(via=proxy)
    await kube.waiting("big", saying="1 node(s)")
    await kube.create(NodeBuilder("n2").allocatable(cpu=4))
    await kube.waiting("big", saying="2 node(s)")
    await first.stop()
    assert first.replayed()["verification"]["decisions"] == 2

    second = await start(via=proxy)
    await second.says("waiting")
    await second.stop()
    assert [call.verb for call in proxy.writes()] == ["PATCH status", "POST events", "PATCH status"]


async def test_a_gang_starts_whole_or_not_at_all(kube, start):
    member = PodBuilder("worker").gang("train", 3)
    await kube.create(NODE, member.requests(cpu=3).replicas(2))
    await start()
    assert await kube.waiting("worker-0", "WaitingForGang") == "gang default/train has 2 of the 3 pods that it needs"

    await kube.create(member.named("launcher").requests(cpu=1))
    for name in ("launcher", "worker-0", "worker-1"):
        await kube.waiting(name, saying="has room for 2 of the 3 pod(s) that must start together")
    assert not any((await kube.nodes_of_pods()).values())

    await kube.create(NodeBuilder("n2").allocatable(cpu=3))
    assert sorted(await kube.bound("launcher", "worker-0", "worker-1")) == ["n1", "n1", "n2"]


async def test_priority_classes_order_the_backlog(kube, start):
    await kube.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    )
    pod = PodBuilder("a").requests(cpu=4)
    await kube.create(NODE, pod, pod.named("b").priority_class("urgent"))
    await start()
    await kube.bound("b")
    await kube.waiting("a")


async def test_a_pod_waits_for_its_claim_and_then_goes_to_its_volume(kube, start):
    access = {"accessModes": ["ReadWriteOnce"]}
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n2"]}]}
    volume = {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/d"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    claim = {
        "metadata": {"name": "data", "namespace": "default"},
        "spec": access | {"resources": {"requests": {"storage": "1Gi"}}},
    }
    dra = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    await kube.create(NODE, NodeBuilder("n2"), {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **claim})
    await kube.create(PodBuilder("reader").claim("data"), PodBuilder("dynamic").merge({"spec": dra}))
    await start()
    await kube.waiting("reader", "WaitingForVolume", saying='"data" is not bound')
    await kube.waiting("dynamic", "WaitingForDevice")

    await kube.create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": access | volume}
    )
    binding = {"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": {"volumeName": "disk"}}
    await kube.patch("/api/v1/namespaces/default/persistentvolumeclaims/data", binding)
    assert await kube.bound("reader") == ["n2"]


async def test_an_undecodable_object_costs_only_its_own_workload(kube, start):
    gang = PodBuilder("mate").gang("g", 2)
    await kube.create(
        NODE, NodeBuilder("n0").allocatable(cpu="1e999"), gang, gang.named("absurd").requests(cpu="1e308")
    )
    await kube.create(PodBuilder("fine").requests(cpu=1))
    scheduler = await start()

    assert await kube.bound("fine") == ["n1"]
    for name in ("absurd", "mate"):
        await kube.waiting(
            name, "InvalidWorkload", saying="pod absurd cannot be read: spec: the request for cpu is over"
        )
    assert {entry["key"] for entry in scheduler.logged("cannot read an object")} == {"default/absurd", "n0"}


async def test_the_node_selector_confines_it_to_a_pool(kube, start):
    await kube.create(
        NODE, NodeBuilder("n2").allocatable(cpu=1).label("pool", "batch"), PodBuilder("p").requests(cpu=1).replicas(2)
    )
    scheduler = await start("--node-selector", "pool in (batch)")
    assert await kube.bound("p-0") == ["n2"]
    await kube.waiting("p-1", saying="1 node(s) were outside the scheduler's node selector")

    await kube.patch("/api/v1/nodes/n1", {"metadata": {"labels": {"pool": "batch"}}})
    assert await kube.bound("p-1") == ["n1"]
    await scheduler.stop()
    assert scheduler.replayed()["verification"]["decisions"] == 3


async def test_shadow_plans_and_writes_nothing_and_its_plans_bind_nobody_later(kube, start, proxy):
    await kube.create(NODE, PodBuilder("p").requests(cpu=3).replicas(2))
    shadow = await start("--shadow", via=proxy)
    await shadow.says("waiting", workload="default/pod/p-1")
    await shadow.stop()

    assert proxy.writes() == []
    planned = [(pod["state"], pod["node"], pod["reason"]) for pod in shadow.replayed()["pods"]]
    assert planned == [("Decided", "n1", None), ("Waiting", None, "Unschedulable")]

    await start()
    assert await kube.bound("p-0") == ["n1"]


async def test_the_log_has_neither_secrets_nor_updates_that_change_nothing(kube, start):
    container = {
        "name": "app",
        "image": "app",
        "command": ["run", "hunter2"],
        "env": [{"name": "KEY", "value": "hunter2"}],
    }
    pod = PodBuilder("p").merge({"spec": {"containers": [container]}})
    await kube.create(
        NODE, pod.annotation("kubectl.kubernetes.io/last-applied-configuration", "hunter2").label("seen", "yes")
    )
    scheduler = await start()
    await kube.bound("p")
    await kube.patch(f"{pod_path('p')}/status", {"status": {"phase": "Running", "podIP": "10.1.1.1"}})
    await kube.create(PodBuilder("marker"))
    await kube.bound("marker")
    await scheduler.stop()

    with closing(sqlite3.connect(scheduler.data_dir / "log.sqlite")) as db:
        events = [event for (event,) in db.execute("SELECT event FROM records")]
    assert sum('"seen":"yes"' in event for event in events) == 2, "once pending and once bound"
    assert "hunter2" not in "".join(events + scheduler.lines)


async def test_sigterm_lets_decided_binds_and_their_events_finish(kube, start, proxy):
    async def slow(call, forward):
        await asyncio.sleep(1)
        return await forward()

    proxy.inject("POST binding", slow, times=100)
    await kube.create(NODE, PodBuilder("w").gang("g", 100).replicas(100), at_once=16)
    scheduler = await start(via=proxy)
    await scheduler.says("placed")
    await scheduler.stop()

    assert set((await kube.nodes_of_pods()).values()) == {"n1"}
    assert len(await kube.items("Event", fieldSelector="reason=Scheduled")) == 100
    times = [call.time for call in proxy.seen("POST binding")]
    assert sum(time < times[0] + 1 for time in times) > 1, "binds were sent before the first was answered"
