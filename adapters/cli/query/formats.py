"""An answer's values as people read them."""

import csv
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from moorage.adapters.cli.printing.text import printable
from moorage.core.insight.answers import Ref
from moorage.core.model.quantity import format_seconds

Cell = str | float | None

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_BYTES = ("memory", "ephemeral-storage", "hugepages-")


def title(ref: Ref | None) -> str:
    return f"{ref.kind} {ref.namespace}/{ref.name}" if ref else "(in another namespace)"


def amount(resource: str, number: float | None) -> str:
    if number is None:
        return "-"
    for power, suffix in ((4, "Ti"), (3, "Gi"), (2, "Mi")):
        if resource.startswith(_BYTES) and abs(number) >= 1024**power:
            return f"{round(number / 1024**power, 1):g}{suffix}"
    return f"{number:.3f}".rstrip("0").rstrip(".")


def moment(time: str) -> str:
    """In UTC to the second, as `--at` takes it."""
    return f"{time[:19]}Z"


def relative(time: str, now: str) -> str:
    seconds = round((datetime.fromisoformat(time) - datetime.fromisoformat(now)).total_seconds())
    if not seconds:
        return "now"
    return f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return format_seconds(round(seconds / 60) * 60 if seconds > 600 else round(seconds))


def one_line(message: str) -> str:
    return message.replace(" \n", " ").replace("\n", " ")


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([headers, *(map(_cell, row) for row in rows)])


def _cell(value: Cell) -> Cell:
    """Format a CSV cell. Text that begins as a formula does is quoted, or a spreadsheet would run it."""
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = printable(one_line(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
