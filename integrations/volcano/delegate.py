"""Prepares jobs for a real Volcano: its scheduler name, a PodGroup that follows the job, and each pod's annotations."""

import re
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    About,
    Companion,
    Delegate,
    DelegatedJob,
    Field,
    Job,
    JobInfo,
    JobProjector,
    Kind,
    Lookup,
    Mutator,
    Object,
    Phase,
    Resources,
    Role,
    Terms,
    Translator,
    hookimpl,
)
from moorage.core.errors import FieldError
from moorage.core.model.resources import add
from moorage.integrations.jobs import kubeflow, ray
from moorage.integrations.shared import routing
from moorage.integrations.shared.amounts import quantities
from moorage.integrations.shared.delegation import (
    ANNOTATIONS,
    LABELS,
    digest,
    first_of,
    gang_of,
    give,
    requests_of,
    roles_of,
    task_name,
    with_digest,
)
from moorage.integrations.volcano.keys import (
    ASKING,
    GROUP_NAME,
    HIGHEST_TIER,
    HIGHEST_TIER_ALLOWED,
    MIN_MEMBER,
    QUEUE_ANNOTATION,
    QUEUE_LABEL,
    SCHEDULER,
    TASK,
    TIER,
    TOPOLOGY_MODE,
)

POD_GROUP: Kind[None] = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", optional=True)

# Marks a group as ours, and tells what we last wrote to it.
_WRITTEN = "moorage.dev/written"
_VOLCANOS = ("volcano.sh/", "scheduling.volcano.sh/")
_QUEUE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LONGEST_NAME = 253

_MIN_RESOURCES, _KUBEFLOW_QUEUE = "spec.minResources", "spec.runPolicy.schedulingPolicy.queue"
_AUTOSCALING = {"RayCluster": "spec.enableInTreeAutoscaling", "RayJob": "spec.rayClusterSpec.enableInTreeAutoscaling"}
_FIELDS = [
    Field(POD_GROUP, _MIN_RESOURCES),
    *(Field(each.kind, _KUBEFLOW_QUEUE) for each in kubeflow.KINDS),
    *(Field(each.kind, _AUTOSCALING[each.name]) for each in ray.KINDS if each.name in _AUTOSCALING),
]


@hookimpl
def moorage_about() -> About:
    return About(rank=410, enabled=False, delegates="volcano")


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [field.kind for field in _FIELDS]


@hookimpl
def moorage_fields() -> list[Field]:
    return _FIELDS


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


