"""Guards against documents that are nested, or that expand, beyond what a parser survives."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

DEEPEST = 100
# How many values YAML aliases may add to a file. A text counts once more for each so many characters.
MOST_EXPANSION = 1_000_000
_CHARACTERS = 64

_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|([\[{])|([\]}])')


def at_any_depth(decode: Callable[[Any], T]) -> Callable[[Any], T]:
    """Wrap a decoder so that it prunes JSON that is too deep for it.

    The API server stores JSON of ten times the depth that Python can decode, or even skip.
    """

    def retrying(json: Any) -> T:
        try:
            return decode(json)
        except RecursionError:
            return decode(pruned(bytes(json)))

    return retrying


def pruned(json: bytes) -> bytes:
    """Put null for what is nested too deep, where nothing that we read lies."""
    pieces, kept_from, depth = [], 0, 0
    for token in _TOKEN.finditer(json):
        if token[1] and (depth := depth + 1) == DEEPEST + 1:
            pieces += [json[kept_from : token.start()], b"null"]
        elif token[2] and (depth := depth - 1) == DEEPEST:
            kept_from = token.end()
    return b"".join([*pieces, json[kept_from:] if depth <= DEEPEST else b""])


def check_yaml(events: Iterable[Any], most_values: float = float("inf")) -> None:
    """Raise ValueError if a YAML document is too deep or too large.

    It goes by PyYAML's events, since building the document could overflow the stack or never end.
    """
    size = added = 0
    sizes: dict[str | None, int] = {}
    begun: list[tuple[str | None, int]] = []
    for event in events:
        match type(event).__name__:
            case "ScalarEvent":
                sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS
                size += sizes[event.anchor]
            case "AliasEvent":
                size, added = (each + sizes.get(event.anchor, 1) for each in (size, added))
            case "SequenceStartEvent" | "MappingStartEvent":
                begun.append((event.anchor, size))
                size += 1
            case "SequenceEndEvent" | "MappingEndEvent":
                anchor, before = begun.pop()
                sizes[anchor] = size - before
        if len(begun) > DEEPEST:
            raise ValueError(f"it is nested more than {DEEPEST} deep")
        if size > most_values:
            raise ValueError(f"it has more than {most_values:,} values")
        if added > MOST_EXPANSION:
            raise ValueError(f"its aliases expand to more than {MOST_EXPANSION:,} values")
