"""The metadata that all observed objects share, and the keys of objects and kinds."""

from collections.abc import Mapping
from typing import Any

from moorage.core.model.base import NOTHING, Value, seal


def object_key(namespace: str, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def kind_id(api_version: str, kind: str) -> str:
    """Return the kind's name with its API group, since several groups have a `Queue`."""
    group = api_version.rpartition("/")[0]
    return f"{kind}.{group}" if group else kind


class Owner(Value, frozen=True):
    """An entry of `metadata.ownerReferences`."""

    api_version: str
    kind: str
    name: str
    uid: str = ""
    controller: bool = False

    @property
    def kind_id(self) -> str:
        return kind_id(self.api_version, self.kind)


class Meta(Value, frozen=True, kw_only=True):
    """The base class of all observed objects: what scheduling keeps of `metadata`."""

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
        # This is read some thirty times a pod, so `object_key` is inlined.
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def controller(self) -> Owner | None:
        for owner in self.owners:
            if owner.controller:
                return owner
        return None


# An object as plain JSON, and the keys and indexes that lead to one of its fields.
Manifest = Mapping[str, Any]
Path = tuple[str | int, ...]
