"""The values of CEL, and how they compare.

A bool, int, double, string, bytes, list and null are Python's bool, int, float, str, bytes, tuple and None.
Types are compared exactly, never by `isinstance`, since in Python a bool is an int.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Value = Any
List = tuple[Value, ...]


class CelError(Exception):
    """A fault in an expression, with a message for its author. `&&`, `||` and some macros may absorb it."""


class Uint(int):
    """An unsigned integer, such as `3u`."""


@dataclass(frozen=True, slots=True)
class Optional:
    """One value or none, as `map.?name` gives."""

    values: tuple[()] | tuple[Value]


@dataclass(frozen=True, slots=True)
class Quantity:
    """An amount such as 40Gi, in billionths.

    Whether Kubernetes calls it an integer depends on how it was written: `1` is one, and `1000m` is not.
    """

    nanos: int
    is_integer: bool


@dataclass(frozen=True, slots=True)
class Version:
    """A semantic version, without its build, which no comparison reads."""

    numbers: tuple[int, ...]
    prerelease: tuple[int | str, ...]


@dataclass(frozen=True, slots=True)
class Type:
    """What `type(x)` gives."""

    name: str


class Map:
    """A map, which keeps the keys `true` and `1` apart as a dict would not. A `default` answers for unknown keys."""

    __slots__ = ("default", "entries")

    def __init__(self, pairs: Iterable[tuple[Value, Value]] = (), default: "Map | None" = None) -> None:
        self.entries = {_slot(key): (key, value) for key, value in pairs}
        self.default = default

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, key: Value) -> bool:
        return type(key) in _KEYS and _slot(key) in self.entries

    def find(self, key: Value) -> tuple[()] | tuple[Value]:
        """Return the key's value, or nothing."""
        if entry := self.entries.get(_slot(key)):
            return (entry[1],)
        return () if self.default is None else (self.default,)


def _slot(key: Value) -> tuple[bool, Value]:
    if type(key) not in _KEYS:
        raise CelError(f"unsupported key type: {type_name(key)}")
    return type(key) is bool, key


ABSENT = Optional(())
NUMBERS = (int, Uint, float)
_KEYS = (str, bool, *NUMBERS)
ORDERED = (*NUMBERS, bool, str, bytes)
TYPE_NAMES: dict[type, str] = {
    bool: "bool",
    int: "int",
    Uint: "uint",
    float: "double",
    str: "string",
    bytes: "bytes",
    tuple: "list",
    Map: "map",
    type(None): "null_type",
    Type: "type",
    Optional: "optional_type",
    Quantity: "kubernetes.Quantity",
    Version: "kubernetes.Semver",
}


def type_name(value: Value) -> str:
    return TYPE_NAMES[type(value)]


def no_overload(function: str, *arguments: Value) -> CelError:
    """Return the error for a function that does not take arguments of these types."""
    return CelError(f"no such overload: {function.lstrip('.')}({', '.join(map(type_name, arguments))})")


def as_int(number: int) -> int:
    """Return the number if it fits 64 bits with a sign."""
    if not -(2**63) <= number < 2**63:
        raise CelError("integer overflow")
    return int(number)


def as_uint(number: int) -> Uint:
    """Return the number if it fits 64 bits without a sign."""
    if not 0 <= number < 2**64:
        raise CelError("unsigned integer overflow")
    return Uint(number)


def equal(left: Value, right: Value) -> bool:
    """Say whether two values are equal. Numbers of different types can be; other values of different types are not."""
    kind = type(left)
    if kind is not type(right):
        return kind in NUMBERS and type(right) in NUMBERS and compare(left, right) == 0
    if kind is tuple:
        return len(left) == len(right) and all(map(equal, left, right))
    if kind is Map:
        return len(left) == len(right) and all(
            key in right and equal((value,), right.find(key)) for key, value in left.entries.values()
        )
    if kind is Optional:
        return equal(left.values, right.values)
    return bool(left.nanos == right.nanos if kind is Quantity else left == right)


def compare(left: Value, right: Value) -> int | None:
    """Return -1, 0 or 1 as the left value is less, equal or greater, or None if one is not a number (NaN)."""
    if type(left) in NUMBERS and type(right) in NUMBERS:
        if float in (type(left), type(right)):
            left, right = float(left), float(right)
    elif type(left) is not type(right) or type(left) not in ORDERED:
        raise no_overload("compare", left, right)
    return 0 if left == right else -1 if left < right else 1 if left > right else None


def order(left: Value, right: Value) -> int:
    """Compare two values, which must have an order."""
    result = compare(left, right)
    if result is None:
        raise CelError("NaN values cannot be ordered")
    return result
