"""Prepares jobs for a real YuniKorn: its scheduler name, and on each pod the application, queue and task groups."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from moorage.core.api import (
    About,
    Delegate,
    DelegatedJob,
    Mutator,
    Role,
    get_path,
    hookimpl,
    label_keys_selected_by,
    quantities,
    set_path,
)
from moorage.integrations.shared.delegation import (
    ANNOTATIONS,
    LABELS,
    first_of,
    gang_of,
    requests_of,
    roles_of,
    routing_mutators,
    set_missing,
    task_name,
    with_digest,
)
from moorage.integrations.yunikorn.keys import (
    APP_ID,
    LEGACY_APP_ID,
    LEGACY_QUEUE,
    PARAMETERS,
    QUEUE,
    RAY_GANG,
    ROUTING_LABELS,
    ROUTING_TIER,
    SCHEDULER,
    TASK_GROUP,
    TASK_GROUPS,
)

_PLACEMENT = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


@hookimpl
def moorage_about() -> About:
    return About(rank=430, enabled=False, delegates="yunikorn")


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    prepared = ((*ANNOTATIONS, TASK_GROUPS), (*LABELS, LEGACY_APP_ID))
    delegate = Delegate(scheduler=SCHEDULER, decorate=_decorate, prepared=prepared)
    return [*routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    _name(pod, (APP_ID, LEGACY_APP_ID), _application(job))
    _name(pod, (QUEUE, LEGACY_QUEUE), _stated(job, (QUEUE, LEGACY_QUEUE)))
    source = job.source
    if source.labels.get(RAY_GANG, "").lower() == "false" or not source.name:
        return
    own_role = next((each for each in roles_of(source) if each.name == role), None)
    if own := _stated(job, (TASK_GROUPS,)):
        set_missing(pod, ANNOTATIONS, {TASK_GROUPS: own, TASK_GROUP: _group_name(job, own_role) if own_role else ""})
    elif gang := _gang(job):
        groups = [_group(job, each, count) for each, count in gang]
        set_missing(pod, ANNOTATIONS, {TASK_GROUPS: msgspec.json.encode(groups).decode()})
        if own_role and any(each is own_role for each, _ in gang):
            set_path(pod, (*ANNOTATIONS, TASK_GROUP), _group_name(job, own_role))
    set_missing(pod, ANNOTATIONS, {PARAMETERS: _stated(job, (PARAMETERS,))})


def _name(pod: dict[str, Any], keys: tuple[str, str], value: str) -> None:
    """Set a value that the pod lacks in the legacy label, which every YuniKorn reads, or else in the annotation."""
    current, legacy = keys
    if not any(get_path(pod, path) for path in ((*LABELS, current), (*ANNOTATIONS, current), (*LABELS, legacy))):
        where, key = (LABELS, legacy) if _LABEL_VALUE.fullmatch(value) else (ANNOTATIONS, current)
        set_missing(pod, where, {key: value})


def _stated(job: DelegatedJob, keys: Sequence[str]) -> str:
    """Return a value from the job or any template. YuniKorn reads only the first pod, so all must have it."""
    places = [job.source, *(role.template for role in roles_of(job.source))]
    return next(filter(None, (first_of(keys, each.labels, each.annotations) for each in places)), "")


def _application(job: DelegatedJob) -> str:
    """Return the application's id. Without one, a whole namespace would share its first pod's queue and gang."""
    source, stated = job.source, _stated(job, (APP_ID, LEGACY_APP_ID))
    if not source.name:
        return stated
    # Each part of a job is a gang, and an application can have only one.
    is_part = source.job is not None and source.owners[0].kind == "Pod"
    if stated and not is_part:
        return stated
    return with_digest(_plain(stated or source.name), source.kind, source.namespace, source.name, source.uid)


def _gang(job: DelegatedJob) -> list[tuple[Role, int]]:
    if job.source.job is None:
        return []
    gang = gang_of(job.source.job, job.terms.minimum, SCHEDULER)
    return gang if job.source.job.is_gang or sum(count for _, count in gang) > 1 else []


def _group(job: DelegatedJob, role: Role, count: int) -> dict[str, Any]:
    placement = {field: value for field in _PLACEMENT if (value := get_path(job.templates[role.name], ("spec", field)))}
    # Its placeholders must have the labels by which its pods attract or repel each other.
    selected, own = label_keys_selected_by(role.template), {**role.template.labels, **role.labels}
    if labels := {key: value for key, value in own.items() if key in selected}:
        placement["labels"] = labels
    size = quantities(requests_of(role, job.terms))
    return {"name": _group_name(job, role), "minMember": count, "minResource": size, **placement}


def _group_name(job: DelegatedJob, role: Role) -> str:
    """Return a task group's name, which must be unique and fit in the names of its placeholders."""

    def asked(each: Role) -> str:
        return each.template.annotations.get(TASK_GROUP) or task_name(job.source, each)

    name = asked(role)
    is_shared = sum(asked(each) == name for each in roles_of(job.source)) > 1
    return name if name == _plain(name) and not is_shared else with_digest(_plain(name), role.name)


def _plain(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
