"""The conditions of Kubernetes' own PodGroups. One with no pod of ours is another scheduler's, and is left alone."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from moorage.core.api import GroupInfo, Object, Patch, View, timestamp
from moorage.integrations.jobs.pod_groups import GROUP, POD_GROUP, V1ALPHA2, PodGroup

_DISRUPTED, _PREEMPTED = "DisruptionTarget", "PreemptionByScheduler"
_LONGEST_MESSAGE = 1024
# Its type, status, reason and message.
_Condition = tuple[str, str, str, str]


def statuses(view: View) -> Iterator[Patch]:
    if not (groups := view.objects(POD_GROUP)):
        return
    victims = {each.uid for hold in view.holds() if hold.purpose == "Preemption" for each in hold.awaits}
    for found in groups:
        if found.body is None or not (group := view.group(GROUP, found.name, found.namespace)).pods:
            continue
        known = {each.get("type"): each for each in found.body.status.conditions}
        conditions = dict(known)
        for type_, status, reason, message in _wanted(found, group, victims):
            former = known.get(type_, {})
            since = former.get("lastTransitionTime") if former.get("status") == status else None
            fields = {"type": type_, "status": status, "reason": reason, "message": message[:_LONGEST_MESSAGE]}
            conditions[type_] = former | fields | {"lastTransitionTime": since or timestamp(view.time, "seconds")}
        if conditions != known:
            yield _patch(found, list(conditions.values()))


def _wanted(found: Object[PodGroup], group: GroupInfo, victims: Collection[str]) -> Iterator[_Condition]:
    assert found.body is not None
    scheduled = "PodGroupScheduled" if found.api_version == V1ALPHA2 else "PodGroupInitiallyScheduled"
    known = found.body.status.conditions
    true = {each.get("type"): each.get("reason") for each in known if each.get("status") == "True"}
    placed = [pod for pod in group.pods if pod.node and not pod.finished]
    staying = sum(not (pod.terminating or pod.uid in victims) for pod in placed)
    is_whole = staying + sum(pod.succeeded for pod in group.pods) >= found.body.spec.scheduling_policy.minimum
    # It tells only of the first start, and so never turns false again.
    if scheduled not in true:
        if is_whole:
            yield scheduled, "True", "Scheduled", "its minimum of pods has been bound"
        elif group.cause:
            yield scheduled, "False", "Unschedulable", group.cause.message
    if not staying and any(pod.uid in victims for pod in placed):
        yield _DISRUPTED, "True", _PREEMPTED, "its pods are evicted to make room for another workload"
    elif staying and is_whole and true.get(_DISRUPTED) == _PREEMPTED:
        yield _DISRUPTED, "False", "Scheduled", "it has started again"


def _patch(found: Object[PodGroup], conditions: list[dict[str, Any]]) -> Patch:
    return Patch(
        kind=dataclasses.replace(POD_GROUP, api_version=found.api_version or POD_GROUP.api_version),
        name=found.name,
        namespace=found.namespace,
        uid=found.uid,
        body={"conditions": conditions},
        status=True,
        partial=True,
    )
