"""Sends jobs to another system's scheduler name, and helps the plugins that prepare them for the real scheduler."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from moorage.core.api import Job, Mutator, Object, Resources, Role, Submission, Terms, get_path, set_path
from moorage.integrations.jobs import ray

LABELS, ANNOTATIONS = ("metadata", "labels"), ("metadata", "annotations")
_LONGEST_LABEL = 63


def gang_of(job: Job, minimum: int | None, scheduler: str) -> list[tuple[Role, int]]:
    """List the roles that the scheduler must place together, each with its number of pods."""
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
    """Return the name that the other scheduler knows a role by. Ray's roles go by KubeRay's names."""
    if source.kind.endswith(".ray.io"):
        return role.labels.get(ray.GROUP, f"{role.name}group")
    return role.name


def first_of(keys: Iterable[str], *places: Mapping[str, str]) -> str:
    return next((value for key in keys for place in places if (value := place.get(key))), "")


def set_missing(pod: dict[str, Any], where: tuple[str, ...], values: Mapping[str, str]) -> None:
    """Set those of the values that are not empty, and that the pod lacks."""
    for key, value in values.items():
        if value and not get_path(pod, (*where, key)):
            set_path(pod, (*where, key), value)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:10]


def with_digest(stem: str, *facts: object) -> str:
    """Return a name that differs where the facts do, and is short enough for a label."""
    suffix = digest(*facts)
    return f"{stem[: _LONGEST_LABEL - len(suffix) - 1].rstrip('-.')}-{suffix}".lstrip("-")


RAY_SCHEDULER = "ray.io/scheduler-name"


def routing_mutators(scheduler: str, labels: tuple[str, ...], tier: int) -> list[Mutator]:
    """Return the mutators that give a job with one of these labels this scheduler name, whoever answers to it.

    A template that names a scheduler keeps it, so the lowest tier wins. Moorage's own label has tier 4.
    """
    by_label = [Mutator(partial(_send, scheduler=scheduler), label=label, tier=tier) for label in labels]
    return [*by_label, Mutator(partial(_send_if_named, scheduler=scheduler), label=RAY_SCHEDULER, tier=5)]


def _send(submission: Submission, scheduler: str) -> None:
    submission.name_scheduler(scheduler)


def _send_if_named(submission: Submission, scheduler: str) -> None:
    if get_path(submission.manifest, ("metadata", "labels", RAY_SCHEDULER)) == scheduler:
        submission.name_scheduler(scheduler)
