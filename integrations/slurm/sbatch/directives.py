"""The #SBATCH lines of a script."""

import codecs
import re
from collections.abc import Iterator

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.sbatch.options import COMMAND_LINE_ONLY
from moorage.integrations.slurm.sbatch.words import Given, Scanner, UnknownOptionError, Word, look_alike, shown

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
