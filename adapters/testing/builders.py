"""Builders of manifests. Each method returns a new builder, so one can be the template of many."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from moorage.core.simulation.api_server import ARRIVAL, RUNTIME

Quantity = str | int | float
Labels = Mapping[str, str]

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_OUR_API = "moorage.dev/v1alpha1"
_HOSTNAME = "kubernetes.io/hostname"


class Builder:
    """An immutable manifest, or a part of one."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    def build(self) -> dict[str, Any]:
        """Return the manifest as plain data, ready for an API server or a YAML file."""
        return copy.deepcopy(self._content)

    def merge(self, fields: Mapping[str, Any]) -> Self:
        """Merge in any fields: mappings merge, lists are appended to, and None removes a key."""
        changed = copy.copy(self)
        changed._content = merged(self._content, fields)
        return changed


class ResourceListBuilder(Builder):
    """Amounts by resource name."""

    def __init__(self) -> None:
        super().__init__({})

    def resource(self, name: str, quantity: Quantity) -> Self:
        return self.merge({name: str(quantity)})

    def cpu(self, quantity: Quantity) -> Self:
        return self.resource("cpu", quantity)

    def memory(self, quantity: Quantity) -> Self:
        return self.resource("memory", quantity)

    def gpus(self, count: int) -> Self:
        return self.resource("nvidia.com/gpu", count)

    def mig(self, profile: str, count: int = 1) -> Self:
        """A profile is written as `1g.5gb`."""
        return self.resource(f"nvidia.com/mig-{profile}", count)

    def pods(self, count: int) -> Self:
        return self.resource("pods", count)


Resources = ResourceListBuilder | Mapping[str, Quantity] | None


