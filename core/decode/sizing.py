"""`size_pod`, the one function that works out a pod's effective requests, and the fields that it reads."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from moorage.core.decode.metadata import Quantities, Wire, thousandths, whole_units
from moorage.core.errors import FieldError
from moorage.core.model.devices import ContainerResources
from moorage.core.model.quantity import format_amount
from moorage.core.model.resources import LARGEST_AMOUNT, Resources, add, larger

PortNumber = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Requirements(Wire):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Wire):
    container_port: PortNumber = 0
    host_port: PortNumber = 0
    protocol: Literal["", "TCP", "UDP", "SCTP"] = ""
    host_ip: str = msgspec.field(default="", name="hostIP")


class RestartRule(Wire):
    action: str = ""


class Container(Wire):
    """The fields of a pod's container that decide what it requests, its host ports and whether it restarts."""

    name: str = ""
    resources: Requirements | None = None
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()

    @property
    def is_sidecar(self) -> bool:
        return self.restart_policy == "Always"


class SizedSpec(Wire):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Requirements | None = None
    overhead: Quantities = {}


class Termination(Wire):
    finished_at: datetime | None = None
    exit_code: int = 0


class ContainerState(Wire):
    terminated: Termination | None = None


class ContainerStatus(Wire):
    name: str = ""
    state: ContainerState | None = None
    resources: Requirements | None = None
    allocated_resources: Quantities = {}


class Condition(Wire):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class ClaimStatus(Wire):
    name: str = ""
    resource_claim_name: str = ""


class Status(Wire):
    """The fields of a pod's `status` that the scheduler reads, such as its phase and allocated resources."""

    phase: str = ""
    start_time: datetime | None = None
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimStatus, ...] = ()
    extended_resource_claim_status: ClaimStatus | None = None
    # Those of the whole pod.
    resources: Requirements | None = None
    allocated_resources: Quantities = {}

    def condition(self, name: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == name), None)


def requests_of_spec(spec: Mapping[str, Any]) -> Resources:
    """Return the effective requests of a pod spec. Raise FieldError or msgspec.ValidationError if it is malformed."""
    return size_pod(msgspec.convert(spec, SizedSpec), Status())


def size_pod(spec: SizedSpec, status: Status) -> Resources:
    """Return a pod's effective requests. It applies the API server's defaults, so a template can be sized too."""
    total = _containers_request(spec, status)
    if spec.resources:
        declared = _pod_level_request(spec.resources, spec)
        held = _during_resize(status, "status", declared, status) if status.resources else declared
        total = {**total, **{name: held.get(name, amount) for name, amount in declared.items()}}
    if spec.overhead:
        total = add(total, thousandths(spec.overhead, "spec.overhead"))
    requests = whole_units(total)
    for name, amount in requests.items():
        if amount > LARGEST_AMOUNT:
            limit = format_amount(name, LARGEST_AMOUNT)
            raise FieldError("spec", f"the request for {name} is over the limit of {limit}")
    return requests | {"pods": 1}


def _containers_request(spec: SizedSpec, status: Status) -> Resources:
    """Return the larger of what runs together and what any init container needs.

    It takes linear time, since even a pod that is past the limits is sized if it runs.
    """
    running: dict[str, int] = {}
    starting: dict[str, int] = {}
    statuses = status.container_statuses + status.init_container_statuses
    seen = {each.name: each for each in reversed(statuses) if each.resources is not None} if statuses else {}
    for field, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for index, container in enumerate(containers):
            request = _declared(container, f"spec.{field}[{index}].resources")
            if field == "initContainers" and not container.is_sidecar:
                for name, amount in request.items():
                    starting[name] = max(starting.get(name, 0), running.get(name, 0) + amount)
                continue
            if container.name in seen:
                request = _during_resize(seen[container.name], "status.containerStatuses[]", request, status)
            for name, amount in request.items():
                running[name] = running.get(name, 0) + amount
    return larger(running, starting) if starting else running


def extended_by_container(spec: SizedSpec) -> tuple[ContainerResources, ...]:
    """List each container's extended resources, the init containers first."""
    listed = []
    for containers, is_init in ((spec.init_containers, True), (spec.containers, False)):
        for each in containers:
            amounts = whole_units({name: amount for name, amount in _declared(each, "").items() if "/" in name})
            listed.append(ContainerResources(each.name, amounts, is_init and not each.is_sidecar))
    return tuple(listed)


def _declared(container: Container, field: str) -> Resources:
    """Return the container's requests, which default to its limits."""
    if container.resources is None:
        return {}
    limits = thousandths(container.resources.limits, f"{field}.limits")
    return {**limits, **thousandths(container.resources.requests, f"{field}.requests")}


def _during_resize(seen: ContainerStatus | Status, field: str, declared: Resources, status: Status) -> Resources:
    """Return the most that a container or a pod has, was allotted or will get, which is what the kubelet counts."""
    assert seen.resources is not None
    actual = thousandths(seen.resources.requests, f"{field}.resources.requests")
    held = larger(actual, thousandths(seen.allocated_resources, f"{field}.allocatedResources"))
    resize = status.condition("PodResizePending")
    return held if resize and resize.reason == "Infeasible" else larger(held, declared)


def _pod_level_request(declared: Requirements, spec: SizedSpec) -> Resources:
    """Return the requests of `spec.resources`, defaulted as the API server does."""
    # A container that asks for 0 of something still decides it.
    containers = {name for each in spec.init_containers + spec.containers for name in _declared(each, "")}
    # Huge pages cannot be overcommitted, so their limit is their request whatever the containers ask for.
    limits = thousandths(declared.limits, "spec.resources.limits")
    implied = {name: limit for name, limit in limits.items() if name not in containers or name.startswith("hugepages-")}
    amounts = {**implied, **thousandths(declared.requests, "spec.resources.requests")}
    return {
        name: amount for name, amount in amounts.items() if name in ("cpu", "memory") or name.startswith("hugepages-")
    }
