"""Each kind of job, with no queue that must admit it."""

from types import SimpleNamespace

import pytest

from moorage.adapters.testing import (
    JobBuilder,
    OwnerBuilder,
    PodBuilder,
    QueueBuilder,
    RayClusterBuilder,
    RayJobBuilder,
    RayServiceBuilder,
    simulate,
)
from moorage.core import api
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import end
from moorage.integrations.jobs.kubeflow import KINDS as KUBEFLOW
from tests.support.job_manifests import (
    batch,
    job_set,
    kubeflow,
    leader_workers,
    manifest,
    node,
    ours,
    replicated,
    spark_application,
    template,
    tf_job,
    train_job,
)
from tests.support.kueue import thing
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running, started


def urgent(cpu, at=10):
    return PodBuilder("urgent").requests(cpu=cpu).priority(10).arrives(at).runs_for(100)


# Each has five pods of one CPU.
GANGS = {
    "Job on request": batch(5).gang(),
    "TFJob": kubeflow("TFJob", "tf", Chief=1, Master=1, PS=1, Worker=1, Evaluator=1),
    "PyTorchJob": kubeflow("PyTorchJob", "pytorch", Master=1, Worker=4),
    "XGBoostJob": kubeflow("XGBoostJob", "xgb", Master=1, Worker=4),
    "PaddleJob": kubeflow("PaddleJob", "paddle", Worker=5),
    "JAXJob": kubeflow("JAXJob", "jax", Worker=5),
    "MPIJob": kubeflow("MPIJob", "mpi", "v2beta1", Launcher=1, Worker=4),
    "MPIJob in stages": kubeflow(
        "MPIJob", "mpi", "v2beta1", {"launcherCreationPolicy": "WaitForWorkersReady"}, Launcher=1, Worker=4
    ),
    "RayCluster": ours(RayClusterBuilder("j").workers("g", 2, hosts=2)),
    "RayJob": ours(RayJobBuilder("j").workers("g", 3)),
    "RayService": ours(RayServiceBuilder("j").workers("g", 4)),
    "JobSet": job_set(replicated("a", 2, pods=2), replicated("b", 1)),
    "JobSet in order": job_set(replicated("a", 1), replicated("b", 4), startupPolicy={"startupPolicyOrder": "InOrder"}),
    "TrainJob": train_job(5),
    "LeaderWorkerSet": leader_workers(1, 5),
    "SparkApplication": spark_application(4),
}
SINGLES = {
    "Job": batch(5),
    "CronJob": manifest("batch/v1", "CronJob", jobTemplate={"spec": {"parallelism": 5, "template": template()}}),
    "Deployment": manifest("apps/v1", "Deployment", replicas=5, template=template()),
    "StatefulSet": manifest("apps/v1", "StatefulSet", replicas=5, template=template()),
}


@pytest.mark.parametrize("job", GANGS.values(), ids=GANGS)
def test_a_gang_starts_whole_or_not_at_all(job):
    short, enough = simulate(node(4), job), simulate(node(5), job)
    assert (len(short.nodes), running(short)) == (5, 0)
    assert "Unschedulable" in {short[pod].reason for pod in short.nodes}
    assert running(enough) == 5


@pytest.mark.parametrize("job", SINGLES.values(), ids=SINGLES)
def test_others_start_pod_by_pod(job):
    result = simulate(node(4), job)
    assert (len(result.nodes), running(result)) == (5, 4)


@pytest.mark.parametrize("name", GANGS)
def test_a_preempted_gang_goes_whole_and_comes_back(name):
    # Spark gives up all but its driver and one executor first.
    result = simulate(node(5), GANGS[name], urgent(4 if name == "SparkApplication" else 1))
    assert len(result.evictions) == 5
    assert set(started(result, "j").values()) == {result["urgent"].finished}
    assert running(result, "j") == 5


@pytest.mark.parametrize(
    "name", ["MPIJob in stages", "RayJob", "JobSet in order", "LeaderWorkerSet", "SparkApplication"]
)
def test_room_is_held_for_pods_that_come_later(name):
    result = simulate(node(5), GANGS[name], PodBuilder("z").requests(cpu=1))
    assert (running(result, "j"), result["z"].node) == (5, None)


