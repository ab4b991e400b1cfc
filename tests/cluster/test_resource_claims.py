"""DRA claims on a real API server with the real claim controller. The test is the driver and the kubelet."""

import asyncio
import shutil
import signal
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress

import msgspec
import pytest

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    DeviceTaintRuleBuilder,
    JobBuilder,
    NodeBuilder,
    PodBuilder,
    QueueBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from tests.support.dra import (
    ALPHA_API,
    API,
    CLAIM_CONTROLLER,
    CLAIMS,
    FINALIZER,
    allocate,
    claims_by_name,
    consumer,
    devices_of,
    on_node,
    plane_with_dra,
)
from tests.support.kube import KubeError, collection, eventually, pod_path
from tests.support.shorthand import settings
from tests.support.tenancy import install_crds, status_shows

GPU = "gpu.nvidia.com"
CLASS = DeviceClassBuilder().config(GPU, {"from": "class"}).extended_resource("nvidia.com/gpu")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with plane_with_dra(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture(scope="module")
def controller(plane):
    with plane.controller_manager(CLAIM_CONTROLLER) as process:
        yield process


@pytest.fixture(autouse=True)
async def _cluster(kube, controller):
    await kube.create(CLASS, [NodeBuilder(name).label("zone", name).allocatable(cpu=8) for name in "ab"])
    yield
    await kube.request("DELETE", collection("batch/v1", "Job", "default"), propagationPolicy="Background")
    await kube.request("DELETE", collection("v1", "Pod", "default"), gracePeriodSeconds="0")
    for name in await kube.nodes_of_pods():
        await kube.patch(pod_path(name), {"metadata": {"finalizers": None}})
    await kube.request("DELETE", CLAIMS)
    for name in await claims_by_name(kube):
        with suppress(KubeError):
            await kube.patch(f"{CLAIMS}/{name}", {"metadata": {"finalizers": None}})
    await kube.request("DELETE", collection(API, "ResourceClaimTemplate", "default"))
    for version, kind in ((API, "ResourceSlice"), (API, "DeviceClass"), (ALPHA_API, "DeviceTaintRule")):
        await kube.request("DELETE", collection(version, kind))


def with_claim(name, request=None, pod=None):
    """Return a pod, and a claim of the same name for it."""
    claim = ResourceClaimBuilder(name).request(request or DeviceRequestBuilder())
    return [claim, (pod or PodBuilder(name)).named(name).resource_claim(name)]


async def claim(kube, name):
    return await kube.request("GET", f"{CLAIMS}/{name}")


async def generated_claim(kube, pod):
    (status,) = (await kube.pod(pod))["status"]["resourceClaimStatuses"]
    return await claim(kube, status["resourceClaimName"])


async def allocated(kube, name, holds=bool):
    """Wait until the claim's devices satisfy the predicate, and return the claim."""

    async def found():
        return holds(devices_of(latest := await claim(kube, name))) and latest

    return await eventually(found)


async def verified(scheduler):
    await scheduler.stop()
    assert scheduler.replayed()["verification"]["decisions"]


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def claims_watch_held(proxy):
    """Keep all changes of claims from Moorage meanwhile."""
    resumed = asyncio.Event()

    async def hold(call, forward):
        await resumed.wait()
        return await forward()

    await proxy.cut_watch("watch resourceclaims", hold, times=10)
    yield
    proxy.heal()
    resumed.set()


async def test_a_generated_claim_is_allocated_as_the_kubelet_needs_it_and_is_released_after_its_pod(kube, start):
    fast = DeviceRequestBuilder("fast", count=2).where(f"device.attributes['{GPU}'].model == 'h100'")
    template = ResourceClaimTemplateBuilder("t").first_available("gpu", fast, DeviceRequestBuilder("any"))
    template = template.config(GPU, {"from": "claim"}).config(GPU, {"from": "unchosen"}, ["gpu/any"])
    slices = ResourceSliceBuilder("a").gpus(1, model="a100"), ResourceSliceBuilder("b").gpus(2, model="h100")
    await kube.create(slices, template)
    scheduler = await start()
    await kube.create(PodBuilder("p").claim_template("t"))

    assert await kube.bound("p") == ["b"]
    found = await generated_claim(kube, "p")
    results = [{"request": "gpu/fast", "driver": GPU, "pool": "b", "device": each} for each in ("gpu-0", "gpu-1")]
    config = [
        {"source": "FromClass", "requests": ["gpu/fast"], "opaque": {"driver": GPU, "parameters": {"from": "class"}}},
        {"source": "FromClaim", "opaque": {"driver": GPU, "parameters": {"from": "claim"}}},
        {"source": "FromClass", "opaque": {"driver": "terms.moorage.dev", "parameters": {"queue": "default"}}},
    ]
    assert found["metadata"]["finalizers"] == [FINALIZER]
    assert found["status"]["allocation"].pop("allocationTimestamp")
    assert found["status"] == {
        "allocation": {"devices": {"results": results, "config": config}, "nodeSelector": on_node("b")},
        "reservedFor": [consumer(await kube.pod("p"))],
    }

    await kube.create(PodBuilder("next").claim_template("t").node_selector("zone", "b"))
    await kube.waiting("next", saying="enough")
    await kube.finish("p")
    await kube.bound("next")
    assert devices_of(await generated_claim(kube, "next")) == ["b/gpu-0", "b/gpu-1"]
    await verified(scheduler)


async def test_a_gang_and_many_single_pods_each_share_a_claim(kube, start):
    gang = PodBuilder("member").resource_claim("gang").gang("g", 3).replicas(3)
    singles = PodBuilder("single").resource_claim("singles").replicas(40)
    claims = [ResourceClaimBuilder(name).gpus(1) for name in ("gang", "singles")]
    await kube.create([ResourceSliceBuilder(name).gpus(1) for name in "ab"], claims)
    pods = await kube.create(gang, singles)
    scheduler = await start()

    for name, users in (("gang", pods[:3]), ("singles", pods[3:])):
        (node,) = set(await kube.bound(*(pod["metadata"]["name"] for pod in users)))
        found = await claim(kube, name)
        assert devices_of(found) == [f"{node}/gpu-0"]
        assert {each["uid"] for each in found["status"]["reservedFor"]} == {pod["metadata"]["uid"] for pod in users}
    assert not scheduler.logged("preparation failed")


async def test_a_gang_gets_all_its_devices_or_none(kube, start):
    members = [with_claim(name, pod=PodBuilder(name).gang("g", 3)) for name in "pqr"]
    await kube.create(ResourceSliceBuilder("a").gpus(2), members)
    await start()
    await kube.waiting("p")
    assert not any(map(devices_of, (await claims_by_name(kube)).values()))

    await kube.create(ResourceSliceBuilder("b").gpus(1))
    await kube.bound(*"pqr")
    given = sorted(devices_of(each) for each in (await claims_by_name(kube)).values())
    assert given == [["a/gpu-0"], ["a/gpu-1"], ["b/gpu-0"]]


async def test_claims_take_rounded_shares_of_a_device_until_it_is_full(kube, start):
    def asking(name, memory):
        return with_claim(name, DeviceRequestBuilder().capacity("memory", memory))

    policy = {"default": "8Gi", "validRange": {"min": "4Gi", "step": "4Gi"}}
    device = DeviceBuilder("gpu-0").shareable().capacity("memory", "40Gi", policy)
    await kube.create(ResourceSliceBuilder("a").devices(device), asking("p", "10Gi"), with_claim("q"))
    await start()
    await kube.bound("p", "q")
    await kube.create(asking("large", "21Gi"))
    await kube.waiting("large", saying="enough free")
    await kube.create(asking("r", "20Gi"))
    await kube.bound("r")

    results = [(await claim(kube, name))["status"]["allocation"]["devices"]["results"][0] for name in "pqr"]
    assert [each["consumedCapacity"] for each in results] == [{"memory": size} for size in ("12Gi", "8Gi", "20Gi")]
    assert len({uuid.UUID(each["shareID"]) for each in results}) == 3


async def test_a_taint_of_a_slice_or_of_a_rule_bars_a_device_unless_it_is_tolerated(kube, start):
    gpus = ResourceSliceBuilder("a").devices(DeviceBuilder("gpu-0").taint("xid"), DeviceBuilder("gpu-1"))
    await kube.create(gpus, DeviceTaintRuleBuilder("drain", "drain", device="gpu-1"), with_claim("p"))
    await start()
    await kube.waiting("p", saying="untolerated taint")

    await kube.create(with_claim("tolerant", DeviceRequestBuilder().tolerates("xid")))
    assert devices_of(await allocated(kube, "tolerant")) == ["a/gpu-0"]
    await kube.request("DELETE", f"{collection(ALPHA_API, 'DeviceTaintRule')}/drain")
    await kube.bound("p", "tolerant")
    assert devices_of(await claim(kube, "p")) == ["a/gpu-1"]


async def test_a_pod_waits_for_its_binding_conditions_and_a_failure_takes_the_allocation_back(kube, start):
    async def report(condition):
        true = {"type": condition, "status": "True", "reason": "Test", "lastTransitionTime": "2025-01-01T00:00:00Z"}
        device = {"driver": GPU, "pool": "rack", "device": "gpu-0", "conditions": [true | {"message": ""}]}
        await kube.patch(f"{CLAIMS}/p/status", {"status": {"devices": [device]}})

    device = DeviceBuilder("gpu-0").binding_conditions("Attached", "Broken")
    await kube.create(ResourceSliceBuilder("rack").devices(device).reached_from({"zone": "b"}), with_claim("p"))
    scheduler = await start()
    await kube.waiting("p", "WaitingForDevice", "to report Attached")
    allocation = (await claim(kube, "p"))["status"]["allocation"]
    (result,) = allocation["devices"]["results"]
    assert (result["bindingConditions"], result["bindingFailureConditions"]) == (["Attached"], ["Broken"])
    assert allocation["nodeSelector"] == on_node("b")
    assert allocation["allocationTimestamp"]

    async def allocated_anew():
        status = (await claim(kube, "p"))["status"]
        return "allocation" in status and "devices" not in status

    await report("Broken")
    await scheduler.says("preparation failed", detail=f'device {GPU}/rack/gpu-0 of resourceclaim "p" reports Broken')
    await eventually(allocated_anew)
    assert await kube.nodes_of_pods() == {"p": None}

    await report("Attached")
    assert await kube.bound("p") == ["b"]
    await verified(scheduler)


async def test_a_wait_for_binding_conditions_ends_at_the_timeout(kube, start, tmp_path):
    (config := tmp_path / "config.yaml").write_bytes(msgspec.json.encode(settings("resource-claims", timeout="1s")))
    device = DeviceBuilder("gpu-0").binding_conditions("Attached", "Broken")
    await kube.create(ResourceSliceBuilder("a").devices(device), with_claim("p"))
    scheduler = await start("--config", config)
    waited = f'after 1s, it waits for device {GPU}/a/gpu-0 of resourceclaim "p" to report Attached'
    await scheduler.says("preparation failed", detail=waited)


async def lose_the_log(process):
    await process.kill()
    shutil.rmtree(process.data_dir)


async def has_terms(kube, name):
    async def recorded():
        conditions = (await kube.pod(name))["status"].get("conditions", ())
        return any(each["type"] == "moorage.dev/StartTerms" for each in conditions)

    await eventually(recorded)


async def test_a_tenant_that_removes_the_finalizer_does_not_keep_the_device_though_the_log_is_lost(kube, start):
    await kube.create(ResourceSliceBuilder("a").gpus(1), with_claim("first"))
    process = await start()
    await kube.bound("first")
    await lose_the_log(process)
    await kube.patch(f"{CLAIMS}/first", {"metadata": {"finalizers": None}})
    await kube.create(with_claim("next"))
    await kube.request("DELETE", f"{collection('v1', 'Pod', 'default')}/first", gracePeriodSeconds="0")
    await start()
    assert await kube.bound("next") == ["a"]
    assert devices_of(await claim(kube, "first")) == []


async def test_pods_keep_the_devices_of_deleted_claims_though_the_log_is_lost(plane, kube, start):
    pods = with_claim("ours"), PodBuilder("extended").requests(gpus=1)
    await kube.create(ResourceSliceBuilder("a").gpus(3), pods)
    process = await start()
    await kube.bound("ours", "extended")
    with plane.kube_scheduler("other"):
        await kube.create(with_claim("theirs", pod=PodBuilder("theirs").scheduler("other")))
        for name in ("ours", "extended", "theirs"):
            await has_terms(kube, name)
    given = devices_of(await claim(kube, "ours"))
    await lose_the_log(process)
    for name in await claims_by_name(kube):
        await kube.patch(f"{CLAIMS}/{name}", {"metadata": {"finalizers": None}})
    await kube.request("DELETE", CLAIMS)
    await kube.create(ResourceClaimBuilder("ours").gpus(1), with_claim("next"))

    scheduler = await start()
    await kube.waiting("next", saying="enough")
    await kube.finish("ours")
    await kube.bound("next")
    assert devices_of(await claim(kube, "next")) == given
    await verified(scheduler)


async def test_another_schedulers_pod_that_shares_a_claim_is_charged_and_gives_way_to_a_guarantee(plane, kube, start):
    async def pod_of_the_job():
        return next((each for each in await kube.items("Pod") if each["metadata"]["name"].startswith("joins")), None)

    async def is_leaving():
        return "deletionTimestamp" in (await pod_of_the_job())["metadata"]

    await install_crds(kube)
    queues = QueueBuilder("guest").limit(gpus=2), QueueBuilder("owner").guarantee(gpus=4)
    first = with_claim("first", DeviceRequestBuilder(count=2), PodBuilder("first").queue("guest"))
    await kube.create(ResourceSliceBuilder("a").gpus(4), queues, first)
    process = await start()
    await kube.bound("first")
    await lose_the_log(process)
    spec = {"schedulerName": "other", "resourceClaims": [{"name": "gpu", "resourceClaimName": "first"}]}
    with plane.controller_manager("job-controller"):
        with plane.kube_scheduler("other"):
            await kube.create(JobBuilder("joins").suspend(False).backoff_limit(0).template({"spec": spec}))
            await kube.bound(name := (await eventually(pod_of_the_job))["metadata"]["name"])
        await kube.delete_pod("first")

        scheduler = await start()
        await status_shows(kube, "Queue", "guest", lambda status: status["allocated"].get("nvidia.com/gpu") == "2")
        await kube.create(PodBuilder("more").queue("guest").requests(gpus=1))
        await kube.waiting("more", "OverLimit")
        await kube.create(PodBuilder("own").queue("owner").requests(gpus=4))
        await eventually(is_leaving)
        await kube.delete_pod(name)
        await kube.bound("own")
        job = await kube.request("GET", f"{collection('batch/v1', 'Job', 'default')}/joins")
        assert "failed" not in job["status"]
    await verified(scheduler)


async def test_an_extended_resource_gets_a_claim_that_the_status_maps_to_the_containers(kube, start):
    pod = PodBuilder("p").requests(gpus=1).container(cpu=1).container(gpus=2).init_container(gpus=2)
    await kube.create(ResourceSliceBuilder("b").gpus(4), pod, PodBuilder("simple").requests(gpus=1))
    scheduler = await start()
    assert await kube.bound("p", "simple") == ["b", "b"]

    async def devices_by_container(name):
        pod = await kube.pod(name)
        status = pod["status"]["extendedResourceClaimStatus"]
        found = await claim(kube, status["resourceClaimName"])
        assert found["metadata"]["annotations"] == {"resource.kubernetes.io/extended-resource-claim": "true"}
        assert [each["uid"] for each in found["metadata"]["ownerReferences"]] == [pod["metadata"]["uid"]]
        assert (found["metadata"]["finalizers"], found["status"]["reservedFor"]) == ([FINALIZER], [consumer(pod)])
        assert {each["resourceName"] for each in status["requestMappings"]} == {"nvidia.com/gpu"}
        results = found["status"]["allocation"]["devices"]["results"]
        requests = {each["containerName"]: each["requestName"] for each in status["requestMappings"]}
        return [
            {each["device"] for each in results if each["request"] == requests.get(container["name"])}
            for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
        ]

    (init, first, without, third), (simple,) = await devices_by_container("p"), await devices_by_container("simple")
    assert [len(each) for each in (first, without, third, simple)] == [1, 0, 2, 1]
    assert len(first | third | simple) == 4
    assert init == third
    await verified(scheduler)


async def test_a_preemption_passes_a_device_on_only_once_the_controller_has_released_it(kube, start, controller):
    async def is_evicted():
        return "deletionTimestamp" in (await kube.pod("low"))["metadata"]

    urgent = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "urgent"},
        "value": 90,
    }
    await kube.create(urgent, ResourceSliceBuilder("a").gpus(1), with_claim("low"))
    scheduler = await start()
    await kube.bound("low")

    with frozen(controller):
        await kube.create(with_claim("high", pod=PodBuilder("high").priority_class("urgent")))
        await eventually(is_evicted)
        await kube.delete_pod("low")
        await kube.waiting("high", "WaitingForDevice", "to be released")
        assert [devices_of(await claim(kube, name)) for name in ("low", "high")] == [["a/gpu-0"], []]
    assert await kube.bound("high") == ["a"]
    assert [devices_of(await claim(kube, name)) for name in ("low", "high")] == [[], ["a/gpu-0"]]
    await verified(scheduler)


