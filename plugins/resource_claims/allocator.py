"""Allocates claims on one node: finds the devices that each request could get, and has `search.py` choose."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from moorage.core.api import (
    MOST_RESULTS,
    ClaimAllocation,
    Device,
    DevicePool,
    DeviceRequest,
    DeviceResult,
    DeviceUsage,
    Node,
    NodeTerm,
    PodClaim,
    RequestPolicy,
    Requirement,
    Resources,
    device_selector,
    qualified,
)
from moorage.plugins.resource_claims.search import Alternative, Option, Problem, solve


class Allocated(NamedTuple):
    """The claims' allocations, in their order, and for each request how many alternatives were passed over."""

    allocations: list[ClaimAllocation]
    passed_over: list[int]


class _Candidate(NamedTuple):
    """A device that suits a request, with what it would consume if it is one that allocations share."""

    pool: DevicePool
    device: Device
    consumed: Resources | None


def allocate(
    claims: Sequence[PodClaim], node: Node, pools: Sequence[DevicePool], usage: DeviceUsage
) -> Allocated | str:
    """Return devices for all these claims together, or else what the node lacks, as in "didn't have ..."."""
    return _Allocator(node, pools, usage).run(claims)


class _Allocator:
    """Reduces one node's problem to numbers. `_supplies` numbers what can run out, and `_left` has their amounts."""

    def __init__(self, node: Node, pools: Sequence[DevicePool], usage: DeviceUsage) -> None:
        self._node, self._usage = node, usage
        reached = [(pool, self._reached(pool)) for pool in pools]
        self._unusable = [pool for pool, devices in reached if pool.problem and (devices or not pool.devices)]
        usable = [(pool, devices) for pool, devices in reached if not pool.problem]
        # A device that must first be attached is the last resort.
        usable.sort(key=lambda each: any(device.binding_conditions for device in each[1]))
        self._devices = [(pool, device) for pool, devices in usable for device in devices]
        self._counters = {pool.key: usage.counters_left(pool) for pool, _ in usable if pool.counters}
        self._supplies: dict[Hashable, int] = {}
        self._left: list[int] = []
        self._numbers: dict[Hashable, int] = {}
        self._admin_claims: list[int] = []

    def run(self, claims: Sequence[PodClaim]) -> Allocated | str:
        self._admin_claims = [
            at for at, claim in enumerate(claims) if any(one.admin_access for each in claim.requests for one in each)
        ]
        slots = []
        for at, claim in enumerate(claims):
            for alternatives in claim.requests:
                found = [(each, self._candidates(each, claim)) for each in alternatives]
                if not (viable := [(each, some) for each, some in found if not isinstance(some, str)]):
                    return str(found[-1][1])
                slots.append((at, alternatives, viable))
        first_constraint = [sum(len(each.constraints) for each in claims[:at]) for at in range(len(claims))]
        options = [
            [[self._option(one, each, at, claims[at], first_constraint[at]) for one in some] for each, some in viable]
            for at, _, viable in slots
        ]
        like = self._likeness(options)
        requests = tuple(
            tuple(
                Alternative(
                    len(own) if each.takes_all else each.count,
                    tuple(one._replace(like=like[one.device]) for one in own),
                )
                for (each, _), own in zip(viable, by_alternative, strict=True)
            )
            for (_, _, viable), by_alternative in zip(slots, options, strict=True)
        )
        distinct = tuple(each.distinct for claim in claims for each in claim.constraints)
        picks, gave_up = solve(Problem(requests, tuple(self._left), distinct))
        if picks is None:
            return _TOO_MANY_COMBINATIONS if gave_up else _NO_COMBINATION
        chosen, passed_over = defaultdict[int, list[tuple[DeviceRequest, _Candidate]]](list), []
        for (at, alternatives, viable), (index, indexes) in zip(slots, picks, strict=True):
            request, some = viable[index]
            chosen[at] += [(request, some[each]) for each in indexes]
            passed_over += [alternatives.index(request)] if len(alternatives) > 1 else []
        return Allocated([self._allocation(claim, chosen[at]) for at, claim in enumerate(claims)], passed_over)

    def _reached(self, pool: DevicePool) -> list[Device]:
        if pool.node:
            return list(pool.devices.values())
        return [each for each in pool.devices.values() if each.is_reached_from(self._node.name, self._node.labels)]

    def _candidates(self, request: DeviceRequest, claim: PodClaim) -> list[_Candidate] | str:
        """List the free devices that suit the request, or else name the first test that too few of them pass."""
        name = f'devices of class "{request.device_class}"'
        if request.takes_all and self._unusable:
            return _about(self._unusable[0])
        found = [each for each in self._devices if request.device_class in each[1].classes]
        least = 1 if request.takes_all else request.count
        if len(found) < least:
            unusable = (pool for pool in self._unusable if _could_serve(pool, request))
            return next(map(_about, unusable), f"didn't have enough {name}")
        for selector in map(device_selector, request.selectors):
            found = [each for each in found if selector.judge(each[1]).matches]
        sized = ((pool, device, consumption(request, device)) for pool, device in found)
        some = [
            _Candidate(pool, device, taken if device.allow_multiple_allocations else None)
            for pool, device, taken in sized
            if taken is not None
        ]
        if len(some) < least:
            return f"didn't have enough {name} that match the request's selectors and capacity"
        if request.takes_all:
            # A shared device that has too little left is not one of "all", whereas one that is taken whole is.
            some = list(filter(self._has_capacity, some))
            if not (least := len(some)):
                return f"didn't have enough free {name}"
        some = [each for each in some if tolerates(request, each.device)]
        if len(some) < least:
            return f"didn't have enough {name} without an untolerated taint"
        for each in claim.constraints:
            if _applies(each.requests, request):
                some = [one for one in some if each.attribute in one.device.attributes]
                if len(some) < least:
                    return f"didn't have enough {name} with the attribute {each.attribute}"
        some = [each for each in some if self._is_free(each, request)]
        return some if len(some) >= least else f"didn't have enough free {name}"

    def _has_capacity(self, candidate: _Candidate) -> bool:
        pool, device, consumed = candidate
        used = self._usage.shared.get((pool.key, device.name), {})
        return all(used.get(name, 0) + amount <= device.capacity[name] for name, amount in (consumed or {}).items())

    def _is_free(self, candidate: _Candidate, request: DeviceRequest) -> bool:
        """As in kube-scheduler, admin access may get a taken device, but needs its capacity and counters to be left."""
        pool, device, consumed = candidate
        is_shared = (pool.key, device.name) in self._usage.shared
        is_taken = (pool.key, device.name) in self._usage.whole or (is_shared and consumed is None)
        if (is_taken and not request.admin_access) or not self._has_capacity(candidate):
            return False
        return is_shared or all(amount <= self._counters[pool.key][name] for name, amount in device.counters.items())

    def _option(
        self, candidate: _Candidate, request: DeviceRequest, at: int, claim: PodClaim, first_constraint: int
    ) -> Option:
        """Return all of an `Option` but its likeness."""
        pool, device, consumed = candidate
        key = pool.key, device.name
        takes, counters = [(self._supply(at, MOST_RESULTS), 1)], list[tuple[int, int]]()
        if consumed is None:
            # One claim cannot have a device twice. Admin access keeps it only from the pod's later, ordinary requests.
            claims = [at] if request.admin_access else [each for each in self._admin_claims if each <= at]
            takes += [(self._supply((each, key), 1), 1) for each in claims]
            takes += [] if request.admin_access else [(self._supply(key, 1), 1)]
        else:
            used = self._usage.shared.get(key, {})
            for name, amount in consumed.items():
                takes.append((self._supply((*key, name), device.capacity[name] - used.get(name, 0)), amount))
        for name, amount in device.counters.items() if key not in self._usage.shared else ():
            supply = self._supply((pool.key, "", name), self._counters[pool.key][name])
            (takes if consumed is None else counters).append((supply, amount))
        values = (
            (first_constraint + index, self._number((each.attribute, device.attributes[each.attribute])))
            for index, each in enumerate(claim.constraints)
            if _applies(each.requests, request)
        )
        return Option(self._number(key), tuple(takes), tuple(counters), tuple(values))

    def _likeness(self, options: list[list[list[Option]]]) -> dict[int, int]:
        """Number the devices so that those with one number can stand in for each other in every request."""
        own = {number for key, number in self._supplies.items() if _is_of_one_device(key)}
        traits: dict[int, list[Hashable]] = defaultdict(list)
        for at, alternative in enumerate(each for request in options for each in request):
            for device, takes, counters, values, _ in alternative:
                alike = tuple(
                    (-1, self._left[each], amount) if each in own else (each, 0, amount) for each, amount in takes
                )
                traits[device].append((at, alike, counters, values))
        numbers: dict[Hashable, int] = {}
        return {device: numbers.setdefault(tuple(each), len(numbers)) for device, each in traits.items()}

    def _supply(self, key: Hashable, amount: int) -> int:
        if key not in self._supplies:
            self._supplies[key] = len(self._left)
            self._left.append(amount)
        return self._supplies[key]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _allocation(self, claim: PodClaim, chosen: Sequence[tuple[DeviceRequest, _Candidate]]) -> ClaimAllocation:
        results = tuple(
            DeviceResult(
                request.name,
                device.driver,
                device.pool,
                device.name,
                request.admin_access,
                None if consumed is None else tuple(sorted(consumed.items())),
            )
            for request, (_, device, consumed) in chosen
        )
        return ClaimAllocation(results, _reach([each.device for _, each in chosen], self._node.name), claim.spec)


