"""`moorage scontrol`, as it is used from outside a job."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import click

from moorage.adapters.cli.jobs.slurm import Criteria, SlurmJobs, parse_ids
from moorage.adapters.cli.options import connected
from moorage.adapters.cli.printing.kubectl_style import one_line
from moorage.adapters.cli.printing.text import complain
from moorage.adapters.remote.cluster import connection_of
from moorage.adapters.remote.paths import Manifest, path_of
from moorage.core.errors import MoorageError
from moorage.core.model.job import REQUEUED
from moorage.core.model.restarts import RESTARTS, index_restarts, number_in
from moorage.integrations.kjob.keys import LOCAL_QUEUE
from moorage.integrations.kjob.pods import annotations, labels
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.slurm.accounting import CLUSTER, accounting_rows, duration, exit_code, resources
from moorage.integrations.slurm.columns import Row, host_list
from moorage.integrations.slurm.elements import HOLD, Element, State, array_of, id_of, is_finished
from moorage.integrations.slurm.pod.hostlists import expand
from moorage.integrations.slurm.request import MOST_ELEMENTS
from moorage.integrations.slurm.retention import KEPT_SECONDS

_KNOWN = "show config|job|hostnames|hostlist, hold, release, requeue and requeuehold"


def scontrol(words: Sequence[str], options: Mapping[str, Any]) -> bool:
    """Carry out one command, and return whether it worked for every job that it names."""
    verb, *rest = words
    match [verb.lower(), *(rest[0].lower().split("=", 1) if rest else ()), *rest[1:]]:
        case ["show", "config"]:
            _show_config()
        case ["show", "hostname" | "hostnames", *hosts] if len(hosts) < 2:
            click.echo("\n".join(_hosts(hosts[0] if hosts else os.environ.get("SLURM_JOB_NODELIST", ""))))
        case ["show", "hostlistsorted" | "hostlist", hosts]:
            click.echo(host_list(_hosts(hosts)))
        case ["show", "job" | "jobs" | "jobid", *ids]:
            return _show_jobs(ids, options)
        case ["hold" | "uhold" | "release", _, *_]:
            return _hold([each.lower().removeprefix("jobid=") for each in rest], verb.lower() != "release", options)
        case ["requeue" | "requeuehold", _, *_]:
            ids = [each.lower().removeprefix("jobid=") for each in rest]
            return _requeue(ids, options, held=verb.lower() == "requeuehold")
        case _:
            raise MoorageError(f"scontrol has no {' '.join(words[:2])!r} here; it has {_KNOWN}")
    return True


def _hosts(text: str) -> list[str]:
    try:
        if hosts := expand(text):
            return hosts
    except ValueError as error:
        raise MoorageError(f"{text[:80]!r} is no list of hosts: {error}") from None
    raise MoorageError("host list is empty")


def _show_config() -> None:
    settings = {
        "ClusterName": CLUSTER,
        "MaxArraySize": MOST_ELEMENTS,
        "MinJobAge": f"{KEPT_SECONDS} sec",
        "SchedulerType": f"moorage/{version('moorage')}",
    }
    click.echo(f"Configuration data as of {time.strftime('%Y-%m-%dT%H:%M:%S')}")
    for name, value in settings.items():
        click.echo(f"{name:<23} = {value}")


def _show_jobs(ids: Sequence[str], options: Mapping[str, Any]) -> bool:
    now = time.time()
    with connected(options) as (cluster, namespace):
        listing = SlurmJobs(cluster, namespace, Criteria(parse_ids(ids), None, None, None, set(State)))
        rows = [row for elements in listing.elements() for row in accounting_rows(elements, now, fold=True)]
    for row in rows:
        lines = [one_line(line) for line in _job_lines(row)]
        click.echo(" ".join(lines) if options["oneliner"] else "\n   ".join(lines) + "\n")
    if not (rows or ids):
        click.echo("No jobs in the system")
    return listing.report_unknown()


def _job_lines(row: Row) -> Iterator[str]:
    of = row.field
    in_array = f" ArrayJobId={of('F')} ArrayTaskId={of('K')}" if row.indexes else ""
    start, end = (of(letter).replace("N/A", "Unknown") for letter in "Se")
    yield f"JobId={of('A')}{in_array} JobName={of('j')}"
    yield f"UserId={of('u')}"
    yield f"JobState={of('T')} Reason={of('r')}"
    requeues = annotations(row.job).get("moorage.dev/requeue") != "false"
    yield f"Requeue={requeues:d} Restarts={_restarts(row.element)} BatchFlag=1 ExitCode={exit_code(row)}"
    yield f"RunTime={duration(row.used)} TimeLimit={duration(row.limit)}"
    yield f"SubmitTime={of('V')}"
    yield f"StartTime={start} EndTime={end}"
    yield f"Partition={of('P')}"
    yield f"NodeList={of('N')}"
    yield from [f"BatchHost={of('B')}"] if row.hosts else ()
    yield f"NumNodes={of('D')} NumCPUs={of('C')}"
    yield f"ReqTRES={resources(row)}"
    yield f"Command={of('o')}"


def _restarts(element: Element) -> int:
    """The Job's count is dropped when an index ends, and a pod has its own only from its bind."""
    noted = index_restarts(annotations(element.job)).get(element.position * nodes_of(element.job), 0)
    own = [number_in(annotations(pod).get(RESTARTS, "")) for pod in element.pods]
    return max([noted, *own])


def _hold(ids: Sequence[str], held: bool, options: Mapping[str, Any]) -> bool:
    with connected(options) as (cluster, namespace):
        listing = SlurmJobs(cluster, namespace, Criteria(parse_ids(ids), None, None, None, set(State)))
        worked = listing.report_unknown()
        for job_id, found in listing.named.items():
            if found and (refusal := _refusal(*found)):
                complain(f"job {job_id.text} {refusal}")
                worked = False
            elif found:
                connection_of(cluster).request("PATCH", path_of(found[0]), body=_hold_patch(found[0], held))
    return worked


def _requeue(ids: Sequence[str], options: Mapping[str, Any], *, held: bool) -> bool:
    """The hold comes first, or the job could start again before it."""
    from moorage.adapters.cli.jobs.running import requeue

    if held and not _hold(ids, True, options):
        return False
    with connected(options) as (cluster, namespace):
        return requeue(cluster, namespace, parse_ids(ids))


def _refusal(job: Mapping[str, Any], positions: range | set[int]) -> str:
    if (array := array_of(job)) and len(positions) < len(array.indexes):
        return f"is part of an array, which is held and released only whole, as {id_of(job)}"
    return "has already finished" if is_finished(job) else ""


def _hold_patch(job: Mapping[str, Any], held: bool) -> Manifest:
    patch: Manifest = {"metadata": {"annotations": {HOLD: "true" if held else None}}}
    # squeue shows a Job that its owner has suspended as held too.
    if not held and job["spec"].get("suspend") and LOCAL_QUEUE not in labels(job) and REQUEUED not in annotations(job):
        patch["spec"] = {"suspend": False}
    return patch
