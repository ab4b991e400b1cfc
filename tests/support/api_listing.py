"""Describes the public API, a line for each name. `python -m tests.support.api_listing` brings the listing up to date.

Lines name no module but the public ones, so moving a class changes nothing. Provisional names are left out.
"""

import dataclasses
import enum
import inspect
import re
import sys
import types
import typing
from functools import cached_property
from importlib import import_module
from pathlib import Path

import msgspec

from moorage.adapters.testing.checked import CheckedSimulator
from moorage.core import api
from moorage.core.framework.hookspecs import Hooks
from tests.support.api_changes import incompatibilities, parsed

LISTING = Path(__file__).parents[1] / "public_api.txt"
MODULES = ("core.api", "adapters.testing", "integrations.kjob", "adapters.remote")
REFERENCE = LISTING.parents[1] / "docs" / "plugin-api.md"
HEADER = "# The stable API. `python -m tests.support.api_listing` records additions, and refuses what would break.\n"

# Only Moorage constructs these, so their constructors may change, and they may gain methods.
_HANDED_OUT = {"ActionContext", "View", "Nodes", "QueueInfo", "Site", "Result"}
_SPECIAL_METHODS = {"__call__", "__getitem__", "__iter__", "__len__", "__contains__", "__enter__", "__exit__"}
_PROMISED_BASES = (Exception, ValueError, tuple, int, str, enum.Enum, msgspec.Struct)
_LITERALS = (type(None), bool, int, float, str, bytes, tuple, list)
_EMPTY = inspect.Parameter.empty


