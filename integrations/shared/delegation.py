"""What the plugins that prepare jobs for another scheduler share."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from moorage.core.api import Job, Object, Resources, Role, Terms, get_path, set_path
from moorage.integrations.jobs import ray

LABELS, ANNOTATIONS = ("metadata", "labels"), ("metadata", "annotations")
_LONGEST_LABEL = 63


def gang_of(job: Job, minimum: int | None, scheduler: str) -> list[tuple[Role, int]]:
    """List the roles that the scheduler must find room for together, each with its number of pods."""
    roles = [role for role in job.roles if role.template.scheduler == scheduler and not role.after]
    counts = {role.name: min(role.minimum, role.left) for role in roles}
    lacking = ((job.minimum if minimum is None else minimum) or 0) - sum(counts.values())
    # Where the job only says how many in all, the pods that come first make up the number.
    for role in sorted(roles, key=lambda role: role.later):
        more = max(min(lacking, role.left - counts[role.name]), 0)
        counts[role.name], lacking = counts[role.name] + more, lacking - more
    return [(role, counts[role.name]) for role in roles if counts[role.name]]


def requests_of(role: Role, terms: Terms) -> Resources:
    return terms.sizes.get(role.name, role.template.requests)


def roles_of(source: Object[Any]) -> tuple[Role, ...]:
    return source.job.roles if source.job else ()


def task_name(source: Object[Any], role: Role) -> str:
    """Ray's roles go by KubeRay's names for them."""
    if source.kind.endswith(".ray.io"):
        return role.labels.get(ray.GROUP, f"{role.name}group")
    return role.name


def first_of(keys: Iterable[str], *places: Mapping[str, str]) -> str:
    return next((value for key in keys for place in places if (value := place.get(key))), "")


def give(pod: dict[str, Any], where: tuple[str, ...], values: Mapping[str, str]) -> None:
    """Set those that are not empty, and that the pod lacks."""
    for key, value in values.items():
        if value and not get_path(pod, (*where, key)):
            set_path(pod, (*where, key), value)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:10]


def with_digest(stem: str, *facts: object) -> str:
    """Return a name that differs where the facts do, and is short enough for a label."""
    suffix = digest(*facts)
    return f"{stem[: _LONGEST_LABEL - len(suffix) - 1].rstrip('-.')}-{suffix}".lstrip("-")
