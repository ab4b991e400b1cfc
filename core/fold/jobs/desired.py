"""What is due to a job's object and its pods, as a pure function of its job state."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.events import Evict
from moorage.core.fold.jobs.admission import halt_cause
from moorage.core.fold.jobs.gang_timeout import is_doomed
from moorage.core.fold.jobs.mutations import Mutation, end, hand_over, requeue, resume, start, stop
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Grant, Ground, grants_digest
from moorage.core.model.job import REQUEUED
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.sharding import is_left_to_other_shards
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import LIVE, JobState, PodPhase


class EditAction(Enum):
    """Which mutation an edit makes, for the simulator, which may have no manifest to run it on."""

    START = auto()
    STOP = auto()
    HAND_OVER = auto()
    RESUME = auto()
    END = auto()
    REQUEUE = auto()


class JobEdit(NamedTuple):
    # Those of its Event.
    reason: str
    message: str
    change: Mutation
    action: EditAction


def desired_edit(job_state: JobState) -> JobEdit | None:
    """Return what must be done to the job's own object, as far as the state shows."""
    kind, source, job, terms = (
        job_state.resolved.kind,
        job_state.resolved.source,
        job_state.resolved.job,
        job_state.resolved.terms,
    )
    if not (isinstance(kind, JobKind) and job.suspendable) or source.terminating:
        return None
    admission_status = job_state.admission_status
    if (
        job_state.phase is Phase.ADMITTED
        and admission_status
        and (job.suspended or job.edited not in ("", grants_digest(admission_status.grants)))
    ):
        change = partial(
            start, kind=kind, grants=_grants_to_write(job_state, kind, admission_status.grants), shrinkable=terms.least
        )
        # A job is admitted once its old pods have ended, so that it keeps its place. They are deleted a moment later.
        waits = halt_cause(job_state) or (job.suspended and job_state.pods.any_blocks_restart)
        message = f"admitted to queue {admission_status.queue}"
        return None if waits else JobEdit("Started", message, change, EditAction.START)
    if job_state.phase is Phase.STOPPING and (job.edited or not job.suspended):
        why = (
            admission_status.stop.message
            if admission_status and admission_status.stop
            else f"it is not admitted to queue {terms.queue}"
        )
        return JobEdit("Stopped", why, partial(stop, kind=kind), EditAction.STOP)
    if job_state.phase is not Phase.FREE or job.outcome:
        return None
    if not terms.hand_over.items() <= source.labels.items():
        labels = ", ".join(f"{key}={value}" for key, value in terms.hand_over.items())
        return JobEdit(
            "Suspended",
            f"it is left to be admitted, by {labels}",
            partial(hand_over, kind=kind, labels=terms.hand_over),
            EditAction.HAND_OVER,
        )
    there = job_state.pods.count(*LIVE, PodPhase.LEAVING) or job_state.pods.any_blocks_restart
    if REQUEUED in source.annotations and not (job.suspended and there) and not is_left_to_other_shards(job):
        return JobEdit(
            "Requeued", "its pods have gone, and new ones wait for room", partial(resume, kind=kind), EditAction.RESUME
        )
    return None


def _grants_to_write(job_state: JobState, kind: JobKind, grants: tuple[Grant, ...]) -> tuple[Grant, ...]:
    """Tolerations that are passed on to another job replace that one's own, so they must include them."""
    own = {role.name: role.template.tolerations for role in job_state.resolved.job.roles if kind.child_kind}
    return tuple(
        replace(grant, tolerations=tuple(dict.fromkeys(own.get(grant.role, ()) + grant.tolerations)))
        if grant.tolerations
        else grant
        for grant in grants
    )


def edit_for_eviction(job_state: JobState, evict: Evict, time: float) -> JobEdit | None:
    """Return what must be done to a job that needs no admission, once the state has the eviction of its pods."""
    kind = job_state.resolved.kind
    if job_state.phase is not Phase.FREE or not isinstance(kind, JobKind) or kind.part or evict.spares_job:
        return None
    if evict.ground is Ground.TIME_LIMIT:
        return JobEdit(
            evict.ground.value, evict.message, partial(end, kind=kind, message=evict.message), EditAction.END
        )
    job = job_state.resolved.job
    if job.outcome or job_state.resolved.source.terminating:
        # It can no longer fail, and its operator would ignore a suspend.
        return None
    survives = job_state.pods.count(PodPhase.PLACED) and are_replaceable(job_state, evict.victims)
    if (job.suspendable or job.requeueable) and not survives:
        note = f"{timestamp(time)}: {evict.message}"
        return JobEdit(evict.ground.value, evict.message, partial(requeue, kind=kind, message=note), EditAction.REQUEUE)
    return None


def are_replaceable(job_state: JobState, victims: Iterable[Binding]) -> bool:
    """Say whether the job's pods among these can be evicted without its operator counting a failure."""
    hands = filter(None, (job_state.pods.by_key.get(victim.pod) for victim in victims))
    return job_state.overrides.irreplaceable.isdisjoint(job_pod.role for job_pod in hands)


def pod_finalizer(pod: Pod, policy: Policy) -> str:
    """Name the finalizer by which the pod's controller counts it, if there is one."""
    kind = policy.job_kinds.get(owner.kind_id) if (owner := pod.controller) else None
    return kind.pod_finalizer if kind else ""


def pods_to_track(job_state: JobState, state: ClusterState) -> list[Pod]:
    """List the pods that must get their finalizer back. A suspended job's controller wants it off."""
    if job_state.resolved.job.suspended or not job_state.pods.any_untracked:
        return []
    return [state.pods[key] for key, job_pod in sorted(job_state.pods.by_key.items()) if job_pod.untracked]


def pods_to_ungate(job_state: JobState, state: ClusterState) -> Iterator[tuple[Pod, Grant]]:
    """Yield the gated pods that the job's admission covers."""
    gate, job_pods = job_state.resolved.terms.gate, job_state.pods
    if job_state.phase is not Phase.ADMITTED or not (gate and job_pods.count(PodPhase.GATED)):
        return
    live = [state.pods[key] for key, job_pod in job_pods.by_key.items() if job_pod.phase in LIVE]
    for grant in job_state.overrides.grants.values():
        own = (pod for pod in live if job_pods.by_key[pod.key].role == grant.role)
        covered = sorted(own, key=lambda pod: (gate in pod.gates, pod.created, pod.name))[: grant.count]
        yield from ((pod, grant) for pod in covered if gate in pod.gates)


def pods_to_delete(job_state: JobState, state: ClusterState) -> list[Pod]:
    """List the pods that must go because their job is not admitted, and can be held back in no other way."""
    gate = job_state.resolved.terms.gate
    if job_state.phase is not Phase.STOPPING or not gate:
        return []
    pods = (state.pods[key] for key, job_pod in sorted(job_state.pods.by_key.items()) if job_pod.phase in LIVE)
    return [pod for pod in pods if gate not in pod.gates]


def pods_to_fail(job_state: JobState, state: ClusterState) -> Iterator[tuple[Pod, Cause]]:
    """Yield the waiting pods of a gang whose time has run out."""
    stage, reading = job_state.oldest_pod.stage if job_state.oldest_pod else None, job_state.overrides.reading
    if stage and stage.step is Step.FAILED and reading and reading.obstacle:
        waiting = (
            key for key, job_pod in job_state.pods.by_key.items() if job_pod.phase in (PodPhase.GATED, PodPhase.PENDING)
        )
        pods = map(state.pods.__getitem__, sorted(waiting))
        yield from ((pod, reading.obstacle) for pod in pods if is_doomed(pod, stage))
