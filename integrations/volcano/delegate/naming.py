"""The name of the PodGroup that we keep for a job."""

from typing import Any

from moorage.core.api import Kind, Lookup, Object
from moorage.integrations.jobs import kubeflow, ray
from moorage.integrations.shared.delegation import roles_of, with_digest
from moorage.integrations.volcano.keys import SCHEDULER

POD_GROUP: Kind[None] = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", optional=True)

_LONGEST_NAME = 253
_KUBEFLOW = {each.kind.id: each.kind for each in kubeflow.KINDS}
_RAY = {each.kind.id: each.kind for each in ray.KINDS if not each.apart}


def usual_name(source: Object[Any]) -> str:
    """Return the one that the job's operator would give, so that whoever comes second finds the other's group."""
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
