"""Claims in gangs, quota, preemption, holds and consolidation, and in each dialect's queues."""

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    JobBuilder,
    NodeBuilder,
    PodBuilder,
    QueueBuilder,
    ResourceClaimBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
    simulate,
)
from moorage.core.api import RESOURCE_CLAIM, RESOURCE_SLICE, Deleted, cost_of
from moorage.core.fold.snapshot import Snapshot
from moorage.core.state.site import ClusterSite
from tests.support import kueue
from tests.support.dialects import kai_pod, kai_queue, volcano_pod, volcano_queue
from tests.support.scene import Scene
from tests.support.shorthand import AT_ONCE, GPU, JOB, evicted, running, settings, started

DRIVER, NIC = "gpu.nvidia.com", "nic.example.com"
IMPLICIT = "deviceclass.resource.kubernetes.io/"
R, T = DeviceRequestBuilder, ResourceClaimTemplateBuilder
H100 = f"device.attributes['{DRIVER}'].model == 'h100'"
TEMPLATES = [T("one").gpus(1), T("two").gpus(2), T("four").gpus(4), T("h100").request(R().where(H100))]


def cluster(names="a", gpus=4, device_class=DeviceClassBuilder().extended_resource(GPU)):  # noqa: B008
    """Each node's first GPU is an H100, and the others are A100s."""
    slices = [ResourceSliceBuilder(name).gpus(1, model="h100").gpus(gpus - 1, model="a100") for name in names]
    return [[NodeBuilder(name).allocatable(cpu=64) for name in names], slices, device_class, TEMPLATES]


def pod(name, template="one"):
    return PodBuilder(name).claim_template(template).grace(0)


def job(name, template, pods=1):
    claims = [{"name": "gpu", "resourceClaimTemplateName": template}]
    return JobBuilder(name).parallelism(pods).completions(pods).grace(0).template({"spec": {"resourceClaims": claims}})


@pytest.mark.parametrize(("size", "starts"), [(2, 2), (3, 0)])
def test_a_gang_gets_all_its_devices_or_none(size, starts):
    result = simulate(cluster("ab"), pod("g", "h100").gang("g", size).replicas(size), pod("other", "h100").arrives(1))
    assert (running(result, "g"), running(result, "other")) == (starts, 1 if size == 3 else 0)


ASKING = {
    "a template": ([], pod("p")),
    "a resource name": ([], PodBuilder("p").requests(gpus=1)),
    "the implicit name": ([], PodBuilder("p").requests({IMPLICIT + DRIVER: 1})),
    "another class of the same devices": (
        [DeviceClassBuilder("any", DRIVER), T("any").request(R(device_class="any"))],
        pod("p", "any"),
    ),
    "another class's resource name": (
        [DeviceClassBuilder("any", DRIVER).extended_resource("example.com/any")],
        PodBuilder("p").requests({"example.com/any": 1}),
    ),
    "a class of all devices": (
        [
            DeviceClassBuilder("any").merge({"spec": {"selectors": None}}),
            ResourceSliceBuilder("a", NIC).devices(DeviceBuilder("n0")),
            T("any").request(R(device_class="any")),
        ],
        pod("p", "any"),
    ),
    "alternatives": ([T("either").first_available("gpu", R("a").where(H100), R("b"))], pod("p", "either")),
}


@pytest.mark.parametrize("resource", [GPU, IMPLICIT + DRIVER])
@pytest.mark.parametrize(("objects", "asking"), ASKING.values(), ids=ASKING)
def test_a_limit_binds_however_a_gpu_is_asked_for(objects, asking, resource):
    result = simulate(cluster(), objects, QueueBuilder("q").limit({resource: 2}), asking.queue("q").replicas(3))
    assert (running(result), result["p-2"].reason, result.queues["q"].allocated[GPU]) == (2, "OverLimit", "2")


def test_claims_shares_and_plain_requests_add_up_in_one_limit():
    pods = [pod("claim"), PodBuilder("share").gpu_fraction(0.5), PodBuilder("plain").requests(gpus=1).arrives(1)]
    nodes = [cluster(), NodeBuilder("b").allocatable(gpus=4)]
    result = simulate(nodes, QueueBuilder("q").limit(gpus=2), [each.queue("q") for each in pods])
    assert (sorted(started(result)), result.queues["q"].allocated) == (["claim", "share"], {GPU: "1500m"})


def test_all_is_charged_the_most_that_it_could_get_and_then_what_it_got():
    objects = [cluster(), T("all").request(R().all().where(H100)), pod("p", "all").queue("q")]
    assert simulate(objects, QueueBuilder("q").limit(gpus=3))["p"].reason == "OverLimit"
    assert simulate(objects, QueueBuilder("q").limit(gpus=4)).queues["q"].allocated == {GPU: "1"}


