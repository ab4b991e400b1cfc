"""Builds a `DevicePool` from its ResourceSlices, with each device's classes and taints worked out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage.core.cel.selector import Verdict, device_selector
from moorage.core.model import dra
from moorage.core.model.devices import Device, DevicePool, DeviceTaint, RequestPolicy, qualified
from moorage.core.model.quantity import parse_thousandths

_BARRING = ("NoSchedule", "NoExecute")
_MATCH = Verdict(True, "", 0)


def pool_of(
    key: str,
    slices: Mapping[str, dra.SliceSpec],
    classes: Mapping[str, dra.ClassSpec],
    rules: Sequence[dra.TaintRuleSpec],
) -> DevicePool:
    """Return the pool that these slices, by name, make. Only those of its newest generation count."""
    newest = max(each.pool.generation for each in slices.values())
    slices = {name: each for name, each in sorted(slices.items()) if each.pool.generation == newest}
    nodes = {each.node_name or one.node_name for each in slices.values() for one in each.devices}
    nodes = nodes or {each.node_name for each in slices.values()}
    pool = DevicePool(key=key, node=nodes.pop() if len(nodes) == 1 else "")
    try:
        counters = dict(_counters(slices))
        found = [_device(one, name, slices) for name, each in slices.items() for one in each.devices]
    except ValueError as error:
        return replace(pool, problem=f"is invalid: {error}")
    devices = {each.name: _with_taints(_with_classes(each, classes), rules) for each in found}
    return replace(pool, devices=devices, counters=counters, problem=_problem(slices, found, counters))


def _problem(slices: Mapping[str, dra.SliceSpec], devices: Sequence[Device], counters: Mapping[str, int]) -> str:
    if any(each.pool.resource_slice_count != len(slices) for each in slices.values()):
        return "is incomplete"
    if any(count > 1 for count in Counter(each.name for each in devices).values()):
        return "is invalid: it lists a device twice"
    if any(name not in counters for each in devices for name in each.counters):
        return "is invalid: a device consumes a counter that it does not have"
    return ""


def _counters(slices: Mapping[str, dra.SliceSpec]) -> Iterator[tuple[str, int]]:
    for name, each in slices.items():
        for counter_set in each.shared_counters:
            for counter, amount in counter_set.counters.items():
                yield f"{name}/{counter_set.name}/{counter}", parse_thousandths(amount.value)


def _consumed(listed: dra.SliceDevice, own: str, slices: Mapping[str, dra.SliceSpec]) -> Iterator[tuple[str, int]]:
    """A counter set is in the device's own slice up to Kubernetes 1.34, and from then on in another of its pool."""
    for each in listed.consumes_counters:
        having = (
            name for name in (own, *slices) for one in slices[name].shared_counters if one.name == each.counter_set
        )
        home = next(having, own)
        for counter, amount in each.counters.items():
            yield f"{home}/{each.counter_set}/{counter}", parse_thousandths(amount.value)


def _device(listed: dra.SliceDevice, own: str, slices: Mapping[str, dra.SliceSpec]) -> Device:
    spec = slices[own]
    selector = spec.node_selector or listed.node_selector
    capacity = {qualified(name, spec.driver): each for name, each in listed.capacity.items()}
    attributes = ((qualified(name, spec.driver), _typed(each)) for name, each in listed.attributes.items())
    return Device(
        driver=spec.driver,
        pool=spec.pool.name,
        name=listed.name,
        attributes={name: value for name, value in attributes if value},
        capacity={name: parse_thousandths(each.value) for name, each in capacity.items()},
        policies={name: _policy(each.request_policy) for name, each in capacity.items() if each.request_policy},
        listed_as={qualified(name, spec.driver): name for name in listed.capacity if "/" not in name},
        counters=dict(_consumed(listed, own, slices)),
        taints=listed.taints,
        allow_multiple_allocations=listed.allow_multiple_allocations,
        node=spec.node_name or listed.node_name,
        node_terms=selector.node_selector_terms if selector else None,
        binds_to_node=listed.binds_to_node,
        binding_conditions=listed.binding_conditions,
        binding_failure_conditions=listed.binding_failure_conditions,
    )


def _typed(attribute: dra.Attribute) -> tuple[str, int | bool | str] | None:
    values = attribute.integer, attribute.boolean, attribute.string, attribute.version
    typed = zip(("int", "bool", "string", "version"), values, strict=True)
    return next(((name, value) for name, value in typed if value is not None), None)


def _policy(policy: dra.CapacityPolicy) -> RequestPolicy:
    given = policy.default, policy.valid_range.min, policy.valid_range.max, policy.valid_range.step
    default, least, most, step = (None if each is None else parse_thousandths(each) for each in given)
    return RequestPolicy(default, tuple(sorted(map(parse_thousandths, policy.valid_values))), least, most, step)


def _verdict(selectors: Iterable[dra.DeviceSelector], device: Device) -> Verdict:
    """Return the verdict of the first selector that does not match."""
    verdicts = (device_selector(each.cel.expression).judge(device) for each in selectors)
    return next((verdict for verdict in verdicts if not verdict.matches), _MATCH)


def _with_classes(device: Device, classes: Mapping[str, dra.ClassSpec]) -> Device:
    verdicts = {name: _verdict(each.selectors, device) for name, each in classes.items()}
    return replace(
        device,
        classes=frozenset(name for name, verdict in verdicts.items() if verdict.matches),
        faults={name: verdict.error for name, verdict in verdicts.items() if verdict.error},
    )


def _with_taints(device: Device, rules: Sequence[dra.TaintRuleSpec]) -> Device:
    added: list[DeviceTaint] = [rule.taint for rule in rules if _is_selected(device, rule.device_selector)]
    return replace(device, taints=tuple(taint for taint in (*device.taints, *added) if taint.effect in _BARRING))


def _is_selected(device: Device, selector: dra.TaintSelector | None) -> bool:
    if selector is None:
        return False
    names = (selector.driver, device.driver), (selector.pool, device.pool), (selector.device, device.name)
    return (
        all(wanted in (None, name) for wanted, name in names)
        and selector.device_class_name in (None, *device.classes)
        and _verdict(selector.selectors, device).matches
    )
