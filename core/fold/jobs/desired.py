"""The writes that a job's object and its pods need, as pure functions of its `JobState`.

The job reconciler makes them on a cluster, and the simulator on its own objects.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core.events import Evict
from moorage.core.fold.jobs.admission import awaited_checks, halt_cause
from moorage.core.fold.jobs.domains import misdirected_pods, with_domains
from moorage.core.fold.jobs.gang_timeout import predates
from moorage.core.fold.jobs.mutations import Mutation, adopt, annotate, end, hand_over, requeue, resume, start, stop
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Grant, Ground, grants_digest
from moorage.core.model.job import ENDED, ENDING, REQUEUED, Job
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.sharding import is_left_to_other_shards
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import LIVE, JobState, PodPhase, ResolvedJob
from moorage.core.visibility import as_seen_in

MISDIRECTED = Cause(Ground.NODE_FAILURES.value, "its node failed before it was bound, and has been replaced")


class EditAction(Enum):
    """Which mutation an edit makes, for the simulator, which may have no manifest to run it on."""

    START = auto()
    STOP = auto()
    HAND_OVER = auto()
    RESUME = auto()
    END = auto()
    REQUEUE = auto()
    ANNOTATE = auto()


class JobEdit(NamedTuple):
    """A mutation of a job's object, with the reason and the message of the Event that reports it."""

    reason: str
    message: str
    change: Mutation
    action: EditAction


def desired_edit(job_state: JobState) -> JobEdit | None:
    """Return what must be done to the job's own object, as far as the state shows."""
    resolved = job_state.resolved
    edit = _start_or_stop(job_state) or (_write_notes(resolved) if resolved.terms.notes else None)
    return edit or (_cancel(resolved) if resolved.terms.cancel else None)


def _cancel(resolved: ResolvedJob) -> JobEdit | None:
    kind, source, message = resolved.kind, resolved.source, resolved.terms.cancel
    if not (isinstance(kind, JobKind) and kind.suspend) or source.terminating or ENDED in source.annotations:
        return None
    return JobEdit("Cancelled", message, partial(end, kind=kind, message=message), EditAction.END)


def _write_notes(resolved: ResolvedJob) -> JobEdit | None:
    """Only the kinds that can be suspended are ours to update."""
    kind, source, notes = resolved.kind, resolved.source, resolved.terms.notes
    if (
        not (isinstance(kind, JobKind) and kind.suspend)
        or source.terminating
        or notes.items() <= source.annotations.items()
    ):
        return None
    said = ", ".join(f"{key}={value[-200:]}" for key, value in sorted(notes.items()))
    return JobEdit("Annotated", f"noted {said}", partial(annotate, notes=notes), EditAction.ANNOTATE)


def _start_or_stop(job_state: JobState) -> JobEdit | None:
    resolved, status = job_state.resolved, job_state.admission_status
    kind, source, job, terms = resolved.kind, resolved.source, resolved.job, resolved.terms
    if not (isinstance(kind, JobKind) and job.suspendable) or source.terminating:
        return None
    admitted = job_state.phase is Phase.ADMITTED and not awaited_checks(job_state)
    if admitted and status and (job.suspended or job.edited not in ("", grants_digest(status.grants))):
        # A job is admitted once its old pods have ended, so that it keeps its place. They are deleted a moment later.
        if halt_cause(job_state) or (job.suspended and job_state.pods.any_blocks_restart):
            return None
        grants = _grants_to_write(job, kind, _with_gate_marks(status.grants, terms.gate_marks))
        mutation = partial(start, kind=kind, grants=grants, shrinkable=terms.least)
        return JobEdit("Started", f"admitted to queue {status.queue}", mutation, EditAction.START)
    if job_state.phase is Phase.STOPPING and (job.edited or not job.suspended) and not _must_fail_first(job_state):
        why = status.stop.message if status and status.stop else f"it is not admitted to queue {terms.queue}"
        return JobEdit("Stopped", why, partial(stop, kind=kind), EditAction.STOP)
    if job_state.phase is not Phase.FREE or job.outcome:
        return None
    if not terms.hand_over.items() <= source.labels.items():
        labels = ", ".join(f"{key}={value}" for key, value in terms.hand_over.items())
        why = f"it is left to be admitted, by {labels}"
        return JobEdit("Suspended", why, partial(hand_over, kind=kind, labels=terms.hand_over), EditAction.HAND_OVER)
    has_old_pods = job_state.pods.count(*LIVE, PodPhase.LEAVING) or job_state.pods.any_blocks_restart
    if REQUEUED in source.annotations and not (job.suspended and has_old_pods) and not is_left_to_other_shards(job):
        why = "its pods have gone, and new ones wait for room"
        return JobEdit("Requeued", why, partial(resume, kind=kind), EditAction.RESUME)
    return None


def _must_fail_first(job_state: JobState) -> bool:
    """A stopped job that is not to be requeued loses its running pods before its suspend, which would excuse them."""
    is_stopped = job_state.phase is Phase.STOPPING
    return is_stopped and not job_state.resolved.terms.requeue and job_state.pods.count(PodPhase.PLACED) > 0


def _with_gate_marks(grants: tuple[Grant, ...], marks: Iterable[Grant]) -> tuple[Grant, ...]:
    by_role = {each.role: each for each in marks}
    return tuple(each.plus(by_role[each.role]) if each.topology and each.role in by_role else each for each in grants)


def _grants_to_write(job: Job, kind: JobKind, grants: tuple[Grant, ...]) -> tuple[Grant, ...]:
    """Add the templates' own tolerations where the operator passes ours on to a child job, in place of those."""
    own = {role.name: role.template.tolerations for role in job.roles if kind.child_kind}
    return tuple(
        replace(grant, tolerations=tuple(dict.fromkeys(own.get(grant.role, ()) + grant.tolerations)))
        if grant.tolerations
        else grant
        for grant in grants
    )


