"""The Workload that mirrors each job."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from moorage.core.api import (
    AdmissionStatus,
    Companion,
    EvictionRecord,
    Ground,
    JobInfo,
    Lookup,
    Manifest,
    Object,
    Phase,
    Role,
    checks_for,
    format_amount,
    timestamp,
)
from moorage.integrations.kueue.assignments import DELAYED, WAITING_FOR_NODES, assignment_manifest, unhealthy_nodes
from moorage.integrations.kueue.checks import DEACTIVATED, entries_of
from moorage.integrations.kueue.elastic import SCALE_UP_PENDING, admitted_sizes, slices_of, with_sizes
from moorage.integrations.kueue.foreign import OUT_OF_SYNC, has_foreign_workload, is_of_its_parent
from moorage.integrations.kueue.keys import DIGEST, ELASTIC, GROUP, JOB_UID, is_elastic, theirs
from moorage.integrations.kueue.objects import VERSION, WORKLOAD, Workload
from moorage.integrations.kueue.provisioning import Provisioning
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.shared_status import with_others
from moorage.integrations.kueue.templates import bare_template
from moorage.integrations.kueue.terms import (
    ADMISSION_GATED,
    RECOVERING,
    find_workload,
    is_own,
    local_queue_name,
    priority_class,
    workload_name,
)
from moorage.integrations.kueue.topology import topology_request

_LONGEST_MESSAGE = 1024
_EVICTIONS = {Ground.TIME_LIMIT: "DeactivatedDueToMaximumExecutionTimeExceeded", Ground.CONSOLIDATED: "Preempted"}


def workload_of(info: JobInfo, lookup: Lookup, settings: Settings) -> Companion | None:
    """Return the write that brings the job's Workload up to date, if it needs one."""
    found = find_workload(info.source, lookup)
    is_over = info.source.terminating or (found is None and info.phase is Phase.FINISHED)
    is_foreign = has_foreign_workload(info.source)
    if is_over or not (info.terms.queue and info.job.roles):
        return None
    if is_foreign and not (found and found.body and is_own(found, info.source)):
        return None
    name = found.name if found else workload_name(info.source)
    write = partial(Companion, kind=WORKLOAD, name=name, exists=found is not None)
    known = (found.body if found else None) or Workload()
    spec = {"priority": known.spec.priority} if is_foreign else _spec(info, lookup)
    own = _status(info, known.status, settings)
    provisioning = Provisioning(info, found, lookup)
    revise = partial(with_others, own=own, info=info, active=known.spec.active, answers=provisioning.answers)
    status = revise(known.status)
    # Its maker and the controllers of checks write when we do. Elsewhere that is not worth a read before each write.
    is_shared = bool(is_foreign or info.terms.checks or entries_of(known.status))
    write = partial(
        write, revise=revise if is_shared else None, related=(*provisioning.writes, *_superseded(info, found, lookup))
    )
    digest = _digest(info, spec)
    whole = partial(_manifest, info, name, spec, digest, settings)
    if found is None:
        return write(body=whole, stamp=digest, status=status or None)
    reserved = known.status.get("admission")
    settled = is_foreign or info.job.edited or info.phase is Phase.FINISHED or not spec["queueName"]
    outdated = found.annotations.get(DIGEST) != digest and not settled
    if outdated and not reserved:
        return write(body=whole, stamp=digest, status=None if status == known.status else status)
    sizes = admitted_sizes(info) if _is_admitted(info) else {}
    if outdated and _is_admitted(info) and _shape(reserved, sizes) != _shape(status["admission"], sizes):
        # Its pod sets may change only while it has no admission.
        revise = partial(revise, own={})
        return write(status=revise(known.status), revise=revise if is_shared else None, final=False)
    patch = _patch(info, found, known, spec)
    stamp = msgspec.json.encode([patch, sizes]).decode()
    if any(sizes.get(each.name, each.count) != each.count for each in known.spec.pod_sets):
        write = partial(write, revise_spec=partial(with_sizes, sizes=sizes))
    return write(body=patch or None, stamp=stamp, status=None if status in ({}, known.status) else status)


def _is_admitted(info: JobInfo) -> bool:
    record = info.admission_status
    return bool(record and record.grants and (info.phase is Phase.STOPPING or not record.stop))


def _is_elastic(info: JobInfo) -> bool:
    if info.admission_status and _is_admitted(info):
        return any(grant.gate for grant in info.admission_status.grants)
    return bool(info.terms.elastic_roles)


def _superseded(info: JobInfo, found: Object[Workload] | None, lookup: Lookup) -> Iterator[Companion]:
    """Delete the other slices that Kueue has left, which would wait for ever."""
    for each in slices_of(info.source, lookup) if found and is_elastic(found) else ():
        if found and each.name != found.name:
            yield Companion(kind=WORKLOAD, name=each.name, exists=True, delete=True, stamp=each.uid)


