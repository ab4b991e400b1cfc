"""Checks of Moorage's decisions, made as each one is logged."""

from moorage.core.api import Admit, Bind, Evict, Ground
from tests.support.full_cluster.clock import now
from tests.support.full_cluster.findings import Check
from tests.support.full_cluster.jobs import is_suspended
from tests.support.full_cluster.nodes import GPUS_PER_NODE
from tests.support.full_cluster.objects import is_active, job_name_in, name_of, node_of, phase_of
from tests.support.full_cluster.observations import Observations


class DecisionChecks:
    """A `RecordListener`. It holds against Moorage only what its watches had shown it by the time of the decision."""

    def __init__(self, cluster, findings):
        self._cluster, self._findings = cluster, findings
        self.seen = Observations()
        # By job, its minimum when it last had that many pods placed, in its present run.
        self._whole_at = {}
        cluster.api.listen("Pod", self._note_whole_gang)

    def saw(self, record, before=None, after=None):
        event = record.event
        if isinstance(event, Admit | Bind | Evict):
            job = self._cluster.jobs[job_name_in(event.workload)]
            if isinstance(event, Bind):
                self._check_bind(job, event)
            if isinstance(event, Admit if job.kueue else Bind):
                pods = sum(each.count for each in event.grants) if job.kueue else len(event.bindings)
                self._check_order(job, pods, record.time)
            if isinstance(event, Evict):
                self._findings.reached[f"{event.ground.value} in {'Kueue' if job.kueue else 'a native queue'}"] += 1
                if event.ground is Ground.GANG_RELEASED:
                    self._check_release(job)
                elif event.ground is Ground.PREEMPTED:
                    self._check_preemptor(job, event)
        self.seen.add(record)

    def _why_not_to_start(self, job):
        if job.name not in self.seen.jobs:
            # Once the log is lost, nothing tells orphaned pods from lone ones.
            return "" if job.cancelled == "Orphan" else "has not been seen"
        seen = self.seen.jobs[job.name]
        if seen is None or seen.terminating:
            return "was seen to be deleted"
        return "was seen to be suspended" if seen.job.suspended and not job.kueue else ""

    def _check_bind(self, job, bind):
        pods = [binding.pod for binding in bind.bindings if binding.pod in self.seen.pods[job.name]]
        if pods and (why := self._why_not_to_start(job)):
            self._findings.violated(Check.CANCELLED_BIND, f"{pods[0]} was bound, though {job.kind} {job.name} {why}")

    def _check_preemptor(self, job, evict):
        if why := self._why_not_to_start(job) or ("fits no node" if job.gpus > GPUS_PER_NODE else ""):
            detail = f"{evict.victims[0].pod} was evicted for {job.kind} {job.name}, which {why}"
            self._findings.violated(Check.NEEDLESS_EVICTION, detail)

    def _healthy_pods(self, job):
        alive = self._cluster.nodes.alive
        return [pod for pod in self._cluster.pods_of(job) if is_active(pod) and node_of(pod) in alive]

    def _note_whole_gang(self, change):
        job = self._cluster.job_of(change.new)
        if not (placed := len(self._healthy_pods(job))):
            self._whole_at.pop(job.name, None)
        elif placed >= job.minimum:
            self._whole_at[job.name] = job.minimum

    def _check_release(self, job):
        if job.is_over or job.name not in self._whole_at or is_suspended(self._cluster.manifest_of(job)):
            return
        if why := self._why_it_could_go_on(job, self._healthy_pods(job)):
            self._findings.violated(Check.NEEDLESS_RELEASE, f"{job.kind} {job.name} {why}")

    def _why_it_could_go_on(self, job, healthy):
        if job.minimum > len(healthy) >= self._whole_at[job.name]:
            return "had lost no pod, and only its minimum was raised"
        if any(name_of(pod).endswith(("-head", "-driver")) and phase_of(pod) == "Running" for pod in healthy):
            return "had only lost a worker"
        cluster, missing = self._cluster, job.minimum - len(healthy)
        room = sum(cluster.free_gpus(node) // job.gpus for node in cluster.nodes.alive)
        used = cluster.gpus_of(pod for pod in cluster.placed_pods() if cluster.job_of(pod).queue == job.queue)
        fits = 0 < missing <= room and used + missing * job.gpus <= cluster.queues[job.queue].limit
        return (
            "was in the Job controller's backoff, with room for its pods" if fits and now() < job.backoff_until else ""
        )

    def _check_order(self, job, pods, time):
        """A job that starts must not pass one that is older, ready to start, and no larger."""
        own = self.seen.unfinished_pods(job)
        if job.name in self.seen.holding or any(pod.nominated or not self.seen.is_pending(pod) for pod in own):
            return
        for other in self._cluster.jobs.values():
            rivals = other is not job and (other.queue, other.priority) == (job.queue, job.priority)
            if not (rivals and self._is_ready_to_start(other, time)):
                continue
            if other.submitted > job.submitted and self.seen.evicted.get(job.name) is Ground.PREEMPTED:
                self._findings.reached["a preempted job starts while a younger one waits"] += 1
            if other.submitted < job.submitted - 1 and other.gpus <= job.gpus and _at_start(other) <= pods:
                self._findings.violated(Check.LOST_PLACE, f"{job.name} started before the older {other.name}")

    def _is_ready_to_start(self, job, time):
        seen, pods = self.seen, self.seen.unfinished_pods(job)
        if job.is_over or job.resized or self._why_not_to_start(job):
            return False
        if job.name in seen.holding or time <= seen.deferred_until[job.name]:
            return False
        preempted = seen.evicted.get(job.name) is Ground.PREEMPTED
        if job.succeeded and not preempted:
            # Its pods may be beyond its minimum, and minimums go first.
            return False
        if job.kueue:
            # After any other eviction it may have to pause.
            found = seen.jobs[job.name].job
            return preempted and found.suspended and not (found.edited or pods)
        enough = len(pods) >= (1 if job.kind == "SparkApplication" else _at_start(job))
        return enough and all(map(seen.is_pending, pods))


def _at_start(job):
    """The most pods that it may need in order to start."""
    return job.size if job.gang or job.kueue else job.minimum
