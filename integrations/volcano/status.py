"""The phases and conditions of PodGroups, and the state and figures of Queues."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from moorage.core.api import GroupInfo, Object, Patch, View, quantities, timestamp
from moorage.integrations.volcano.groups import GROUP, queue_of
from moorage.integrations.volcano.keys import QUEUE_GATE, ours
from moorage.integrations.volcano.objects import POD_GROUP, QUEUE, Condition, GroupStatus, PodGroup

_PHASES = ("Pending", "Inqueue", "Running", "Unknown", "Completed")
_LONGEST_MESSAGE = 1024


def statuses(view: View) -> Iterator[Patch]:
    patches, phases = [], defaultdict[str, Counter[str]](Counter)
    for found in view.objects(POD_GROUP):
        if found.body is None:
            continue
        status = _status(found.body, view.group(GROUP, found.name, found.namespace), view.time)
        phases[queue_of(found.body.spec.queue, found.namespace, view)][status.phase] += 1
        if status != found.body.status:
            patches.append((status.phase != "Inqueue", _patch(found, status)))
    # An operator may be waiting for these to create its pods.
    yield from (patch for _, patch in sorted(patches, key=lambda pair: pair[0]))
    queues = {queue.spec.name: queue for queue in view.queues()}
    for each in view.objects(QUEUE):
        counts, state = phases[name := ours(each.name)], each.body.status.state if each.body else ""
        body: dict[str, Any] = {phase.lower(): counts[phase] for phase in _PHASES}
        body["allocated"] = quantities(queues[name].allocated if name in queues else {})
        if each.body and (not state or (state == "Closing" and not counts)):
            body["state"] = "Closed" if state else "Open"
        yield Patch(kind=QUEUE, name=each.name, uid=each.uid, body=body, status=True, partial=bool(state))


def _status(known: PodGroup, group: GroupInfo, now: float) -> GroupStatus:
    least, pods = max(known.spec.min_member, 1), group.pods
    placed = [pod for pod in pods if pod.node or pod.finished]
    running, succeeded = sum(not pod.finished for pod in placed), sum(pod.succeeded for pod in placed)
    if len(placed) >= least:
        phase = "Running" if any(not pod.finished for pod in pods) else "Completed"
    elif len(pods) >= least and group.cause is None and any(not (pod.node or pod.gates) for pod in pods):
        # Its binds are under way, and must not have to share the API server with a status that will not last.
        return known.status
    elif not pods and known.status.phase == "Completed":
        return known.status
    else:
        phase = "Unknown" if running and group.cause else "Inqueue" if group.enqueued else "Pending"
    condition = None
    if len(placed) >= least:
        condition = Condition("Scheduled", "True", "tasks in gang are ready to be scheduled")
    elif any(QUEUE_GATE in pod.gates for pod in pods):
        message = f"the scheduling gate {QUEUE_GATE} is not implemented, so nothing lifts it"
        condition = Condition("Unschedulable", "True", "NotImplemented", message)
    elif group.cause:
        message = f"{least - len(placed)}/{len(pods)} tasks in gang unschedulable: {group.cause.message}"
        condition = Condition("Unschedulable", "True", "NotEnoughResources", message[:_LONGEST_MESSAGE])
    conditions = (_dated(condition, known.status, now),) if condition else None
    return GroupStatus(phase, running, succeeded, len(placed) - running - succeeded, conditions)


def _dated(condition: Condition, known: GroupStatus, now: float) -> Condition:
    since = (each.last_transition_time for each in known.conditions or () if each.type == condition.type)
    return msgspec.structs.replace(condition, last_transition_time=next(since, None) or timestamp(now, "seconds"))


def _patch(found: Object[PodGroup], status: GroupStatus) -> Patch:
    """A PodGroup has no subresource for its status."""
    fields = msgspec.to_builtins(msgspec.structs.asdict(status))
    return Patch(kind=POD_GROUP, name=found.name, namespace=found.namespace, uid=found.uid, body={"status": fields})
