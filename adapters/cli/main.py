"""The `moorage` command. Each command imports its machinery only when it runs, so `--help` is quick."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click
from click.shell_completion import ShellComplete

from moorage.adapters.cli.jobs.commands import add_job_commands
from moorage.adapters.cli.options import (
    EXISTING_FILE,
    DnsLabel,
    HttpsUrl,
    LeaseSeconds,
    Listen,
    PointInLog,
    Seconds,
    SelectorText,
    ServiceName,
    config_option,
    context_option,
    delegate_option,
    kubeconfig_option,
    one_address,
    output_option,
    serve_option,
    why_option,
)
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.cli.query.commands import add_query_commands
from moorage.adapters.cli.submit.commands import salloc, sbatch, srun, submit
from moorage.adapters.webhook.address import Service
from moorage.core.errors import MoorageError

_INPUT = click.Path(exists=True, allow_dash=True, path_type=Path)
# Cobra's directives, with which a completion ends.
_OFFER_FILES, _OFFER_NO_FILES, _OFFER_FOLDERS = 0, 4, 16


class _Commands(click.Group):
    """A group that prints a MoorageError as a plain message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MoorageError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="moorage")
def main() -> None:
    """A batch and GPU scheduler for Kubernetes."""
    # NumPy would start a spinning thread for each of the host's cores, and nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The state is large, long-lived and free of cycles, so frequent collections would scan it for nothing.
    gc.set_threshold(20_000, 20, 100)


main.add_command(submit)
main.add_command(sbatch)
main.add_command(salloc)
main.add_command(srun)
add_job_commands(main)
add_query_commands(main)


@main.command()
@click.option(
    "--kubeconfig", type=EXISTING_FILE, help="By default $KUBECONFIG, the pod's service account, or ~/.kube/config."
)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the event log is kept. Without it, history lasts only as long as the process.",
)
@click.option("--listen", type=Listen(), help="Serve the probes, the metrics, the API and the dashboard here.")
@click.option("--api", type=Listen(), help="Serve the API to the API server's aggregation layer here, over HTTPS.")
@click.option("--webhook", type=Listen(), help="Serve the admission and conversion webhooks here, over HTTPS.")
@config_option
@serve_option
@delegate_option
@click.option("--node-selector", type=SelectorText(), default="", help="Place pods only on nodes with these labels.")
@click.option(
    "--shard", type=DnsLabel(40), default="", help="Have the nodes, and their pods, labelled moorage.dev/shard=NAME."
)
@click.option("--leader-elect", is_flag=True, help="Schedule only while holding a Lease, and otherwise stand by.")
@click.option("--lease-namespace", type=DnsLabel(63), default="moorage-system", show_default=True)
@click.option("--lease-duration", type=LeaseSeconds(), default="15s", show_default=True)
@click.option(
    "--postgres",
    metavar="URL",
    envvar="MOORAGE_POSTGRES",
    show_envvar=True,
    help="Keep the event log in this database.",
)
@click.option("--shadow", is_flag=True, help="Plan and log, but write nothing to the cluster.")
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info", show_default=True
)
def run(**options: Any) -> None:
    """Schedule the cluster's pods that have schedulerName: moorage."""
    for flag in ("webhook", "api", "leader-elect", "postgres"):
        if options["shadow"] and options[flag.replace("-", "_")]:
            raise click.UsageError(f"--{flag} changes what others see, so it cannot go with --shadow")
    for flag in ("serve", "delegate", "webhook", "api"):
        if options["shard"] and options[flag]:
            raise click.UsageError(f"--{flag} is for the whole cluster, so it belongs to the process without --shard")
    if not options["lease_namespace"]:
        raise click.UsageError("--lease-namespace is empty")
    # Until the controller takes over the signal, there is nothing to finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # What is made at start-up lasts as long as the process. `run` turns the collector on again.
    gc.disable()
    from moorage.adapters.cli.run import Options, run

    run(Options(**options))


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_INPUT)
@config_option
@output_option
@why_option
@click.option("--until", type=Seconds(), help="Stop at this virtual time: seconds, or a duration such as 6h.")
@click.option(
    "--policy",
    "policies",
    metavar="NAME|FILE",
    multiple=True,
    help="For a trace: a strategy or a config file to compare. Repeatable.",
)
@click.option(
    "--inflate",
    type=click.FloatRange(0, 100, min_open=True),
    help="For a trace: the GPU demand, in times the capacity.",
)
@click.option("--seed", type=click.IntRange(0), help="For a trace: shuffle it by this seed.")
@click.option("--runs", type=click.IntRange(1, 1000), help="For a trace: take the mean of so many seeds.")
def simulate(
    paths: tuple[Path, ...], config: Path | None, output: str, why: str | None, until: float | None, **comparison: Any
) -> None:
    """Schedule manifests on a virtual clock, with no cluster.

    Each PATH is a YAML or JSON file, a folder of them, or - for standard input. Or they are the CSV files of a trace's
    nodes and tasks, on which the strategies fragmentation, fgd, binpack and spread can be compared.
    """
    tables = [path for path in paths if path.suffix.lower() == ".csv"]
    if tables and len(tables) == len(paths) and not why and until is None:
        from moorage.adapters.cli.simulate.traces import Comparison, compare

        compare(paths, config, Comparison(**comparison), output)
    elif tables or any(value not in (None, ()) for value in comparison.values()):
        raise click.UsageError(
            "--policy, --inflate, --seed and --runs need a trace's CSV files, which take no manifests, --why or --until"
        )
    else:
        from moorage.adapters.cli.simulate.command import simulate

        simulate(paths, config, output, why, until)


