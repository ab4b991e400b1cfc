"""A short description of each job kind, for the scenarios that all of them go through."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest

from tests.operators.operators import JOB_SET, KUBERAY, LWS, MPI, SPARK, TRAINER, TRAINING, Operator

# The label by which tests find a job's pods, and the one that says `leader` or `worker`.
JOB, PART = "test/job", "test/part"


@dataclass(frozen=True)
class Order:
    """What a test wants of a job, whatever its kind. Each pod asks for one CPU."""

    name: str
    scheduler: str
    workers: int = 2
    priority_class: str = ""
    # Without them, one failed pod fails the job.
    retries: bool = False

    def template(self, part, container="main", **spec):
        resources = {"requests": {"cpu": "1"}}
        spec |= {"containers": [{"name": container, "image": "pause", "resources": resources}]}
        spec |= {"priorityClassName": self.priority_class} if self.priority_class else {}
        return {"metadata": {"labels": {JOB: self.name, PART: part}}, "spec": spec}

    def manifest(self, api_version, kind, spec):
        metadata = {"name": self.name, "namespace": "default", "labels": {}, "annotations": {}}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _condition(job):
    true = {each["type"] for each in job.get("status", {}).get("conditions") or () if each["status"] == "True"}
    return "Failed" if "Failed" in true else "Succeeded" if true & {"Succeeded", "Complete", "Completed"} else ""


def _ray_outcome(job):
    status = job.get("status", {}).get("jobDeploymentStatus")
    return {"Complete": "Succeeded", "Failed": "Failed", "ValidationFailed": "Failed"}.get(status, "")


def _spark_outcome(job):
    state = job.get("status", {}).get("applicationState", {}).get("state")
    return {"COMPLETED": "Succeeded", "FAILED": "Failed"}.get(state, "")


@dataclass(frozen=True)
class Kind:
    name: str
    operators: tuple[Operator, ...]
    # Returns what the job needs, and then the job.
    manifests: Callable[[Order], list[dict]]
    pods: int = 3
    # Says `Succeeded`, `Failed` or nothing. A kind that has none runs until it is deleted.
    outcome: Callable[[dict], str] | None = _condition
    # The parts whose pods exit when the work is done. The operator must remove the others.
    exiting: tuple[str, ...] = ("leader", "worker")
    # A JSON pointer to the number that adds a worker, unless the operator refuses to change that.
    workers: str = ""
    # What the operator does to a running job when that changes: `adds` a pod, `restarts` all, or `ignores` it.
    growth: str = "adds"
    # The operator replaces all pods when one is lost.
    restarts_whole: bool = False
    # It is preempted whole only if its workers' room is not enough.
    sheds_workers: bool = False
    # The kind of the job that it makes, if Moorage acts on that one.
    acts_through: str = ""
    fails_at_time_limit: bool = False
    # A time limit that it can start within.
    seconds: int = 5


def _replicated(order, name, part, pods, container="main"):
    spec = {
        "parallelism": pods,
        "completions": pods,
        "backoffLimit": 6 if order.retries else 0,
        "template": order.template(part, container, restartPolicy="Never"),
    }
    return {"name": name, "template": {"spec": spec}}


def job_set(order):
    jobs = [_replicated(order, "leader", "leader", 1), _replicated(order, "workers", "worker", order.workers)]
    return [order.manifest("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs})]


def train_job(order):
    version, node = "trainer.kubeflow.org/v1alpha1", _replicated(order, "node", "worker", 1, "node")
    node["template"]["metadata"] = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    # A TrainJob has no field for this, so the webhook cannot set it.
    node["template"]["spec"]["template"]["spec"]["schedulerName"] = order.scheduler
    runtime = {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": {"spec": {"replicatedJobs": [node]}}}
    spec = {"runtimeRef": {"kind": "TrainingRuntime", "name": order.name}, "trainer": {"numNodes": order.workers + 1}}
    return [order.manifest(version, "TrainingRuntime", runtime), order.manifest(version, "TrainJob", spec)]


def leader_worker_set(order):
    group = {
        "size": order.workers + 1,
        "leaderTemplate": order.template("leader"),
        "workerTemplate": order.template("worker"),
    }
    spec = {"replicas": 1, "leaderWorkerTemplate": group}
    return [order.manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)]


def _kubeflow(kind, version, field, container, leader, order):
    def replicas(part, count):
        # With any other policy, these two fail for a pod that is deleted.
        retrying = "ExitCode" if (kind, version) in (("XGBoostJob", "v1"), ("MPIJob", "v1")) else "OnFailure"
        policy = retrying if order.retries else "Never"
        return {"replicas": count, "restartPolicy": policy, "template": order.template(part, container)}

    specs = {leader: replicas("leader", 1)} if leader else {}
    specs["Worker"] = replicas("worker", order.workers + (not leader))
    spec = {field: specs, "runPolicy": {"cleanPodPolicy": "Running"}}
    return [order.manifest(f"kubeflow.org/{version}", kind, spec)]


def _kubeflow_kind(kind, field, container, leader, version="v1", operator=TRAINING, **more):
    return Kind(
        f"{kind}.{version}" if kind == "MPIJob" else kind,
        (operator,),
        partial(_kubeflow, kind, version, field, container, leader),
        workers=f"/spec/{field}/Worker/replicas",
        **{"fails_at_time_limit": True, **more},
    )


def _ray_spec(order):
    group = {
        "groupName": "group",
        "replicas": order.workers,
        "minReplicas": 1,
        "maxReplicas": 9,
        "template": order.template("worker"),
    }
    return {"headGroupSpec": {"template": order.template("head")}, "workerGroupSpecs": [group]}


def ray_cluster(order):
    return [order.manifest("ray.io/v1", "RayCluster", _ray_spec(order))]


def ray_service(order):
    return [order.manifest("ray.io/v1", "RayService", {"rayClusterConfig": _ray_spec(order)})]


def ray_job(order):
    spec = {
        "entrypoint": "true",
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": _ray_spec(order),
        "submitterPodTemplate": order.template("leader", restartPolicy="Never"),
        "submitterConfig": {"backoffLimit": 0},
    }
    return [order.manifest("ray.io/v1", "RayJob", spec)]


def spark_application(order):
    def role(part):
        priority = {"priorityClassName": order.priority_class} if order.priority_class else {}
        return {"cores": 1, "memory": "512m", "labels": {JOB: order.name, PART: part}, **priority}

    spec = {
        "type": "Scala",
        "mode": "cluster",
        "sparkVersion": "4.0.1",
        "image": "pause",
        "mainClass": "Main",
        "mainApplicationFile": "local:///main.jar",
        "driver": role("leader"),
        "executor": role("worker") | {"instances": order.workers},
    }
    return [order.manifest("sparkoperator.k8s.io/v1beta2", "SparkApplication", spec)]


_MPI = {"exiting": ("leader",), "fails_at_time_limit": False}
_ALL = [
    Kind("JobSet", (JOB_SET,), job_set),
    Kind("TrainJob", (JOB_SET, TRAINER), train_job),
    Kind(
        "LeaderWorkerSet",
        (LWS,),
        leader_worker_set,
        outcome=None,
        workers="/spec/leaderWorkerTemplate/size",
        growth="restarts",
        restarts_whole=True,
    ),
    _kubeflow_kind("PyTorchJob", "pytorchReplicaSpecs", "pytorch", "Master"),
    _kubeflow_kind("TFJob", "tfReplicaSpecs", "tensorflow", "Chief", exiting=("leader",)),
    _kubeflow_kind("XGBoostJob", "xgbReplicaSpecs", "xgboost", "Master"),
    _kubeflow_kind("PaddleJob", "paddleReplicaSpecs", "paddle", "Master"),
    _kubeflow_kind("JAXJob", "jaxReplicaSpecs", "jax", None),
    _kubeflow_kind("MPIJob", "mpiReplicaSpecs", "mpi", "Launcher", **_MPI),
    _kubeflow_kind("MPIJob", "mpiReplicaSpecs", "mpi", "Launcher", "v2beta1", MPI, **_MPI),
    Kind(
        "RayCluster",
        (KUBERAY,),
        ray_cluster,
        outcome=None,
        workers="/spec/workerGroupSpecs/0/replicas",
        sheds_workers=True,
    ),
    Kind("RayService", (KUBERAY,), ray_service, outcome=None, acts_through="RayCluster", sheds_workers=True),
    Kind(
        "RayJob",
        (KUBERAY,),
        ray_job,
        pods=4,
        outcome=_ray_outcome,
        exiting=("leader",),
        workers="/spec/rayClusterSpec/workerGroupSpecs/0/replicas",
        growth="ignores",
        fails_at_time_limit=True,
        seconds=12,
    ),
    Kind(
        "SparkApplication",
        (SPARK,),
        spark_application,
        outcome=_spark_outcome,
        exiting=("leader",),
        workers="/spec/executor/instances",
        growth="restarts",
        sheds_workers=True,
        seconds=45,
    ),
]
KINDS = {kind.name: kind for kind in _ALL}


def of(name, **changes):
    return pytest.mark.parametrize("kind", [replace(KINDS[name], **changes)], ids=[name])
