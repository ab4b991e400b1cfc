"""Builders of the objects of Dynamic Resource Allocation: classes, slices, claims and their templates."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from moorage.adapters.testing.builders import Builder, Labels, ObjectBuilder, Quantity

_API = "resource.k8s.io/v1"
_NVIDIA = "gpu.nvidia.com"


def _selectors(expression: str) -> list[dict[str, Any]]:
    return [{"cel": {"expression": expression}}]


def _values(amounts: Mapping[str, Quantity]) -> dict[str, Any]:
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def _opaque(driver: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {"opaque": {"driver": driver, "parameters": dict(parameters)}}


class DeviceClassBuilder(ObjectBuilder):
    """A DeviceClass of all a driver's devices. By default the driver has the class's name."""

    def __init__(self, name: str = _NVIDIA, driver: str = "") -> None:
        spec = {"selectors": _selectors(f"device.driver == '{driver or name}'")}
        super().__init__({"apiVersion": _API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec})

    def where(self, expression: str) -> Self:
        """Add a CEL selector."""
        return self.merge({"spec": {"selectors": _selectors(expression)}})

    def extended_resource(self, name: str) -> Self:
        return self.merge({"spec": {"extendedResourceName": name}})

    def config(self, driver: str, parameters: Mapping[str, Any]) -> Self:
        return self.merge({"spec": {"config": [_opaque(driver, parameters)]}})


class DeviceBuilder(Builder):
    """A device of a ResourceSlice."""

    def __init__(self, name: str) -> None:
        super().__init__({"name": name})

    def attribute(self, name: str, value: int | bool | str) -> Self:
        kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "string"
        return self.merge({"attributes": {name: {kind: value}}})

    def version(self, name: str, value: str) -> Self:
        return self.merge({"attributes": {name: {"version": value}}})

    def capacity(self, name: str, amount: Quantity, policy: Mapping[str, Any] | None = None) -> Self:
        """`policy` is its `requestPolicy`."""
        return self.merge({"capacity": {name: {"value": str(amount), **({"requestPolicy": policy} if policy else {})}}})

    def shareable(self) -> Self:
        return self.merge({"allowMultipleAllocations": True})

    def consumes(self, counter_set: str, counters: Mapping[str, Quantity]) -> Self:
        return self.merge({"consumesCounters": [{"counterSet": counter_set, "counters": _values(counters)}]})

    def taint(self, key: str, effect: str = "NoSchedule") -> Self:
        return self.merge({"taints": [{"key": key, "effect": effect}]})

    def binding_conditions(self, ready: str, failed: str) -> Self:
        return self.merge({"bindsToNode": True, "bindingConditions": [ready], "bindingFailureConditions": [failed]})


class ResourceSliceBuilder(ObjectBuilder):
    """A ResourceSlice that is a whole pool, named after its node."""

    def __init__(self, node: str, driver: str = _NVIDIA, name: str = "") -> None:
        spec = {"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}
        metadata = {"name": name or f"{node}-{driver}"}
        super().__init__({"apiVersion": _API, "kind": "ResourceSlice", "metadata": metadata, "spec": spec})

    def devices(self, *devices: DeviceBuilder) -> Self:
        return self.merge({"spec": {"devices": [each.build() for each in devices]}})

    def gpus(self, count: int, **attributes: int | bool | str) -> Self:
        """Add like devices, named `gpu-0` and so on from the number that it has."""
        first, devices = len(self._content["spec"].get("devices", ())), []
        for index in range(first, first + count):
            devices.append(DeviceBuilder(f"gpu-{index}"))
            for name, value in attributes.items():
                devices[-1] = devices[-1].attribute(name, value)
        return self.devices(*devices)

    def counters(self, name: str, counters: Mapping[str, Quantity]) -> Self:
        return self.merge({"spec": {"sharedCounters": [{"name": name, "counters": _values(counters)}]}})

    def pool(self, *, generation: int = 1, slices: int = 1) -> Self:
        return self.merge({"spec": {"pool": {"generation": generation, "resourceSliceCount": slices}}})

    def reached_from(self, labels: Labels) -> Self:
        """Put the devices on a network, which the nodes with these labels reach. With no labels all do."""
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": [labels[key]]} for key in labels]}
        reach = {"nodeSelector": {"nodeSelectorTerms": [term]}} if labels else {"allNodes": True}
        return self.merge({"spec": {"nodeName": None, **reach}})


class DeviceTaintRuleBuilder(ObjectBuilder):
    """A DeviceTaintRule. The keywords are `driver`, `pool` and `device`, and with none it taints every device."""

    def __init__(self, name: str, key: str, effect: str = "NoSchedule", **selector: str) -> None:
        spec = {"taint": {"key": key, "effect": effect}, "deviceSelector": selector}
        fields = {"kind": "DeviceTaintRule", "metadata": {"name": name}, "spec": spec}
        super().__init__({"apiVersion": "resource.k8s.io/v1alpha3", **fields})


class DeviceRequestBuilder(Builder):
    """A request of a claim, or one of its alternatives."""

    def __init__(self, name: str = "gpu", device_class: str = _NVIDIA, count: int = 1) -> None:
        super().__init__({"name": name, "deviceClassName": device_class, "count": count})

    def all(self) -> Self:
        return self.merge({"allocationMode": "All", "count": None})

    def where(self, expression: str) -> Self:
        """Add a CEL selector."""
        return self.merge({"selectors": _selectors(expression)})

    def admin_access(self) -> Self:
        return self.merge({"adminAccess": True})

    def tolerates(self, key: str) -> Self:
        return self.merge({"tolerations": [{"key": key, "operator": "Exists"}]})

    def capacity(self, name: str, amount: Quantity) -> Self:
        return self.merge({"capacity": {"requests": {name: str(amount)}}})


class ResourceClaimBuilder(ObjectBuilder):
    """A ResourceClaim, which pods name and so can share."""

    _KIND = "ResourceClaim"

    def __init__(self, name: str, namespace: str = "default") -> None:
        metadata = {"name": name, "namespace": namespace}
        super().__init__({"apiVersion": _API, "kind": self._KIND, "metadata": metadata, "spec": {}})

    def request(self, request: DeviceRequestBuilder) -> Self:
        exactly = request.build()
        return self._add("requests", {"name": exactly.pop("name"), "exactly": exactly})

    def gpus(self, count: int) -> Self:
        return self.request(DeviceRequestBuilder(count=count))

    def first_available(self, name: str, *alternatives: DeviceRequestBuilder) -> Self:
        return self._add("requests", {"name": name, "firstAvailable": [each.build() for each in alternatives]})

    def match(self, attribute: str, requests: Sequence[str] = ()) -> Self:
        return self._add("constraints", {"matchAttribute": attribute, "requests": list(requests)})

    def distinct(self, attribute: str, requests: Sequence[str] = ()) -> Self:
        return self._add("constraints", {"distinctAttribute": attribute, "requests": list(requests)})

    def config(self, driver: str, parameters: Mapping[str, Any], requests: Sequence[str] = ()) -> Self:
        return self._add("config", {"requests": list(requests), **_opaque(driver, parameters)})

    def _add(self, field: str, entry: Mapping[str, Any]) -> Self:
        return self.merge({"spec": {"devices": {field: [entry]}}})


class ResourceClaimTemplateBuilder(ResourceClaimBuilder):
    """A ResourceClaimTemplate, from which each pod gets a claim of its own."""

    _KIND = "ResourceClaimTemplate"

    def _add(self, field: str, entry: Mapping[str, Any]) -> Self:
        return self.merge({"spec": {"spec": {"devices": {field: [entry]}}}})
