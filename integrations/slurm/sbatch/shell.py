"""Finds the simple commands of a shell script without running it, so that a submission can be checked.

It knows quotes, comments, here-documents, substitutions and assignments, and next to nothing of control flow. What
only a run could tell is marked as unknown, so that a caller can leave it unjudged.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Stands in a word for a value that is known only once the script runs. No script has a NUL.
UNKNOWN = "\0"
# Such a value, where every assignment so far has made it empty or some options.
UNKNOWN_OPTIONS = "\0-"

_SHELL = re.compile(r"(?!#!)|#![^\n]*\b(ba|da|k|z|a)?sh\b")
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_ASSIGNMENT = re.compile(rf"({_NAME})(\+?)=")
_VARIABLE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})(\[[@*]\])?(?:\}}|:?([-=])))")
_WORKING_DIRECTORY = re.compile(r"\$\(pwd\)|`pwd`")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*\\?(?:'([^'\n]*)'|"([^"\n]*)"|([^\s;&|<>()]+))""")
_REDIRECTION = re.compile(r"[0-9]*(?:<<<|&>>?|[<>]&|>>|>\||[<>])[ \t]*")
_CASE_PATTERN = re.compile(r"[ \t]*(\|[^\s()]+[ \t]*)*\)")
_PLAIN = re.compile(r"""[^\s\\'"`$;&|<>()]+""")
_BEFORE_A_COMMAND = frozenset(
    ["!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "/usr/bin/time", "exec", "nohup", "eval"]
)
_DECLARING = frozenset({"export", "declare", "local", "readonly"})
_DEEPEST = 50
_LONGEST_VALUE = 10_000


class Command(NamedTuple):
    """A simple command, without its assignments and redirections, and the line on which it starts."""

    words: tuple[str, ...]
    line: int


def commands(script: str, environment: Mapping[str, str]) -> list[Command]:
    """Return the commands of a shell script, and none for another language.

    A variable is replaced if the script sets it just once, or never and the environment has it.
    """
    if not _SHELL.match(script):
        return []
    scanner = _Scanner(script, environment)
    scanner.scan("", 0)
    return sorted(scanner.found, key=lambda command: command.line)


def assignments(script: str) -> Counter[str]:
    """Count the places where each variable may be set. It errs towards too many."""
    code = re.sub(r"(?m)^[ \t]*#.*", "", script)
    found = Counter(re.findall(rf"(?<![\w$-])({_NAME})(?:\+|:)?=", code))
    for names in re.findall(r"\b(?:for|read|unset|mapfile|readarray)[ \t]+([-\w \t]+)", code):
        found.update(2 * names.partition(" in ")[0].split())
    return found


class _Scanner:
    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        self.found: list[Command] = []
        self._text, self._at = text, 0
        self._line, self._counted_to = 1, 0
        self._values = dict(environment)
        self._assignments = assignments(text)
        self._only_options: dict[str, bool] = {}
        self._open_ifs = 0
        self._documents: list[str] = []

    def scan(self, closer: str, depth: int) -> None:
        """Read commands up to the closing character, or to the end."""
        if depth > _DEEPEST:
            self._at = len(self._text)
        words: list[str] = []
        line = 0
        while character := self._text[self._at : self._at + 1]:
            if self._skip_between_words(depth):
                continue
            if character not in f"\n;&|(){closer}":
                line = line if words else self._line_now()
                self._add_word(words, closer, depth)
                continue
            is_pattern = closer != ")" and _CASE_PATTERN.match(self._text, self._at)
            if words and character != "(" and not is_pattern:
                self.found.append(Command(tuple(words), line))
            words = []
            self._at += 1
            if character == closer:
                return
            if character == "(":
                self._parenthesis(depth)
            elif character == "\n":
                self._skip_documents()
        if words:
            self.found.append(Command(tuple(words), line))

    def _line_now(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def _skip_between_words(self, depth: int) -> bool:
        text, at = self._text, self._at
        if text[at] != "\n" and text[at].isspace():
            self._at += 1
        elif text.startswith("\\\n", at):
            self._at += 2
        elif text[at] == "#":
            self._at = self._next("\n", at)
        elif not text.startswith("<<<", at) and (document := _HERE_DOCUMENT.match(text, at)):
            self._documents.append(document[1] or document[2] or document[3] or "")
            self._at = document.end()
        elif redirection := _REDIRECTION.match(text, at):
            self._at = redirection.end()
            self._word("`", depth)
        return self._at > at

    def _next(self, what: str, start: int) -> int:
        found = self._text.find(what, start)
        return len(self._text) if found < 0 else found

    def _skip_documents(self) -> None:
        for end in self._documents:
            last = re.compile(rf"(?m)^\t*{re.escape(end)}$").search(self._text, self._at)
            self._at = last.end() if last else len(self._text)
        self._documents.clear()

    def _parenthesis(self, depth: int) -> None:
        """Read on after a (, which opens a subshell, or with another arithmetic."""
        if self._text.startswith("(", self._at):
            self._skip_nested("(", ")")
        else:
            self.scan(")", depth + 1)

    def _skip_nested(self, opener: str, closer: str) -> None:
        open_count = 1
        while open_count and self._at < len(self._text):
            open_count += (self._text[self._at] == opener) - (self._text[self._at] == closer)
            self._at += 1

    def _add_word(self, words: list[str], closer: str, depth: int) -> None:
        assignment = _ASSIGNMENT.match(self._text, self._at)
        if not assignment or (words and words[0] not in _DECLARING):
            fields = self._word(closer, depth)
            if not words:
                self._open_ifs += (fields == ["if"]) - (fields == ["fi"])
            words += fields if words or not _BEFORE_A_COMMAND.issuperset(fields) else ()
            return
        self._at = assignment.end()
        value = " ".join(self._array(depth) if self._text.startswith("(", self._at) else self._word(closer, depth))
        self._only_options[assignment[1]] = self._only_options.get(assignment[1], True) and value[:1] in ("", "-")
        # Options that need a variable are commonly added only if that is set.
        if self._open_ifs > 0 and value.startswith("-") and UNKNOWN in value:
            value = UNKNOWN_OPTIONS
        is_certain = self._assignments[assignment[1]] == 1 and not assignment[2] and len(value) < _LONGEST_VALUE
        self._values[assignment[1]] = value if is_certain else UNKNOWN

    def _array(self, depth: int) -> Iterator[str]:
        self._at += 1
        while self._at < len(self._text) and self._text[self._at] != ")":
            if self._text[self._at] in "\n;&|(":
                self._at += 1
            elif not self._skip_between_words(depth):
                yield from self._word("", depth)
        self._at += 1

    def _word(self, closer: str, depth: int) -> list[str]:
        """Read one word, and return the fields that it expands to."""
        fields, quoted = [""], False
        while character := self._text[self._at : self._at + 1]:
            if not quoted and (character.isspace() or character in f";&|<>(){closer}"):
                break
            if character in "$`":
                value, is_list = self._expansion(depth)
                first, *others = re.split(r"\s+", value) if is_list or not quoted else [value]
                fields[-1] += first
                fields += others
            elif character == '"':
                quoted = not quoted
                self._at += 1
            else:
                fields[-1] += self._literal(quoted=quoted)
        return [field for field in fields if field]

    def _literal(self, *, quoted: bool) -> str:
        text, at = self._text, self._at
        if text[at] == "\\":
            self._at += 2
            return text[at + 1 : at + 2].strip("\n")
        if text[at] == "'" and not quoted:
            self._at = self._next("'", at + 1) + 1
            return text[at + 1 : self._at - 1]
        plain = _PLAIN.match(text, at)
        self._at = plain.end() if plain else at + 1
        return text[at : self._at]

    def _default(self, depth: int) -> str:
        """Read the rest of ${NAME:-DEFAULT} or ${NAME:=DEFAULT}."""
        if depth > _DEEPEST:
            self._at = len(self._text)
        value, is_plain = "", True
        while (character := self._text[self._at : self._at + 1]) not in ("", "}"):
            if character in "$`":
                value += self._expansion(depth)[0]
                continue
            # What these mean depends on the quotes around the whole.
            is_plain &= character not in "'\\{"
            value += character.strip('"')
            self._at += 2 if character == "\\" else 1
        self._at += 1
        return value if is_plain else UNKNOWN

    def _expansion(self, depth: int) -> tuple[str, bool]:
        """Read what starts with $ or a backquote. Return its value, and whether that is an array's."""
        text, at = self._text, self._at
        if variable := _VARIABLE.match(text, at):
            self._at = variable.end()
            name = variable[1] or variable[2]
            default = self._default(depth + 1) if variable[4] else ""
            if self._assignments[name] > 1:
                return UNKNOWN_OPTIONS if self._only_options.get(name) else f"{UNKNOWN}{name}", False
            value = self._values.get(name) or default or UNKNOWN
            if variable[4] == "=":
                self._values[name] = value if len(value) < _LONGEST_VALUE else UNKNOWN
            return f"{UNKNOWN}{name}" if value == UNKNOWN else value, bool(variable[3])
        if call := _WORKING_DIRECTORY.match(text, at):
            self._at = call.end()
            return self._values.get("PWD", f"{UNKNOWN}PWD"), False
        self._at += 2 if text.startswith(("$(", "${"), at) else 1
        if text[at] == "`":
            self.scan("`", depth + 1)
        elif text.startswith("$(", at):
            self._parenthesis(depth)
        elif text.startswith("${", at):
            self._skip_nested("{", "}")
        elif text.startswith("$#", at):
            self._at += 1
        return UNKNOWN, False
