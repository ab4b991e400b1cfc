"""Finds out how the container runtime must be told of a shared GPU, from NVIDIA's ClusterPolicy and the RuntimeClasses.

A pod that shares asks the device plugin for nothing, so only NVIDIA's own runtime or its NRI plugin can give it a GPU.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from moorage.core.api import Deleted, Kind, Object, Observed, Record, Site, StateSlice


class _Component(msgspec.Struct, frozen=True):
    enabled: bool = True


class _Cdi(msgspec.Struct, frozen=True, rename="camel"):
    enabled: bool | None = None
    nri_plugin_enabled: bool = False


class _Operator(msgspec.Struct, frozen=True, rename="camel"):
    runtime_class: str = ""


class _Spec(msgspec.Struct, frozen=True, rename="camel"):
    cdi: _Cdi = _Cdi()
    operator: _Operator = _Operator()
    toolkit: _Component = _Component()
    device_plugin: _Component = _Component()


class ClusterPolicy(msgspec.Struct, frozen=True):
    """The part of the GPU Operator's configuration that says how containers get their GPUs."""

    spec: _Spec = _Spec()


CLUSTER_POLICY = Kind(
    "nvidia.com/v1", "ClusterPolicy", "clusterpolicies", schema=ClusterPolicy, namespaced=False, optional=True
)
RUNTIME_CLASS: Kind[None] = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", namespaced=False, optional=True)

_DEFAULT_CLASS = "nvidia"
# The operator makes these beside its main class. The first knows GPUs only by their plain UUIDs.
_LEGACY_CLASS, _CDI_CLASS = "nvidia-legacy", "nvidia-cdi"
_CDI_BY_DEFAULT_SINCE = (25, 10)


class Runtime(NamedTuple):
    """How this cluster's containers get a shared GPU.

    Attributes:
        class_name: The RuntimeClass that a sharing pod needs. It is empty where the default runtime will do.
        cdi_kind: What qualifies a UUID as the name of a CDI device. It is empty without CDI.
        nri: The GPUs are named in an annotation for NVIDIA's NRI plugin, since its runtime is not installed.
    """

    class_name: str = ""
    cdi_kind: str = ""
    nri: bool = False

    def device_names(self, uuids: Iterable[str], pods_class: str) -> str:
        """Return the GPUs as the runtime of a pod with this class knows them."""
        prefix = f"{self.cdi_kind}=" if self.cdi_kind and pods_class != _LEGACY_CLASS else ""
        return ",".join(prefix + uuid for uuid in uuids)

    def serves(self, pods_class: str) -> bool:
        """Say whether a pod with this class gets its GPU, as far as can be told.

        Without CDI it cannot be told, since NVIDIA's runtime may be the default.
        """
        return not self.cdi_kind or self.nri or pods_class in {self.class_name, _LEGACY_CLASS, _CDI_CLASS} - {""}


def detect(policies: Iterable[Object[ClusterPolicy]], configured_class: str) -> Runtime:
    """Work the runtime out from the oldest ClusterPolicy, if any. The class that it names may not exist."""
    policy = min(policies, key=lambda each: (each.created, each.name), default=None)
    if policy is None or policy.body is None:
        return Runtime(configured_class or _DEFAULT_CLASS)
    spec = policy.body.spec
    class_name = configured_class or spec.operator.runtime_class or _DEFAULT_CLASS
    if not (_has_cdi_by_default(policy) if spec.cdi.enabled is None else spec.cdi.enabled):
        # The operator's toolkit then serves every pod. Under CRI-O it does so by a hook, and its class has no handler.
        return Runtime(configured_class if spec.toolkit.enabled else class_name)
    if spec.cdi.nri_plugin_enabled:
        return Runtime(configured_class, "k8s.device-plugin.nvidia.com/gpu", nri=True)
    # The operator's device plugin writes the CDI specs of the first kind. The runtime makes up those of the second.
    vendor = "k8s.device-plugin.nvidia.com" if spec.device_plugin.enabled else "runtime.nvidia.com"
    return Runtime(class_name, f"{vendor}/gpu")


def _has_cdi_by_default(policy: Object[ClusterPolicy]) -> bool:
    version = re.match(r"v?([0-9]+)\.([0-9]+)", policy.labels.get("app.kubernetes.io/version", ""))
    return version is None or (int(version[1]), int(version[2])) >= _CDI_BY_DEFAULT_SINCE


def _follow(names: frozenset[str], record: Record) -> frozenset[str]:
    """Keep the names of the ClusterPolicies, since a `Site` finds objects only by name."""
    event = record.event
    if isinstance(event, Observed) and event.object.kind == CLUSTER_POLICY.id and event.object.name not in names:
        return names | {event.object.name}
    if names and isinstance(event, Deleted) and event.kind == CLUSTER_POLICY.id:
        return names - {event.key}
    return names


POLICY_NAMES = StateSlice[frozenset[str]](
    "gpu-cluster-policies", type=frozenset[str], initial=frozenset(), reduce=_follow, shown=lambda _: None
)


def policies_of(site: Site) -> Iterator[Object[ClusterPolicy]]:
    return filter(None, (site.get(CLUSTER_POLICY, name) for name in site.slice(POLICY_NAMES)))
