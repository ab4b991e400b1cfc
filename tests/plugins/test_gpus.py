"""Shares of GPUs and MIG profiles, in placement, quota and eviction."""

import msgspec
import pytest
from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder, ResourceListBuilder, simulate
from moorage.core.api import ALLOTTED, cost_of
from moorage.core.decode.decoder import Decoder
from moorage.plugins.gpus.runtime import CLUSTER_POLICY, detect
from tests.support.device_plugin import uuid
from tests.support.dialects import kai_pod, kai_queue
from tests.support.scene import Scene, decoded, default_policy
from tests.support.shorthand import GPU, JOB, evicted, gpu_pod, running, settings


def node(name="n", gpus=1):
    return NodeBuilder(name).allocatable(cpu=64, gpus=gpus)


def share(name, fraction, devices=1):
    return PodBuilder(name).gpu_fraction(fraction, devices).grace(0)


def test_rests_of_different_devices_do_not_add_up():
    result = simulate(
        node(gpus=2), share("p", 0.6).replicas(3), gpu_pod("whole").arrives(1), share("q", 0.4, 2).arrives(2)
    )
    assert [result[name].devices for name in ("p-0", "p-1", "p-2", "whole", "q")] == [(0,), (1,), (), (), (0, 1)]
    assert "room on one GPU" in result["p-2"].message
    assert "GPUs that nobody shares" in result["whole"].message
    assert "requested: 1 x 0.6, unused: 0, left of shared: 0, 0" in result.fit_errors("p-2").by_node["n"].details[0]


@pytest.mark.parametrize("memory", [None, 46_068])
def test_fractions_count_in_exact_thousandths_whatever_the_memory(memory):
    one = node().gpu_memory(memory) if memory else node()
    result = simulate(one, share("p", 0.1).replicas(11))
    assert (running(result), result.queues["default"].allocated[GPU]) == (10, "1")


def test_a_device_is_whole_again_when_its_last_user_has_gone():
    result = simulate(node(), share("a", 0.2).runs_for(5), share("b", 0.2).runs_for(9), gpu_pod("whole").arrives(1))
    assert (result["whole"].started, result["whole"].devices) == (9, (0,))


def test_a_pod_that_already_runs_has_its_share():
    assert running(simulate(share("there", 0.7).on("n"), node(), share("p", 0.4))) == 1


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        *((share("p", text), "above 0 and below 1") for text in ("0", "1", "1.5", "-0.5", "0,5", "half", "nan", "")),
        (share("p", 0.5).requests(gpus=1), "cannot go with a request for a whole GPU"),
        (share("p", 0.5).gpu_memory(10), "and not both"),
        (share("p", 0.5, devices=0), "a whole number of devices"),
        (PodBuilder("p").annotation("gpu-memory", "2Gi"), "a whole number of MiB"),
        (PodBuilder("p").gpu_memory(2000), "didn't state their GPU memory"),
    ],
)
def test_bad_input_is_refused_with_the_cause(pod, cause):
    result = simulate(node(), pod, share("other", 0.5))
    assert (result["p"].node, result["other"].node) == (None, "n")
    assert cause in result["p"].message


def test_a_gang_of_shares_starts_whole():
    job = JobBuilder("j").parallelism(4).scheduler().suspend(False).pod_annotation("gpu-fraction", "0.5")
    job = job.annotation("moorage.dev/gang-size", "4")
    assert [running(simulate(node(gpus=gpus), job)) for gpus in (1, 2)] == [0, 4]


def test_a_limit_may_be_a_part_of_a_gpu():
    result = simulate(node(gpus=4), QueueBuilder("q").limit(gpus="1500m"), share("p", 0.5).queue("q").replicas(4))
    assert (running(result), result.queues["q"].allocated[GPU]) == (3, "1500m")


def test_memory_is_charged_by_the_device_that_it_is_on():
    nodes = [node("small").gpu_memory(10_000), node("large").gpu_memory(40_000)]
    pod = PodBuilder("p").queue("q").gpu_memory(10_000).node_selector("kubernetes.io/hostname", "large")
    assert running(simulate(nodes, QueueBuilder("q").limit(gpus="750m"), pod.replicas(4))) == 3


