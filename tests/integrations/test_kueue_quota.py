"""Which jobs Kueue's queues admit, and with what."""

import pytest

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, RayJobBuilder, TFJobBuilder, simulate
from tests.support.kueue import (
    VERSION,
    K,
    cluster_queue,
    cohort,
    flavor,
    group,
    job,
    kueue_settings,
    local_queue,
    priorities,
    queue,
    roomy,
    thing,
)
from tests.support.scene import Scene
from tests.support.shorthand import GPU, gpu_nodes, running, started

LENDERS = [*queue("a", 10, lend=4, cohort="c"), *queue("b", 6, borrow=5, cohort="c")]


def most_admitted(name, *others):
    """Return the largest job that this queue admits."""
    fits = [cpu for cpu in range(1, 18) if simulate(roomy(), LENDERS, *others, job("z", cpu, name, at=1))["z-0"].node]
    return max(fits, default=0)


def test_lending_and_borrowing_limits_leave_what_kueue_says_is_available():
    assert (most_admitted("a"), most_admitted("b")) == (16, 10)
    assert (most_admitted("a", job("x", 9, "b")), most_admitted("b", job("x", 9, "b"))) == (7, 1)


@pytest.mark.parametrize(("strategy", "admitted"), [("StrictFIFO", []), ("BestEffortFIFO", ["young-0"])])
def test_a_head_that_does_not_fit_blocks_only_a_strict_queue(strategy, admitted):
    jobs = [job("first", 6), job("old", 5, at=1), job("young", 3, at=2)]
    assert sorted(started(simulate(roomy(), queue("q", 10, queueingStrategy=strategy), jobs))) == ["first-0", *admitted]


def test_jobs_go_by_priority_and_then_by_age():
    jobs = [job("first").runs_for(10), job("y", at=1), job("x", at=2), job("z", at=3, priority=1)]
    result = simulate(roomy(), queue("q", 1), priorities(1), [each.runs_for(10) for each in jobs])
    assert started(result) == {"first-0": 0, "z-0": 10, "y-0": 20, "x-0": 30}


def test_a_job_is_admitted_in_part_with_as_many_pods_as_fit():
    partial = job("j", 2, pods=10).annotation(f"{K}job-min-parallelism", "4")
    assert [running(simulate(roomy(), queue("q", cpu), partial)) for cpu in (7, 8, 13, 20)] == [0, 4, 6, 10]


def test_completions_shrink_too_if_the_job_says_so():
    partial = job("j", pods=10).annotation(f"{K}job-min-parallelism", "4").runs_for(5)
    shrinking = partial.indexed().annotation(f"{K}job-completions-equal-parallelism", "true")
    assert [len(started(simulate(roomy(), queue("q", 6), each))) for each in (partial, shrinking)] == [10, 6]


def test_a_tf_job_costs_the_sum_of_its_roles():
    tf = TFJobBuilder("mnist").default_replicas().parallelism(4, 2).queue("q")
    tf = tf.requests("Worker", cpu=3).requests("PS", cpu=2).requests("Chief", cpu=1)
    assert [running(simulate(roomy(), queue("q", cpu), tf)) for cpu in (16, 17)] == [0, 7]


def test_room_is_held_for_a_submitter_that_comes_after_its_cluster():
    ray = RayJobBuilder("ray").workers("g", 2).requests(cpu=1).queue("q")
    assert [running(simulate(roomy(), queue("q", cpu), ray)) for cpu in (3, 4)] == [0, 4]


def test_quota_of_pods_that_are_no_longer_needed_is_given_back():
    result = simulate(roomy(), queue("q", 3), job("a", pods=3).completions(4).runs_for(10), job("b", 2, at=1))
    assert result["b-0"].started == 10


def typed_nodes():
    return [NodeBuilder(kind).allocatable(cpu=100).label("type", kind) for kind in ("steady", "spot")]


def typed_flavors(**spot):
    return [flavor("steady", nodeLabels={"type": "steady"}), flavor("spot", nodeLabels={"type": "spot"}, **spot)]


def test_flavors_are_tried_in_order_and_confine_the_pods():
    result = simulate(typed_nodes(), typed_flavors(), queue("q", groups=[group(steady=1, spot=1)]), map(job, "abc"))
    assert result.nodes == {"a-0": "steady", "b-0": "spot", "c-0": None}


def test_a_flavor_must_suit_the_selector_and_the_tolerations():
    taint, toleration = {"key": "spot", "effect": "NoSchedule"}, {"key": "spot", "operator": "Exists"}
    setup = [typed_nodes(), typed_flavors(nodeTaints=[taint]), queue("q", groups=[group(spot=9, steady=9)])]
    tolerant = job("b").template({"spec": {"tolerations": [toleration]}})
    result = simulate(setup, job("a"), tolerant, job("c").node_selector("type", "spot"))
    assert result.nodes == {"a-0": "steady", "b-0": "spot", "c-0": None}
    assert "kueue/spot has the taint spot" in result["c-0"].message


