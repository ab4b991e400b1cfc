"""Splits words into options, by the rules of getopt_long."""

from collections import deque
from collections.abc import Iterable, Mapping

import msgspec

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.slurm.sbatch.options import BY_LETTER, BY_NAME, Option, Takes

_LONGEST_SHOWN = 60

# What word processors and web pages put in place of spaces, quotes and hyphens.
_LOOK_ALIKES = {
    "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}": "a no-break space; type a plain space",
    "\N{ZERO WIDTH SPACE}": "a zero-width space; delete it",
    "\u2018\u2019\u201c\u201d": "curly quotes; type straight ones",
    "\N{EN DASH}": "an en dash; type plain hyphens",
    "\N{EM DASH}": "an em dash; type plain hyphens",
    "\N{MINUS SIGN}\N{HYPHEN}\N{NON-BREAKING HYPHEN}": "a typographic dash; type plain hyphens",
}


def shown(text: str) -> str:
    """Make the user's text short and printable."""
    short = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in short)


def look_alike(text: str) -> str:
    """Name a character that only looks like the one meant, as a remark to end a message with."""
    found = (name for characters, name in _LOOK_ALIKES.items() if any(each in text for each in characters))
    return next((f" (it has {name})" for name in found), "")


class Word(msgspec.Struct, frozen=True):
    """A word of a command line or a directive, with where it came from."""

    text: str
    origin: str


class Given(msgspec.Struct, frozen=True):
    """An option under its long name. The origin is for messages: a line of the script, a variable, the command line."""

    name: str
    value: str | None
    origin: str

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={shown(self.value)}"

    def remark(self, text: str) -> str:
        return f"{self.origin}: {self}: {text}"

    def error(self, problem: str) -> MoorageError:
        return MoorageError(self.remark(problem) + look_alike(self.value or ""))


class UnknownOptionError(MoorageError):
    """An option that sbatch does not have."""

    def __init__(self, spelling: str, origin: str, own: Iterable[str] = ()) -> None:
        known = [f"--{name}" for name in (*BY_NAME, *own)]
        near = did_you_mean(shown(spelling), known) if spelling.startswith("--") else ""
        super().__init__(f"{origin}: unknown option {shown(spelling)}{look_alike(spelling) or near}")
        self.origin = origin


def checked(option: Given, takes: Takes) -> Given:
    if takes is Takes.VALUE and option.value is None:
        raise option.error("needs a value")
    if takes is Takes.NOTHING and option.value is not None:
        raise option.error("takes no value")
    if "\0" in (option.value or ""):
        raise option.error("has a NUL character")
    return option


class Scanner:
    """Takes options off the front of the words, and leaves the rest.

    `own` has the caller's long options, and whether each takes a value. They count only when spelt in full.
    """

    def __init__(self, words: Iterable[Word], own: Mapping[str, bool]) -> None:
        self.rest = deque(words)
        self.options: list[Given] = []
        self.own_values: dict[str, list[str]] = {}
        self._own = own

    def scan(self) -> None:
        """After an UnknownOptionError, a further call goes on with the next word."""
        while self.rest and self.rest[0].text.startswith("-") and self.rest[0].text != "-":
            word = self.rest.popleft()
            if word.text == "--":
                return
            if word.text.startswith("--"):
                self._long(word)
            else:
                self._letters(word)

    def _long(self, word: Word) -> None:
        name, equals, value = word.text[2:].partition("=")
        joined = value if equals else None
        if name in self._own:
            own = self._complete(name, Takes.VALUE if self._own[name] else Takes.NOTHING, joined, word)
            self.own_values.setdefault(name, []).append(own.value or "")
            return
        option = BY_NAME.get(name) or _abbreviated(name, word.origin, self._own)
        self.options.append(self._complete(option.name, option.takes, joined, word))

    def _letters(self, word: Word) -> None:
        for end, letter in enumerate(word.text[1:], start=2):
            option = BY_LETTER.get(letter)
            if option is None:
                raise UnknownOptionError(f"-{letter}", word.origin)
            if option.takes is not Takes.NOTHING:
                self.options.append(self._complete(option.name, option.takes, word.text[end:] or None, word))
                return
            self.options.append(Given(option.name, None, word.origin))

    def _complete(self, name: str, takes: Takes, value: str | None, word: Word) -> Given:
        if value is None and takes is Takes.VALUE and self.rest:
            value = self.rest.popleft().text
        return checked(Given(name, value, word.origin), takes)


def _abbreviated(start: str, origin: str, own: Iterable[str]) -> Option:
    names = sorted(name for name in BY_NAME if start and name.startswith(start))
    if not names:
        raise UnknownOptionError(f"--{start}", origin, own)
    if len(names) > 1:
        raise MoorageError(f"{origin}: --{start} is ambiguous: it could be --{', --'.join(names)}")
    return BY_NAME[names[0]]
