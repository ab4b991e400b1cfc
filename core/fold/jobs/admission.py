"""How decisions and sightings change a job's admission status."""

from msgspec.structs import replace

from moorage.core.events import Admit, Evict
from moorage.core.model.admission import AdmissionStatus, EvictionRecord, Ground
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.resources import Resources
from moorage.core.model.terms import WaitForPodsReady
from moorage.core.reasons import STOPPING
from moorage.core.state.jobs import JobState, ResolvedJob

OUT_OF_SYNC = "OutOfSync"

_USUAL = WaitForPodsReady(0, 0)
# Two to the power of more would only overflow.
_MOST_DOUBLINGS = 32


def admitted(job_state: JobState, admit: Admit, time: float) -> AdmissionStatus:
    past = job_state.admission_status or AdmissionStatus(uid="")
    return AdmissionStatus(
        uid=job_state.resolved.source.uid,
        queue=job_state.resolved.terms.queue,
        grants=admit.grants,
        sizes={role.name: dict(role.template.requests) for role in job_state.resolved.job.roles},
        since=time,
        spent=past.spent,
        setbacks=past.setbacks,
    )


def halt_cause(job_state: JobState) -> Cause | None:
    """Say why an admitted job must stop, whatever the time."""
    resolved, grants = job_state.resolved, job_state.overrides.grants
    for role in () if resolved.terms.halt else resolved.job.roles:
        granted = grants[role.name].count if role.name in grants else 0
        # One that was admitted in part shrinks only as it is resumed.
        if role.left > granted and not (resolved.job.suspended and role.name in resolved.terms.least):
            return Cause(OUT_OF_SYNC, f"it was admitted with {granted} pod(s) of {role.name}, and has {role.left}")
        size = job_state.admission_status.sizes.get(role.name) if job_state.admission_status else None
        if size and (grown := _grown(resolved, role, size)):
            return Cause(OUT_OF_SYNC, f"the pods of {role.name} ask for more {min(grown)} than it was admitted with")
    if resolved.job.suspended and not resolved.terms.halt and (old := job_state.pods.overdue_blockers()):
        return Cause(STOPPING, f"its old pod {old[0]} is still there")
    return resolved.terms.halt


def _grown(resolved: ResolvedJob, role: Role, admitted: Resources) -> list[str]:
    """Name the resources of which the role's pods now ask for more than they were admitted with."""
    wanted = role.template.requests
    grown = [name for name, amount in wanted.items() if amount > admitted.get(name, 0)]
    if not resolved.id.part:
        return grown
    # A rolling update replaces one part at a time, and a part keeps its old pods until it is its turn.
    new_pods = resolved.unplaced.get(role.name, ())
    return [name for name in grown if any(requests.get(name, 0) >= wanted[name] for requests in new_pods)]


def stopped(job_state: JobState, evict: Evict, rival: str, time: float) -> AdmissionStatus:
    assert job_state.admission_status is not None
    admission_status, halt = (
        job_state.admission_status,
        halt_cause(job_state) if evict.ground is Ground.HALTED else None,
    )
    reason = halt.reason if halt else ""
    stop = EvictionRecord(
        ground=evict.ground, time=time, message=evict.message, reason=reason, rival=rival, borrowing=evict.borrowing
    )
    admission_status = replace(
        admission_status,
        stop=stop,
        spent=admission_status.spent + time - admission_status.since,
        ended=evict.ground is Ground.TIME_LIMIT,
    )
    if evict.ground is not Ground.NOT_READY and reason != OUT_OF_SYNC:
        return admission_status
    readiness = job_state.resolved.terms.readiness or _USUAL
    if not reason and readiness.retries is not None and admission_status.setbacks >= readiness.retries:
        return replace(admission_status, ended=True)
    # A job that is resized once loses no time. One that somebody keeps resizing back does.
    pause = (
        0
        if reason and not admission_status.setbacks
        else readiness.backoff * 2 ** min(admission_status.setbacks, _MOST_DOUBLINGS)
    )
    return replace(
        admission_status, setbacks=admission_status.setbacks + 1, not_before=time + min(pause, readiness.longest)
    )


def sighted(admission_status: AdmissionStatus, resolved: ResolvedJob, time: float) -> AdmissionStatus:
    """Return the same one where the job shows nothing new."""
    if admission_status.ended and resolved.terms.halt:
        return replace(admission_status, ended=False, spent=0.0, setbacks=0, not_before=0.0)
    ready = resolved.job.ready and not resolved.job.suspended
    if (
        admission_status.grants
        and not admission_status.stop
        and admission_status.ready != ready
        and not resolved.job.outcome
    ):
        return replace(admission_status, ready=ready, ready_changed=time)
    return admission_status
