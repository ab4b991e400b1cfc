"""Pieces of match conditions. One that fails refuses the request, so none may read a field that could be absent."""

import json
from collections.abc import Iterable

from moorage.core.model.meta import Path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import makers_of_parts


def at(root: str, path: Path, default: object) -> str:
    steps = "".join(f".?{step}" if str(step).isidentifier() else f"[?{json.dumps(step)}]" for step in path)
    return f"{root}{steps}.orValue({json.dumps(default)})"


def labels(root: str) -> str:
    return at(root, ("metadata", "labels"), {})


def names_scheduler(names: Iterable[str]) -> str:
    return f"{at('object', ('spec', 'schedulerName'), '')} in {json.dumps(list(names))}"


def may_come_to_name(names: Iterable[str], policy: Policy) -> str:
    """Say whether a pod names one of these schedulers, or may be given the name by its operator's webhook.

    That one may run after ours, and the API server calls again only the webhooks that it has called once.
    """
    keys = sorted(kind.label for kind in policy.job_kinds.values() if kind.webhook_names_scheduler and kind.label)
    later = f"request.operation == 'CREATE' && {json.dumps(keys)}.exists(k, k in {labels('object')})"
    return f"({names_scheduler(names)} || ({later}))" if keys else names_scheduler(names)


def has_controller(kinds: Iterable[str], *, among: bool = True) -> str:
    """Say whether it has a controller whose kind's id is, or is not, among these."""
    kind = "(o.apiVersion.contains('/') ? o.kind + '.' + o.apiVersion.split('/')[0] : o.kind)"
    test = f"{'' if among else '!'}({kind} in {json.dumps(sorted(kinds))})"
    return f"{at('object', ('metadata', 'ownerReferences'), [])}.exists(o, o.?controller.orValue(false) && {test})"


def is_nobodys_part(policy: Policy, *, pods: bool) -> dict[str, str]:
    """An admitted job can then still make its pods and its jobs."""
    return {"is-no-part-of-a-job": f"!{has_controller(makers_of_parts(policy, pods=pods))}"}


def belongs_to_a_job(policy: Policy) -> str:
    """A label tells where the owner is no job, as a ReplicaSet or a Spark driver, or is named only later."""
    keys = json.dumps(sorted({kind.label for kind in policy.job_kinds.values() if kind.label}))
    return f"{has_controller(policy.job_kinds)} || {keys}.exists(k, k in {labels('object')})"


def for_kind(name: str, condition: str) -> str:
    """It holds for any other kind."""
    return f"object.kind != {json.dumps(name)} || ({condition})"
