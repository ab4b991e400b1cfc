"""The Queue and Pool kinds, and their translation. A bad value spoils only its own field, and marks the object."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from moorage.core.api import (
    CLUSTER,
    GPU,
    Account,
    Kind,
    LabelSelector,
    Object,
    Pool,
    Queue,
    Taint,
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
    for pool, field, quota in quotas:
        for amounts, given, name in ((guarantee, quota.guarantee, "guarantee"), (limit, quota.limit, "limit")):
            amounts |= {
                (pool, resource): amount for resource, amount in _amounts(given, f"{field}.{name}", problems).items()
            }
    if foreign := "/" in spec.parent:
        problems.append(f"spec.parent: {spec.parent} is in another system's tree")
    min_runtime = None if spec.min_runtime is None else _seconds(spec.min_runtime, "spec.minRuntime", problems)
    return Queue(
        name=found.name,
        parent="" if foreign else spec.parent,
        guarantee=guarantee,
        limit=limit,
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


def _seconds(duration: str | float, field: str, problems: list[str]) -> float:
    try:
        return parse_seconds(duration)
    except ValueError as error:
        problems.append(f"{field}: {error}")
        return 0.0
