"""Prints objects for `kubectl apply -f -`."""

from collections.abc import Iterable, Mapping
from typing import Any

import click
import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Whoever edits one place of the output must not change another."""
        return True


def print_manifests(manifests: Iterable[Mapping[str, Any]]) -> None:
    click.echo(yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=120), nl=False)
