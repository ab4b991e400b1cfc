"""An application's task groups, as roles whose capacity is held until their pods come."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from moorage.core.api import MOST_ROLES, FieldError, Job, Pod, PodJobKind, Role, at_most, read_pod
from moorage.integrations.shared.schema import Count, Quantities
from moorage.integrations.yunikorn.keys import SCHEDULER, TASK_GROUP, TASK_GROUPS


class _TaskGroup(msgspec.Struct):
    """One task group. Its fields are in lower case, since they may be written in any."""

    name: Annotated[str, msgspec.Meta(min_length=1)]
    minmember: Count
    minresource: Quantities
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    nodeselector: Any = None
    tolerations: Any = None
    affinity: Any = None
    topologyspreadconstraints: Any = None


def as_name(text: str) -> str:
    """Make text from an annotation safe to use in keys."""
    return re.sub(r"[^\w.-]", "_", text[:253])


def _read(pods: Collection[Pod]) -> Job:
    (first,) = pods
    if not (text := first.annotations.get(TASK_GROUPS, "").strip()):
        return Job(minimum=1)
    try:
        roles = _roles(text, first.namespace, first.priority)
    except (ValueError, msgspec.MsgspecError, FieldError) as error:
        raise ValueError(f"{TASK_GROUPS}: {error}") from None
    except RecursionError:
        raise ValueError(f"{TASK_GROUPS}: it is nested too deep") from None
    return Job(roles=roles, minimum=None if roles else 1)


@lru_cache(maxsize=1024)
def _roles(text: str, namespace: str, priority: int) -> tuple[Role, ...]:
    given = (
        {key.lower(): value for key, value in each.items()}
        for each in msgspec.json.decode(text, type=list[dict[str, Any]])
    )
    groups = msgspec.convert(list(given), list[_TaskGroup])
    at_most(MOST_ROLES, len(groups), "groups")
    if len({as_name(group.name) for group in groups}) < len(groups):
        raise ValueError("each group needs a name of its own")
    # KubeRay writes an empty group for workers that may scale to none.
    return tuple(_role(group, namespace, priority) for group in groups if group.minmember)


def _role(group: _TaskGroup, namespace: str, priority: int) -> Role:
    placement = {
        "nodeSelector": group.nodeselector,
        "tolerations": group.tolerations,
        "affinity": group.affinity,
        "topologySpreadConstraints": group.topologyspreadconstraints,
    }
    spec = {
        "schedulerName": SCHEDULER,
        "priority": priority,
        "containers": [{"resources": {"requests": group.minresource}}],
    }
    name, keys = as_name(group.name), {"labels": group.labels or {}, "annotations": group.annotations or {}}
    manifest = {
        "metadata": {"name": name, "namespace": namespace, **keys},
        "spec": spec | {field: value for field, value in placement.items() if value},
    }
    try:
        template = read_pod(manifest)
    except FieldError as error:
        raise ValueError(f"group {name}: {error}") from None
    return replace(Role.like(template, name, group.minmember), later=True)


APPLICATION = PodJobKind(
    name="Application", read=_read, role_of=lambda pod: as_name(pod.annotations.get(TASK_GROUP, ""))
)
WITHOUT_GANGS = PodJobKind(name="GanglessApplication", read=lambda pods: Job(minimum=1))
