"""A job's terms, from Kueue's labels and annotations on it, its LocalQueue and its Workload.

The Workload is also the record of the job's admission, from which a controller that has just started takes that.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    AdmissionStatus,
    Cause,
    EvictionRecord,
    Grant,
    Ground,
    Job,
    Lookup,
    Object,
    ResourceTransformations,
    Role,
    Terms,
    WaitForPodsReady,
    did_you_mean,
    parse_amount,
)
from moorage.integrations.kueue.assignments import WAITING_FOR_NODES, read_assignment
from moorage.integrations.kueue.checks import DEACTIVATED, with_checks
from moorage.integrations.kueue.elastic import as_admitted, elastic_roles, slices_of
from moorage.integrations.kueue.foreign import (
    DEACTIVATION_TARGET,
    has_foreign_workload,
    is_of_its_parent,
    on_foreign_terms,
    prebuilt_for,
    true_condition,
)
from moorage.integrations.kueue.keys import (
    ADMITTED,
    ELASTIC,
    GATE,
    GROUP,
    MANAGED,
    MAX_EXEC_TIME,
    MIN_PARALLELISM,
    PRIORITY_CLASS,
    QUEUE_NAME,
    TOPOLOGY_GATE,
    ours,
)
from moorage.integrations.kueue.objects import (
    CLUSTER_QUEUE,
    LOCAL_QUEUE,
    PRIORITY,
    WORKLOAD,
    Condition,
    LocalQueueSpec,
    Workload,
    spec_of,
    stop_policy,
)
from moorage.integrations.kueue.pods import ALONE, TOGETHER
from moorage.integrations.kueue.provisioning import watch_requests
from moorage.integrations.kueue.queues import flavor_of
from moorage.integrations.kueue.scope import is_in_scope, must_name_a_queue
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.topology import assigned_roles, gate_marks, lacks_its_domain, rank_keys, topology_of

ADMISSION_GATED = "AdmissionGated"
_GATED_BY = f"{GROUP}/admission-gated-by"
_INACTIVE = "InvalidQueue"
_MOST_POD_SETS = 18


def local_queue_name(job: Object[Any]) -> str:
    """Read the job's label. The LocalQueue that it is in may be its Workload's instead, and is `Terms.tenant`."""
    templates = (role.template.labels.get(QUEUE_NAME) for role in (job.job.roles if job.job else ()))
    return job.labels.get(QUEUE_NAME) or next(filter(None, templates), "")


def terms_of(
    job: Object[Any],
    terms: Terms,
    lookup: Lookup,
    settings: Settings,
    readiness: WaitForPodsReady | None,
    exchange: ResourceTransformations,
) -> Terms:
    """Return the job's terms under Kueue, or those that were given if it is not Kueue's."""
    assert job.job is not None
    is_foreign = has_foreign_workload(job)
    gated = job.kind in (ALONE, TOGETHER) or (job.owners[0].kind == "Pod" and MANAGED in job.labels)
    can_wait = gated or job.job.suspendable or job.kind == WORKLOAD.id
    if job.namespace == "kube-system" or not (can_wait or job.job.objection or job.problem):
        return terms
    found = find_workload(job, lookup)
    workload = found.body if found and is_own(found, job) else None
    # The spec of a Workload that holds quota, or that somebody else made, counts for more than the job's labels.
    binding = workload.spec if workload and (is_foreign or workload.status.get("admission")) else None
    recorded = recorded_admission_status(job, workload, lookup, settings) if workload else None
    recorded = as_admitted(recorded, job, found) if recorded and found else None
    if gated and not (recorded or ADMITTED in job.labels or GATE in job.extra["gates"]):
        # Nothing holds its pods back, and to delete them would only bring others like them.
        return terms
    if not (gated or binding or (workload and job.job.suspended) or is_in_scope(job, lookup, settings)):
        return terms
    # Taking a label off a job that runs must lift neither its quota nor its time limit.
    if name := (binding and binding.queue_name) or local_queue_name(job):
        queue, obstacle, halt = _route(name, job.namespace, lookup)
    elif must_name_a_queue(job, lookup, settings):
        queue, obstacle, halt = ours("-"), Cause(_INACTIVE, f"its job needs the label {QUEUE_NAME}"), None
    elif workload and job.job.suspended:
        queue, obstacle, halt = ours("-"), Cause(_INACTIVE, f"its job has lost the label {QUEUE_NAME}"), None
    else:
        return terms
    terms = replace(
        terms,
        queue=queue,
        tenant=f"{job.namespace}/{name}" if name else "",
        halt=(_deactivation(found.name, workload) if found and workload else None) or halt,
        priority=terms.implied_priority if terms.priority is None else terms.priority,
        readiness=readiness,
        exchange=exchange,
        gate=GATE if gated else "",
        marks={MANAGED: "true", ADMITTED: "true"} if gated else {},
        topology_gate=TOPOLOGY_GATE,
        growth_gate=ELASTIC,
        recorded=recorded,
    )
    terms = with_checks(terms, job.job, workload, lookup)
    watch_requests(terms, found, lookup)
    try:
        if not is_foreign:
            terms = replace(terms, priority=_priority(job, terms, workload if recorded else None, lookup))
        terms = _with_keys(job, job.job, terms)
    except ValueError as error:
        obstacle = Cause(INVALID_WORKLOAD, str(error))
    if binding:
        terms = replace(terms, time_limit=binding.maximum_execution_time_seconds)
    if is_foreign:
        terms = on_foreign_terms(terms, job, found, workload)
    if job.job.suspended and not job.job.edited and lacks_its_domain(terms):
        # The record lacks the labels of the domain that it was to start in, and none of its room is held any more.
        terms = replace(terms, recorded=None)
    return replace(terms, obstacle=terms.obstacle or obstacle or _admission_gate(job, found))


def _admission_gate(job: Object[Any], found: Object[Workload] | None) -> Cause | None:
    """Say which outside controllers have yet to let the job into its queue, by taking their names out."""
    if found and found.body and found.body.status.get("admission"):
        return None
    # Any other Workload may have a copy from Kueue, which nobody would keep up to date.
    prebuilt = found.annotations if found and has_foreign_workload(job) else {}
    names = job.annotations.get(_GATED_BY) or prebuilt.get(_GATED_BY)
    return Cause(ADMISSION_GATED, f"its annotation {_GATED_BY} names {names[:256]}") if names else None


def _deactivation(name: str, workload: Workload) -> Cause | None:
    if not workload.spec.active:
        return Cause(DEACTIVATED, f"Workload {name} is deactivated")
    target = true_condition(workload.status, DEACTIVATION_TARGET)
    return Cause(DEACTIVATED, str(target.get("message") or f"Workload {name} is to be deactivated")) if target else None


def priority_class(job: Object[Any], lookup: Lookup) -> str:
    """Name its WorkloadPriorityClass, if it has one."""
    return job.labels.get(PRIORITY_CLASS) or ("default" if lookup.get(PRIORITY, "default") else "")


def _route(name: str, namespace: str, lookup: Lookup) -> tuple[str, Cause | None, Cause | None]:
    """Return our name of its ClusterQueue, why it cannot be admitted there, and why it must stop."""
    nowhere, title = ours("-"), f"LocalQueue {namespace}/{name}"
    if (local := lookup.get(LOCAL_QUEUE, name, namespace)) is None:
        others = (each.name for each in lookup.all(LOCAL_QUEUE) if each.namespace == namespace)
        return nowhere, Cause(_INACTIVE, f"there is no {title}{did_you_mean(name, others)}"), None
    try:
        spec = spec_of(local, LocalQueueSpec)
    except ValueError as error:
        return nowhere, Cause(_INACTIVE, f"{title} is invalid: {error}"), None
    queue = ours(spec.cluster_queue)
    if (cluster := lookup.get(CLUSTER_QUEUE, spec.cluster_queue)) is None:
        return queue, Cause(_INACTIVE, f"there is no ClusterQueue {spec.cluster_queue}, which {title} names"), None
    if stop_policy(cluster) == spec.stop_policy == "None":
        return queue, None, None
    stops = [
        (stop_policy(cluster), Cause("ClusterQueueStopped", f"ClusterQueue {cluster.name} is stopped")),
        (spec.stop_policy, Cause("LocalQueueStopped", f"{title} is stopped")),
    ]
    held, drained = (
        next((cause for policy, cause in stops if policy == each), None) for each in ("Hold", "HoldAndDrain")
    )
    return queue, held, drained


def _priority(job: Object[Any], terms: Terms, begun: Workload | None, lookup: Lookup) -> int | None:
    """Return the job's priority. One that has been admitted keeps it if its class is deleted."""
    if not (name := priority_class(job, lookup)):
        return terms.priority
    if (found := lookup.get(PRIORITY, name)) and found.body:
        return found.body.value
    if begun is None:
        raise ValueError(f"there is no WorkloadPriorityClass {name}")
    return begun.spec.priority


