"""Devices of Dynamic Resource Allocation (DRA) as the planner sees them: a node's devices, and a pod's claims.

The fold works these out from the objects in `dra.py`, so that a node alone says what it has and a pod alone what it
needs and holds. Capacities and counters are in thousandths.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from moorage.core.model.base import NOTHING, Value
from moorage.core.model.resources import Resources, add, larger
from moorage.core.model.selectors import NodeTerm

# The most devices that one claim can be allocated, and the most pods that it can be reserved for.
MOST_RESULTS, MOST_CONSUMERS = 32, 256

# The `PodClaim.entry` of the claim for a pod's extended resources. No entry of `spec.resourceClaims` can be so named.
EXTENDED = "(extended resources)"

_ALLOTMENT_PREFIX = "claim/"


class DeviceTaint(Value, frozen=True):
    """A taint of a device."""

    key: str = ""
    effect: str = ""
    value: str = ""


class DeviceToleration(Value, frozen=True):
    """An entry of a request's `tolerations`."""

    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None

    def tolerates(self, taint: DeviceTaint) -> bool:
        matches_value = self.operator == "Exists" or self.value == taint.value
        return self.effect in ("", taint.effect) and self.key in ("", taint.key) and matches_value


class RequestPolicy(Value, frozen=True):
    """How a request for some of a device's capacity is rounded up. `default` is for one that does not name it."""

    default: int | None = None
    values: tuple[int, ...] = ()
    least: int | None = None
    most: int | None = None
    step: int | None = None

    def rounded(self, asked: int | None, whole: int) -> int | None:
        """Return what a request takes of a capacity of this size, or None if the policy allows it nothing."""
        if asked is None:
            return whole if self.default is None else self.default
        if self.values:
            return next((each for each in self.values if each >= asked), None)
        if self.least is not None:
            above = max(asked - self.least, 0)
            asked = self.least + (-(-above // self.step) * self.step if self.step else above)
        return asked if self.most is None or asked <= self.most else None


class Device(Value, frozen=True, kw_only=True):
    """One device of a ResourceSlice.

    Attributes:
        attributes, capacity, policies: By `domain/name`. An attribute is its type and its value.
        listed_as: The names of the capacities as the slice has them, where that leaves the domain out.
        counters: What it consumes of its pool's counters while it is allocated.
        taints: Those that keep it from being allocated, including the DeviceTaintRules'.
        node, node_terms: The one node that reaches it, or else the nodes that do. With neither, all do.
        classes: The DeviceClasses that select it.
        faults: By class, the error that its selectors gave on this device.
    """

    driver: str
    pool: str
    name: str
    attributes: Mapping[str, tuple[str, int | bool | str]] = NOTHING
    capacity: Mapping[str, int] = NOTHING
    policies: Mapping[str, RequestPolicy] = NOTHING
    listed_as: Mapping[str, str] = NOTHING
    counters: Mapping[str, int] = NOTHING
    taints: tuple[DeviceTaint, ...] = ()
    allow_multiple_allocations: bool = False
    node: str = ""
    node_terms: tuple[NodeTerm, ...] | None = None
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    classes: frozenset[str] = frozenset()
    faults: Mapping[str, str] = NOTHING

    def is_reached_from(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.node:
            return self.node == node
        return self.node_terms is None or any(term.matches(node, labels) for term in self.node_terms)


class DevicePool(Value, frozen=True, kw_only=True):
    """The newest generation of one driver's pool.

    Attributes:
        key: `driver/pool`.
        node: The node that all its devices are on. A pool without one is remote, such as one on a network.
        devices: By name, in the order in which they are tried.
        problem: Why none of them can be allocated, such as "is incomplete".
    """

    key: str
    node: str = ""
    devices: Mapping[str, Device] = NOTHING
    counters: Mapping[str, int] = NOTHING
    problem: str = ""


class DeviceResult(Value, frozen=True):
    """One device of an allocation. `consumed` is set where several allocations can share the device."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    consumed: tuple[tuple[str, int], ...] | None = None

    @property
    def pool_key(self) -> str:
        return f"{self.driver}/{self.pool}"


class ClaimAllocation(Value, frozen=True, cache_hash=True):
    """The devices of a claim, and the nodes that reach them all, where None is all nodes.

    `spec` is the `PodClaim.spec` that the planner chose them for. It is empty in one that a claim's status gives.
    """

    results: tuple[DeviceResult, ...] = ()
    node_terms: tuple[NodeTerm, ...] | None = None
    spec: str = ""

    def has_same_devices(self, other: "ClaimAllocation") -> bool:
        mine, theirs = (Counter((one.request, one.pool_key, one.device) for one in x.results) for x in (self, other))
        return mine == theirs


class NodeDevices(Value, frozen=True, kw_only=True):
    """What DRA adds to a node.

    Attributes:
        by_resource: Their devices, as (pool key, name), by the resource that they count as.
        offers: How many of those can be allocated at once. That is part of the node's `allocatable`.
        unattached: By key, the claims that hold some of them although no pod on a node uses the claim, and that
            nothing is about to release.
    """

    pools: tuple[DevicePool, ...] = ()
    by_resource: Mapping[str, tuple[tuple[str, str], ...]] = NOTHING
    offers: Resources = NOTHING
    unattached: Mapping[str, ClaimAllocation] = NOTHING


class DeviceRequest(Value, frozen=True, kw_only=True, cache_hash=True):
    """A request of a claim, or one of its `firstAvailable` alternatives, with what its class implies.

    Attributes:
        name: `request` or `request/alternative`.
        count: For the mode All, the most devices of its class that any node reaches.
        resources: The resource names that each of its devices counts as in quota. The first is its class's own.
        on_node: Those of them that it is sure to take out of its node's `allocatable`.
    """

    name: str
    device_class: str
    count: int = 1
    takes_all: bool = False
    selectors: tuple[str, ...] = ()
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: tuple[tuple[str, int], ...] = ()
    resources: tuple[str, ...] = ()
    on_node: tuple[str, ...] = ()


class DeviceConstraint(Value, frozen=True):
    """The devices of these requests, or of all, have one value of an attribute or, if `distinct`, no two alike."""

    attribute: str
    requests: tuple[str, ...] = ()
    distinct: bool = False


class PodClaim(Value, frozen=True, kw_only=True, cache_hash=True):
    """One of a pod's claims.

    Attributes:
        entry: Its name in the pod's `spec.resourceClaims`, or `EXTENDED`.
        key: The ResourceClaim's, if other pods can use it too. Without it, like pods have equal claims.
        requests: Each request's alternatives, in order of preference.
        spec: A digest of the spec that those come from.
        paid_by_other: Another pod that runs is charged for this claim, or an earlier entry of this pod is.
    """

    entry: str
    key: str = ""
    requests: tuple[tuple[DeviceRequest, ...], ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    spec: str = ""
    allocation: ClaimAllocation | None = None
    paid_by_other: bool = False

    def counts(self) -> list[list[tuple[DeviceRequest, int]]]:
        """Give each request's alternatives with their numbers of devices: once allocated, only the chosen one."""
        if self.allocation is None:
            return [[(each, each.count) for each in alternatives] for alternatives in self.requests]
        got = Counter(result.request for result in self.allocation.results)
        return [[(each, got[each.name]) for each in alternatives if each.name in got] for alternatives in self.requests]

    def cost(
        self, renamed: Mapping[str, str] = NOTHING, price: Callable[[DeviceRequest], int] = lambda _: 1
    ) -> Resources:
        """Return the most that it could count in quota.

        `renamed` gives some classes another resource name, of which each device costs its request's `price`.
        """
        cost: Resources = {}
        for alternatives in () if self.paid_by_other else self.counts():
            most: Resources = {}
            for each, count in alternatives:
                name = each.resources and renamed.get(each.device_class)
                most = larger(most, {name: count * price(each)} if name else dict.fromkeys(each.resources, count))
            cost = add(cost, most)
        return cost


class ExtendedResource(Value, frozen=True):
    """An extended resource that a pod asks for, and that some nodes offer through DRA.

    `requests` would get it there, one for each container. There are none if no class answers to the resource's name.
    """

    name: str
    amount: int
    requests: tuple[DeviceRequest, ...] = ()


class DeviceNeeds(Value, frozen=True, kw_only=True):
    """What DRA adds to a pod.

    Attributes:
        added: What was added to the pod's `requests`: the devices that it is sure to take from its node.
        cost: What it counts in quota beyond those `requests`.
        waits: Why it cannot be placed on any node yet.
        crosses_nodes: Pods on other nodes bear on where it fits: it shares a claim, or could get a remote device.
        has_faults: One of its classes has selectors that fail on some device.
        written: Only for a job's template: when the newest of its claims and claim templates was created.
    """

    claims: tuple[PodClaim, ...] = ()
    extended: tuple[ExtendedResource, ...] = ()
    added: Resources = NOTHING
    cost: Resources = NOTHING
    waits: str = ""
    crosses_nodes: bool = False
    has_faults: bool = False
    written: float = 0.0

    def open_requests(self) -> list[DeviceRequest]:
        """List the requests, and all their alternatives, that have no devices yet."""
        unallocated = (alternatives for claim in self.claims if not claim.allocation for alternatives in claim.requests)
        return [each for requests in (*unallocated, *(one.requests for one in self.extended)) for each in requests]

    @property
    def fits_by_count(self) -> bool:
        """Whether any devices of the right class will do, so that a node's sums tell which pods are in the way."""
        is_plain = all(each.on_node and not (each.selectors or each.takes_all) for each in self.open_requests())
        return is_plain and not any(claim.key or claim.constraints for claim in self.claims)


class ClaimSource(Value, frozen=True):
    """An entry of a pod's `spec.resourceClaims`. With a `template`, `claim` is empty until one has been generated."""

    entry: str
    claim: str = ""
    template: str = ""


class ContainerResources(Value, frozen=True):
    """The extended resources of one container. An `init` one ends before the next begins, so it is no sidecar."""

    name: str
    amounts: Resources = NOTHING
    init: bool = False


def allotment_of(allocations: Mapping[str, ClaimAllocation]) -> dict[str, str]:
    """Encode allocations, by entry, as part of a pod's allotment."""
    return {_ALLOTMENT_PREFIX + entry: msgspec.json.encode(each).decode() for entry, each in allocations.items()}


@lru_cache(maxsize=16_384)
def allotted_claims(allotment: tuple[tuple[str, str], ...]) -> Mapping[str, ClaimAllocation]:
    """Decode what `allotment_of` put into an allotment."""
    ours = ((key, text) for key, text in allotment if key.startswith(_ALLOTMENT_PREFIX))
    return {key.removeprefix(_ALLOTMENT_PREFIX): msgspec.json.decode(text, type=ClaimAllocation) for key, text in ours}


class DeviceUsage(NamedTuple):
    """What some allocations take, by (pool key, device name): whole devices, and capacity of those that are shared."""

    whole: set[tuple[str, str]]
    shared: dict[tuple[str, str], Resources]

    @staticmethod
    def of(allocations: Iterable[ClaimAllocation]) -> "DeviceUsage":
        usage = DeviceUsage(set(), {})
        for allocation in allocations:
            for result in allocation.results:
                if result.admin_access:
                    continue
                device = result.pool_key, result.device
                if result.consumed is None:
                    usage.whole.add(device)
                else:
                    usage.shared[device] = add(usage.shared.get(device, NOTHING), dict(result.consumed))
        return usage

    def has(self, pool: DevicePool, device: str) -> bool:
        return (pool.key, device) in self.whole or (pool.key, device) in self.shared

    def counters_left(self, pool: DevicePool) -> Resources:
        left = dict(pool.counters)
        for device in pool.devices.values() if left else ():
            for name, amount in device.counters.items() if self.has(pool, device.name) else ():
                left[name] = left.get(name, 0) - amount
        return left


def qualified(name: str, driver: str) -> str:
    """Return an attribute's or a capacity's name with its domain, which by default is the driver."""
    return name if "/" in name else f"{driver}/{name}"
