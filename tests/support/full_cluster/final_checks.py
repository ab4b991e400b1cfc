"""Checks of the jobs that are left once the faults have stopped and nothing has started for a long time."""

from tests.support.full_cluster.findings import Check
from tests.support.full_cluster.nodes import GPUS_PER_NODE
from tests.support.full_cluster.objects import is_active, job_name_in, name_of, node_of

_FIXED_NAMES = ("-master-", "-worker-", "-head", "-driver")


def check_jobs_at_rest(cluster, findings):
    for job in (job for job in cluster.jobs.values() if not job.is_over):
        told = _what_it_was_told(cluster, job)
        about = f"{job.kind} {job.name} in {job.queue}, which was told {told}"
        if obstacles := _obstacles(cluster, job):
            findings.reached["a job that can never start"] += 1
            if not any(word in text for words in obstacles.values() for word in words for text in told):
                findings.violated(Check.WRONG_CAUSE, f"{' and '.join(obstacles)} for {about}")
        elif _is_kept_out_by_stuck_pods(cluster, job) and any("OverLimit: " in text for text in told):
            findings.violated(Check.QUOTA_HELD, f"only stuck pods hold the quota of {about}")
        else:
            findings.violated(Check.STRANDED_JOB, f"nothing is in the way of {about}")


def _pods_needed(job):
    """Kueue admits a job whole."""
    if not job.kueue:
        return job.minimum
    return min(job.size, job.completions - len(job.succeeded)) if job.kind == "Job" else job.size


def _obstacles(cluster, job):
    """Give each thing that keeps the job from starting for good, with the words of which a true cause has one."""
    obstacles, needed = {}, _pods_needed(job)
    own = cluster.pods_of(job)
    names = [
        name_of(pod) for pod in own if cluster.is_stuck(pod) and any(part in name_of(pod) for part in _FIXED_NAMES)
    ]
    # A PyTorchJob that has been scaled down needs fewer names, and one with minAvailable may do without some.
    names = [name for name in names if "-worker-" not in name or int(name.rpartition("-")[2]) < job.size - 1]
    if any("-worker-" not in name for name in names) or job.size - len(names) < needed:
        obstacles["a stuck pod has a name that the operator needs"] = names
    if needed > len(cluster.nodes.alive) * (GPUS_PER_NODE // job.gpus):
        # So that autoscalers add no nodes beyond a queue's limit, only some of its pods are called unschedulable.
        obstacles["there are too few nodes"] = ["Unschedulable: ", "already wait for nodes"]
    if needed * job.gpus > _most_for(cluster, cluster.queues[job.queue]):
        obstacles["the limit is too low"] = ["OverLimit: "]
    return obstacles


def _most_for(cluster, queue):
    """A ClusterQueue can borrow only the nominal quota of its cohort."""
    cohort = sum(each.guarantee for each in cluster.queues.values() if each.kueue)
    return min(queue.limit, cohort) if queue.kueue else queue.limit


def _is_kept_out_by_stuck_pods(cluster, job):
    stuck = [pod for pod in cluster.placed_pods() if cluster.is_stuck(pod)]
    return any(cluster.job_of(pod).queue == job.queue or (job.kueue and cluster.job_of(pod).kueue) for pod in stuck)


def _what_it_was_told(cluster, job):
    """List what its owner would find: on its waiting pods and its Workload, or else in its latest Event."""
    waiting = [pod for pod in cluster.pods_of(job) if is_active(pod) and not node_of(pod)]
    waiting += [each for name, each in cluster.api.objects["Workload"].items() if job_name_in(name) == job.name]
    conditions = [condition for each in waiting for condition in each.get("status", {}).get("conditions", ())]
    conditions = [each for each in conditions if each["type"] in ("PodScheduled", "QuotaReserved", "PodsReady")]
    events = [event for _, event in cluster.events if event["involvedObject"]["name"] == job.name]
    # A Workload's conditions have Kueue's few reasons, and the Events have Moorage's.
    latest = events[-3:] if job.kueue else [] if conditions else events[-1:]
    return sorted({f"{each['reason']}: {each['message']}" for each in (*conditions, *latest)})
