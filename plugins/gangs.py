"""Starts the pods that share a moorage.dev/gang label together, or not at all."""

import re
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    About,
    Cause,
    Grouper,
    Lookup,
    Membership,
    Object,
    Pod,
    Terms,
    Translator,
    hookimpl,
)

_GANG = "moorage.dev/gang"
_SIZE = "moorage.dev/gang-size"
_NO_SIZE = "which is no number from 1 to 999999999"


@hookimpl
def moorage_about() -> About:
    return About(rank=10)


@hookimpl
def moorage_groupers() -> list[Grouper]:
    return [Grouper(_group)]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_gang_of_job)]


def _gang_of_job(job: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    """Make a job a gang, or set the size of the gang that it is, if it has either key."""
    assert job.job is not None
    if job.owners[0].kind == "Pod":
        return terms
    size, asked = (job.annotations.get(key) or job.labels.get(key) for key in (_SIZE, _GANG))
    if size and not _is_size(size):
        return replace(terms, obstacle=Cause(INVALID_WORKLOAD, f"job {job.name} has {_SIZE} {size[:64]!r}, {_NO_SIZE}"))
    if size:
        return replace(terms, minimum=int(size[:64]))
    whole = sum(role.count for role in job.job.roles)
    return replace(terms, minimum=whole) if whole and asked and asked.strip().lower() != "false" else terms


def _is_size(text: str) -> bool:
    return bool(re.fullmatch(r"\s*\+?0*[1-9][0-9]{0,8}\s*", text[:64]))


def _group(pod: Pod) -> Membership | None:
    name, size = pod.labels.get(_GANG), pod.annotations.get(_SIZE)
    if not name:
        # Half a declaration must not quietly start one pod of a gang alone.
        declared = name is not None or size is not None or _SIZE in pod.labels or _GANG in pod.annotations
        return _invalid("pod", pod.name, f"pod {pod.name} has no label {_GANG} to name its gang") if declared else None
    if size is None:
        return _invalid("gang", name, f"pod {pod.name} has the label {_GANG} but no annotation {_SIZE}")
    if not _is_size(size):
        return _invalid("gang", name, f"pod {pod.name} has {_SIZE} {size[:64]!r}, {_NO_SIZE}")
    return Membership(kind="gang", name=name, minimum=int(size[:64]))


def _invalid(kind: str, name: str, message: str) -> Membership:
    return Membership(kind=kind, name=name, obstacle=Cause(INVALID_WORKLOAD, message))
