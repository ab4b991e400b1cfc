"""A pod's application, the queue that the placement rules give that, and its task groups as the roles of a job."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from moorage.core.api import (
    MOST_ROLES,
    NAMESPACE,
    Cause,
    Conduct,
    FieldError,
    Job,
    Lookup,
    Object,
    Pod,
    PodJobKind,
    Reading,
    Role,
    at_most,
    read_pod,
)
from moorage.integrations.shared.policies import PRIORITY_CLASS
from moorage.integrations.shared.schema import Count, Quantities, whole_number
from moorage.integrations.yunikorn import keys
from moorage.integrations.yunikorn.config import NAME, Config, ConfigSource
from moorage.integrations.yunikorn.identity import User, user_of
from moorage.integrations.yunikorn.keys import SCHEDULER, TASK_GROUP, TASK_GROUPS
from moorage.integrations.yunikorn.queues import accounts_of
from moorage.integrations.yunikorn.rules import Application, path_by

_ALLOW_PREEMPTION, _PARENT_QUEUE = f"{keys.PREFIX}allow-preemption", f"{keys.PREFIX}parentqueue"
_USUAL_TIMEOUT_SECONDS = 900
_DEEPEST = 30


def read(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, source: ConfigSource) -> Reading:
    """Read a YuniKorn pod. `owners` are the jobs that it descends from, the nearest first."""
    effective, user = source.read(lookup), user_of(pod, lookup)
    namespace = lookup.get(NAMESPACE, pod.namespace)
    parent = namespace.annotations.get(_PARENT_QUEUE, "") if namespace else ""
    asked = _key(pod, keys.QUEUE) or pod.labels.get(keys.LEGACY_QUEUE) or _of_owner(owners, keys.QUEUE)
    path, rejection = _placed(effective.config, user, asked, pod.namespace, parent)
    timed = effective.gangs and keys.TASK_GROUPS in pod.annotations
    # KubeRay's operator would have written task groups for it, and its job has the same minimums.
    own_gang = effective.gangs and not timed and _of_owner(owners, keys.RAY_GANG) not in ("", "false")
    kind = APPLICATION if effective.gangs else WITHOUT_GANGS
    return Reading(
        queue=keys.ours(path),
        obstacle=rejection,
        conduct=_conduct(effective.config, path, _parameters(pod, owners) if timed or own_gang else None),
        accounts=accounts_of(user, path, effective.config),
        job=None if own_gang else (kind.name, _identifier(pod, owners, unique=effective.unique_ids)),
        precedence=pod.priority,
        worth=int(not _allows_preemption(pod, lookup)),
    )


def _key(pod: Pod, key: str) -> str:
    return pod.labels.get(key) or pod.annotations.get(key, "")


def _parameters(pod: Pod, owners: Sequence[Object[Any]]) -> str:
    return next(filter(None, (each.annotations.get(keys.PARAMETERS) for each in (pod, *owners))), "")


def _of_owner(owners: Sequence[Object[Any]], label: str) -> str:
    return next(filter(None, (each.labels.get(label) for each in owners)), "")


def _identifier(pod: Pod, owners: Sequence[Object[Any]], *, unique: bool) -> str:
    given = _key(pod, keys.APP_ID) or pod.labels.get(keys.LEGACY_APP_ID) or pod.labels.get("spark-app-selector")
    made = f"{pod.namespace[:26]}-{pod.uid}" if unique else f"yunikorn-{pod.namespace}-autogen"
    return as_name(given or _of_owner(owners, keys.APP_ID) or made)


def _allows_preemption(pod: Pod, lookup: Lookup) -> bool:
    said = pod.annotations.get(_ALLOW_PREEMPTION)
    is_unsaid = said not in ("true", "false")
    if is_unsaid and pod.priority_class and (found := lookup.get(PRIORITY_CLASS, pod.priority_class)):
        said = found.annotations.get(_ALLOW_PREEMPTION)
    return said != "false"


@lru_cache(maxsize=4096)
def _placed(config: Config, user: User, asked: str, namespace: str, parent: str) -> tuple[str, Cause | None]:
    application = Application(user, asked, {"namespace": namespace, "namespace.parentqueue": parent})
    try:
        return _place(config, application), None
    except ValueError as error:
        return keys.ROOT, Cause("ApplicationRejected", str(error))


def _place(config: Config, application: Application) -> str:
    def is_leaf(path: str) -> bool | None:
        return config.entries[path].leaf if path in config.entries else None

    refusal, fallback = "", f"{keys.ROOT}.default"
    paths = (path_by(rule, application, is_leaf) for rule in config.rules)
    for path in filter(None, (*paths, fallback if fallback in config.entries else "")):
        if path.count(".") >= _DEEPEST or not all(map(NAME.fullmatch, path.split("."))):
            raise ValueError(f"{re.sub(r'[^ -~]', '?', path[:200])} is no name that a queue may have")
        nearest = next(config.ancestry(path))
        if nearest.leaf != (nearest.path == path):
            refusal = f"; {path} {'would be below a leaf' if nearest.leaf else 'is not a leaf'}"
        elif not nearest.admits(application.user):
            refusal = f"; {application.user.user} may not submit to {path}"
        else:
            return path
    asked = f", which asks for {application.queue[:200]}" if application.queue else ""
    raise ValueError(f"no placement rule gives a queue to this application{asked}{refusal}")


@lru_cache(maxsize=4096)
def _conduct(config: Config, path: str, parameters: str | None) -> Conduct:
    """Return an application's timeouts and order. `parameters` is None for one without task groups."""
    entry, given = config.entry(path), dict(each.partition("=")[::2] for each in (parameters or "").split())
    timeout = max(whole_number(given.get("placeholderTimeoutInSeconds"), 0), 0) or _USUAL_TIMEOUT_SECONDS
    return Conduct(
        evicts_after=entry.delay,
        release_after=math.inf,
        moves=0,
        by_priority=entry.by_priority,
        ties_by_priority=not entry.by_priority,
        by_minimum=False,
        own_priorities=True,
        gathers=None if parameters is None else timeout,
        fails=given.get("gangSchedulingStyle") == "Hard",
        failure_reason="ResourceReservationTimeout",
    )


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


def _read_task_groups(pods: Collection[Pod]) -> Job:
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
    decoded = msgspec.json.decode(text, type=list[dict[str, Any]])
    given = ({key.lower(): value for key, value in each.items()} for each in decoded)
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
    name="Application", read=_read_task_groups, role_of=lambda pod: as_name(pod.annotations.get(TASK_GROUP, ""))
)
WITHOUT_GANGS = PodJobKind(name="GanglessApplication", read=lambda pods: Job(minimum=1))