def test_a_flavor_gives_its_tolerations():
    tainted = NodeBuilder("n").allocatable(cpu=8).taint("gpu")
    tolerant = flavor(tolerations=[{"key": "gpu", "operator": "Exists"}])
    assert [simulate(tainted, each, queue("q", 8), job("j"))["j-0"].node for each in (flavor(), tolerant)] == [
        None,
        "n",
    ]


@pytest.mark.parametrize(("when", "node"), [("MayStopSearch", "steady"), ("TryNextFlavor", "spot")])
def test_fungibility_says_whether_to_borrow_or_to_try_the_next_flavor(when, node):
    own = queue("q", groups=[group(steady=0, spot=1)], cohort="c", flavorFungibility={"whenCanBorrow": when})
    lender = cluster_queue("lender", groups=[group(steady=1)], cohort="c")
    assert simulate(typed_nodes(), typed_flavors(), own, lender, job("j"))["j-0"].node == node


def test_a_cohort_lends_its_own_quota_down_its_tree():
    tree = [cohort("top", resourceGroups=[group(any=5)]), cohort("mid", parentName="top"), queue("q", 1, cohort="mid")]
    result = simulate(roomy(), tree, job("a", 6), job("b", 1))
    assert (sorted(started(result)), result["b-0"].reason) == (["a-0"], "OverLimit")


def test_jobs_that_need_not_borrow_go_before_those_that_must():
    setup = [queue("a", 1, cohort="c"), queue("b", 1, cohort="c"), priorities(9)]
    assert sorted(started(simulate(roomy(), setup, job("greedy", 2, "a", priority=9), job("modest", 1, "b")))) == [
        "modest-0"
    ]


def test_transformations_charge_one_resource_in_another():
    setup = [flavor("credits"), queue("q", groups=[group(any=100), group("credits", credits=14)])]
    config = kueue_settings(resources={"transformations": [{"input": "cpu", "outputs": {"credits": 1}}]})
    assert running(simulate(roomy(), setup, [job(name, 3) for name in "abcde"], config=config)) == 4


def test_limit_ranges_size_a_job_before_it_has_pods():
    defaults = thing(
        "v1", "LimitRange", "d", "default", spec={"limits": [{"type": "Container", "default": {"cpu": "2"}}]}
    )
    bare = job("j", pods=2).template({"spec": {"containers": None}}).template({"spec": {"containers": [{"name": "c"}]}})
    assert [running(simulate(roomy(), defaults, queue("q", cpu), bare)) for cpu in (3, 4)] == [0, 2]


@pytest.mark.parametrize(
    ("setup", "waiting", "message"),
    [
        (queue("q", 9), job("j", queue="qq"), "there is no LocalQueue default/qq"),
        (local_queue("q"), job("j"), "there is no ClusterQueue q"),
        (queue("q", groups=[group(gone=9)]), job("j"), "there is no ResourceFlavor gone"),
        (queue("q", 9), job("j").requests(memory="1Gi"), "has no quota for memory"),
        (queue("q", 9), job("j", priority=3), "there is no WorkloadPriorityClass p3"),
        (queue("q", 9, namespaceSelector=None), job("j"), "namespace default"),
        (queue("q", 9, namespaceSelector={"matchLabels": {"a": "b"}}), job("j"), "namespace default"),
        (queue("q", 9, stopPolicy="Hold"), job("j"), "ClusterQueue q is stopped"),
        ([cluster_queue("q", 9), local_queue("q", stopPolicy="Hold")], job("j"), "LocalQueue default/q is stopped"),
        (
            queue("q", 9, admissionChecksStrategy={"admissionChecks": [{"name": "multi"}]}),
            job("j"),
            "AdmissionCheck multi",
        ),
        (
            queue("q", 9, concurrentAdmissionPolicy={}),
            job("j"),
            "concurrentAdmissionPolicy: this setting is not supported",
        ),
        (queue("q", 9, borrow=1), job("j"), "needs a cohort"),
        (queue("q", 9), job("j").prebuilt_workload_label("w"), "there is no prebuilt Workload w"),
        (queue("q", 9), job("j").label(f"{K}max-exec-time-seconds", "1h"), "which is no number"),
    ],
)
def test_a_job_that_cannot_be_admitted_says_why(setup, waiting, message):
    result = simulate(roomy(), setup, waiting)
    assert result["j-0"].node is None
    assert message in result["j-0"].message