def test_a_shared_claim_counts_once_for_as_long_as_any_of_its_pods_runs():
    gang = [PodBuilder(f"s{at}").resource_claim("c").queue("q").gang("g", 3) for at in range(3)]
    gang[0] = gang[0].runs_for(5)
    late = [PodBuilder("joins").resource_claim("c").queue("q").arrives(6), pod("own").queue("q").arrives(7)]
    result = simulate(cluster(), QueueBuilder("q").limit(gpus=2), ResourceClaimBuilder("c").gpus(2), gang, late)
    assert started(result) == {"s0": 0, "s1": 0, "s2": 0, "joins": 6}
    assert result.queues["q"].allocated == {GPU: "2"}


def sharer(name, queue, at=0):
    return PodBuilder(name).resource_claim("c").queue(queue).arrives(at)


def test_a_pod_of_another_queue_is_charged_for_the_claim_that_it_joins():
    queues = [QueueBuilder("q").limit(gpus=2), QueueBuilder("none").limit(gpus=0), QueueBuilder("other")]
    pods = [sharer("z", "q"), sharer("a", "none", 1), sharer("b", "other", 1)]
    result = simulate(cluster(), queues, ResourceClaimBuilder("c").gpus(2), pods)
    assert (result["a"].reason, result["b"].node) == ("OverLimit", "a")
    assert [result.queues[name].allocated for name in ("q", "other")] == [{GPU: "2"}] * 2


def test_a_pod_that_cannot_be_preempted_does_not_join_a_borrowed_claim():
    pods = [sharer("first", "q"), sharer("keeps", "q", 1).non_preemptible()]
    result = simulate(cluster(), QueueBuilder("q").guarantee(gpus=1), ResourceClaimBuilder("c").gpus(4), pods)
    assert list(started(result)) == ["first"]


def test_a_claim_that_a_pod_names_twice_counts_once():
    again = {"spec": {"resourceClaims": [{"name": "again", "resourceClaimName": "c"}]}}
    objects = [QueueBuilder("q").limit(gpus=1), ResourceClaimBuilder("c").gpus(1), sharer("p", "q").merge(again)]
    result = simulate(cluster(), objects, pod("other").replicas(3))
    assert (running(result), result.queues["q"].allocated) == (4, {GPU: "1"})


def running_with_a_claim():
    """A scene in which `first` runs with all four GPUs, and the claim as its watch shows it."""
    scene = Scene(cluster(), ResourceClaimBuilder("c").gpus(4), PodBuilder("first").resource_claim("c"))
    scene.plan()
    first, results = (
        scene.pod("first"),
        [{"request": "gpu", "driver": DRIVER, "pool": "a", "device": f"gpu-{at}"} for at in range(4)],
    )
    mark = ClusterSite(scene.state, scene.policy.node_selector).allocation_mark(first)
    status = {
        "allocation": {"devices": {"results": results, "config": [mark]}},
        "reservedFor": [{"resource": "pods", "name": "first", "uid": first.uid}],
    }
    scene.add(ResourceClaimBuilder("c").gpus(4).merge({"status": status}))
    scene.change(first, node="a")
    scene.add(PodBuilder("next").requests(gpus=1))
    return scene, scene.state.objects(RESOURCE_CLAIM.id)["default/c"]


def test_a_pod_keeps_the_devices_of_a_claim_that_is_deleted_under_it():
    scene, claim = running_with_a_claim()
    scene.delete(claim)
    scene.add(ResourceClaimBuilder("c").uid("other"))
    scene.state = Snapshot.of(scene.state).restore(scene.policy)
    assert (scene.plan(), cost_of(scene.state.members["default/first"].pod)[GPU]) == ({}, 4)
    scene.finish("first")
    assert (scene.plan(), len(scene.state.lost_claims)) == ({"next": "a"}, 0)


def test_our_allocation_is_taken_back_if_the_claim_controller_leaves_it_behind():
    scene, claim = running_with_a_claim()
    scene.finish("first")
    scene.change(claim, body=replace(claim.body, status=replace(claim.body.status, reserved_for=())))
    assert (scene.plan(), list(scene.state.devices.to_release)) == ({"next": "a"}, [claim.key])


@pytest.mark.parametrize("slices", [0, 2])
def test_a_driver_that_restarts_during_a_preemption_gets_nobody_else_evicted(slices):
    low = [PodBuilder(name).requests(gpus=4).grace(600) for name in ("low-0", "low-1")]
    scene = Scene(cluster("ab"), AT_ONCE, low)
    for name, node in scene.plan().items():
        scene.change(scene.pod(name), node=node)
    scene.add(PodBuilder("high").requests(gpus=4).priority(9))
    scene.plan()
    (victim,) = scene.evicting()
    found = scene.state.objects(RESOURCE_SLICE.id)[f"{scene.pod(victim).node}-{DRIVER}"]
    scene.delete(found)
    scene.add([ResourceSliceBuilder(scene.pod(victim).node).gpus(2).pool(slices=slices)] if slices else [])
    scene.plan()
    assert scene.evicting() == [victim]


