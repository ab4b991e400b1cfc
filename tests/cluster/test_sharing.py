"""Queues, evictions and holds against a real API server. The tests play the kubelet and the disruption controller."""

import asyncio

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder
from tests.support.kube import KubeError, collection, eventually, pod_path
from tests.support.process import moorage
from tests.support.proxy import refusal
from tests.support.shorthand import GPU, budget, each, gang, gpu_nodes, gpu_pod

OURS = "moorage.dev/v1alpha1"
QUEUES = collection(OURS, "Queue")
BUDGETS = collection("policy/v1", "PodDisruptionBudget", "default")
OWNER, BORROWER = QueueBuilder("owner").guarantee(gpus=4), QueueBuilder("borrower")
PROTECTIONS = {"cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"}


@pytest.fixture(autouse=True)
async def crds(kube):
    definitions = collection("apiextensions.k8s.io/v1", "CustomResourceDefinition")
    if "queues.moorage.dev" not in str(await kube.request("GET", definitions)):
        await kube.create(yaml.safe_load_all(moorage("crds").stdout))

    async def served():
        found = (await kube.request("GET", definitions))["items"]
        conditions = [each["status"]["conditions"] or () for each in found]
        return all(any((one["type"], one["status"]) == ("Established", "True") for one in each) for each in conditions)

    await eventually(served)
    yield
    await kube.request("DELETE", BUDGETS)


async def terminating(kube, count=0):
    """Name the terminating pods, once there are so many."""

    async def names():
        found = [pod["metadata"]["name"] for pod in await kube.items("Pod") if "deletionTimestamp" in pod["metadata"]]
        return len(found) >= count and [sorted(found)]

    return (await eventually(names))[0]


async def running(kube, *pods):
    """Only a running, ready pod counts against a budget."""
    for pod in await kube.create(*pods):
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await kube.patch(f"{pod_path(pod['metadata']['name'])}/status", {"status": ready})


async def guard(kube, allowed):
    await kube.create(budget({"app": "x"}, minAvailable=1))
    status = {
        "observedGeneration": 1,
        "disruptionsAllowed": allowed,
        "currentHealthy": 9,
        "desiredHealthy": 1,
        "expectedPods": 9,
    }
    await kube.patch(f"{BUDGETS}/x/status", {"status": status})


async def status_of(kube, queue, **expected):
    async def status():
        found = (await kube.request("GET", f"{QUEUES}/{queue}")).get("status", {})
        return found if found.items() >= expected.items() else None

    return await eventually(status)


async def protections_of(kube, node, expected):
    async def agree():
        annotations = (await kube.request("GET", f"/api/v1/nodes/{node}"))["metadata"].get("annotations", {})
        return annotations.keys() - {"moorage.dev/held"} == expected and ("moorage.dev/held" in annotations) == (
            expected == PROTECTIONS
        )

    await eventually(agree)


async def test_reclaim_holds_the_room_for_as_long_as_a_slow_victim_takes(kube, start):
    borrowers = gpu_pod("b", 2, "borrower").grace(600).replicas(2)
    await kube.create(gpu_nodes(1, gpus=4), OWNER, BORROWER, borrowers)
    process = await start()
    await kube.bound("b-0", "b-1")

    await kube.create(gang("g", 2, gpus=2, queue="owner"))

    assert await terminating(kube, 2) == ["b-0", "b-1"]
    await kube.waiting("g-1", "Preempting")
    assert (await kube.pod("g-1"))["status"]["nominatedNodeName"] == "n0"

    async def told():
        conditions = (await kube.pod("b-0"))["status"]["conditions"]
        return [
            each
            for each in conditions
            if (each["type"], each.get("reason")) == ("DisruptionTarget", "PreemptionByScheduler")
        ]

    assert "for gang default/g of queue owner" in (await eventually(told))[0]["message"]
    await protections_of(kube, "n0", PROTECTIONS)

    await kube.delete_pod("b-0")
    await kube.create(gpu_pod("replacement", 2, "borrower"))
    await kube.waiting("replacement", saying="held for gang default/g")
    assert (await kube.nodes_of_pods())["g-0"] is None
    assert "Preempted" in [reason for _, reason, _ in await kube.events("b-1")]

    await kube.delete_pod("b-1")
    assert await kube.bound("g-0", "g-1") == ["n0", "n0"]
    await protections_of(kube, "n0", set())
    await process.stop()
    assert process.replayed()["holds"] == []


async def test_a_restart_with_no_log_keeps_the_room_and_evicts_no_more(kube, start, tmp_path):
    borrowers = [gpu_pod(f"b-{at}", 2, "borrower").on(f"n{at // 2}") for at in range(4)]
    await kube.create(gpu_nodes(2, gpus=4), OWNER, BORROWER, borrowers, gpu_pod("p", 4, "owner"))
    process = await start()
    first, second = await terminating(kube, 2)
    await kube.waiting("p", "Preempting")
    await process.kill()
    (tmp_path / "data").rename(tmp_path / "lost")
    await kube.delete_pod(first)
    eager = QueueBuilder("eager").guarantee(gpus=2).spec(priority=1, preemption="Never")
    await kube.create(eager, gpu_pod("thief", 2, "eager"))

    await start()

    await kube.waiting("thief", saying="held for pod default/p")
    assert await terminating(kube) == [second]
    await kube.delete_pod(second)
    await kube.bound("p")


