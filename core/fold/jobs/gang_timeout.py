"""The oldest pod of a dialect's job, which sets the job's queue and its gang timeout; and the stages of that timeout.

This is YuniKorn's gang scheduling. The time starts when capacity is first found for the gang (GATHERING), and stops
when all its members are bound (GATHERED). If it runs out first, the planner decides that the pods go one by one
(DISSOLVED) or that they fail (FAILED).
"""

from collections.abc import Iterable

from msgspec.structs import replace

from moorage.core.model.pod import Cause, Pod
from moorage.core.model.quantity import format_seconds
from moorage.core.model.reading import Reading
from moorage.core.model.stage import Stage, Step
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import LIVE, JobPods, OldestPod, PodPhase, ResolvedJob


def find_oldest(keys: Iterable[str], state: ClusterState) -> str:
    """Return the key of the oldest of these pods that has a reading, or an empty string.

    Finished pods come last. Before them come those that an obstacle keeps from starting the job that they name.
    """
    pods = ((state.pods[key], reading) for key in keys if (reading := state.ownerships[key].reading))
    ranks = ((pod.finished, bool(its.job and its.obstacle), pod.created, pod.name, pod.key) for pod, its in pods)
    return min(ranks, default=("",))[-1]


def oldest_pod_of(job: str, pod: str, state: ClusterState) -> OldestPod | None:
    """Describe the job's oldest pod, given its key. A queue that was pinned overrides the one that the pod names."""
    if not pod or (reading := state.ownerships[pod].reading) is None:
        return None
    if pinned := state.pinned_queues.get(job):
        if (state.pods[pod].created, reading.queue) != (pinned.created, pinned.queue):
            reading = replace(reading, queue=pinned.queue, accounts=pinned.accounts)
        reading = replace(reading, obstacle=None)
    return OldestPod(pod, reading.shared(), state.stages.get(job))


def job_reading(resolved: ResolvedJob, oldest: OldestPod | None) -> Reading | None:
    """Return the reading that all the job's pods follow. Once the gang has failed, its obstacle says so."""
    if oldest is None or resolved.terms.queue:
        return None
    if oldest.step is not Step.FAILED:
        return oldest.reading
    conduct = oldest.reading.conduct
    message = f"{resolved.id.title} found no room for its gang in {format_seconds(conduct.gathers or 0)}"
    return replace(oldest.reading, obstacle=Cause(conduct.failure_reason, message))


def is_dissolved(oldest: OldestPod | None, resolved: ResolvedJob, job_pods: JobPods) -> bool:
    """Say whether the job's pods are now scheduled one by one.

    A gathered gang stays a gang until it loses a member, which saves updating every member when it becomes complete.
    """
    step = oldest.step if oldest else None
    return step is Step.DISSOLVED or (step is Step.GATHERED and not _is_complete(resolved, job_pods))


def predates(pod: Pod, stage: Stage) -> bool:
    """Say whether the pod was surely created before the stage began. Creation times are in whole seconds.

    Only such a pod fails with its gang. One that replaces it gets a timeout of its own.
    """
    return pod.created + 1 <= stage.since


def next_stage(oldest: OldestPod, resolved: ResolvedJob, job_pods: JobPods, state: ClusterState) -> Stage | None:
    """Return the gang's stage as its pods now show it. None means that its time has not started."""
    stage, pod, placed = oldest.stage, state.pods[oldest.pod], job_pods.count(PodPhase.PLACED)
    if oldest.reading.conduct.gathers is None or not resolved.job.roles or not job_pods.count(*LIVE):
        return None
    if stage and stage.step is Step.FAILED:
        return stage if predates(pod, stage) else None
    if not placed:
        # A gang that has lost all its nodes must gather again.
        return None if oldest.step is Step.GATHERED else stage
    if oldest.step not in (None, Step.GATHERING):
        return stage
    if _is_complete(resolved, job_pods) and not any(key in state.assumed for key in job_pods.by_key):
        return Stage(Step.GATHERED, state.time)
    return stage or Stage(Step.GATHERING, pod.started or state.time)


def _is_complete(resolved: ResolvedJob, job_pods: JobPods) -> bool:
    started = (PodPhase.PLACED, PodPhase.SUCCEEDED)
    return all(job_pods.count(*started, role=role.name) >= role.minimum for role in resolved.job.roles)
