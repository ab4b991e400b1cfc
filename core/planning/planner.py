"""The planner: the next decision is a pure function of a state and a time.

It picks what to deal with next, and runs one scheduling cycle for it (`cycle.py`). All that a Planner holds is a cache,
so a new one and one that has run for months decide the same.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

from moorage.core.errors import PluginError
from moorage.core.events import Admit, Bind, Decision, Evict, Record, Wait
from moorage.core.fold.events import advance
from moorage.core.framework.fit_errors import FitErrors
from moorage.core.framework.view import View
from moorage.core.model.hold import Hold
from moorage.core.model.objects import NODE
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.model.workload import MemberPhase
from moorage.core.planning import diagnosis
from moorage.core.planning.cache.changes import ANY_CHANGE, Changes
from moorage.core.planning.context import CycleContext
from moorage.core.planning.cycle import invalid, pre_filter, run_cycle, validate, vote
from moorage.core.planning.diagnosis import Diagnosis
from moorage.core.planning.flavors import FlavorAssigner
from moorage.core.planning.lookahead import Lookahead
from moorage.core.planning.queue.cohort_turns import CohortTurns
from moorage.core.planning.queue.expiry import Expiry
from moorage.core.planning.queue.scheduling_queue import SchedulingQueue
from moorage.core.planning.queue_rules import check_queue_rules
from moorage.core.planning.result import Unschedulable, on
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, SchedulingUnit, unreadable
from moorage.core.policy import Policy
from moorage.core.reasons import OVER_LIMIT, SCHEDULER_ERROR, UNSCHEDULABLE
from moorage.core.state.cluster import ClusterState

# Catching up with so many pods takes about half a second.
_MANY_PODS = 10_000
_UNSTEADY = Cause(SCHEDULER_ERROR, "a plugin gives another reason each time that it is asked")


class Planner:
    """Makes decisions, and answers questions about those that it would make."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # Rises with each change that could alter a waiting pod's message.
        self.revision = 0
        self.forget()

    def forget(self) -> None:
        """Throw the caches away. That changes no decision."""
        self._cache = SchedulerCache(self._policy)
        self._scheduling_queue = SchedulingQueue(self._cache)
        self._expiry = Expiry(self._cache, self._scheduling_queue)
        self._lookahead = Lookahead()
        self._now: float | None = None
        self._next: Decision | SchedulingUnit | None = None
        self._last_wait: tuple[SchedulingUnit, Unschedulable] | None = None
        # An admission waits while its rivals are told, one by one, why they cannot start. These outlast that.
        self._job_decisions: dict[SchedulingUnit, tuple[CycleContext, Decision]] = {}
        self._reclaimers: dict[SchedulingUnit, bool] = {}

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
        chosen = self._lookahead.peek(state, now) or self._choose(state, now)
        return None if chosen is None else chosen.pending.key if isinstance(chosen, SchedulingUnit) else chosen.workload

    def step(self, state: ClusterState, now: float) -> Decision | None:
        """Deal with one workload. If it waits for the reason that it was already given, there is nothing to decide."""
        if self._lookahead.peek(state, now):
            return self._lookahead.take(state)
        chosen, self._next = self._choose(state, now), None
        if not isinstance(chosen, SchedulingUnit):
            return chosen
        ctx, decision = self._attempt(chosen, now)
        queue = self._scheduling_queue
        if isinstance(decision, Bind):
            self._lookahead.follow(ctx, decision, queue, lambda unit: self._context(unit, now), lambda: self.next_timer)
        if not (isinstance(decision, Admit | Bind) and self._cache.queues.several_in_use):
            return decision
        if not _keeps_its_turn(ctx) and _borrows(ctx, decision):
            # Whoever could take the capacity straight back goes first, so that nothing starts only to be evicted.
            while reclaimer := queue.first_reclaimer(chosen, lambda unit: self._could_reclaim(unit, now)):
                # The jobs of its own queue that are ahead of it stay so, even if they would borrow.
                ahead = queue.first_in(reclaimer.subqueue) if reclaimer.pending.admission == "Wanted" else None
                theirs, overriding = self._attempt(ahead or reclaimer, now)
                if overriding:
                    ctx, decision = theirs, overriding
                    break
        if not ctx.wants_admission:
            return decision
        turns = CohortTurns(ctx, queue, lambda unit: self._attempt(unit, now))
        return turns.first(decision, out_of_turn=ctx.unit is not chosen)

    @property
    def next_timer(self) -> float | None:
        """When the last state given will be worth planning again even if nothing changes."""
        timer = min(self._expiry.next_timer(), self._scheduling_queue.next_timer, self._scheduling_queue.next_repeat)
        timer = min(timer, self._cache.queues.budgets.next_change, self._cache.queues.tenants.next_sample)
        return timer if timer < math.inf else None

    @property
    def settled(self) -> bool:
        """Whether time alone could bring only what recurs for ever, such as requests for nodes that fail to come."""
        return min(self._expiry.next_timer(), self._scheduling_queue.next_timer) == math.inf

    def is_far_behind(self, state: ClusterState) -> bool:
        """Say whether catching up with the state may take long. A node or a queue can bear on every pod."""
        if len(state.members) <= _MANY_PODS:
            return False
        changed, wide = state.change_log.between(self._cache.state.change_log), self._policy.queue_kinds
        if changed is None or len(changed) > _MANY_PODS:
            return True
        return any(kind == NODE.id or kind in wide for kind, _ in changed)

    def view(self, state: ClusterState, now: float | None = None) -> View:
        self._catch_up(state, max(state.time, now or self._now or state.time))
        self._cache.holds.apply_except(())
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
        """Name a pod of each parked unit, for `review`."""
        self._catch_up(state, now)
        return sorted(unit.members[0].pod.key for unit in self._scheduling_queue.parked())

    def review(self, state: ClusterState, now: float, pod: str) -> Wait | None:
        """Reword the wait of this pod and those that wait with it, if the cluster has moved on since it was worded."""
        ctx = self._context_of(state, now, pod)
        if ctx is None or not isinstance(result := run_cycle(ctx), Unschedulable):
            return None
        cause = _cause_of(result)
        stale = tuple(member.pod.key for member in ctx.unit.members if state.causes.get(member.pod.key) != cause)
        return _wait(ctx, stale, cause, stuck=result.stuck, review=True) if stale else None

    def fit_errors(self, state: ClusterState, now: float, pod: str) -> FitErrors | None:
        """Say node by node why a pod does not fit, or else the member that its gang fails on, if it may be tried."""
        ctx = self._context_of(state, now, pod)
        try:
            if (
                ctx is None
                or ctx.wants_admission
                or validate(ctx)
                or pre_filter(ctx)
                or vote(ctx)
                or check_queue_rules(ctx)
            ):
                return None
            (assignment,) = ctx.flavors.assignments({})
            lacks_nodes = diagnosis.show_why_no_fit(ctx, assignment)
            return self._cache.placer.fit_errors(ctx.request, ctx.quota_filter()) if lacks_nodes else None
        except PluginError as error:
            return FitErrors({}, str(error))

    def diagnose(self, state: ClusterState, now: float, pod: str) -> Diagnosis | None:
        """Try a pod and those that wait with it out of turn. None means that it is not to be tried at present."""
        if (ctx := self._context_of(state, now, pod)) is None:
            return None
        if not isinstance(result := run_cycle(ctx), Unschedulable):
            return Diagnosis(result)
        found = Diagnosis(_cause_of(result), result.stuck)
        with suppress(PluginError):
            return diagnosis.with_figures(ctx, found, result.assignment) if result.assignment else found
        return found

    def queue_positions(self, state: ClusterState, now: float) -> dict[str, int]:
        """Give each waiting workload's position in its queue, from 1."""
        self._catch_up(state, now)
        return self._scheduling_queue.queue_positions()

    def queue_position(self, state: ClusterState, now: float, workload: str) -> tuple[int, int] | None:
        """The same for one, with how many wait in its queue."""
        self._catch_up(state, now)
        return self._scheduling_queue.queue_position(workload)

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
            # A partly bound gang has its last chance before it is released, and a pod before its place is moved.
            if self._next is None or (isinstance(self._next, SchedulingUnit) and self._next.subqueue != URGENT):
                self._next = self._expiry.reassignment(now) or self._expiry.gang_release(now) or self._next
        return self._next

    def _attempt(self, unit: SchedulingUnit, now: float) -> tuple[CycleContext, Decision | None]:
        if known := self._job_decisions.get(unit):
            return known
        decision = self._try(ctx := self._context(unit, now))
        if ctx.wants_admission and isinstance(decision, Admit | Evict):
            self._job_decisions[unit] = ctx, decision
        return ctx, decision

    def _could_reclaim(self, unit: SchedulingUnit, now: float) -> bool:
        if unit.pending.admission != "Wanted":
            return _could_reclaim(self._context(unit, now))
        if unit not in self._reclaimers:
            self._reclaimers[unit] = _could_reclaim(self._context(unit, now))
        return self._reclaimers[unit]

    def _try(self, ctx: CycleContext) -> Decision | None:
        """Run a cycle. A unit that cannot start is told why if that is news to it, and is otherwise parked."""
        if not isinstance(result := run_cycle(ctx), Unschedulable):
            return result
        causes, pods = ctx.state.causes, [member.pod.key for member in ctx.unit.members]
        if (former := causes.get(pods[0])) and _is_news(ctx, former.reason, result.reason):
            # A unit with a new reason is tried again at once, so one whose reason never stays would block all others.
            again = run_cycle(self._context(ctx.unit, ctx.now))
            if not (isinstance(again, Unschedulable) and again.reason == result.reason):
                result = invalid(ctx, _UNSTEADY, on(ANY_CHANGE))
        knows = (
            (cause := causes.get(pod))
            and not _is_news(ctx, cause.reason, result.reason)
            and (pod in ctx.state.stuck) == result.stuck
            for pod in pods
        )
        if untold := tuple(pod for pod, told in zip(pods, knows, strict=True) if not told):
            # Under a limit, or if it is or was stuck, the Wait itself can change its outcome.
            if not (ctx.queue_node.limited or result.stuck or pods[0] in ctx.state.stuck):
                self._last_wait = ctx.unit, result
            return _wait(ctx, untold, _cause_of(result), stuck=result.stuck)
        self._scheduling_queue.park(ctx.unit, result)
        return None

    def _context(self, unit: SchedulingUnit, now: float) -> CycleContext:
        queue = self._scheduling_queue
        return CycleContext(self._cache, unit, now, queue.head_before(unit), queue.head_claims)

    def _context_of(self, state: ClusterState, now: float, pod: str) -> CycleContext | None:
        self._catch_up(state, now)
        member = state.members.get(pod)
        if member is None or member.workload_key is None or member.phase is not MemberPhase.PENDING:
            return None
        unit = self._scheduling_queue.unit_of(member.workload_key, pod)
        return self._context(unit, now) if unit else None

    def _catch_up(self, state: ClusterState, now: float) -> None:
        if state is self._cache.state and now == self._now:
            return
        changes = self._cache.catch_up(state, now, went_back=self._now is not None and now < self._now)
        last_wait = self._last_wait if now == self._now else None
        self._now, self._next, self._last_wait = now, None, None
        self.revision += bool(changes.affect_placement or changes.workloads)
        self._scheduling_queue.catch_up(changes, now)
        self._expiry.catch_up(changes)
        if last_wait and _is_only_told(*last_wait, changes, state):
            self._scheduling_queue.park(*last_wait)
        elif self._job_decisions or self._reclaimers:
            self._job_decisions, self._reclaimers = {}, {}


