"""Splits a command line, or a script's #SBATCH lines, into options, by the rules of getopt_long."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.slurm.sbatch.options import BY_LETTER, BY_NAME, COMMAND_LINE_ONLY, Option, Takes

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


HETEROGENEOUS = "heterogeneous jobs are not supported; submit each part as a job of its own"

# White space as C knows it. Python's also has the no-break space, which neither sbatch nor a shell skips.
_SPACE = " \t\r\v\f"
_DIRECTIVE = re.compile("#(?:SBATCH|SLURM)(.*)")
_FOREIGN = re.compile(r"#(PBS|BSUB)\b")


def read_directives(script: bytes, source: str, notes: list[str], *, ignore_unknown: bool) -> list[Given]:
    if problem := _unrunnable(script):
        raise MoorageError(f"{source}: {problem}")
    if not script.startswith(b"#!"):
        notes.append(f"{source}: the first line does not start with #!, so bash runs the script")
    lines = _directives(script.decode(errors="surrogateescape"), source, notes)
    # As in sbatch, the lines make one list of words, so a value may stand on the line after its option.
    scanner = Scanner([word for text, origin in lines for word in _words(text, origin)], {})
    _scan(scanner, notes, ignore_unknown)
    if scanner.rest:
        raise _stray(scanner.rest[0], scanner.options)
    for option in scanner.options:
        if option.name in COMMAND_LINE_ONLY:
            notes.append(option.remark("ignored, as sbatch takes it only on the command line"))
        elif suspect := look_alike(option.value or ""):
            notes.append(option.remark(f"taken as it stands{suspect}"))
    return [option for option in scanner.options if option.name not in COMMAND_LINE_ONLY]


def _unrunnable(script: bytes) -> str:
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"#\0!\0", b"\0#\0!")):
        return "the script is in UTF-16, which no shell can run; save it as UTF-8, or use iconv -f UTF-16 -t UTF-8"
    if script.startswith(codecs.BOM_UTF8):
        return "the script starts with a byte order mark (BOM), which hides its #! line; remove it with dos2unix"
    if not script.strip():
        return "the script is empty"
    for mark, problem in (
        (b"\0", "has a NUL byte, which a script cannot hold; to run a binary, use --wrap"),
        (b"\r\n", "ends in CRLF, and a shell would take the CR as text; convert the script with dos2unix"),
    ):
        if mark in script:
            line = script.count(b"\n", 0, script.index(mark)) + 1
            return f"line {line} {problem}"
    if b"\r" in script and b"\n" not in script:
        return r"the lines end in CR alone; convert the script with tr '\r' '\n'"
    return ""


def _directives(script: str, source: str, notes: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each directive's text and origin, and note the first line of each kind that only looks like one."""
    first_command = 0
    unread: dict[str, str] = {}
    for number, line in enumerate(script.split("\n"), start=1):
        origin = f"{source}, line {number}"
        bare = line.lstrip(_SPACE)
        if not first_command and (directive := _DIRECTIVE.match(line)):
            yield directive[1], origin
        elif line.lstrip().startswith("#SBATCH"):
            place = f"after the first command (line {first_command})" if first_command else "that are indented"
            unread.setdefault(f"#SBATCH lines {place} are ignored, as in Slurm", origin)
        elif foreign := _FOREIGN.match(line):
            unread.setdefault(f"#{foreign[1]} lines are not read; write them as #SBATCH", origin)
        if bare and not bare.startswith("#"):
            first_command = first_command or number
    notes += [f"{origin}: {remark}" for remark, origin in unread.items()]


def _words(line: str, origin: str) -> Iterator[Word]:
    """Split as sbatch does, which is not as a shell does: # ends even a word, and \\ escapes inside any quotes."""
    word, quote = "", ""
    started = False
    characters = iter(line)
    for character in characters:
        if character == "\\":
            word += next(characters, "")
        elif character == quote:
            quote = ""
        elif quote:
            word += character
        elif character in "\"'":
            quote = character
        elif character == "#":
            break
        elif character in _SPACE:
            if word:
                yield Word(word, origin)
            elif started:
                # A word of empty quotes ends the line.
                return
            word, started = "", False
            continue
        else:
            word += character
        started = True
    if quote:
        raise MoorageError(f"{origin}: the quote {quote} is not closed in {shown(line.strip())}{look_alike(line)}")
    if word:
        yield Word(word, origin)


def _scan(scanner: Scanner, notes: list[str], ignore_unknown: bool) -> None:
    while True:
        try:
            return scanner.scan()
        except UnknownOptionError as error:
            if not ignore_unknown:
                raise
            notes.append(f"{error}; ignored")
            # What follows an unknown option on its line, and is no option, can only be its value.
            if scanner.rest and scanner.rest[0].origin == error.origin and not scanner.rest[0].text.startswith("-"):
                scanner.rest.popleft()


def _stray(word: Word, options: list[Given]) -> MoorageError:
    if word.text.lower() in ("hetjob", "packjob"):
        return MoorageError(f"{word.origin}: {word.text}: {HETEROGENEOUS}")
    before = options[-1] if options and options[-1].origin == word.origin else None
    place = f", after {before}," if before else ""
    suspect = look_alike(word.text + ((before and before.value) or ""))
    return MoorageError(f"{word.origin}: '{shown(word.text)}'{place} is not an option{suspect}")