def test_network_devices_count_under_their_class():
    nics = ResourceSliceBuilder("rack", NIC).devices(*map(DeviceBuilder, "xyz")).reached_from({})
    objects = [
        DeviceClassBuilder(NIC),
        nics,
        T("nic").request(R("nic", NIC)),
        QueueBuilder("q").limit({IMPLICIT + NIC: 2}),
    ]
    assert running(simulate(cluster(), objects, pod("p", "nic").queue("q").replicas(3))) == 2


def test_a_preemptor_evicts_the_one_pod_that_has_the_device_that_it_needs():
    low = [pod(f"low-{at}").arrives(at).grace(30) for at in range(4)]
    result = simulate(cluster(), AT_ONCE, low, pod("high", "h100").priority(9).arrives(10), pod("next").arrives(11))
    assert (evicted(result), result["high"].started, result["high"].claimed) == (["low-0"], 40, result["low-0"].claimed)
    assert result["next"].node is None


def test_nobody_is_evicted_for_a_device_that_does_not_exist():
    big = T("big").request(R(count=2).where(H100))
    assert (
        evicted(simulate(cluster(), big, AT_ONCE, pod("low").replicas(4), pod("high", "big").priority(9).arrives(1)))
        == []
    )


def test_a_guarantee_reclaims_claimed_gpus_for_a_plain_request():
    queues = [QueueBuilder("owner").guarantee(gpus=2), QueueBuilder("guest")]
    result = simulate(
        cluster(),
        queues,
        pod("guest").queue("guest").replicas(4),
        PodBuilder("p").requests(gpus=2).queue("owner").arrives(5),
    )
    assert (len(evicted(result)), result["p"].started) == (2, 5)


def test_a_shared_claim_is_freed_only_by_evicting_all_its_pods():
    sharers = PodBuilder("s").resource_claim("c").grace(0).replicas(2)
    objects = [ResourceClaimBuilder("c").gpus(4), sharers, pod("high").priority(9).arrives(1)]
    result = simulate(cluster(), AT_ONCE, objects)
    assert (evicted(result), result["high"].started) == (["s-0", "s-1"], 1)


def test_no_pod_joins_a_shared_claim_whose_devices_a_preemptor_waits_for():
    sharer = PodBuilder("victim").resource_claim("c")
    pods = [sharer, pod("high").priority(9).arrives(1), sharer.named("joins").arrives(2)]
    result = simulate(cluster(), AT_ONCE, ResourceClaimBuilder("c").gpus(4), pods)
    assert (evicted(result), started(result)) == (["victim"], {"victim": 0, "high": 31})


def test_a_pod_that_shares_a_preemptors_claim_does_not_start_on_the_victims_device():
    high = PodBuilder("high").resource_claim("c").priority(9).arrives(1)
    pods = [pod("victim", "four").grace(30), high, PodBuilder("joins").resource_claim("c").arrives(2)]
    result = simulate(cluster(), AT_ONCE, ResourceClaimBuilder("c").gpus(1), pods)
    assert started(result) == {"victim": 0, "high": 31, "joins": 31}


def test_network_devices_are_reclaimed_from_other_nodes():
    nics = ResourceSliceBuilder("rack", NIC).devices(*map(DeviceBuilder, "xy")).reached_from({})
    objects = [DeviceClassBuilder(NIC), nics, T("nic").request(R("nic", NIC)), T("nics").request(R("nic", NIC, 2))]
    low = [pod("low", "nic").requests(cpu=40).replicas(2), PodBuilder("bystander").requests(cpu=1)]
    result = simulate(cluster("abc"), AT_ONCE, objects, low, pod("high", "nics").priority(9).arrives(1))
    assert (evicted(result), result["high"].started) == (["low-0", "low-1"], 1)


def test_devices_are_held_for_a_starved_pod_and_backfilled_by_what_ends_in_time():
    def timed(name, seconds, at):
        return pod(name).time_limit(seconds).runs_for(seconds).arrives(at)

    pods = [
        timed("first", 3000, 0),
        pod("large", "four").arrives(1),
        timed("long", 9000, 700),
        timed("short", 500, 701),
    ]
    result = simulate(cluster(), pods, pod("endless").arrives(702))
    assert started(result) == {"first": 0, "short": 701, "large": 3000}


def test_consolidation_moves_a_pod_with_a_claim():
    small = [pod(name).owner(JOB).on(name) for name in "ab"]
    result = simulate(cluster("ab"), small, pod("large", "four").arrives(1), config=settings("consolidation"))
    assert (len(evicted(result)), running(result)) == (1, 3)


