"""Prints objects for `kubectl apply -f -`."""

from collections.abc import Iterable, Mapping
from typing import Any

import click
import yaml


class _Dumper(yaml.SafeDumper):
    """Writes no YAML aliases, so that whoever edits one place of the output does not change another."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def print_manifests(manifests: Iterable[Mapping[str, Any]]) -> None:
    click.echo(yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=120), nl=False)