@pytest.mark.parametrize("log", ["kept", "lost"])
async def test_a_kill_between_the_allocation_and_the_bind_leaks_nothing(kube, start, proxy, log):
    async def never_arrive(call, forward):
        await asyncio.Event().wait()

    async def all_binds_sent():
        return len(proxy.seen("POST binding")) == 4

    stays = PodBuilder("stays").node_selector("zone", "a").tolerates("drain")
    pods = with_claim("stays", pod=stays), with_claim("deleted"), with_claim("moves")
    await kube.create(ResourceSliceBuilder("a").gpus(4), pods, stays.named("extended").requests(gpus=1))
    proxy.inject("POST binding", never_arrive, times=4)
    first = await start(via=proxy)
    await eventually(all_binds_sent)
    await first.kill()
    assert sum(len(devices_of(each)) for each in (await claims_by_name(kube)).values()) == 4

    if log == "lost":
        shutil.rmtree(first.data_dir)
    # One pod goes, and another can no longer run where its claim is allocated. A new one needs both their devices.
    await kube.delete_pod("deleted")
    await kube.patch("/api/v1/nodes/a", {"spec": {"taints": [{"key": "drain", "effect": "NoSchedule"}]}})
    await kube.create(ResourceSliceBuilder("b").gpus(1), with_claim("heir", DeviceRequestBuilder(count=2), stays))
    second = await start()

    assert await kube.bound("stays", "extended", "heir", "moves") == ["a", "a", "a", "b"]
    given = [each for one in (await claims_by_name(kube)).values() for each in devices_of(one)]
    assert sorted(given) == ["a/gpu-0", "a/gpu-1", "a/gpu-2", "a/gpu-3", "b/gpu-0"]
    await verified(second)


