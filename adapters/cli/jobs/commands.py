"""The flags of the job commands. Each imports its machinery only when it runs, so `--help` is quick."""

import sys
from collections.abc import Callable
from typing import Any

import click

from moorage.adapters.cli.completion import complete_jobs, complete_profiles
from moorage.adapters.cli.jobs.slurm_commands import clusters_option, sacct, scontrol, sinfo, slurm_commands
from moorage.adapters.cli.options import Duration, cluster_options, connected, slurm_cluster_options
from moorage.integrations.kjob.keys import MODES

_profile_option = click.option(
    "-p", "--profile", metavar="NAME", shell_complete=complete_profiles, help="Only those made from this profile."
)
_selector_option = click.option("-l", "--selector", metavar="SELECTOR", help="Only those with such labels.")
_everywhere_option = click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")
_me_option = click.option("--me", is_flag=True, help="Only your own.")
_users_option = click.option("-u", "--user", metavar="LIST", help="Only those of these users.")
_partitions_option = click.option("-p", "--partition", metavar="LIST", help="Only those in these queues.")

_NAMING = (
    f"MODE is one of {', '.join(MODES)}. MODE/NAME will do too, or one NAME alone. "
    "A Slurm job's NAME may be its job name, its id, or an element's id such as 123_4."
)
_ANY_KIND = "JOB is KIND/NAME for any kind of job, the name of a submitted job, or a Slurm id or job name."