def test_claims_are_packed():
    result = simulate(cluster("ab"), pod("p").replicas(4), pod("large", "four").arrives(1))
    assert (running(result), evicted(result)) == (5, [])


def gpu_queue(amount, resource=GPU):
    return [kueue.flavor(), kueue.queue("q", groups=[kueue.group(resource, any=amount)])]


def test_kueue_charges_a_job_for_its_templates_before_it_has_pods():
    jobs = [job("first", "one", 2).queue("q").runs_for(10), job("second", "two").queue("q").arrives(1)]
    assert started(simulate(cluster(), gpu_queue(3), jobs)) == {"first-0": 0, "first-1": 0, "second-0": 10}


def test_kueue_admits_a_job_only_once_its_template_exists():
    objects = [cluster(), gpu_queue(2), T("late").gpus(2).arrives(5), job("j", "late").queue("q")]
    result = simulate(objects, job("other", "one").queue("q").arrives(9))
    assert started(result) == {"j-0": 5}


def test_kueue_charges_each_job_that_shares_a_claim():
    claims = {"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "c"}]}}
    jobs = [JobBuilder(name).queue("q").template(claims).arrives(at) for at, name in enumerate("xy")]
    assert running(simulate(cluster(), gpu_queue(2), ResourceClaimBuilder("c").gpus(2), jobs)) == 1


def test_an_admitted_job_goes_on_when_a_larger_node_makes_all_cost_more():
    larger = [NodeBuilder("big").arrives(5), ResourceSliceBuilder("big").gpus(8).arrives(5)]
    work = job("j", "all").completions(2).queue("q").runs_for(10)
    result = simulate(cluster(), larger, gpu_queue(4), T("all").request(R().all()), work)
    assert started(result) == {"j-0": 0, "j-1": 10}


def test_kueue_charges_a_mapped_class_under_its_mapping():
    config = kueue.kueue_settings(resources={"deviceClassMappings": [{"name": "whole", "deviceClassNames": [DRIVER]}]})
    jobs = [job(name, "two").queue("q") for name in "xy"]
    assert running(simulate(cluster(), gpu_queue(3, "whole"), jobs, config=config)) == 1


def test_kueue_admits_no_claim_that_its_queue_does_not_cover():
    result = simulate(cluster(), kueue.flavor(), kueue.queue("q", 8), job("j", "one").requests(cpu=1).queue("q"))
    assert (running(result), GPU in result["j-0"].message) == (0, True)


@pytest.mark.parametrize(("annotations", "admitted"), [({"gpu-fraction": "0.4"}, 2), ({"gpu-memory": "1000"}, 1)])
def test_kueue_charges_shares(annotations, admitted):
    jobs = [JobBuilder(name).queue("q").template({"metadata": {"annotations": annotations}}) for name in "xyz"]
    assert running(simulate(NodeBuilder("n").allocatable(gpus=4).gpu_memory(8000), gpu_queue(1), jobs)) == admitted


def test_a_template_that_is_replaced_after_admission_lifts_no_quota():
    scene = Scene(cluster(), gpu_queue(1), job("j", "one").scheduler().queue("q").suspend())
    scene.plan()
    source = scene.state.objects("Job.batch")["default/j"]
    template = scene.state.objects("ResourceClaimTemplate.resource.k8s.io")["default/one"]
    scene.record(Deleted(template.kind, template.key, template.uid))
    scene.add(T("one").gpus(4).uid("other"))
    scene.change(source, job=replace(source.job, suspended=False))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": source.uid, "controller": True}
    scene.add(pod("j-0").merge({"metadata": {"ownerReferences": [owner]}}))
    assert "j-0" not in scene.plan()
    assert f"ask for more {GPU} than its job was admitted with" in scene.cause("j-0").message


def test_volcano_limits_a_class():
    queue = volcano_queue("q", capability={f"deviceclass/{DRIVER}": 2})
    assert running(simulate(cluster(), queue, volcano_pod("p", queue="q").claim_template("one").replicas(3))) == 2


def test_volcano_reports_a_limit_on_capacity():
    with pytest.raises(ValueError, match=r"capability\[memory.deviceclass/x\] is not implemented"):
        simulate(cluster(), volcano_queue("q", capability={"memory.deviceclass/x": "1Gi"}))


@pytest.mark.parametrize(("driver", "starts"), [(DRIVER, 2), ("gpu.example.com", 2), (NIC, 3)])
def test_kai_counts_a_class_with_gpu_in_its_name_as_gpus(driver, starts):
    objects = [
        DeviceClassBuilder(driver),
        ResourceSliceBuilder("a", driver).gpus(4),
        T("t").request(R(device_class=driver)),
    ]
    pods = kai_pod("p", gpus=0).claim_template("t").replicas(3)
    assert running(simulate(NodeBuilder("a"), objects, kai_queue("q", limit=2), pods)) == starts