def _with_keys(source: Object[Any], job: Job, terms: Terms) -> Terms:
    if job.objection:
        raise ValueError(job.objection)
    if len(job.roles) > _MOST_POD_SETS:
        raise ValueError(f"a Workload may have {_MOST_POD_SETS} pod sets, and it has {len(job.roles)}")
    least = _number(source.annotations, MIN_PARALLELISM) if source.kind == "Job.batch" else None
    return replace(
        terms,
        time_limit=_number(source.labels, MAX_EXEC_TIME),
        least={"main": least} if least else {},
        elastic_roles=elastic_roles(source, job),
        topology=topology_of(source, job),
        assigned_roles=assigned_roles(source, job),
        gate_marks=gate_marks(job, workload_name(source)),
        rank_keys=rank_keys(source),
    )


def _number(keys: Any, key: str) -> int | None:
    if key in keys and not re.fullmatch(r"0*[1-9][0-9]{0,8}", keys[key].strip()[:64]):
        raise ValueError(f"{key} is {keys[key][:64]!r}, which is no number from 1 to 999999999")
    return int(keys[key].strip()[:64]) if key in keys else None


_LONGEST_NAME = 253
RECOVERING = "WaitForRecovery"


class _Part(msgspec.Struct, rename="camel"):
    pass


