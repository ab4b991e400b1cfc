"""What is due to a job's object and its pods, as a pure function of its dossier."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.events import Evict
from moorage.core.extensions.jobs import JobKind, Phase
from moorage.core.jobs.changes import Change, end, hand_over, requeue, resume, start, stop
from moorage.core.jobs.crew import LIVE, Presence
from moorage.core.jobs.dossier import Dossier
from moorage.core.jobs.gathering import is_doomed
from moorage.core.jobs.tenures import halt_of
from moorage.core.jobs.undo import digest
from moorage.core.model.job import REQUEUED
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.model.tenure import Grant, Ground
from moorage.core.policy import Policy
from moorage.core.sharding import is_left_to_other_shards
from moorage.core.state import ClusterState


class Edit(NamedTuple):
    # Those of its Event.
    reason: str
    message: str
    change: Change


def due_edit(dossier: Dossier) -> Edit | None:
    """Return what must be done to the job's own object, as far as the state shows."""
    kind, source, job, terms = dossier.charter.kind, dossier.charter.source, dossier.charter.job, dossier.charter.terms
    if not (isinstance(kind, JobKind) and job.suspendable) or source.terminating:
        return None
    tenure = dossier.tenure
    if dossier.phase is Phase.ADMITTED and tenure and (job.suspended or job.edited not in ("", digest(tenure.grants))):
        change = partial(
            start, kind=kind, grants=_grants_to_write(dossier, kind, tenure.grants), shrinkable=terms.least
        )
        # A job is admitted once its old pods have ended, so that it keeps its place. They are deleted a moment later.
        waits = halt_of(dossier) or (job.suspended and dossier.crew.any_in_the_way)
        return None if waits else Edit("Started", f"admitted to queue {tenure.queue}", change)
    if dossier.phase is Phase.STOPPING and (job.edited or not job.suspended):
        why = tenure.stop.message if tenure and tenure.stop else f"it is not admitted to queue {terms.queue}"
        return Edit("Stopped", why, partial(stop, kind=kind))
    if dossier.phase is not Phase.FREE or job.outcome:
        return None
    if not terms.hand_over.items() <= source.labels.items():
        labels = ", ".join(f"{key}={value}" for key, value in terms.hand_over.items())
        return Edit(
            "Suspended",
            f"it is left to be admitted, by {labels}",
            partial(hand_over, kind=kind, labels=terms.hand_over),
        )
    there = dossier.crew.count(*LIVE, Presence.LEAVING) or dossier.crew.any_in_the_way
    if REQUEUED in source.annotations and not (job.suspended and there) and not is_left_to_other_shards(job):
        return Edit("Requeued", "its pods have gone, and new ones wait for room", partial(resume, kind=kind))
    return None


def _grants_to_write(dossier: Dossier, kind: JobKind, grants: tuple[Grant, ...]) -> tuple[Grant, ...]:
    """Tolerations that are passed on to another job replace that one's own, so they must include them."""
    own = {role.name: role.template.tolerations for role in dossier.charter.job.roles if kind.through}
    return tuple(
        replace(grant, tolerations=tuple(dict.fromkeys(own.get(grant.role, ()) + grant.tolerations)))
        if grant.tolerations
        else grant
        for grant in grants
    )


def due_with_eviction(dossier: Dossier, evict: Evict, time: float) -> Edit | None:
    """Return what must be done to a job that needs no admission, once the state has the eviction of its pods."""
    kind = dossier.charter.kind
    if dossier.phase is not Phase.FREE or not isinstance(kind, JobKind) or kind.part or evict.spares_job:
        return None
    if evict.ground is Ground.TIME_LIMIT:
        return Edit(evict.ground.value, evict.message, partial(end, kind=kind, message=evict.message))
    job = dossier.charter.job
    if job.outcome or dossier.charter.source.terminating:
        # It can no longer fail, and its operator would ignore a suspend.
        return None
    survives = dossier.crew.count(Presence.PLACED) and are_replaceable(dossier, evict.victims)
    if (job.suspendable or job.requeueable) and not survives:
        note = f"{timestamp(time)}: {evict.message}"
        return Edit(evict.ground.value, evict.message, partial(requeue, kind=kind, message=note))
    return None


def are_replaceable(dossier: Dossier, victims: Iterable[Binding]) -> bool:
    """Say whether the job's pods among these can be evicted without its operator counting a failure."""
    hands = filter(None, (dossier.crew.hands.get(victim.pod) for victim in victims))
    return dossier.treatment.irreplaceable.isdisjoint(hand.role for hand in hands)


def pod_finalizer(pod: Pod, policy: Policy) -> str:
    """Name the finalizer by which the pod's controller counts it, if there is one."""
    kind = policy.job_kinds.get(owner.kind_id) if (owner := pod.controller) else None
    return kind.pod_finalizer if kind else ""


def due_tracking(dossier: Dossier, state: ClusterState) -> list[Pod]:
    """List the pods that must get their finalizer back. A suspended job's controller wants it off."""
    if dossier.charter.job.suspended or not dossier.crew.any_untracked:
        return []
    return [state.pods[key] for key, hand in sorted(dossier.crew.hands.items()) if hand.untracked]


def due_releases(dossier: Dossier, state: ClusterState) -> Iterator[tuple[Pod, Grant]]:
    """Yield the gated pods that the job's admission covers."""
    gate, crew = dossier.charter.terms.gate, dossier.crew
    if dossier.phase is not Phase.ADMITTED or not (gate and crew.count(Presence.GATED)) or halt_of(dossier):
        return
    live = [state.pods[key] for key, hand in crew.hands.items() if hand.presence in LIVE]
    for grant in dossier.treatment.grants.values():
        own = (pod for pod in live if crew.hands[pod.key].role == grant.role)
        covered = sorted(own, key=lambda pod: (gate in pod.gates, pod.created, pod.name))[: grant.count]
        yield from ((pod, grant) for pod in covered if gate in pod.gates)


def due_deletions(dossier: Dossier, state: ClusterState) -> list[Pod]:
    """List the pods that must go because their job is not admitted, and can be held back in no other way."""
    gate = dossier.charter.terms.gate
    if dossier.phase is not Phase.STOPPING or not gate:
        return []
    pods = (state.pods[key] for key, hand in sorted(dossier.crew.hands.items()) if hand.presence in LIVE)
    return [pod for pod in pods if gate not in pod.gates]


def due_failures(dossier: Dossier, state: ClusterState) -> Iterator[tuple[Pod, Cause]]:
    """Yield the waiting pods of a gang whose time has run out."""
    stage, reading = dossier.lead.stage if dossier.lead else None, dossier.treatment.reading
    if stage and stage.step is Step.FAILED and reading and reading.obstacle:
        waiting = (
            key for key, hand in dossier.crew.hands.items() if hand.presence in (Presence.GATED, Presence.PENDING)
        )
        pods = map(state.pods.__getitem__, sorted(waiting))
        yield from ((pod, reading.obstacle) for pod in pods if is_doomed(pod, stage))
