"""The figures of Queues, and the figures and scheduling conditions of PodGroups."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from moorage.core.api import Cause, GroupInfo, Patch, View, cost_of, of_cluster, quantities, timestamp, total
from moorage.integrations.kai.groups import priority_and_preemptibility
from moorage.integrations.kai.keys import ours, theirs
from moorage.integrations.kai.objects import POD_GROUP, QUEUE, GroupStatus, PodGroup
from moorage.integrations.kai.pools import pool_in
from moorage.integrations.kai.queues import OVER_QUOTA
from moorage.integrations.kai.subgroups import GROUP

_REASONS = {"InvalidQueue": "QueueDoesNotExist", "OverLimit": "OverLimit", OVER_QUOTA: OVER_QUOTA}
_FIGURES = ("allocated", "allocatedNonPreemptible", "requested")
_LONGEST_MESSAGE = 1024


def statuses(view: View) -> Iterator[Patch]:
    for found in view.objects(POD_GROUP):
        group = view.group(GROUP, found.name, found.namespace)
        # While its binds are under way, a status would not last.
        settled = group.cause or all(pod.node or pod.finished or pod.gates for pod in group.pods)
        if (
            found.body
            and settled
            and (status := _status(found.body, pool_in(found.labels), group, view)) != _known(found.body.status)
        ):
            yield Patch(
                kind=POD_GROUP, name=found.name, namespace=found.namespace, uid=found.uid, body=status, status=True
            )
    queues = {queue.spec.name: queue for queue in view.queues()}
    for each in view.objects(QUEUE):
        queue = queues[ours(each.name)]
        allocated = queue.allocated
        requested = Counter(allocated) + Counter(of_cluster(queue.pending))
        figures = map(quantities, (allocated, of_cluster(queue.non_preemptible), requested))
        children = [theirs(child.spec.name) for child in queue.children]
        body = {"childQueues": children, **dict(zip(_FIGURES, figures, strict=True))}
        yield Patch(kind=QUEUE, name=each.name, uid=each.uid, body=body, status=True)


def _known(status: GroupStatus) -> dict[str, Any]:
    figures = {name: (status.resources_status or {}).get(name, {}) for name in _FIGURES}
    return {"resourcesStatus": figures, "schedulingConditions": list(status.scheduling_conditions or ())}


def _status(known: PodGroup, pool: str, group: GroupInfo, view: View) -> dict[str, Any]:
    live = [pod for pod in group.pods if not pod.finished]
    allocated = total(cost_of(pod) for pod in live if pod.node)
    non_preemptible = {} if priority_and_preemptibility(known.spec, view)[1] else allocated
    figures = map(quantities, (allocated, non_preemptible, total(map(cost_of, live))))
    conditions = [_condition(group.cause, known.status, pool, view.time)] if group.cause else []
    return {"resourcesStatus": dict(zip(_FIGURES, figures, strict=True)), "schedulingConditions": conditions}


def _condition(cause: Cause, known: GroupStatus, pool: str, now: float) -> dict[str, Any]:
    reason, message = _REASONS.get(cause.reason, "PodSchedulingErrors"), cause.message[:_LONGEST_MESSAGE]
    since = next((each.get("lastTransitionTime") for each in known.scheduling_conditions or ()), None)
    return {
        "type": "UnschedulableOnNodePool",
        "nodePool": pool,
        "status": "True",
        "reason": "Unschedulable",
        "message": message,
        "reasons": [{"reason": reason, "message": message}],
        "lastTransitionTime": since or timestamp(now, "seconds"),
    }
