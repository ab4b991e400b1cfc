"""The decisions that need no scheduling cycle: on time limits, broken gangs, lost pods and nodes, and unused holds."""

import math

from moorage.core.events import Evict, Overdue, Reassign, Released, Staged
from moorage.core.model.admission import Ground
from moorage.core.model.hold import Hold, is_held_by
from moorage.core.model.quantity import format_seconds
from moorage.core.model.stage import Step
from moorage.core.model.workload import in_sets
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.gang_release import GangReleases, released_sets
from moorage.core.planning.overdue import OverduePods, stuck_pods
from moorage.core.planning.preemption.grace import capped_graces
from moorage.core.planning.preemption.search import bindings_of
from moorage.core.planning.queue.scheduling_queue import SchedulingQueue
from moorage.core.planning.reassign.watch import Reassignments
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import title_of


class Expiry:
    """Watches the deadlines and the holds. Each method returns the next decision of its kind that is due, if any."""

    def __init__(self, cache: SchedulerCache, scheduling_queue: SchedulingQueue) -> None:
        self._cache = cache
        self._scheduling_queue = scheduling_queue
        self._releases = GangReleases(cache)
        self._overdue = OverduePods(cache.quota_cache.running_pods)
        self._reassignments = Reassignments(cache, self._evict_workload)
        self._unchecked: set[str] = set()
        self._deadlines = cache.deadlines

    def catch_up(self, changes: Changes) -> None:
        self._unchecked |= changes.holds
        self._overdue.catch_up(self._cache.state, changes)
        self._reassignments.catch_up(changes)

    def next_timer(self) -> float:
        time_limit, release = self._next_time_limit()[0], self._releases.first()[0]
        return min(
            time_limit, release, self._deadlines.first.time, self._overdue.next_time, self._reassignments.next_time
        )

    def lapsed_hold(self) -> Released | None:
        """Release a hold whose pods no longer wait for it."""
        while self._unchecked:
            hold = self._cache.state.holds.get(key := min(self._unchecked))
            if hold and not self._is_wanted(hold):
                return Released(hold.workload, key, "its pods no longer wait for it", mentions=())
            self._unchecked.remove(key)
        return None

    def time_limit(self, now: float) -> Evict | None:
        """Evict a pod that has reached its time limit, and with it its workload unless it is timed alone."""
        time, pod = self._next_time_limit() if self._cache.quota_cache.running_pods.deadlines else (math.inf, "")
        if time > now:
            return None
        member = self._cache.state.members[pod]
        assert member.membership is not None
        limit = format_seconds(member.membership.time_limit or 0)
        workload, what = member.workload_key or "", f"reached its time limit of {limit}"
        if not member.membership.timed_alone:
            return self._evict_workload(workload, Ground.TIME_LIMIT, what)
        victims, graces = bindings_of([member.pod]), capped_graces([member.pod], self._cache, at_time_limit=True)
        message = f"pod {pod} {what}"
        return Evict(workload, victims, Ground.TIME_LIMIT, message, spares_job=True, mentions=(), graces=graces)

    def job_deadline(self, now: float) -> Evict | Staged | None:
        """Stop an admitted job, or end a gang's timeout; see `Deadlines`."""
        time, job, ground, what = self._deadlines.first
        if time > now:
            return None
        return Staged(job, ground) if isinstance(ground, Step) else self._evict_workload(job, ground, what)

    def gang_release(self, now: float) -> Evict | None:
        if not self._cache.state.below_min_since:
            return None
        time, workload = self._releases.first()
        if time > now:
            return None
        grace = format_seconds(round(time - (self._cache.state.below_min_since[workload] or 0.0)))
        workload_pods = self._cache.state.workloads[workload]
        if not (sets := released_sets(workload_pods)):
            return self._evict_workload(workload, Ground.GANG_RELEASED, f"stayed below its minimum for {grace}")
        pods = [each.pod for each in in_sets(workload_pods.running(), sets)]
        message = f"{title_of(workload_pods.workload())} stayed below its minimum in {min(sets)} for {grace}"
        graces = capped_graces(pods, self._cache)
        return Evict(workload, bindings_of(pods), Ground.GANG_RELEASED, message, mentions=(), graces=graces)

    def reassignment(self, now: float) -> Reassign | Evict | None:
        return self._reassignments.due(now)

    def overdue_pods(self, now: float) -> Overdue | None:
        return self._overdue.due(now)

    def _is_wanted(self, hold: Hold) -> bool:
        members = [(place, self._cache.state.members.get(place.pod)) for place in hold.places]
        if not all(member and is_held_by(hold, place, member) for place, member in members):
            return False
        unit = self._scheduling_queue.unit_of(hold.workload, hold.places[0].pod)
        return unit is not None and unit.key == hold.key

    def _next_time_limit(self) -> tuple[float, str]:
        """Return when the next pod is to be evicted for its time limit, after any eviction backoff, and its key."""
        state, first = self._cache.state, (math.inf, "")
        for deadline, pod in self._cache.quota_cache.running_pods.deadlines:
            if deadline >= first[0]:
                break
            first = min(first, (max(deadline, state.eviction_backoff.get(pod, deadline)), pod))
        return first

    def _evict_workload(self, workload: str, ground: Ground, what: str) -> Evict:
        state = self._cache.state
        workload_pods, what = state.workloads.get(workload), what + stuck_pods(state, workload)
        if workload_pods:
            pods, message = (
                [each.pod for each in workload_pods.holding()],
                f"{title_of(workload_pods.workload())} {what}",
            )
            graces = capped_graces(pods, self._cache, at_time_limit=ground is Ground.TIME_LIMIT)
            return Evict(workload, bindings_of(pods), ground, message, mentions=(), graces=graces)
        job = state.jobs[workload].resolved.id
        return Evict(workload, (), ground, f"{job.kind} {job.namespace}/{job.title} {what}", mentions=())
