"""The Queue and Pool kinds: their translation, and their status. A bad value spoils only its own field."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from moorage.core.api import (
    CLUSTER,
    GPU,
    Account,
    Amounts,
    Kind,
    LabelSelector,
    Object,
    Patch,
    Pool,
    Queue,
    QueueInfo,
    Taint,
    View,
    format_amount,
    parse_quota,
    parse_seconds,
)

Quantities = Mapping[str, str | int | float]

# More than any cluster has, and small enough for the planner's arrays.
_LARGEST_AMOUNT = 2**62


class _Part(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class _Quota(_Part, frozen=True):
    guarantee: Quantities = {}
    limit: Quantities = {}
    lending_limit: Quantities = {}


class _QueueSpec(_Quota, frozen=True):
    parent: str = ""
    pools: Mapping[str, _Quota] = {}
    weight: Annotated[float, msgspec.Meta(ge=0, le=1_000_000)] = 1
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    order: Literal["FIFO", "StrictFIFO", "Fair"] | None = None
    state: Literal["Open", "Draining", "Closed"] = "Open"
    max_running: Annotated[int, msgspec.Meta(ge=0)] | None = None
    namespaces: tuple[str, ...] | None = None
    namespace_selector: LabelSelector | None = None
    min_runtime: str | float | None = None
    preemption: str | None = None
    preemption_timing: Literal["WhenWorthIt", "Immediate"] | None = None
    sharing: str | None = None


class _Queue(_Part, frozen=True):
    spec: _QueueSpec = _QueueSpec()


class _Scaling(_Part, frozen=True):
    maximum: Quantities
    taints: tuple[Taint, ...] = ()
    timeout: str | float = "15m"


class _PoolSpec(_Part, frozen=True):
    node_labels: Mapping[str, str]
    scaling: _Scaling | None = None


class _Pool(_Part, frozen=True):
    spec: _PoolSpec


QUEUE = Kind("moorage.dev/v1alpha1", "Queue", "queues", schema=_Queue, namespaced=False)
POOL = Kind("moorage.dev/v1alpha1", "Pool", "pools", schema=_Pool, namespaced=False)


def queue_of(found: Object[_Queue]) -> Queue:
    if found.body is None:
        return Queue(name=found.name, problem=found.problem)
    spec, problems = found.body.spec, list[str]()
    quotas = [(CLUSTER, "spec", spec), *((pool, f"spec.pools.{pool}", quota) for pool, quota in spec.pools.items())]
    guarantee: dict[Account, int] = {}
    limit: dict[Account, int] = {}
    lending: dict[Account, int] = {}
    for pool, field, quota in quotas:
        guarantee |= _in_pool(pool, _amounts(quota.guarantee, f"{field}.guarantee", problems))
        limit |= _in_pool(pool, _amounts(quota.limit, f"{field}.limit", problems))
        lending |= _in_pool(pool, _amounts(quota.lending_limit, f"{field}.lendingLimit", problems))
    if foreign := "/" in spec.parent:
        problems.append(f"spec.parent: {spec.parent} is in another system's tree")
    min_runtime = None if spec.min_runtime is None else _seconds(spec.min_runtime, "spec.minRuntime", problems)
    return Queue(
        name=found.name,
        parent="" if foreign else spec.parent,
        guarantee=guarantee,
        limit=limit,
        lending=lending,
        weight=spec.weight,
        priority=spec.priority,
        state=spec.state,
        max_running=spec.max_running,
        namespaces=spec.namespaces,
        namespace_selector=spec.namespace_selector.selector() if spec.namespace_selector else None,
        order=spec.order,
        min_runtime=min_runtime,
        sharing=spec.sharing,
        preemption=spec.preemption,
        preemption_timing=spec.preemption_timing,
        problem="; ".join(problems),
    )


def pool_of(found: Object[_Pool]) -> Pool:
    if found.body is None:
        # No node has this label.
        return Pool(name=found.name, labels={"": ""}, problem=found.problem)
    spec, problems = found.body.spec, list[str]()
    if spec.scaling is None:
        return Pool(name=found.name, labels=spec.node_labels)
    maximum = _amounts(spec.scaling.maximum, "spec.scaling.maximum", problems)
    timeout = _seconds(spec.scaling.timeout, "spec.scaling.timeout", problems)
    if not (problems or (maximum and timeout >= 1)):
        problems.append("spec.scaling: it needs a maximum of some resource, and a timeout of at least 1s")
    return Pool(
        name=found.name,
        labels=spec.node_labels,
        maximum=maximum,
        taints=spec.scaling.taints,
        timeout=timeout,
        problem="; ".join(problems),
    )


def _amounts(quantities: Quantities, field: str, problems: list[str]) -> dict[str, int]:
    amounts = {}
    for resource, quantity in sorted(quantities.items()):
        try:
            amounts[resource] = min(parse_quota(resource, quantity, fractional=resource == GPU), _LARGEST_AMOUNT)
        except ValueError as error:
            problems.append(f"{field}.{resource}: {error}")
    return amounts


def _in_pool(pool: str, amounts: Mapping[str, int]) -> dict[Account, int]:
    return {(pool, resource): amount for resource, amount in amounts.items()}


def _seconds(duration: str | float, field: str, problems: list[str]) -> float:
    try:
        return parse_seconds(duration)
    except ValueError as error:
        problems.append(f"{field}: {error}")
        return 0.0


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
