"""Operators like KubeRay's and Spark's. A job goes on without a worker, and is lost with its head or driver."""

from tests.support.full_cluster.clock import later
from tests.support.full_cluster.jobs import is_suspended
from tests.support.full_cluster.objects import (
    is_active,
    is_finished,
    job_name_in,
    merge_patch,
    name_of,
    node_of,
    phase_of,
    uid_of,
)
from tests.support.full_cluster.operator import Operator


class _LeaderAndWorkers(Operator):
    def __init__(self, cluster):
        super().__init__(cluster)
        # By job, the head or driver of its present run.
        self.leaders = {}

    def stop(self, job, pods):
        self.leaders.pop(job.name, None)
        self.delete_pods(pods)

    def split(self, job, pods):
        """Return the present run's leader, or None, and all other pods."""
        uid = uid_of(self.leaders[job.name]) if self.leaders.get(job.name) else None
        return next((pod for pod in pods if uid_of(pod) == uid), None), [pod for pod in pods if uid_of(pod) != uid]

    def keep_workers(self, workers, count, create):
        active = sorted(filter(is_active, workers), key=lambda pod: not node_of(pod))
        self.delete_pods([*filter(is_finished, workers), *active[count:]])
        for _ in range(count - len(active)):
            create()


class RayOperator(_LeaderAndWorkers):
    """A RayCluster never ends by itself. Its owner deletes it when the work is done or lost."""

    kind = "RayCluster"

    def __init__(self, cluster):
        super().__init__(cluster)
        self.api.listen("Pod", self._start_work)

    def reconcile(self, job, manifest, pods):
        if is_suspended(manifest):
            self.stop(job, pods)
            self.set_status(manifest, state="suspended")
            return
        head, workers = self.split(job, pods)
        if head and not is_active(head):
            self.cluster.count_failure(job, head, "lost its head")
            self._end(job, "Failed")
            return

        def create(template, node_type, group, name=None):
            labels = {"ray.io/cluster": job.name, "ray.io/node-type": node_type, "ray.io/group": group}
            return self.create_pod(job, manifest, template, labels, name)

        if head is None:
            template = manifest["spec"]["headGroupSpec"]["template"]
            self.leaders[job.name] = create(template, "head", "headgroup", f"{job.name}-head")
        (group,) = manifest["spec"]["workerGroupSpecs"]
        self.keep_workers(workers, group["replicas"], lambda: create(group["template"], "worker", "workers"))
        self.set_status(manifest, state="ready" if head and phase_of(head) == "Running" else "")

    def _start_work(self, change):
        pod = change.new
        if name_of(pod).endswith("-head") and phase_of(pod) == "Running" and phase_of(change.old) == "Pending":
            job = self.cluster.jobs[job_name_in(name_of(pod))]
            later(job.seconds, self._finish_work, job, pod)

    def _finish_work(self, job, head):
        if (head := self.api.current(head)) and is_active(head) and node_of(head) not in self.cluster.nodes.dead:
            self._end(job, "Succeeded")

    def _end(self, job, outcome):
        if not job.is_over:
            job.outcome = outcome
            self.api.delete(self.api.get(self.kind, job.name), "owner")


class SparkOperator(_LeaderAndWorkers):
    """Executors belong to the driver's pod, and come only once that runs."""

    kind = "SparkApplication"

    def reconcile(self, job, manifest, pods):
        if is_suspended(manifest) and not job.outcome:
            self.stop(job, pods)
            self.set_status(manifest, applicationState={"state": "SUSPENDED"})
            return
        driver, executors = self.split(job, pods)
        if driver and phase_of(driver) == "Succeeded":
            job.outcome = job.outcome or "Succeeded"
        elif (submitted := self.leaders.get(job.name)) and not (job.outcome or (driver and is_active(driver))):
            job.outcome = "Failed"
            self.cluster.count_failure(job, submitted, "lost its driver")
        running = driver and phase_of(driver) == "Running"
        if job.outcome:
            self.delete_pods(executors)
        elif driver is None:
            self.leaders[job.name] = self._create(job, manifest, manifest, "driver", f"{job.name}-driver")
        elif running:
            self.keep_workers(executors, job.size - 1, lambda: self._create(job, manifest, driver, "executor"))
        state = {"Succeeded": "COMPLETED", "Failed": "FAILED", "": "RUNNING" if running else "SUBMITTED"}[job.outcome]
        self.set_status(manifest, applicationState={"state": state})

    def _create(self, job, manifest, owner, role, name=None):
        labels = {"sparkoperator.k8s.io/app-name": job.name, "spark-app-selector": job.name, "spark-role": role}
        template = job.template(finishes=role == "driver")
        (container,) = template["spec"]["containers"]
        # Spark's defaults: one core, and 1 GiB with the least overhead.
        container = merge_patch(container, {"resources": {"requests": {"cpu": "1", "memory": "1408Mi"}}})
        spec = {"containers": [container], "nodeSelector": manifest["spec"][role].get("nodeSelector")}
        return self.create_pod(job, owner, merge_patch(template, {"spec": spec}), labels, name)