_NO_COMBINATION = "didn't have free devices that meet all the requests and constraints together"
_TOO_MANY_COMBINATIONS = "had too many combinations of devices to try them all"


def clashes(
    wanted: ClaimAllocation, others: Sequence[ClaimAllocation], pool_of: Callable[[str], DevicePool | None]
) -> bool:
    """Say whether an allocation needs a device, a capacity or a counter of which the others leave too little."""
    before, after = DeviceUsage.of(others), DeviceUsage.of([*others, wanted])
    for result in (each for each in wanted.results if not each.admin_access):
        at, pool = (result.pool_key, result.device), pool_of(result.pool_key)
        if at in before.whole or (at in before.shared and result.consumed is None):
            return True
        if pool and (device := pool.devices.get(result.device)):
            if any(amount > device.capacity.get(name, 0) for name, amount in after.shared.get(at, {}).items()):
                return True
            counters = after.counters_left(pool) if device.counters else {}
            if any(counters.get(name, 0) < 0 for name in device.counters):
                return True
    return False


def consumption(request: DeviceRequest, device: Device) -> Resources | None:
    """Return what the request would take of each of the device's capacities, or None if the device is unfit for it."""
    asked = {qualified(name, device.driver): amount for name, amount in request.capacity}
    if any(amount > device.capacity.get(name, -1) for name, amount in asked.items()):
        return None
    consumed = {}
    for name, whole in device.capacity.items() if device.allow_multiple_allocations else ():
        amount = device.policies.get(name, RequestPolicy()).rounded(asked.get(name), whole)
        if amount is None or amount > whole:
            return None
        consumed[name] = amount
    return consumed


