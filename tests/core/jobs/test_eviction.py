"""Which pods of a job may be evicted, and what is done to the job so that it does not fail."""

import pytest

from moorage.adapters.testing import PodBuilder, QueueBuilder, RayClusterBuilder, RayJobBuilder, simulate
from moorage.core.fold.jobs.mutations import requeue, resume, track, untrack
from tests.support import kueue
from tests.support.job_manifests import batch, kubeflow, node, ours, spark_application
from tests.support.scene import default_policy
from tests.support.shorthand import evicted, running, started

URGENT = PodBuilder("urgent").requests(cpu=1).priority(9).arrives(100).runs_for(10)
ELASTIC = {"elasticPolicy": {"minReplicas": 1}}
FINALIZER = "batch.kubernetes.io/job-tracking"


def never(job):
    return job.merge({"spec": {"pytorchReplicaSpecs": {"Worker": {"restartPolicy": "Never"}}}})


@pytest.mark.parametrize(
    ("job", "victims"),
    [
        (kubeflow("PyTorchJob", "pytorch", spec=ELASTIC, Worker=3), 1),
        (never(kubeflow("PyTorchJob", "pytorch", spec=ELASTIC, Worker=3)), 3),
        (kubeflow("PyTorchJob", "pytorch", spec=ELASTIC | {"runPolicy": {"backoffLimit": 1}}, Worker=3), 3),
        (kubeflow("TFJob", "tf", spec={"runPolicy": {"schedulingPolicy": {"minAvailable": 1}}}, Worker=3), 3),
        (batch(3), 1),
    ],
    ids=["restarts", "never restarts", "counts restarts", "TFJob", "Job"],
)
def test_a_job_loses_an_extra_alone_only_if_its_operator_takes_that(job, victims):
    result = simulate(node(3), job, URGENT)
    assert (len(evicted(result)), running(result, "j")) == (victims, 3)


@pytest.mark.parametrize(
    ("job", "victims"),
    [
        (spark_application(3), 1),
        (ours(RayClusterBuilder("j").workers("g", 3, least=2)), 1),
        (ours(RayClusterBuilder("j").workers("g", 3)), 4),
        (ours(RayJobBuilder("j").workers("g", 3, least=0).submission_mode("HTTPMode")), 4),
    ],
    ids=["Spark", "above minReplicas", "at minReplicas", "RayJob"],
)
def test_a_job_that_needs_its_size_only_to_start_loses_one_worker(job, victims):
    result = simulate(node(4), job, URGENT)
    assert (len(evicted(result)), running(result, "j")) == (victims, 4)


def test_a_resume_sets_no_field_that_an_owner_names_in_the_annotation():
    job = batch(1).suspend().annotation("moorage.dev/requeued", "preempted")
    manifest = job.annotation("moorage.dev/restore", '[[["spec", "parallelism"], 500]]').build()
    resume(manifest, default_policy().jobs_by_name["Job"])
    assert (manifest["spec"]["suspend"], manifest["spec"]["parallelism"]) == (False, 1)


def test_a_ray_job_that_keeps_its_cluster_is_suspended_all_the_same_and_restored():
    builder = ours(RayJobBuilder("j").workers("g", 1).submission_mode("HTTPMode")).shutdown_after_job_finishes(False)
    assert set(started(simulate(node(2), builder, URGENT), "j").values()) == {115}
    job, kind = (
        builder.merge({"spec": {"deletionStrategy": {"onSuccess": {}}}}).build(),
        default_policy().jobs_by_name["RayJob"],
    )
    before = dict(job["spec"])
    requeue(job, kind, "preempted")
    assert (job["spec"]["suspend"], job["spec"]["shutdownAfterJobFinishes"], "deletionStrategy" in job["spec"]) == (
        True,
        True,
        False,
    )
    resume(job, kind)
    assert (job["spec"], job["metadata"].get("annotations") or {}) == (before, {})


IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
IGNORE_SIDECAR = {"action": "Ignore", "onExitCodes": {"containerName": "sidecar", "operator": "NotIn", "values": [42]}}


def fail_on(operator, *codes):
    return {"action": "FailJob", "onExitCodes": {"operator": operator, "values": list(codes)}}


@pytest.mark.parametrize(
    ("rules", "victims"),
    [
        ([fail_on("In", 42)], ["j-0"]),
        ([IGNORE, fail_on("NotIn", 42)], ["j-0"]),
        ([fail_on("NotIn", 42), IGNORE], []),
        ([fail_on("In", 137)], []),
        ([fail_on("In", 1)], []),
        ([IGNORE_SIDECAR, fail_on("NotIn", 42)], []),
        ([IGNORE | {"action": "FailJob"}], []),
    ],
)
def test_a_job_whose_failure_policy_a_stop_would_trip_is_not_preempted(rules, victims):
    job = batch(1).merge({"spec": {"podFailurePolicy": {"rules": rules}}})
    assert evicted(simulate(node(1), job, URGENT)) == victims


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
def test_only_a_pod_that_has_not_ended_loses_its_finalizer_and_it_can_get_it_back(phase):
    pod = {"metadata": {"finalizers": ["example.com/other", FINALIZER]}, "status": {"phase": phase}}
    untrack(pod, FINALIZER)
    assert (FINALIZER in pod["metadata"]["finalizers"]) == (phase == "Succeeded")
    track(pod, FINALIZER)
    assert (pod["metadata"]["finalizers"], pod["metadata"].get("annotations") or {}) == (
        ["example.com/other", FINALIZER],
        {},
    )


@pytest.mark.parametrize("cohort", [None, "c"])
@pytest.mark.parametrize("consolidating", [False, True])
def test_a_native_queue_evicts_none_of_kueue_s_jobs(cohort, consolidating):
    native = (
        PodBuilder("native")
        .requests(cpu=2)
        .queue("native")
        .priority(9)
        .arrives(60)
        .node_selector("kubernetes.io/hostname", "n")
    )
    queues = [kueue.flavor(), kueue.queue("q", 2, cohort=cohort), QueueBuilder("native").guarantee(cpu=2)]
    config = {"plugins": {"consolidation": {"enabled": consolidating}}}
    result = simulate(node(2), node(2, "spare").arrives(30), queues, kueue.job("j", 2), native, config=config)
    assert (evicted(result), result["native"].reason) == ([], "Unschedulable")
