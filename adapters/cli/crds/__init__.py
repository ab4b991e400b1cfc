"""`moorage crds`."""

from collections.abc import Sequence
from importlib.resources import files

import click

from moorage.core.errors import MoorageError, did_you_mean


def print_crds(names: Sequence[str]) -> None:
    known = {each.name.removesuffix(".yaml"): each for each in files(__name__).iterdir() if each.name.endswith(".yaml")}
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" (there are: {', '.join(sorted(known))})"
            raise MoorageError(f"this release has no CRDs for {name}{hint}")
    texts = (known[name].read_text(encoding="utf-8") for name in dict.fromkeys(names or ["moorage"]))
    click.echo("---\n".join(texts), nl=False)