def tolerates(request: DeviceRequest, device: Device) -> bool:
    return all(any(each.tolerates(taint) for each in request.tolerations) for taint in device.taints)


def _applies(requests: Sequence[str], request: DeviceRequest) -> bool:
    return not requests or request.name in requests or request.name.partition("/")[0] in requests


def _could_serve(pool: DevicePool, request: DeviceRequest) -> bool:
    return not pool.devices or any(request.device_class in each.classes for each in pool.devices.values())


def _about(pool: DevicePool) -> str:
    return f"had a pool of driver {pool.key.partition('/')[0]} that {pool.problem}"


def _is_of_one_device(supply: Hashable) -> bool:
    """Only a claim's number of results, which is an integer, and a pool's counters are shared among devices."""
    return isinstance(supply, tuple) and supply[1] != ""


def _reach(devices: Iterable[Device], node: str) -> tuple[NodeTerm, ...] | None:
    """Return the nodes from which all these devices can be used. Kubernetes allows a device only one term."""
    terms: list[NodeTerm] = []
    for device in devices:
        if device.node or device.binds_to_node:
            return (NodeTerm(match_fields=(Requirement("metadata.name", "In", (node,)),)),)
        terms += device.node_terms or ()
    expressions = dict.fromkeys(each for term in terms for each in term.match_expressions)
    fields = dict.fromkeys(each for term in terms for each in term.match_fields)
    return (NodeTerm(tuple(expressions), tuple(fields)),) if terms else None