class OwnerBuilder(Builder):
    """An owner reference. It is the controller unless told otherwise."""

    def __init__(self, kind: str, name: str, api_version: str = "v1") -> None:
        uid = f"{kind}-{name}".lower()
        super().__init__({"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True})

    def uid(self, uid: str) -> Self:
        return self.merge({"uid": uid})

    def controller(self, is_controller: bool) -> Self:
        return self.merge({"controller": is_controller})


class ObjectBuilder(Builder):
    """An object with metadata."""

    def label(self, key: str, value: str) -> Self:
        return self.merge({"metadata": {"labels": {key: value}}})

    def annotation(self, key: str, value: str) -> Self:
        return self.merge({"metadata": {"annotations": {key: value}}})

    def uid(self, uid: str) -> Self:
        return self.merge({"metadata": {"uid": uid}})

    def owner(self, owner: OwnerBuilder) -> Self:
        return self.merge({"metadata": {"ownerReferences": [owner.build()]}})

    def arrives(self, seconds: float) -> Self:
        """In a simulation, create it so long after the start."""
        return self.annotation(ARRIVAL, f"{seconds:f}")


class NodeBuilder(ObjectBuilder):
    """A node with its hostname label and capacity for 110 pods."""

    def __init__(self, name: str) -> None:
        metadata = {"name": name, "labels": {_HOSTNAME: name}}
        status = {"allocatable": {"pods": "110"}, "capacity": {"pods": "110"}}
        super().__init__({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})

    def allocatable(self, resources: Resources = None, /, **named: Quantity) -> Self:
        """Keywords are resource names, and `gpus` for nvidia.com/gpu."""
        amounts = amounts_of(resources, named)
        return self.merge({"status": {"allocatable": amounts, "capacity": amounts}})

    def gpu_memory(self, mebibytes: int) -> Self:
        return self.label("nvidia.com/gpu.memory", str(mebibytes))

    def taint(self, key: str, value: str = "", effect: str = "NoSchedule") -> Self:
        return self.merge({"spec": {"taints": [{"key": key, "value": value, "effect": effect}]}})

    def cordoned(self) -> Self:
        return self.merge({"spec": {"unschedulable": True}})


class QueueBuilder(ObjectBuilder):
    """A Queue of Moorage."""

    def __init__(self, name: str) -> None:
        super().__init__({"apiVersion": _OUR_API, "kind": "Queue", "metadata": {"name": name}, "spec": {}})

    def guarantee(self, resources: Resources = None, /, *, pool: str = "", **named: Quantity) -> Self:
        return self._quota(pool, guarantee=amounts_of(resources, named))

    def limit(self, resources: Resources = None, /, *, pool: str = "", **named: Quantity) -> Self:
        return self._quota(pool, limit=amounts_of(resources, named))

    def lending_limit(self, resources: Resources = None, /, *, pool: str = "", **named: Quantity) -> Self:
        return self._quota(pool, lendingLimit=amounts_of(resources, named))

    def spec(self, **fields: Any) -> Self:
        """Set fields by their names in the manifest, such as `parent`, `weight` or `maxRunning`."""
        return self.merge({"spec": fields})

    def _quota(self, pool: str, **quota: dict[str, str]) -> Self:
        return self.spec(pools={pool: quota}) if pool else self.spec(**quota)


class PoolBuilder(ObjectBuilder):
    """A Pool of Moorage: the nodes that have these labels."""

    def __init__(self, name: str, node_labels: Labels) -> None:
        spec = {"nodeLabels": dict(node_labels)}
        super().__init__({"apiVersion": _OUR_API, "kind": "Pool", "metadata": {"name": name}, "spec": spec})

    def scales_to(self, resources: Resources = None, /, *, timeout: str | None = None, **named: Quantity) -> Self:
        return self.merge({"spec": {"scaling": {"maximum": amounts_of(resources, named), "timeout": timeout}}})


class PodBuilder(ObjectBuilder):
    """A pod for Moorage, with one container that asks for nothing."""

    def __init__(self, name: str, namespace: str = "default") -> None:
        spec = {"schedulerName": "moorage", "containers": [_container("main", {})]}
        metadata = {"name": name, "namespace": namespace}
        super().__init__({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    def named(self, name: str) -> Self:
        return self.merge({"metadata": {"name": name}})

    def replicas(self, count: int) -> list[Self]:
        """Return copies named NAME-0, NAME-1 and so on."""
        return [self.named(f"{self._content['metadata']['name']}-{index}") for index in range(count)]

    def requests(self, resources: Resources = None, /, **named: Quantity) -> Self:
        """Add to what the first container asks for. Keywords are resource names, and `gpus` for nvidia.com/gpu."""
        return self._first_container({"resources": requirements(amounts_of(resources, named))})

    def container(self, resources: Resources = None, /, **named: Quantity) -> Self:
        return self._another("containers", amounts_of(resources, named))

    def init_container(self, resources: Resources = None, /, **named: Quantity) -> Self:
        return self._another("initContainers", amounts_of(resources, named))

    def sidecar(self, resources: Resources = None, /, **named: Quantity) -> Self:
        return self._another("initContainers", amounts_of(resources, named), restartPolicy="Always")

    def gpu_fraction(self, fraction: float | str, devices: int = 1) -> Self:
        return self._share("gpu-fraction", fraction, devices)

    def gpu_memory(self, mebibytes: int, devices: int = 1) -> Self:
        return self._share("gpu-memory", mebibytes, devices)

    def host_port(self, port: int, protocol: str = "TCP", address: str = "") -> Self:
        entry = {"containerPort": port, "hostPort": port, "protocol": protocol, "hostIP": address}
        return self._first_container({"ports": [entry]})

    def gang(self, name: str, size: int) -> Self:
        return self.label("moorage.dev/gang", name).annotation("moorage.dev/gang-size", str(size))

    def queue(self, name: str) -> Self:
        return self.label("moorage.dev/queue", name)

    def time_limit(self, duration: str | float) -> Self:
        return self.annotation("moorage.dev/time-limit", str(duration))

    def topology(self, *, required: str = "", preferred: str = "") -> Self:
        given = {"moorage.dev/topology-required": required or None, "moorage.dev/topology-preferred": preferred or None}
        return self.merge({"metadata": {"annotations": given}})

    def non_preemptible(self) -> Self:
        return self.annotation("moorage.dev/preemptible", "false")

    def grace(self, seconds: int) -> Self:
        return self._spec(terminationGracePeriodSeconds=seconds)

    def priority(self, value: int) -> Self:
        """For simulations. An API server takes only `priority_class`."""
        return self._spec(priority=value)

    def priority_class(self, name: str) -> Self:
        return self._spec(priorityClassName=name)

    def scheduler(self, name: str) -> Self:
        return self._spec(schedulerName=name)

    def on(self, node: str) -> Self:
        """Make it already bound."""
        return self._spec(nodeName=node)

    def phase(self, phase: str) -> Self:
        return self.merge({"status": {"phase": phase}})

    def gate(self, name: str) -> Self:
        return self._spec(schedulingGates=[{"name": name}])

    def runs_for(self, seconds: float) -> Self:
        """In a simulation, let it succeed so long after it starts."""
        return self.annotation(RUNTIME, f"{seconds:f}")

    def claim(self, name: str) -> Self:
        return self._spec(volumes=[{"name": name, "persistentVolumeClaim": {"claimName": name}}])

    def resource_claim(self, name: str) -> Self:
        """Use a ResourceClaim that exists apart from the pod."""
        return self._spec(resourceClaims=[{"name": name, "resourceClaimName": name}])

    def claim_template(self, name: str) -> Self:
        """Have a ResourceClaim made from a ResourceClaimTemplate."""
        return self._spec(resourceClaims=[{"name": name, "resourceClaimTemplateName": name}])

    def tolerates(self, key: str = "", value: str | None = None, effect: str = "") -> Self:
        """With no value, any value is tolerated; with no key either, any taint."""
        operator = "Exists" if value is None else "Equal"
        return self._spec(tolerations=[{"key": key, "operator": operator, "value": value or "", "effect": effect}])

    def node_selector(self, key: str, value: str) -> Self:
        return self._spec(nodeSelector={key: value})

    def node_affinity(self, key: str, operator: str, values: Sequence[str] = (), *, weight: int | None = None) -> Self:
        """Add a term: required, and an alternative to the earlier ones, or with a weight, preferred."""
        term = {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}
        if weight is None:
            return self._spec(affinity={"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [term]}}})
        return self._spec(affinity={"nodeAffinity": {_PREFERRED: [{"weight": weight, "preference": term}]}})

    def affinity(self, labels: Labels, topology_key: str = _HOSTNAME, *, weight: int | None = None) -> Self:
        """Require the company of pods with these labels, or with a weight, prefer it."""
        return self._pod_term("podAffinity", labels, topology_key, weight)

    def anti_affinity(self, labels: Labels, topology_key: str = _HOSTNAME, *, weight: int | None = None) -> Self:
        return self._pod_term("podAntiAffinity", labels, topology_key, weight)

    def spread(
        self, labels: Labels, topology_key: str = _HOSTNAME, *, max_skew: int = 1, required: bool = True
    ) -> Self:
        constraint = {
            "labelSelector": {"matchLabels": dict(labels)},
            "topologyKey": topology_key,
            "maxSkew": max_skew,
            "whenUnsatisfiable": "DoNotSchedule" if required else "ScheduleAnyway",
        }
        return self._spec(topologySpreadConstraints=[constraint])

    def _share(self, key: str, amount: float | str, devices: int) -> Self:
        given = {key: str(amount), "gpu-fraction-num-devices": str(devices) if devices != 1 else None}
        return self.merge({"metadata": {"annotations": given}})

    def _pod_term(self, side: str, labels: Labels, topology_key: str, weight: int | None) -> Self:
        term = {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": topology_key}
        terms = {_REQUIRED: [term]} if weight is None else {_PREFERRED: [{"weight": weight, "podAffinityTerm": term}]}
        return self._spec(affinity={side: terms})

    def _spec(self, **fields: Any) -> Self:
        return self.merge({"spec": fields})

    def _first_container(self, fields: Mapping[str, Any]) -> Self:
        first, *others = self._content["spec"]["containers"]
        return self._spec(containers=None)._spec(containers=[merged(first, fields), *others])

    def _another(self, field: str, amounts: dict[str, str], **fields: str) -> Self:
        name = f"{field.lower().removesuffix('s')}-{len(self._content['spec'].get(field, ()))}"
        return self._spec(**{field: [_container(name, amounts) | fields]})


def _container(name: str, amounts: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "image": "registry.k8s.io/pause", "resources": requirements(amounts)}


def requirements(amounts: dict[str, str]) -> dict[str, Any]:
    # The API server demands a limit for what cannot be overcommitted.
    limits = {name: amount for name, amount in amounts.items() if "/" in name or name.startswith("hugepages-")}
    return {"requests": amounts, "limits": limits}


def amounts_of(resources: Resources, named: Mapping[str, Quantity]) -> dict[str, str]:
    listed = resources.build() if isinstance(resources, ResourceListBuilder) else resources or {}
    return {"nvidia.com/gpu" if name == "gpus" else name: str(amount) for name, amount in {**listed, **named}.items()}


def merged(base: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in fields.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merged(result.get(key, {}), value)
        elif isinstance(value, list):
            result[key] = [*result.get(key, ()), *copy.deepcopy(value)]
        else:
            result[key] = value
    return result
