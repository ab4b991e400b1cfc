"""What each queue would start next, for the sharing policies that put queues in order by that.

It is the first of all the queue's units, whether or not that is parked. A new planner has parked none, and must put
the queues in the same order.
"""

from collections import Counter
from collections.abc import Iterable

from sortedcontainers import SortedDict

from moorage.core.model.gpus import total_cost
from moorage.core.model.resources import Resources
from moorage.core.model.workload import WHOLE, enclosing_sets
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import Rank, SchedulingUnit


class NextUp:
    """Keeps the units of those queues by rank, and tells `QueueOrder` what the first of each asks for.

    Attributes:
        queues: The units of each of those queues, but for those that could not start.
    """

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self.queues: dict[str, SortedDict[Rank, SchedulingUnit]] = {
            name: SortedDict()
            for name, queue_node in cache.quota_cache.tree.queue_nodes.items()
            if any(each.looks_ahead for each in queue_node.path)
        }
        self._firsts: dict[str, SchedulingUnit | None] = {}
        self._changed = set(self.queues)

    def update(self, units: Iterable[SchedulingUnit], *, gone: bool = False) -> None:
        """Take in units that are new, that have `gone`, or that may have become stuck or ceased to be."""
        for unit in units:
            if (ranked := self.queues.get(unit.subqueue)) is None:
                continue
            self._changed.add(unit.subqueue)
            if gone or unit.pending.obstacle or unit.members[0].pod.key in self._cache.state.stuck:
                ranked.pop(unit.rank, None)
            else:
                ranked[unit.rank] = unit

    def publish(self) -> None:
        while self._changed:
            ranked = self.queues[queue := self._changed.pop()]
            first = ranked.peekitem(0)[1] if ranked else None
            if first is None or first is not self._firsts.get(queue):
                self._firsts[queue] = first
                queue_node = self._cache.quota_cache.queue_node(queue)
                self._cache.queues.order.set_next(queue_node, _requests(first) if first else {})


def _requests(unit: SchedulingUnit) -> Resources:
    """Add up the first members that make up the unit's minimum, those of the innermost sets first."""
    missing, chosen = Counter(unit.pending.shortfall or {WHOLE: 1}), {}
    for innermost in (True, False):
        for member in unit.candidates:
            sets = enclosing_sets(member.membership) if member.membership else (WHOLE,)
            if member.pod.key not in chosen and any(missing[name] > 0 for name in (sets[:1] if innermost else sets)):
                missing.subtract(sets)
                chosen[member.pod.key] = member.pod
    return total_cost(chosen.values())