def _is_news(ctx: CycleContext, former: str, reason: str) -> bool:
    """Say whether a unit must be told this reason at once.

    On a full cluster, whether a job lacks quota or nodes changes with every event. No autoscaler reads that of a job
    without pods, so it is left to `review`.
    """
    return former != reason and not (ctx.wants_admission and {former, reason} == {OVER_LIMIT, UNSCHEDULABLE})


def _is_only_told(unit: SchedulingUnit, result: Unschedulable, changes: Changes, state: ClusterState) -> bool:
    """Say whether all that changed is that the unit was told this reason, so that a new cycle would end alike."""
    pods = {member.pod.key for member in unit.members}
    if changes.affect_eviction or changes.workloads or changes.jobs or changes.budgets or not changes.pods <= pods:
        return False
    causes = (state.causes.get(pod) for pod in pods if pod not in state.stuck)
    return sum(cause is not None and cause.reason == result.reason for cause in causes) == len(pods)


def _cause_of(result: Unschedulable) -> Cause:
    return Cause(result.reason, *diagnosis.message(result))


def _wait(ctx: CycleContext, pods: tuple[str, ...], cause: Cause, *, stuck: bool, review: bool = False) -> Wait:
    return Wait(ctx.pending.key, pods, cause.reason, cause.message, review, stuck, cause.mentions)


