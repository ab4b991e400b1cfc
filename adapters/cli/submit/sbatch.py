"""`moorage sbatch`: sbatch's command line and its replies, over `moorage submit slurm`."""

from collections.abc import Sequence
from importlib.metadata import version

import click

from moorage.adapters.cli.submit.create import format_path, submit
from moorage.integrations.slurm.sbatch.reading import split_command_line

# Slurm has these too, or they would mean something else beside its own.
_NOT_SHARED = ("--time", "--output", "--wait", "--wait-timeout", "--stream-container", "--rm", "--queue", "--dry-run")


def sbatch(words: Sequence[str], slurm: click.Command) -> None:
    shared = {
        flag.removeprefix("--"): not option.is_flag
        for option in slurm.params
        if isinstance(option, click.Option)
        for flag in option.opts
        if flag.startswith("--") and flag not in _NOT_SHARED
    }
    line, ctx = (
        split_command_line(words, shared | dict.fromkeys(("dry-run", "help", "version"), False)),
        click.get_current_context(),
    )
    if "help" in line.extra or "version" in line.extra:
        click.echo(ctx.get_help() if "help" in line.extra else f"moorage {version('moorage')}")
        return
    own = [
        f"--{name}={value}" if shared[name] else f"--{name}" for name in shared for value in line.extra.get(name, ())
    ]
    own += ["--dry-run=client", "--output=json"] if "dry-run" in line.extra else []
    rest = [*format_path(line.options), *([] if line.script is None else ["--", line.script, *line.arguments])]
    flags = slurm.make_context("sbatch", [*own, "--", *rest], ctx.parent).params
    submit("Slurm", flags, as_sbatch=True)