def test_v1beta1_is_converted():
    old = [cluster_queue(name, 1).merge({"apiVersion": f"{K}v1beta1", "spec": {"cohort": "c"}}) for name in "qr"]
    assert simulate(roomy(), old, local_queue("q"), job("j", 2))["j-0"].node == "big"


def racked(*free):
    nodes = [NodeBuilder(f"n{at}").allocatable(cpu=cpu).label("rack", f"r{at // 2}") for at, cpu in enumerate(free)]
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": "kubernetes.io/hostname"}]
    return [nodes, thing(VERSION, "Topology", "t", spec={"levels": levels}), flavor(topologyName="t"), queue("q", 99)]


@pytest.mark.parametrize(
    ("kind", "free", "nodes"),
    [
        ("required", (3, 0, 2, 2), {"n2", "n3"}),
        ("required", (3, 0, 2, 1), {None}),
        ("preferred", (3, 0, 2, 2), {"n2", "n3"}),
        ("preferred", (3, 0, 1, 0), {"n0", "n2"}),
    ],
)
def test_topology_annotations_keep_a_pod_set_together(kind, free, nodes):
    together = job("j", pods=4).pod_annotation(f"{K}podset-{kind}-topology", "rack")
    assert set(simulate(racked(*free), together).nodes.values()) == nodes


def plain(name, cpu=1):
    return PodBuilder(name).scheduler("default-scheduler").requests(cpu=cpu).label(f"{K}queue-name", "q").grace(0)


def grouped(pod, total):
    return pod.label(f"{K}pod-group-name", "g").annotation(f"{K}pod-group-total-count", str(total))


def test_plain_pods_are_admitted_one_by_one():
    result = simulate(roomy(), queue("q", 2), plain("p").runs_for(10).replicas(3))
    assert sorted(started(result).values()) == [0, 0, 10]


def test_a_pod_that_waits_for_admission_says_why():
    result = simulate(roomy(), queue("q", 2), plain("p", 3))
    assert result["p"].reason == "OverLimit"


def test_a_pod_group_is_admitted_whole_once_it_is_complete():
    pods = [grouped(plain("leader", 2), 3), *grouped(plain("w").arrives(5), 3).replicas(2)]
    assert started(simulate(roomy(), queue("q", 3), pods)) == {}
    assert started(simulate(roomy(), queue("q", 4), pods)) == {"leader": 5, "w-0": 5, "w-1": 5}


def test_a_deployment_is_admitted_pod_by_pod():
    template = job("j").build()["spec"]["template"]
    serving = thing("apps/v1", "Deployment", "d", "default", spec={"replicas": 3, "template": template})
    assert running(simulate(roomy(), queue("q", 2), serving.label(f"{K}queue-name", "q"))) == 2


def test_a_leader_worker_set_is_admitted_group_by_group():
    spec = {"replicas": 2, "leaderWorkerTemplate": {"size": 3, "workerTemplate": job("j").build()["spec"]["template"]}}
    serving = thing("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "s", "default", spec=spec)
    result = simulate(roomy(), queue("q", 5), serving.label(f"{K}queue-name", "q"))
    assert (running(result, "s-0"), running(result, "s-1")) == (3, 0)
    assert {result[pod].reason for pod in result.nodes if pod.startswith("s-1")} == {"OverLimit"}


def test_field_fault_13_a_job_that_no_node_fits_is_not_admitted_and_blocks_nobody():
    busy = [PodBuilder(f"busy-{at}").requests(gpus=4).on(f"n{at}") for at in range(2)]
    setup = [gpu_nodes(2), busy, flavor(), queue("q", groups=[group(any=99), group(GPU, gpus=8)]), flavor("gpus")]
    result = simulate(setup, job("big").requests(gpus=8), job("small", at=1).requests(gpus=4))
    assert (result["big-0"].reason, result["small-0"].started) == ("OverLimit", 1)
    assert simulate(setup, job("big").requests(gpus=8))["big-0"].reason == "Unschedulable"


def test_an_admitted_job_gets_no_more_pods_on_nodes_than_it_was_admitted_with():
    scene = Scene(roomy(), queue("q", 2), job("j", pods=2))
    scene.plan()
    scene.add(job("j", pods=2).suspend(False))
    scene.add(PodBuilder("p").requests(cpu=1).owner(OwnerBuilder("Job", "j", "batch/v1").uid("")).replicas(3))
    assert [name for name in scene.plan() if name.startswith("p-")] == ["p-0", "p-1"]
    assert scene.cause("p-2").reason == "OverLimit"
    scene.delete(scene.pod("p-0"))
    assert "p-2" in scene.plan()