async def test_a_lagging_watch_fails_no_pod_and_hides_no_earlier_allocation(kube, start, proxy):
    slices = ResourceSliceBuilder("a").gpus(2), ResourceSliceBuilder("b").gpus(1)
    claims, pods = zip(
        *(with_claim(name, pod=PodBuilder(name).node_selector("zone", name)) for name in "ab"), strict=True
    )
    await kube.create(slices, claims, ResourceClaimBuilder("theirs").gpus(1))
    scheduler = await start(via=proxy)

    async def has_looked_again():
        return len(proxy.seen("GET b")) > 0 or scheduler.logged("preparation failed")

    async with claims_watch_held(proxy):
        await allocate(
            kube, "theirs", [{"request": "gpu", "driver": GPU, "pool": "a", "device": "gpu-0"}], on_node("a")
        )
        await kube.create(pods)
        assert devices_of(await allocated(kube, "a")) == ["a/gpu-0"]
        await eventually(has_looked_again)
        assert await kube.nodes_of_pods() == {"a": None, "b": None}

    await kube.bound("a", "b")
    assert [devices_of(await claim(kube, name)) for name in ("theirs", "a")] == [["a/gpu-0"], ["a/gpu-1"]]
    (failure,) = scheduler.logged("preparation failed")
    assert failure["detail"] == 'a device that was chosen for resourceclaim "a" has been given to another claim'
    await verified(scheduler)


