"""Builders of storage classes, their capacity, claims and volumes."""

from collections.abc import Sequence
from typing import Any, Self

from moorage.adapters.testing.builders import Labels, ObjectBuilder, Quantity

_STORAGE_API = "storage.k8s.io/v1"


class StorageClassBuilder(ObjectBuilder):
    """One that waits for the first consumer. Without a provisioner, it has only the volumes that exist."""

    def __init__(self, name: str, provisioner: str = "kubernetes.io/no-provisioner") -> None:
        fields = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
        super().__init__({"apiVersion": _STORAGE_API, "kind": "StorageClass", "metadata": {"name": name}, **fields})

    def immediate(self) -> Self:
        return self.merge({"volumeBindingMode": "Immediate"})

    def allows(self, key: str, values: Sequence[str]) -> Self:
        """Add an allowed topology."""
        return self.merge({"allowedTopologies": [{"matchLabelExpressions": [{"key": key, "values": list(values)}]}]})

    def driver(self) -> dict[str, Any]:
        """Return the CSIDriver by which its provisioner's capacity counts."""
        metadata, spec = {"name": self._content["provisioner"]}, {"storageCapacity": True}
        return {"apiVersion": _STORAGE_API, "kind": "CSIDriver", "metadata": metadata, "spec": spec}


class StorageCapacityBuilder(ObjectBuilder):
    """A CSIStorageCapacity. It serves every node unless told otherwise."""

    def __init__(self, name: str, storage_class: str, namespace: str = "default") -> None:
        fields = {"metadata": {"name": name, "namespace": namespace}, "storageClassName": storage_class}
        super().__init__({"apiVersion": _STORAGE_API, "kind": "CSIStorageCapacity", "nodeTopology": {}, **fields})

    def capacity(self, size: Quantity) -> Self:
        return self.merge({"capacity": str(size)})

    def maximum_volume_size(self, size: Quantity) -> Self:
        return self.merge({"maximumVolumeSize": str(size)})

    def topology(self, labels: Labels) -> Self:
        return self.merge({"nodeTopology": {"matchLabels": labels}})


class _StorageBuilder(ObjectBuilder):
    """What claims and volumes have in common."""

    def access(self, *modes: str) -> Self:
        """In place of ReadWriteOnce."""
        return self.merge({"spec": {"accessModes": None}}).merge({"spec": {"accessModes": list(modes)}})


class ClaimBuilder(_StorageBuilder):
    """A PersistentVolumeClaim."""

    def __init__(self, name: str, storage_class: str, size: Quantity = "1Gi", namespace: str = "default") -> None:
        resources = {"requests": {"storage": str(size)}}
        spec = {"storageClassName": storage_class, "accessModes": ["ReadWriteOnce"], "resources": resources}
        metadata = {"name": name, "namespace": namespace}
        super().__init__({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})

    def bound_to(self, volume: str) -> Self:
        return self.merge({"spec": {"volumeName": volume}}).annotation("pv.kubernetes.io/bind-completed", "yes")


class VolumeBuilder(_StorageBuilder):
    """A PersistentVolume of a CSI driver."""

    def __init__(self, name: str, storage_class: str, size: Quantity = "1Gi", driver: str = "csi.example.com") -> None:
        spec = {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": str(size)},
            "csi": {"driver": driver, "volumeHandle": name},
        }
        super().__init__({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})

    def reached_from(self, key: str, values: Sequence[str]) -> Self:
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
        return self.merge({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}})