@pytest.mark.parametrize("kai", [False, True])
def test_queues_share_one_gpu_fairly(kai):
    def backlog(queue, at):
        pod = kai_pod(queue, queue, gpus=0) if kai else PodBuilder(queue).queue(queue).grace(0)
        return [(kai_queue if kai else QueueBuilder)(queue), pod.gpu_fraction(0.25).arrives(at).replicas(4)]

    result = simulate(node(), backlog("a", 0), backlog("b", 1))
    assert (running(result, "a"), running(result, "b"), len(result.evictions)) == (2, 2, 2)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_mig_profile_costs_its_slices_in_quota_with_or_without_the_plugin(enabled):
    mig = NodeBuilder("n").allocatable(ResourceListBuilder().mig("3g.20gb", 4))
    pods = PodBuilder("p").queue("q").requests(ResourceListBuilder().mig("3g.20gb")).replicas(4)
    result = simulate(mig, QueueBuilder("q").limit(gpus=7), pods, config={"plugins": {"gpus": {"enabled": enabled}}})
    assert (running(result), result.queues["q"].allocated[GPU]) == (2, "6")


@pytest.mark.parametrize(
    ("pod", "gpus"), [(PodBuilder("p").requests(ResourceListBuilder().mig("3g.20gb")), 3), (share("p", 0.5), 0.5)]
)
def test_a_pod_from_a_log_that_knew_no_device_types_costs_the_same(pod, gpus):
    logged = replace(decoded(pod), shared_device="", partitions=())
    assert cost_of(default_policy().typed(logged))[GPU] == gpus


@pytest.mark.parametrize(("small_came", "victims"), [(1, ["big"]), (900, ["small-0", "small-1", "small-2"])])
def test_a_whole_gpu_is_cleared_of_the_shares_that_lose_the_least_work(small_came, victims):
    there = [share("big", 0.8), share("small", 0.3).arrives(small_came).replicas(3)]
    result = simulate(node(gpus=2), there, gpu_pod("urgent").priority(9).arrives(1000))
    assert (evicted(result), result["urgent"].devices) == (victims, result[victims[0]].devices)


def test_a_share_evicts_only_from_one_device():
    result = simulate(node(gpus=2), share("low", 0.25).replicas(8), share("urgent", 0.5).priority(9).arrives(5))
    assert [result[name].devices for name in evicted(result)] == [result["urgent"].devices] * 2


def test_nobody_joins_a_device_that_is_being_cleared():
    urgent, late = gpu_pod("urgent").priority(9).arrives(5), share("late", 0.2).arrives(6)
    result = simulate(node(), share("low", 0.5).grace(30), urgent, late)
    assert (result["urgent"].started, result["late"].node) == (35, None)


def test_consolidation_moves_a_share_to_open_a_device():
    there = [share(name, 0.4).owner(JOB).on(name) for name in "ab"]
    result = simulate(node("a"), node("b"), there, gpu_pod("whole").arrives(5), config=settings("consolidation"))
    assert (len(result.evictions), running(result)) == (1, 3)


@pytest.mark.parametrize(("strategy", "started"), [("fragmentation", 8), ("binpack", 7)])
def test_the_default_keeps_cpu_for_the_gpus_that_need_it(strategy, started):
    nodes = [NodeBuilder("a").allocatable(cpu=16, gpus=4), NodeBuilder("b").allocatable(cpu=64, gpus=4)]
    trainer = gpu_pod("p").requests(cpu=4)
    pods = [trainer.named("first"), PodBuilder("etl").requests(cpu=4).arrives(1), trainer.arrives(2).replicas(7)]
    assert running(simulate(nodes, pods, config=settings("packing", strategy=strategy))) == started + 1


def test_shares_are_packed_on_nodes_that_state_no_memory():
    result = simulate([node(name) for name in "abcd"], share("p", 0.5).replicas(4), gpu_pod("whole").arrives(1))
    assert running(result) == 5


def test_consolidation_joins_shares_within_a_node():
    there = [share("a", 0.5).owner(JOB), share("filler", 0.5).runs_for(2), share("b", 0.5).owner(JOB).arrives(1)]
    result = simulate(node(gpus=2), there, gpu_pod("whole").arrives(5), config=settings("consolidation"))
    assert (len(result.evictions), running(result)) == (1, 3)


def test_a_device_that_a_pod_cannot_use_does_not_count_in_its_charge():
    limit, pod = QueueBuilder("q").limit(gpus="500m"), PodBuilder("p").queue("q").gpu_memory(16_000)
    small, large = node("small").gpu_memory(16_000), node("large").gpu_memory(80_000)
    assert [simulate(each, large, limit, pod)["p"].node for each in (small.cordoned(), small.taint("t"))] == [
        "large"
    ] * 2
    assert "didn't state their GPU memory" in simulate(node(), limit, pod)["p"].message