def _keeps_its_turn(ctx: CycleContext) -> bool:
    root = ctx.queue_node.isolated_root
    return bool(root and root.sharing and root.sharing[1].keeps_turns)


def _borrows(ctx: CycleContext, decision: Admit | Bind) -> bool:
    """Say whether the decision would take its queue beyond its guarantee in a flavor, or else beyond its share."""
    if isinstance(decision, Admit) and isinstance(flavors := ctx.flavors, FlavorAssigner):
        return flavors.quota(flavors.amounts(decision.grants)).borrows()
    pending, scarce = ctx.pending, ctx.cache.queues.shares.scarce
    if isinstance(decision, Admit) or pending.partly_bound or pending.admission or not scarce:
        return False
    try:
        return ctx.plain_entitlement.borrows(ctx.cache.quota_cache.capacity.region(decision.bindings[0].node))
    except PluginError:
        return True


def _could_reclaim(ctx: CycleContext) -> bool:
    """Say whether the unit could start without borrowing, and so could evict a borrower."""
    try:
        if ctx.pending.obstacle or not ctx.unit.candidates or unreadable(ctx.unit):
            return False
        if not (ctx.wants_admission and ctx.queue_node.queue.admission):
            return ctx.could_reclaim
        flavors = ctx.flavors
        assert isinstance(flavors, FlavorAssigner)
        quotas = (each.quota for each in flavors.assignments(flavors.counts))
        return not flavors.obstacle() and any(quota and not quota.borrows() for quota in quotas)
    except PluginError:
        return False
