"""A controller that starts lists the kinds in any order, and a running job keeps its admission whichever that is."""

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import RayClusterBuilder, RayJobBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.events import Started
from moorage.core.fold.jobs.admission import halt_cause
from moorage.core.fold.snapshot import audit
from moorage.core.handover.snapshot import Snapshot
from moorage.core.state.cluster import ClusterState
from tests.support.foreign import controlled, template
from tests.support.kueue import K, job, kueue_settings, queue, roomy, thing
from tests.support.kueue_mirror import Mirrored

TRAINER = "trainer.kubeflow.org/v1alpha1"
JOB_SET, RAY_CLUSTER = "JobSet.jobset.x-k8s.io", "RayCluster.ray.io"


def running(name, *objects):
    policy = policy_with(kueue_settings(resources={"quotaCheckStrategy": "IgnoreUndeclared"}))
    scene = Mirrored(roomy(), queue("q", 9), objects, policy=policy)
    scene.settle()
    source = scene.job(name).resolved.source
    found = scene.state.objects(source.kind)[source.key]
    scene.change(found, job=replace(found.job, suspended=False))
    return scene


def train_job():
    made = thing(TRAINER, "TrainJob", "j", "default", spec={"runtimeRef": {"name": "r"}, "suspend": True})
    spec = {"parallelism": 3, "completions": 3, "template": template()}
    nodes = {"suspend": True, "replicatedJobs": [{"name": "node", "template": {"spec": spec}}]}
    child = controlled(
        thing("jobset.x-k8s.io/v1alpha2", "JobSet", "j", "default", spec=nodes), "TrainJob", "j", TRAINER, "j"
    )
    return running("j", made.label(f"{K}queue-name", "q").uid("j"), child)


def ray_job():
    def ray(builder, workers):
        sized = builder.workers("w", workers, least=0, most=9).requests(cpu=1).autoscaling()
        return sized.queue("q").annotation(f"{K}elastic-job", "true")

    made = ray(RayJobBuilder("j"), 1).uid("j").submission_mode("HTTPMode")
    scene = running("j", made.merge({"status": {"rayClusterName": "its"}}))
    scene.add(controlled(ray(RayClusterBuilder("its"), 3), "RayJob", "j", "ray.io/v1", "j"))
    scene.settle()
    return scene


def elastic_job():
    return running("j", job("j", pods=2).completions(99).uid("j").annotation(f"{K}elastic-job", "true"))


def resize(scene, pods):
    found = scene.state.objects("Job.batch")["default/j"]
    scene.change(found, job=replace(found.job, roles=(replace(found.job.roles[0], count=pods, left=pods),)))
    scene.settle()


async def restarted(scene, last, logged=None):
    """Start a controller on the scene's cluster, and list the kind `last` after all others."""
    policy = scene.policy
    store = StateStore(logged or ClusterState(), policy, None, lambda: scene.now)
    await store.begin(Started(policy.record))
    informer = Informer(store, policy.kinds)
    for kind in sorted(policy.kinds, key=lambda each: each == last):
        await informer.listed(policy.kinds[kind], scene.state.objects(kind).values())
    assert not audit(store.state, policy)
    return store.state


def assert_runs_on(scene, state):
    before = scene.job("j")
    after = state.jobs[before.key]
    assert (halt_cause(after), after.admission_status.grants) == (None, before.admission_status.grants)


@pytest.mark.parametrize(("make", "child"), [(train_job, JOB_SET), (ray_job, RAY_CLUSTER)])
async def test_a_job_whose_size_is_in_a_child_that_is_listed_last_keeps_its_quota(make, child):
    scene = make()
    assert_runs_on(scene, await restarted(scene, child))


@pytest.mark.parametrize("last", ["Job.batch", "Workload.kueue.x-k8s.io"])
async def test_a_job_that_has_grown_since_the_log_ends_keeps_its_quota(last):
    scene = elastic_job()
    logged = scene.state
    resize(scene, 5)
    assert_runs_on(scene, await restarted(scene, last, logged))


def test_a_train_job_whose_job_set_is_made_anew_keeps_its_quota():
    scene = train_job()
    scene.delete(child := scene.state.objects(JOB_SET)["default/j"])
    scene.change(child, uid="another")
    assert halt_cause(scene.job("j")) is None


def snapshot_of(scene, last=""):
    kinds = sorted(scene.policy.kinds, key=lambda each: each == last)
    return Snapshot(scene.policy, [each for kind in kinds for each in scene.state.objects(kind).values()], {}, 0.0)


def test_a_migration_sees_the_same():
    scene = ray_job()
    assert_runs_on(scene, snapshot_of(scene, RAY_CLUSTER).state)


def test_a_migration_moves_a_job_that_waits_to_grow_once():
    scene = elastic_job()
    resize(scene, 10)
    assert [name for name, _ in snapshot_of(scene).jobs()] == ["Job default/j"]
