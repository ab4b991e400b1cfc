"""The flags of `moorage submit` and `moorage sbatch`. What acts on them is imported only when a command runs."""

import csv
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from moorage.adapters.cli.completion import complete_profiles
from moorage.adapters.cli.options import Duration, cluster_options


def _parse_pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    """Parse KEY=VALUE,... as kjob does. A lone pair may have commas in its value, and one of several may be quoted."""
    items = [item for text in values for item in ([text] if text.count("=") < 2 else _fields(text))]
    for item in items:
        if "=" not in item[1:]:
            raise click.BadParameter(f"{item!r} is not KEY=VALUE")
    return dict(item.split("=", 1) for item in items) or None


def _parse_counts(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, int] | None:
    """Parse GROUP=N,..."""
    found = _parse_pairs(ctx, param, values) or {}
    for group, count in found.items():
        if not re.fullmatch("[0-9]{1,10}", count):
            raise click.BadParameter(f"{group} needs a number, not {count!r}")
    return {group: int(count) for group, count in found.items()} or None


def _parse_variables(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    """Parse NAME=VALUE or NAME, one to a flag, since a value may have any character."""
    return {name: value if equals else None for name, equals, value in (each.partition("=") for each in values)} or None


def _fields(text: str) -> list[str]:
    try:
        return next(csv.reader([text], skipinitialspace=True))
    except csv.Error:
        raise click.BadParameter("give a pair that has a line break by itself") from None


Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _combined(*options: Decorator) -> Decorator:
    """Combine option decorators into one."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def _pairs_option(flag: str, text: str, metavar: str = "KEY=VALUE,...", callback: Any = _parse_pairs) -> Decorator:
    """Return a repeatable option that takes KEY=VALUE pairs."""
    return click.option(flag, metavar=metavar, multiple=True, callback=callback, help=text)


_common = _combined(
    click.option(
        "-p",
        "--profile",
        metavar="NAME",
        envvar="MOORAGE_PROFILE",
        shell_complete=complete_profiles,
        help="An ApplicationProfile.",
    ),
    click.option("--image", envvar="MOORAGE_IMAGE", help="Do without a profile, or replace its image."),
    click.option(
        "-f",
        "--from",
        "files",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        help="Read the profile from this file or folder, and not from the cluster. Repeatable.",
    ),
    click.option("--localqueue", metavar="NAME", help="A LocalQueue of Kueue."),
    click.option("--queue", metavar="NAME", help="Instead, a Queue of Moorage."),
    click.option("--priority", metavar="NAME", help="A WorkloadPriorityClass or a PriorityClass."),
    click.option("--skip-localqueue-validation", is_flag=True, help="Do not check that the queue exists."),
    click.option("--skip-priority-validation", is_flag=True, help="Do not check that the class exists."),
    click.option("-t", "--time", metavar="LIMIT", help="Minutes, m:s, h:m:s, d-h, d-h:m or d-h:m:s."),
    _pairs_option("--pod-template-label", "Labels for its pods."),
    _pairs_option("--pod-template-annotation", "Annotations for its pods."),
    click.option(
        "--dry-run",
        type=click.Choice(["none", "client", "server"]),
        is_flag=False,
        flag_value="client",
        default="none",
        help="Create nothing. With server, let the API server check it.",
    ),
    click.option("-o", "--output", type=click.Choice(["json", "yaml", "name"]), help="Print the objects."),
    cluster_options,
)
_named = _combined(
    click.option("--name", help="Its name. By default one is made up."),
    click.option(
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=_parse_variables,
        help="Set a variable, or copy yours by way of a Secret. Repeatable.",
    ),
)
_code = click.option(
    "--code",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Send this folder, of up to 1 MB packed, and start in it. Ignored files and secrets stay behind.",
)
_command = _combined(
    click.option("--cmd", help="The command as one string, which is split into words as a shell would."),
    _code,
    _named,
)
_retries = click.option("--retries", type=int, help="How often to run it again if it fails. By default, never.")
_request = _pairs_option("--request", "The first container's requests.", "cpu=1,memory=4Gi,...")
_groups = _combined(
    *(
        _pairs_option(f"--{flag}", f"{text} of each worker group.", "GROUP=N,...", _parse_counts)
        for flag, text in (("replicas", "The size"), ("min-replicas", "The least"), ("max-replicas", "The most"))
    )
)
_waiting = _combined(
    click.option("--wait", is_flag=True, help="Show its progress and its logs, and exit with its result."),
    click.option("--wait-timeout", type=Duration(), help="Stop waiting after so long."),
    click.option("--stream-container", metavar="NAME", multiple=True, help="Show only this one's log. Repeatable."),
    click.option("--rm", is_flag=True, help="Delete it if the wait is interrupted or times out."),
)


def _submit(mode: str, flags: dict[str, Any]) -> None:
    from moorage.adapters.cli.submit.create import submit

    submit(mode, flags)


class _WithCommand(click.Command):
    """Takes a command only after `--`, so that none of that command's options can be taken for one of ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.params["command"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND [ARG]...]"]


@click.group()
def submit() -> None:
    """Submit a job, from a profile or an image."""


@submit.command(cls=_WithCommand)
@_combined(
    _command,
    _request,
    click.option("--parallelism", type=int, help="How many pods run at once."),
    click.option("--completions", type=int, help="How many must succeed."),
    _retries,
    _waiting,
    _common,
)
def job(**flags: Any) -> None:
    """Run a command to its end."""
    _submit("Job", flags)


@submit.command(cls=_WithCommand)
@_combined(
    click.option("-N", "--nodes", type=int, help="How many pods. By default, one."),
    _command,
    _request,
    _retries,
    _waiting,
    _common,
)
def pytorch(**flags: Any) -> None:
    """Run a command on several nodes that start together, with the variables that torchrun and env:// read."""
    _submit("PyTorch", flags)


@submit.command(cls=_WithCommand)
@_combined(
    _command,
    _request,
    click.option("--pod-running-timeout", type=Duration(), default="1m", show_default=True, help="To wait for it."),
    click.option("--rm", is_flag=True, help="Delete the pod afterwards."),
    _common,
)
def interactive(**flags: Any) -> None:
    """Start a pod, and attach this terminal to it."""
    _submit("Interactive", flags)


@submit.command(cls=_WithCommand)
@_combined(
    click.option("--cmd", help="The entrypoint."),
    _named,
    click.option("--raycluster", metavar="NAME", help="Run on this cluster, which is there already."),
    _groups,
    _waiting,
    _common,
)
def rayjob(**flags: Any) -> None:
    """Run a job on Ray."""
    _submit("RayJob", flags)


@submit.command()
@_combined(_named, _groups, _waiting, _common)
def raycluster(**flags: Any) -> None:
    """Start a Ray cluster."""
    _submit("RayCluster", flags)


@submit.command()
@_combined(
    click.option("--ignore-unknown-flags", is_flag=True, help="Let an unknown directive or a bad line give a note."),
    click.option("--worker-container", metavar="NAME", multiple=True, help="The one that runs the script."),
    click.option("--init-image", help="Of a container that writes the variables to /slurm/env/slurm.env."),
    click.option("--first-node-ip", is_flag=True, help="Not needed: SLURM_JOB_FIRST_NODE_IP is always set."),
    click.option("--first-node-ip-timeout", type=Duration(), help="For the other nodes to look up the first (1m)."),
    _code,
    _waiting,
    _common,
)
@click.argument("words", metavar="-- [SBATCH-OPTION]... SCRIPT [ARG]...", nargs=-1, type=click.Path())
def slurm(**flags: Any) -> None:
    """Run a Slurm batch script, as `moorage sbatch` does."""
    _submit("Slurm", flags)


class _Unparsed(click.Command):
    """A command that gets its words as they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would take `--` and the script's own options for its own."""
        ctx.params["words"] = args
        return []


@click.command(cls=_Unparsed, add_help_option=False, options_metavar="[OPTION]...")
@click.argument("words", metavar="SCRIPT [ARG]...", nargs=-1, type=click.Path())
def sbatch(words: list[str]) -> None:
    """Submit a Slurm batch script.

    It takes sbatch's options, on the command line, in SBATCH_* variables and in #SBATCH lines. Without SCRIPT or
    --wrap, it reads standard input. Its own options go before SCRIPT:

    \b
      --image IMAGE       It needs bash, and for srun python3. Or set MOORAGE_IMAGE.
      --profile NAME      Or an ApplicationProfile. Or set MOORAGE_PROFILE.
      --from PATH         Read the profile from files, and not from the cluster.
      --code DIR          Send this small folder, and start in it.
      --namespace NAME, --context NAME, --kubeconfig FILE
      --dry-run           Print the objects as a JSON List, and create nothing.

    It also takes these of `moorage submit slurm`: --localqueue, --priority, --worker-container, --init-image,
    --first-node-ip, --first-node-ip-timeout, --pod-template-label, --pod-template-annotation, --ignore-unknown-flags,
    --skip-localqueue-validation and --skip-priority-validation.
    """
    from moorage.adapters.cli.submit.create import sbatch

    sbatch(words, slurm)


@click.command(cls=_Unparsed, add_help_option=False, options_metavar="[OPTION]...")
@click.argument("words", metavar="[COMMAND [ARG]...]", nargs=-1, type=click.Path())
def salloc(words: list[str]) -> None:
    """Get nodes, and keep them while a command runs here.

    COMMAND is by default your shell. Under it, srun runs its steps on those nodes. The options are those of `moorage
    sbatch`, but for arrays and files.
    """
    from moorage.adapters.cli.submit.allocate import salloc

    salloc(words, slurm)


@click.command(cls=_Unparsed, add_help_option=False, options_metavar="[OPTION]...")
@click.argument("words", metavar="COMMAND [ARG]...", nargs=-1, type=click.Path())
def srun(words: list[str]) -> None:
    """Run a command on the cluster, as Slurm's srun does.

    It runs in the job of --jobid or of the salloc above it, or else in a new job that ends with it. It takes the
    options of srun in a script, and of `moorage salloc`. With --pty, the command gets this terminal on the first node.
    """
    from moorage.adapters.cli.submit.allocate import srun

    srun(words, slurm)