async def test_a_refused_eviction_kills_nobody_and_means_a_new_plan(kube, start, proxy):
    first, second = each(gang("cheap", 2, gpus=2, queue="borrower"), lambda pod: pod.on("n0"))
    dear = each(gang("dear", 4, queue="borrower"), lambda pod: pod.on("n1"))
    await kube.create(gpu_nodes(2, gpus=4), OWNER, BORROWER)
    # These start first, or in the next second they would have less work to lose than the others.
    await running(kube, dear)
    await running(kube, first, second.label("app", "x"))
    await guard(kube, allowed=1)

    async def spend_the_budget_first(call, forward):
        await kube.patch(f"{BUDGETS}/x/status", {"status": {"disruptionsAllowed": 0}})
        return await forward()

    proxy.inject("POST eviction", spend_the_budget_first, times=2)
    process = await start(via=proxy)
    await kube.create(gpu_pod("p", 4, "owner"))

    assert await terminating(kube, 4) == [f"dear-{at}" for at in range(4)]
    assert "disruption budget" in (await process.says("eviction failed"))["detail"]

    async def renominated():
        return (await kube.pod("p"))["status"].get("nominatedNodeName") == "n1"

    await eventually(renominated)
    await process.stop()
    process.replayed()


async def test_a_budget_covers_the_whole_plan_and_a_throttled_eviction_is_repeated(kube, start, proxy):
    # Only a guarantee overrides a budget, so this preempts by priority within the queue.
    higher = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "higher"}, "value": 9}
    eager = BORROWER.spec(preemptionTiming="Immediate")
    await kube.create(gpu_nodes(1, gpus=4), higher, eager, gpu_pod("p", 4, "borrower").priority_class("higher"))
    await running(kube, gpu_pod("b", 2, "borrower").label("app", "x").on("n0").replicas(2))
    await guard(kube, allowed=1)
    proxy.inject("POST eviction", refusal(429))
    await start(via=proxy)
    await kube.waiting("p")
    assert not proxy.seen("POST eviction")

    await kube.patch(f"{BUDGETS}/x/status", {"status": {"disruptionsAllowed": 2}})

    assert await terminating(kube, 2) == ["b-0", "b-1"]


async def test_once_the_holder_is_deleted_nobody_else_is_evicted(kube, start, proxy):
    await kube.create(
        gpu_nodes(1, gpus=4), OWNER, BORROWER, gpu_pod("b", 4, "borrower").on("n0"), gpu_pod("p", 4, "owner")
    )
    proxy.inject("POST eviction", refusal(429), times=1000)
    process = await start(via=proxy)
    await kube.waiting("p", "Preempting")
    await kube.delete_pod("p")
    assert (await process.says("eviction failed"))["detail"] == "its room was no longer needed"
    assert await terminating(kube) == []


async def test_a_victim_whose_bind_has_not_gone_through_is_not_evicted(kube, start, proxy):
    await kube.create(gpu_nodes(1, gpus=4), OWNER, BORROWER, gpu_pod("b", 4, "borrower"))
    proxy.inject("POST binding", refusal(429), times=1000)
    process = await start(via=proxy)
    await process.says("placed", workload="default/pod/b")
    await kube.create(gpu_pod("p", 4, "owner"))
    await kube.waiting("b")
    proxy.heal()
    await kube.bound("p")
    assert not proxy.seen("POST eviction")
    await process.stop()
    process.replayed()


async def test_a_foreign_pod_in_the_held_room_takes_the_nomination_away(kube, start):
    await kube.create(
        gpu_nodes(1, gpus=4), OWNER, BORROWER, gpu_pod("b", 2, "borrower").on("n0"), gpu_pod("p", 4, "owner")
    )
    await start()
    await kube.waiting("p", "Preempting")
    await kube.create(gpu_pod("foreign").scheduler("other").on("n0"))
    await kube.waiting("p", "Unschedulable")
    assert "nominatedNodeName" not in (await kube.pod("p"))["status"]


async def test_time_limits_and_gang_release_are_separate_causes(kube, start, tmp_path):
    (tmp_path / "config.yaml").write_text("plugins: {elastic: {settings: {releaseAfter: 1}}}")
    await kube.create(gpu_nodes(1), gang("half", 2)[0].on("n0"), gpu_pod("timed").time_limit(1), gpu_pod("free"))
    await start("--config", tmp_path / "config.yaml")

    assert await terminating(kube, 2) == ["half-0", "timed"]

    for name, reason in (("half-0", "GangReleased"), ("timed", "TimeLimitExceeded")):

        async def announced(name=name, reason=reason):
            return reason in [found for _, found, _ in await kube.events(name)]

        await eventually(announced)
    assert "DisruptionTarget" in str((await kube.pod("half-0"))["status"])
    assert "DisruptionTarget" not in str((await kube.pod("timed"))["status"])


