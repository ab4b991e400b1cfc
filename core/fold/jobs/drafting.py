"""Draws up a job's job state: its phase, and the pods that are expected of it."""

from msgspec.structs import replace

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.fold.jobs.crew import JobPods, PodPhase
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.fold.jobs.expected import expected_pods
from moorage.core.fold.jobs.gathering import TIMED_OUT, Lead, is_dissolved
from moorage.core.fold.jobs.treatment import overrides_of
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_seconds
from moorage.core.model.reading import Reading
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState


def admission_status_of(resolved: ResolvedJob, state: ClusterState) -> AdmissionStatus | None:
    decided = state.admission_statuses.get(resolved.id.key)
    admission_status = decided if decided and decided.uid == resolved.source.uid else resolved.terms.recorded
    return admission_status if resolved.terms.queue else None


def job_state_of(
    resolved: ResolvedJob,
    job_pods: JobPods,
    admission_status: AdmissionStatus | None,
    lead: Lead | None,
    policy: Policy,
    former: JobState | None,
) -> JobState:
    """`former` only spares work."""
    phase, dissolved = _phase(resolved, job_pods, admission_status), is_dissolved(lead, resolved, job_pods)
    reading = _reading(resolved, lead)
    if (
        former
        and (former.admission_status, former.phase) == (admission_status, phase)
        and (former.overrides.reading, former.overrides.dissolved) == (reading, dissolved)
        and _is_alike(former.resolved, resolved)
    ):
        overrides, models = former.overrides, {slot: each.model for slot, each in former.expected.items()}
        if phase is Phase.WAITING and former.pods.stuck_in_the_way() != job_pods.stuck_in_the_way():
            models = {}
    else:
        overrides, models = overrides_of(resolved, admission_status, phase, policy, reading, dissolved=dissolved), {}
    job_state = JobState(resolved, job_pods, admission_status, phase, overrides, {}, lead)
    return job_state._replace(expected=expected_pods(job_state, policy, models))


def _reading(resolved: ResolvedJob, lead: Lead | None) -> Reading | None:
    if lead is None or resolved.terms.queue:
        return None
    if lead.step is Step.FAILED:
        seconds = format_seconds(lead.reading.conduct.gathers or 0)
        return replace(
            lead.reading, obstacle=Cause(TIMED_OUT, f"{resolved.id.title} found no room for its gang in {seconds}")
        )
    return lead.reading


def _is_alike(former: ResolvedJob, resolved: ResolvedJob) -> bool:
    """What the cluster has recorded counts only by way of the admission status."""
    return former is resolved or (
        former.source == resolved.source and replace(former.terms, recorded=resolved.terms.recorded) == resolved.terms
    )


def _phase(resolved: ResolvedJob, job_pods: JobPods, admission_status: AdmissionStatus | None) -> Phase:
    job = resolved.job
    if not resolved.terms.queue:
        return Phase.FREE
    if job.outcome or resolved.source.terminating:
        return Phase.FINISHED
    if admission_status and admission_status.grants and not admission_status.stop:
        return Phase.ADMITTED
    held_back = job.suspended and not job.edited if job.suspendable else not job_pods.count(PodPhase.PENDING)
    return Phase.WAITING if held_back and not job_pods.count(PodPhase.PLACED, PodPhase.LEAVING) else Phase.STOPPING
