"""A job's terms, from Kueue's labels and annotations on it, its LocalQueue and its Workload."""

import re
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    Cause,
    Job,
    Lookup,
    Object,
    ResourceTransformations,
    Terms,
    Topology,
    WaitForPodsReady,
    did_you_mean,
)
from moorage.integrations.kueue.keys import (
    ADMITTED,
    GATE,
    GROUP,
    MANAGED,
    MAX_EXEC_TIME,
    PRIORITY_CLASS,
    QUEUE_NAME,
    ours,
)
from moorage.integrations.kueue.objects import (
    CLUSTER_QUEUE,
    LOCAL_QUEUE,
    PRIORITY,
    LocalQueueSpec,
    Workload,
    spec_of,
    stop_policy,
)
from moorage.integrations.kueue.pods import ALONE, TOGETHER
from moorage.integrations.kueue.record import find_workload, is_own, recorded_admission_status, workload_name
from moorage.integrations.kueue.settings import Settings

MIN_PARALLELISM = f"{GROUP}/job-min-parallelism"
REQUIRED, PREFERRED = f"{GROUP}/podset-required-topology", f"{GROUP}/podset-preferred-topology"

_INACTIVE = "InvalidQueue"
_MOST_POD_SETS = 18
_UNSUPPORTED = tuple(
    f"{GROUP}/{name}"
    for name in (
        "prebuilt-workload-name",
        "podset-slice-required-topology",
        "podset-slice-required-topology-constraints",
        "elastic-job",
    )
)


def local_queue_name(job: Object[Any]) -> str:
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
    gated = job.kind in (ALONE, TOGETHER) or (job.owners[0].kind == "Pod" and MANAGED in job.labels)
    if job.namespace == "kube-system" or not (gated or job.job.suspendable or job.job.objection or job.problem):
        return terms
    found = find_workload(job, lookup)
    workload = found.body if found and is_own(found, job) else None
    admitted = workload.spec if workload and workload.status.get("admission") else None
    recorded = recorded_admission_status(job, workload, lookup, settings) if workload else None
    if gated and not (recorded or ADMITTED in job.labels or GATE in job.extra["gates"]):
        # Nothing holds its pods back, and to delete them would only bring others like them.
        return terms
    # Taking a label off a job that runs must lift neither its quota nor its time limit.
    if name := (admitted and admitted.queue_name) or local_queue_name(job):
        queue, obstacle, halt = _route(name, job.namespace, lookup)
    elif workload and job.job.suspended:
        queue, obstacle, halt = ours("-"), Cause(_INACTIVE, f"its job has lost the label {QUEUE_NAME}"), None
    else:
        return terms
    if workload and not workload.spec.active:
        halt = Cause("Deactivated", f"Workload {workload_name(job)} is deactivated")
    terms = replace(
        terms,
        queue=queue,
        halt=halt,
        priority=terms.implied_priority if terms.priority is None else terms.priority,
        readiness=readiness,
        exchange=exchange,
        gate=GATE if gated else "",
        marks={MANAGED: "true", ADMITTED: "true"},
        recorded=recorded,
    )
    try:
        terms = replace(terms, priority=_priority(job, terms, workload if recorded else None, lookup))
        terms = _with_keys(job, job.job, terms)
    except ValueError as error:
        obstacle = Cause(INVALID_WORKLOAD, str(error))
    if admitted:
        terms = replace(terms, time_limit=admitted.maximum_execution_time_seconds)
    if terms.topology and terms.recorded and job.job.suspended and not (job.job.edited or terms.recorded.stop):
        # The record does not say in which domain it was to start.
        terms = replace(terms, recorded=None)
    return replace(terms, obstacle=terms.obstacle or obstacle)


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
    for each in (source, *(role.template for role in job.roles)):
        if unsupported := [key for key in _UNSUPPORTED if key in each.labels or key in each.annotations]:
            raise ValueError(f"{unsupported[0]} is not supported")
    least = _number(source.annotations, MIN_PARALLELISM) if source.kind == "Job.batch" else None
    asked = {role.name: role.template.annotations for role in job.roles}
    required, preferred = (
        tuple(dict.fromkeys(each[key].strip() for each in asked.values() if key in each))
        for key in (REQUIRED, PREFERRED)
    )
    return replace(
        terms,
        time_limit=_number(source.labels, MAX_EXEC_TIME),
        least={"main": least} if least else {},
        topology=Topology(required, preferred) if required or preferred else None,
        topology_roles=tuple(role for role, each in asked.items() if REQUIRED in each or PREFERRED in each),
    )


def _number(keys: Any, key: str) -> int | None:
    if key in keys and not re.fullmatch(r"0*[1-9][0-9]{0,8}", keys[key].strip()[:64]):
        raise ValueError(f"{key} is {keys[key][:64]!r}, which is no number from 1 to 999999999")
    return int(keys[key].strip()[:64]) if key in keys else None