def edit_for_eviction(job_state: JobState, evict: Evict, time: float) -> JobEdit | None:
    """Return what must be done to a job that needs no admission, once the state has the eviction of its pods."""
    kind, job = job_state.resolved.kind, job_state.resolved.job
    if job_state.phase is not Phase.FREE or not isinstance(kind, JobKind) or kind.part or evict.spares_job:
        return None
    reason, message = evict.ground.value, as_seen_in(job_state.resolved.id.namespace, evict.cause).message
    if evict.ground is Ground.TIME_LIMIT:
        return JobEdit(reason, message, partial(end, kind=kind, message=message), EditAction.END)
    source = job_state.resolved.source
    if job.outcome or source.terminating or ENDING in source.annotations or not job_state.resolved.terms.requeue:
        # It can no longer fail, and its operator would ignore a suspend; or it is meant to fail.
        return None
    survives = job_state.pods.count(PodPhase.PLACED) and are_replaceable(job_state, evict.victims)
    if (job.suspendable or job.requeueable) and not survives:
        note = f"{timestamp(time)}: {message}"
        return JobEdit(reason, message, partial(requeue, kind=kind, message=note), EditAction.REQUEUE)
    return None


def are_replaceable(job_state: JobState, victims: Iterable[Binding]) -> bool:
    """Say whether the job's pods among these can be evicted without its operator counting a failure."""
    job_pods = filter(None, (job_state.pods.by_key.get(victim.pod) for victim in victims))
    return job_state.overrides.irreplaceable.isdisjoint(job_pod.role for job_pod in job_pods)


def pod_finalizer(pod: Pod, policy: Policy) -> str:
    """Name the finalizer by which the pod's controller counts it, if there is one."""
    kind = policy.job_kinds.get(owner.kind_id) if (owner := pod.controller) else None
    return kind.pod_finalizer if kind else ""


def pods_to_track(job_state: JobState, state: ClusterState) -> list[Pod]:
    """List the pods that must get their finalizer back. None do in a suspended job, whose controller wants it off."""
    if job_state.resolved.job.suspended or not job_state.pods.any_untracked:
        return []
    return [state.pods[key] for key, job_pod in sorted(job_state.pods.by_key.items()) if job_pod.untracked]


def pods_to_ungate(
    job_state: JobState, state: ClusterState, sent: Mapping[str, Grant] | None = None
) -> Iterator[tuple[Pod, Grant]]:
    """Yield the gated pods that the job's admission covers, each with its grant. `with_domains` describes `sent`."""
    gates, job_pods = job_state.resolved.terms.gates, job_state.pods
    if job_state.phase is not Phase.ADMITTED or not job_pods.count(PodPhase.GATED) or halt_cause(job_state):
        return
    if awaited_checks(job_state):
        return
    live = [state.pods[key] for key in job_pods.keys_in(*LIVE)]
    for grant in job_state.overrides.grants.values():
        own = (pod for pod in live if job_pods.by_key[pod.key].role == grant.role)
        covered = sorted(own, key=lambda pod: (not gates.isdisjoint(pod.gates), pod.created, pod.name))[: grant.count]
        if gated := [pod for pod in covered if not gates.isdisjoint(pod.gates)]:
            yield from with_domains(job_state, grant, gated, covered[: -len(gated)], state, sent or {})


def pods_to_delete(job_state: JobState, state: ClusterState) -> list[Pod]:
    """List the pods that must go because their job is not admitted, and no operator would delete them.

    Those are pods whose gate was lifted, since it cannot be put back, and those of a placeholder with no controller.
    A job that is not to be requeued loses its running pods in this way too.
    """
    resolved, gate = job_state.resolved, job_state.resolved.terms.gate
    if _must_fail_first(job_state):
        return [state.pods[key] for key in job_state.pods.keys_in(PodPhase.PLACED)]
    if job_state.phase is not Phase.STOPPING or not (gate or _is_unattended(resolved, state)):
        return []
    return [state.pods[key] for key in job_state.pods.keys_in(*LIVE) if gate not in state.pods[key].gates]


def _is_unattended(resolved: ResolvedJob, state: ClusterState) -> bool:
    """Say whether the job is a placeholder that no controller acts on."""
    return resolved.is_placeholder and state.objects(resolved.source.kind)[resolved.source.key].controller is None


def placeholder_to_adopt(job_state: JobState, state: ClusterState) -> tuple[Object[Any], Mutation] | None:
    """Return the placeholder that the job is to become the owner of, with the mutation that does so."""
    source, adopts = job_state.resolved.source, job_state.resolved.terms.adopts
    if adopts is None or job_state.phase is Phase.FINISHED:
        return None
    found = state.objects(adopts[0]).get(object_key(source.namespace, adopts[1]))
    return (found, partial(adopt, owners=source.owners)) if found else None


def pods_to_replace(job_state: JobState, state: ClusterState) -> list[Pod]:
    """List the pods that must go because they were sent to a node that then failed. They have never run."""
    return list(misdirected_pods(job_state, state)) if job_state.phase is Phase.ADMITTED else []


def pods_to_fail(job_state: JobState, state: ClusterState) -> Iterator[tuple[Pod, Cause]]:
    """Yield the waiting pods of a gang whose time has run out, each with the cause."""
    stage, reading = job_state.oldest_pod.stage if job_state.oldest_pod else None, job_state.overrides.reading
    if stage and stage.step is Step.FAILED and reading and reading.obstacle:
        waiting = (state.pods[key] for key in job_state.pods.keys_in(PodPhase.GATED, PodPhase.PENDING))
        yield from ((pod, reading.obstacle) for pod in waiting if predates(pod, stage))
