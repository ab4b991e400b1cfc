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
    """Return the `desired_edit`, or the last step of a job that is ending. A simulated job ends in one step.

    Its owner can write the annotations too, so they never keep a job from being stopped.
    """
    kind, source = job_state.resolved.kind, job_state.resolved.source
    if ENDING not in source.annotations or source.terminating or not isinstance(kind, JobKind):
        return desired_edit(job_state)
    # An admitted job's pods count as leaving only once they are deleted, and then there is no log to wait for.
    stopping = (PodPhase.PLACED, PodPhase.LEAVING) if job_state.phase is Phase.FREE else (PodPhase.PLACED,)
    if job_state.pods.count(*stopping) or not (ended := source.annotations.get(ENDED)):
        return desired_edit(job_state)
    return JobEdit("Ended", ended, partial(end, kind=kind, message=ended), EditAction.END)


def is_about_to_fail(job_state: JobState) -> bool:
    """Say whether an admitted job has been given the deadline that fails it, whose clock a suspend would stop."""
    resolved, kind = job_state.resolved, job_state.resolved.kind
    if ENDED not in resolved.source.annotations or ENDING in resolved.source.annotations:
        return False
    has_deadline = isinstance(kind, JobKind) and bool(kind.deadline) and not resolved.job.suspended
    return has_deadline and job_state.phase is Phase.STOPPING and not job_state.pods.count(PodPhase.PLACED)


def pods_stop_by(job_state: JobState, state: ClusterState, policy: Policy) -> float:
    """Return until when an admitted job that has timed out is left alone, so that kubelets can stop its pods, or 0."""
    stop = job_state.admission_status.stop if job_state.admission_status else None
    if not (job_state.phase is Phase.STOPPING and stop and stop.ground is Ground.TIME_LIMIT):
        return 0.0
    pods = [state.pods[key] for key in job_state.pods.keys_in(PodPhase.PLACED)]
    if not pods or not all(may_stay(pod, state, policy) for pod in pods):
        return 0.0
    return stop.time + max(pod.grace for pod in pods) + KUBELET_SECONDS
