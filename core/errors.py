"""Errors that are the user's to fix, and so are shown without a traceback."""

import difflib
import re
from collections.abc import Iterable

import msgspec

from moorage.core.model.pod import Cause
from moorage.core.reasons import SCHEDULER_ERROR


class MoorageError(Exception):
    """The message names the cause."""


class FieldError(MoorageError):
    """One field of a document is wrong."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)

    @classmethod
    def of(cls, error: msgspec.DecodeError, *, under: str = "") -> "FieldError":
        problem, _, path = str(error).partition(" - at `$")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            problem, path = "unknown key", f"{path.rstrip('`')}.{unknown[1]}"
        return cls((under + path.rstrip("`")).lstrip("."), problem[:1].lower() + problem[1:])


class PluginError(Exception):
    """A plugin raised while it was asked about a workload."""

    def __init__(self, plugin: str, error: Exception) -> None:
        super().__init__(f"plugin {plugin} failed: {type(error).__name__}: {error}")
        self.cause = Cause(SCHEDULER_ERROR, str(self))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""
