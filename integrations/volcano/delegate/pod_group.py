"""The PodGroup that we keep for a delegated job."""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import Companion, Field, JobInfo, Lookup, Object, Phase, Resources, Role, Terms, add, quantities
from moorage.integrations.jobs import kubeflow, spark
from moorage.integrations.shared.delegation import digest, gang_of, requests_of
from moorage.integrations.volcano.delegate.asked import (
    KUBEFLOW_QUEUE,
    asked_priority_class,
    asked_queue,
    asked_topology,
    named_group,
    stated_number,
)
from moorage.integrations.volcano.delegate.naming import POD_GROUP, our_name, usual_name
from moorage.integrations.volcano.keys import MIN_MEMBER, QUEUE_LABEL, SCHEDULER, TASK

# Marks a group as ours, and tells what we last wrote to it.
_WRITTEN = "moorage.dev/written"
_VOLCANOS = ("volcano.sh/", "scheduling.volcano.sh/")
_MIN_RESOURCES = "spec.minResources"
_BATCH_SCHEDULER = "spec.batchScheduler"
FIELDS = [
    Field(spark.APPLICATION, _BATCH_SCHEDULER),
    Field(POD_GROUP, _MIN_RESOURCES),
    *(Field(each.kind, KUBEFLOW_QUEUE) for each in kubeflow.KINDS),
]


def translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    if not _asks(source) or named_group(source) not in ("", usual_name(source)):
        return terms
    name = named_group(source) or our_name(source, lookup)
    # Looking them up has the job looked at again when one of them changes.
    _groups(source, name, lookup)
    return replace(terms, delegate=SCHEDULER, delegate_group=name)


def _asks(source: Object[Any]) -> bool:
    # A job that has no object, and so no API group, has pods that the webhook is never sent.
    if source.job is None or "." not in source.kind:
        return False
    if source.extra.get(_BATCH_SCHEDULER) and QUEUE_LABEL not in source.labels:
        # Spark's operator then makes the group, from options that we do not read.
        return False
    if source.job.roles:
        return any(role.template.scheduler == SCHEDULER for role in source.job.roles)
    return source.job.minimum is not None and QUEUE_LABEL in source.labels


def _groups(source: Object[Any], ours: str, lookup: Lookup) -> tuple[Object[None] | None, Object[None] | None]:
    """Find the group with our name, and the one that Volcano makes for pods that the webhook has missed."""
    volcanos = f"podgroup-{source.uid}"
    return lookup.get(POD_GROUP, ours, source.namespace), lookup.get(POD_GROUP, volcanos, source.namespace)


def project(info: JobInfo, lookup: Lookup) -> Companion | None:
    source = info.source
    if info.terms.delegate != SCHEDULER or source.terminating:
        return None
    group, volcanos = _groups(source, info.terms.delegate_group, lookup)
    if not _is_ours(group, source) if group else info.job.outcome:
        return None
    # Beside Volcano's own group, ours only takes the pods that come from now on, one by one.
    members, resources = (0, {}) if info.job.outcome or volcanos else _needs(info)
    if info.job.suspended and info.phase is not Phase.ADMITTED:
        # It keeps its minMember, or the first pods after a resumption could start without the rest.
        resources = {}
    spec = {
        "minMember": members,
        "minResources": quantities(resources) or None,
        "priorityClassName": asked_priority_class(source, info.job) or None,
        "networkTopology": asked_topology(source),
        **({"queue": queue} if (queue := asked_queue(source)) else {}),
    }
    metadata = _metadata(source, info.terms.delegate_group)
    stamp = metadata["annotations"][_WRITTEN] = digest(spec, metadata)
    # We write when the job changes and not when the group does, so an operator that writes to it too is not fought.
    if group and group.annotations[_WRITTEN] == stamp:
        return None
    body = _patch(group, metadata, spec) if group else _created(metadata, spec)
    return Companion(kind=POD_GROUP, name=metadata["name"], exists=group is not None, body=body, stamp=stamp)


def _is_ours(group: Object[None], source: Object[Any]) -> bool:
    """One that `annotate` printed has no owner yet, and one of an earlier job with this name has another uid."""
    owner, job = group.controller, source.owners[0]
    return _WRITTEN in group.annotations and (owner is None or (owner.kind, owner.name) == (job.kind, job.name))


def _metadata(source: Object[Any], name: str) -> dict[str, Any]:
    """It inherits only Volcano's own keys. With Argo CD's, it would be pruned as a stray part of the application."""
    owners = [
        {"apiVersion": each.api_version, "kind": each.kind, "name": each.name, "uid": each.uid}
        | ({"controller": True} if each.controller else {})
        for each in source.owners
        if each.uid
    ]
    annotations = {key: value for key, value in sorted(source.annotations.items()) if key.startswith(_VOLCANOS)}
    annotations.pop(TASK, None)
    return {"name": name, "annotations": annotations} | ({"ownerReferences": owners} if owners else {})


def _created(metadata: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in spec.items() if value is not None}
    return {"apiVersion": POD_GROUP.api_version, "kind": POD_GROUP.name, "metadata": metadata, "spec": given}


def _patch(group: Object[None], metadata: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    """A merge patch keeps the keys that it does not name."""
    former = {"minResources": group.extra.get(_MIN_RESOURCES, ()), "networkTopology": ["highestTierAllowed"]}
    whole = {field: {**dict.fromkeys(keys), **spec[field]} for field, keys in former.items() if spec[field]}
    return {"metadata": metadata, "spec": spec | whole}


def _needs(info: JobInfo) -> tuple[int, Resources]:
    """Pods that come later would never come if the others waited for them, so they count only in the resources."""
    gang = _gang(info)
    resources: Resources = {}
    for role, count in gang:
        resources = add(resources, requests_of(role, info.terms), times=count)
    members = sum(count for role, count in gang if not role.later) if info.job.roles else info.job.minimum
    return members or 0, resources


def _gang(info: JobInfo) -> list[tuple[Role, int]]:
    source, minimum = info.source, info.terms.minimum
    if stated := source.annotations.get(MIN_MEMBER):
        minimum = stated_number(MIN_MEMBER, stated)
    return gang_of(info.job, minimum, SCHEDULER)
