"""Checks of what Moorage's writes do to the cluster, made as each one lands."""

from tests.support.full_cluster.api_server import MOORAGE
from tests.support.full_cluster.clock import later, now
from tests.support.full_cluster.findings import Check
from tests.support.full_cluster.objects import (
    JOB_TRACKING,
    finalizers_of,
    is_active,
    is_finished,
    is_terminating,
    name_of,
    node_of,
)

# Longer than the controller's longest pause between two tries of a write.
_SECONDS_TO_RESTORE = 90


class WriteChecks:
    def __init__(self, cluster, findings, is_in_the_log):
        """`is_in_the_log` says whether Moorage's present log has ever shown a job."""
        self._cluster, self._findings, self._is_in_the_log = cluster, findings, is_in_the_log
        # Until then a webhook or Moorage itself is down.
        self.disturbed_until = 0.0
        cluster.api.listen("Pod", self._pod_changed)
        cluster.failure_listeners.append(self._failure_counted)

    def _failure_counted(self, failure):
        self._findings.reached[f"a failure caused by {failure.actor}"] += 1
        if failure.actor == MOORAGE and not failure.job.cancelled:
            job = failure.job
            self._findings.violated(Check.FAILED_JOB, f"{job.kind} {job.name} {failure.what}, for pod {failure.pod}")

    def _pod_changed(self, change):
        old, pod = change.old, change.new
        if change.actor != MOORAGE or old is None:
            return
        if node_of(pod) and not node_of(old):
            self._check_node(pod)
            self._check_limit(pod)
        if node_of(old) in self._cluster.nodes.dead and not is_finished(old):
            forced = change.gone or is_finished(pod) or pod["metadata"].get("deletionGracePeriodSeconds") == 0
            if forced:
                self._findings.violated(Check.FORCED_DELETE, f"pod {name_of(pod)} may still be running")
        if is_terminating(pod) and not is_terminating(old):
            self._findings.reached[f"the eviction of a {self._cluster.job_of(pod).kind}'s pod"] += 1
        if JOB_TRACKING in finalizers_of(old) and JOB_TRACKING not in finalizers_of(pod):
            later(_SECONDS_TO_RESTORE, self._check_finalizer, pod)

    def _check_node(self, pod):
        if (free := self._cluster.free_gpus(node_of(pod))) < 0:
            self._findings.violated(Check.OVERSOLD_NODE, f"{node_of(pod)} lacks {-free} GPUs for pod {name_of(pod)}")

    def _check_limit(self, bound):
        cluster = self._cluster
        queue = cluster.queues[cluster.job_of(bound).queue]
        counted = [pod for pod in cluster.placed_pods() if self._counts_in(queue, pod)]
        if any(cluster.job_of(pod).cancelled == "Orphan" for pod in counted):
            self._findings.reached["a bind beside orphaned pods"] += 1
        if (used := cluster.gpus_of(counted)) > queue.limit:
            pods = ", ".join(map(name_of, counted))
            self._findings.violated(Check.OVER_LIMIT, f"queue {queue.name} has {used} of {queue.limit} GPUs: {pods}")

    def _counts_in(self, queue, pod):
        job = self._cluster.job_of(pod)
        if job.queue != queue.name or self._cluster.is_stuck(pod) or not self._is_in_the_log(job):
            return False
        # Kueue gives quota back as a job ends or shrinks, before the pods have gone.
        return not queue.kueue or (is_active(pod) and not job.outcome and job.cancelled in ("", "Orphan"))

    def _check_finalizer(self, pod):
        pod = self._cluster.api.current(pod)
        if not (pod and is_active(pod)) or JOB_TRACKING in finalizers_of(pod) or self._cluster.job_of(pod).is_over:
            return
        if (wait := self.disturbed_until + _SECONDS_TO_RESTORE - now()) > 0:
            later(wait + 1, self._check_finalizer, pod)
        else:
            self._findings.violated(Check.UNTRACKED_POD, f"the success of pod {name_of(pod)} would not be counted")
