"""The part of a device that an expression can read, and that part as the variable `device`.

A cluster has thousands of devices but few that an expression can tell apart, so a verdict is cached by this part.
The evaluation is shown nothing else, so two devices with the same part get the same verdict in the same steps.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Protocol, TypeVar

from moorage.core.cel.budget import Budget
from moorage.core.cel.functions.quantities import from_thousandths
from moorage.core.cel.functions.versions import parse_version
from moorage.core.cel.syntax import Node
from moorage.core.cel.values import Map, Value

_T = TypeVar("_T")

# The keys that lead from `device` to a value, such as ("attributes", "gpu.nvidia.com", "uuid").
# None stands for the device's driver, as in `device.attributes[device.driver]`.
_Path = tuple[str | None, ...]


class DeviceFacts(Protocol):
    """What a selector can know of a device. Every key is fully qualified, as `domain/name`."""

    @property
    def driver(self) -> str: ...

    @property
    def attributes(self) -> Mapping[str, tuple[str, int | bool | str]]:
        """The type (`int`, `bool`, `string` or `version`) and the value of each."""

    @property
    def capacity(self) -> Mapping[str, int]:
        """The quantity of each, in thousandths."""

    @property
    def allow_multiple_allocations(self) -> bool: ...


class VisiblePart:
    """The fields, attributes and capacities that one expression can read. Where its text does not tell, all are."""

    def __init__(self, tree: Node) -> None:
        paths: set[_Path] = set()
        _note(tree, {"device": ()}, paths)
        self._driver = () in paths or ("driver",) in paths
        self._multiple = () in paths or ("allowMultipleAllocations",) in paths
        self._attributes = _Entries("attributes", paths)
        self._capacity = _Entries("capacity", paths)

    def key(self, device: DeviceFacts) -> Hashable:
        """Return something that is equal for two devices if this part of them is."""
        return (
            self._driver and device.driver,
            self._multiple and device.allow_multiple_allocations,
            self._attributes.key(device.attributes, device.driver),
            self._capacity.key(device.capacity, device.driver),
        )

    def value(self, device: DeviceFacts, budget: Budget) -> Map:
        """Return this part of a device as a value of CEL."""
        attributes = self._attributes.pick(device.attributes, device.driver)
        capacity = self._capacity.pick(device.capacity, device.driver)
        budget.spend(10 + 5 * (len(attributes) + len(capacity)))
        values = [(key, parse_version(str(value)) if kind == "version" else value) for key, (kind, value) in attributes]
        fields = {
            "driver": device.driver if self._driver else "",
            "allowMultipleAllocations": self._multiple and device.allow_multiple_allocations,
            "attributes": _by_domain(values),
            "capacity": _by_domain((key, from_thousandths(amount)) for key, amount in capacity),
        }
        return Map(fields.items())


class _Entries:
    """The attributes, or the capacities, that an expression can read."""

    def __init__(self, field: str, paths: set[_Path]) -> None:
        below = [path for path in paths if path[:1] in ((), (field,))]
        self._all = any(len(path) < 3 for path in below)
        named = [path[1:3] for path in below if len(path) >= 3]
        self._keys = sorted({f"{domain}/{name}" for domain, name in named if domain is not None})
        self._in_drivers_domain = sorted({f"/{name}" for domain, name in named if domain is None})

    def _keys_of(self, driver: str) -> list[str]:
        if self._in_drivers_domain:
            return self._keys + [driver + name for name in self._in_drivers_domain]
        return self._keys

    def key(self, entries: Mapping[str, Hashable], driver: str) -> Hashable:
        return frozenset(entries.items()) if self._all else tuple(map(entries.get, self._keys_of(driver)))

    def pick(self, entries: Mapping[str, _T], driver: str) -> list[tuple[str, _T]]:
        """Return the entries in the order of their keys, so that a loop over them always runs the same way."""
        keys = entries.keys() if self._all else entries.keys() & self._keys_of(driver)
        return [(key, entries[key]) for key in sorted(keys)]


def _by_domain(entries: Iterable[tuple[str, Value]]) -> Map:
    domains: dict[str, list[tuple[str, Value]]] = {}
    for key, value in entries:
        domain, _, name = key.partition("/")
        domains.setdefault(domain, []).append((name, value))
    return Map(((domain, Map(pairs)) for domain, pairs in domains.items()), default=Map())


def _note(node: Node, aliases: dict[str, _Path], paths: set[_Path]) -> None:
    """Add to `paths` all that a tree reads of the device, whatever is then done with its value."""
    path = _follow(node, aliases, paths)
    if path is not None:
        paths.add(path)


def _follow(node: Node, aliases: dict[str, _Path], paths: set[_Path]) -> _Path | None:
    """Return the path if a tree only leads into the device. Otherwise add what it reads to `paths`."""
    if node.operation == "name":
        return aliases.get(node.value)
    if node.operation in ("[]", "[?]"):
        return _descend(node.operands[0], node.operands[1], aliases, paths)
    if node.operation == "call" and node.value == "cel.bind" and len(node.operands) == 3:
        name, definition, body = node.operands
        inner = {alias: path for alias, path in aliases.items() if alias != name.value}
        if (path := _follow(definition, aliases, paths)) is not None:
            inner[name.value] = path
        return _follow(body, inner, paths)
    if node.operation == "call" and node.value == "in":
        if (path := _descend(node.operands[1], node.operands[0], aliases, paths)) is not None:
            paths.add(path)
        return None
    # A macro's variables are bare names after its receiver, and hide aliases in the operands after them.
    # Where such a name is a function's argument instead, its whole path has been noted, so nothing is lost.
    for place, operand in enumerate(node.operands):
        _note(operand, aliases, paths)
        if node.operation == "call" and place and operand.operation == "name":
            aliases = {alias: path for alias, path in aliases.items() if alias != operand.value}
    return None


def _descend(container: Node, key: Node, aliases: dict[str, _Path], paths: set[_Path]) -> _Path | None:
    path = _follow(container, aliases, paths)
    key_path = _follow(key, aliases, paths)
    if key_path is not None:
        paths.add(key_path)
    if path is None:
        return None
    if key.operation == "literal" and type(key.value) is str:
        return (*path, key.value)
    if key_path == ("driver",) and len(path) == 1:
        return (*path, None)
    paths.add(path)
    return None
