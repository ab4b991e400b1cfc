"""`moorage salloc` and `moorage srun`, as they are used from outside a job."""

import os
import posixpath
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version

import click

from moorage.adapters.cli.jobs.running import why_none_runs
from moorage.adapters.cli.jobs.slurm import Criteria, SlurmJobs
from moorage.adapters.cli.jobs.step import run_step, run_terminal
from moorage.adapters.cli.printing.text import note
from moorage.adapters.cli.submit.allocation import Allocation
from moorage.adapters.cli.submit.create import Flags, own_words, shared_options
from moorage.adapters.remote import Cluster
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.options import Script
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.slurm import allocating, keys
from moorage.integrations.slurm.allocating import Call
from moorage.integrations.slurm.elements import Element, JobId, State, position_with_id

_ABOUT = {"help": False, "version": False}
# salloc sets them for the srun calls under it.
_WHERE = {name: f"MOORAGE_SALLOC_{name.upper()}" for name in ("kubeconfig", "context", "namespace")}


def salloc(words: Sequence[str], slurm: click.Command) -> None:
    call = allocating.read_salloc(words, shared_options(slurm) | _ABOUT)
    flags = _flags(call, slurm, posixpath.basename(call.command[0]) if call.command else "interactive")
    command = call.command or [os.environ.get("SHELL") or "/bin/sh"]

    def say(text: str) -> None:
        if not flags["quiet"]:
            click.echo(f"salloc: {text}", err=True)

    with (
        Cluster(flags["kubeconfig"], flags["context"]) as cluster,
        Allocation(cluster, flags, allocating.job_environment(os.environ, "SALLOC")) as allocation,
    ):
        say(f"Granted job allocation {allocation.id}")
        environment = {name: value for name, value in os.environ.items() if name not in _WHERE.values()}
        allocation.status = _run_here(command, environment | _variables(allocation.element(), flags), allocation)
        say(f"Relinquishing job allocation {allocation.id}")
    sys.exit(allocation.status)


def _variables(element: Element, flags: Flags) -> dict[str, str]:
    metadata = element.job["metadata"]
    where = {**flags, "namespace": metadata["namespace"]}
    return {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), metadata["labels"][keys.JOB_ID]),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(nodes_of(element.job))),
        "SLURM_JOB_NAME": metadata["annotations"][keys.JOB_NAME],
        **{
            variable: os.path.abspath(where[name]) if name == "kubeconfig" else where[name]  # noqa: PTH100
            for name, variable in _WHERE.items()
            if where[name]
        },
    }


def _run_here(command: Sequence[str], environment: dict[str, str], allocation: Allocation) -> int:
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise MoorageError(f"{command[0]}: {error.strerror}") from None
    allocation.on_loss = lambda: child.send_signal(signal.SIGHUP)
    # The terminal sends these to the command too, which decides what they mean.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    try:
        status = child.wait()
    finally:
        child.send_signal(signal.SIGHUP)
    return status if status >= 0 else 128 - status


def srun(words: Sequence[str], slurm: click.Command) -> None:
    call = allocating.read_srun(words, shared_options(slurm) | _ABOUT | {"pty": False})
    if "version" in call.step:
        call.own["version"] = []
    job_id = call.step.get("jobid") or os.environ.get("SLURM_JOB_ID", "")
    if job_id and job_id == os.environ.get("SLURM_JOB_ID"):
        for name in (name for name, variable in _WHERE.items() if variable in os.environ):
            call.own.setdefault(name, [os.environ[_WHERE[name]]])
    flags = _flags(call, slurm, posixpath.basename(call.command[0]) if call.command else "")
    if not call.command:
        raise MoorageError("no program to run")
    if "pty" in call.own:
        allocating.check_terminal(call, in_own_job=not job_id)
    step = allocating.step_words(call, in_own_job=not job_id)

    def run(element: Element) -> int:
        if "pty" in call.own:
            return run_terminal(cluster, element, call.step.get("chdir") or ".", call.command)
        return run_step(cluster, element, step)

    with Cluster(flags["kubeconfig"], flags["context"]) as cluster:
        if job_id:
            for option in (*call.only_for_job, *(f"--{name}" for name in call.own if name not in ("pty", *_WHERE))):
                note(f"{option} has no effect, as job {job_id} exists already")
            sys.exit(run(_running(cluster, flags["namespace"] or cluster.namespace, JobId.parse(job_id))))
        with Allocation(cluster, flags, allocating.job_environment(os.environ, "SLURM")) as allocation:
            allocation.status = run(allocation.element())
        sys.exit(allocation.status)


def _running(cluster: Cluster, namespace: str, job_id: JobId) -> Element:
    listing = SlurmJobs(cluster, namespace, Criteria([job_id], None, None, None, set(State)))
    if not (found := next(listing.elements(), None)):
        raise MoorageError(f"Invalid job id specified: no job {job_id.text} in namespace {namespace}")
    if job_id.indexes and len(found) > 1:
        raise MoorageError(f"--jobid={job_id.text}: a step runs in one element")
    # An array's own id is also the SLURM_JOB_ID of one of its elements.
    element = found[position_with_id(found[0].job, job_id.number, len(found))]
    if why := why_none_runs([element]):
        raise MoorageError(f"job {job_id.text}: {why}")
    return element


def _flags(call: Call, slurm: click.Command, name: str) -> Flags:
    """Return the flags of `submit slurm` for the call's job. Answer --help and --version, and exit."""
    ctx = click.get_current_context()
    if "help" in call.own or "version" in call.own:
        click.echo(ctx.get_help() if "help" in call.own else f"moorage {version('moorage')}")
        ctx.exit()
    return {
        **slurm.make_context(ctx.info_name, own_words(slurm, call.own), ctx.parent).params,
        "script": Script(allocating.SCRIPT, "-", ()),
        "sbatch_options": [f"--job-name={name}", "--no-requeue", "--output=/dev/null", *call.job],
        "quiet": "--quiet" in call.job,
    }
