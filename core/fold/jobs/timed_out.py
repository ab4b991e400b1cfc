"""Which pods are left in place at their time limit, and how long their job waits for them to stop."""

from functools import partial

from moorage.core.fold.jobs.desired import EditAction, JobEdit, desired_edit
from moorage.core.fold.jobs.mutations import end
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Ground
from moorage.core.model.job import ENDED, ENDING
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase

# How long after its grace period a kubelet has to report that it has stopped a pod.
KUBELET_SECONDS = 15.0


def may_stay(pod: Pod, state: ClusterState, policy: Policy, *, alone: bool = False) -> bool:
    """Say whether the pod can be left as Failed at its time limit, where `alone` means that its job goes on.

    A service would gather such pods without end. Another scheduler would place their replacements. And an admitted job
    may be activated again, so its controller must be one that can be kept from counting them.
    """
    job_state = state.jobs.get(state.members[pod.key].job)
    if pod.scheduler not in policy.record.scheduler_names:
        return False
    if job_state is None or not isinstance(kind := job_state.resolved.kind, JobKind):
        return pod.controller is None or pod.controller.kind == "Pod"
    if kind.part or kind.apart or kind.placeholder:
        return False
    if alone or job_state.phase is not Phase.FREE:
        return bool(kind.pod_finalizer)
    return bool(kind.deadline or job_state.resolved.job.suspendable)


def due_edit(job_state: JobState) -> JobEdit | None:
    """Return the `desired_edit`, unless the job is in the middle of ending. A simulated job ends in one step."""
    kind, source = job_state.resolved.kind, job_state.resolved.source
    if not ((ended := source.annotations.get(ENDED)) and isinstance(kind, JobKind)):
        return desired_edit(job_state)
    if ENDING in source.annotations and not source.terminating:
        edit = JobEdit("Ended", ended, partial(end, kind=kind, message=ended), EditAction.END)
        return None if job_state.pods.count(PodPhase.PLACED, PodPhase.LEAVING) else edit
    # Suspending it would stop the clock of the deadline that is about to fail it.
    is_failing = kind.deadline and _has_timed_out(job_state) and not job_state.resolved.job.suspended
    return None if is_failing else desired_edit(job_state)


def _has_timed_out(job_state: JobState) -> bool:
    """Say whether the job's admission has ended at a time limit, and it has yet to give its quota back."""
    stop = job_state.admission_status.stop if job_state.admission_status else None
    return job_state.phase is Phase.STOPPING and stop is not None and stop.ground is Ground.TIME_LIMIT


def pods_stop_by(job_state: JobState, state: ClusterState, policy: Policy) -> float:
    """Return until when an admitted job that has timed out is left alone, so that kubelets can stop its pods, or 0."""
    status = job_state.admission_status
    if not (status and status.stop and _has_timed_out(job_state)):
        return 0.0
    pods = [state.pods[key] for key in job_state.pods.keys_in(PodPhase.PLACED)]
    if not pods or not all(may_stay(pod, state, policy) for pod in pods):
        return 0.0
    return status.stop.time + max(pod.grace for pod in pods) + KUBELET_SECONDS
