"""A pod's application, and the queue that the placement rules give that."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from moorage.core.api import NAMESPACE, Cause, Conduct, Lookup, Object, Pod, Reading
from moorage.integrations.shared.priorities import PRIORITY_CLASS
from moorage.integrations.shared.schema import whole_number
from moorage.integrations.yunikorn import keys
from moorage.integrations.yunikorn.config import NAME, Config
from moorage.integrations.yunikorn.identity import User, user_of
from moorage.integrations.yunikorn.limits import accounts_of
from moorage.integrations.yunikorn.rules import Applicant, path_by
from moorage.integrations.yunikorn.source import Source
from moorage.integrations.yunikorn.task_groups import APPLICATION, WITHOUT_GANGS, as_name

_ALLOW_PREEMPTION, _PARENT_QUEUE = f"{keys.PREFIX}allow-preemption", f"{keys.PREFIX}parentqueue"
_USUAL_TIMEOUT_SECONDS = 900
_DEEPEST = 30


def read(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, source: Source) -> Reading:
    in_force, user = source.read(lookup), user_of(pod, lookup)
    namespace = lookup.get(NAMESPACE, pod.namespace)
    parent = namespace.annotations.get(_PARENT_QUEUE, "") if namespace else ""
    asked = _key(pod, keys.QUEUE) or pod.labels.get(keys.LEGACY_QUEUE) or _of_owner(owners, keys.QUEUE)
    path, rejection = _placed(in_force.config, user, asked, pod.namespace, parent)
    timed = in_force.gangs and keys.TASK_GROUPS in pod.annotations
    # KubeRay's operator would have written task groups for it, and its job has the same minimums.
    own_gang = in_force.gangs and not timed and _of_owner(owners, keys.RAY_GANG) not in ("", "false")
    return Reading(
        queue=keys.ours(path),
        obstacle=rejection,
        conduct=_conduct(in_force.config, path, _parameters(pod, owners) if timed or own_gang else None),
        accounts=accounts_of(user, path, in_force.config),
        job=None
        if own_gang
        else (
            (APPLICATION if in_force.gangs else WITHOUT_GANGS).name,
            _identifier(pod, owners, unique=in_force.unique_ids),
        ),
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
    if (
        said not in ("true", "false")
        and pod.priority_class
        and (found := lookup.get(PRIORITY_CLASS, pod.priority_class))
    ):
        said = found.annotations.get(_ALLOW_PREEMPTION)
    return said != "false"


@lru_cache(maxsize=4096)
def _placed(config: Config, user: User, asked: str, namespace: str, parent: str) -> tuple[str, Cause | None]:
    applicant = Applicant(user, asked, {"namespace": namespace, "namespace.parentqueue": parent})
    try:
        return _place(config, applicant), None
    except ValueError as error:
        return keys.ROOT, Cause("ApplicationRejected", str(error))


def _place(config: Config, applicant: Applicant) -> str:
    def is_leaf(path: str) -> bool | None:
        return config.sites[path].leaf if path in config.sites else None

    refusal, fallback = "", f"{keys.ROOT}.default"
    paths = (path_by(rule, applicant, is_leaf) for rule in config.rules)
    for path in filter(None, (*paths, fallback if fallback in config.sites else "")):
        if path.count(".") >= _DEEPEST or not all(map(NAME.fullmatch, path.split("."))):
            raise ValueError(f"{re.sub(r'[^ -~]', '?', path[:200])} is no name that a queue may have")
        nearest = next(config.line(path))
        if nearest.leaf != (nearest.path == path):
            refusal = f"; {path} {'would be below a leaf' if nearest.leaf else 'is not a leaf'}"
        elif not nearest.admits(applicant.user):
            refusal = f"; {applicant.user.user} may not submit to {path}"
        else:
            return path
    asked = f", which asks for {applicant.queue[:200]}" if applicant.queue else ""
    raise ValueError(f"no placement rule gives a queue to this application{asked}{refusal}")


@lru_cache(maxsize=4096)
def _conduct(config: Config, path: str, parameters: str | None) -> Conduct:
    """`parameters` is None for an application without task groups."""
    site, given = config.site(path), dict(each.partition("=")[::2] for each in (parameters or "").split())
    timeout = max(whole_number(given.get("placeholderTimeoutInSeconds"), 0), 0) or _USUAL_TIMEOUT_SECONDS
    return Conduct(
        evicts_after=site.delay,
        release_after=math.inf,
        moves=0,
        by_priority=site.by_priority,
        by_minimum=False,
        own_priorities=True,
        gathers=None if parameters is None else timeout,
        fails=given.get("gangSchedulingStyle") == "Hard",
        failure_reason="ResourceReservationTimeout",
    )
