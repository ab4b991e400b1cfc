"""`moorage scancel`. `integrations/slurm/cancelling.py` says how a job is cancelled."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from moorage.adapters.cli.jobs.lookup import config_map_of, pods_of
from moorage.adapters.cli.jobs.running import control, name_of
from moorage.adapters.cli.jobs.slurm import Criteria, SlurmJobs
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of, delete
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, path_of, title_of
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import has_ended, index_of, status
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.slurm.cancelling import Run, announcement, cancellation
from moorage.integrations.slurm.columns import Row
from moorage.integrations.slurm.elements import (
    ACTIVE,
    Element,
    State,
    array_of,
    as_ranges,
    cancelled_in,
    id_of,
    is_finished,
    numbers_in,
)
from moorage.integrations.slurm.keys import CANCELLED_KEY

_MAX_TRIES = 30
_AT_ONCE = 16


def scancel(cluster: Cluster, namespace: str, criteria: Criteria) -> bool:
    """Cancel the matching elements, and return whether every id was known. The Jobs stay, as a record."""
    if not (ACTIVE | {State.SUSPENDED}).issuperset(criteria.states):
        raise MoorageError("only jobs that are PENDING or RUNNING can be cancelled")
    if "SLURM_JOB_ID" in os.environ:
        # A job that cancels itself would otherwise end this process before it has reached the other elements.
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    listing = SlurmJobs(cluster, namespace, criteria)
    for job_id, found in listing.named.items():
        if found and is_finished(found[0]):
            note(f"job {job_id.text} has finished; `moorage delete slurm {id_of(found[0])}` removes it")
    whole = {job_id.number for job_id in criteria.ids if job_id.indexes is None}
    for elements in listing.elements():
        job = dict(elements[0].job)
        array, named_whole = array_of(job), not criteria.ids or id_of(job) in whole
        if array is None or (named_whole and (criteria.states == ACTIVE or len(elements) == len(array.indexes))):
            _cancel_job(cluster, job, elements)
        else:
            _retry_on_conflict(partial(_record_cancelled, cluster, job, {each.array_index or 0 for each in elements}))
            _remove(cluster, job, _tell_scripts(cluster, elements))
    return listing.report_unknown()


def _cancel_job(cluster: Cluster, job: Manifest, elements: Sequence[Element]) -> None:
    rows = (Row(each, "", 0) for each in elements)
    runs = {row.element.position: Run(start, row.hosts) for row in rows if (start := row.span[0])}
    message = f"cancelled by {os.environ['USER']}" if os.environ.get("USER") else "cancelled"

    def edit(part: str, patch_for: Callable[[Manifest], Manifest | None]) -> None:
        live = connection_of(cluster).find(path_of(job))
        if live and live["metadata"]["uid"] == job["metadata"]["uid"] and (patch := patch_for(live)):
            _patch(cluster, live, part, patch)

    if any(map(_runs_script, elements)):
        _retry_on_conflict(partial(edit, "", partial(announcement, runs=runs, message=message)))
        if len(others := _tell_scripts(cluster, elements)) < len(elements):
            _remove(cluster, job, others)
            return
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    _retry_on_conflict(partial(edit, "/status", partial(cancellation, runs=runs, message=message, time=now)))


def _runs_script(element: Element) -> bool:
    first = element.position * nodes_of(element.job)
    staying = (pod for pod in element.pods if "deletionTimestamp" not in pod["metadata"])
    return any((index_of(pod) or 0) == first and status(pod).get("phase") == "Running" for pod in staying)


def _tell_scripts(cluster: Cluster, elements: Sequence[Element]) -> list[Element]:
    """Have the scripts that run end by themselves, and return the other elements."""

    def tell(element: Element) -> bool:
        try:
            control(cluster, element._replace(state=State.RUNNING), "cancel")
        except MoorageError as error:
            note(f"job {name_of(element)} is cancelled by deleting its pods, with their logs: {error}")
            return False
        return True

    running = list(filter(_runs_script, elements))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        told = {each.position for each, worked in zip(running, pool.map(tell, running), strict=True) if worked}
    return [each for each in elements if each.position not in told]


def _remove(cluster: Cluster, job: Manifest, elements: Sequence[Element]) -> None:
    """Fail some elements of an array and delete their pods, and let the rest go on."""
    nodes, connection = nodes_of(job), connection_of(cluster)
    if not (indexes := {each.position * nodes + node for each in elements for node in range(nodes)}):
        return
    _retry_on_conflict(partial(_fail_indexes, cluster, job, indexes))
    # Listed only now, so that a pod is either deleted here or finds itself in the record when it starts.
    for pod in pods_of(cluster, job):
        if index_of(pod) in indexes and not has_ended(pod):
            delete(connection, pod)


def _record_cancelled(cluster: Cluster, job: Manifest, indexes: set[int]) -> None:
    """Add the indexes to the ConfigMap's list of cancelled elements, which each pod checks when it starts."""
    if (config_map := config_map_of(cluster, job)) is None:
        raise MoorageError(f"{title_of(job)} has lost its ConfigMap, so it can only be cancelled whole")
    lines = "".join(f"{index}\n" for index in sorted(indexes | cancelled_in(config_map)))
    _patch(cluster, config_map, "", {"data": {CANCELLED_KEY: lines}})


def _fail_indexes(cluster: Cluster, job: Manifest, indexes: set[int]) -> None:
    """Mark the indexes as failed. The Job controller makes no pod for those, so they neither queue nor preempt."""
    if (live := connection_of(cluster).find(path_of(job))) is None or is_finished(live):
        return
    failed, done = (numbers_in(live.get("status", {}).get(each, "")) for each in ("failedIndexes", "completedIndexes"))
    _patch(cluster, live, "/status", {"status": {"failedIndexes": as_ranges(sorted(failed | indexes - done))}})


def _patch(cluster: Cluster, seen: Manifest, part: str, changes: Manifest) -> None:
    """Patch the object or its subresource `part`, on condition that it has not changed since it was read."""
    unchanged = changes.get("metadata", {}) | {"resourceVersion": seen["metadata"]["resourceVersion"]}
    connection_of(cluster).request("PATCH", path_of(seen) + part, body=changes | {"metadata": unchanged})


def _retry_on_conflict(edit: Callable[[], None]) -> None:
    for tries_left in reversed(range(_MAX_TRIES)):
        try:
            return edit()
        except RemoteError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
    return None
