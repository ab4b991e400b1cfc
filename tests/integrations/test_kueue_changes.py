"""What becomes of admissions when jobs, pods and classes change under them."""

import hashlib

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, TFJobBuilder, simulate
from moorage.core.api import Phase
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.desired import pods_to_delete
from moorage.core.fold.snapshot import audit
from tests.support.kueue import VERSION, K, flavor, group, job, priorities, queue, roomy, thing
from tests.support.scene import Scene
from tests.support.shorthand import running

WITHIN = {"withinClusterQueue": "LowerPriority"}
QUEUED = PodBuilder("p").requests(cpu=1).label(f"{K}queue-name", "q")


def in_group(pod, name="g", total=2):
    return pod.label(f"{K}pod-group-name", name).annotation(f"{K}pod-group-total-count", str(total))


def admitted_workload(name, count, **spec):
    assignment = {"name": "main", "count": count, "flavors": {"cpu": "any"}, "resourceUsage": {"cpu": str(count)}}
    status = {"admission": {"clusterQueue": "q", "podSetAssignments": [assignment]}}
    return thing(VERSION, "Workload", name, "default", spec={"queueName": "q", **spec}, status=status)


def dumped(builder):
    """As a cluster has it, so that no webhook is applied."""
    return builder.merge({"metadata": {"resourceVersion": "1"}})


def phases(scene):
    return {job_state.resolved.id.name: job_state.phase for job_state in scene.state.jobs.values()}


def test_the_pods_of_a_job_that_was_suspended_late_have_no_part_in_its_admission():
    scene = Scene(roomy(), queue("q", 2), job("j", pods=2).scheduler())
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "controller": True}
    owner["uid"] = scene.state.objects("Job.batch")["default/j"].uid
    scene.add(dumped(PodBuilder("j-left").requests(cpu=1).merge({"metadata": {"ownerReferences": [owner]}})))
    assert phases(scene) == {"j": Phase.WAITING}
    scene.plan()
    assert phases(scene) == {"j": Phase.ADMITTED}


def test_a_large_job_with_quota_is_not_starved_of_nodes():
    stream = [PodBuilder(f"s-{at}").requests(cpu=1).arrives(at * 100).runs_for(350) for at in range(40)]
    big = job("big", 4, at=150).runs_for(10)
    result = simulate(NodeBuilder("n").allocatable(cpu=4), flavor(), queue("q", 4), stream, big)
    assert result["big-0"].started == 1050


def test_a_job_whose_requests_grow_is_admitted_anew():
    def sized(cpu):
        return TFJobBuilder("j").replicas("Worker", 1).requests(cpu=cpu).queue("q").uid("u")

    scene = Scene(roomy(), queue("q", 2), sized(1))
    scene.plan()
    scene.add(sized(6))
    scene.plan()
    (job_state,) = scene.state.jobs.values()
    assert (job_state.phase, job_state.admission_status.stop.reason) == (Phase.WAITING, "OutOfSync")


@pytest.mark.parametrize("second_size", [1, 2], ids=["one role", "two roles"])
def test_a_group_keeps_the_quota_of_a_deleted_pod(second_size):
    first, second = in_group(QUEUED).replicas(2)
    scene = Scene(roomy(), queue("q", 1 + second_size), first, second.requests(cpu=second_size))
    scene.plan()
    scene.delete(scene.pod("p-1"))
    scene.add(job("other"))
    scene.plan()
    assert phases(scene) == {"g": Phase.ADMITTED, "other": Phase.WAITING}
    assert audit(scene.state, scene.policy) == []


def test_a_group_finishes_though_a_pod_that_succeeded_was_deleted():
    scene = Scene(roomy(), queue("q", 2), in_group(QUEUED).replicas(2))
    scene.plan()
    scene.delete(scene.pod("p-0"))
    released = {**scene.pod("p-1").labels, "moorage.dev/admitted": "true"}
    scene.change(scene.pod("p-1"), node="big", gates=(), labels=released, finished=True, succeeded=True)
    assert phases(scene) == {"g": Phase.FINISHED}


