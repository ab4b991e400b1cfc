"""A simulation that continues from a state of a real cluster, to see what would happen next."""

import math
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from moorage.core.events import Decision, Deleted, Evict
from moorage.core.model.admission import Ground
from moorage.core.model.objects import POD
from moorage.core.model.pod import Cause, Pod
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.simulation import Simulation
from moorage.core.state.cluster import ClusterState

# A pod that is still there so long after its grace period is taken to be stuck.
_LATE_SECONDS = 30.0


class Fork(Simulation):
    """A simulation that inherits its pods and jobs, and so has no manifests for them. It writes to no cluster."""

    def __init__(self, state: ClusterState, policy: Policy, planner: Planner, now: float, *, punctual: bool) -> None:
        """If `punctual`, work ends by itself at its time limit, and takes no grace period after that."""
        super().__init__((), policy, state=state, planner=planner, now=now)
        self._punctual = punctual
        self._inherited: ClusterState | None = state
        for key in sorted(key for key in state.assumed if key in state.pods):
            self.complete_bind(key, state.assumed[key])

    def start_job(self, job: str) -> None:
        """Have the state operator create a job's pods once the job is not suspended."""
        self.jobs.state_operator.start(job)

    def drop(self, pod: Pod) -> None:
        """Take a pod away at once and for good."""
        self.record(Deleted(POD.id, pod.key, pod.uid))

    def running(self, until: float = math.inf) -> Iterator[float]:
        if self._inherited:
            self._resume_inherited(self._inherited)
        self.settle()
        yield self.now
        yield from super().running(until)

    def _resume_inherited(self, inherited: ClusterState) -> None:
        """Finish the deletions and evictions that were under way. It visits every pod, so it is done only on demand."""
        self._inherited = None
        self.jobs.resync()
        for pod in [pod for pod in inherited.pods.values() if pod.terminating and not pod.finished]:
            if pod.leaves and pod.leaves + _LATE_SECONDS < self.now:
                continue
            # Its owner has replaced it already, if it ever will.
            self.schedule(max(pod.leaves, self.now), partial(self.remove_pod, pod.key, pod.uid, returns=False))
        for key in sorted(filter(self.state.evicting.__contains__, inherited.evicting)):
            self.delete(self.state.pods[key], Cause(Ground.PREEMPTED.value, "it was being evicted"))

    def carry_out(self, decision: Decision) -> None:
        before = self.state
        if self._punctual and isinstance(decision, Evict) and decision.ground is Ground.TIME_LIMIT:
            self._finish_in_time(decision)
        if self.state is before:
            super().carry_out(decision)

    def _finish_in_time(self, evict: Evict) -> None:
        """Let work that has reached its time limit succeed, in place of being evicted."""
        members = (self.state.members.get(victim.pod) for victim in evict.victims)
        jobs = set() if evict.spares_job else {evict.workload, *(member.job for member in members if member)}
        for victim in evict.victims:
            self.finish_pod(victim.pod, victim.uid)
        for job_state in filter(None, map(self.state.jobs.get, sorted(jobs))):
            self.jobs.state_operator.end(job_state, "Succeeded")

    def complete_bind(self, key: str, node: str) -> None:
        """Put the pod on its node. It keeps its whole allocation, since no volume controller here binds its volumes."""
        allotted = self.state.members[key].pod.allotted
        self.update(replace(self.state.pods[key], node=node, allotted=allotted, reported=None, nominated=""))

    def arrival_of(self, pod: Pod) -> Arrival:
        """An inherited pod has no arrival, so one is made up from the pod: it runs for ever."""
        if pod.key not in self.pod_arrivals:
            job_state = self.state.jobs.get(self.state.members[pod.key].job)
            gates = (job_state.resolved.terms.gate,) if job_state and job_state.resolved.terms.gate else ()
            self.pod_arrivals[pod.key] = Arrival(replace(pod, terminating=False, leaves=0.0, started=0.0, gates=gates))
        return self.pod_arrivals[pod.key]