def test_a_job_passes_its_queue_and_its_time_limit_on_to_its_pods():
    job = tf_job(2).moorage_queue("team").time_limit("1m")
    result = simulate(node(8), QueueBuilder("team"), job)
    assert {(result[pod].queue, result[pod].finished, result[pod].reason) for pod in result.nodes} == {
        ("team", 65, "TimeLimitExceeded")
    }
    assert len(result.evictions) == 3


@pytest.mark.parametrize("version", ["v2beta1", "v1"])
def test_an_mpi_job_is_suspended_at_its_time_limit_since_its_operator_may_ignore_a_new_deadline(version):
    job = kubeflow("MPIJob", "mpi", version, Launcher=1, Worker=1).build()
    (kind,) = (each for each in KUBEFLOW if each.name == "MPIJob")
    end(job, kind, "it reached its time limit")
    assert job["spec"]["runPolicy"] == {"suspend": True}


def test_the_webhook_sends_a_job_with_our_queue_label_to_us():
    result = simulate(
        node(8), QueueBuilder("team"), JobBuilder("a").moorage_queue("team"), JobBuilder("b").suspend(False)
    )
    assert (result["a-0"].node, result["b-0"].reason) == ("n", "OtherScheduler")


def test_a_job_runs_its_completions_a_few_at_a_time():
    result = simulate(node(8), batch(2).completions(5).runs_for(10))
    assert sorted(started(result).values()) == [0, 0, 10, 10, 20]


def test_the_last_pods_of_a_gang_job_need_no_company():
    result = simulate(node(3), batch(3).gang().completions(4).runs_for(10))
    assert (sorted(started(result).values()), result.evictions) == ([0, 0, 0, 10], ())


def test_a_job_ends_with_its_leader():
    job = tf_job(2).pod_annotation("moorage.dev/simulate-runtime", "30", role="Chief")
    result = simulate(node(3), job, batch(3, "next").gang().arrives(1))
    assert {result[pod].finished for pod in started(result, "j")} == {30}
    assert set(started(result, "next").values()) == {30}


def test_an_elastic_job_starts_with_its_minimum_and_loses_only_extras():
    job = kubeflow("PyTorchJob", "pytorch", spec={"elasticPolicy": {"minReplicas": 2, "maxReplicas": 6}}, Worker=6)
    assert [running(simulate(node(cpu), job)) for cpu in (1, 2, 4)] == [0, 2, 4]
    assert len(simulate(node(4), job, urgent(2)).evictions) == 2


def test_min_available_never_spares_the_chief():
    job = tf_job(3).min_available(2).requests("Chief", cpu=3)
    assert [sorted(started(simulate(node(cpu), job))) for cpu in (3, 4)] == [[], ["j-chief-0", "j-worker-0"]]


def test_replicated_jobs_that_wait_for_others_to_complete_are_a_gang_of_their_own():
    job = job_set(replicated("first", 2), replicated("then", 3, dependsOn=[{"name": "first", "status": "Complete"}]))
    result = simulate(node(3), job.annotation("moorage.dev/simulate-runtime", "10"))
    assert sorted(started(result).values()) == [0, 0, 10, 10, 10]


def test_each_group_of_a_leader_worker_set_is_a_gang():
    result = simulate(node(7), leader_workers(3, 3))
    assert [running(result, f"j-{part}") for part in range(3)] == [3, 3, 0]


def test_a_pod_group_of_the_coscheduling_plugin_is_a_gang():
    pods = PodBuilder("p").requests(cpu=1).label("scheduling.x-k8s.io/pod-group", "j").replicas(4)
    group = manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", minMember=3)
    assert [running(simulate(node(cpu), group, pods)) for cpu in (2, 3)] == [0, 3]


def spark(role, name):
    return PodBuilder(name).requests(cpu=1).label("spark-app-selector", "app").label("spark-role", role).grace(0)