class _Assignment(_Part):
    name: str = "main"
    count: int | None = None
    flavors: Mapping[str, str] = {}
    resource_usage: Mapping[str, str | int] = {}
    topology_assignment: Any = None
    delayed_topology_request: str = ""


class _Admission(_Part):
    cluster_queue: str
    pod_set_assignments: tuple[_Assignment, ...] = ()


class _Requeue(_Part):
    count: int = 0
    requeue_at: datetime | None = None


class _UnhealthyNode(_Part):
    name: str


class _Status(_Part):
    admission: _Admission | None = None
    conditions: tuple[Condition, ...] = ()
    requeue_state: _Requeue = msgspec.field(default_factory=_Requeue)
    accumulated_past_execution_time_seconds: int = 0
    unhealthy_nodes: tuple[_UnhealthyNode, ...] = ()


def workload_name(job: Object[Any]) -> str:
    """Return the name that Kueue would give the job's Workload, so that Kueue's own are taken over."""
    if job.kind == WORKLOAD.id:
        return job.name
    if name := prebuilt_for(job):
        return name
    if job.kind == TOGETHER:
        return job.name
    return workload_name_of(job.kind, job.name, job.uid)


def workload_name_of(kind_id: str, name: str, uid: str) -> str:
    kind, _, group = kind_id.partition(".")
    digest = hashlib.sha1(f"{kind}\n{group}\n{name}\n{uid}".encode(), usedforsecurity=False).hexdigest()[:5]
    return f"{f'{kind.lower()}-{name}'[: _LONGEST_NAME - 6].rstrip('.-')}-{digest}"


def find_workload(job: Object[Any], lookup: Lookup) -> Object[Workload] | None:
    """Find it by its name or else, as for one of Kueue's slices, by its owner."""
    found = lookup.get(WORKLOAD, workload_name(job), job.namespace)
    if found or job.owners[0].kind == "Pod" or has_foreign_workload(job):
        return found
    return next(reversed(slices_of(job, lookup)), None)


