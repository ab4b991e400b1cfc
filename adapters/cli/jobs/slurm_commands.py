"""The flags of sacct, sinfo, scontrol and slurm-commands. Each imports its machinery only when it runs."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from moorage.adapters.cli.options import slurm_cluster_options
from moorage.adapters.cli.printing.text import note

_LONG_HELP_ONLY = {"help_option_names": ["--help"]}

clusters_option = click.option(
    "-M",
    "--clusters",
    "--cluster",
    type=click.Choice(["all", "moorage"]),
    help="There is one, so this changes nothing.",
)


@click.command()
@click.option("-j", "--jobs", "--job", metavar="LIST", multiple=True, help="Only these ids, however old. Repeatable.")
@click.option("-u", "--user", "--uid", metavar="LIST", help="Those of these users. By default your own.")
@click.option("-a", "--allusers", is_flag=True, help="Those of all users.")
@click.option("--name", metavar="LIST", help="Only those with these job names.")
@click.option("-r", "--partition", metavar="LIST", help="Only those in these queues.")
@click.option("-s", "--state", metavar="LIST", help="Only those in these states between the two times.")
@click.option("-S", "--starttime", metavar="TIME", help="As in 2026-01-05T09:00 or now-2days. By default midnight.")
@click.option("-E", "--endtime", metavar="TIME", help="By default now.")
@click.option(
    "-o", "--format", "--fields", metavar="LIST", multiple=True, envvar="SACCT_FORMAT", help="As in JobID,JobName%30."
)
@click.option("-b", "--brief", is_flag=True, help="Only the id, the state and the exit code.")
@click.option("-n", "--noheader", is_flag=True, help="Print no header.")
@click.option("-p", "--parsable", is_flag=True, help="End each field with |.")
@click.option("-P", "--parsable2", is_flag=True, help="Put | between the fields.")
@click.option("--delimiter", default="|", help="In place of |.")
@click.option("--array", is_flag=True, help="Give each pending element of an array its own line.")
@click.option("-X", "--allocations", is_flag=True, help="Print no steps, which is always so.")
@clusters_option
@slurm_cluster_options
def sacct(**options: Any) -> None:
    """List Slurm jobs, ended ones too, as Slurm's sacct does."""
    from moorage.adapters.cli.jobs.sacct import sacct

    sacct(options)


@click.command(context_settings=_LONG_HELP_ONLY)
@click.option("-p", "--partition", metavar="LIST", help="Only these queues.")
@click.option("-t", "--states", "--state", metavar="LIST", help="Only nodes in these states, such as idle,mix.")
@click.option("-N", "--Node", "by_node", is_flag=True, help="Give each node its own lines.")
@click.option("-s", "--summarize", is_flag=True, help="Give each queue one line.")
@click.option("-h", "--noheader", is_flag=True, help="Print no header.")
@click.option("-o", "--format", metavar="FORMAT", envvar="SINFO_FORMAT", help="The columns, as in '%P %G %D %t'.")
@clusters_option
@slurm_cluster_options
def sinfo(**options: Any) -> None:
    """List the queues as partitions, with the nodes, as Slurm's sinfo does."""
    from moorage.adapters.cli.jobs.sinfo import sinfo

    sinfo(options)


@click.command()
@click.argument("words", metavar="COMMAND...", nargs=-1, required=True)
@click.option("-o", "--oneliner", is_flag=True, help="Print each job on one line.")
@clusters_option
@slurm_cluster_options
def scontrol(words: tuple[str, ...], **options: Any) -> None:
    """Show, hold, release or requeue Slurm jobs, as Slurm's scontrol does.

    COMMAND is show config, show job [ID], show hostnames [LIST], show hostlist LIST, or hold, release, requeue or
    requeuehold with ids.
    """
    from moorage.adapters.cli.jobs.scontrol import scontrol

    sys.exit(0 if scontrol(words, options) else 1)


@click.command("slurm-commands")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.pass_context
def slurm_commands(ctx: click.Context, folder: Path) -> None:
    """Put sbatch and Slurm's other commands in a folder, for a PATH."""
    from moorage.adapters.cli.jobs.slurm_path import write_commands

    names = write_commands(folder, getattr(ctx.find_root().command, "commands", ()))
    note(f"wrote {', '.join(names)}")
    click.echo(f'export PATH={shlex.quote(str(folder.absolute()))}:"$PATH"')
