"""Records and snapshots as every store keeps them."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from moorage.core.events import Event, Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import LogError, UnreadableLogError

# How a Gap's JSON begins, by which a store indexes them.
GAP_PREFIX = '{"type":"Gap"'

_OBJECTS_AT_ONCE = 2000

_encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event).decode


class Row(NamedTuple):
    """A record as it is stored, with its event in JSON."""

    seq: int
    time: float
    event: bytes


def encode_records(records: Iterable[Record]) -> list[Row]:
    with _encoding():
        return [Row(record.seq, float(record.time), _encode(record.event)) for record in records]


def decode_records(rows: Iterable[tuple[int, float, bytes]], log: str) -> Iterator[Record]:
    """Decode rows. `log` names the log in errors."""
    for seq, time, event in rows:
        try:
            record = Record(seq, float(time), _decode_event(event))
        except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
            raise UnreadableLogError(f"cannot use the log {log}: record {seq} is corrupt: {error}") from error
        yield record


def pack(snapshot: Snapshot) -> bytes:
    """Encode a snapshot as compressed JSON."""
    with _encoding():
        # One call for all would keep the GIL from the event loop for about a second.
        starts = range(0, len(snapshot.objects), _OBJECTS_AT_ONCE)
        slices = (snapshot.objects[at : at + _OBJECTS_AT_ONCE] for at in starts)
        encoded = [msgspec.Raw(_encode(some)[1:-1]) for some in slices]
        return zlib.compress(_encode(msgspec.structs.replace(snapshot, objects=encoded)), level=1)


def unpack(packed: bytes | None, seq: int, log: str) -> Snapshot:
    """Decode a snapshot. `packed` is None if the store lacks it."""
    if packed is None:
        raise UnreadableLogError(f"cannot use the log {log}: it lacks snapshot {seq}")
    try:
        return msgspec.json.decode(zlib.decompress(packed), type=Snapshot)
    except (zlib.error, msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise UnreadableLogError(f"cannot use the log {log}: snapshot {seq} is corrupt: {error}") from error


def refuse_newer(version: int, newest: int, log: str) -> None:
    """Raise if the log's format version is newer than this release can read."""
    if version > newest:
        raise UnreadableLogError(f"the log {log} has format version {version}, and this Moorage reads up to {newest}")


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except (msgspec.EncodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise LogError(f"cannot encode for the log: {error}") from error
