"""What follows when the pods of an Indexed Job that has `REQUEUE_CODE` are interrupted, and come again.

The Job controller replaces them, but its own counts are lost with a suspend or an eviction. So each pod is told at its
bind how many runs its index has had, and once it is interrupted that number plus one is noted on the Job. Noting it
twice does no harm.

A job that asks to be requeued also gives up its age and its admission. One element of an array does not, since the
others go on.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from moorage.core.fold.jobs.mutations import Changed, annotate
from moorage.core.model.job import Job
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.restarts import (
    INDEX_RESTARTS,
    QUEUED_AT,
    REQUEUE_CODE,
    RESTARTS,
    index_restarts,
    number_in,
)
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase

STRANDED = Cause("ElementFailed", "another pod of its array element has failed, so it can never have them all")

_ELEMENT_SIZE = "moorage.dev/element-size"
# All of an object's annotations must fit in 256 KiB.
_MOST_INDEXES = 5000


def asked_to_requeue_job(pod: Pod) -> bool:
    """A pod that is being deleted was stopped, and may only have answered that by asking."""
    return pod.ending == "Requeued" and not pod.terminating and _ELEMENT_SIZE not in pod.annotations


def restart_annotations(pod: Pod, job_state: JobState | None) -> dict[str, str]:
    """Return what to write on the pod with its bind."""
    if REQUEUE_CODE not in pod.annotations or not (job_state and job_state.resolved.job.indexes):
        return {}
    counts = index_restarts(job_state.resolved.source.annotations)
    return {RESTARTS: str(counts.get(_index_of(pod, job_state.resolved.job), 0))}


def may_restart(job_state: JobState) -> bool:
    """Cheaply say whether `restarts_to_note` or `stranded_pods` could find anything."""
    job = job_state.resolved.job
    if job.outcome or not job.indexes or not any(REQUEUE_CODE in role.template.annotations for role in job.roles):
        return False
    return bool(job.indexes.failed or job_state.pods.count(PodPhase.LEAVING, PodPhase.GONE))


def restarts_to_note(job_state: JobState, state: ClusterState) -> tuple[dict[int, int], bool]:
    """Return the counts, by index, that the Job's annotation lacks; and whether the job has just asked for this."""
    job, noted = job_state.resolved.job, index_restarts(job_state.resolved.source.annotations)
    due, asked = dict[int, int](), False
    for pod in (state.pods[key] for key in job_state.pods.keys_in(PodPhase.LEAVING, PodPhase.GONE)):
        if RESTARTS not in pod.annotations or not pod.node or (pod.finished and not (pod.ending or pod.terminating)):
            continue
        index, count = _index_of(pod, job), number_in(pod.annotations[RESTARTS]) + 1
        if count > noted.get(index, 0) and _is_unfinished(index, job):
            due[index] = max(count, due.get(index, 0))
            asked |= asked_to_requeue_job(pod) and not job.suspended
    return due, asked


def note_restarts(manifest: dict[str, Any], job: Job, counts: dict[int, int], asked_at: float | None) -> Changed | None:
    """Add the counts to the Job's annotation, and drop those of the indexes that have ended."""
    noted = index_restarts(manifest["metadata"].get("annotations") or {})
    if not (higher := {index: count for index, count in counts.items() if count > noted.get(index, 0)}):
        return None
    kept = [f"{index}:{count}" for index, count in sorted((noted | higher).items()) if _is_unfinished(index, job)]
    place = {} if asked_at is None else {QUEUED_AT: str(int(asked_at))}
    return annotate(manifest, {INDEX_RESTARTS: " ".join(kept[:_MOST_INDEXES]), **place})


def is_stranded(pod: Pod, job: Job) -> bool:
    """Say whether the pod has come again for an array element that has failed for good on another of its indexes."""
    if pod.node or not (job.indexes and job.indexes.failed and REQUEUE_CODE in pod.annotations):
        return False
    if (size := number_in(pod.annotations.get(_ELEMENT_SIZE, ""))) < 2:
        return False
    first = _index_of(pod, job) // size * size
    return _overlaps(job.indexes.failed, first, first + size)


def may_strand_others(old: Job, new: Job) -> bool:
    """Say whether `is_stranded` could now give another answer for some pod."""
    if (old.indexes and old.indexes.failed) == (new.indexes and new.indexes.failed):
        return False
    return any(number_in(role.template.annotations.get(_ELEMENT_SIZE, "")) > 1 for role in new.roles)


def stranded_pods(job_state: JobState, state: ClusterState) -> Iterator[Pod]:
    """Yield the pods that must be failed, or the Job would never end."""
    waiting = (state.pods[key] for key in job_state.pods.keys_in(PodPhase.GATED, PodPhase.PENDING))
    return (pod for pod in waiting if is_stranded(pod, job_state.resolved.job))


def _index_of(pod: Pod, job: Job) -> int:
    return number_in(pod.labels.get(job.indexes.label, "")) if job.indexes else 0


def _is_unfinished(index: int, job: Job) -> bool:
    ended = (job.indexes.succeeded, job.indexes.failed) if job.indexes else ()
    return not any(_overlaps(ranges, index, index + 1) for ranges in ended)


def _overlaps(ranges: tuple[tuple[int, int], ...], first: int, end: int) -> bool:
    before = bisect_left(ranges, (end, 0))
    return before > 0 and ranges[before - 1][1] > first
