"""Tables and ages as kubectl prints them."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from moorage.adapters.cli.printing.text import printable
from moorage.integrations.kjob.pods import seconds_at

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def one_line(text: str) -> str:
    """Make text printable, with its line breaks spelt out."""
    return printable(text).replace("\n", "\\n")


def aligned(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the rows as lines, in aligned columns."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def short_duration(seconds: float) -> str:
    """Format a duration in its two largest units at most: 45s, 3m20s, 2d."""
    whole = max(int(seconds), 0)
    for (unit, size), (lesser, lesser_size) in itertools.pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // lesser_size
            return f"{whole // size}{unit}" + (f"{rest}{lesser}" if rest else "")
    return f"{whole}s"


def age(timestamp: str) -> str:
    return short_duration(time.time() - seconds_at(timestamp))
