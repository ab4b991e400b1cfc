"""Which of a cohort's queues admits its next job first, by Kueue's rules.

Without fair sharing, the job that borrows from the nearest cohort goes first. With it, queues are compared where their
paths part: one that would not borrow goes first, and then the one whose share would be lowest with its job. Ties go by
rank, which is priority and then age.

All that depends on the flavors that a job gets, so it is known only after the job's cycle. The scheduling queue's pick
is therefore compared with the next jobs of those other queues that could still beat it.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from moorage.core.events import Admit, Decision, Evict, Held
from moorage.core.model.queue import Amounts
from moorage.core.planning.context import CycleContext
from moorage.core.planning.flavors import FlavorAssigner
from moorage.core.planning.queue.scheduling_queue import SchedulingQueue
from moorage.core.planning.quota.borrowing import TreeUsage, branch_towards
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.unit import SchedulingUnit

# Each job that is compared costs a cycle, so only the likeliest few are.
_MOST_COMPARED = 4

_Key = tuple[Any, ...]


class _Entrant(NamedTuple):
    """A job that could start or preempt now, the quota that it would take, and its tree's usage with that."""

    ctx: CycleContext
    decision: Decision
    amounts: Amounts
    usage: TreeUsage


class CohortTurns:
    """One comparison, valid for one state.

    Attributes:
        _attempt: Runs a unit's cycle, and parks it if there is nothing to decide.
    """

    def __init__(
        self,
        ctx: CycleContext,
        queue: SchedulingQueue,
        attempt: Callable[[SchedulingUnit], tuple[CycleContext, Decision | None]],
    ) -> None:
        self._ctx = ctx
        self._queue = queue
        self._attempt = attempt
        self._queues = ctx.cache.queues
        self._top = ctx.queue_node.path[-1]
        self._is_fair = bool(self._top.queue.admission and self._top.queue.admission.order)
        self._present = TreeUsage()

    def first(self, decision: Decision, *, out_of_turn: bool) -> Decision:
        """Return the decision that goes first: this one, or that of another queue.

        Unless it is `out_of_turn`, its job has the best rank, and the caller has found none that need not borrow.
        """
        if (own := _entrant(self._ctx, decision)) is None:
            return decision
        if not (self._is_fair or out_of_turn or own.usage.level(self._ctx.queue_node, own.amounts) > 1):
            return decision
        entrants, rivals = [own], self._queue.active_below(self._top)
        heap = [item for each in rivals if each is not self._ctx.queue_node for item in self._next_of(each)]
        heapq.heapify(heap)
        while heap and len(entrants) < _MOST_COMPARED:
            *_, queue_node, unit = heapq.heappop(heap)
            if any(self._surely_beats(each, queue_node, unit) for each in entrants):
                continue
            ctx, found = self._attempt(unit)
            if found is None:
                for item in self._next_of(queue_node):
                    heapq.heappush(heap, item)
            elif entrant := _entrant(ctx, found):
                entrants.append(entrant)
            elif not isinstance(found, Held):
                # The unit stays active, and hides those behind it, until it has been told why it waits.
                return found
        return self._winner(entrants, 1).decision

    def _next_of(self, queue_node: QueueNode) -> list[_Key]:
        """List the queue's next unit, if any, as an item of the heap. Parked units have no bearing on that order."""
        if (unit := self._queue.first_in(queue_node.name)) is None:
            return []
        if self._is_fair:
            promise: _Key = tuple(self._queues.order.key_of(each) for each in reversed(queue_node.path[:-1]))
        else:
            promise = self._at_best(queue_node, queue_node)
        return [(promise, unit.rank, queue_node, unit)]

    def _surely_beats(self, entrant: _Entrant, queue_node: QueueNode, unit: SchedulingUnit) -> bool:
        return self._key(entrant, queue_node) < (*self._at_best(queue_node, entrant.ctx.queue_node), unit.rank)

    def _at_best(self, queue_node: QueueNode, other: QueueNode) -> _Key:
        """Return a key that no job of the queue could beat, as compared with those of the other."""
        if self._is_fair:
            return False, self._queues.order.key_of(branch_towards(queue_node, other))
        for each in queue_node.path[:-1]:
            usage = self._present.of(each)
            if any(usage.get(account, 0) < amount for account, amount in each.guarantee.items()):
                return (each.height,)
        return (self._top.height,)

    def _key(self, entrant: _Entrant, other: QueueNode) -> _Key:
        ctx, _, amounts, usage = entrant
        if not self._is_fair:
            return usage.level(ctx.queue_node, amounts), ctx.unit.rank
        branch = branch_towards(ctx.queue_node, other)
        return usage.borrows(branch, amounts), self._queues.order.key_with(branch, usage.of(branch)), ctx.unit.rank

    def _winner(self, entrants: Sequence[_Entrant], depth: int) -> _Entrant:
        """Compare the winners of the branches below one cohort, which is `depth` levels from the top."""
        if len(entrants) == 1:
            return entrants[0]
        branches: dict[QueueNode, list[_Entrant]] = {}
        for each in entrants:
            branches.setdefault(each.ctx.queue_node.path[-1 - depth], []).append(each)
        return reduce(self._better, (self._winner(each, depth + 1) for each in branches.values()))

    def _better(self, one: _Entrant, other: _Entrant) -> _Entrant:
        return one if self._key(one, other.ctx.queue_node) < self._key(other, one.ctx.queue_node) else other


def _entrant(ctx: CycleContext, decision: Decision) -> _Entrant | None:
    hold = decision.hold if isinstance(decision, Evict | Held) else None
    grants = decision.grants if isinstance(decision, Admit) else hold.grants if hold else ()
    if not (grants and isinstance(ctx.flavors, FlavorAssigner)):
        return None
    amounts = ctx.flavors.amounts(grants)
    return _Entrant(ctx, decision, amounts, ctx.flavors.usage_with(amounts))
