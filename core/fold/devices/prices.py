"""Works out what each device of a job's claims costs, where quota is in a `DeviceMeter`'s units.

A job is admitted before it has devices, so each costs as much as the dearest one that its request could get.
"""

from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from moorage.core.cel.selector import device_selector
from moorage.core.framework.jobs import Lookup
from moorage.core.model.device_index import Inventory
from moorage.core.model.device_meters import DeviceMeter, DeviceQuery
from moorage.core.model.devices import Device, DeviceNeeds, DeviceRequest, RequestPolicy, qualified
from moorage.core.model.pod import Cause
from moorage.core.model.terms import Terms
from moorage.core.reasons import WAITING_FOR_DEVICE

# In `ClusterState.dependents`, what a job depends on if any device bears on its cost.
INVENTORY = ("<inventory>", "")

# Tenants write the requests, and the fold cannot be interrupted. Past these bounds, selectors lower no price.
_MOST_QUERIES = 16
_MOST_STEPS = 100_000


def with_prices(terms: Terms, needs: Mapping[str, DeviceNeeds], inventory: Inventory, lookup: Lookup) -> Terms:
    """Return the terms with the price of each metered request of these roles, or with why one has none."""
    meters = terms.exchange.meters
    by_role = {role: [each for each in _requests(own) if each.device_class in meters] for role, own in needs.items()}
    if not (queries := list(dict.fromkeys(DeviceQuery.of(each) for own in by_role.values() for each in own))):
        return terms
    lookup.reads.add(INVENTORY)
    prices, obstacle = {}, terms.obstacle
    # The query of a whole class is for a request that has no price of its own, as after its template was replaced.
    for query in (*queries[:_MOST_QUERIES], *dict.fromkeys(DeviceQuery(each.device_class) for each in queries)):
        price = _price(inventory, query, meters[query.device_class])
        if price is None:
            resource = terms.exchange.device_classes[query.device_class]
            why = f"no device of class {query.device_class} suits its claims and says how much {resource} it takes"
            price, obstacle = _admitted_price(terms, by_role, resource), obstacle or Cause(WAITING_FOR_DEVICE, why)
        prices[query] = price
    return replace(terms, exchange=terms.exchange._replace(prices=prices), obstacle=obstacle)


def _requests(needs: DeviceNeeds) -> list[DeviceRequest]:
    return [
        each for claim in needs.claims for alternatives in claim.requests for each in alternatives if each.resources
    ]


def _admitted_price(terms: Terms, by_role: Mapping[str, list[DeviceRequest]], resource: str) -> int:
    """A driver withdraws its devices while it restarts. A job that runs on them keeps its quota meanwhile."""
    sizes, classes = terms.recorded.sizes if terms.recorded else {}, terms.exchange.device_classes
    counts = {
        role: sum(one.count for one in own if classes[one.device_class] == resource) for role, own in by_role.items()
    }
    return max(1, *(-(-sizes.get(role, {}).get(resource, 0) // count) for role, count in counts.items() if count))


@lru_cache(maxsize=256)
def _price(inventory: Inventory, query: DeviceQuery, meters: tuple[DeviceMeter, ...]) -> int | None:
    amounts = [
        (amount, device)
        for meter in meters
        for device in _devices(inventory, query.device_class, meter)
        if (amount := _thousandths(device, meter, query)) is not None
    ]
    selectors, steps, kinds = list(map(device_selector, query.selectors)), 0, set[object]()
    for amount, device in sorted(amounts, key=lambda each: -each[0]):
        if (kind := tuple(each.kind_of(device) for each in selectors)) not in kinds:
            kinds.add(kind)
            verdicts = [each.judge(device) for each in selectors]
            steps += sum(each.steps for each in verdicts)
            if steps > _MOST_STEPS or all(each.matches for each in verdicts):
                return max(-(-amount // 1000), 1)
    return None


@lru_cache(maxsize=16)
def _devices(inventory: Inventory, device_class: str, meter: DeviceMeter) -> list[Device]:
    devices = (device for _, pool in sorted(inventory.pools.items()) for device in pool.devices.values())
    own = (each for each in devices if each.driver == meter.driver and device_class in each.classes)
    return [each for each in own if not meter.selector or device_selector(meter.selector).judge(each).matches]


def _thousandths(device: Device, meter: DeviceMeter, query: DeviceQuery) -> int | None:
    """Return what the request would take of this device, or None if the device cannot serve it or does not say."""
    if not meter.is_capacity:
        consumed = [amount for key, amount in device.counters.items() if key.rpartition("/")[2] == meter.name]
        return sum(consumed) if consumed else None
    if (whole := device.capacity.get(name := qualified(meter.name, device.driver))) is None:
        return None
    if query.capacity is None:
        return whole
    asked = {qualified(key, device.driver): amount for key, amount in query.capacity}.get(name)
    amount = device.policies.get(name, RequestPolicy()).rounded(asked, whole)
    if amount is None or amount > whole:
        return None
    return amount if device.allow_multiple_allocations else whole
