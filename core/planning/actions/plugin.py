"""Runs a plugin's own action. It can evict only through the victim search, so it cannot break an invariant."""

from collections.abc import Callable, Collection, Hashable, Iterator

from moorage.core.errors import blame
from moorage.core.events import ActionDecision, Reassign
from moorage.core.framework.eviction import Action, Victim
from moorage.core.model.admission import Ground
from moorage.core.model.pod import Cause, Pod
from moorage.core.planning.actions.preempt import MOST_PLANS, decision_of
from moorage.core.planning.cache.changes import ANY_CHANGE
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.fair_share import FairShareVictims
from moorage.core.planning.preemption.search import find_victims
from moorage.core.planning.preemption.victims import Cost, RunningPod
from moorage.core.planning.quota.entitlement import Entitlement
from moorage.core.planning.quota.usage import VictimRank
from moorage.core.planning.result import Attempt, RetryOn, on

_CostOf = Callable[[Victim], Cost | None]


def run_plugin_action(plugin: str, action: Action, ctx: CycleContext, attempt: Attempt) -> Attempt:
    context = _ActionContext(ctx, attempt)
    with blame(plugin):
        outcome = action.run(context)
        if not (isinstance(outcome, Cause | None) or outcome in context.decisions):
            raise TypeError(f"an action must return what `evict` gave it, a Cause or None, not {outcome!r}")
    # A plugin's action may have read anything, so any change is worth a retry.
    retry = context.retry | on(ANY_CHANGE)
    return Attempt(cause=outcome, retry=retry) if isinstance(outcome, Cause) else Attempt(outcome, retry=retry)


class _ActionContext:
    """The planner's `ActionContext`, which has the docstrings."""

    def __init__(self, ctx: CycleContext, attempt: Attempt) -> None:
        self._ctx = ctx
        assignments = attempt.short_of_nodes or ctx.flavors.assignments(ctx.flavors.counts)
        self._assignment = next(iter(assignments), None)
        self.workload = ctx.pending.workload
        self.pods = list(ctx.request.pods())
        self.queue = ctx.cache.queues.info(ctx.queue_node)
        self.view = ctx.cache.queues.view
        self.over_quota = not attempt.short_of_nodes or ctx.limit_reached is not None
        self.decisions: list[ActionDecision] = []
        self.retry = RetryOn()
        ctx.cache.holds.apply_except(ctx.ignored_holds)

    def evict(self, cost: _CostOf) -> ActionDecision | None:
        ctx, assignment = self._ctx, self._assignment
        if assignment is None or not ctx.may_evict:
            return None
        quota, spared = assignment.quota or ctx.quota(ctx.request, ctx.ignored_holds), set[Hashable]()
        for _ in range(MOST_PLANS):
            victims = _ChosenVictims(ctx, cost, spared)
            plan = find_victims(ctx.cache, assignment.request, quota, victims, nodes=not assignment.scalable)
            self.retry |= RetryOn(at=victims.retry_at)
            if plan is None:
                break
            if not (unsafe := victims.unsafe_victims(plan.bindings)):
                decision = decision_of(ctx, plan, Ground.PREEMPTED, assignment.grants)
                assert not isinstance(decision, Reassign)
                self.decisions.append(decision)
                return decision
            spared |= unsafe
        return None


class _ChosenVictims(FairShareVictims):
    """The running pods to which a plugin gives a cost, but for those that could come back and evict the unit."""

    def __init__(self, ctx: CycleContext, cost: _CostOf, spared: Collection[Hashable]) -> None:
        super().__init__(ctx, ctx.plain_entitlement, across=True, with_own_victims=False, spared=spared)
        self._cost_of = cost

    def may_be_victim(self, pod: Pod) -> bool:
        return True

    def _is_entitled(self, entitlement: Entitlement) -> bool:
        return True

    def _ranked(self) -> Iterator[VictimRank]:
        return self._running_pods.of_every_queue()

    def _tier(self, running: RunningPod, extra: bool) -> int | None:
        outranks = running.queue_node is self._own_queue and running.gang.priority > self._entitlement.priority
        return None if (outranks and self._entitlement.within) or self._class_of(running) in self._spared else 0

    def _cost(self, victim: Victim) -> Cost | None:
        cost = self._cost_of(victim)
        return None if cost is None else tuple(map(float, cost))
