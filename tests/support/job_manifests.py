"""Small manifests of each kind of job."""

from moorage.adapters.testing import JobBuilder, NodeBuilder, TFJobBuilder
from tests.support.kueue import thing


def node(cpu, name="n"):
    return NodeBuilder(name).allocatable(cpu=cpu, memory="64Gi")


def template(cpu=1, **spec):
    container = {"name": "c", "image": "i", "resources": {"requests": {"cpu": str(cpu)}}}
    return {"spec": {"schedulerName": "moorage", "terminationGracePeriodSeconds": 5, "containers": [container], **spec}}


def manifest(api_version, kind, name="j", **spec):
    return thing(api_version, kind, name, "default", spec=spec)


def kubeflow(kind, field, version="v1", spec=None, **roles):
    specs = {role: {"replicas": count, "template": template()} for role, count in roles.items()}
    return manifest(f"kubeflow.org/{version}", kind, **{f"{field}ReplicaSpecs": specs}, **(spec or {}))


def replicated(name, replicas, pods=1, cpu=1, **fields):
    spec = {"parallelism": pods, "completions": pods, "template": template(cpu)}
    return {"name": name, "replicas": replicas, "template": {"spec": spec}, **fields}


def job_set(*jobs, **spec):
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=list(jobs), **spec)


def train_job(nodes):
    runtime = {"template": {"spec": {"replicatedJobs": [replicated("node", 1)]}}}
    return [
        thing("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", "torch", spec=runtime),
        manifest(
            "trainer.kubeflow.org/v1alpha1", "TrainJob", runtimeRef={"name": "torch"}, trainer={"numNodes": nodes}
        ),
    ]


def leader_workers(replicas, size):
    group = {"size": size, "workerTemplate": template()}
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", replicas=replicas, leaderWorkerTemplate=group)


def spark_application(executors):
    own = {"cores": 1, "memory": "1g", "schedulerName": "moorage"}
    return manifest(
        "sparkoperator.k8s.io/v1beta2", "SparkApplication", driver=own, executor={**own, "instances": executors}
    )


def ours(builder):
    return builder.suspend(False).scheduler().requests(cpu=1).grace(5)


def batch(pods, name="j"):
    return ours(JobBuilder(name).parallelism(pods).completions(pods))


def tf_job(workers, name="j"):
    return ours(TFJobBuilder(name).replicas("Chief", 1).replicas("Worker", workers))
