"""Builds a `JobState` in three steps: `resolve_job`, `job_pods_of` and `job_state_of`. None changes the state."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.fold.devices.needs import needs_of_template
from moorage.core.fold.devices.prices import with_prices
from moorage.core.fold.jobs.admission import awaited_checks, phase_of
from moorage.core.fold.jobs.evictions import why_lost
from moorage.core.fold.jobs.expected_pods import expected_pods_of
from moorage.core.fold.jobs.gang_timeout import is_dissolved, job_reading
from moorage.core.fold.jobs.growth import growth_of
from moorage.core.fold.jobs.members import overrides_of
from moorage.core.fold.jobs.ownership import ancestors, enclosing_job, is_job_itself, missing_owner
from moorage.core.fold.jobs.restarts import asked_to_requeue_job
from moorage.core.framework.jobs import JobInfo, JobKind, Lookup, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.devices import DeviceNeeds
from moorage.core.model.job import UNTRACKED, Job
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD, Object, pod_reference
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.terms import Terms
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, WAITING_IN_LINE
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
from moorage.core.visibility import as_seen_in

# An object that mirrors a job of pods is owned by so many of them. Any one keeps it from being garbage collected.
_MOST_OWNERS = 8


def is_made_of_pods(job_id: JobId, policy: Policy) -> bool:
    """Say whether the job has no object of its own, and so lasts only as long as it has pods."""
    return bool(job_id.part) or isinstance(policy.jobs_by_name[job_id.kind], PodJobKind)


def is_read_from_oldest_pod(job_id: JobId, policy: Policy) -> bool:
    """Say whether the job is one that a dialect names, such as a YuniKorn application."""
    return isinstance(kind := policy.jobs_by_name[job_id.kind], PodJobKind) and not kind.label


def resolve_job(job_id: JobId, pod_keys: Iterable[str], state: ClusterState, policy: Policy) -> ResolvedJob | None:
    """Read the job from its object or its pods, and ask the translators for its terms. None if it does not exist."""
    if job_id.is_growth:
        whole = state.jobs.get(job_id.of_whole.key)
        return growth_of(whole.resolved, whole.admission_status) if whole else None
    kind = policy.jobs_by_name[job_id.kind]
    lookup = Lookup(state.objects, job_kinds=policy.job_kinds.values(), time=state.time)
    source = _source_from_object(job_id, kind, policy, lookup) if isinstance(kind, JobKind) else None
    if is_made_of_pods(job_id, policy):
        pods = sorted((state.pods[key] for key in pod_keys), key=lambda pod: (pod.created, pod.name))
        if not pods or (source is None and job_id.part):
            return None
        source = _source_from_pods(job_id, kind, source, pods, state)
    if source is None:
        return None
    job, obstacle, outer = source.job or Job(), None, None
    if source.problem:
        obstacle = Cause(INVALID_WORKLOAD, f"{kind.name} {source.name} cannot be read: {source.problem}")
    elif isinstance(kind, JobKind) and (found := lookup.get(kind.kind, job_id.name, job_id.namespace)) and found.owners:
        # The Job of a deleted CronJob, say, is about to be deleted too.
        obstacle = missing_owner(found, chain := ancestors(found, policy, lookup), policy)
        outer = enclosing_job(found, chain, policy, lookup)
    source = replace(source, job=job)
    # A job that another encloses has no pods to itself, and needs no admission.
    notes = state.notes.get(source.uid) if state.notes else None
    noted = replace(source, annotations={**source.annotations, **notes}) if notes else source
    terms = Terms() if outer else _translate(noted, Terms(obstacle=obstacle), policy, lookup)
    since = -math.inf
    if is_read_from_oldest_pod(job_id, policy):
        since = (state.pinned_queues.get(job_id.key) or source).created
    unplaced = _unplaced_requests(job, pods) if job_id.part else {}
    needs = dict(_needs_by_role(job, terms, state, policy, lookup))
    terms = with_prices(terms, needs, state.devices.inventory, lookup) if terms.exchange.meters else terms
    return ResolvedJob(job_id, kind, source, job, terms, frozenset(lookup.reads), since, unplaced, needs)


def _needs_by_role(
    job: Job, terms: Terms, state: ClusterState, policy: Policy, lookup: Lookup
) -> Iterator[tuple[str, DeviceNeeds]]:
    for role in job.roles:
        if role.template.claim_sources or state.devices.inventory.extended:
            template = terms.as_created(role.name, role.template)
            if needs := needs_of_template(template, state, policy, lookup):
                yield role.name, needs


def _translate(source: Object[Any], terms: Terms, policy: Policy, lookup: Lookup) -> Terms:
    for plugin, translator in policy.translators:
        try:
            translated = translator.translate(source, terms, lookup)
            if not isinstance(translated, Terms):
                raise TypeError(f"a translator must return Terms, not {translated!r}")
        except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
            translated = replace(terms, obstacle=PluginError(plugin, error).cause)
        terms = translated
    return terms


def _unplaced_requests(job: Job, pods: list[Pod]) -> dict[str, tuple[Resources, ...]]:
    waiting = [pod for pod in pods if not (pod.node or pod.finished or pod.terminating)]
    return {role.name: tuple(pod.requests for pod in waiting if job.role_of(pod) == role.name) for role in job.roles}


def _source_from_object(job_id: JobId, kind: JobKind, policy: Policy, lookup: Lookup) -> Object[Any] | None:
    """Return the job's object with the metadata that it inherits, or None if it is no job in its own right."""
    found = lookup.get(kind.kind, job_id.name, job_id.namespace)
    if found is None or not is_job_itself(found, policy):
        return None
    job = found.job
    if job and kind.child_kind and (child := lookup.get(kind.child_kind, found.name, found.namespace)) and child.job:
        fields = ("roles", "minimum", "ready", "preemptible", "needs_disruption_target")
        job = replace(job, **{field: getattr(child.job, field) for field in fields})
    if job and kind.scaled_in and job.scaled_in and not job.suspended:
        job = _as_scaled(job, found, lookup.get(kind.scaled_in, job.scaled_in, found.namespace))
    itself = Owner(found.api_version or kind.kind.api_version, kind.kind.name, found.name, found.uid, controller=True)
    inherited = InheritedMetadata.of(ancestors(found, policy, lookup))
    source: Object[Any] = inherited.merged_into(replace(found, job=job, owners=(itself,)))
    return source


