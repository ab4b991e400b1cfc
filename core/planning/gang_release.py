"""Decides when a gang that runs below its minimum is evicted, so that it frees capacity that it cannot use.

A release destroys the gang's progress, so there is none while the gang can still work or is about to be whole again.
"""

import math

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import GangRelease, Victim
from moorage.core.framework.jobs import JobKind
from moorage.core.model.hold import Purpose
from moorage.core.model.workload import WHOLE, Member, MemberPhase, in_sets, minimums
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.preemption.victims import shielded_until
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.state.cluster import ClusterState

# For an operator to create a missing member. The Job controller's backoff is at most 10 minutes.
REPLACEMENT_SECONDS = 900.0
# After a member's grace period, for its capacity to be freed and its replacement to be placed.
_HANDOVER_SECONDS = 10.0


class GangReleases:
    """Works out when each gang that is below its minimum is released: its remaining pods are evicted."""

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._usual_grace = tactic.after if (tactic := cache.policy.tactic(GangRelease)) else math.inf

    def first(self) -> tuple[float, str]:
        """Return when the next release is due, and of which workload."""
        state, first = self._cache.state, (math.inf, "")
        for workload, since in state.below_min_since.items():
            if since is not None and since + self._grace(workload) <= first[0]:
                first = min(first, (self._due(workload, since), workload))
        return first

    def _grace(self, workload: str) -> float:
        own = self._cache.state.workloads[workload].conduct.release_after
        return self._usual_grace if own is None else own

    def _due(self, workload: str, since: float) -> float:
        """Return when a gang that has been below its minimum `since` then is released. It may be never."""
        state, grace = self._cache.state, self._grace(workload)
        workload_pods, hold = state.workloads[workload], state.holds.get(workload)
        if grace == math.inf or (hold and hold.purpose is not Purpose.RESERVATION):
            return math.inf
        running = workload_pods.running()
        if sets := released_sets(workload_pods):
            running = in_sets(running, sets)
            if not all(each.membership and each.membership.replaceable for each in running):
                return math.inf
        if not running or works_below_minimum(workload, state) or _would_fail(running[0], state):
            return math.inf
        due = since + grace
        if any(_has_operator(member, state) for member in running):
            due = max(due, _replaced_by(workload_pods, since, grace))
        return max(due, *map(self._protected_until, running))

    def _protected_until(self, member: Member) -> float:
        """Return until when the pod may not be evicted. If a plugin fails, that is for ever."""
        assert member.membership is not None
        cache, pod = self._cache, member.pod
        victim = Victim(
            pod=pod,
            queue=cache.queues.info(cache.quota_cache.queue_node(member.membership.queue)),
            priority=pod.priority,
            preemptible=member.membership.preemptible,
            started=cache.state.starts[pod.key],
            extra=False,
            broken=True,
        )
        try:
            return shielded_until(victim, cache.state, cache.policy, cache.queues.view)
        except PluginError:
            return math.inf


def released_sets(workload_pods: WorkloadPods) -> set[str]:
    """Name the extra pod sets that a release takes alone. There are none if it takes the whole gang."""
    broken = workload_pods.broken_sets()
    return set() if broken and workload_pods.below_minimum(without=workload_pods.replacements()) else broken


def works_below_minimum(workload: str, state: ClusterState) -> bool:
    """Say whether a gang below its minimum has a use for its running pods, and so needs no capacity held.

    That is so if it is finishing, needed its minimum only to start, or is short only because the minimum was raised.
    """
    if state.below_min_since.get(workload, 0.0) is None:
        return True
    workload_pods = state.workloads[workload]
    running = [member for member in workload_pods.running() if not member.pod.expected]
    memberships = [member.membership for member in running if member.membership]
    if any(membership.start_only for membership in memberships):
        # Workers are of no use without their head or driver.
        job_state = state.jobs.get(running[0].job)
        return not (job_state and job_state.overrides.irreplaceable and all(each.replaceable for each in memberships))
    # If the minimum was raised before this controller started, only the pods still record the former one.
    pods = filter(None, (state.pods.get(member.pod.key) for member in running))
    former = state.raised_from.get(workload) or max((pod.gang_minimum for pod in pods), default=0)
    started = workload_pods.count(MemberPhase.STARTED)[WHOLE] - len(workload_pods.replacements())
    return 0 < former <= started and former < max((membership.minimum for membership in memberships), default=0)


def _would_fail(member: Member, state: ClusterState) -> bool:
    """Say whether the pod's job would fail if it were evicted."""
    job_state = state.jobs.get(member.job)
    return job_state is not None and not job_state.overrides.preemptible


def _has_operator(member: Member, state: ClusterState) -> bool:
    """Say whether the pod's job is unfinished, and has an operator that can replace its pods."""
    job_state = state.jobs.get(member.job)
    return job_state is not None and isinstance(job_state.resolved.kind, JobKind) and not job_state.resolved.job.outcome


def _replaced_by(workload_pods: WorkloadPods, since: float, grace: float) -> float:
    """Return the time by which the gang's operator and the planner should have made it whole, given capacity."""
    present = workload_pods.count(MemberPhase.STARTED) + workload_pods.count(MemberPhase.PENDING)
    declared = (minimums(membership) for membership, _ in workload_pods.having(MemberPhase.STARTED))
    if workload_pods.replacements() or any(present[name] < least for each in declared for name, least in each.items()):
        return since + REPLACEMENT_SECONDS
    out = (member.pod for _, group in workload_pods.having(MemberPhase.OUT) for member in group.values())
    freeing = (pod.leaves + _HANDOVER_SECONDS for pod in out if pod.terminating and pod.node and not pod.finished)
    arrived = (member.pod.created + grace for member in workload_pods.pending() if not member.pod.expected)
    return min(max([since, *freeing, *arrived]), since + REPLACEMENT_SECONDS)
