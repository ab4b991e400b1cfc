"""Times what plugins contribute by wrapping it, since folding and planning may read no clock."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from time import perf_counter
from typing import Any

from moorage.core.policy import Policy
from moorage.core.registry import CONTRIBUTIONS

_HOOKS = [hook for hook in CONTRIBUTIONS if hook not in ("kinds", "devices", "fields", "webhooks")]
# Timing these would cost more than they do. And the planner knows some values of `helped_by` by their identity.
_PREDICATES = ("when", "helped_by", "watches", "shown")


class _Stopwatch:
    """The total of one plugin's hook, in a cell that its wrappers share."""

    __slots__ = ("seconds",)

    def __init__(self) -> None:
        self.seconds = 0.0


class PluginTime:
    """The time spent in plugins' functions, by plugin and hook."""

    def __init__(self) -> None:
        self._watches: dict[tuple[str, ...], _Stopwatch] = defaultdict(_Stopwatch)

    def seconds(self) -> dict[tuple[str, ...], float]:
        """By plugin and hook."""
        return {labels: watch.seconds for labels, watch in self._watches.items()}

    def timed(self, policy: Policy) -> Policy:
        """Return a copy of the policy whose plugins' functions are timed."""
        contributed: dict[str, Any] = {
            hook: tuple((plugin, self._wrapped(item, plugin, hook)) for plugin, item in getattr(policy, hook))
            for hook in _HOOKS
        }
        return dataclasses.replace(policy, **contributed)

    def _wrapped(self, item: Any, plugin: str, hook: str) -> Any:
        values = ((field.name, getattr(item, field.name)) for field in dataclasses.fields(item))
        # A slice's type and its first value may be callable too.
        functions = {
            name: _timed(value, self._watches[plugin, hook])
            for name, value in values
            if callable(value) and name not in (*_PREDICATES, "type", "initial")
        }
        twin = copy(item)
        for name, function in functions.items():
            # `dataclasses.replace` would call the constructor, which a plugin's subclass may have changed.
            object.__setattr__(twin, name, function)
        return twin


def _timed(function: Callable[..., Any], watch: _Stopwatch) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        began = perf_counter()
        try:
            return function(*arguments)
        finally:
            watch.seconds += perf_counter() - began

    def timed_generator(*arguments: Any) -> Iterator[Any]:
        began = perf_counter()
        try:
            yield from function(*arguments)
        finally:
            watch.seconds += perf_counter() - began

    return timed_generator if inspect.isgeneratorfunction(function) else timed