class Describer:
    """Describes what it is given and, under `reached`, each other class of the package that those lead to."""

    def __init__(self, package, left_out=()):
        self._package = package
        self._lines = {}
        self._described = set(filter(inspect.isclass, left_out))
        self._reached = []

    def lines(self):
        while self._reached:
            if (cls := self._reached.pop()) not in self._described:
                self.add(f"reached.{cls.__name__}", cls)
        return dict(sorted(self._lines.items()))

    def add(self, name, thing):
        if typing.get_origin(thing):
            self._lines[name] = f"alias {self._type(thing, expand=True)}"
        elif inspect.isclass(thing):
            self._add_class(name, thing)
        elif inspect.isfunction(inspect.unwrap(thing)):
            self._lines[name] = f"function {self._signature(thing)}"
        else:
            self._lines[name] = f"value {self._value(thing)}"

    def add_method(self, name, sort, function):
        self._lines[name] = f"{sort} {self._signature(function, bound=True)}"

    def _add_class(self, name, cls):
        self._described.add(cls)
        bases = [base.__name__ for base in cls.__mro__[1:] if base in _PROMISED_BASES]
        self._lines[name] = f"class {' '.join(bases)}".strip()
        if issubclass(cls, enum.Enum):
            self._lines |= {f"{name}.{key}": f"member {each.value!r}" for key, each in cls.__members__.items()}
        elif not (cls.__name__ in _HANDED_OUT or issubclass(cls, Exception) or typing.Protocol in cls.__bases__):
            self._lines[f"{name}()"] = f"{'tuple' if issubclass(cls, tuple) else 'constructor'} {self._signature(cls)}"
        for base in filter(self._is_ours, reversed(cls.__mro__)):
            for key, member in vars(base).items():
                if not key.startswith("_") or key in _SPECIAL_METHODS:
                    self._add_member(f"{name}.{key}", member)
        for key, hint in _hints(cls).items():
            if not key.startswith("_"):
                self._lines[f"{name}.{key}"] = f"attribute {self._type(hint)}"
        members = [line.removeprefix(f"{name}.") for line in self._lines if line.startswith(f"{name}.")]
        is_for_subclassing = typing.Protocol in cls.__bases__ and cls.__name__ not in _HANDED_OUT
        for key in members if is_for_subclassing else getattr(cls, "__abstractmethods__", ()):
            self._lines[f"{name}.{key}.abstract"] = "abstract"

    def _add_member(self, name, member):
        if isinstance(member, property | cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            self._lines[name] = f"attribute {self._type(_hints(getter).get('return', typing.Any))}"
        elif isinstance(member, classmethod | staticmethod):
            self._lines[name] = f"classmethod {self._signature(member.__func__, bound=type(member) is classmethod)}"
        elif callable(member) and inspect.isfunction(inspect.unwrap(member)):
            self.add_method(name, "method", member)
        elif name not in self._lines:
            self._lines[name] = f"value {self._value(member)}"

    def _is_ours(self, cls):
        return cls.__module__.partition(".")[0] == self._package

    def _signature(self, function, *, bound=False):
        """The types of a constructor's parameters are left to its fields, where it has those."""
        is_class = inspect.isclass(function)
        defaults, typed = (_fields(function), function.__init__) if is_class else ({}, function)
        hints = _hints(typed) if not defaults and inspect.isfunction(inspect.unwrap(typed)) else {}
        parameters = [
            each.replace(
                annotation=_Text(self._type(hints[each.name])) if each.name in hints else _EMPTY,
                default=_EMPTY if each.default is _EMPTY else _Text(self._value(defaults.get(each.name, each.default))),
            )
            for each in list(inspect.signature(function).parameters.values())[bound:]
        ]
        result = _Text(self._type(hints["return"])) if "return" in hints and not is_class else _EMPTY
        prefix = "async " if inspect.iscoroutinefunction(function) else ""
        return prefix + str(inspect.Signature(parameters, return_annotation=result))

    def _type(self, hint, *, expand=False):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        # NumPy spells these otherwise from one version to the next.
        if array := next((name for name in ("Mask", "IntArray") if hint == getattr(api, name)), None):
            return f"NDArray[{'bool' if array == 'Mask' else 'int64'}]" if expand else array
        if origin in (typing.Union, types.UnionType):
            return " | ".join(sorted(map(self._type, arguments), key=lambda each: (each == "None", each)))
        if origin is typing.Literal:
            return " | ".join(sorted(map(repr, arguments)))
        if isinstance(hint, list):
            return f"[{', '.join(map(self._type, hint))}]"
        if origin:
            return f"{self._type(origin)}[{', '.join(map(self._type, arguments))}]"
        if inspect.isclass(hint) and self._is_ours(hint):
            self._reached.append(hint)
        return {type(None): "None", None: "None", ...: "..."}.get(hint) or hint.__name__

    def _value(self, value):
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if defaults := _fields(type(value)):
            given = {name: getattr(value, name) for name in defaults if getattr(value, name) != defaults[name]}
            return f"{type(value).__name__}({', '.join(f'{name}={self._value(it)}' for name, it in given.items())})"
        if type(value) in _LITERALS or isinstance(value, dict):
            return repr(value)
        if inspect.isclass(value) or inspect.isroutine(value):
            return value.__name__
        # What else an object holds may differ from run to run, as `os.environ` does.
        return f"{type(value).__name__}()"


class _Text(str):
    __repr__ = str.__str__


def _hints(thing):
    """Names that are imported only for type checking are found in the API."""
    owners = thing.__mro__ if inspect.isclass(thing) else [inspect.unwrap(thing)]
    known = {name: getattr(api, name) for name in api.__all__}
    for owner in reversed(owners):
        known |= vars(sys.modules[owner.__module__])
    hints = typing.get_type_hints(thing, known, known)
    return {name: hint for name, hint in hints.items() if hint is not dataclasses.KW_ONLY}


def _fields(cls):
    """Give each field's default, or nothing for a class that is no record."""
    if issubclass(cls, tuple):
        return {name: cls._field_defaults.get(name, _EMPTY) for name in getattr(cls, "_fields", ())}
    if issubclass(cls, msgspec.Struct):
        fields, missing = msgspec.structs.fields(cls), msgspec.NODEFAULT
    else:
        fields, missing = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else (), dataclasses.MISSING
    return {each.name: each.default if each.default_factory is missing else each.default_factory() for each in fields}


def documented(group):
    """List the names in the reference's table of "Stable" or of "Provisional" names."""
    section = REFERENCE.read_text().partition(f"### {group} names\n")[2].partition("\n#")[0]
    return [
        name for cell in re.findall(r"^\|([^|]*)\|", section, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)
    ]


def current():
    provisional = documented("Provisional")
    describer = Describer("moorage", left_out=[getattr(api, name) for name in provisional])
    for name in MODULES:
        module = import_module(f"moorage.{name}")
        for exported in module.__all__:
            if module is api and exported in provisional:
                continue
            describer.add(f"{name.rpartition('.')[2]}.{exported}", getattr(module, exported))
    for name, spec in vars(Hooks).items():
        if hasattr(spec, "moorage_spec"):
            describer.add_method(f"hooks.{name}", "hook", spec)
    describer.add_method("fixtures.moorage_simulate", "function", CheckedSimulator.__call__)
    return describer.lines()


def update(listing, lines):
    if problems := list(incompatibilities(parsed(listing.read_text()), lines)):
        sys.exit("\n".join(["The listing stays as it is, since these changes would break its users:", *problems]))
    listing.write_text(HEADER + "".join(f"{name} {line}\n" for name, line in lines.items()))


if __name__ == "__main__":
    update(LISTING, current())
