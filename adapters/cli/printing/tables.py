"""Tables and JSON on standard output."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moorage.adapters.cli.printing.text import printable
from moorage.core.model.quantity import format_seconds

_PIPED_WIDTH = 400


def console() -> Console:
    """Return a rich console. Piped output is not wrapped, so that it can be searched."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def print_json(value: Any) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, unless it has no rows."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        out = console()
        with out.capture() as rendered:
            out.print(Text(title, style="bold"), table, "")
        click.echo("\n".join(line.rstrip() for line in rendered.get().splitlines()))


def clock(seconds: float | None) -> str:
    """Format a number of seconds, or a dash for None."""
    return "-" if seconds is None else format_seconds(seconds)
