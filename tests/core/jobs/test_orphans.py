"""A pod whose owner is gone, being deleted or not seen yet gains no right."""

import json

import pytest

from moorage.adapters.testing import OwnerBuilder, PodBuilder, QueueBuilder, RayClusterBuilder, simulate
from moorage.core.fold.jobs.building import wait_cause
from moorage.core.fold.snapshot import Snapshot, audit
from tests.support import kueue
from tests.support.job_manifests import batch, manifest, node, ours, template
from tests.support.process import moorage
from tests.support.scene import Scene
from tests.support.shorthand import evicted

JOB_NAME = "batch.kubernetes.io/job-name"
JOB = ("Job.batch", "default/j")


def pod_of(job, name, cpu=1):
    owner = OwnerBuilder("Job", job, "batch/v1").uid(f"Job.batch/default/{job}")
    return PodBuilder(name).requests(cpu=cpu).owner(owner).label(JOB_NAME, job)


def stored(scene, kind, key):
    return scene.state.objects(kind)[key]


def in_the_background(scene):
    scene.delete(stored(scene, *JOB))


def in_the_foreground(scene):
    scene.change(stored(scene, *JOB), terminating=True)


def orphaning(scene):
    in_the_foreground(scene)
    for pod in [pod for pod in scene.state.pods.values() if pod.labels.get(JOB_NAME) == "j"]:
        scene.change(pod, owners=())
    in_the_background(scene)


def orphaning_seen_on_the_pods_last(scene):
    in_the_background(scene)
    for pod in [pod for pod in scene.state.pods.values() if pod.labels.get(JOB_NAME) == "j"]:
        scene.change(pod, owners=(), labels={})


DELETIONS = [in_the_background, in_the_foreground, orphaning, orphaning_seen_on_the_pods_last]


@pytest.mark.parametrize("delete", DELETIONS)
@pytest.mark.parametrize("free", [0, 8])
def test_the_waiting_pods_of_a_deleted_job_neither_start_nor_evict(delete, free):
    others = [PodBuilder(f"other-{index}").requests(cpu=2).queue("b").on("n") for index in range(2)]
    waiting = [batch(2).moorage_queue("a"), pod_of("j", "j-0", 2), pod_of("j", "j-1", 2)]
    scene = Scene(node(4 + free), QueueBuilder("a").limit(cpu=1), QueueBuilder("b"), others, waiting)
    assert scene.plan() == {}
    delete(scene)
    assert (scene.plan(), scene.evicting()) == ({}, [])
    assert scene.cause("j-0").reason == "WaitingForOwner"
    assert audit(scene.state, scene.policy) == []


@pytest.mark.parametrize("delete", DELETIONS)
def test_the_running_pods_of_a_deleted_job_keep_their_queue_and_time_limit(delete):
    job = batch(1).moorage_queue("a").time_limit(100)
    scene = Scene(node(8), QueueBuilder("a").limit(cpu=1), job, pod_of("j", "j-0").on("n"))
    delete(scene)
    scene.state = Snapshot.of(scene.state).restore(scene.policy)
    scene.add(PodBuilder("next").requests(cpu=1).queue("a"))
    assert (scene.plan(), scene.cause("next").reason) == ({}, "OverLimit")
    scene.now = 100
    scene.plan()
    assert scene.evicting() == ["j-0"]


@pytest.mark.parametrize("delete", DELETIONS)
@pytest.mark.parametrize("scheduler", ["moorage", "default-scheduler"])
def test_the_running_pods_of_a_deleted_job_keep_costing_kueue_s_quota_and_can_be_preempted(delete, scheduler):
    queue = kueue.queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"})
    scene = Scene(kueue.roomy(), queue, kueue.priorities(9), kueue.job("j"))
    scene.plan()
    scene.add(pod_of("j", "j-0").scheduler(scheduler).on("big"))
    delete(scene)
    scene.add(kueue.job("next"))
    scene.plan()
    assert wait_cause(scene.state.jobs["default/Job/next"], scene.state).reason == "OverLimit"
    scene.add(kueue.job("urgent", priority=9))
    scene.plan()
    assert scene.evicting() == ["j-0"]
    assert audit(scene.state, scene.policy) == []


def test_a_pod_that_is_seen_before_its_job_waits_for_it_however_long():
    scene = Scene(node(8), pod_of("j", "j-0"), PodBuilder("j-1").label(JOB_NAME, "j"))
    scene.now = 3600
    assert scene.plan() == {}
    assert "remove the label" in scene.cause("j-1").message
    scene.add(batch(2))
    assert scene.plan() == {"j-0": "n", "j-1": "n"}


def test_a_job_of_the_same_name_has_the_orphans_only_once_it_controls_them():
    scene = Scene(node(8), QueueBuilder("a").limit(cpu=0), batch(1).moorage_queue("a"), pod_of("j", "j-0"))
    orphaning(scene)
    scene.add(batch(1))
    assert (scene.plan(), scene.cause("j-0").reason, audit(scene.state, scene.policy)) == ({}, "WaitingForOwner", [])
    scene.add(pod_of("j", "j-0"))
    assert (scene.plan(), dict(scene.state.orphans)) == ({"j-0": "n"}, {})


def admitted_and_orphaned(job, pod):
    queue = kueue.queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"})
    scene = Scene(kueue.roomy(), queue, kueue.priorities(1, 5, 9), job)
    scene.plan()
    scene.add(pod.on("big"))
    orphaning(scene)
    return scene


