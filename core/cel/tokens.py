"""The words of an expression: names, symbols and literals."""

import math
import re
from typing import NamedTuple

from moorage.core.cel.values import CelError, Value, as_uint

_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\n\f]+|//[^\n]*)
    |(?P<double>[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)
    |(?P<integer>(?:0x[0-9a-fA-F]+|[0-9]+)[uU]?)
    |(?P<raw>[bB]?[rR](?:'{3}.*?'{3}|"{3}.*?"{3}|'[^'\r\n]*'|"[^"\r\n]*"))
    |(?P<quoted>[bB]?(?:'{3}(?:\\.|[^\\])*?'{3}|"{3}(?:\\.|[^\\])*?"{3}
        |'(?:\\.|[^\\'\r\n])*'|"(?:\\.|[^\\"\r\n])*"))
    |(?P<name>[A-Za-z_][A-Za-z0-9_]*)
    |(?P<symbol>&&|\|\||[<>=!]=|[-+*/%<>!?:.,()\[\]{}])""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"(\\(?:[xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.))", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"`?", "\a\b\f\n\r\t\v\\'\"`?", strict=True))
_WORDS = {"true": True, "false": False, "null": None}
_MOST_DIGITS = 64


class Token(NamedTuple):
    """One word. Its kind is `name`, `literal`, `end`, or the symbol itself."""

    kind: str
    value: Value
    position: int


def tokenize(text: str) -> list[Token]:
    """Split an expression into words, the last of which is `end`."""
    tokens = []
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            raise CelError(f"syntax error at character {position + 1}")
        word, group = match.group(), match.lastgroup
        if group == "symbol" or word == "in":
            tokens.append(Token(word, word, position))
        elif group == "name" and word not in _WORDS:
            tokens.append(Token("name", word, position))
        elif group != "space":
            tokens.append(Token("literal", _literal(group, word), position))
        position = match.end()
    return [*tokens, Token("end", None, position)]


def _literal(group: str | None, word: str) -> Value:
    if group == "name":
        return _WORDS[word]
    if group == "double":
        if math.isinf(float(word)):
            raise CelError("invalid double literal")
        return float(word)
    if group == "integer":
        if len(word) > _MOST_DIGITS:
            raise CelError("integer overflow")
        number = int(word.rstrip("uU"), 16 if word.startswith("0x") else 10)
        return as_uint(number) if word[-1] in "uU" else number
    return _text(word, raw=group == "raw")


def _text(word: str, *, raw: bool) -> str | bytes:
    binary = word[0] in "bB"
    quoted = word.lstrip("bBrR")
    quotes = 3 if quoted[:3] in ("'''", '"""') else 1
    body = quoted[quotes:-quotes].replace("\r\n", "\n").replace("\r", "\n")
    parts = [body] if raw else _ESCAPE.split(body)
    try:
        data = b"".join(_unescape(part[1:], binary) if odd % 2 else part.encode() for odd, part in enumerate(parts))
    except (ValueError, KeyError, OverflowError):
        raise CelError("invalid escape or character in a string") from None
    return data if binary else data.decode()


def _unescape(escape: str, binary: bool) -> bytes:
    if len(escape) == 1:
        return _ESCAPED[escape].encode()
    if binary and escape[0] in "uU":
        raise ValueError(escape)
    code = int(escape, 8) if escape[0].isdigit() else int(escape[1:], 16)
    return bytes([code]) if binary else chr(code).encode()