def is_own(workload: Object[Workload], job: Object[Any]) -> bool:
    """Say whether the Workload is this job's. An earlier group of pods may have left one of the same name."""
    if workload.uid == job.uid or is_of_its_parent(job):
        return True
    return not {owner.uid for owner in workload.owners}.isdisjoint(owner.uid for owner in job.owners)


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
    if [each.name for each in assignments] == ["main"] and is_of_its_parent(job) and "main" not in roles:
        # To Kueue, a leader that has no template of its own is one of the workers.
        assignments = tuple(_Assignment(name=name, flavors=assignments[0].flavors) for name in roles)
    counts = {name: role.count for name, role in roles.items()}
    reserved = conditions.get("QuotaReserved")
    admitted, has_checks = conditions.get("Admitted"), bool(workload.status.get("admissionChecks"))
    lacking = conditions.get(WAITING_FOR_NODES)
    changed = ready if ready and (ready.status == "True" or ready.reason == RECOVERING) else None
    return AdmissionStatus(
        uid=job.uid,
        queue=ours(status.admission.cluster_queue) if status.admission else "",
        grants=tuple(_grant(each, counts.get(each.name, 0), lookup, settings) for each in assignments),
        sizes={each.name: _size(each, roles.get(each.name)) for each in assignments},
        since=reserved.last_transition_time.timestamp() if reserved else job.created,
        awaits_checks=bool(status.admission) and (admitted.status != "True" if admitted else has_checks),
        checked=admitted.last_transition_time.timestamp() if admitted and has_checks else None,
        ready=bool(ready and ready.status == "True"),
        ready_changed=changed.last_transition_time.timestamp() if changed else None,
        stop=stop,
        spent=status.accumulated_past_execution_time_seconds,
        setbacks=requeue.count,
        not_before=requeue.requeue_at.timestamp() if requeue.requeue_at else 0.0,
        unhealthy=tuple(each.name for each in status.unhealthy_nodes),
        lacks_nodes_since=lacking.last_transition_time.timestamp() if lacking else None,
    )


def _size(assignment: _Assignment, role: Role | None) -> dict[str, int]:
    """Return the requests of one pod of the assignment. The Workload has only those that cost quota."""
    count, usage = assignment.count or 0, assignment.resource_usage
    each = {name: -(-parse_amount(name, amount) // count) for name, amount in usage.items()} if count else {}
    return {"pods": 1, **(role.template.requests if role else {}), **each}


def _stop(evicted: Condition, preempted: Condition | None) -> EvictionRecord:
    ground = {"Preempted": Ground.PREEMPTED, "PodsReadyTimeout": Ground.NOT_READY}.get(evicted.reason, Ground.HALTED)
    reason = preempted.reason if preempted and ground is Ground.PREEMPTED else evicted.reason
    time = evicted.last_transition_time.timestamp()
    return EvictionRecord(ground=ground, time=time, message=evicted.message, reason=reason)


def _grant(assignment: _Assignment, count: int, lookup: Lookup, settings: Settings) -> Grant:
    flavors = []
    for name in dict.fromkeys(assignment.flavors.values()):
        try:
            flavors.append(flavor_of(name, lookup, settings))
        except ValueError:
            # The job has its labels already, and still costs its quota.
            continue
    count = count if assignment.count is None else assignment.count
    levels = next((flavor.levels for flavor in flavors if flavor.levels), ())
    return Grant(
        role=assignment.name,
        count=count,
        topology=read_assignment(field, count, levels) if (field := assignment.topology_assignment) else None,
        awaits_domain=assignment.delayed_topology_request == "Pending" and not assignment.topology_assignment,
        flavors={resource: ours(name) for resource, name in assignment.flavors.items()},
        node_labels={key: value for flavor in flavors for key, value in flavor.labels.items()},
        tolerations=tuple(dict.fromkeys(each for flavor in flavors for each in flavor.tolerations)),
    )
