"""Admission of a job on quota, as Kueue does it: the job's phase, and each change of its `AdmissionStatus`."""

import math

from msgspec.structs import replace

from moorage.core.events import Admit, Deferred, Evict
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import AdmissionStatus, EvictionRecord, Grant, Ground
from moorage.core.model.checks import CheckVerdict, checks_for
from moorage.core.model.job import Job, Role
from moorage.core.model.pod import Cause
from moorage.core.model.resources import Resources, larger
from moorage.core.model.terms import WaitForPodsReady
from moorage.core.reasons import NOT_ADMITTED, REQUEUED, STOPPING
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobPods, JobState, PodPhase, ResolvedJob
from moorage.core.visibility import as_seen_in

OUT_OF_SYNC = "OutOfSync"
WRITE_FAILED = "WriteFailed"

_DEFAULT_READINESS = WaitForPodsReady(0, 0)
# Two to the power of more would only overflow.
_MOST_DOUBLINGS = 32


def phase_of(resolved: ResolvedJob, job_pods: JobPods, status: AdmissionStatus | None) -> Phase:
    """Work out a job's phase. Nothing else does, and no phase is stored: all others read `JobState.phase`.

    A job that needs no admission is always FREE. Any other goes round, and is FINISHED once it ends or is deleted:

        WAITING --Admit--> ADMITTED --Evict--> STOPPING --it is suspended, and its pods have gone--> WAITING

    A job is ADMITTED as soon as it holds quota, and can be preempted from then on. While its status `awaits_checks`, it
    is still held back. One that runs without ever having been admitted is STOPPING too.
    """
    job = resolved.job
    if not resolved.terms.queue:
        return Phase.FREE
    if job.outcome or resolved.source.terminating:
        return Phase.FINISHED
    if status and status.holds_quota:
        return Phase.ADMITTED
    # A job that cannot be suspended is held back by a scheduling gate on each pod.
    held_back = (job.suspended and not job.edited) if job.suspendable else not job_pods.count(PodPhase.PENDING)
    return Phase.WAITING if held_back and not job_pods.count(PodPhase.PLACED, PodPhase.LEAVING) else Phase.STOPPING


def admission_status_of(resolved: ResolvedJob, state: ClusterState) -> AdmissionStatus | None:
    """Return what this process has decided for the job or, failing that, what the cluster has recorded."""
    if not resolved.terms.queue:
        return None
    decided = state.admission_statuses.get(resolved.id.key)
    return decided if decided and decided.uid == resolved.source.uid else resolved.terms.recorded


def status_after_admit(job_state: JobState, admit: Admit, time: float) -> AdmissionStatus:
    resolved, former = job_state.resolved, job_state.admission_status or AdmissionStatus(uid="")
    return AdmissionStatus(
        uid=resolved.source.uid,
        queue=resolved.terms.queue,
        grants=tuple(_with_gate(grant, resolved) for grant in admit.grants),
        sizes={role.name: _size(resolved, role) for role in resolved.job.roles},
        claims=tuple(sorted({claim.spec for needs in resolved.needs.values() for claim in needs.claims})),
        since=time,
        awaits_checks=bool(checks_for(resolved.terms.checks, admit.grants)),
        spent=former.spent,
        setbacks=former.setbacks,
    )


def _with_gate(grant: Grant, resolved: ResolvedJob) -> Grant:
    return replace(grant, gate=resolved.terms.growth_gate) if grant.role in resolved.terms.elastic_roles else grant


def _size(resolved: ResolvedJob, role: Role) -> dict[str, int]:
    """Return what the role's template requests and, if it has claims, the quota that each pod is admitted with."""
    quota = resolved.quota_of(role) if role.template.claim_sources else {}
    return {name: math.ceil(amount) for name, amount in larger(role.template.requests, quota).items()}