async def history_of_claims(kube, since):
    """List each version of each claim after this resourceVersion, in the order of the writes."""
    (last,) = await kube.create(ResourceClaimBuilder("end-of-history").gpus(1))
    versions = []
    async with kube.session.get(CLAIMS, params={"watch": "true", "resourceVersion": since}) as watch:
        while (found := msgspec.json.decode(await watch.content.readline())["object"]) != last:
            versions.append(found)
    return versions


async def test_beside_kube_scheduler_no_pod_of_ours_gets_a_device_that_was_given_away_earlier(
    plane, kube, start, proxy
):
    ours, theirs = ([f"{whose}-{index}" for index in range(8)] for whose in ("ours", "theirs"))
    pods = {name: PodBuilder(name).resource_claim(name) for name in ours}
    pods |= {name: PodBuilder(name).resource_claim(name).scheduler("other") for name in theirs}
    created = await kube.create(
        ResourceSliceBuilder("a").gpus(24), [ResourceClaimBuilder(each).gpus(1) for each in pods]
    )
    scheduler = await start(via=proxy)

    with plane.kube_scheduler("other"):
        # The first pods are sure to collide, and the others race.
        async with claims_watch_held(proxy):
            await kube.create(pods[name] for name in theirs[:2])
            await kube.bound(*theirs[:2])
            await kube.create(pods[name] for name in ours[:2])
            await allocated(kube, ours[0])
        await kube.create(
            [(pods[one], pods[other]) for one, other in zip(theirs[2:], ours[2:], strict=True)], at_once=4
        )
        await kube.bound(*pods)

    holds, came_second, collisions = {}, {}, 0
    for version in await history_of_claims(kube, created[-1]["metadata"]["resourceVersion"]):
        name, devices = version["metadata"]["name"], devices_of(version)
        if devices and not holds.get(name):
            came_second[name] = devices in holds.values()
            collisions += came_second[name] and name in ours
        holds[name] = devices
    assert collisions
    assert not [name for name in ours if came_second[name] or not holds[name]]
    await verified(scheduler)
