"""What `kubectl get queues,pools` shows."""

from collections.abc import Iterator
from typing import Any

from moorage.core.api import CLUSTER, Amounts, Patch, QueueInfo, View, format_amount
from moorage.plugins.queues.objects import POOL, QUEUE


def statuses(view: View) -> Iterator[Patch]:
    for queue in view.queues():
        if found := view.get(QUEUE, queue.spec.name):
            yield Patch(kind=QUEUE, name=found.name, uid=found.uid, body=_status(queue), status=True)
    for pool in view.pools():
        if declared := view.get(POOL, pool.name):
            status = {"state": "Invalid", "message": pool.problem} if pool.problem else {"state": "Ready"}
            yield Patch(kind=POOL, name=pool.name, uid=declared.uid, body=status, status=True)


def _status(queue: QueueInfo) -> dict[str, Any]:
    figures = {"allocated": queue.usage, "pending": queue.pending, "fairShare": queue.fair_share()}
    states = {each.spec.state for each in queue.path}
    status: dict[str, Any] = {
        "state": "Invalid"
        if queue.problem
        else next((each for each in ("Closed", "Draining") if each in states), "Open"),
        "running": queue.running,
        "waiting": queue.waiting,
        **_of_pool(figures, CLUSTER),
    }
    pools = {pool for amounts in (queue.usage, queue.pending, queue.guarantee, queue.spec.limit) for pool, _ in amounts}
    if pools := pools - {CLUSTER}:
        status["pools"] = {pool: _of_pool(figures, pool) for pool in sorted(pools)}
    return status | {"message": queue.problem} if queue.problem else status


def _of_pool(figures: dict[str, Amounts], wanted: str) -> dict[str, dict[str, str]]:
    return {
        name: {
            resource: format_amount(resource, amount)
            for (pool, resource), amount in sorted(amounts.items())
            if pool == wanted and resource != "pods"
        }
        for name, amounts in figures.items()
    }
