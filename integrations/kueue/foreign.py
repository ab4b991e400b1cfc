"""Workloads that others make: a MultiKueue manager, an outside controller, or a person.

Such a Workload is admitted as a job in its own right, until a job that names it as *prebuilt* becomes its owner and
takes over its admission. Its spec belongs to whoever made it, so only `active` is ever written there.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    Cause,
    Job,
    JobKind,
    JobSpec,
    Manifest,
    Object,
    Outcome,
    Pod,
    RoleSpec,
    Terms,
    get_path,
)
from moorage.integrations.jobs.reading import conditions, count, items, role, text
from moorage.integrations.kueue.keys import DIGEST, JOB_UID, MANAGED, PARENT, POD_SET, PREBUILT, WORKLOAD_NAME
from moorage.integrations.kueue.objects import WORKLOAD, Workload
from moorage.integrations.kueue.topology import PREFERRED, REQUIRED

OUT_OF_SYNC = "OutOfSync"
# The condition by which another controller asks that a Workload be deactivated.
DEACTIVATION_TARGET = "DeactivationTarget"


def _read(workload: Manifest) -> JobSpec:
    metadata = workload["metadata"]
    is_orphan = JOB_UID in (metadata.get("labels") or ()) and not metadata.get("ownerReferences")
    if is_orphan or DIGEST in (metadata.get("annotations") or ()):
        # It mirrors a job, and most Workloads do. Reading their templates would double the cost of each job.
        return JobSpec(apart=True)
    reclaimable = {
        text(workload, (*each, "name")): count(workload, (*each, "count"), 0)
        for each in items(workload, ("status", "reclaimablePods"))
    }
    roles = [_pod_set(workload, each, reclaimable) for each in items(workload, ("spec", "podSets"))]
    return JobSpec(roles=roles, outcome=_outcome(workload), ready="PodsReady" in conditions(workload))


def _pod_set(workload: Manifest, path: tuple[str | int, ...], reclaimable: Mapping[str, int]) -> RoleSpec:
    name, pods = text(workload, (*path, "name")) or "main", count(workload, (*path, "count"), 1)
    template = role(workload, name, (*path, "template")).template
    levels = ((REQUIRED, "required"), (PREFERRED, "preferred"))
    asked = {key: level for key, field in levels if (level := text(workload, (*path, "topologyRequest", field)))}
    if asked:
        metadata = template.get("metadata") or {}
        annotations = {**(metadata.get("annotations") or {}), **asked}
        template = {**template, "metadata": {**metadata, "annotations": annotations}}
    # Nothing says in what order its pods come, so none waits for another.
    left = pods - reclaimable.get(name, 0)
    return RoleSpec(name=name, template=template, labels={POD_SET: name}, count=pods, left=left, minimum=0)


def _outcome(workload: Manifest) -> Outcome:
    found = finished_condition(get_path(workload, ("status",)) or {})
    return "" if found is None else "Succeeded" if found.get("reason") == "Succeeded" else "Failed"


def _named_by(pod: Pod) -> str:
    """A pod that the webhook has gated is queued by itself, since nothing else would lift that gate."""
    return "" if MANAGED in pod.labels else pod.annotations.get(WORKLOAD_NAME, "")


KIND = JobKind(WORKLOAD, _read, label=POD_SET, name_of=_named_by, placeholder=True)


def true_condition(status: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    listed = status.get("conditions") or ()
    return next((each for each in listed if (each.get("type"), each.get("status")) == (name, "True")), None)


def finished_condition(status: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return true_condition(status, "Finished")


def prebuilt_for(job: Object[Any]) -> str:
    """Return the Workload that the job names, if it names one."""
    return job.annotations.get(PREBUILT) or job.labels.get(PREBUILT, "")


def is_of_its_parent(job: Object[Any]) -> bool:
    """Say whether these are pods of a StatefulSet or a LeaderWorkerSet that name the Workload Kueue made for that."""
    return bool(prebuilt_for(job)) and job.owners[0].kind == "Pod" and PARENT in job.annotations


def has_foreign_workload(job: Object[Any]) -> bool:
    return job.kind == WORKLOAD.id or (bool(prebuilt_for(job)) and not is_of_its_parent(job))


def on_foreign_terms(terms: Terms, job: Object[Any], found: Object[Workload] | None, own: Workload | None) -> Terms:
    """Give a job what its Workload's maker chose. `own` is the body of the one that was found, once it is the job's."""
    assert job.job is not None
    name = prebuilt_for(job)
    if found is None or found.body is None:
        problem = f"its Workload cannot be read: {found.problem}" if found else f"there is no prebuilt Workload {name}"
        return replace(terms, halt=Cause(INVALID_WORKLOAD, problem))
    if own is None:
        if owner := next((each for each in found.owners if each.controller or each.kind == "Pod"), None):
            taken = f"its prebuilt Workload {name} belongs to {owner.kind} {owner.name}"
            return replace(terms, halt=Cause(INVALID_WORKLOAD, taken))
        unowned = Cause(INVALID_WORKLOAD, f"it has yet to become the owner of its prebuilt Workload {name}")
        return replace(terms, halt=unowned, adopts=(WORKLOAD.id, name))
    if job.kind == WORKLOAD.id:
        terms = replace(terms, least={each.name: each.min_count for each in own.spec.pod_sets if each.min_count})
    else:
        terms = replace(terms, halt=_why_it_is_over(job.job, name, own) or terms.halt)
    return replace(terms, priority=own.spec.priority)


def _why_it_is_over(job: Job, name: str, workload: Workload) -> Cause | None:
    """Say why a job cannot run on its prebuilt Workload: that has finished, or is for other pods."""
    if job.outcome:
        return None
    if finished := finished_condition(workload.status):
        reason, message = (str(finished.get(field, "")) for field in ("reason", "message"))
        is_ours = reason == OUT_OF_SYNC
        return Cause(reason, message) if is_ours else Cause(INVALID_WORKLOAD, f"its Workload {name} has finished")
    if job.objection or not job.roles:
        # Its pods are not all known yet.
        return None
    declared, needed = ({each.name: each.count for each in sets} for sets in (workload.spec.pod_sets, job.roles))
    if declared.keys() == needed.keys() and all(pods <= declared[name] for name, pods in needed.items()):
        return None
    has, needs = (", ".join(f"{pods} of {name}" for name, pods in each.items()) for each in (declared, needed))
    return Cause(OUT_OF_SYNC, f"its prebuilt Workload {name} is for the pods {has}, and it has {needs}")