def _jobs_argument(metavar: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.argument("words", metavar=metavar, nargs=-1, required=True, shell_complete=complete_jobs)


@click.command("list")
@click.argument("mode", metavar="[MODE]", required=False, type=click.Choice(list(MODES), case_sensitive=False))
@_profile_option
@click.option("-q", "--localqueue", metavar="NAME", help="Only those in this queue.")
@_selector_option
@click.option("--field-selector", metavar="SELECTOR", help="Only those with such fields, as in metadata.name=a.")
@_everywhere_option
@click.option("-o", "--output", type=click.Choice(["json", "yaml", "name"]), help="By default a table.")
@cluster_options
def list_jobs(mode: str | None, all_namespaces: bool, output: str | None, **options: Any) -> None:
    """List submitted jobs.

    MODE is job, interactive, rayjob, raycluster or slurm. By default all are listed.
    """
    from moorage.adapters.cli.jobs.lookup import Filters
    from moorage.adapters.cli.jobs.show import list_jobs

    filters = Filters(*(options[name] for name in Filters._fields))
    with connected(options) as (cluster, namespace):
        list_jobs(cluster, "" if all_namespaces else namespace, mode, filters, output)


@click.command(epilog=_NAMING)
@_jobs_argument("MODE [NAME]")
@_profile_option
@_selector_option
@_everywhere_option
@cluster_options
def describe(
    words: tuple[str, ...], profile: str | None, selector: str | None, all_namespaces: bool, **options: Any
) -> None:
    """Show a job, why it waits, its pods and its Events."""
    from moorage.adapters.cli.jobs.lookup import Filters
    from moorage.adapters.cli.jobs.show import describe

    with connected(options) as (cluster, namespace):
        describe(cluster, "" if all_namespaces else namespace, words, Filters(profile, selector=selector))


@click.command(epilog=_NAMING)
@_jobs_argument("MODE NAME")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, with each pod as it starts.")
@click.option("-c", "--container", "containers", metavar="NAME", multiple=True, help="Only this one. Repeatable.")
@cluster_options
def logs(words: tuple[str, ...], follow: bool, containers: tuple[str, ...], **options: Any) -> None:
    """Print the logs of a job's pods."""
    from moorage.adapters.cli.jobs.follow import print_logs
    from moorage.adapters.cli.jobs.lookup import find, one_target

    target = one_target(words)
    with connected(options) as (cluster, namespace):
        sys.exit(0 if print_logs(cluster, find(cluster, namespace, target), containers, follow=follow) else 1)


@click.command(epilog=_NAMING)
@_jobs_argument("MODE NAME")
@click.option("--timeout", type=Duration(), help="Give up after so long, as in 90 or 1h30m. The job goes on.")
@cluster_options
def wait(words: tuple[str, ...], timeout: float | None, **options: Any) -> None:
    """Wait for a job to end, and exit with its result.

    That is 0, the exit code of the container that failed, or 1. A RayCluster is waited for until it is ready.
    """
    from moorage.adapters.cli.jobs.follow import follow
    from moorage.adapters.cli.jobs.lookup import find, one_target

    target = one_target(words)
    with connected(options) as (cluster, namespace):
        root, positions = find(cluster, namespace, target)
        sys.exit(follow(cluster, root, timeout=timeout, stream=False, positions=positions))


@click.command(epilog=_NAMING)
@_jobs_argument("MODE NAME...")
@click.option(
    "--cascade",
    type=click.Choice(["background", "foreground", "orphan"]),
    default="background",
    show_default=True,
    help="Whether its pods and children go after it, before it, or not at all.",
)
@click.option("--dry-run", type=click.Choice(["none", "client", "server"]), default="none", show_default=True)
@cluster_options
def delete(words: tuple[str, ...], cascade: str, dry_run: str, **options: Any) -> None:
    """Delete jobs, with their pods."""
    from moorage.adapters.cli.jobs.delete import delete_jobs
    from moorage.adapters.cli.jobs.lookup import parse_targets

    targets = parse_targets(words)
    with connected(options) as (cluster, namespace):
        sys.exit(0 if delete_jobs(cluster, namespace, targets, cascade, dry_run) else 1)


@click.command(epilog=_ANY_KIND)
@click.argument("targets", metavar="JOB...", nargs=-1, required=True)
@click.option("--release", is_flag=True, help="Let it start again.")
@cluster_options
def hold(targets: tuple[str, ...], release: bool, **options: Any) -> None:
    """Keep a waiting job or pod from starting. It keeps its place in its queue."""
    from moorage.adapters.cli.jobs.steer import HOLD, annotate_jobs

    with connected(options) as (cluster, namespace):
        value, done = (None, "released") if release else ("true", "held")
        annotate_jobs(cluster, namespace, targets, HOLD, value, done)


@click.command(epilog=_ANY_KIND)
@click.argument("target", metavar="JOB")
@click.argument("name", metavar="PRIORITY_CLASS")
@cluster_options
def prioritize(target: str, name: str, **options: Any) -> None:
    """Give a job another PriorityClass. It keeps its age."""
    from moorage.adapters.cli.jobs.steer import PRIORITY_CLASS, annotate_jobs, require_priority_class
    from moorage.adapters.remote.cluster import connection_of

    with connected(options) as (cluster, namespace):
        require_priority_class(connection_of(cluster), name)
        annotate_jobs(cluster, namespace, [target], PRIORITY_CLASS, name, f"has the priority of {name}")


@click.command(context_settings={"help_option_names": ["--help"]})
@_users_option
@_me_option
@click.option("-j", "--jobs", "--job", metavar="LIST", help="Only these ids, as in 123,124_7.")
@_partitions_option
@click.option("-n", "--name", metavar="LIST", help="Only those with these job names.")
@click.option("-t", "--states", "--state", metavar="LIST", help="Such as PD,R or all. By default those not finished.")
@click.option("-h", "--noheader", is_flag=True, help="Print no header.")
@click.option("-r", "--array", is_flag=True, help="Give each pending element of an array its own line.")
@click.option("-l", "--long", is_flag=True, help="Add the time limit.")
@click.option("-o", "--format", metavar="FORMAT", envvar="SQUEUE_FORMAT", help="The columns, as in '%.10i %j %T'.")
@click.option("--start", is_flag=True, help="List those that wait, with when they should start.")
@click.option("--only-job-state", is_flag=True, help="Slurm's shortcut, which changes nothing here.")
@clusters_option
@slurm_cluster_options
def squeue(jobs: str | None, noheader: bool, array: bool, long: bool, **options: Any) -> None:
    """List Slurm jobs, as Slurm's squeue does."""
    from moorage.adapters.cli.jobs.slurm import Criteria, parse_ids, parse_states, split_list, squeue, users_of

    criteria = Criteria(
        ids=parse_ids([] if jobs is None else [jobs]),
        users=users_of(options["user"], options["me"]),
        names=split_list(options["name"]),
        partitions=split_list(options["partition"]),
        states=parse_states("PD" if options["start"] and options["states"] is None else options["states"]),
    )
    with connected(options) as (cluster, namespace):
        squeue(
            cluster,
            namespace,
            criteria,
            options["format"],
            long=long,
            header=not noheader,
            fold=not array,
            start=options["start"],
        )


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=complete_jobs)
@_users_option
@_me_option
@click.option("-n", "--name", "--jobname", metavar="NAME", help="Only those with this job name.")
@_partitions_option
@click.option("-t", "--state", metavar="STATE", help="Only those that are PENDING, or RUNNING.")
@click.option("-s", "--signal", metavar="SIGNAL", help="Do not cancel, but send this to the tasks of srun.")
@click.option("-b", "--batch", is_flag=True, help="Send the signal to the script alone.")
@click.option("-f", "--full", is_flag=True, help="Send it to the script, its children and the tasks.")
@clusters_option
@slurm_cluster_options
def scancel(ids: tuple[str, ...], name: str | None, state: str | None, **options: Any) -> None:
    """Cancel Slurm jobs, or elements of arrays.

    An ID is as in 123, 123_4 or 123_[1-3]. The job stays as CANCELLED, with its log.
    """
    from moorage.adapters.cli.jobs.cancel import scancel
    from moorage.adapters.cli.jobs.slurm import Criteria, parse_ids, parse_states, split_list, users_of

    users, partitions = users_of(options["user"], options["me"]), split_list(options["partition"])
    if not ids and all(each is None for each in (users, name, partitions, state)):
        raise click.UsageError("say which jobs: by id, --me, --user, --name, --partition or --state")
    criteria = Criteria(parse_ids(ids), users, None if name is None else [name], partitions, parse_states(state))
    number = _signal_number(options["signal"])
    with connected(options) as (cluster, namespace):
        if number is None:
            sys.exit(0 if scancel(cluster, namespace, criteria) else 1)
        from moorage.adapters.cli.jobs.running import control_each

        target = "all" if options["full"] else "script" if options["batch"] else "steps"
        sys.exit(0 if control_each(cluster, namespace, criteria, target, str(number)) else 1)


def _signal_number(text: str | None) -> int | None:
    """Return None if the job is to be cancelled, which is what KILL means to Slurm."""
    from moorage.integrations.slurm.sbatch.values import signal_number

    try:
        number = signal_number("KILL" if text is None else text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--signal") from None
    return None if number == signal_number("KILL") else number


def add_job_commands(group: click.Group) -> None:
    for command in (list_jobs, describe, logs, wait, delete, hold, prioritize, squeue, scancel):
        group.add_command(command)
    for command in (sacct, sinfo, scontrol, slurm_commands):
        group.add_command(command)
