"""Errors that are the user's to fix, and so are shown without a traceback."""

import difflib
import logging
import re
from bisect import bisect
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.inspect import NoneType

from moorage.core.counters import plugin_failures
from moorage.core.model.pod import Cause
from moorage.core.reasons import SCHEDULER_ERROR

log = logging.getLogger(__name__)

_MOST_COMPARED = 128
_LONGEST_NAME = 253


class MoorageError(Exception):
    """The message names the cause."""


class FieldError(MoorageError):
    """One field of a document is wrong."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)

    @classmethod
    def of(cls, error: msgspec.DecodeError, schema: Any = None, *, under: str = "") -> "FieldError":
        problem, _, path = str(error).partition(" - at `$")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            problem, path = "unknown key", f"{path.rstrip('`')}.{unknown[1]}"
        if problem.startswith("Invalid enum value") and schema and (choices := _choices(schema, path)):
            problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {', '.join(filter(None, choices))}"
        return cls((under + path.rstrip("`")).lstrip("."), problem[:1].lower() + problem[1:])


def _choices(schema: Any, path: str) -> list[str]:
    """Follow one of msgspec's error paths through the schema, to the values that are allowed there."""
    found: Any = msgspec.inspect.type_info(schema)
    for step in re.findall(r"\w+|\[[^]]*\]", path):
        found = next((each for each in getattr(found, "types", [found]) if not isinstance(each, NoneType)), None)
        fields = {field.encode_name: field.type for field in getattr(found, "fields", ())}
        found = fields.get(step) or getattr(found, "item_type", None) or getattr(found, "value_type", None)
    return [str(value) for value in getattr(found, "values", ())]


class PluginError(Exception):
    """A plugin raised while it was asked about a workload."""

    def __init__(self, plugin: str, error: Exception) -> None:
        super().__init__(f"plugin {plugin} failed: {type(error).__name__}: {error}")
        plugin_failures[plugin] += 1
        log.debug("a plugin raised", exc_info=error, extra={"plugin": plugin})
        self.cause = Cause(SCHEDULER_ERROR, str(self))


class blame:  # noqa: N801 - a context manager, like contextlib.suppress
    """Turns whatever a plugin raises within `with blame(plugin):` into a PluginError, unless it is one already.

    It costs about half a microsecond, so the loops that run for each rule of each pod use a plain `try`.
    """

    __slots__ = ("_plugin",)

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PluginError):
            raise PluginError(self._plugin, error) from error


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = near_matches(name, known, most=1)
    return f" (did you mean {close[0]}?)" if close else ""


def near_matches(name: str, known: Iterable[str], most: int) -> list[str]:
    # Comparing is slow, so of very many only those next to it in the alphabet are tried.
    names, name = sorted(known), name[:_LONGEST_NAME]
    first = max(min(bisect(names, name) - _MOST_COMPARED // 2, len(names) - _MOST_COMPARED), 0)
    return difflib.get_close_matches(name, names[first : first + _MOST_COMPARED], n=most)
