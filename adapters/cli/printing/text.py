"""Text that is safe for a terminal, and remarks on standard error."""

import re

import click

# Control characters, and those that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters with which users' text could command a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    """Print a remark on standard error."""
    click.echo(f"Note: {printable(message)}", err=True)


def complain(message: str) -> None:
    """Report an error after which the command goes on."""
    click.echo(f"Error: {printable(message)}", err=True)