async def test_a_reservation_protects_its_node_and_leaves_the_owners_protection_alone(kube, start, tmp_path):
    (tmp_path / "config.yaml").write_text("plugins: {reservation: {settings: {after: 0}}}")
    node = NodeBuilder("n0").allocatable(gpus=8).annotation("karpenter.sh/do-not-disrupt", "true")
    await kube.create(node, gpu_pod("hog").time_limit("1h").on("n0"), gpu_pod("big", 8))
    await start("--config", tmp_path / "config.yaml")
    await kube.waiting("big", saying="expected to start by")
    assert "nominatedNodeName" not in (await kube.pod("big"))["status"]
    await protections_of(kube, "n0", PROTECTIONS)

    await kube.create(gpu_pod("brief").time_limit("30m"))
    await kube.bound("brief")
    await kube.delete_pod("big")
    await protections_of(kube, "n0", {"karpenter.sh/do-not-disrupt"})


async def test_status_follows_usage_and_is_written_only_on_change(kube, start, proxy):
    queue = QueueBuilder("q").spec(limit={GPU: 2, "cpu": 0.5}).guarantee(pool="all", gpus=1)
    await kube.create(gpu_nodes(1), PoolBuilder("all", {}), queue, gpu_pod("p", queue="q").replicas(3))
    await start(via=proxy)

    status = await status_of(kube, "q", running=2, waiting=1, state="Open", allocated={GPU: "2"}, pending={GPU: "1"})

    assert (status["fairShare"][GPU], status["pools"]["all"]["allocated"]) == ("2", {GPU: "2"})
    async with kube.session.get(QUEUES, headers={"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}) as reply:
        assert (await reply.json())["rows"][0]["cells"][:7] == ["q", None, "Open", 2, 1, "2", "2"]
    await kube.waiting("p-2", "OverLimit")
    writes = len(proxy.seen("PATCH status"))
    await kube.create(gpu_pod("unrelated").scheduler("other"))
    await asyncio.sleep(2.5)
    assert len(proxy.seen("PATCH status")) == writes
    for name in ("p-0", "p-1", "p-2"):
        await kube.delete_pod(name)
    await status_of(kube, "q", running=0, waiting=0, allocated={})


async def test_a_bad_queue_is_reported_on_the_object_until_it_is_mended(kube, start):
    await kube.create(
        gpu_nodes(1), QueueBuilder("q").guarantee(gpus=2).limit(gpus=1), gpu_pod("p", queue="q"), gpu_pod("ok")
    )
    await start()
    await kube.bound("ok")
    message = (await status_of(kube, "q", state="Invalid"))["message"]
    assert message == await kube.waiting("p", "InvalidQueue", saying="above its limit")

    await kube.patch(f"{QUEUES}/q", {"spec": {"limit": None}})

    await kube.bound("p")
    assert "message" not in await status_of(kube, "q", state="Open")


@pytest.mark.parametrize("spec", [{"limit": {"memory": "4GB"}}, {"weight": -1}, {"order": "LIFO"}, {"limits": {}}])
async def test_the_schema_refuses(kube, spec):
    with pytest.raises(KubeError, match=next(iter(spec))):
        await kube.create(QueueBuilder("q").spec(**spec))


async def test_a_gang_goes_whole_though_its_first_evictions_answer_is_lost_and_its_room_no_longer_needed(
    kube, start, proxy
):
    async def rehearsed(call, forward):
        return await forward()

    async def landed_unanswered(call, forward):
        await forward()
        await kube.delete_pod("high")
        await asyncio.sleep(0.5)

    await kube.create(gpu_nodes(1), each(gang("g", 2, 4), lambda pod: pod.on("n0")))
    await kube.create(OWNER)
    proxy.inject("POST eviction", rehearsed, times=2)
    proxy.inject("POST eviction", landed_unanswered)
    await start(via=proxy)
    await kube.create(gpu_pod("high", 4, "owner"))
    assert await terminating(kube, 2) == ["g-0", "g-1"]


async def test_what_is_written_on_a_pod_names_no_other_tenant(kube, start):
    await kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "rival"}})
    await kube.create(NodeBuilder("n0").allocatable(gpus=1), gpu_pod("victim").on("n0"))
    await start()
    await kube.create(PodBuilder("secret", "rival").requests(gpus=1).priority_class("system-cluster-critical"))

    async def told():
        return [message for _, reason, message in await kube.events("victim") if reason == "Preempted"]

    assert await eventually(told) == ["evicted to make room for another workload of queue default"]
    await kube.create(gpu_pod("next"))
    await kube.waiting("next")
    assert "secret" not in str([await kube.pod(name) for name in ("victim", "next")])
