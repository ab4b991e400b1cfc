"""A job's eldest pod, whose reading it goes by; and gangs that last only for a time, or until all have come."""

from collections.abc import Iterable

from msgspec.structs import replace

from moorage.core.model.pod import Pod
from moorage.core.model.stage import Stage, Step
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobPods, OldestPod, PodPhase, ResolvedJob


def eldest(keys: Iterable[str], state: ClusterState) -> str:
    """Of those that have a reading. One that goes on comes first, and then one that could found the job it names."""
    pods = ((state.pods[key], reading) for key in keys if (reading := state.ownerships[key].reading))
    ranks = ((pod.finished, bool(its.job and its.obstacle), pod.created, pod.name, pod.key) for pod, its in pods)
    return min(ranks, default=("",))[-1]


def lead_of(pod: str, job: str, state: ClusterState) -> OldestPod | None:
    if (reading := state.ownerships[pod].reading if pod else None) is None:
        return None
    if founding := state.pinned_queues.get(job):
        unchanged = (state.pods[pod].created, reading.queue) == (founding.created, founding.queue)
        reading = reading if unchanged else replace(reading, queue=founding.queue, accounts=founding.accounts)
        reading = replace(reading, obstacle=None)
    return OldestPod(pod, reading.shared(), state.stages.get(job))


def is_whole(resolved: ResolvedJob, job_pods: JobPods) -> bool:
    started = (PodPhase.PLACED, PodPhase.SUCCEEDED)
    return all(job_pods.count(*started, role=role.name) >= role.minimum for role in resolved.job.roles)


def is_dissolved(oldest_pod: OldestPod | None, resolved: ResolvedJob, job_pods: JobPods) -> bool:
    """One that has had all its members stays a gang for as long as it has them, which spares changing each."""
    step = oldest_pod.step if oldest_pod else None
    return step is Step.DISSOLVED or (step is Step.GATHERED and not is_whole(resolved, job_pods))


def is_doomed(pod: Pod, stage: Stage) -> bool:
    """Creation times are in whole seconds, and a pod that replaces a failed one must get a time of its own."""
    return pod.created + 1 <= stage.since


def progressed(oldest_pod: OldestPod, resolved: ResolvedJob, job_pods: JobPods, state: ClusterState) -> Stage | None:
    stage, first, placed = oldest_pod.stage, state.pods[oldest_pod.pod], job_pods.count(PodPhase.PLACED)
    if oldest_pod.reading.conduct.gathers is None or not resolved.job.roles:
        return None
    if not (placed or job_pods.count(PodPhase.GATED, PodPhase.PENDING)):
        return None
    if stage and stage.step is Step.FAILED:
        return stage if is_doomed(first, stage) else None
    if not placed:
        # What comes back after it has lost all its room gathers again.
        return None if oldest_pod.step is Step.GATHERED else stage
    if oldest_pod.step not in (None, Step.GATHERING):
        return stage
    if is_whole(resolved, job_pods) and not any(key in state.assumed for key in job_pods.by_key):
        return Stage(Step.GATHERED, state.time)
    return stage or Stage(Step.GATHERING, first.started or state.time)