def _as_scaled(job: Job, parent: Object[Any], child: Object[Any] | None) -> Job:
    """Give the job's roles the counts that they have in its child."""
    if not (child and child.job and child.controller and child.controller.uid == parent.uid):
        return job
    roles = []
    for role in job.roles:
        scaled = next((each for each in child.job.roles if role.labels and each.labels == role.labels), role)
        roles.append(replace(role, count=scaled.count, left=scaled.left, minimum=min(role.minimum, scaled.count)))
    return replace(job, roles=tuple(roles))


def _source_from_pods(
    job_id: JobId, kind: JobKind | PodJobKind, whole: Object[Any] | None, pods: list[Pod], state: ClusterState
) -> Object[Any]:
    """Make up an object for a job from its pods, the oldest first. For a part of a job, `whole` is the real object."""
    live = [pod for pod in pods if not (pod.finished or pod.terminating)]
    oldest = (live or pods)[0]
    oldest = state.ownerships[oldest.key].inherited.merged_into(oldest)
    job, problem = (whole.job, whole.problem) if whole else (None, "")
    try:
        if isinstance(kind, PodJobKind):
            job = kind.read(pods)
        elif job and kind.read_part:
            job = kind.read_part(job, live or pods)
    except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
        problem = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    if job:
        # The pods' readiness is not watched, so having a node counts as being ready.
        started = sum(pod.succeeded or bool(pod.node and not (pod.finished or pod.terminating)) for pod in pods)
        job = replace(job, ready=started >= sum(role.count for role in job.roles), suspendable=False, suspended=False)
    is_lone_pod = kind.name == POD.name and len(pods) == 1 and pods[0].name == job_id.name and not job_id.part
    own_uid = pods[0].uid if is_lone_pod else ""
    owners = sorted(pods, key=lambda pod: pod.terminating)[:_MOST_OWNERS]
    return Object(
        kind=whole.kind if whole else kind.name,
        name=job_id.title,
        namespace=job_id.namespace,
        uid=whole.uid if whole else own_uid,
        labels=oldest.labels,
        annotations=oldest.annotations,
        owners=tuple(map(pod_reference, owners)),
        created=pods[0].created,
        extra={"gates": sorted({gate for pod in live for gate in pod.gates})},
        problem=problem,
        job=job,
    )