@hookimpl
def moorage_projectors() -> list[JobProjector]:
    return [JobProjector(_project)]


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    delegate = Delegate(scheduler=SCHEDULER, decorate=_decorate, prepared=((*ANNOTATIONS, GROUP_NAME),))
    return [*routing.mutators(SCHEDULER, ASKING, TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    source = job.source
    give(pod, LABELS, {key: source.labels.get(key, "") for key in (QUEUE_LABEL, ray.PRIORITY_CLASS)})
    # What a job makes as it goes, such as Ray's pod that cleans Redis, could never make up its gang.
    if not source.terminating and (job.terms.delegate == SCHEDULER or _named_group(source)):
        task = next((task_name(source, each) for each in roles_of(source) if each.name == role), "")
        give(pod, ANNOTATIONS, {GROUP_NAME: _named_group(source) or _our_name(source), TASK: task})
        return
    # Volcano's controller makes a group for such a pod, from these.
    topology = _topology(source) or {}
    keys = {TOPOLOGY_MODE: topology.get("mode", ""), HIGHEST_TIER: str(topology.get("highestTierAllowed", ""))}
    give(pod, ANNOTATIONS, {QUEUE_ANNOTATION: _queue(source), **keys})


def _translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    if not _asks(source) or _named_group(source) not in ("", _our_name(source)):
        return terms
    # Looking them up has the job looked at again when one of them changes.
    _groups(source, lookup)
    return replace(terms, delegate=SCHEDULER)


def _asks(source: Object[Any]) -> bool:
    # A job that has no object, and so no API group, has pods that the webhook is never sent.
    if source.job is None or "." not in source.kind:
        return False
    if source.job.roles:
        return any(role.template.scheduler == SCHEDULER for role in source.job.roles)
    return source.job.minimum is not None and QUEUE_LABEL in source.labels


def _named_group(source: Object[Any]) -> str:
    return first_of([GROUP_NAME], source.annotations, *(role.template.annotations for role in roles_of(source)))


def _our_name(source: Object[Any]) -> str:
    """It is the one that the job's operator would give, so that whoever comes second finds the other's group."""
    kind, _, api_group = source.kind.partition(".")
    if any(source.kind == each.kind.id for each in kubeflow.KINDS):
        return source.name
    prefix = {"ray.io": "ray", "sparkoperator.k8s.io": "spark"}.get(api_group, kind.lower())
    name = f"{prefix}-{source.name}-pg"
    return name if len(name) <= _LONGEST_NAME else with_digest(name, name)


def _groups(source: Object[Any], lookup: Lookup) -> tuple[Object[None] | None, Object[None] | None]:
    """Find the group with our name, and the one that Volcano makes for pods that the webhook has missed."""
    ours, volcanos = _our_name(source), f"podgroup-{source.uid}"
    return lookup.get(POD_GROUP, ours, source.namespace), lookup.get(POD_GROUP, volcanos, source.namespace)


def _project(info: JobInfo, lookup: Lookup) -> Companion | None:
    source = info.source
    if info.terms.delegate != SCHEDULER or source.terminating:
        return None
    group, volcanos = _groups(source, lookup)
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
        "priorityClassName": _priority_class(source, info.job) or None,
        "networkTopology": _topology(source),
        **({"queue": queue} if (queue := _queue(source)) else {}),
    }
    metadata = _metadata(source)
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


def _metadata(source: Object[Any]) -> dict[str, Any]:
    """It inherits only Volcano's own keys. With Argo CD's, it would be pruned as a stray part of the application."""
    owners = [
        {"apiVersion": each.api_version, "kind": each.kind, "name": each.name, "uid": each.uid}
        | ({"controller": True} if each.controller else {})
        for each in source.owners
        if each.uid
    ]
    annotations = {key: value for key, value in sorted(source.annotations.items()) if key.startswith(_VOLCANOS)}
    annotations.pop(TASK, None)
    return {"name": _our_name(source), "annotations": annotations} | ({"ownerReferences": owners} if owners else {})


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
        minimum = _number(MIN_MEMBER, stated)
    elif minimum is None and (path := _AUTOSCALING.get(source.owners[0].kind)) and not source.extra.get(path):
        # As KubeRay has it, a cluster that does not scale itself needs all its replicas.
        minimum = sum(role.count for role in info.job.roles)
    return gang_of(info.job, minimum, SCHEDULER)


def _queue(source: Object[Any]) -> str:
    places = [
        keys for each in (source, *(r.template for r in roles_of(source))) for keys in (each.labels, each.annotations)
    ]
    queue = first_of([QUEUE_LABEL, QUEUE_ANNOTATION], *places) or str(source.extra.get(_KUBEFLOW_QUEUE, ""))
    if queue and (len(queue) > _LONGEST_NAME or not _QUEUE_NAME.fullmatch(queue)):
        raise FieldError(QUEUE_LABEL, f"{queue[:64]!r} cannot be a Queue's name, which is in lower case, as team-a")
    return queue


def _priority_class(source: Object[Any], job: Job) -> str:
    """Volcano takes a job's priority from its group alone."""
    stated = (source.labels.get(ray.PRIORITY_CLASS), job.priority_class, *(role.priority_class for role in job.roles))
    return next(filter(None, stated), "")


def _topology(source: Object[Any]) -> dict[str, Any] | None:
    places = [source.labels, *(role.template.annotations for role in roles_of(source))]
    tier = first_of([HIGHEST_TIER_ALLOWED, HIGHEST_TIER], *places)
    mode = first_of([TOPOLOGY_MODE], *places) or ("hard" if first_of([HIGHEST_TIER], *places) else "")
    if not mode:
        return None
    if mode.lower() not in ("hard", "soft"):
        raise FieldError(TOPOLOGY_MODE, f"{mode[:64]!r} is neither hard nor soft")
    return {"mode": mode.lower()} | ({"highestTierAllowed": _number(HIGHEST_TIER_ALLOWED, tier)} if tier else {})


def _number(key: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise FieldError(key, f"{text[:64]!r} is not a whole number")
    return int(text)
