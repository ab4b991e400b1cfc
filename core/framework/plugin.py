"""How a plugin is set up, what it keeps, and what it sends out."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from moorage.core.events import Record
from moorage.core.model.objects import Kind
from moorage.core.model.resources import Resources

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class About:
    """How a plugin is set up."""

    # A msgspec struct whose fields all have defaults; the config file's `settings` are checked against it.
    settings: type | None = None
    # Plugins run in rising rank, then by name, unless the config file gives an order.
    rank: int = 1000
    enabled: bool = True
    # It runs with `--serve` of this name, and in every simulation; or with `--delegate` of that.
    serves: str = ""
    delegates: str = ""


@dataclass(frozen=True)
class Field:
    """A field to keep in `extra`, by a dotted path such as `spec.runtimeClassName`."""

    kind: Kind[Any]
    path: str


@dataclass(frozen=True)
class StateSlice(Generic[T]):
    """State that a plugin owns. Its functions return the same object where nothing changes."""

    name: str
    _: KW_ONLY
    # A type that msgspec can encode, since the value is saved in snapshots.
    type: Any
    initial: T
    reduce: Callable[[T, Record], T] | None = None
    # Called before each record with its time, and with what each queue's own pods have held since the last one.
    meter: Callable[[T, float, Mapping[str, Resources]], T] | None = None
    # Picks the part that rules may read. While that is the same object, their answers stand.
    shown: Callable[[T], object] | None = None


Uses = tuple[Kind[Any] | StateSlice[Any], ...]


def names_of(uses: Uses) -> set[str]:
    return {used.id if isinstance(used, Kind) else used.name for used in uses}


@dataclass(frozen=True)
class Subscriber:
    """Receives each record once it is durable, on a thread of its own. It may block; if it lags far, it misses some."""

    receive: Callable[[Record], None]


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A JSON merge patch of one object or, with `status`, the whole of its new status."""

    kind: Kind[Any]
    name: str
    namespace: str = ""
    uid: str
    body: Mapping[str, Any]
    status: bool = False
    # Of a status that exists, the fields that it does not name stay.
    partial: bool = False