def job_pods_of(keys: Iterable[str], resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPods:
    job_pods = JobPods()
    for key in keys:
        job_pods = job_pods.with_pod(key, job_pod_of(state.pods[key], resolved, state, policy))
    return job_pods


def job_pod_of(pod: Pod, resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPod:
    """Classify one of the job's pods, taking the binds and evictions that are decided as done."""
    placed, leaving = pod.node or pod.key in state.assumed, pod.terminating or pod.key in state.evicting
    overdue = leaving and pod.key in state.overdue
    if pod.finished or overdue or (leaving and not placed):
        phase = PodPhase.SUCCEEDED if pod.succeeded and pod.created >= resolved.since else PodPhase.GONE
    elif placed:
        phase = PodPhase.LEAVING if leaving else PodPhase.PLACED
    else:
        phase = PodPhase.GATED if pod.gates else PodPhase.PENDING
    bound_by_us = pod.scheduler in policy.record.scheduler_names
    grouped = bound_by_us and not resolved.terms.queue and _has_own_group(pod, resolved, state, policy)
    role = slot = _role_of(pod, resolved)
    for each in resolved.job.roles:
        if each.exclusive and each.name == role:
            slot = each.slot(pod.labels.get(each.exclusive.label, ""))
    untracked = phase is PodPhase.PLACED and UNTRACKED in pod.annotations
    blocks_restart = pod.terminating and _blocks_restart(resolved, role)
    ours, requeued_run = bound_by_us and not grouped, pod.started if asked_to_requeue_job(pod) else 0.0
    lost = bool(why_lost(pod, resolved))
    return JobPod(role, phase, ours, grouped, slot, untracked, blocks_restart, overdue, requeued_run, lost)


def _has_own_group(pod: Pod, resolved: ResolvedJob, state: ClusterState, policy: Policy) -> bool:
    """Say whether the pod names a group that takes the place of its job's gang."""
    ownership = state.ownerships[pod.key]
    if ownership.group:
        return ownership.group.ties_its_pods or not (resolved.job.is_gang or resolved.terms.minimum)
    return bool((ownership.reading and ownership.reading.group) or policy.grouped(pod))


def _blocks_restart(resolved: ResolvedJob, role: str) -> bool:
    """A pod with no role, as after an edit removed its role, blocks a restart only if the pods of every role do."""
    return {each.blocks_restart for each in resolved.job.roles if role in ("", each.name)} == {True}


def _role_of(pod: Pod, resolved: ResolvedJob) -> str:
    if isinstance(resolved.kind, PodJobKind) and resolved.kind.role_of:
        try:
            return str(resolved.kind.role_of(pod))
        except Exception:  # noqa: BLE001 - a pod with no role is admitted with none
            return ""
    return resolved.job.role_of(pod)


def job_state_of(
    resolved: ResolvedJob,
    job_pods: JobPods,
    status: AdmissionStatus | None,
    oldest: OldestPod | None,
    policy: Policy,
    former: JobState | None,
) -> JobState:
    """Work out the job's phase, overrides and expected pods. `former` is only a cache, and changes no result."""
    phase, dissolved = phase_of(resolved, job_pods, status), is_dissolved(oldest, resolved, job_pods)
    reading, prototypes = job_reading(resolved, oldest), {}
    if (
        former
        and (former.admission_status, former.phase) == (status, phase)
        and (former.overrides.reading, former.overrides.dissolved) == (reading, dissolved)
        and _is_unchanged(former.resolved, resolved)
    ):
        overrides = former.overrides
        # The obstacle of a waiting job's expected pods names an old pod that blocks it.
        if phase is not Phase.WAITING or former.pods.overdue_blockers() == job_pods.overdue_blockers():
            prototypes = {slot: each.prototype for slot, each in former.expected.items()}
    else:
        overrides = overrides_of(resolved, status, phase, policy, reading, dissolved=dissolved)
    job_state = JobState(resolved, job_pods, status, phase, overrides, {}, oldest)
    return job_state._replace(expected=expected_pods_of(job_state, policy, prototypes))


def _is_unchanged(former: ResolvedJob, resolved: ResolvedJob) -> bool:
    """`Terms.recorded` is ignored, since it counts only by way of the admission status."""
    old, new = former.terms, resolved.terms
    if former is resolved:
        return True
    return (former.source, former.needs, replace(old, recorded=new.recorded)) == (resolved.source, resolved.needs, new)


def wait_cause(job_state: JobState, state: ClusterState) -> Cause | None:
    """Say why the job waits: the planner's cause for its first expected pod, or else a translator's."""
    if awaited := awaited_checks(job_state):
        return awaited
    terms, first = job_state.resolved.terms, next(job_state.expected_keys(), None)
    cause = state.causes.get(first[0]) if first else None
    return as_seen_in(job_state.resolved.id.namespace, cause) if cause else terms.hindrance


def growth_cause(job_state: JobState, state: ClusterState) -> Cause | None:
    """Say why the further pods of an elastic job wait, if it has outgrown its admission."""
    status = job_state.admission_status
    growth = state.jobs.get(job_state.resolved.id.of_growth.key) if status and status.outgrown is not None else None
    if growth is None:
        return None
    cause = wait_cause(growth, state) or Cause(WAITING_IN_LINE, "they have yet to be tried")
    pods = sum(role.count for role in growth.resolved.job.roles)
    return Cause(cause.reason, f"{pods} more of its pods wait for admission: {cause.message}")


def job_info(job_state: JobState, state: ClusterState) -> JobInfo:
    """Return the job as plugins are shown it."""
    resolved = job_state.resolved
    return JobInfo(
        source=resolved.source,
        job=resolved.job,
        terms=resolved.terms,
        phase=job_state.phase,
        admission_status=job_state.admission_status,
        quota={role.name: resolved.quota_of(role) for role in resolved.job.roles},
        cause=wait_cause(job_state, state),
        time=state.time,
        growth=growth_cause(job_state, state),
    )
