"""Keeps a Job's record of the pods that it lost for good, which `model.evictions` describes."""

from collections.abc import Mapping
from typing import Any

from moorage.core.fold.jobs.mutations import Changed, annotate
from moorage.core.model.admission import Ground
from moorage.core.model.evictions import EVICTIONS, Evicted, as_annotation, evictions_in
from moorage.core.model.job import ENDED
from moorage.core.model.pod import Pod
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, ResolvedJob


def why_lost(pod: Pod, resolved: ResolvedJob) -> str:
    """Return the reason to record for the pod, if its job keeps a record and will not run it again."""
    if not (pod.terminating and pod.node and EVICTIONS in resolved.source.annotations):
        return ""
    if ENDED in pod.annotations:
        return Ground.TIME_LIMIT.value
    return "" if resolved.terms.requeue else pod.disruption


def evictions_to_note(job_state: JobState, state: ClusterState) -> dict[int, Evicted]:
    """Return the entries, by index, that the job's record lacks."""
    resolved, job_pods = job_state.resolved, job_state.pods
    if not (resolved.job.indexes and job_pods.any_lost):
        return {}
    noted, due = evictions_in(resolved.source.annotations), {}
    for pod in (state.pods[key] for key, job_pod in sorted(job_pods.by_key.items()) if job_pod.lost):
        index = pod.labels.get(resolved.job.indexes.label, "")
        if index.isascii() and index.isdecimal() and int(index) not in noted:
            due[int(index)] = Evicted(why_lost(pod, resolved), pod.node, int(pod.started), int(state.time))
    return due


def note_evictions(job: dict[str, Any], due: Mapping[int, Evicted]) -> Changed | None:
    noted = evictions_in(job["metadata"].get("annotations") or {})
    new = {index: each for index, each in due.items() if index not in noted}
    return annotate(job, {EVICTIONS: as_annotation(noted | new)}) if new else None
