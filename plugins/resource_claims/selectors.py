"""Holds back a pod whose CEL selectors fail, or whose claims cost too much to try, before any node is tried."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from moorage.core.api import WAITING_FOR_DEVICE, Cause, Device, Inventory, Pod, View, device_selector

# The steps that a pod's selectors may take over all the kinds of device, besides a few for each device of the cluster.
# A selector that reads a device's uuid is run for each device. A step takes well under a microsecond.
_MOST_STEPS, _STEPS_PER_DEVICE = 500_000, 400
# What it counts to try one alternative on one device. So few of those, with no selectors, are always within bounds.
_STEPS_PER_VISIT, _FEW = 20, 16


class _Trial(NamedTuple):
    """The outcome of running selectors on a class's devices: the steps, and the error on some device of each node."""

    steps: int
    errors: dict[str, str]


def could_fail(pod: Pod) -> bool:
    requests = pod.devices.open_requests() if pod.devices else []
    return (
        bool(pod.devices and pod.devices.has_faults) or len(requests) > _FEW or any(one.selectors for one in requests)
    )


def check(pod: Pod, view: View) -> Cause | None:
    """As in kube-scheduler, an error is no mismatch. It counts if the pod's node affinity lets it reach the device."""
    assert pod.devices is not None
    inventory = view.devices.inventory
    sizes = _class_sizes(inventory)
    visits = sum(
        sizes[one.device_class] * (_STEPS_PER_VISIT + len(one.selectors)) for one in pod.devices.open_requests()
    )
    if (left := _budget(inventory) - visits) < 0:
        return Cause(
            WAITING_FOR_DEVICE, "its claims have too many requests and alternatives to try on this cluster's devices"
        )
    for device_class, selectors in dict.fromkeys(
        (one.device_class, one.selectors) for one in pod.devices.open_requests()
    ):
        steps, errors = _trial(inventory, device_class, selectors)
        if (left := left - steps) < 0:
            return Cause(
                WAITING_FOR_DEVICE, "the CEL selectors of its claims take too many steps on this cluster's devices"
            )
        for name, error in errors.items():
            info = view.node(name)
            labels = info.node.labels if info else {}
            if not name or (
                info and (pod.node_terms is None or any(one.matches(name, labels) for one in pod.node_terms))
            ):
                return Cause(WAITING_FOR_DEVICE, error)
    return None


@lru_cache(maxsize=4)
def _class_sizes(inventory: Inventory) -> Counter[str]:
    return Counter(name for device in _usable_devices(inventory) for name in device.classes)


@lru_cache(maxsize=4)
def _budget(inventory: Inventory) -> int:
    return _MOST_STEPS + _STEPS_PER_DEVICE * sum(len(pool.devices) for pool in inventory.pools.values())


@lru_cache(maxsize=1024)
def _trial(inventory: Inventory, device_class: str, expressions: tuple[str, ...]) -> _Trial:
    selectors, budget = [device_selector(each) for each in expressions], _budget(inventory)
    steps, errors = 0, dict[str, str]()
    verdicts: list[dict[Hashable, tuple[bool, str]]] = [{} for _ in selectors]
    for device in _usable_devices(inventory):
        if error := device.faults.get(device_class):
            errors.setdefault(device.node, f'a selector of deviceclass "{device_class}" {_fails_on(device)}: {error}')
        for selector, known in zip(selectors, verdicts, strict=True) if device_class in device.classes else ():
            if (kind := selector.kind_of(device)) not in known:
                verdict = selector.judge(device)
                known[kind], steps = (verdict.matches, verdict.error), steps + verdict.steps
            matches, error = known[kind]
            if error:
                errors.setdefault(device.node, f"a selector of its claim {_fails_on(device)}: {error}")
            if steps > budget:
                return _Trial(steps, errors)
            if not matches:
                break
    return _Trial(steps, errors)


def _usable_devices(inventory: Inventory) -> Iterator[Device]:
    for key in sorted(inventory.pools):
        if not (pool := inventory.pools[key]).problem:
            yield from pool.devices.values()


def _fails_on(device: Device) -> str:
    return f"fails on device {device.driver}/{device.pool}/{device.name}"
