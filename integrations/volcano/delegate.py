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
    FieldError,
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
    add,
    hookimpl,
    quantities,
)
from moorage.integrations.jobs import kubeflow, ray, spark
from moorage.integrations.shared.delegation import (
    ANNOTATIONS,
    LABELS,
    digest,
    first_of,
    gang_of,
    requests_of,
    roles_of,
    routing_mutators,
    set_missing,
    task_name,
    with_digest,
)
from moorage.integrations.volcano.keys import (
    GROUP_NAME,
    HIGHEST_TIER,
    HIGHEST_TIER_ALLOWED,
    MIN_MEMBER,
    QUEUE_ANNOTATION,
    QUEUE_LABEL,
    ROUTING_LABELS,
    ROUTING_TIER,
    SCHEDULER,
    TASK,
    TOPOLOGY_MODE,
)


@hookimpl
def moorage_about() -> About:
    return About(rank=410, enabled=False, delegates="volcano")


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [field.kind for field in FIELDS]


@hookimpl
def moorage_fields() -> list[Field]:
    return FIELDS


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(translate)]


@hookimpl
def moorage_projectors() -> list[JobProjector]:
    return [JobProjector(project)]


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    prepared = ((*ANNOTATIONS, GROUP_NAME),)
    delegate = Delegate(scheduler=SCHEDULER, decorate=_decorate, prepared=prepared, reads=(POD_GROUP,))
    return [*routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    source = job.source
    set_missing(pod, LABELS, {key: source.labels.get(key, "") for key in (QUEUE_LABEL, ray.PRIORITY_CLASS)})
    # What a job makes as it goes, such as Ray's pod that cleans Redis, could never make up its gang.
    if not source.terminating and (job.terms.delegate == SCHEDULER or named_group(source)):
        task = next((task_name(source, each) for each in roles_of(source) if each.name == role), "")
        set_missing(pod, ANNOTATIONS, {GROUP_NAME: named_group(source) or job.terms.delegate_group, TASK: task})
        return
    # Volcano's controller makes a group for such a pod, from these.
    topology = asked_topology(source) or {}
    keys = {TOPOLOGY_MODE: topology.get("mode", ""), HIGHEST_TIER: str(topology.get("highestTierAllowed", ""))}
    set_missing(pod, ANNOTATIONS, {QUEUE_ANNOTATION: asked_queue(source), **keys})


_QUEUE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LONGEST_NAME = 253
KUBEFLOW_QUEUE = "spec.runPolicy.schedulingPolicy.queue"


def named_group(source: Object[Any]) -> str:
    return first_of([GROUP_NAME], source.annotations, *(role.template.annotations for role in roles_of(source)))


def asked_queue(source: Object[Any]) -> str:
    templates = (role.template for role in roles_of(source))
    places = [keys for each in (source, *templates) for keys in (each.labels, each.annotations)]
    queue = first_of([QUEUE_LABEL, QUEUE_ANNOTATION], *places) or str(source.extra.get(KUBEFLOW_QUEUE, ""))
    if queue and (len(queue) > _LONGEST_NAME or not _QUEUE_NAME.fullmatch(queue)):
        raise FieldError(QUEUE_LABEL, f"{queue[:64]!r} cannot be a Queue's name, which is in lower case, as team-a")
    return queue


def asked_priority_class(source: Object[Any], job: Job) -> str:
    """Return the job's PriorityClass, wherever it is stated. Volcano takes it from the group alone."""
    stated = (source.labels.get(ray.PRIORITY_CLASS), job.priority_class, *(role.priority_class for role in job.roles))
    return next(filter(None, stated), "")


def asked_topology(source: Object[Any]) -> dict[str, Any] | None:
    places = [source.labels, *(role.template.annotations for role in roles_of(source))]
    tier = first_of([HIGHEST_TIER_ALLOWED, HIGHEST_TIER], *places)
    mode = first_of([TOPOLOGY_MODE], *places) or ("hard" if first_of([HIGHEST_TIER], *places) else "")
    if not mode:
        return None
    if mode.lower() not in ("hard", "soft"):
        raise FieldError(TOPOLOGY_MODE, f"{mode[:64]!r} is neither hard nor soft")
    return {"mode": mode.lower()} | ({"highestTierAllowed": stated_number(HIGHEST_TIER_ALLOWED, tier)} if tier else {})


def stated_number(key: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise FieldError(key, f"{text[:64]!r} is not a whole number")
    return int(text)


POD_GROUP: Kind[None] = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", optional=True)

_KUBEFLOW = {each.kind.id: each.kind for each in kubeflow.KINDS}
_RAY = {each.kind.id: each.kind for each in ray.KINDS if not each.apart}


def usual_name(source: Object[Any]) -> str:
    """Return the group's name as the job's operator would give it, so that whoever comes second finds the other's."""
    kind, _, api_group = source.kind.partition(".")
    if source.kind in _KUBEFLOW:
        return source.name
    prefix = {"ray.io": "ray", "sparkoperator.k8s.io": "spark"}.get(api_group, kind.lower())
    name = f"{prefix}-{source.name}-pg"
    return name if len(name) <= _LONGEST_NAME else with_digest(name, name)


def our_name(source: Object[Any], lookup: Lookup) -> str:
    """Return the usual name, or one with the job's kind and a digest if another job has that or will get it.

    A group that exists settles it, so a job's group does not change when the other job goes.
    """
    usual = usual_name(source)
    distinct = with_digest(f"{source.kind.partition('.')[0].lower()}-{source.name}", source.kind, source.name)
    if lookup.get(POD_GROUP, distinct, source.namespace):
        return distinct
    if group := lookup.get(POD_GROUP, usual, source.namespace):
        return distinct if _is_another_jobs(group, source) else usual
    return distinct if _has_older_namesake(source, lookup) else usual


def _is_another_jobs(group: Object[None], source: Object[Any]) -> bool:
    owner = group.controller
    return owner is not None and (owner.kind_id, owner.name) != (source.kind, source.name)


def _has_older_namesake(source: Object[Any], lookup: Lookup) -> bool:
    """Say whether an older job of another kind is about to get a group of the same name."""
    kinds = next((family for family in (_KUBEFLOW, _RAY) if source.kind in family), {})
    others = (lookup.get(kind, source.name, source.namespace) for name, kind in kinds.items() if name != source.kind)
    return any(
        (other.created, other.kind) < (source.created, source.kind)
        and any(role.template.scheduler == SCHEDULER for role in roles_of(other))
        for other in others
        if other
    )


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
    """Mark a job that asks for Volcano as delegated, and name its PodGroup."""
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
    """Return the write that brings a delegated job's PodGroup up to date, if it needs one."""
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
    """Say whether we keep this group. One from `annotate` has no owner, and an earlier job's has another uid."""
    owner, job = group.controller, source.owners[0]
    return _WRITTEN in group.annotations and (owner is None or (owner.kind, owner.name) == (job.kind, job.name))


def _metadata(source: Object[Any], name: str) -> dict[str, Any]:
    """Return the group's metadata. It inherits only Volcano's keys: with Argo CD's, it would be pruned as a stray."""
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
    """Return a merge patch, which names the former keys too, since it would otherwise keep them."""
    former = {"minResources": group.extra.get(_MIN_RESOURCES, ()), "networkTopology": ["highestTierAllowed"]}
    whole = {field: {**dict.fromkeys(keys), **spec[field]} for field, keys in former.items() if spec[field]}
    return {"metadata": metadata, "spec": spec | whole}


def _needs(info: JobInfo) -> tuple[int, Resources]:
    """Return minMember and minResources. Pods that come later count only in the second, or they would never come."""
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