def test_a_pod_that_only_has_kueues_mark_from_its_template_is_left_alone():
    scene = Scene(roomy(), queue("q", 2), dumped(QUEUED.label(f"{K}managed", "true")))
    (job_state,) = scene.state.jobs.values()
    assert (pods_to_delete(job_state, scene.state), scene.plan()) == ([], {"p": "big"})


def test_a_stateful_sets_pods_that_kueue_admitted_run_on_and_cost_quota():
    pod = in_group(QUEUED, "w").label(f"{K}managed", "true").label(f"{K}prebuilt-workload-name", "w")
    pod = pod.annotation(f"{K}pod-suspending-parent", "statefulset")
    pods = dumped(pod.annotation(f"{K}role-hash", "main").on("big")).replicas(2)
    scene = Scene(roomy(), queue("q", 2), admitted_workload("w", 2), pods, job("other"))
    scene.plan()
    assert phases(scene) == {"w": Phase.ADMITTED, "other": Phase.WAITING}


def test_a_job_keeps_its_priority_when_its_class_is_deleted():
    scene = Scene(roomy(), priorities(1, 9), queue("q", 1, preemption=WITHIN), job("high", priority=9).uid("u"))
    name = "job-high-" + hashlib.sha1(b"Job\nbatch\nhigh\nu").hexdigest()[:5]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "high", "uid": "u"}
    scene.add(admitted_workload(name, 1, priority=9).merge({"metadata": {"ownerReferences": [owner]}}))
    scene.add(job("low", priority=1))
    scene.delete(scene.state.objects("WorkloadPriorityClass.kueue.x-k8s.io")["p9"])
    scene.plan()
    assert phases(scene) == {"high": Phase.ADMITTED, "low": Phase.WAITING}


def test_a_job_that_cannot_be_preempted_runs_on_nominal_quota_alone():
    firm = [job(name, 2).annotation("moorage.dev/preemptible", "false") for name in "ab"]
    result = simulate(roomy(), queue("q", 3, cohort="c"), queue("r", 9, cohort="c"), firm)
    assert (result["a-0"].node, result["b-0"].message) == (
        "big",
        "it needs 2 cpu of kueue/any, and queue kueue/q has 1 left of its 3",
    )


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (job("j").annotation(f"{K}job-completions-equal-parallelism", "true"), "needs an Indexed Job"),
        (job("j").managed_by(f"{K}multikueue"), "multikueue is not supported"),
        (TFJobBuilder("j").default_replicas().queue("q").managed_by(f"{K}multikueue"), "multikueue is not supported"),
    ],
)
def test_a_job_that_could_never_start_here_is_refused(refused, cause):
    with pytest.raises(MoorageError, match=cause):
        simulate(roomy(), queue("q", 9), refused)


@pytest.mark.parametrize(("name", "runs"), [("default", False), ("other", True)])
def test_a_local_queue_named_default_takes_the_jobs_that_name_none(name, runs):
    unlabelled = JobBuilder("j").requests(cpu=2).suspend(False).scheduler()
    assert running(simulate(roomy(), queue(name, 1), unlabelled)) == runs


def test_the_pods_of_a_job_that_a_real_kueue_admitted_need_no_queue_of_ours():
    config = {"plugins": {"kueue": {"enabled": False}, "kueue-delegate": {"enabled": True}}}
    handed_over = dumped(job("j").moorage_queue("q").scheduler())
    assert simulate(roomy()[0], handed_over, config=config)["j-0"].node == "big"


@pytest.mark.parametrize(("requests", "is_bound"), [({"gpus": 1, "cpu": 2}, True), ({"gpus": 4}, False)])
def test_a_pod_may_bring_a_sidecar_but_no_more_gpus_than_its_job_was_admitted_with(requests, is_bound):
    quota = [flavor(), flavor("gpu"), queue("q", groups=[group(any=9), group("nvidia.com/gpu", gpu=1)])]
    scene = Scene(NodeBuilder("n").allocatable(cpu=9, gpus=8), quota, job("j").requests(gpus=1).scheduler())
    scene.plan()
    scene.add(PodBuilder("p").requests(**requests).label("batch.kubernetes.io/job-name", "j"))
    assert scene.plan() == ({"p": "n"} if is_bound else {})
