"""The kinds of `resource.k8s.io`, with the fields that scheduling reads.

The schemas accept any text where Kubernetes has an enum or a quantity. A claim that could not be read would hide the
devices that it holds, so a value that is not understood is only refused when something is to be allocated for it.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from moorage.core.model.base import Value
from moorage.core.model.devices import DeviceTaint, DeviceToleration
from moorage.core.model.objects import Kind
from moorage.core.model.selectors import NodeTerm
from moorage.core.model.start_terms import StartTerms

T = TypeVar("T")

Quantity = str | int | float

_TERMS_DRIVER = "terms.moorage.dev"

# The extended resource that every class answers to is this and the class's name.
IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"


class Cel(Value, frozen=True):
    expression: str = ""


class DeviceSelector(Value, frozen=True):
    cel: Cel = Cel()


class Opaque(Value, frozen=True):
    """A driver's parameters. They are kept as JSON text, which is hashable and cannot be nested too deep to log."""

    driver: str = ""
    parameters: Any = "{}"

    def __post_init__(self) -> None:
        if not isinstance(self.parameters, str):
            force_setattr(self, "parameters", msgspec.json.encode(self.parameters).decode())


class DeviceConfig(Value, frozen=True):
    requests: tuple[str, ...] = ()
    opaque: Opaque | None = None


class NodeSelector(Value, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class ClassSpec(Value, frozen=True):
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[DeviceConfig, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Value, frozen=True):
    spec: ClassSpec = ClassSpec()


class Attribute(Value, frozen=True):
    integer: int | None = msgspec.field(default=None, name="int")
    boolean: bool | None = msgspec.field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class ValidRange(Value, frozen=True):
    min: Quantity | None = None
    max: Quantity | None = None
    step: Quantity | None = None


class CapacityPolicy(Value, frozen=True):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: ValidRange = ValidRange()


class Capacity(Value, frozen=True):
    """A capacity or a counter."""

    value: Quantity
    request_policy: CapacityPolicy | None = None


class CounterSet(Value, frozen=True):
    name: str
    counters: Mapping[str, Capacity] = {}


class Consumption(Value, frozen=True):
    counter_set: str
    counters: Mapping[str, Capacity] = {}


class SliceDevice(Value, frozen=True):
    name: str
    attributes: Mapping[str, Attribute] = {}
    capacity: Mapping[str, Capacity] = {}
    consumes_counters: tuple[Consumption, ...] = ()
    taints: tuple[DeviceTaint, ...] = ()
    allow_multiple_allocations: bool = False
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()


class PoolRef(Value, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Value, frozen=True):
    """A ResourceSlice's `spec`: devices that a driver publishes, and the nodes that can reach them."""

    driver: str
    pool: PoolRef
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    shared_counters: tuple[CounterSet, ...] = ()
    devices: tuple[SliceDevice, ...] = ()

    def __post_init__(self) -> None:
        for each in () if self.node_name or self.node_selector or self.all_nodes else self.devices:
            if not (each.node_name or each.node_selector or each.all_nodes):
                raise ValueError(f"device {each.name} needs a nodeName, a nodeSelector or allNodes")


class ResourceSlice(Value, frozen=True):
    spec: SliceSpec


class TaintSelector(Value, frozen=True):
    """Which devices a rule taints. The last two fields are gone from Kubernetes 1.35 on."""

    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class_name: str | None = None
    selectors: tuple[DeviceSelector, ...] = ()


class TaintRuleSpec(Value, frozen=True):
    taint: DeviceTaint
    device_selector: TaintSelector | None = None


class DeviceTaintRule(Value, frozen=True):
    spec: TaintRuleSpec


class CapacityRequests(Value, frozen=True):
    requests: Mapping[str, Quantity] = {}


class ExactRequest(Value, frozen=True):
    """The `exactly` of a request or, with a name, an entry of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequests | None = None


class Request(Value, frozen=True):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()


class Constraint(Value, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Value, frozen=True):
    """A ResourceClaim's `spec.devices`: its requests, the constraints between them, and driver configuration."""

    # The API server writes null for none.
    listed_requests: tuple[Request, ...] | None = msgspec.field(default=None, name="requests")
    constraints: tuple[Constraint, ...] = ()
    config: tuple[DeviceConfig, ...] = ()

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.listed_requests or ()


class ClaimSpec(Value, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class Result(Value, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str = msgspec.field(default="", name="shareID")
    consumed_capacity: Mapping[str, Quantity] = {}
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()


class AllocatedConfig(Value, frozen=True):
    source: str = ""
    opaque: Opaque | None = None


class Results(Value, frozen=True):
    """A claim's `status.allocation.devices`."""

    results: tuple[Result, ...] = ()
    config: tuple[AllocatedConfig, ...] = ()

    @property
    def terms(self) -> StartTerms | None:
        """What `config_for` wrote, if Moorage made the allocation."""
        given = (each.opaque for each in self.config if each.source == "FromClass" and each.opaque)
        return next((StartTerms.parse(each.parameters) for each in given if each.driver == _TERMS_DRIVER), None)

    @staticmethod
    def config_for(terms: StartTerms) -> dict[str, Any]:
        """Return the entry of `config` that marks an allocation as made by Moorage, for a pod with these terms.

        Drivers skip other drivers' entries. A tenant can neither write one from a class nor edit an allocation.
        """
        shared = replace(terms, gang=None, replica=False, claims=())
        return {"source": "FromClass", "opaque": {"driver": _TERMS_DRIVER, "parameters": msgspec.to_builtins(shared)}}


class AllocationResult(Value, frozen=True):
    devices: Results = Results()
    node_selector: NodeSelector | None = None


class Consumer(Value, frozen=True):
    """An entry of `status.reservedFor`."""

    resource: str
    name: str
    uid: str = ""
    api_group: str = ""


class Condition(Value, frozen=True):
    type: str = ""
    status: str = ""


class DeviceStatus(Value, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    conditions: tuple[Condition, ...] | None = None


class ClaimStatus(Value, frozen=True):
    allocation: AllocationResult | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[DeviceStatus, ...] = ()


class ResourceClaim(Value, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()


class TemplateSpec(Value, frozen=True):
    spec: ClaimSpec = ClaimSpec()


class ResourceClaimTemplate(Value, frozen=True):
    spec: TemplateSpec


def _kind(schema: type[T], plural: str, *, namespaced: bool = False, oldest: str = "v1beta2") -> Kind[T]:
    version, *others = (f"resource.k8s.io/{each}" for each in dict.fromkeys(("v1", "v1beta2", oldest)))
    return Kind(
        version,
        schema.__name__,
        plural,
        schema=schema,
        namespaced=namespaced,
        optional=True,
        other_versions=tuple(others),
    )


DEVICE_CLASS = _kind(DeviceClass, "deviceclasses")
RESOURCE_SLICE = _kind(ResourceSlice, "resourceslices")
DEVICE_TAINT_RULE = _kind(DeviceTaintRule, "devicetaintrules", oldest="v1alpha3")
RESOURCE_CLAIM = _kind(ResourceClaim, "resourceclaims", namespaced=True)
CLAIM_TEMPLATE = _kind(ResourceClaimTemplate, "resourceclaimtemplates", namespaced=True)

DRA_KINDS: tuple[Kind[Any], ...] = (DEVICE_CLASS, RESOURCE_SLICE, DEVICE_TAINT_RULE, RESOURCE_CLAIM, CLAIM_TEMPLATE)
