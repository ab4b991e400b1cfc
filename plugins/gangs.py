"""Starts the pods that share a moorage.dev/gang label together, or not at all."""

import re

from moorage.core.api import INVALID_WORKLOAD, About, Cause, Grouper, Membership, Pod, hookimpl

_GANG = "moorage.dev/gang"
_SIZE = "moorage.dev/gang-size"


@hookimpl
def moorage_about() -> About:
    return About(rank=10)


@hookimpl
def moorage_groupers() -> list[Grouper]:
    return [Grouper(_group)]


def _group(pod: Pod) -> Membership | None:
    name, size = pod.labels.get(_GANG), pod.annotations.get(_SIZE)
    if not name:
        # Half a declaration must not quietly start one pod of a gang alone.
        declared = any(key in keys for key in (_GANG, _SIZE) for keys in (pod.labels, pod.annotations))
        return _invalid("pod", pod.name, f"pod {pod.name} has no label {_GANG} to name its gang") if declared else None
    if size is None:
        return _invalid("gang", name, f"pod {pod.name} has the label {_GANG} but no annotation {_SIZE}")
    if not re.fullmatch(r"\s*\+?0*[1-9][0-9]{0,8}\s*", size[:64]):
        return _invalid(
            "gang", name, f"pod {pod.name} has {_SIZE} {size[:64]!r}, which is no number from 1 to 999999999"
        )
    return Membership(kind="gang", name=name, minimum=int(size[:64]))


def _invalid(kind: str, name: str, message: str) -> Membership:
    return Membership(kind=kind, name=name, obstacle=Cause(INVALID_WORKLOAD, message))
