"""Adds a finalizer or a pod's reservation to a ResourceClaim in protobuf, and leaves all its other bytes as they are.

Opaque parameters are stored as their author wrote them, and Kubernetes 1.34 compares those bytes to keep a claim's spec
and allocation immutable. A patch respells them, with other spaces, escapes or order of keys, and is then refused.

No schema is needed but a few field numbers, since protobuf merges a message that occurs twice: lists are joined, and
of other fields the last counts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_MAGIC = b"k8s\0"
_NUMBER, _BYTES = 0, 2
# The fields of the envelope, of a claim, of its metadata, of its status, and of an entry in reservedFor.
_OBJECT = 2
_METADATA, _STATUS = 1, 3
_UID, _FINALIZERS = 5, 14
_RESERVED_FOR = 2
_CONSUMER = {"resource": 3, "name": 4, "uid": 5}


def can_apply(patch: Mapping[str, Any]) -> bool:
    """Say whether a claim's strategic merge patch only adds finalizers, or only reservations."""
    fields = [(part, name) for part in patch if part != "apiVersion" for name in patch[part]]
    return fields in ([("metadata", "finalizers")], [("status", "reservedFor")])


def patched(encoded: bytes, patch: Mapping[str, Any], uid: str) -> bytes:
    """Return the claim with what it lacks of such a patch. A uid cannot be changed, which makes it a precondition."""
    (claim,) = _values(encoded.removeprefix(_MAGIC), _OBJECT)
    metadata, status = _field(_UID, uid.encode()) if uid else b"", b""
    for finalizer in patch.get("metadata", {}).get("finalizers", ()):
        if finalizer.encode() not in _values(claim, _METADATA, _FINALIZERS):
            metadata += _field(_FINALIZERS, finalizer.encode())
    for consumer in patch.get("status", {}).get("reservedFor", ()):
        if consumer["uid"].encode() not in _values(claim, _STATUS, _RESERVED_FOR, _CONSUMER["uid"]):
            entry = b"".join(_field(_CONSUMER[name], value.encode()) for name, value in consumer.items())
            status += _field(_RESERVED_FOR, entry)
    return encoded + _field(_OBJECT, claim + _field(_METADATA, metadata) + _field(_STATUS, status))


def _values(message: bytes, number: int, *inner: int) -> Iterator[bytes]:
    """Yield each string or message at this path of fields. Kubernetes has no field of fixed width in these places."""
    at = 0
    while at < len(message):
        tag, at = _read_number(message, at)
        size, at = _read_number(message, at)
        if tag & 7 != _NUMBER:
            value, at = message[at : at + size], at + size
            if tag >> 3 == number:
                yield from _values(value, *inner) if inner else [value]


def _field(number: int, value: bytes) -> bytes:
    return _number(number << 3 | _BYTES) + _number(len(value)) + value


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _read_number(message: bytes, at: int) -> tuple[int, int]:
    """Return the number that begins there, and where it ends."""
    if message[at] < 128:
        return message[at], at + 1
    rest, end = _read_number(message, at + 1)
    return message[at] & 127 | rest << 7, end
