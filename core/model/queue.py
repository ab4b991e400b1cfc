"""Queues and pools: who may use how much of which nodes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from moorage.core.model.node import Taint
from moorage.core.model.quantity import format_amount
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import Selector

if TYPE_CHECKING:
    from moorage.core.framework.admission import Admission

# Quota is kept by (pool, resource). A pod counts in the whole cluster, and in each pool that its node is in.
Account = tuple[str, str]
Amounts = Mapping[Account, int]

CLUSTER = ""


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A node of the queue tree. Its limit, cap, state and namespaces bind all the queues below it too."""

    name: str
    parent: str = ""
    # An account that is not listed has no guarantee, and no limit.
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    weight: float = 1
    priority: int = 0
    state: Literal["Open", "Draining", "Closed"] = "Open"
    max_running: int | None = None
    # A namespace may submit if it is listed or selected, or if both are None.
    namespaces: tuple[str, ...] | None = None
    namespace_selector: Selector | None = None
    # For these four, None takes the parent's.
    order: Literal["FIFO", "StrictFIFO", "Fair"] | None = None
    min_runtime: float | None = None
    # The names of the `Sharing` among its children, and of the `Preemption` that its workloads may use.
    sharing: str | None = None
    preemption: str | None = None
    # If set, its quota is that of flavors, and it takes only jobs, which it admits before they have pods.
    admission: "Admission | None" = None
    # How much of its guarantee in a flavor others may borrow. Of an account that is not listed, all.
    lending: Amounts = field(default_factory=dict)
    # What is kept for others: its limit is at most the cluster less this, though never below its guarantee.
    reserved_for_others: Amounts = field(default_factory=dict)
    # For a top queue: its tree has rules of its own, and neither evicts nor is evicted by the others.
    apart: bool = False
    # Whatever else its plugin wants to know of it. It must compare equal where it means the same.
    details: Any = None
    # If set, nothing starts in or below it. What runs there keeps the guarantee.
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The nodes that have these labels."""

    name: str
    labels: Mapping[str, str]
    # If given, an autoscaler can grow it to this size, with nodes that have the labels and these taints.
    maximum: Resources | None = None
    taints: tuple[Taint, ...] = ()
    # How many seconds work that was admitted on quota waits for those nodes.
    timeout: float = 900.0
    # If set, it does not count as scalable.
    problem: str = ""


def charges(requests: Resources, pools: Iterable[str]) -> dict[Account, int]:
    return {(pool, resource): amount for pool in pools for resource, amount in requests.items()}


def spoken(account: Account, amount: int) -> str:
    pool, resource = account
    return f"{format_amount(resource, amount)} {resource}" + (f" in pool {pool}" if pool else "")


def in_cluster(resources: Resources) -> dict[Account, int]:
    return {(CLUSTER, name): amount for name, amount in resources.items()}


def of_cluster(figures: Amounts) -> dict[str, int]:
    return {name: amount for (pool, name), amount in figures.items() if pool == CLUSTER}