@main.command()
@click.option("--for", "system", metavar="NAME", required=True, help="volcano, kai, yunikorn or kueue.")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=_INPUT)
@config_option
def annotate(system: str, paths: tuple[Path, ...], config: Path | None) -> None:
    """Print manifests with their jobs prepared as `run --delegate NAME` would, with no cluster.

    Each FILE is YAML or JSON, a folder of them, or - for standard input.
    """
    from moorage.adapters.cli.annotate import annotate

    annotate(system, paths, config)


@main.command()
@click.option("--listen", type=Listen(), help="Serve here, on loopback. By default 127.0.0.1:8265, or any free port.")
@click.option("--no-browser", is_flag=True, help="Only print the dashboard's address.")
def demo(listen: tuple[str, int] | None, no_browser: bool) -> None:
    """Serve the dashboard on a simulated GPU cluster, until Ctrl-C.

    If standard output is no terminal and there is no --listen, print tables of its working day instead.
    """
    if listen or sys.stdout.isatty():
        from moorage.adapters.cli.demo.serving import serve

        serve(listen, browser=not no_browser)
    else:
        from moorage.adapters.cli.demo.tables import print_day

        print_day()


@main.command()
@click.option("--data-dir", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Read the log here.")
@click.option(
    "--postgres",
    metavar="URL",
    envvar="MOORAGE_POSTGRES",
    show_envvar=True,
    help="Otherwise, read it in this database.",
)
@click.option("--shard", type=DnsLabel(40), default="", help="Read this shard's log in the database.")
@click.option("--set-aside", type=click.IntRange(1, 9999), metavar="N", help="Read the Nth log that was set aside.")
@click.option("--until", type=PointInLog(), help="A record's number, or a time such as 2026-03-01T09:30:00Z.")
@click.option(
    "--verify", is_flag=True, help="Plan every logged decision again, and fail if one of this version's differs."
)
@click.option(
    "--config", type=EXISTING_FILE, help="Instead, run the recorded arrivals again under this config, and compare."
)
@output_option
@why_option
def replay(
    until: int | float | None, verify: bool, config: Path | None, output: str, why: str | None, **source: Any
) -> None:
    """Show the cluster as the log has it, now or at a past point, or what another config would have made of it."""
    if config and (verify or why):
        raise click.UsageError("--config compares whole runs, so it cannot go with --verify or --why")
    from moorage.adapters.cli.replay.command import replay
    from moorage.adapters.cli.replay.source import LogSource

    if config:
        from moorage.adapters.cli.replay.rerun import rerun

        rerun(LogSource(**source), until, config, output)
    else:
        replay(LogSource(**source), until, verify=verify, output=output, why=why)


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--service", type=ServiceName(), help="Serve older versions too, converted by the webhook behind it.")
@click.option("--url", type=HttpsUrl(), help="The same, for a webhook outside the cluster.")
def crds(names: tuple[str, ...], service: Service | None, url: str | None) -> None:
    """Print CustomResourceDefinitions, for `kubectl apply -f -`.

    NAME is moorage, the default, for Moorage's own kinds; or kueue, volcano, kai or kjob, where their own are absent.
    """
    from moorage.adapters.cli.crds import print_crds

    print_crds(names, one_address(service, url))


@main.command()
@config_option
@serve_option
@delegate_option
@click.option("--service", type=ServiceName(), help="What leads to `run --webhook`. By default moorage-system/moorage.")
@click.option("--url", type=HttpsUrl(), help="Instead, its address outside the cluster.")
def webhooks(
    config: Path | None, serve: tuple[str, ...], delegate: tuple[str, ...], service: Service | None, url: str | None
) -> None:
    """Print the MutatingWebhookConfiguration, for `kubectl apply -f -`.

    Give it the same --config, --serve and --delegate as `run`.
    """
    from moorage.adapters.cli.printing.manifests import print_manifests
    from moorage.adapters.registry import load_policy
    from moorage.adapters.webhook.configuration import configuration

    address = one_address(service, url) or Service()
    _, policy = load_policy(config, serve=serve, delegate=delegate)
    print_manifests([configuration(policy, address)])


@main.command()
@kubeconfig_option
@context_option
@config_option
@serve_option
@delegate_option
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--force", is_flag=True, help="Go on though a controller still holds its lease.")
@click.option("--follow", is_flag=True, help="After a release: only lift the gates of jobs' new pods, until those end.")
@output_option
def release(**options: Any) -> None:
    """Hand the cluster back once the controller has been stopped, evicting nothing.

    It removes the webhook, lifts gates, restores and resumes jobs, and lists what must be submitted again. Give it the
    same --config, --serve and --delegate as `run`.
    """
    if options["follow"] and (options["dry_run"] or options["output"] == "json"):
        raise click.UsageError("--follow has no plan or report, so it cannot go with --dry-run or -o json")
    from moorage.adapters.cli.release.command import Options, release

    release(Options(**options))


@main.command()
@click.argument("name")
@kubeconfig_option
@context_option
@click.option("--namespace", "-n", type=DnsLabel(63), help="Where NAME runs. By default where Moorage looks for it.")
@click.option("--apply", is_flag=True, help="Stop NAME, and let Moorage take its place.")
@click.option("--undo", is_flag=True, help="Give NAME its place back.")
@click.option("--values", is_flag=True, help="Print the values with which Moorage's chart has NAME's settings.")
@click.option("--force", is_flag=True, help="Switch though jobs would be evicted, or queues or settings lost.")
@click.option("--timeout", type=Seconds(), default="5m", show_default=True, help="For NAME to stop, or to be ready.")
@output_option
def migrate(**options: Any) -> None:
    """Say what would differ if Moorage took NAME's place, take it, or give it back.

    NAME is kueue, volcano, kai or yunikorn. Running jobs go on.
    --apply and --undo can be interrupted, and run again.
    """
    if options["apply"] + options["undo"] + options["values"] > 1:
        raise click.UsageError("give only one of --apply, --undo and --values")
    from moorage.adapters.cli.migrate.command import Options, migrate

    migrate(Options(**options))


@main.command()
@config_option
@output_option
def plugins(config: Path | None, output: str) -> None:
    """List the installed plugins, in the order in which they run."""
    from moorage.adapters.cli.plugins import list_plugins

    list_plugins(config, output)


def complete_for_kubectl() -> None:
    """The program `kubectl_complete-moorage`. It gets the words typed so far, of which the last is unfinished."""
    *words, incomplete = sys.argv[1:] or [""]
    directive = _OFFER_NO_FILES
    for item in ShellComplete(main, {}, "moorage", "").get_completions(words, incomplete):
        if item.type == "plain":
            click.echo("\t".join(filter(None, (item.value, (item.help or "").partition("\n")[0]))))
        else:
            directive = _OFFER_FOLDERS if item.type == "dir" else _OFFER_FILES
    click.echo(f":{directive}")
