"""Kueue's pending-workloads API: what waits in a ClusterQueue or a LocalQueue, and in which order."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from moorage.core.api import ApiRequest, JobInfo, Phase, Subresource, View, timestamp
from moorage.integrations.kueue.keys import GROUP, ours
from moorage.integrations.kueue.objects import CLUSTER_QUEUE, LOCAL_QUEUE, WORKLOAD
from moorage.integrations.kueue.terms import ADMISSION_GATED, workload_name

_DEFAULT_LIMIT, _HIGHEST_LIMIT = 1000, 100_000


def is_pending(job: JobInfo) -> bool:
    """Say whether Kueue would have it in its ClusterQueue: it waits, has no gate, and is not stopped."""
    causes = filter(None, (job.terms.halt, job.terms.obstacle))
    return job.phase is Phase.WAITING and not any(
        each.reason in ("Deactivated", "LocalQueueStopped", ADMISSION_GATED) for each in causes
    )


def _of_cluster_queue(request: ApiRequest) -> dict[str, Any] | None:
    if request.view.get(CLUSTER_QUEUE, request.name) is None:
        return None
    return _page(list(_in_order(request, request.name)), request)


def _of_local_queue(request: ApiRequest) -> dict[str, Any] | None:
    """List only its own workloads. All that they tell of other namespaces is how many are ahead."""
    local = request.view.get(LOCAL_QUEUE, request.name, request.namespace)
    if local is None or local.body is None:
        return None
    own = [
        (job, ahead, own_ahead)
        for job, ahead, own_ahead in _in_order(request, str(local.body.spec.get("clusterQueue")))
        if job.terms.tenant == local.key
    ]
    return _page(own, request)


def _in_order(request: ApiRequest, cluster_queue: str) -> Iterator[tuple[JobInfo, int, int]]:
    """Yield each pending job with its positions in the ClusterQueue and in its LocalQueue, from 0."""
    ahead, queue = Counter[str](), ours(cluster_queue)
    for position, job in enumerate(each for each in request.waiting if each.terms.queue == queue and is_pending(each)):
        yield job, position, ahead[job.terms.tenant]
        ahead[job.terms.tenant] += 1


def _page(entries: list[tuple[JobInfo, int, int]], request: ApiRequest) -> dict[str, Any]:
    offset, limit = _number(request, "offset"), min(_number(request, "limit") or _DEFAULT_LIMIT, _HIGHEST_LIMIT)
    return {"metadata": {}, "items": [_item(*entry, request.view) for entry in entries[offset : offset + limit]]}


def _number(request: ApiRequest, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", given := request.query.get(name) or "0"):
        raise ValueError(f"{name} must be a whole number that is not negative")
    return int(given)


def _item(job: JobInfo, in_cluster_queue: int, in_local_queue: int, view: View) -> dict[str, Any]:
    name, namespace = workload_name(job.source), job.source.namespace
    owners = [
        {"apiVersion": each.api_version, "kind": each.kind, "name": each.name, "uid": each.uid}
        for each in job.source.owners
    ]
    created = timestamp((view.get(WORKLOAD, name, namespace) or job.source).created, "seconds")
    return {
        "metadata": {"name": name, "namespace": namespace, "creationTimestamp": created, "ownerReferences": owners},
        "priority": job.terms.priority or 0,
        "localQueueName": job.terms.tenant.partition("/")[2],
        "positionInClusterQueue": in_cluster_queue,
        "positionInLocalQueue": in_local_queue,
    }


SUBRESOURCES = [
    Subresource(
        api_version=f"visibility.{GROUP}/{version}",
        resource=kind.plural,
        name="pendingworkloads",
        kind="PendingWorkloadsSummary",
        namespaced=kind.namespaced,
        answer=answer,
    )
    for version in ("v1beta1", "v1beta2")
    for kind, answer in ((CLUSTER_QUEUE, _of_cluster_queue), (LOCAL_QUEUE, _of_local_queue))
]
