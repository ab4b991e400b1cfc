"""The webhooks that close those ways round a queue which only admission can, and the CEL that picks their requests.

Whoever could do the same anyway, by binding pods or editing ResourceQuotas, is not held to them.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.adapters.webhook import cel
from moorage.adapters.webhook.pod_mutation import ListObjects
from moorage.core.errors import FieldError
from moorage.core.framework.queueing import QueueSource
from moorage.core.framework.queues import Queue
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import Kind
from moorage.core.model.start_terms import MAX_GRACE_SECONDS
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import refuse_on_error

NODE_NAME, GRACE, PRIORITY = (f"{name}.guard.moorage.dev" for name in ("node-name", "grace", "priority-class"))

_REQUIRED = ("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
_NODE_TERMS = (*_REQUIRED, "nodeSelectorTerms")
_OWN_GRACE = ("spec", "terminationGracePeriodSeconds")
_EVICTION_GRACE = ("deleteOptions", "gracePeriodSeconds")
_CLASS = ("metadata", "annotations", "moorage.dev/priority-class")
_MAY = "authorizer.group('').{}.namespace(request.namespace).check('{}').allowed()"
_MAY_BIND = _MAY.format("resource('pods').subresource('binding')", "create")
_MAY_EDIT_QUOTAS = _MAY.format("resource('resourcequotas')", "update")


def node_name_condition(policy: Policy) -> str:
    """Return CEL for a new pod of ours that names its node. A kubelet's mirror of a static pod must keep that."""
    names_node = f"{cel.at('object', ('spec', 'nodeName'), '')} != ''"
    by_kubelet = "'system:nodes' in request.userInfo.?groups.orValue([])"
    return f"{names_node} && {cel.names_scheduler(policy.record.scheduler_names)} && !({by_kubelet}) && !{_MAY_BIND}"


def pin_to_node(pod: dict[str, Any]) -> list[str]:
    """Turn `spec.nodeName` into a node affinity, as a DaemonSet does, so that the pod waits for quota."""
    if not (node := get_path(pod, ("spec", "nodeName"))):
        return []
    terms = get_path(pod, _NODE_TERMS) or [{}]
    if not (isinstance(terms, list) and all(isinstance(term, dict) for term in terms)):
        raise FieldError(".".join(_NODE_TERMS), "expected a list of terms")
    pin = {"key": "metadata.name", "operator": "In", "values": [node]}
    set_path(pod, _NODE_TERMS, [term | {"matchFields": [*(term.get("matchFields") or ()), pin]} for term in terms])
    del pod["spec"]["nodeName"]
    return [f"spec.nodeName became a node affinity: the pod goes to {node} once its queue and that node have room"]


def grace_condition(policy: Policy) -> str:
    """Return CEL for a new pod, a deletion or an eviction that asks for more grace than a queue gives by default."""
    names = json.dumps(list(policy.record.scheduler_names))
    deleted = f"{cel.at('oldObject', ('spec', 'schedulerName'), '')} in {names}"
    deleted += f" && {cel.at('request', ('options', 'gracePeriodSeconds'), 0)} > {MAX_GRACE_SECONDS}"
    created = cel.names_scheduler(policy.record.scheduler_names)
    created += f" && {cel.at('object', _OWN_GRACE, 0)} > {MAX_GRACE_SECONDS}"
    evicted = f"{cel.at('object', _EVICTION_GRACE, 0)} > {MAX_GRACE_SECONDS}"
    return f"(request.operation == 'DELETE' ? ({deleted}) : (({created}) || {evicted})) && !{_MAY_BIND}"


async def longest_grace(
    pod: Manifest, namespace: str, labels: Mapping[str, str], policy: Policy, list_objects: ListObjects
) -> int | None:
    """Return the most grace that any queue open to this pod gives, or None if no guarantee could wait for the pod.

    Its own queue may come from an owner, and its labels can still be edited, so any open one counts.
    """
    scheduler = get_path(pod, ("spec", "schedulerName"))
    if scheduler not in policy.record.scheduler_names or scheduler in policy.readers:
        return None
    queues: list[Queue] = []
    for plugin, source in policy.queues:
        if isinstance(source, QueueSource):
            found = await list_objects(source.kind)
            with refuse_on_error(plugin):
                declared = [each for one in found.values() for each in source.translate(one)]
            queues += [each for each in declared if isinstance(each, Queue) and not (each.apart or each.admission)]
    if not any(queue.guarantee for queue in queues):
        return None
    own = (queue.max_grace or 0 for queue in queues if queue.takes_work_from(namespace, labels))
    return max([MAX_GRACE_SECONDS, *own])


def cap_grace(manifest: dict[str, Any], most: int) -> list[str]:
    """Shorten the grace period of a new pod, or of an Eviction. A kubelet keeps to the first one that it is told."""
    path = _EVICTION_GRACE if manifest["kind"] == "Eviction" else _OWN_GRACE
    if not isinstance(asked := get_path(manifest, path), int) or asked <= most:
        return []
    set_path(manifest, path, most)
    return [f"{'.'.join(path)} was cut to {most}, the longest maxGracePeriod of this namespace's queues"]


def check_deletion(pod: Manifest, asked: int, most: int) -> None:
    """Refuse a deletion that lengthens the pod's grace period beyond `most`. A webhook cannot change its options."""
    if asked > (most := max(most, get_path(pod, _OWN_GRACE) or 0)):
        raise FieldError("gracePeriodSeconds", f"it may be at most {most}, by the maxGracePeriod of this pod's queues")


class _Scope(msgspec.Struct, frozen=True, rename="camel"):
    scope_name: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    def selects(self, priority_class: str) -> bool:
        if self.operator in ("In", "NotIn"):
            return (priority_class in self.values) == (self.operator == "In")
        return self.operator == "Exists"


class _ScopeSelector(msgspec.Struct, frozen=True, rename="camel"):
    match_expressions: tuple[_Scope, ...] = ()


class _QuotaSpec(msgspec.Struct, frozen=True, rename="camel"):
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = _ScopeSelector()

    def rations(self, priority_class: str) -> bool:
        own = [each for each in self.scope_selector.match_expressions if each.scope_name == "PriorityClass"]
        return bool(own or "PriorityClass" in self.scopes) and all(each.selects(priority_class) for each in own)


class _Quota(msgspec.Struct, frozen=True):
    spec: _QuotaSpec = _QuotaSpec()


_RESOURCE_QUOTA = Kind("v1", "ResourceQuota", "resourcequotas", schema=_Quota)


def priority_condition() -> str:
    """Return CEL for a job that is given a priority class by annotation, or another one than it had."""
    new, old = (cel.at(root, _CLASS, "") for root in ("object", "oldObject"))
    return f"{new} != '' && (oldObject == null || {old} != {new}) && !{_MAY_EDIT_QUOTAS}"


async def check_priority_class(job: Manifest, namespace: str, list_objects: ListObjects) -> None:
    """Refuse a class that a ResourceQuota rations. That counts only pods which name the class, and these do not."""
    if not (isinstance(name := get_path(job, _CLASS), str) and (name := name.strip())):
        return
    for _, quota in sorted((await list_objects(_RESOURCE_QUOTA)).items()):
        if quota.namespace == namespace and quota.body and quota.body.spec.rations(name):
            advice = "Name it as the pods' priorityClassName, where the quota counts it"
            raise FieldError(".".join(_CLASS), f"ResourceQuota {quota.name} limits the PriorityClass {name}. {advice}")
