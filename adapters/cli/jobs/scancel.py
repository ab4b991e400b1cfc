"""`moorage scancel`."""

from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus

from moorage.adapters.cli.jobs.related import config_map_of, pods_of
from moorage.adapters.cli.jobs.slurm_jobs import Criteria, Listing
from moorage.adapters.cli.printing.text import complain, note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, path_of, title_of
from moorage.adapters.remote.submission import delete
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import has_ended, index_of
from moorage.integrations.kjob.status import nodes_of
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

_MOST_TRIES = 30


def scancel(cluster: Cluster, namespace: str, criteria: Criteria) -> bool:
    """Return whether every id was known. What has finished is left, with its logs."""
    if not (ACTIVE | {State.SUSPENDED}).issuperset(criteria.states):
        raise MoorageError("only jobs that are PENDING or RUNNING can be cancelled")
    listing = Listing(cluster, namespace, criteria)
    for job_id, found in listing.named.items():
        if found is None:
            complain(f"Invalid job id specified: no job {job_id.text} in namespace {namespace}")
        elif is_finished(found[0]):
            note(f"job {job_id.text} has finished; `moorage delete slurm {id_of(found[0])}` removes it")
    whole = {job_id.number for job_id in criteria.ids if job_id.indexes is None}
    for elements in listing.elements():
        job = dict(elements[0].job)
        array, named_whole = array_of(job), not criteria.ids or id_of(job) in whole
        if array is None or (named_whole and (criteria.states == ACTIVE or len(elements) == len(array.indexes))):
            delete(connection_of(cluster), job)
        else:
            _cancel_elements(cluster, job, elements)
    return all(listing.named.values())


def _cancel_elements(cluster: Cluster, job: Manifest, elements: Sequence[Element]) -> None:
    nodes, connection = nodes_of(job), connection_of(cluster)
    indexes = {each.position * nodes + node for each in elements for node in range(nodes)}
    _retrying(partial(_record, cluster, job, {each.array_index or 0 for each in elements}))
    _retrying(partial(_give_up, cluster, job, indexes))
    # Listed only now, so that a pod is either deleted here or finds itself in the record when it starts.
    for pod in pods_of(cluster, job):
        if index_of(pod) in indexes and not has_ended(pod):
            delete(connection, pod)


def _record(cluster: Cluster, job: Manifest, indexes: set[int]) -> None:
    if (config_map := config_map_of(cluster, job)) is None:
        raise MoorageError(f"{title_of(job)} has lost its ConfigMap, so it can only be cancelled whole")
    listed = "".join(f"{index}\n" for index in sorted(indexes | cancelled_in(config_map)))
    _patch(cluster, config_map, "", {"data": {CANCELLED_KEY: listed}})


def _give_up(cluster: Cluster, job: Manifest, indexes: set[int]) -> None:
    """The Job controller makes no pod for a failed index, so these neither queue nor preempt."""
    if (live := connection_of(cluster).find(path_of(job))) is None or is_finished(live):
        return
    failed, done = (numbers_in(live.get("status", {}).get(each, "")) for each in ("failedIndexes", "completedIndexes"))
    _patch(cluster, live, "/status", {"status": {"failedIndexes": as_ranges(sorted(failed | indexes - done))}})


def _patch(cluster: Cluster, seen: Manifest, part: str, changes: Manifest) -> None:
    unchanged = {"metadata": {"resourceVersion": seen["metadata"]["resourceVersion"]}}
    connection_of(cluster).request("PATCH", path_of(seen) + part, body=unchanged | changes)


def _retrying(edit: Callable[[], None]) -> None:
    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            return edit()
        except RemoteError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
    return None
