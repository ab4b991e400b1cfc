"""What all observed objects share, and the kinds that can be watched."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from moorage.core.model.base import NOTHING, Value, seal

Body = TypeVar("Body")


def object_key(namespace: str, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def pod_key(name: str) -> str:
    """Read a pod as users name it: namespace/name, or a name in the namespace `default`."""
    return name if "/" in name else f"default/{name}"


class Owner(Value, frozen=True):
    """An entry of `metadata.ownerReferences`."""

    api_version: str
    kind: str
    name: str
    uid: str = ""
    controller: bool = False


class Meta(Value, frozen=True, kw_only=True):
    name: str
    namespace: str = ""
    uid: str = ""
    labels: Mapping[str, str] = NOTHING
    annotations: Mapping[str, str] = NOTHING
    owners: tuple[Owner, ...] = ()
    created: float = 0.0
    terminating: bool = False
    # The fields that plugins asked for, by path.
    extra: Mapping[str, Any] = NOTHING
    # Set where the object could not be decoded in full.
    problem: str = ""

    def __post_init__(self) -> None:
        seal(self, "labels", "annotations", "extra")

    @property
    def key(self) -> str:
        return object_key(self.namespace, self.name)


class Object(Meta, Generic[Body], frozen=True, kw_only=True, tag="Object"):
    """An object of any kind but Pod and Node. `body` is None where the kind has no schema, or `problem` is set."""

    kind: str
    body: Body | None = None


@dataclass(frozen=True)
class Kind(Generic[Body]):
    """A kind to watch. Only the fields that `schema`, a msgspec struct, declares are kept of each object."""

    api_version: str
    name: str
    plural: str
    _: KW_ONLY
    schema: type[Body] | None = None
    namespaced: bool = True

    @cached_property
    def id(self) -> str:
        """The name with its API group, since several groups have a `Queue`."""
        group = self.api_version.rpartition("/")[0]
        return f"{self.name}.{group}" if group else self.name


POD: Kind[None] = Kind("v1", "Pod", "pods")
NODE: Kind[None] = Kind("v1", "Node", "nodes", namespaced=False)
NAMESPACE: Kind[None] = Kind("v1", "Namespace", "namespaces", namespaced=False)