def test_a_spark_driver_starts_only_with_room_for_its_executors_which_it_then_holds():
    driver = spark("driver", "driver").annotation("moorage.dev/spark-executors", "2")
    assert running(simulate(node(2), driver)) == 0
    other = PodBuilder("other").requests(cpu=1).arrives(1)
    result = simulate(node(3), driver, other, spark("executor", "e").arrives(20).replicas(2))
    assert started(result) == {"driver": 0, "e-0": 20, "e-1": 20}


def test_a_spark_driver_is_evicted_last():
    pods = [spark("driver", "driver"), *spark("executor", "e").arrives(1).replicas(3)]
    assert evicted(simulate(node(4), pods, urgent(2))) == ["e-0", "e-1"]
    assert evicted(simulate(node(4), pods, urgent(3))) == ["driver", "e-0", "e-1", "e-2"]


def test_the_priority_class_of_a_job_is_that_of_all_its_pods():
    high = thing("scheduling.k8s.io/v1", "PriorityClass", "high", value=100)
    result = simulate(node(3), high, tf_job(2, "a"), tf_job(2, "b").priority_class("high").arrives(10))
    assert (running(result, "a"), running(result, "b")) == (0, 3)


def test_a_job_that_its_owner_suspended_stays_so():
    result = simulate(node(8), batch(2).suspend())
    assert {(result[pod].reason, result[pod].message) for pod in ("j-0", "j-1")} == {
        ("Suspended", "Job default/j is suspended")
    }


def test_pods_among_the_manifests_count_as_their_jobs():
    pod = PodBuilder("j-x7k2p").requests(cpu=1).owner(OwnerBuilder("Job", "j", "batch/v1").uid("u")).on("n")
    assert sorted(simulate(node(8), batch(2).uid("u"), pod).nodes) == ["j-0", "j-x7k2p"]


def test_jobs_of_one_name_and_different_kinds_are_apart():
    result = simulate(node(20), SINGLES["Job"], SINGLES["Deployment"])
    assert running(result) == 10


def test_a_third_party_adds_a_kind_through_the_hook():
    def read(job):
        return api.JobSpec(roles=[api.RoleSpec(name="rank", template=job["spec"]["pod"], count=job["spec"]["ranks"])])

    kind = api.JobKind(api.Kind("example.com/v1", "Solver", "solvers"), read, suspend=("spec", "paused"))
    plugins = {"solver": SimpleNamespace(moorage_jobs=api.hookimpl(lambda: [kind]))}
    job = manifest("example.com/v1", "Solver", ranks=3, pod=template())
    assert [running(simulate(node(cpu), job, plugins=plugins)) for cpu in (2, 3)] == [0, 3]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (kubeflow("TFJob", "tf", Wroker=1), r"spec.tfReplicaSpecs.Wroker: .*did you mean Worker"),
        (kubeflow("TFJob", "tf", Worker="2"), r"spec.tfReplicaSpecs.Worker.replicas: expected `int`"),
        (batch(1).requests(cpu="lots"), r"spec.template: .*cpu: 'lots' is not a quantity"),
        (batch(10**9), "a simulated job may make 100,000"),
        (train_job(1)[1], "no ClusterTrainingRuntime torch is among the manifests"),
        (batch(1).priority_class("gold"), "the pods of main: spec.priorityClassName: no PriorityClass gold"),
    ],
)
def test_a_bad_job_is_refused_with_its_field(job, message):
    with pytest.raises(MoorageError, match=message):
        simulate(node(1), job)


def test_field_fault_14_a_ray_gang_counts_every_host():
    job = ours(RayClusterBuilder("j").workers("g", 2, hosts=3)).moorage_queue("q")
    result = simulate(node(64), QueueBuilder("q").limit(cpu=4), job)
    assert [result[pod].reason for pod in result.nodes] == ["OverLimit"] * 7


def test_field_fault_15_a_real_pod_replaces_its_declared_size():
    scene = Scene(node(2), ours(RayClusterBuilder("j")).uid("u"))
    head = PodBuilder("head").requests(cpu=1).container(cpu="500m").label("ray.io/node-type", "head")
    scene.add(head.owner(OwnerBuilder("RayCluster", "j", "ray.io/v1").uid("u")))
    assert scene.plan() == {"head": "n"}
    assert scene.state.loads["n"].requested["cpu"] == 1500
