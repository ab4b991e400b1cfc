"""Tries workloads of higher priority first, and gives a job's pods the priority class that the job names.

A pod's own priority cannot be changed, so a job's annotation moorage.dev/priority-class overrides it. The annotation
moorage.dev/nice puts a workload behind others of its priority.
"""

import re
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    About,
    Annotator,
    Cause,
    Field,
    Kind,
    Lookup,
    Membership,
    Object,
    Order,
    Pod,
    Terms,
    Translator,
    hookimpl,
)
from moorage.plugins.keys import key_annotator

_CLASS: Kind[None] = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False, optional=True)
# Above it are the system's own classes, whose use the API server can restrict for pods but not for jobs.
_HIGHEST = 1_000_000_000
_OVERRIDE = "moorage.dev/priority-class"
_NICE_LEVELS = 2**31


@hookimpl
def moorage_about() -> About:
    return About(rank=20)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [_CLASS]


@hookimpl
def moorage_fields() -> list[Field]:
    return [Field(_CLASS, "value"), Field(_CLASS, "globalDefault"), Field(_CLASS, "preemptionPolicy")]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [Annotator(_refuse_on_pods, _OVERRIDE), key_annotator("nice", _with_nice)]


def _with_nice(membership: Membership, text: str) -> Membership:
    if not (re.fullmatch("[0-9]{1,10}", text) and int(text) < _NICE_LEVELS):
        raise ValueError(f"{text[:64]!r} is no number from 0 to {_NICE_LEVELS - 1}")
    return replace(membership, nice=int(text))


def _refuse_on_pods(pod: Pod, membership: Membership) -> Membership:
    if _OVERRIDE not in pod.annotations or pod.owners or pod.expected:
        return membership
    cause = Cause(INVALID_WORKLOAD, f"{_OVERRIDE} counts only on a job, and pod {pod.name} has none")
    return replace(membership, obstacle=membership.obstacle or cause)


@hookimpl
def moorage_orders() -> list[Order]:
    return [Order(lambda workload: workload.nice - workload.priority * _NICE_LEVELS)]


def _translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    assert source.job is not None
    roles, own = source.job.roles, source.annotations.get(_OVERRIDE, "").strip() or source.job.priority_class
    if roles and not (roles[0].sizing or _OVERRIDE in source.annotations):
        # Its templates are pods, which have their priority.
        return replace(terms, implied_priority=roles[0].template.priority)
    if not (name := own or next(filter(None, (role.priority_class for role in roles)), "")):
        defaults = (each.extra.get("value", 0) for each in lookup.all(_CLASS) if each.extra.get("globalDefault"))
        return replace(terms, implied_priority=min(defaults, default=0))
    found = lookup.get(_CLASS, name)
    value = found.extra.get("value", 0) if found else 0
    if own and value > _HIGHEST:
        return replace(terms, obstacle=Cause(INVALID_WORKLOAD, f"a job may not have the system's PriorityClass {name}"))
    # A pod that names a class was given its value as it was created, whatever has become of the class.
    missing = Cause(INVALID_WORKLOAD, f"there is no PriorityClass {name}") if found is None else None
    if own:
        return replace(terms, priority=value, implied_priority=value, obstacle=terms.obstacle or missing)
    obstacle = terms.obstacle or (missing if source.job.suspended else None)
    return replace(terms, implied_priority=value, obstacle=obstacle)
