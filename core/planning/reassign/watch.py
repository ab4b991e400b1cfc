"""Says which admitted jobs need a `Reassign`, and ends the wait of those that lack nodes for too long.

Kueue evicts a job as soon as one search for a replacement has failed. On a full cluster that is nearly always, and the
job would lose its work although a node often comes free, or comes back, within minutes. So here it waits.
"""

import math
from collections.abc import Callable

from moorage.core.errors import PluginError
from moorage.core.events import Evict, Reassign
from moorage.core.fold.jobs.admission import passed_checks
from moorage.core.fold.jobs.domains import needs_every_pod
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import Ground
from moorage.core.model.node import NO_USAGE
from moorage.core.model.quantity import format_seconds
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.gang_release import REPLACEMENT_SECONDS
from moorage.core.planning.reassign.delayed import assign_delayed
from moorage.core.planning.reassign.repair import Repair
from moorage.core.planning.reassign.stand_ins import calendar_of
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.state.jobs import JobState, PodPhase

# For a job that has no running pod, and so loses only its turn. It outlasts a kubelet's restart.
IDLE_SECONDS = 60.0


class Reassignments:
    """Watches the admitted jobs that have a topology assignment, or await one.

    Attributes:
        _unchecked: Those that have changed since they were last found to need nothing.
        _searching: Those that any change to the nodes could help, each with when to look at it again regardless.
    """

    def __init__(self, cache: SchedulerCache, evict: Callable[[str, Ground, str], Evict]) -> None:
        self._cache, self._evict = cache, evict
        self._watched: set[str] = set()
        self._unchecked: set[str] = set()
        self._searching: dict[str, float] = {}

    def catch_up(self, changes: Changes) -> None:
        state = self._cache.state
        for key in changes.jobs:
            if _is_watched(state.jobs.get(key)):
                self._watched.add(key)
                self._unchecked.add(key)
            elif key in self._watched:
                self._watched.remove(key)
                self._unchecked.discard(key)
                self._searching.pop(key, None)
        if not self._watched:
            return
        self._unchecked |= self._watched.intersection(changes.workloads)
        if changes.affect_eviction:
            self._unchecked.update(self._searching)
        for node in changes.nodes.union(filter(self._is_oversold, changes.loads)):
            there = {state.members[pod.key].job for pod in state.loads.get(node, NO_USAGE).pods}
            self._unchecked |= there & self._watched

    @property
    def next_time(self) -> float:
        return min(self._searching.values(), default=math.inf)

    def due(self, now: float) -> Reassign | Evict | None:
        self._unchecked.update(key for key, time in self._searching.items() if time <= now)
        for key in sorted(self._unchecked):
            if decision := self._decide(self._cache.state.jobs[key], now):
                return decision
            self._unchecked.remove(key)
        return None

    def _decide(self, job_state: JobState, now: float) -> Reassign | Evict | None:
        cache, key, status = self._cache, job_state.key, job_state.admission_status
        assert status is not None
        self._searching.pop(key, None)
        verdict = passed_checks(job_state)
        if status.awaits_domains and verdict is None:
            return None
        calendar, searched, is_draining = calendar_of(cache, job_state, now), True, False
        cache.holds.apply_except([each for each, hold in cache.state.holds.items() if hold.workload == key])
        try:
            if status.awaits_domains and verdict:
                begins_to_wait = Reassign(key) if status.lacks_nodes_since is None else None
                decision = assign_delayed(cache, job_state, verdict, calendar.barring) or begins_to_wait
            else:
                repair = Repair(cache, job_state)
                decision, searched = repair.decide(calendar.barring), repair.searched
                is_draining = bool(repair.draining)
        except PluginError:
            # It is no proof that a node has failed. Its pods name the plugin when they are tried.
            self._searching[key] = math.inf
            return None
        if decision or not (searched or status.lacks_nodes_since is not None):
            return decision
        # No replacement is sought until the old pods have gone, so it is too soon to say that there is none.
        seconds = math.inf if is_draining else _patience(job_state)
        deadline = math.inf if status.lacks_nodes_since is None else status.lacks_nodes_since + seconds
        if deadline <= now:
            what = f"waited for {format_seconds(seconds)}, and {status.lack_of_nodes}"
            return self._evict(key, Ground.NODE_FAILURES, what)
        self._searching[key] = min(deadline, calendar.changes_at)
        return None

    def _is_oversold(self, name: str) -> bool:
        node, load = self._cache.state.nodes.get(name), self._cache.state.loads.get(name, NO_USAGE)
        return bool(node and any(amount > node.allocatable.get(each, 0) for each, amount in load.requested.items()))


def _is_watched(job_state: JobState | None) -> bool:
    if job_state is None or job_state.phase is not Phase.ADMITTED:
        return False
    grants = job_state.overrides.grants.values()
    is_readable = not any(role.template.problem for role in job_state.resolved.job.roles)
    return is_readable and any(grant.topology or grant.awaits_domain for grant in grants)


def _patience(job_state: JobState) -> float:
    """Return for how long the job may lack nodes. It is for ever if an eviction would cost more than the wait."""
    status = job_state.admission_status
    if status and status.awaits_domains:
        return REPLACEMENT_SECONDS
    if not job_state.overrides.preemptible:
        return math.inf
    if not job_state.pods.count(PodPhase.PLACED):
        return IDLE_SECONDS
    return REPLACEMENT_SECONDS if needs_every_pod(job_state) else math.inf
