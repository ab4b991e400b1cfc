"""The Queue, Pool and Reservation kinds, and their translation. A bad value spoils only its own field."""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Literal

import msgspec

from moorage.core.api import (
    CLUSTER,
    GPU,
    Account,
    Kind,
    LabelSelector,
    NodeReservation,
    Object,
    Pool,
    Queue,
    Taint,
    UsageBudget,
    parse_quota,
    parse_seconds,
)

Quantities = Mapping[str, str | int | float]

# More than any cluster has, and small enough for the planner's arrays.
_LARGEST_AMOUNT = 2**62
_LONGEST_DAYS = 3650
_FIRST_YEAR, _LAST_YEAR = 1970, 9000


class _Part(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class _Quota(_Part, frozen=True):
    guarantee: Quantities = {}
    limit: Quantities = {}
    lending_limit: Quantities = {}


class _TimeLimit(_Part, frozen=True):
    default: str | float | None = None
    max: str | float | None = None


class _PerUser(_Part, frozen=True):
    limit: Quantities = {}
    max_running: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Budget(_Part, frozen=True):
    period: Literal["Day", "Week", "Month"]
    hours: Quantities


class _QueueSpec(_Quota, frozen=True):
    parent: str = ""
    pools: Mapping[str, _Quota] = {}
    weight: Annotated[float, msgspec.Meta(ge=0, le=1_000_000)] = 1
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    order: Literal["FIFO", "StrictFIFO", "Fair", "FairByUser"] | None = None
    state: Literal["Open", "Draining", "Closed"] = "Open"
    max_running: Annotated[int, msgspec.Meta(ge=0)] | None = None
    namespaces: tuple[str, ...] | None = None
    namespace_selector: LabelSelector | None = None
    min_runtime: str | float | None = None
    preemption: str | None = None
    preemption_timing: Literal["WhenWorthIt", "Immediate"] | None = None
    sharing: str | None = None
    time_limit: _TimeLimit = _TimeLimit()
    max_grace_period: str | float | None = None
    per_user: _PerUser = _PerUser()
    budget: _Budget | None = None
    shard: str | None = None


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


class _ReservationSpec(_Part, frozen=True):
    start: Annotated[datetime, msgspec.Meta(tz=True)]
    end: Annotated[datetime, msgspec.Meta(tz=True)]
    node_labels: Mapping[str, str] = {}
    queues: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(_FIRST_YEAR <= each.year <= _LAST_YEAR for each in (self.start, self.end)):
            raise ValueError(f"its start and its end must be in the years {_FIRST_YEAR} to {_LAST_YEAR}")
        if self.end <= self.start:
            raise ValueError("its end must be after its start")


class _Reservation(_Part, frozen=True):
    spec: _ReservationSpec


RESERVATION = Kind(
    "moorage.dev/v1alpha1", "Reservation", "reservations", schema=_Reservation, namespaced=False, optional=True
)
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
    default = _positive_seconds(spec.time_limit.default, "spec.timeLimit.default", problems)
    longest = _positive_seconds(spec.time_limit.max, "spec.timeLimit.max", problems)
    if default and longest and default > longest:
        problems.append("spec.timeLimit: its default is above its max")
    grace = _positive_seconds(spec.max_grace_period, "spec.maxGracePeriod", problems)
    hours = _amounts(spec.budget.hours, "spec.budget.hours", problems) if spec.budget else {}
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
        default_time_limit=default,
        max_time_limit=longest,
        max_grace=None if grace is None else math.ceil(grace),
        user_limit=_amounts(spec.per_user.limit, "spec.perUser.limit", problems),
        user_max_running=spec.per_user.max_running,
        budget=UsageBudget(spec.budget.period, hours) if spec.budget else None,
        shard=spec.shard,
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


def reservations_of(found: Object[_Reservation]) -> Iterator[NodeReservation]:
    if found.body:
        spec = found.body.spec
        start, end = spec.start.timestamp(), spec.end.timestamp()
        yield NodeReservation(name=found.name, labels=spec.node_labels, start=start, end=end, queues=spec.queues)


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


def _positive_seconds(duration: str | float | None, field: str, problems: list[str]) -> float | None:
    if duration is None:
        return None
    before, seconds = len(problems), _seconds(duration, field, problems)
    if len(problems) == before and not 0 < seconds <= _LONGEST_DAYS * 86400:
        problems.append(f"{field}: {duration} is not above 0 and at most {_LONGEST_DAYS}d")
    return seconds if len(problems) == before else None
