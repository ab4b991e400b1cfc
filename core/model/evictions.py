"""A Job's record of the pods that it lost for good, since why a pod was deleted is lost with the pod."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import msgspec

# An Indexed Job asks for the record by having this annotation, which may be empty.
EVICTIONS = "moorage.dev/evictions"
# All of an object's annotations must fit in 256 KiB.
_MOST_BYTES = 40_000

_Time = Annotated[int, msgspec.Meta(ge=0, le=2**33)]


class Evicted(msgspec.Struct, frozen=True, array_like=True):
    """One such pod.

    Attributes:
        reason: That of its condition DisruptionTarget, or TimeLimitExceeded.
        start, end: When it was bound and when it was told to stop, in Unix seconds.
    """

    reason: str
    node: str
    start: _Time
    end: _Time


def evictions_in(annotations: Mapping[str, str]) -> dict[int, Evicted]:
    """Return the record by index, oldest first. The job's owner may have overwritten it with anything."""
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(annotations[EVICTIONS], type=dict[int, Evicted])
    return {}


def as_annotation(evictions: Mapping[int, Evicted]) -> str:
    """Encode as many of the latest as fit."""
    entries = list(evictions.items())
    while len(text := msgspec.json.encode(dict(entries))) > _MOST_BYTES:
        del entries[: len(entries) // 10 + 1]
    return text.decode()
