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
    """A plugin's description of itself: its settings, its place in the order, and when it runs.

    Attributes:
        settings: A msgspec struct whose fields all have defaults; the config file's `settings` are checked against it.
        rank: Plugins run in rising rank, then by name, unless the config file gives an order.
        enabled: It runs unless the config file says otherwise.
        serves: It also runs with `--serve` of this name, and in every simulation.
        delegates: It also runs with `--delegate` of this name.
        config_group: A config file whose `apiVersion` has this group is another system's, and is its settings.
        read_settings: Rewrites the settings that a config file gives, before they are checked. It may raise FieldError.
    """

    settings: type | None = None
    rank: int = 1000
    enabled: bool = True
    serves: str = ""
    delegates: str = ""
    config_group: str = ""
    read_settings: Callable[[dict[str, Any]], dict[str, Any]] = dict


@dataclass(frozen=True)
class Field:
    """One more field of a watched kind to keep in `extra`, by a dotted path such as `spec.runtimeClassName`."""

    kind: Kind[Any]
    path: str


@dataclass(frozen=True)
class StateSlice(Generic[T]):
    """State that a plugin owns, which is folded from the log and saved in snapshots.

    Its functions must return the same object where nothing changes.

    Attributes:
        type: A type that msgspec can encode, since the value is saved in snapshots.
        reduce: Returns the value after one record.
        meter: Called before each record with its time, and with what each queue's own pods have held since the last
            one.
        shown: Picks the part that rules may read. While that is the same object, their cached answers stand.
    """

    name: str
    _: KW_ONLY
    type: Any
    initial: T
    reduce: Callable[[T, Record], T] | None = None
    meter: Callable[[T, float, Mapping[str, Resources]], T] | None = None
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
    """A `Projector`'s write to one object: a JSON merge patch or, with `status`, the whole of its new status.

    Attributes:
        partial: The fields of an existing status that `body` does not name stay.
        shard: The shard that writes it, unless it is to a node or a pod.
    """

    kind: Kind[Any]
    name: str
    namespace: str = ""
    uid: str
    body: Mapping[str, Any]
    status: bool = False
    partial: bool = False
    shard: str = ""
