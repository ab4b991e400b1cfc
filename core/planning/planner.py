"""The planner: the next decision is a pure function of a state and a time.

A Planner object holds only a memo. A new one and one that has run for months decide the same.
"""

import math
from collections.abc import Iterator
from functools import partial

from moorage.core.errors import PluginError
from moorage.core.events import Admit, Bind, Decision, Record, Wait
from moorage.core.fold.events import advance
from moorage.core.framework.fit_errors import FitErrors
from moorage.core.framework.view import View
from moorage.core.model.hold import Hold
from moorage.core.model.objects import NODE
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.cycle import Attempts, message_of
from moorage.core.planning.diagnosis import Diagnosis
from moorage.core.planning.queue.expiry import Expiry
from moorage.core.planning.queue.scheduling_queue import SchedulingQueue
from moorage.core.planning.result import Setback, Wakes
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, SchedulingUnit
from moorage.core.policy import Policy
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.state.cluster import ClusterState

# Catching up with so many pods takes about half a second.
_MANY_PODS = 10_000
_FICKLE = "a plugin gives another reason each time that it is asked"


class Planner:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # Rises with each change that could alter a waiting pod's message.
        self.revision = 0
        self.forget()

    def forget(self) -> None:
        """Throw the memo away. That changes no decision."""
        self._cache = SchedulerCache(self._policy)
        self._scheduling_queue = SchedulingQueue(self._cache)
        self._attempts = Attempts(self._cache, self._scheduling_queue.head_of)
        self._expiry = Expiry(self._cache, self._scheduling_queue)
        self._now: float | None = None
        self._next: Decision | SchedulingUnit | None = None

    def plan(self, state: ClusterState, now: float) -> Iterator[tuple[ClusterState, Record]]:
        """Decide until nothing more can happen, yielding each decision's record and the state after it."""
        while decision := self.decide(state, now):
            state, record = advance(state, decision, now, self._policy)
            yield state, record

    def decide(self, state: ClusterState, now: float) -> Decision | None:
        """Return the next decision, or None at rest."""
        while self.up_next(state, now):
            if decision := self.step(state, now):
                return decision
        return None

    def up_next(self, state: ClusterState, now: float) -> str | None:
        """Name the workload that `step` would deal with, or return None at rest."""
        chosen = self._choose(state, now)
        return None if chosen is None else chosen.pending.key if isinstance(chosen, SchedulingUnit) else chosen.workload

    def step(self, state: ClusterState, now: float) -> Decision | None:
        """Deal with one workload. If it waits for the reason that it was already given, there is nothing to decide."""
        chosen, self._next = self._choose(state, now), None
        if not isinstance(chosen, SchedulingUnit):
            return chosen
        decision = self._try(chosen, now)
        if isinstance(decision, Admit | Bind) and self._attempts.borrows(chosen, decision, now):
            # Whoever could take the room straight back goes first, so that nothing starts only to be evicted.
            while rival := self._scheduling_queue.rival(chosen, partial(self._attempts.could_reclaim, now=now)):
                if overriding := self._try(rival, now):
                    return overriding
        return decision

    @property
    def next_timer(self) -> float | None:
        """When the last state given will be worth planning again even if nothing changes."""
        timer = min(self._expiry.next_timer(), self._scheduling_queue.next_timer, self._scheduling_queue.next_repeat)
        return timer if timer < math.inf else None

    @property
    def settled(self) -> bool:
        """Whether all that time alone could still bring is more requests for nodes that have failed to come."""
        return min(self._expiry.next_timer(), self._scheduling_queue.next_timer) == math.inf

    def is_far_behind(self, state: ClusterState) -> bool:
        """Say whether catching up with the state may take long. A node or a queue can bear on every pod."""
        if len(state.members) <= _MANY_PODS:
            return False
        changed, wide = state.change_log.between(self._cache.state.change_log), self._policy.queue_kinds
        return (
            changed is None or len(changed) > _MANY_PODS or any(kind == NODE.id or kind in wide for kind, _ in changed)
        )

    def view(self, state: ClusterState) -> View:
        self._catch_up(state, max(state.time, self._now or state.time))
        self._cache.holds.show(())
        self._cache.queues.shares.refresh()
        return self._cache.queues.view

    def allot(self, state: ClusterState, pod: Pod, node: str) -> Allotment:
        """Return what a pod that is not in the state would be given on a node."""
        self.view(state)
        return self._cache.placer.allot(pod, node)

    def expected_start(self, state: ClusterState, hold: Hold) -> float | None:
        self.view(state)
        return self._cache.holds.expected_start(hold)

    def waiting(self, state: ClusterState, now: float) -> list[str]:
        """Name a pod of each parked candidate, for `review`."""
        self._catch_up(state, now)
        return sorted(unit.members[0].pod.key for unit in self._scheduling_queue.parked())

    def review(self, state: ClusterState, now: float, pod: str) -> Wait | None:
        """Reword the wait of this pod and those that wait with it, if the cluster has moved on since it was worded."""
        unit = self._unit_of(state, now, pod)
        if unit is None or not isinstance(setback := self._attempts.attempt(unit, now), Setback):
            return None
        cause = Cause(setback.reason, message_of(setback))
        stale = tuple(member.pod.key for member in unit.members if state.causes.get(member.pod.key) != cause)
        return Wait(unit.pending.key, stale, cause.reason, cause.message, True, setback.stuck) if stale else None

    def fit_errors(self, state: ClusterState, now: float, pod: str) -> FitErrors | None:
        """Say node by node why a pod, or the member that its gang is stuck on, does not fit."""
        unit = self._unit_of(state, now, pod)
        try:
            return self._attempts.fit_errors(unit, now) if unit else None
        except PluginError as error:
            return FitErrors({}, str(error))

    def diagnose(self, state: ClusterState, now: float, pod: str) -> Diagnosis | None:
        """Try a pod and those that wait with it out of turn. None means that it is not to be tried at present."""
        unit = self._unit_of(state, now, pod)
        return self._attempts.diagnose(unit, now) if unit else None

    def places(self, state: ClusterState, now: float) -> dict[str, int]:
        """Give each workload that waits its turn in its queue, from 1."""
        self._catch_up(state, now)
        return self._scheduling_queue.places()

    def place_of(self, state: ClusterState, now: float, workload: str) -> tuple[int, int] | None:
        """The same for one, with how many wait in its queue."""
        self._catch_up(state, now)
        return self._scheduling_queue.place_of(workload)

    def _choose(self, state: ClusterState, now: float) -> Decision | SchedulingUnit | None:
        self._catch_up(state, now)
        if self._next is None:
            self._next = (
                self._expiry.lapsed_hold()
                or self._expiry.overdue_pods(now)
                or self._expiry.time_limit(now)
                or self._expiry.job_deadline(now)
                or self._cache.queues.enqueuer.next()
                or self._scheduling_queue.first()
            )
            # A partly bound gang has its last chance before it is released.
            if self._next is None or (isinstance(self._next, SchedulingUnit) and self._next.lane != URGENT):
                self._next = self._expiry.gang_release(now) or self._next
        return self._next

    def _try(self, unit: SchedulingUnit, now: float) -> Decision | None:
        outcome, state = self._attempts.attempt(unit, now), self._cache.state
        if not isinstance(outcome, Setback):
            return outcome
        if (former := state.causes.get(unit.members[0].pod.key)) and former.reason != outcome.reason:
            outcome = self._unless_fickle(outcome, unit, now)
        told = ((key := member.pod.key, state.causes.get(key)) for member in unit.members)
        untold = tuple(
            pod
            for pod, cause in told
            if not cause or (cause.reason, pod in state.stuck) != (outcome.reason, outcome.stuck)
        )
        if untold:
            return Wait(unit.pending.key, untold, outcome.reason, message_of(outcome), stuck=outcome.stuck)
        self._scheduling_queue.park(unit, outcome)
        return None

    def _unless_fickle(self, setback: Setback, unit: SchedulingUnit, now: float) -> Setback:
        """A new reason is tried again at once, so one that never stays would leave nobody else a turn."""
        again = self._attempts.attempt(unit, now)
        if isinstance(again, Setback) and again.reason == setback.reason:
            return setback
        stuck = bool(self._policy.queues)
        return Setback(unit, SCHEDULER_ERROR, lambda: _FICKLE, Wakes(on_anything=True), stuck=stuck)

    def _unit_of(self, state: ClusterState, now: float, pod: str) -> SchedulingUnit | None:
        self._catch_up(state, now)
        member = state.members.get(pod)
        if member is None or member.workload_key is None or member.phase is not MemberPhase.PENDING:
            return None
        return self._scheduling_queue.unit_of(member.workload_key, pod)

    def _catch_up(self, state: ClusterState, now: float) -> None:
        if state is self._cache.state and now == self._now:
            return
        changes = self._cache.catch_up(state)
        # What was futile later may not have been earlier.
        changes.victims |= self._now is not None and now < self._now
        self._now, self._next = now, None
        self.revision += bool(changes.affect_placement or changes.workloads)
        self._attempts.catch_up(changes)
        self._scheduling_queue.catch_up(changes, now)
        self._expiry.catch_up(changes)
