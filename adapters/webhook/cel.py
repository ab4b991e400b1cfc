"""Builds CEL for the webhooks' matchConditions. An error in one refuses the request, so every field is read as
optional.
"""

import json
from collections.abc import Iterable

from moorage.core.model.meta import Path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import makers_of_parts


def at(root: str, path: Path, default: object) -> str:
    """CEL for the value at a path under `root`, or the default if it is absent."""
    steps = "".join(f".?{step}" if str(step).isidentifier() else f"[?{json.dumps(step)}]" for step in path)
    return f"{root}{steps}.orValue({json.dumps(default)})"


def labels(root: str) -> str:
    """CEL for the labels of `root`."""
    return at(root, ("metadata", "labels"), {})


def names_scheduler(names: Iterable[str]) -> str:
    """CEL for whether the pod names one of these schedulers."""
    return f"{at('object', ('spec', 'schedulerName'), '')} in {json.dumps(list(names))}"


def asks_for_a_device() -> str:
    """CEL for whether the pod has a claim or an extended resource, for which Kubernetes demands a limit."""
    limited = f"exists(c, {at('c', ('resources', 'limits'), {})}.exists(k, k.contains('/')))"
    in_containers = (f"{at('object', ('spec', field), [])}.{limited}" for field in ("containers", "initContainers"))
    return " || ".join([f"size({at('object', ('spec', 'resourceClaims'), [])}) > 0", *in_containers])


def may_come_to_name(names: Iterable[str], policy: Policy) -> str:
    """CEL for whether a pod names one of these schedulers, or may get the name from its operator's webhook.

    That webhook may run after ours, and the API server reinvokes only webhooks that it has already called.
    """
    keys = sorted(kind.label for kind in policy.job_kinds.values() if kind.webhook_names_scheduler and kind.label)
    later = f"request.operation == 'CREATE' && {json.dumps(keys)}.exists(k, k in {labels('object')})"
    return f"({names_scheduler(names)} || ({later}))" if keys else names_scheduler(names)


def has_controller(kinds: Iterable[str], *, among: bool = True) -> str:
    """CEL for whether the object has a controller whose kind's id is, or is not, among these."""
    kind = "(o.apiVersion.contains('/') ? o.kind + '.' + o.apiVersion.split('/')[0] : o.kind)"
    test = f"{'' if among else '!'}({kind} in {json.dumps(sorted(kinds))})"
    return f"{at('object', ('metadata', 'ownerReferences'), [])}.exists(o, o.?controller.orValue(false) && {test})"


def is_nobodys_part(policy: Policy, *, pods: bool) -> dict[str, str]:
    """The condition that no job made the object, so that an admitted job can make its parts in an outage."""
    return {"is-no-part-of-a-job": f"!{has_controller(makers_of_parts(policy, pods=pods))}"}


def belongs_to_a_job(policy: Policy) -> str:
    """CEL for whether a pod is part of a job, by its controller or by a label.

    The label is for pods whose owner is no job, such as a ReplicaSet or a Spark driver, or is set only later.
    """
    keys = json.dumps(sorted({kind.label for kind in policy.job_kinds.values() if kind.label}))
    return f"{has_controller(policy.job_kinds)} || {keys}.exists(k, k in {labels('object')})"


def for_kind(name: str, condition: str) -> str:
    """CEL that applies the condition to one kind, and is true for any other."""
    return f"object.kind != {json.dumps(name)} || ({condition})"