def status_after_evict(job_state: JobState, evict: Evict, preemptor_queue: str, time: float) -> AdmissionStatus:
    """Record the eviction. A job that was not ready in time, or outgrew its admission, is requeued with a backoff."""
    status = job_state.admission_status
    assert status is not None
    halt = halt_cause(job_state) if evict.ground is Ground.HALTED else None
    reason = halt.reason if halt else ""
    stop = EvictionRecord(
        ground=evict.ground,
        time=time,
        message=as_seen_in(job_state.resolved.id.namespace, evict.cause).message,
        reason=reason,
        rival=preemptor_queue,
        borrowing=evict.borrowing,
    )
    spent = status.spent if status.awaits_checks else status.spent + time - status.admitted_at
    if (verdict := _verdict_on(status, job_state.resolved)) and verdict.retry:
        status = replace(status, not_before=verdict.retry_at)
    # Checks must be reset before the next reservation, or their answers to this one could pass for answers to that.
    unrecorded = bool(job_state.resolved.terms.checks)
    status = replace(status, stop=stop, spent=spent, ended=evict.ground is Ground.TIME_LIMIT, unrecorded=unrecorded)
    resized = reason == OUT_OF_SYNC
    if not (resized or evict.ground is Ground.NOT_READY):
        return status
    readiness = job_state.resolved.terms.readiness or _DEFAULT_READINESS
    if not resized and readiness.retries is not None and status.setbacks >= readiness.retries:
        return replace(status, ended=True)
    # A job that is resized once loses no time. One that somebody keeps resizing back does.
    backoff = 0 if resized and not status.setbacks else requeue_backoff(status, readiness)
    return replace(status, setbacks=status.setbacks + 1, not_before=time + backoff)


def _verdict_on(status: AdmissionStatus | None, resolved: ResolvedJob) -> CheckVerdict | None:
    verdict = resolved.terms.verdict
    return verdict if verdict and status and verdict.is_for(status) else None


def passed_checks(job_state: JobState) -> CheckVerdict | None:
    """Return the verdict of the job's admission checks, if all have passed."""
    verdict = _verdict_on(job_state.admission_status, job_state.resolved)
    return verdict if verdict and not (verdict.pending or job_state.resolved.terms.halt) else None


def awaited_checks(job_state: JobState) -> Cause | None:
    """Say which admission checks a job that has its quota still waits for, if any."""
    status, resolved = job_state.admission_status, job_state.resolved
    if not (job_state.phase is Phase.ADMITTED and status and status.awaits_checks):
        return None
    if status.awaits_domains and passed_checks(job_state):
        return Cause(NOT_ADMITTED, f"it has its quota and has passed its checks, but {status.lack_of_nodes}")
    verdict = _verdict_on(status, resolved)
    names = verdict.pending if verdict else [check.name for check in checks_for(resolved.terms.checks, status.grants)]
    return Cause(NOT_ADMITTED, f"it has its quota, and waits for the admission check(s) {', '.join(names)}")


def requeue_backoff(status: AdmissionStatus, readiness: WaitForPodsReady = _DEFAULT_READINESS) -> float:
    return min(readiness.backoff * 2.0 ** min(status.setbacks, _MOST_DOUBLINGS), readiness.longest)


def has_yet_to_start(job_state: JobState) -> bool:
    """Say whether a job is admitted and still held back, so that it loses no work if its admission ends."""
    job, job_pods = job_state.resolved.job, job_state.pods
    held_back = job.suspended if job.suspendable else not job_pods.count(PodPhase.PENDING)
    return job_state.phase is Phase.ADMITTED and held_back and not job_pods.count(PodPhase.PLACED)


def status_after_failure(job_state: JobState, deferred: Deferred, time: float) -> AdmissionStatus:
    """Requeue a job whose admission could not be written, with a backoff.

    It also waits until that is on record, so that a job whose record is refused preempts nobody again and again.
    """
    status = job_state.admission_status
    assert status is not None
    stop = EvictionRecord(ground=Ground.HALTED, time=time, message=deferred.unwritten, reason=WRITE_FAILED)
    return replace(status, stop=stop, setbacks=status.setbacks + 1, not_before=time + deferred.seconds, unrecorded=True)


def status_after_observation(
    status: AdmissionStatus, resolved: ResolvedJob, job_pods: JobPods, time: float
) -> AdmissionStatus:
    """Record that its checks have passed or its readiness has changed, or start afresh once it has been deactivated.

    Return the same object if the job shows nothing new.
    """
    if status.ended and resolved.terms.halt:
        return replace(status, ended=False, spent=0.0, setbacks=0, not_before=0.0)
    if status.unrecorded and (recorded := resolved.terms.recorded) and not recorded.grants:
        status = replace(status, unrecorded=False)
    verdict = _verdict_on(status, resolved) if status.awaits_checks else None
    if verdict and not (verdict.pending or resolved.terms.halt or status.awaits_domains):
        status = replace(status, awaits_checks=False, checked=time, grants=verdict.applied(status.grants))
    ready = _is_ready(status, resolved, job_pods)
    if status.holds_quota and status.ready != ready and not resolved.job.outcome:
        return replace(status, ready=ready, ready_changed=time)
    return status


