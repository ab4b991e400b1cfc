"""What `kubectl get labs,experiments` shows. Each is a pure function of the state; Moorage sends what has changed."""

from collections.abc import Iterator
from typing import Any

from moorage.core.api import GPU, GroupInfo, Kind, Object, Patch, View, format_amount
from moorage_labshare.objects import EXPERIMENT, LAB
from moorage_labshare.translation import GPUS, queue_name


def of_labs(view: View) -> Iterator[Patch]:
    queues = {queue.spec.name: queue for queue in view.queues()}
    for lab in view.objects(LAB):
        queue = queues[queue_name(lab.name)]
        used = format_amount(GPU, queue.usage.get(GPUS, 0))
        figures = {"usedGpus": used, "running": queue.running, "waiting": queue.waiting}
        yield status_patch(LAB, lab, figures | ({"message": queue.problem} if queue.problem else {}))


def of_experiments(view: View) -> Iterator[Patch]:
    for experiment in view.objects(EXPERIMENT):
        group = view.group(EXPERIMENT.name, experiment.name, experiment.namespace)
        invalid = {"phase": "Invalid", "message": experiment.problem}
        yield status_patch(EXPERIMENT, experiment, invalid if experiment.problem else progress(group))


def progress(group: GroupInfo) -> dict[str, Any]:
    if nodes := sorted({pod.node for pod in group.pods if pod.node and not pod.finished}):
        return {"phase": "Running", "nodes": nodes}
    if group.pods and all(pod.finished for pod in group.pods):
        return {"phase": "Succeeded" if all(pod.succeeded for pod in group.pods) else "Failed"}
    return {"phase": "Waiting"} | ({"message": group.cause.message} if group.cause else {})


def status_patch(kind: Kind[Any], found: Object[Any], status: dict[str, Any]) -> Patch:
    return Patch(kind=kind, name=found.name, namespace=found.namespace, uid=found.uid, body=status, status=True)
