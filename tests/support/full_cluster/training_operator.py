"""An operator like Kubeflow's for PyTorchJob. Pods have fixed names, and restartPolicy Never retries nothing."""

from tests.support.full_cluster.jobs import is_suspended
from tests.support.full_cluster.objects import is_active, is_finished, is_terminating, name_of, phase_of, uid_of
from tests.support.full_cluster.operator import Operator


class TrainingOperator(Operator):
    kind = "PyTorchJob"

    def __init__(self, cluster):
        super().__init__(cluster)
        # The uids of the pods that it has deleted, or would have.
        self._unwanted = set()
        # By the uid of a pod that had not ended when its job was resumed, who resumed that.
        self._resumed_by = {}
        self.api.listen(self.kind, self._note_resume)

    def reconcile(self, job, manifest, pods):
        wanted = {
            f"{job.name}-{role.lower()}-{index}": (role.lower(), spec["template"])
            for role, spec in manifest["spec"]["pytorchReplicaSpecs"].items()
            for index in range(0 if is_suspended(manifest) else spec["replicas"])
        }
        self._discard([pod for pod in pods if name_of(pod) not in wanted])
        pods = {name_of(pod): pod for pod in pods if name_of(pod) in wanted}
        for pod in pods.values():
            if not job.outcome:
                self._look_at(job, pod)
        if job.outcome:
            self._discard([pod for pod in pods.values() if not is_finished(pod)])
            self.set_status(manifest, [job.outcome])
            return
        for name, (role, template) in wanted.items():
            if name not in pods:
                labels = {"training.kubeflow.org/job-name": job.name, "training.kubeflow.org/replica-type": role}
                self.create_pod(job, manifest, template, labels, name)
        master = pods.get(f"{job.name}-master-0")
        running = master and is_active(master) and phase_of(master) == "Running"
        self.set_status(manifest, ["Suspended" if is_suspended(manifest) else "Running" if running else "Created"])

    def _look_at(self, job, pod):
        failed, retries = phase_of(pod) == "Failed", job.restart_policy != "Never"
        if phase_of(pod) == "Succeeded":
            job.outcome = "Succeeded"
        elif retries:
            self._discard([pod] if failed else [])
        elif uid_of(pod) not in self._unwanted and (failed or is_terminating(pod)):
            job.outcome = "Failed"
            self.cluster.count_failure(job, pod, "failed")
        elif failed and (actor := self._resumed_by.get(uid_of(pod))):
            job.outcome = "Failed"
            self.cluster.count_failure(job, pod, "was resumed too early and failed", actor)

    def _discard(self, pods):
        self._unwanted.update(map(uid_of, pods))
        self.delete_pods(pods)

    def _note_resume(self, change):
        if change.old and is_suspended(change.old) and not is_suspended(change.new):
            pods = self.cluster.pods_of(self.cluster.jobs[name_of(change.new)])
            self._resumed_by |= {uid_of(pod): change.actor for pod in pods if not is_finished(pod)}