def _is_ready(status: AdmissionStatus, resolved: ResolvedJob, job_pods: JobPods) -> bool:
    job = resolved.job
    if any(grant.gate for grant in status.grants) and not (job.ready or job.suspended):
        # An elastic job works with fewer pods, so it is not evicted for those that it has yet to get.
        return status.ready or (status.outgrown is not None and _has_its_pods(status, job, job_pods))
    if resolved.is_placeholder and not job.ready:
        # Whatever creates its pods may never report on them.
        return _has_its_pods(status, job, job_pods)
    return job.ready and not job.suspended


def _has_its_pods(status: AdmissionStatus, job: Job, job_pods: JobPods) -> bool:
    """Say whether as many pods have nodes as were granted, but for those that come later."""
    grants = ((role, status.grant(role.name)) for role in job.roles if not role.later)
    counts = ((role.name, min(role.left, grant.count)) for role, grant in grants if grant)
    return all(job_pods.count(PodPhase.PLACED, role=name) >= count for name, count in counts)


def halt_cause(job_state: JobState) -> Cause | None:
    """Say why an admitted job must stop at once, if it must: it is halted or has grown, say, or a check failed."""
    resolved, grants, status = job_state.resolved, job_state.overrides.grants, job_state.admission_status
    if resolved.terms.halt:
        return resolved.terms.halt
    if (verdict := _verdict_on(status, resolved)) and verdict.retry:
        return verdict.retry
    # The API server's times are rounded down to a second.
    if status and any(each.requeued_run and each.requeued_run + 1 > status.since for each in job_state.pods.counts):
        return Cause(REQUEUED, "it asked to be requeued")
    if awaited_checks(job_state) and not has_yet_to_start(job_state):
        return Cause(OUT_OF_SYNC, "it was started before its admission checks had passed")
    shrunk = status.shrunk if status else {}
    # Once its checks have passed one size it cannot have a greater, so until then it had better ask again.
    may_grow = not (status and status.awaits_checks)
    for role in resolved.job.roles:
        grant = grants.get(role.name)
        granted = min(grant.count, shrunk.get(role.name, grant.count)) if grant else 0
        # An elastic role's further pods wait behind a gate, unless somebody has taken that away.
        is_gated = (
            may_grow and grant and grant.gate and job_state.pods.count(PodPhase.PLACED, role=role.name) <= granted
        )
        # A job that was admitted in part shrinks only as it is resumed, and a placeholder never does.
        is_partial = role.name in resolved.terms.least and (resolved.job.suspended or resolved.is_placeholder)
        if role.left > granted and not (is_partial or is_gated):
            return Cause(OUT_OF_SYNC, f"it was admitted with {granted} pod(s) of {role.name}, and has {role.left}")
        size = status.sizes.get(role.name) if status else None
        if size and (grown := _grown_resources(resolved, role, size)):
            return Cause(OUT_OF_SYNC, f"the pods of {role.name} ask for more {min(grown)} than it was admitted with")
    if resolved.job.suspended and (old := job_state.pods.overdue_blockers()):
        return Cause(STOPPING, f"its old pod {old[0]} is still there")
    return None


def _grown_resources(resolved: ResolvedJob, role: Role, admitted: Resources) -> list[str]:
    """Name the resources of which the role's pods now ask for more than they were admitted with."""
    wanted = role.template.requests
    grown = [name for name, amount in wanted.items() if amount > admitted.get(name, 0)]
    if not resolved.id.part:
        return grown
    # A rolling update replaces one part at a time, and a part keeps its old pods until it is its turn.
    if role.later and any(resolved.unplaced.get(other.name) for other in resolved.job.roles if not other.later):
        # Its turn has come, and these pods will follow.
        return grown
    new_pods = resolved.unplaced.get(role.name, ())
    return [name for name in grown if any(requests.get(name, 0) >= wanted[name] for requests in new_pods)]
