"""The options in force: the command line over the environment over the script."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.sbatch.options import BY_NAME, HARMLESS, VARIABLES, Support, Takes
from moorage.integrations.slurm.sbatch.words import Given, checked

T = TypeVar("T")

_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu", "mem-per-task"), ("cpus-per-task", "cpus-per-gpu"))
_SWITCHED_ON = re.compile(r"|yes|[+-]?0*[1-9][0-9]*", re.IGNORECASE)


class Choices:
    """The options in force: the command line over the environment over the script."""

    def __init__(
        self, script: Sequence[Given], environment: Mapping[str, str], command_line: Sequence[Given], notes: list[str]
    ) -> None:
        self.notes = notes
        cleared = {name for variable, name in VARIABLES.items() if _clears(name, environment.get(variable))}
        self._all = [option for option in script if option.name not in cleared]
        self._all += [*_variables(environment), *command_line]
        self._last = {option.name: option for option in self._all}
        for rivals in _RIVALS:
            self._keep_one(rivals)
        for option in self._last.values():
            self._judge(option)

    def __contains__(self, name: str) -> bool:
        return name in self._last

    def __iter__(self) -> Iterator[str]:
        return iter(self._last)

    def __getitem__(self, name: str) -> Given:
        return self._last[name]

    def text(self, name: str) -> str:
        return self[name].value or "" if name in self else ""

    def read(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Return the value in force. As in sbatch, one that was overridden must be valid too."""
        value = None
        for option in self._all:
            if option.name == name:
                try:
                    value = parse(option.value or "")
                except (ValueError, MoorageError) as problem:
                    raise option.error(str(problem)) from None
        return value if name in self else None

    def latest(self, *names: str) -> str:
        """Return which of these options has the last word, if any was given."""
        return next((option.name for option in reversed(self._all) if option.name in names), "")

    def first(self, *names: str) -> Given:
        """Return the first of these options that was given, to blame for what they ask together."""
        return next(self[name] for name in names if name in self)

    def forbid_together(self, name: str, *others: str) -> None:
        for other in others:
            if name in self and other in self:
                raise self[name].error(f"cannot go with {self[other]} ({self[other].origin})")

    def _keep_one(self, rivals: Sequence[str]) -> None:
        """Among rivals Slurm ranks a directive with the command line, and so above a variable."""
        present = [name for name in rivals if name in self]
        typed = [name for name in present if self[name].origin not in VARIABLES] or present
        if len(typed) > 1:
            self.forbid_together(typed[1], typed[0])
        for name in set(present) - set(typed):
            del self._last[name]

    def _judge(self, given: Given) -> None:
        option = BY_NAME[given.name]
        if option.support is Support.NOTED:
            self.notes.append(given.remark(f"has no effect, as {option.reason}"))
        elif option.support is Support.REFUSED and not _harmless(given):
            raise given.error(f"not supported: {option.reason}")


def _harmless(option: Given) -> bool:
    # Wrappers pass an empty --dependency= or --constraint= to mean none.
    if option.value is None:
        return False
    return not option.value or bool(re.fullmatch(HARMLESS.get(option.name, ""), option.value, re.IGNORECASE))


def _clears(name: str, value: str | None) -> bool:
    return value is not None and BY_NAME[name].takes is Takes.NOTHING and not _SWITCHED_ON.fullmatch(value)


def _variables(environment: Mapping[str, str]) -> Iterator[Given]:
    for variable, name in VARIABLES.items():
        value, takes = environment.get(variable), BY_NAME[name].takes
        if value is not None and not _clears(name, value):
            yield checked(Given(name, None if takes is Takes.NOTHING else value, variable), takes)
