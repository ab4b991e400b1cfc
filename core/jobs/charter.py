"""What a job is and on what terms, from its objects or its pods."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.extensions.jobs import JobKind, Lookup, PodJobKind
from moorage.core.jobs.claims import Heritage, JobId, Reads, ancestors, is_part_of_a_job, missing_owner
from moorage.core.model.job import Job
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.terms import Terms
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD
from moorage.core.state import ClusterState

# Any of them keeps an object that mirrors the job from being collected.
_MOST_OWNERS = 8


class Charter(NamedTuple):
    id: JobId
    kind: JobKind | PodJobKind
    # As translators are given it.
    source: Object[Any]
    job: Job
    terms: Terms
    reads: Reads
    # A pod that is older did not succeed for this job, but for an earlier one of its name.
    since: float = -math.inf
    # For a part of a job: by role, the requests of its pods that have no node yet.
    unplaced: Mapping[str, tuple[Resources, ...]] = {}


def is_made_of_pods(identity: JobId, policy: Policy) -> bool:
    """Say whether it lasts only as long as it has pods."""
    return bool(identity.part) or isinstance(policy.jobs_by_name[identity.kind], PodJobKind)


def goes_by_its_eldest(identity: JobId, policy: Policy) -> bool:
    return isinstance(kind := policy.jobs_by_name[identity.kind], PodJobKind) and not kind.label


def charter_of(identity: JobId, members: Iterable[str], state: ClusterState, policy: Policy) -> Charter | None:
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
        since = founding.created if (founding := state.foundings.get(identity.key)) else source.created
    unplaced = _unplaced(job, pods) if identity.part else {}
    return Charter(identity, kind, source, job, terms, frozenset(lookup.reads), since, unplaced)


def _unplaced(job: Job, pods: list[Pod]) -> dict[str, tuple[Resources, ...]]:
    waiting = [pod for pod in pods if not (pod.node or pod.finished or pod.terminating)]
    return {role.name: tuple(pod.requests for pod in waiting if job.role_of(pod) == role.name) for role in job.roles}


def _object(identity: JobId, kind: JobKind, policy: Policy, lookup: Lookup) -> Object[Any] | None:
    found = lookup.get(kind.kind, identity.name, identity.namespace)
    if found is None or kind.apart or is_part_of_a_job(found.controller, policy):
        return None
    job = found.job
    if job and kind.through and (child := lookup.get(kind.through, found.name, found.namespace)) and child.job:
        its = child.job
        job = replace(job, roles=its.roles, minimum=its.minimum, ready=its.ready, preemptible=its.preemptible)
        job = replace(job, needs_disruption_target=its.needs_disruption_target)
    itself = Owner(found.api_version or kind.kind.api_version, kind.kind.name, found.name, found.uid, controller=True)
    source: Object[Any] = Heritage.of(ancestors(found, policy, lookup)).below(replace(found, job=job, owners=(itself,)))
    return source


def _of_pods(
    identity: JobId, kind: JobKind | PodJobKind, whole: Object[Any] | None, pods: list[Pod], state: ClusterState
) -> Object[Any]:
    live = [pod for pod in pods if not (pod.finished or pod.terminating)]
    eldest = state.claims[(live or pods)[0].key].heritage.below((live or pods)[0])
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
    owners = sorted(pods, key=lambda pod: pod.terminating)[:_MOST_OWNERS]
    return Object(
        kind=whole.kind if whole else kind.name,
        name=identity.title,
        namespace=identity.namespace,
        uid=whole.uid if whole else pods[0].uid if alone and kind.name == POD.name else "",
        labels=eldest.labels,
        annotations=eldest.annotations,
        owners=tuple(Owner(POD.api_version, POD.name, pod.name, pod.uid) for pod in owners),
        created=pods[0].created,
        extra={"gates": sorted({gate for pod in live for gate in pod.gates})},
        problem=problem,
        job=job,
    )
