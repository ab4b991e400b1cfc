"""What a job is and on what terms, from its objects or its pods.

A job's real pods, counted by role and by how far they have come.

Draws up a job's job state: its phase, and the pods that are expected of it.
"""

import math
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.fold.jobs.expected_pods import expected_pods
from moorage.core.fold.jobs.gang_timeout import is_dissolved
from moorage.core.fold.jobs.members import overrides_of
from moorage.core.fold.jobs.ownership import ancestors, is_part_of_a_job, missing_owner
from moorage.core.framework.jobs import JobInfo, JobKind, Lookup, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.job import UNTRACKED, Job
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.quantity import format_seconds
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources
from moorage.core.model.stage import Step
from moorage.core.model.terms import Terms
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import (
    InheritedMetadata,
    JobId,
    JobPod,
    JobPods,
    JobState,
    OldestPod,
    PodPhase,
    ResolvedJob,
)

# Any of them keeps an object that mirrors the job from being collected.
_MOST_OWNERS = 8


def is_made_of_pods(identity: JobId, policy: Policy) -> bool:
    """Say whether it lasts only as long as it has pods."""
    return bool(identity.part) or isinstance(policy.jobs_by_name[identity.kind], PodJobKind)


def goes_by_its_eldest(identity: JobId, policy: Policy) -> bool:
    return isinstance(kind := policy.jobs_by_name[identity.kind], PodJobKind) and not kind.label


def resolve_job(identity: JobId, members: Iterable[str], state: ClusterState, policy: Policy) -> ResolvedJob | None:
    kind, lookup = policy.jobs_by_name[identity.kind], Lookup(state.objects)
    source = _object(identity, kind, policy, lookup) if isinstance(kind, JobKind) else None
    if is_made_of_pods(identity, policy):
        pods = sorted((state.pods[key] for key in members), key=lambda pod: (pod.created, pod.name))
        if not pods or (source is None and identity.part):
            return None
        source = _of_pods(identity, kind, source, pods, state)
    if source is None:
        return None
    job = source.job or Job()
    terms = Terms()
    if source.problem:
        terms = Terms(obstacle=Cause(INVALID_WORKLOAD, f"{kind.name} {source.name} cannot be read: {source.problem}"))
    elif isinstance(kind, JobKind) and (found := lookup.get(kind.kind, identity.name, identity.namespace)):
        # The Job of a deleted CronJob, say, is about to be deleted too.
        terms = Terms(obstacle=missing_owner(found, ancestors(found, policy, lookup), policy))
    source = replace(source, job=job)
    for plugin, translator in policy.translators:
        try:
            translated = translator.translate(source, terms, lookup)
            if not isinstance(translated, Terms):
                raise TypeError(f"a translator must return Terms, not {translated!r}")
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            translated = replace(terms, obstacle=PluginError(plugin, error).cause)
        terms = translated
    since = -math.inf
    if goes_by_its_eldest(identity, policy):
        since = founding.created if (founding := state.pinned_queues.get(identity.key)) else source.created
    unplaced = _unplaced(job, pods) if identity.part else {}
    return ResolvedJob(identity, kind, source, job, terms, frozenset(lookup.reads), since, unplaced)


def _unplaced(job: Job, pods: list[Pod]) -> dict[str, tuple[Resources, ...]]:
    waiting = [pod for pod in pods if not (pod.node or pod.finished or pod.terminating)]
    return {role.name: tuple(pod.requests for pod in waiting if job.role_of(pod) == role.name) for role in job.roles}


def _object(identity: JobId, kind: JobKind, policy: Policy, lookup: Lookup) -> Object[Any] | None:
    found = lookup.get(kind.kind, identity.name, identity.namespace)
    if found is None or kind.apart or is_part_of_a_job(found.controller, policy):
        return None
    job = found.job
    if job and kind.child_kind and (child := lookup.get(kind.child_kind, found.name, found.namespace)) and child.job:
        its = child.job
        job = replace(job, roles=its.roles, minimum=its.minimum, ready=its.ready, preemptible=its.preemptible)
        job = replace(job, needs_disruption_target=its.needs_disruption_target)
    itself = Owner(found.api_version or kind.kind.api_version, kind.kind.name, found.name, found.uid, controller=True)
    source: Object[Any] = InheritedMetadata.of(ancestors(found, policy, lookup)).merged_into(
        replace(found, job=job, owners=(itself,))
    )
    return source


def _of_pods(
    identity: JobId, kind: JobKind | PodJobKind, whole: Object[Any] | None, pods: list[Pod], state: ClusterState
) -> Object[Any]:
    live = [pod for pod in pods if not (pod.finished or pod.terminating)]
    eldest = state.ownerships[(live or pods)[0].key].inherited.merged_into((live or pods)[0])
    job, problem = (whole.job, whole.problem) if whole else (None, "")
    try:
        if isinstance(kind, PodJobKind):
            job = kind.read(pods)
        elif job and kind.read_part:
            job = kind.read_part(job, live or pods)
    except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
        problem = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    if job:
        # Their readiness is not watched, so having nodes must do.
        started = sum(pod.succeeded or bool(pod.node and not (pod.finished or pod.terminating)) for pod in pods)
        job = replace(job, ready=started >= sum(role.count for role in job.roles), suspendable=False, suspended=False)
    alone = len(pods) == 1 and pods[0].name == identity.name and not identity.part
    return Object(
        kind=whole.kind if whole else kind.name,
        name=identity.title,
        namespace=identity.namespace,
        uid=whole.uid if whole else pods[0].uid if alone and kind.name == POD.name else "",
        labels=eldest.labels,
        annotations=eldest.annotations,
        owners=tuple(Owner(POD.api_version, POD.name, pod.name, pod.uid) for pod in pods[:_MOST_OWNERS]),
        created=pods[0].created,
        extra={"gates": sorted({gate for pod in live for gate in pod.gates})},
        problem=problem,
        job=job,
    )