def _shape(admission: Any, elastic: Collection[str]) -> Any:
    """Return its queue and its pod sets, with the counts of those that are not elastic."""
    assignments = ((each.get("name"), each.get("count")) for each in admission.get("podSetAssignments", ()))
    return admission.get("clusterQueue"), [(name, name in elastic or count) for name, count in assignments]


def _spec(info: JobInfo, lookup: Lookup) -> dict[str, Any]:
    """Return the spec without pod sets. None removes a field in a merge patch, and means nothing in a new object."""
    named = info.job.priority_class or next(filter(None, (role.priority_class for role in info.job.roles)), "")
    reference = {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": named} if named else None
    if own := priority_class(info.source, lookup):
        reference = {"group": GROUP, "kind": "WorkloadPriorityClass", "name": own}
    limit = info.terms.time_limit
    return {
        "queueName": local_queue_name(info.source) or None,
        "priority": info.terms.priority,
        "priorityClassRef": reference,
        "maximumExecutionTimeSeconds": int(limit) if limit else None,
    }


def _digest(info: JobInfo, spec: Mapping[str, Any]) -> str:
    roles = [(role.name, role.count, info.quota[role.name]) for role in info.job.roles]
    facts = (roles, {**spec, "priority": None}, info.terms.least, info.terms.topology)
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()[:12]


def _manifest(
    info: JobInfo,
    name: str,
    spec: Mapping[str, Any],
    digest: str,
    settings: Settings,
    templates: Mapping[str, Manifest],
) -> Manifest:
    """Return the whole Workload. It gets only the labels that were asked for, lest Argo CD take it for its own."""
    source = info.source
    copied = {key: source.labels[key] for key in settings.integrations.label_keys_to_copy if key in source.labels}
    metadata = {
        "name": name,
        "labels": copied | ({JOB_UID: source.uid} if source.uid else {}),
        "annotations": {DIGEST: digest, **({ELASTIC: "true"} if _is_elastic(info) else {})},
        "ownerReferences": _owners(source),
    }
    pod_sets = [_pod_set(role, templates[role.name], info) for role in info.job.roles]
    return {"apiVersion": VERSION, "kind": "Workload", "metadata": metadata, "spec": {**spec, "podSets": pod_sets}}


def _owners(source: Object[Any]) -> list[dict[str, Any]]:
    return list(msgspec.to_builtins(source.owners))


def _pod_set(role: Role, template: Manifest, info: JobInfo) -> dict[str, Any]:
    asked = role.template.annotations
    # Past this the API server would refuse the Workload, which must say why the job waits.
    count = min(role.count, 2**31 - 1)
    pod_set = {"name": role.name, "count": count, "template": bare_template(template)}
    if (least := info.terms.least.get(role.name, role.count)) < role.count:
        pod_set["minCount"] = least
    if request := topology_request(asked):
        pod_set["topologyRequest"] = request
    return pod_set


def _patch(info: JobInfo, found: Object[Workload], known: Workload, spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return what may change whether or not it is admitted."""
    changes = {"priority": spec["priority"]} if known.spec.priority != spec["priority"] else {}
    is_rejected = info.terms.halt and info.terms.halt.reason == DEACTIVATED
    if (is_rejected or (info.admission_status and info.admission_status.ended)) and known.spec.active:
        changes["active"] = False
    patch: dict[str, Any] = {"spec": changes} if changes else {}
    uids = {found.uid, *(owner.uid for owner in found.owners)}
    if info.source.owners[0].uid not in uids and not is_of_its_parent(info.source):
        patch["metadata"] = {"ownerReferences": _owners(info.source)}
    if is_elastic(found) != _is_elastic(info) and not has_foreign_workload(info.source):
        patch.setdefault("metadata", {})["annotations"] = {ELASTIC: "true" if _is_elastic(info) else None}
    return patch


def _status(info: JobInfo, known: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the Workload's status, which is empty until there is something to say."""
    record, status = info.admission_status, dict[str, Any]()
    before = {
        (each.get("type"), each.get("status")): each.get("lastTransitionTime") for each in known.get("conditions", ())
    }
    conditions = [
        {
            "type": name,
            "status": str(true),
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "lastTransitionTime": timestamp(time, "seconds")
            if time
            else before.get((name, str(true))) or timestamp(info.time, "seconds"),
        }
        for name, true, reason, message, time in _conditions(info, settings)
    ]
    if record and _is_admitted(info):
        assignments = list(_assignments(info, record))
        status["admission"] = {"clusterQueue": theirs(record.queue), "podSetAssignments": assignments}
        status["unhealthyNodes"] = unhealthy_nodes(record)
        counts = {role.name: grant.count - role.left for role in info.job.roles if (grant := record.grant(role.name))}
        status["reclaimablePods"] = [{"name": name, "count": count} for name, count in counts.items() if count > 0]
    if record and (record.setbacks or (record.stop and record.not_before)):
        status["requeueState"] = {"count": record.setbacks} if record.setbacks else {}
        if record.stop and record.not_before:
            status["requeueState"]["requeueAt"] = timestamp(record.not_before, "seconds")
    if record and info.terms.time_limit:
        status["accumulatedPastExecutionTimeSeconds"] = int(record.spent)
    return {name: value for name, value in {"conditions": conditions, **status}.items() if value}


def _assignments(info: JobInfo, record: AdmissionStatus) -> Iterator[dict[str, Any]]:
    for grant in record.grants:
        assignment: dict[str, Any] = {"name": grant.role, "count": grant.count}
        if grant.flavors:
            quota = info.quota.get(grant.role, {})
            assignment["flavors"] = {name: theirs(flavor) for name, flavor in grant.flavors.items()}
            usage = {name: format_amount(name, quota.get(name, 0) * grant.count) for name in grant.flavors}
            assignment["resourceUsage"] = usage
        if grant.topology:
            assignment["topologyAssignment"] = assignment_manifest(grant.topology)
        if grant.awaits_domain:
            assignment["delayedTopologyRequest"] = "Pending"
        elif grant.topology and any(check.brings_nodes for check in checks_for(info.terms.checks, record.grants)):
            assignment["delayedTopologyRequest"] = "Ready"
        yield assignment


def _conditions(info: JobInfo, settings: Settings) -> Iterator[tuple[str, bool, str, str, float | None]]:
    """Yield each condition's type, truth, reason, message and, where it is known, time."""
    record = info.admission_status
    if record and _is_admitted(info):
        message = f"it has quota in ClusterQueue {theirs(record.queue)}"
        yield "QuotaReserved", True, "QuotaReserved", message, record.since
        if record.lacks_nodes_since is not None and not record.stop:
            reason = DELAYED if record.awaits_domains else Ground.NODE_FAILURES.value
            yield WAITING_FOR_NODES, True, reason, record.lack_of_nodes, record.lacks_nodes_since
        if record.awaits_domains and record.lacks_nodes_since is not None:
            yield "Admitted", False, DELAYED, record.lack_of_nodes, None
        elif record.awaits_checks:
            yield "Admitted", False, "UnsatisfiedAdmissionChecks", "its admission checks have not all passed", None
        else:
            yield "Admitted", True, "Admitted", "it is admitted", record.admitted_at
        if info.terms.readiness:
            unready = RECOVERING if record.ready_changed else "WaitForStart"
            reason = "Started" if record.ready else unready
            message = f"its pods are {'' if record.ready else 'not all '}ready"
            since = record.readiness_clock_start
            yield "PodsReady", record.ready, reason, message, since
    elif info.cause or (record and record.stop):
        reason = "Inadmissible" if info.terms.obstacle or info.terms.halt else "Pending"
        reason = ADMISSION_GATED if info.terms.obstacle and info.terms.obstacle.reason == ADMISSION_GATED else reason
        yield "QuotaReserved", False, reason, info.cause.message if info.cause else "it waits for its turn", None
        if record:
            yield "Admitted", False, "NoReservation", "it has no quota", None
    if info.growth:
        yield SCALE_UP_PENDING, True, info.growth.reason, info.growth.message, None
    if record and record.stop:
        yield from _eviction(info, record, record.stop, settings)
    if info.job.outcome:
        yield "Finished", True, info.job.outcome, f"the job has {info.job.outcome.lower()}", None
    elif (halt := info.terms.halt) and halt.reason == OUT_OF_SYNC:
        yield "Finished", True, OUT_OF_SYNC, halt.message, None


def _eviction(
    info: JobInfo, record: AdmissionStatus, stop: EvictionRecord, settings: Settings
) -> Iterator[tuple[str, bool, str, str, float | None]]:
    reason = eviction_reason(stop)
    yield "Evicted", True, reason, stop.message, stop.time
    if stop.ground is Ground.PREEMPTED:
        yield "Preempted", True, preemption_reason(record, stop, settings), stop.message, stop.time
    if info.phase is Phase.WAITING:
        waits = record.ended or bool(info.terms.halt) or record.not_before > info.time
        yield "Requeued", not waits, reason, stop.message, None


def eviction_reason(stop: EvictionRecord) -> str:
    return _EVICTIONS.get(stop.ground) or ("" if stop.ground is Ground.PREEMPTED else stop.reason) or stop.ground.value


def preemption_reason(record: AdmissionStatus, stop: EvictionRecord, settings: Settings) -> str:
    across = "InCohortReclaimWhileBorrowing" if stop.borrowing else "InCohortReclamation"
    across = "InCohortFairSharing" if stop.borrowing and settings.fair_sharing else across
    return stop.reason or ("InClusterQueue" if stop.rival == record.queue else across)
