"""`Decoder`, which the watch and the simulator both use: JSON of some kind in, a small frozen struct out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.core.decode.first_hosts import on_first_host
from moorage.core.decode.gpus import with_devices
from moorage.core.decode.job import decode_job
from moorage.core.decode.metadata import WireObject
from moorage.core.decode.nesting import pruned
from moorage.core.decode.node import WireNode, decode_node
from moorage.core.decode.pod import WirePod, decode_pod, salvage_pod
from moorage.core.decode.unread import unread_paths
from moorage.core.errors import FieldError
from moorage.core.events import AnyObject
from moorage.core.framework.jobs import JobKind
from moorage.core.model.gpus import DeviceTypes
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD, Kind, Object

_WIRE = {POD.id: WirePod, NODE.id: WireNode}


class _Versioned(msgspec.Struct, rename="camel"):
    api_version: Any = ""


class Decoded(NamedTuple):
    """An object, and the `metadata.resourceVersion` that the model leaves out."""

    object: AnyObject
    resource_version: str


class Decoder:
    """Decodes the objects of one kind. `extra_fields` are the paths that plugins asked to have kept in `extra`."""

    def __init__(
        self,
        kind: Kind[Any],
        extra_fields: Sequence[str] = (),
        job: JobKind | None = None,
        devices: DeviceTypes | None = None,
    ) -> None:
        self._devices = devices
        self.kind = kind
        self._job = job
        self._extra_fields = extra_fields

    def decode(self, raw: bytes | msgspec.Raw) -> Decoded:
        """Raise FieldError if any field that scheduling reads is wrong."""
        try:
            decoded, version = self._decode(raw)
        except msgspec.DecodeError as error:
            raise FieldError.of(error, _WIRE.get(self.kind.id, self.kind.schema)) from None
        if self._extra_fields:
            document = msgspec.json.decode(raw)
            found = {path: _dig(document, path.split(".")) for path in self._extra_fields}
            decoded = replace(decoded, extra={path: value for path, value in found.items() if value is not None})
        return self._with_devices(decoded, version)

    def decode_or_salvage(self, raw: bytes | msgspec.Raw) -> Decoded:
        """Return an undecodable object with `problem` set, so that it costs only what depends on it."""
        try:
            return self._decode_or_salvage(raw)
        except RecursionError:
            return self._decode_or_salvage(pruned(bytes(raw)))

    def _decode_or_salvage(self, raw: bytes | msgspec.Raw) -> Decoded:
        try:
            return self.decode(raw)
        except FieldError as error:
            problem = str(error)
        if self.kind is POD:
            return self._with_devices(*salvage_pod(raw, problem))
        metadata = msgspec.json.decode(raw, type=WireObject).metadata
        fields: dict[str, Any] = metadata.common_fields() | {"problem": problem}
        salvaged = Node(**fields) if self.kind is NODE else self._object(raw, **fields)
        return Decoded(salvaged, metadata.resource_version)

    def _with_devices(self, found: AnyObject, version: str) -> Decoded:
        return Decoded(with_devices(found, self._devices) if self._devices else found, version)

    def _decode(self, raw: bytes | msgspec.Raw) -> tuple[AnyObject, str]:
        if self.kind is POD:
            pod, version = decode_pod(raw)
            return on_first_host(pod), version
        if self.kind is NODE:
            return decode_node(raw)
        metadata = msgspec.json.decode(raw, type=WireObject).metadata
        try:
            body = msgspec.json.decode(raw, type=self.kind.schema) if self.kind.schema else None
        except msgspec.DecodeError:
            raise
        except Exception as error:
            raise FieldError("", f"a plugin's schema failed: {type(error).__name__}: {error}") from error
        job = decode_job(self._job, msgspec.json.decode(raw)) if self._job else None
        found, exhaustive = self._object(raw, body=body, job=job, **metadata.common_fields()), self.kind.exhaustive
        if body is not None and (exhaustive(found) if callable(exhaustive) else exhaustive):
            found = replace(
                found, unread=unread_paths(msgspec.json.decode(raw), self.kind.schema, self.kind.unreported)
            )
        return found, metadata.resource_version

    def _object(self, raw: bytes | msgspec.Raw, **fields: Any) -> Object[Any]:
        others = self.kind.other_versions
        version = msgspec.json.decode(raw, type=_Versioned).api_version if others else ""
        fields |= {"labels": {}, "annotations": {}} if self.kind.bare else {}
        return Object(kind=self.kind.id, api_version=version if version in others else "", **fields)


def _dig(value: Any, path: list[str]) -> Any:
    """Follow a path of keys. A list on the way gives a list of what its items have."""
    if not path:
        return value
    if isinstance(value, list):
        return [_dig(item, path) for item in value]
    return _dig(value.get(path[0]), path[1:]) if isinstance(value, dict) else None
