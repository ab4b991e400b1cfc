"""Usage for budgets and chargeback: the pods' runs, and the daily records that keep their totals in the cluster."""

import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from moorage.core.model.base import Value
from moorage.core.model.objects import Kind

DAY = 86_400
# A year and a whole month more.
DAYS_KEPT = 400

# People are told hours of a core, of a GiB, or else of one unit: each unit's name, and how much of `Resources` it is.
HOUR_UNITS = {"cpu": ("cpu", 1000), "memory": ("memory GiB", 2**30)}

_MOST_BYTES = 2**26


class Consumer(NamedTuple):
    """Who used resources, and where. `pool` joins the names of all the node's pools with a plus sign."""

    queue: str
    user: str
    namespace: str
    pool: str = ""
    model: str = ""


# Resource-seconds by consumer and resource, in the units of `Resources`.
Totals = dict[Consumer, dict[str, float]]


class Run(Value, frozen=True):
    """Resources that were held for a time. While `node` is set, the pool and the model are yet to be looked up."""

    consumer: Consumer
    start: float
    end: float
    resources: Mapping[str, float]
    node: str = ""

    def seconds_within(self, since: float, until: float) -> float:
        return max(min(self.end, until) - max(self.start, since), 0.0)


class Period(NamedTuple):
    """The time between two moments, in seconds since the epoch."""

    since: float
    until: float


class DayRecord(Value, frozen=True, kw_only=True):
    """One shard's usage in one UTC day, from `since` to `through`.

    Attributes:
        gaps: The times in which no controller watched, so that a pod that was deleted meanwhile may be missing.
        parents: The parent that each queue had, so that a deleted queue still counts in its department.
        totals: `Totals` as a JSON list of pairs, compressed. A year of records is in every snapshot of the log.
    """

    shard: str = ""
    since: float
    through: float
    gaps: tuple[Period, ...] = ()
    parents: Mapping[str, str] = {}
    totals: bytes = b""


class _UsageRecord(Value, frozen=True):
    spec: DayRecord


USAGE_RECORD = Kind(
    "moorage.dev/v1alpha1", "UsageRecord", "usagerecords", schema=_UsageRecord, namespaced=False, optional=True
)


def day_of(time: float) -> float:
    """Return the start of its UTC day."""
    return time // DAY * DAY


def add_usage(totals: Totals, rows: Iterable[tuple[Consumer, Mapping[str, float]]], times: float = 1.0) -> None:
    for consumer, amounts in rows:
        own = totals.setdefault(consumer, {})
        for resource, amount in amounts.items():
            own[resource] = own.get(resource, 0.0) + amount * times


def pack(totals: Totals) -> bytes:
    rows = [(each, {name: round(amount, 3) for name, amount in totals[each].items()}) for each in sorted(totals)]
    return zlib.compress(msgspec.json.encode(rows))


@lru_cache(maxsize=64)
def unpack(packed: bytes) -> list[tuple[Consumer, dict[str, float]]] | None:
    """Undo `pack`, or return None if the bytes are damaged."""
    try:
        text = zlib.decompressobj().decompress(packed, _MOST_BYTES) if packed else b"[]"
        return msgspec.json.decode(text, type=list[tuple[Consumer, dict[str, float]]])
    except (zlib.error, msgspec.DecodeError):
        return None
