"""The flags of the commands that ask a running controller. Each imports its machinery only when it runs."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from moorage.adapters.cli.options import Listen, cluster_options, output_option, parse_time
from moorage.core.model.quantity import parse_seconds

_Command = TypeVar("_Command", bound=Callable[..., Any])


class Time(click.ParamType[datetime]):
    """A time, or a duration ago."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        with suppress(ValueError, OverflowError):
            if not value.isdecimal():
                return datetime.now(UTC) - timedelta(seconds=parse_seconds(value.removesuffix("ago")))
        try:
            return parse_time(value, "a duration ago, such as 2h,")
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Clone(click.ParamType[tuple[str, int]]):
    """NODE=COUNT."""

    name = "node=count"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, int]:
        if (found := re.fullmatch("([^=]+)=([1-9][0-9]{0,8})", value)) is None:
            self.fail(f"{value!r} is not NODE=COUNT, such as gpu-07=4", param, ctx)
        return found[1], int(found[2])


def _connection_options(command: _Command) -> _Command:
    command = click.option(
        "--token", envvar="MOORAGE_TOKEN", show_envvar=True, help="A Kubernetes bearer token, for --server."
    )(command)
    command = click.option(
        "--server",
        metavar="URL",
        envvar="MOORAGE_SERVER",
        show_envvar=True,
        help="The --listen address of a controller or a demo. By default it asks through the API server.",
    )(command)
    return cluster_options(command)


_at_option = click.option(
    "--at", type=Time(), help="A time such as 2026-03-01T09:30:00Z, or a duration ago, such as 2h."
)
_table_option = click.option(
    "-o", "--output", type=click.Choice(["table", "json", "csv"]), default="table", show_default=True
)
_workload_argument = click.argument("words", metavar="[KIND/]NAME", nargs=-1, required=True)


@click.command()
@_workload_argument
@_at_option
@output_option
@_connection_options
def explain(**options: Any) -> None:
    """Say why a job or a pod waits, what would let it start, and when it should.

    KIND is pod, gang, podgroup, or a kind of job such as job or pytorchjob. A submitted job needs none, and a Slurm
    job's NAME may be its job name, its id, or an element's id such as 123_4.
    """
    from moorage.adapters.cli.query.explain import explain

    explain(options)


@click.command("what-if")
@click.option(
    "-f",
    "--filename",
    "paths",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, allow_dash=True, path_type=Path),
    help="Jobs to submit, queues to edit or nodes to add: a file, a folder, or - for standard input. Repeatable.",
)
@click.option("--drain", metavar="NODE", multiple=True, help="Cordon this node and evict its pods. Repeatable.")
@click.option("--add", "clone", type=Clone(), multiple=True, help="Add so many nodes like this one. Repeatable.")
@output_option
@_connection_options
def what_if(**options: Any) -> None:
    """Show who would start, wait or be evicted after a change, and write nothing."""
    if not (options["paths"] or options["drain"] or options["clone"]):
        raise click.UsageError("give -f, --drain or --add")
    from moorage.adapters.cli.query.what_if import what_if

    what_if(options)


@click.command()
@_workload_argument
@_table_option
@_connection_options
def history(**options: Any) -> None:
    """List what has happened to a job or a pod, even one that is gone."""
    from moorage.adapters.cli.query.reports import history

    history(options)


@click.command()
@_at_option
@_table_option
@_connection_options
def queues(**options: Any) -> None:
    """List the queues, with their usage against guarantee, share and limit."""
    from moorage.adapters.cli.query.reports import queues

    queues(options)


@click.command()
@_at_option
@_table_option
@_connection_options
def nodes(**options: Any) -> None:
    """List the nodes, with what is used of each and by which queues."""
    from moorage.adapters.cli.query.reports import nodes

    nodes(options)


@click.command()
@click.option("--by", metavar="KEY,...", help="Give the totals by queue, user, namespace, pool, model or day.")
@click.option("--since", type=Time(), help="A time, or a duration ago such as 7d. By default, all that is kept.")
@click.option("--until", type=Time(), help="By default, now.")
@_table_option
@_connection_options
def usage(**options: Any) -> None:
    """Report GPU-hours and waits by queue or, with --by, hours for chargeback over up to 13 months."""
    from moorage.adapters.cli.query.usage import usage

    usage(options)


@click.command()
@click.option("--listen", type=Listen(), default="127.0.0.1:0", help="A loopback address. By default, any free port.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@cluster_options
def dashboard(**options: Any) -> None:
    """Open the dashboard, with the kubeconfig's identity."""
    from moorage.adapters.cli.query.dashboard import dashboard

    dashboard(options)


def add_query_commands(group: click.Group) -> None:
    for command in (explain, what_if, history, queues, nodes, usage, dashboard):
        group.add_command(command)
