"""`moorage squeue`."""

import time

import click

from moorage.adapters.cli.jobs.slurm_jobs import Criteria, Listing
from moorage.adapters.cli.printing.kubectl_style import one_line
from moorage.adapters.remote.cluster import Cluster
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.status import queue_of
from moorage.integrations.slurm.columns import DEFAULT_FORMAT, LONG_FORMAT, Format, rows_of
from moorage.integrations.slurm.elements import State


def squeue(
    cluster: Cluster, namespace: str, criteria: Criteria, layout: str | None, *, long: bool, header: bool, fold: bool
) -> None:
    columns = Format(layout or (LONG_FORMAT if long else DEFAULT_FORMAT), one_line)
    listing, now = Listing(cluster, namespace, criteria), time.time()
    # As in Slurm, of several ids the unknown ones are just left out.
    if len(criteria.ids) == 1 and not listing.named[criteria.ids[0]]:
        raise MoorageError(f"Invalid job id specified: no job {criteria.ids[0].text} in namespace {namespace}")
    rows = [row for elements in listing.elements() for row in rows_of(elements, now, fold=fold)]
    ranks = {state: rank for rank, state in enumerate(State)}
    rows.sort(key=lambda row: (queue_of(row.job) or "default", ranks[row.element.state]))
    heading = [*([time.ctime(now)] if long else []), columns.header()] if header else []
    for line in (*heading, *map(columns.line, rows)):
        click.echo(line)