def job_pod_of(pod: Pod, resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPod:
    placed, going = pod.node or pod.key in state.assumed, pod.terminating or pod.key in state.evicting
    overdue = going and pod.key in state.overdue
    if pod.finished or overdue or (going and not placed):
        phase = PodPhase.SUCCEEDED if pod.succeeded and pod.created >= resolved.since else PodPhase.GONE
    elif placed:
        phase = PodPhase.LEAVING if going else PodPhase.PLACED
    else:
        phase = PodPhase.GATED if pod.gates else PodPhase.PENDING
    reading, bound_by_us = state.ownerships[pod.key].reading, pod.scheduler in policy.record.scheduler_names
    grouped = bound_by_us and not resolved.terms.queue and bool((reading and reading.group) or policy.grouped(pod))
    role = slot = _role_of(pod, resolved)
    for each in resolved.job.roles:
        if each.exclusive and each.name == role:
            slot = each.slot(pod.labels.get(each.exclusive.label, ""))
    untracked = phase is PodPhase.PLACED and UNTRACKED in pod.annotations
    blocks_restart = pod.terminating and _blocks_restart(resolved, role)
    return JobPod(role, phase, bound_by_us and not grouped, grouped, slot, untracked, blocks_restart, overdue)


def _blocks_restart(resolved: ResolvedJob, role: str) -> bool:
    """A pod of no role, as one whose role an edit has removed, does if those of every role do."""
    return {each.blocks_restart for each in resolved.job.roles if role in ("", each.name)} == {True}


def _role_of(pod: Pod, resolved: ResolvedJob) -> str:
    if isinstance(resolved.kind, PodJobKind) and resolved.kind.role_of:
        try:
            return str(resolved.kind.role_of(pod))
        except Exception:  # noqa: BLE001 - a pod with no role is admitted with none
            return ""
    return resolved.job.role_of(pod)


def job_pods_of(keys: Iterable[str], resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPods:
    job_pods = JobPods()
    for key in keys:
        job_pods = job_pods.having(key, job_pod_of(state.pods[key], resolved, state, policy))
    return job_pods


def admission_status_of(resolved: ResolvedJob, state: ClusterState) -> AdmissionStatus | None:
    decided = state.admission_statuses.get(resolved.id.key)
    admission_status = decided if decided and decided.uid == resolved.source.uid else resolved.terms.recorded
    return admission_status if resolved.terms.queue else None


def job_state_of(
    resolved: ResolvedJob,
    job_pods: JobPods,
    admission_status: AdmissionStatus | None,
    oldest_pod: OldestPod | None,
    policy: Policy,
    former: JobState | None,
) -> JobState:
    """`former` only spares work."""
    phase, dissolved = _phase(resolved, job_pods, admission_status), is_dissolved(oldest_pod, resolved, job_pods)
    reading = _reading(resolved, oldest_pod)
    if (
        former
        and (former.admission_status, former.phase) == (admission_status, phase)
        and (former.overrides.reading, former.overrides.dissolved) == (reading, dissolved)
        and _is_alike(former.resolved, resolved)
    ):
        overrides, models = former.overrides, {slot: each.model for slot, each in former.expected.items()}
        if phase is Phase.WAITING and former.pods.overdue_blockers() != job_pods.overdue_blockers():
            models = {}
    else:
        overrides, models = overrides_of(resolved, admission_status, phase, policy, reading, dissolved=dissolved), {}
    job_state = JobState(resolved, job_pods, admission_status, phase, overrides, {}, oldest_pod)
    return job_state._replace(expected=expected_pods(job_state, policy, models))


def _reading(resolved: ResolvedJob, oldest_pod: OldestPod | None) -> Reading | None:
    if oldest_pod is None or resolved.terms.queue:
        return None
    if oldest_pod.step is Step.FAILED:
        conduct = oldest_pod.reading.conduct
        message = f"{resolved.id.title} found no room for its gang in {format_seconds(conduct.gathers or 0)}"
        return replace(oldest_pod.reading, obstacle=Cause(conduct.failure_reason, message))
    return oldest_pod.reading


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


def wait_cause(job_state: JobState, state: ClusterState) -> Cause | None:
    terms, first = job_state.resolved.terms, next(job_state.expected_keys(), None)
    return (state.causes.get(first[0]) if first else None) or terms.halt or terms.obstacle


def job_info(job_state: JobState, state: ClusterState) -> JobInfo:
    resolved = job_state.resolved
    return JobInfo(
        source=resolved.source,
        job=resolved.job,
        terms=resolved.terms,
        phase=job_state.phase,
        admission_status=job_state.admission_status,
        quota={role.name: resolved.terms.exchange.quota(job_state.requests(role)) for role in resolved.job.roles},
        cause=wait_cause(job_state, state),
        time=state.time,
    )
