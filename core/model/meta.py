"""What all observed objects share."""

from collections.abc import Mapping
from typing import Any

from moorage.core.model.base import NOTHING, Value, seal


def object_key(namespace: str, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def kind_id(api_version: str, kind: str) -> str:
    """The name with its API group, since several groups have a `Queue`."""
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
        # Asked for some thirty times a pod, so it spares the call to `object_key`.
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owners if owner.controller), None)


# An object as JSON has it, and a place in one.
Manifest = Mapping[str, Any]
Path = tuple[str | int, ...]
