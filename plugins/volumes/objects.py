"""The schemas of Kubernetes' storage kinds, with only the fields that scheduling reads."""

from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.core.api import Kind, LabelSelector, NodeTerm, Object, Requirement, parse_amount

SELECTED_NODE = "volume.kubernetes.io/selected-node"

_BIND_COMPLETED, _BETA_CLASS = "pv.kubernetes.io/bind-completed", "volume.beta.kubernetes.io/storage-class"
_STORAGE_API = "storage.k8s.io/v1"

_Quantity = str | int | float


class _Fields(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class _Sized(_Fields, frozen=True):
    storage: _Quantity = 0

    def __post_init__(self) -> None:
        size_of(self.storage)


class _Resources(_Fields, frozen=True):
    requests: _Sized = msgspec.field(default_factory=_Sized)


class _Common(_Fields, frozen=True):
    storage_class_name: str = ""
    access_modes: tuple[str, ...] = ()
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class _ClaimSpec(_Common, frozen=True):
    volume_name: str = ""
    resources: _Resources = msgspec.field(default_factory=_Resources)
    selector: LabelSelector | None = None


class _Status(_Fields, frozen=True):
    phase: str = ""


class Pvc(_Fields, frozen=True):
    """A PersistentVolumeClaim."""

    spec: _ClaimSpec = msgspec.field(default_factory=_ClaimSpec)
    status: _Status = _Status()

    @property
    def size(self) -> int:
        return size_of(self.spec.resources.requests.storage)


class _NodeSelector(_Fields, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class _NodeAffinity(_Fields, frozen=True):
    required: _NodeSelector | None = None


class _Reference(_Fields, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Csi(_Fields, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class _VolumeSpec(_Common, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()
    capacity: _Sized = msgspec.field(default_factory=_Sized)
    claim_ref: _Reference | None = None
    csi: _Csi | None = None


class Volume(_Fields, frozen=True):
    """A PersistentVolume."""

    spec: _VolumeSpec = msgspec.field(default_factory=_VolumeSpec)
    status: _Status = _Status()

    @property
    def reach(self) -> tuple[NodeTerm, ...] | None:
        """The nodes from which it can be used. None means all."""
        return required.node_selector_terms if (required := self.spec.node_affinity.required) else None


class _LabelExpression(_Fields, frozen=True):
    key: str
    values: tuple[str, ...] = ()


class _TopologyTerm(_Fields, frozen=True):
    match_label_expressions: tuple[_LabelExpression, ...] = ()


class StorageClass(_Fields, frozen=True):
    """A StorageClass. Its `reach` is the nodes for which it can provision, where None means all."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_TopologyTerm, ...] = ()

    @property
    def reach(self) -> tuple[NodeTerm, ...] | None:
        terms = (term.match_label_expressions for term in self.allowed_topologies)
        return (
            tuple(NodeTerm(tuple(Requirement(each.key, "In", each.values) for each in term)) for term in terms) or None
        )


class _DriverSpec(_Fields, frozen=True):
    storage_capacity: bool = False


class _Driver(_Fields, frozen=True):
    spec: _DriverSpec = _DriverSpec()


class Capacity(_Fields, frozen=True):
    """A CSIStorageCapacity.

    Attributes:
        node_topology: None selects no node.
    """

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: _Quantity | None = None
    maximum_volume_size: _Quantity | None = None

    def __post_init__(self) -> None:
        size_of(self.capacity or 0), size_of(self.maximum_volume_size or 0)


class _NodeDriver(_Fields, frozen=True):
    name: str
    allocatable: Mapping[str, int] = {}


class _CsiNodeSpec(_Fields, frozen=True):
    drivers: tuple[_NodeDriver, ...] | None = None


class CsiNode(_Fields, frozen=True):
    """A CSINode, with each driver's limit of attached volumes."""

    spec: _CsiNodeSpec = _CsiNodeSpec()


class _Source(_Fields, frozen=True):
    persistent_volume_name: str = ""


class _AttachmentSpec(_Fields, frozen=True):
    node_name: str = ""
    source: _Source = _Source()


class Attachment(_Fields, frozen=True):
    """A VolumeAttachment."""

    spec: _AttachmentSpec = _AttachmentSpec()


CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", schema=Pvc)
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", schema=Volume, namespaced=False)
CLASS = Kind(_STORAGE_API, "StorageClass", "storageclasses", schema=StorageClass, namespaced=False, optional=True)
DRIVER = Kind(_STORAGE_API, "CSIDriver", "csidrivers", schema=_Driver, namespaced=False, optional=True)
CAPACITY = Kind(_STORAGE_API, "CSIStorageCapacity", "csistoragecapacities", schema=Capacity, optional=True)
CSI_NODE = Kind(_STORAGE_API, "CSINode", "csinodes", schema=CsiNode, namespaced=False, optional=True)
ATTACHMENT = Kind(
    _STORAGE_API, "VolumeAttachment", "volumeattachments", schema=Attachment, namespaced=False, optional=True
)


def size_of(quantity: _Quantity) -> int:
    return parse_amount("storage", quantity)


def class_of(found: Object[Any]) -> str:
    """Return the storage class of a claim or a volume."""
    return found.annotations.get(_BETA_CLASS, found.body.spec.storage_class_name if found.body else "")


def is_bound(claim: Object[Pvc]) -> bool:
    return bool(claim.body and claim.body.spec.volume_name and _BIND_COMPLETED in claim.annotations)


def spans_nodes(claim: Object[Pvc]) -> bool:
    """Say whether several nodes may mount the claim at once."""
    return bool(claim.body and {"ReadWriteMany", "ReadOnlyMany"} & {*claim.body.spec.access_modes})
