"""`moorage squeue`, and its filters. An element is one task of a job array, or the whole of any other job."""

import getpass
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import click

from moorage.adapters.cli.jobs.lookup import config_map_of, pods_by_job, slurm_jobs
from moorage.adapters.cli.printing.kubectl_style import one_line
from moorage.adapters.cli.printing.text import complain
from moorage.adapters.remote.cluster import Cluster
from moorage.adapters.remote.paths import Manifest
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import annotations
from moorage.integrations.kjob.status import queue_of
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.columns import DEFAULT_FORMAT, LONG_FORMAT, START_FORMAT, Format, rows_of
from moorage.integrations.slurm.elements import (
    ACTIVE,
    Element,
    JobId,
    State,
    cancelled_in,
    elements_of,
    is_finished,
)
from moorage.integrations.slurm.partitions import queue_name

# Slurm has them, and scripts ask for them, but no job here is ever in one.
_UNUSED_STATES = ("CF", "CONFIGURING", "BF", "BOOT_FAIL", "DL", "DEADLINE", "RQ", "REQUEUED")


class Criteria(NamedTuple):
    """The filters of squeue and scancel. None matches all; an empty text, as an unset variable leaves, matches none."""

    ids: Sequence[JobId]
    users: Collection[str] | None
    names: Collection[str] | None
    partitions: Collection[str] | None
    states: Collection[State]

    def may_match(self, job: Manifest) -> bool:
        """Say whether any of the job's elements could match."""
        tests = (
            (self.users, annotations(job).get(keys.USER)),
            (self.names, annotations(job).get(keys.JOB_NAME)),
            (self.partitions and [*map(queue_name, self.partitions)], queue_of(job) or "default"),
        )
        state_may_match = not is_finished(job) or not ACTIVE.issuperset(self.states)
        return state_may_match and all(wanted is None or value in wanted for wanted, value in tests)


def split_list(text: str | None) -> list[str] | None:
    """Split a flag's value at its commas."""
    return None if text is None else text.split(",")


def users_of(user: str | None, me: bool) -> list[str] | None:
    try:
        return [os.environ.get("USER") or getpass.getuser()] if me else split_list(user)
    except (KeyError, OSError):
        raise MoorageError("cannot tell who you are; set $USER, or give --user") from None


def parse_ids(words: Sequence[str]) -> list[JobId]:
    """Parse job ids. A comma separates them, except in brackets."""
    return [JobId.parse(text) for word in words for text in re.split(r",(?![^[]*\])", word)]


def parse_states(text: str | None) -> Collection[State]:
    if text is None:
        return ACTIVE
    known = {spelling: state for state in State for spelling in (state.name, state.value)}
    words = text.upper().split(",")
    for word in words:
        if word not in (*known, *_UNUSED_STATES, "ALL"):
            raise MoorageError(f"{word!r} is not a state; they are {', '.join(state.name for state in State)} and ALL")
    return set(State) if "ALL" in words else {known[word] for word in words if word in known}


class SlurmJobs:
    """The Slurm jobs that match the criteria. `named` maps each id to its job and positions, or None if unknown."""

    def __init__(self, cluster: Cluster, namespace: str, criteria: Criteria) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._criteria = criteria
        jobs = slurm_jobs(cluster, namespace)
        self.named = {job_id: job_id.positions(jobs) for job_id in criteria.ids}
        self._positions = defaultdict[str, set[int]](set)
        for job, positions in filter(None, self.named.values()):
            self._positions[job["metadata"]["uid"]].update(positions)
        self._jobs = [job for job in jobs if not criteria.ids or job["metadata"]["uid"] in self._positions]

    def report_unknown(self) -> bool:
        """Complain of each id that names no job, and return whether all were known."""
        for job_id in (job_id for job_id, found in self.named.items() if found is None):
            complain(f"Invalid job id specified: no job {job_id.text} in namespace {self._namespace}")
        return all(self.named.values())

    def elements(self) -> Iterator[list[Element]]:
        """Yield those that meet the criteria, job by job."""
        jobs = [job for job in self._jobs if self._criteria.may_match(job)]
        pods = pods_by_job(self._cluster, jobs)
        for job in jobs:
            uid = job["metadata"]["uid"]
            cancelled = cancelled_in(config_map_of(self._cluster, job)) if keys.ARRAY in annotations(job) else ()
            found = [each for each in elements_of(job, pods[uid], cancelled) if each.state in self._criteria.states]
            if chosen := [each for each in found if not self._criteria.ids or each.position in self._positions[uid]]:
                yield chosen


def squeue(
    cluster: Cluster,
    namespace: str,
    criteria: Criteria,
    layout: str | None,
    *,
    long: bool,
    header: bool,
    fold: bool,
    start: bool,
) -> None:
    """Print the matching elements. With `fold`, the pending elements of an array share a line.

    With `start`, ask Moorage when those that wait should start, and sort by that.
    """
    columns = Format(layout or (START_FORMAT if start else LONG_FORMAT if long else DEFAULT_FORMAT), one_line)
    listing, now = SlurmJobs(cluster, namespace, criteria), time.time()
    # As in Slurm, of several ids the unknown ones are just left out.
    if len(criteria.ids) == 1 and not listing.named[criteria.ids[0]]:
        raise MoorageError(f"Invalid job id specified: no job {criteria.ids[0].text} in namespace {namespace}")
    rows = [row for elements in listing.elements() for row in rows_of(elements, now, fold=fold)]
    rows.sort(key=lambda row: (row.field("P"), row.field("t"), row.element.reason == "JobHeldUser"))
    if start:
        from moorage.adapters.cli.jobs.starts import with_expected_starts

        rows = with_expected_starts(cluster, namespace, rows)
    heading = (
        [*([time.strftime("%a %b %d %H:%M:%S %Y", time.localtime(now))] if long else []), columns.header()]
        if header
        else []
    )
    for line in (*heading, *map(columns.line, rows)):
        click.echo(line)
