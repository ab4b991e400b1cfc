"""A job's Workload as the record of its admission, from which a controller that has just started takes it."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from moorage.core.api import AdmissionStatus, EvictionRecord, Grant, Ground, Lookup, Object, Role, parse_amount
from moorage.integrations.kueue.keys import PREBUILT, ours
from moorage.integrations.kueue.objects import WORKLOAD, Condition, Workload
from moorage.integrations.kueue.pods import TOGETHER
from moorage.integrations.kueue.queues import flavor_of
from moorage.integrations.kueue.settings import Settings

_LONGEST_NAME = 253
RECOVERING = "WaitForRecovery"


class _Part(msgspec.Struct, rename="camel"):
    pass


class _Assignment(_Part):
    name: str = "main"
    count: int | None = None
    flavors: Mapping[str, str] = {}
    resource_usage: Mapping[str, str | int] = {}


class _Admission(_Part):
    cluster_queue: str
    pod_set_assignments: tuple[_Assignment, ...] = ()


class _Requeue(_Part):
    count: int = 0
    requeue_at: datetime | None = None


class _Status(_Part):
    admission: _Admission | None = None
    conditions: tuple[Condition, ...] = ()
    requeue_state: _Requeue = msgspec.field(default_factory=_Requeue)
    accumulated_past_execution_time_seconds: int = 0


def workload_name(job: Object[Any]) -> str:
    """Return the name that Kueue would give the job's Workload, so that Kueue's own are taken over."""
    if job.kind == TOGETHER:
        return job.name
    if name := prebuilt_for(job):
        return name
    kind, _, group = job.kind.partition(".")
    digest = hashlib.sha1(f"{kind}\n{group}\n{job.name}\n{job.uid}".encode(), usedforsecurity=False).hexdigest()[:5]
    return f"{f'{kind.lower()}-{job.name}'[: _LONGEST_NAME - 6].rstrip('.-')}-{digest}"


def find_workload(job: Object[Any], lookup: Lookup) -> Object[Workload] | None:
    return lookup.get(WORKLOAD, workload_name(job), job.namespace)


def is_own(workload: Object[Workload], job: Object[Any]) -> bool:
    """Say whether the Workload is this job's. An earlier group of pods may have left one of the same name."""
    if workload.name == prebuilt_for(job):
        return True
    return not {owner.uid for owner in workload.owners}.isdisjoint(owner.uid for owner in job.owners)


def prebuilt_for(job: Object[Any]) -> str:
    """Return the Workload that a job's pods name, as Kueue has a StatefulSet's or a LeaderWorkerSet's do."""
    return (job.labels.get(PREBUILT) or job.annotations.get(PREBUILT, "")) if job.owners[0].kind == "Pod" else ""


def recorded_admission_status(
    job: Object[Any], workload: Workload, lookup: Lookup, settings: Settings
) -> AdmissionStatus | None:
    """Read a job's admission back from its Workload's status."""
    status = msgspec.convert(workload.status, _Status)
    conditions = {each.type: each for each in status.conditions}
    evicted, ready, requeue = conditions.get("Evicted"), conditions.get("PodsReady"), status.requeue_state
    stop = _stop(evicted, conditions.get("Preempted")) if evicted and evicted.status == "True" else None
    if not (status.admission or stop):
        return None
    roles = {role.name: role for role in job.job.roles} if job.job else {}
    assignments = status.admission.pod_set_assignments if status.admission else ()
    if [each.name for each in assignments] == ["main"] and prebuilt_for(job) and "main" not in roles:
        # To Kueue, a leader that has no template of its own is one of the workers.
        assignments = tuple(_Assignment(name=name, flavors=assignments[0].flavors) for name in roles)
    counts = {name: role.count for name, role in roles.items()}
    reserved = conditions.get("QuotaReserved")
    changed = ready if ready and (ready.status == "True" or ready.reason == RECOVERING) else None
    return AdmissionStatus(
        uid=job.uid,
        queue=ours(status.admission.cluster_queue) if status.admission else "",
        grants=tuple(_grant(each, counts.get(each.name, 0), lookup, settings) for each in assignments),
        sizes={each.name: _size(each, roles.get(each.name)) for each in assignments},
        since=reserved.last_transition_time.timestamp() if reserved else job.created,
        ready=bool(ready and ready.status == "True"),
        ready_changed=changed.last_transition_time.timestamp() if changed else None,
        stop=stop,
        spent=status.accumulated_past_execution_time_seconds,
        setbacks=requeue.count,
        not_before=requeue.requeue_at.timestamp() if requeue.requeue_at else 0.0,
    )


def _size(assignment: _Assignment, role: Role | None) -> dict[str, int]:
    """Return the requests of one pod of the assignment. The Workload has only those that cost quota."""
    count, usage = assignment.count or 0, assignment.resource_usage
    each = {name: -(-parse_amount(name, amount) // count) for name, amount in usage.items()} if count else {}
    return {"pods": 1, **(role.template.requests if role else {}), **each}


def _stop(evicted: Condition, preempted: Condition | None) -> EvictionRecord:
    ground = {"Preempted": Ground.PREEMPTED, "PodsReadyTimeout": Ground.NOT_READY}.get(evicted.reason, Ground.HALTED)
    reason = preempted.reason if preempted and ground is Ground.PREEMPTED else evicted.reason
    return EvictionRecord(
        ground=ground, time=evicted.last_transition_time.timestamp(), message=evicted.message, reason=reason
    )


def _grant(assignment: _Assignment, count: int, lookup: Lookup, settings: Settings) -> Grant:
    flavors = []
    for name in dict.fromkeys(assignment.flavors.values()):
        try:
            flavors.append(flavor_of(name, lookup, settings))
        except ValueError:
            # The job has its labels already, and still costs its quota.
            continue
    return Grant(
        role=assignment.name,
        count=count if assignment.count is None else assignment.count,
        flavors={resource: ours(name) for resource, name in assignment.flavors.items()},
        node_labels={key: value for flavor in flavors for key, value in flavor.labels.items()},
        tolerations=tuple(dict.fromkeys(each for flavor in flavors for each in flavor.tolerations)),
    )
