"""Writes the status of Queues, Pools and Reservations, and the finalizer that keeps those that are in use."""

from collections.abc import Iterator
from typing import Any

from moorage.core.api import (
    CLUSTER,
    FINALIZERS,
    HOUR_UNITS,
    IN_USE,
    WEBHOOKS,
    Amounts,
    Kind,
    Object,
    Patch,
    QueueInfo,
    View,
    format_amount,
)
from moorage.plugins.queues.objects import POOL, QUEUE, RESERVATION

_UNVERIFIED = "users name themselves in moorage.dev/user, since Moorage's webhooks are not installed"
_MOST_NAMED = 5


def statuses(view: View) -> Iterator[Patch]:
    queues_of_pool: dict[str, list[str]] = {}
    for queue in view.queues():
        if found := view.get(QUEUE, name := queue.spec.name):
            shard = queue.spec.shard or ""
            yield Patch(kind=QUEUE, name=name, uid=found.uid, body=_status(queue, view), status=True, shard=shard)
            yield from _finalizer(QUEUE, found, shard, in_use=bool(queue.running or queue.waiting or queue.children))
            for named in {pool for pool, _ in (*queue.spec.guarantee, *queue.spec.limit, *queue.spec.lending)}:
                queues_of_pool.setdefault(named, []).append(name)
    for pool in view.pools():
        if declared := view.get(POOL, pool.name):
            status = {"state": "Invalid", "message": pool.problem} if pool.problem else {"state": "Ready"}
            if (users := queues_of_pool.get(pool.name)) and declared.terminating:
                status["message"] = (
                    f"it is deleted once no queue names it, as {', '.join(users[:_MOST_NAMED])} still do"
                )
            yield Patch(kind=POOL, name=pool.name, uid=declared.uid, body=status, status=True)
            yield from _finalizer(POOL, declared, "", in_use=bool(users))
    for each in view.objects(RESERVATION):
        yield Patch(kind=RESERVATION, name=each.name, uid=each.uid, body=_of_reservation(each, view), status=True)


def _finalizer(kind: Kind[Any], found: Object[Any], shard: str, *, in_use: bool) -> Iterator[Patch]:
    present = found.extra.get(FINALIZERS) or []
    if in_use != (IN_USE in present) and not (in_use and found.terminating):
        finalizers = [*present, IN_USE] if in_use else [each for each in present if each != IN_USE]
        yield Patch(
            kind=kind, name=found.name, uid=found.uid, body={"metadata": {"finalizers": finalizers}}, shard=shard
        )


def _status(queue: QueueInfo, view: View) -> dict[str, Any]:
    figures = {"allocated": queue.usage, "pending": queue.pending, "fairShare": queue.fair_share()}
    states = {each.spec.state for each in queue.path}
    state = next((each for each in ("Closed", "Draining") if each in states), "Open")
    status: dict[str, Any] = {
        "state": "Invalid" if queue.problem else state,
        "running": queue.running,
        "waiting": queue.waiting,
        **_of_pool(figures, CLUSTER),
    }
    pools = {pool for amounts in (queue.usage, queue.pending, queue.guarantee, queue.spec.limit) for pool, _ in amounts}
    if pools := pools - {CLUSTER}:
        status["pools"] = {pool: _of_pool(figures, pool) for pool in sorted(pools)}
    if budget := queue.spec.budget:
        used = ((name, queue.budget_used(name) / HOUR_UNITS.get(name, (name, 1))[1]) for name in budget.hours)
        status["budgetUsed"] = {name: f"{hours:.1f}" for name, hours in used}
    if warnings := _warnings(queue, view):
        status["warnings"] = warnings
    return status | {"message": queue.problem} if queue.problem else status


def _warnings(queue: QueueInfo, view: View) -> list[str]:
    spec, found = queue.spec, view.get(QUEUE, queue.spec.name)
    warnings = queue.warnings
    if found and found.terminating:
        warnings.append("it is deleted once it has no work and no children")
    if spec.user_limit or spec.user_max_running is not None or spec.order == "FairByUser":
        warnings += [] if view.get(WEBHOOKS, WEBHOOKS.only) else [_UNVERIFIED]
    return warnings


def _of_pool(figures: dict[str, Amounts], wanted: str) -> dict[str, dict[str, str]]:
    return {
        name: {
            resource: format_amount(resource, amount)
            for (pool, resource), amount in sorted(amounts.items())
            if pool == wanted and resource != "pods"
        }
        for name, amounts in figures.items()
    }


def _of_reservation(found: Object[Any], view: View) -> dict[str, Any]:
    reservation = next((each for each in view.reservations() if each.name == found.name), None)
    if reservation is None:
        return {"state": "Invalid", "message": found.problem}
    nodes = sum(reservation.covers(info.node) for info in view.nodes)
    warnings = [f"there is no queue {name}" for name in reservation.queues if not _is_a_queue(name, view)]
    warnings += [] if nodes else ["no node has its labels"]
    return {"state": "Ready", "nodes": nodes} | ({"message": "; ".join(warnings)} if warnings else {})


def _is_a_queue(name: str, view: View) -> bool:
    return (queue := view.queue(name)) is not None and (queue.declared or not queue.problem)