def test_a_job_that_is_applied_again_does_not_get_the_quota_that_its_orphans_hold():
    scene = admitted_and_orphaned(kueue.job("j"), pod_of("j", "j-0"))
    scene.add(kueue.job("j").merge({"metadata": {"uid": "second"}}), kueue.job("next"))
    scene.plan()
    assert [job.phase.name for job in scene.state.jobs.values()] == ["WAITING", "WAITING"]


@pytest.mark.parametrize(("of_job", "of_pod", "victims"), [(1, 100, ["j-0"]), (9, 0, [])])
def test_an_orphan_keeps_its_job_s_priority(of_job, of_pod, victims):
    scene = admitted_and_orphaned(kueue.job("j", priority=of_job), pod_of("j", "j-0").priority(of_pod))
    scene.add(kueue.job("other", priority=5))
    scene.plan()
    assert scene.evicting() == victims


def test_an_orphan_keeps_the_time_limit_of_its_admission():
    scene = admitted_and_orphaned(kueue.job("j").label(f"{kueue.K}max-exec-time-seconds", "100"), pod_of("j", "j-0"))
    for scene.now, victims in ((99, []), (100, ["j-0"])):
        scene.plan()
        assert scene.evicting() == victims


def test_the_pods_of_a_deleted_deployment_stay_in_its_queue_and_evict_nobody():
    deployment = manifest("apps/v1", "Deployment", "web", template=template()).build()
    deployment["metadata"]["labels"] = {"moorage.dev/queue": "a"}
    pod = PodBuilder("web-1").requests(cpu=1).label("pod-template-hash", "h").priority(9)
    low = PodBuilder("low").requests(cpu=1).queue("a").on("n")
    scene = Scene(
        node(1), QueueBuilder("a"), low, deployment, pod.owner(OwnerBuilder("ReplicaSet", "web-h", "apps/v1"))
    )
    scene.delete(stored(scene, "Deployment.apps", "default/web"))
    assert (scene.plan(), scene.evicting()) == ({}, [])
    scene.finish("low")
    assert scene.plan() == {"web-1": "n"}
    assert scene.state.members["default/web-1"].membership.queue == "a"


def test_the_job_of_a_deleted_cron_job_is_not_admitted():
    owner = OwnerBuilder("CronJob", "nightly", "batch/v1").build()
    scene = Scene(kueue.roomy(), kueue.queue("q", 1), kueue.job("j").merge({"metadata": {"ownerReferences": [owner]}}))
    scene.plan()
    assert wait_cause(scene.state.jobs["default/Job/j"], scene.state).reason == "WaitingForOwner"


@pytest.mark.parametrize("state", [lambda job: job.suspend(), lambda job: job.condition("Failed")])
@pytest.mark.parametrize("gang", [False, True])
def test_the_pods_of_a_suspended_or_failed_job_evict_nobody(state, gang):
    pod = pod_of("j", "j-0").priority(9)
    scene = Scene(
        node(1), PodBuilder("low").requests(cpu=1).on("n"), state(batch(1)), pod.gang("g", 1) if gang else pod
    )
    assert (scene.plan(), scene.evicting()) == ({}, [])


def test_a_pod_of_an_operator_that_we_do_not_know_is_not_held_back_by_its_label():
    pod = (
        PodBuilder("p")
        .label("training.kubeflow.org/job-name", "j")
        .owner(OwnerBuilder("MXJob", "j", "kubeflow.org/v1"))
    )
    assert Scene(node(1), pod).plan() == {"p": "n"}


@pytest.mark.parametrize("change", [{"terminating": True}, {}])
def test_ray_s_clean_up_pod_starts_while_its_cluster_is_suspended_or_being_deleted(change):
    owner = OwnerBuilder("RayCluster", "j", "ray.io/v1").uid("RayCluster.ray.io/default/j").build()
    clean_up = batch(1, "clean").merge({"metadata": {"ownerReferences": [owner]}})
    scene = Scene(node(8), ours(RayClusterBuilder("j").workers("g", 2)).suspend(), clean_up)
    scene.change(stored(scene, "RayCluster.ray.io", "default/j"), **change)
    scene.add(pod_of("clean", "p").label("ray.io/node-type", "redis-cleanup").label("ray.io/group", "headgroup"))
    assert scene.plan() == {"p": "n"}


def test_in_a_plugin_s_test_an_owner_that_is_not_given_only_makes_the_pod_return():
    high = PodBuilder("high").requests(cpu=1).priority(9).owner(OwnerBuilder("Job", "x", "batch/v1")).arrives(1)
    assert evicted(simulate(node(1), PodBuilder("low").requests(cpu=1), high)) == ["low"]


@pytest.mark.parametrize(("metadata", "reason"), [({"resourceVersion": "1"}, None), ({}, "WaitingForOwner")])
def test_a_dump_of_pods_without_their_jobs_is_simulated_as_if_those_were_there(metadata, reason, tmp_path):
    path = tmp_path / "dump.json"
    items = [node(1).build(), pod_of("j", "p").merge({"metadata": metadata}).build()]
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    assert json.loads(moorage("simulate", path, "-o", "json").stdout)["pods"][0]["reason"] == reason


def test_the_pods_of_a_job_set_of_a_version_that_we_do_not_read_start():
    owner = OwnerBuilder("JobSet", "set", "jobset.x-k8s.io/v9").build()
    pod = pod_of("j", "p").label("jobset.sigs.k8s.io/jobset-name", "set")
    assert Scene(node(1), batch(1).merge({"metadata": {"ownerReferences": [owner]}}), pod).plan() == {"p": "n"}
