"""Kubernetes' Job controller, as of 1.34 and with the default podReplacementPolicy."""

from collections import Counter, defaultdict

from tests.support.full_cluster.clock import later, now, timestamp
from tests.support.full_cluster.jobs import is_suspended
from tests.support.full_cluster.objects import (
    JOB_TRACKING,
    finalizers_of,
    is_active,
    is_finished,
    is_terminating,
    node_of,
    phase_of,
    uid_of,
)
from tests.support.full_cluster.operator import Operator

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 10, 600
# The first of each pair is set at once, and the second only when no pod is terminating any more.
_FINAL_CONDITIONS = {"Succeeded": ["SuccessCriteriaMet", "Complete"], "Failed": ["FailureTarget", "Failed"]}


class JobController(Operator):
    kind = "Job"

    def __init__(self, cluster):
        super().__init__(cluster)
        self._failed = defaultdict(set)
        self._failures_in_a_row = Counter()

    def reconcile(self, job, manifest, pods):
        ended = [pod for pod in pods if JOB_TRACKING in finalizers_of(pod) and not is_active(pod)]
        for pod in ended if not job.outcome else ():
            self._count(job, pod)
        if len(self._failed[job.name]) > job.backoff_limit:
            job.outcome = "Failed"
        elif len(job.succeeded) >= job.completions:
            job.outcome = "Succeeded"
        active = [pod for pod in pods if is_active(pod)]
        wanted = min(manifest["spec"]["parallelism"], job.completions - len(job.succeeded))
        wanted = 0 if job.outcome or is_suspended(manifest) else wanted
        self._report(job, manifest, pods)
        self.clean_up(ended)
        surplus = sorted(active, key=lambda pod: (not node_of(pod), phase_of(pod) != "Running"))[wanted:]
        self.clean_up(surplus)
        self.delete_pods(surplus)
        for _ in range(wanted - len(active) if now() >= job.backoff_until else 0):
            labels = {"batch.kubernetes.io/job-name": job.name}
            self.create_pod(job, manifest, manifest["spec"]["template"], labels, finalizers=[JOB_TRACKING])

    def clean_up(self, pods):
        for pod in pods:
            self.api.remove_finalizer(pod, JOB_TRACKING, self.kind)

    def _count(self, job, pod):
        """Only a pod that still has the finalizer gets here, and it counts even while the Job is suspended."""
        if phase_of(pod) == "Succeeded":
            job.succeeded.add(uid_of(pod))
            job.backoff_until = self._failures_in_a_row[job.name] = 0
            return
        self._failed[job.name].add(uid_of(pod))
        self.cluster.count_failure(job, pod, "spent a retry")
        seconds = min(_FIRST_BACKOFF_SECONDS * 2 ** self._failures_in_a_row[job.name], _LONGEST_BACKOFF_SECONDS)
        self._failures_in_a_row[job.name] += 1
        job.backoff_until = now() + seconds
        # A little later, since the virtual clock rounds.
        later(seconds + 0.001, self.enqueue, job.name)

    def _report(self, job, manifest, pods):
        terminating = sum(is_terminating(pod) and not is_finished(pod) for pod in pods)
        active = [pod for pod in pods if is_active(pod)]
        conditions = ["Suspended"] if is_suspended(manifest) else []
        if job.outcome:
            conditions = _FINAL_CONDITIONS[job.outcome][: 1 if terminating or active else 2]
        started = {} if is_suspended(manifest) or "startTime" in manifest["status"] else {"startTime": timestamp()}
        self.set_status(
            manifest,
            conditions,
            active=len(active),
            ready=sum(phase_of(pod) == "Running" for pod in active),
            terminating=terminating,
            succeeded=len(job.succeeded),
            failed=len(self._failed[job.name]),
            **started,
        )
