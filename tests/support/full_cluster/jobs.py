"""What the model knows of each job, and the manifest that its owner submits."""

from dataclasses import dataclass, field

from tests.support.full_cluster.objects import GPU, RUNS_FOR, merge_patch

API_VERSIONS = {
    "Job": "batch/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "RayCluster": "ray.io/v1",
    "SparkApplication": "sparkoperator.k8s.io/v1beta2",
}


@dataclass
class Job:
    name: str
    kind: str = "Job"
    queue: str = "a"
    kueue: bool = False
    priority: int = 0
    # How many pods it runs at once, the master, head or driver included; and what each of them needs.
    size: int = 2
    gpus: int = 2
    seconds: int = 100
    grace: int = 30
    # Whether it needs all its pods. A Job may need only one, and a PyTorchJob two.
    gang: bool = True
    # Of a Job.
    completions: int = 2
    backoff_limit: int = 6
    # Of a PyTorchJob.
    restart_policy: str = "Never"

    submitted: float = 0.0
    resized: bool = False
    # The propagation policy of the delete that cancelled it.
    cancelled: str = ""
    outcome: str = ""
    # The uids of the pods that were counted as successes.
    succeeded: set = field(default_factory=set)
    backoff_until: float = 0.0

    @property
    def minimum(self):
        if self.kind == "Job":
            return min(self.size if self.gang else 1, self.completions - len(self.succeeded))
        return self.size if self.gang else 2

    @property
    def is_over(self):
        return bool(self.cancelled or self.outcome)

    def manifest(self):
        label = "kueue.x-k8s.io/queue-name" if self.kueue else "moorage.dev/queue"
        labels = {label: self.queue} | ({"moorage.dev/gang": "true"} if self.gang and self.kind == "Job" else {})
        metadata = {"name": self.name, "namespace": "default", "labels": labels}
        manifest = {"apiVersion": API_VERSIONS[self.kind], "kind": self.kind, "metadata": metadata, "status": {}}
        # Moorage's webhook suspends a job that has Kueue's label as it is created.
        return merge_patch({**manifest, "spec": self._spec()}, self.suspension(self.kueue))

    def suspension(self, suspended):
        spec = {"suspend": suspended}
        return {"spec": {"runPolicy": spec} if self.kind == "PyTorchJob" else spec}

    def resizing(self, manifest):
        """Return the patch that gives the manifest the present size."""
        if self.kind == "Job":
            return {"spec": {"parallelism": self.size}}
        if self.kind == "PyTorchJob":
            return {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": self.size - 1}}}}
        return {"spec": {"workerGroupSpecs": [{**manifest["spec"]["workerGroupSpecs"][0], "replicas": self.size - 1}]}}

    def template(self, *, finishes=False):
        resources = {"requests": {GPU: str(self.gpus)}, "limits": {GPU: str(self.gpus)}}
        spec = {
            "schedulerName": "moorage",
            "priorityClassName": f"p{self.priority}",
            "terminationGracePeriodSeconds": self.grace,
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": "work", "resources": resources}],
        }
        return {"metadata": {"annotations": {RUNS_FOR: str(self.seconds)} if finishes else {}}, "spec": spec}

    def _spec(self):
        leader, worker, workers = self.template(finishes=True), self.template(), self.size - 1
        if self.kind == "Job":
            counts = {"parallelism": self.size, "completions": self.completions, "backoffLimit": self.backoff_limit}
            return {**counts, "template": leader}
        if self.kind == "PyTorchJob":
            roles = {
                role: {"replicas": count, "restartPolicy": self.restart_policy, "template": template}
                for role, count, template in (("Master", 1, leader), ("Worker", workers, worker))
            }
            scheduling = {} if self.gang else {"schedulingPolicy": {"minAvailable": self.minimum}}
            return {"pytorchReplicaSpecs": roles, "runPolicy": {"cleanPodPolicy": "Running", **scheduling}}
        if self.kind == "RayCluster":
            group = {"groupName": "workers", "replicas": workers, "template": worker}
            return {"headGroupSpec": {"template": worker}, "workerGroupSpecs": [group]}
        role = {"gpu": {"name": GPU, "quantity": self.gpus}, "schedulerName": "moorage"}
        role["priorityClassName"] = f"p{self.priority}"
        return {"type": "Scala", "driver": role, "executor": {**role, "instances": workers}}


def is_suspended(manifest):
    spec = manifest["spec"]
    return bool(spec.get("runPolicy", spec).get("suspend"))