def test_packing_does_not_empty_the_zone_that_is_asked_for_least():
    nodes = [node(f"n{at}", gpus=2).label("zone", "ab"[at % 2]) for at in range(4)]
    first = [gpu_pod("in-a").node_selector("zone", "a").replicas(2), gpu_pod("free").arrives(1).replicas(4)]
    assert simulate(nodes, first, gpu_pod("in-b").node_selector("zone", "b").arrives(2))["in-b"].node == "n3"


def replicated(strategy="time-slicing", resource=GPU):
    """One GPU that the device plugin offers four times."""
    one = NodeBuilder("n").gpu_memory(16_000).merge({"status": {"allocatable": {resource: "4"}}})
    return one.label(f"{GPU}.replicas", "4").label(f"{GPU}.sharing-strategy", strategy)


@pytest.mark.parametrize(
    "sliced",
    [
        replicated(),
        replicated("mps"),
        replicated(resource=f"{GPU}.shared"),
        node(gpus=4).gpu_memory(16_000).label(f"{GPU}.replicas", "4"),
    ],
    ids=["time-slicing", "MPS", "renamed", "no strategy label"],
)
def test_no_share_starts_on_replicas(sliced):
    result = simulate(sliced, PodBuilder("p").gpu_memory(12_000).replicas(4))
    assert running(result) == 0
    assert "time-slicing or MPS" in result["p-0"].message


def test_a_node_that_says_that_it_has_no_replicas_is_shared():
    plain = node().label(f"{GPU}.replicas", "1").label(f"{GPU}.sharing-strategy", "none")
    assert running(simulate(plain, share("p", 0.5).replicas(2))) == 2


def test_several_replicas_go_only_to_a_pod_that_chooses_them():
    two = PodBuilder("two").requests(gpus=2)
    chooses = two.named("chooses").node_selector(f"{GPU}.sharing-strategy", "time-slicing")
    assert running(simulate(replicated(), chooses, gpu_pod("one"))) == 2
    assert "several are not several GPUs" in simulate(replicated(), two)["two"].message


def test_renamed_replicas_have_a_quota_of_their_own_and_go_with_no_share():
    renamed = f"{GPU}.shared"
    pod = PodBuilder("p").queue("q").requests(ResourceListBuilder().resource(renamed, 1))
    queue = QueueBuilder("q").limit(ResourceListBuilder().gpus(1).resource(renamed, 3))
    result = simulate(replicated(resource=renamed), queue, pod.replicas(4), pod.named("both").gpu_fraction(0.5))
    assert result.queues["q"].allocated == {renamed: "3"}
    assert f"cannot go with a request for {renamed}" in result["both"].message


def test_a_slot_that_an_earlier_release_left_on_two_gpus_takes_both():
    def bound(name, gpu):
        allotted = {"gpu-slots": "0", "gpu-part": "1/4", "gpu-uuids": uuid(gpu)}
        annotations = {f"{ALLOTTED}{key}": value for key, value in allotted.items()}
        return share(name, 0.25).on("n").merge({"metadata": {"annotations": annotations}})

    placed = [Scene(node(gpus=2), bound("a", 0), bound("b", gpu), gpu_pod("whole")).plan() for gpu in (0, 1)]
    assert placed == [{"whole": "n"}, {}]


@pytest.mark.parametrize(
    ("spec", "version", "found"),
    [
        ({}, "v25.10.0", ("nvidia", "k8s.device-plugin.nvidia.com/gpu", False)),
        ({}, "v25.3.4", ("", "", False)),
        ({"cdi": {"enabled": True}}, "v25.3.4", ("nvidia", "k8s.device-plugin.nvidia.com/gpu", False)),
        ({"cdi": {"enabled": False}, "toolkit": {"enabled": False}}, "", ("nvidia", "", False)),
        ({"devicePlugin": {"enabled": False}}, "", ("nvidia", "runtime.nvidia.com/gpu", False)),
        ({"cdi": "nonsense"}, "", ("nvidia", "", False)),
    ],
)
def test_the_runtime_follows_from_the_cluster_policy(spec, version, found):
    metadata = {"name": "p", "labels": {"app.kubernetes.io/version": version}}
    policy = Decoder(CLUSTER_POLICY).decode_or_salvage(msgspec.json.encode({"metadata": metadata, "spec": spec}))
    assert detect([policy.object], "") == found
