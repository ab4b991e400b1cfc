"""The orders in which those who share a queue take turns.

- With `FairByUser`, of equal priorities the user who holds the least goes next, and then whose last start is oldest.
- With `by_past_usage`, the tenant that has used the least goes next, whatever the priorities.

Both change with every start, so they are no part of a unit's rank. Each taker's units are only kept together, and the
first of each are compared when a unit is picked.
"""

from collections.abc import Iterator

from sortedcontainers import SortedDict

from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, PendingWorkload, Rank, SchedulingUnit


class Turns:
    """Ranks workloads with their takers' usage."""

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._keys: dict[tuple[str, str], tuple[float, float, int]] = {}

    def forget(self) -> None:
        self._keys.clear()

    def apply_in(self, subqueue: str) -> bool:
        return subqueue != URGENT and self._cache.quota_cache.queue_node(subqueue).queue.has_turns

    def rank_of(self, pending: PendingWorkload) -> Rank:
        past, share, last_start = 0.0, 0.0, 0
        if pending.taker is not None:
            if (key := (pending.workload.queue, pending.taker)) not in self._keys:
                self._keys[key] = self._key(*key)
            past, share, last_start = self._keys[key]
        is_whole, *keys = pending.order_keys
        return is_whole, past, *keys, share, last_start, *pending.rank[len(keys) + 1 :]

    def rank_of_unit(self, unit: SchedulingUnit) -> Rank:
        return self.rank_of(unit.pending), unit.rank

    def _key(self, queue: str, taker: str) -> tuple[float, float, int]:
        quota_cache = self._cache.quota_cache
        if (queue_node := quota_cache.queue_node(queue)).queue.by_past_usage:
            return self._cache.queues.tenants.score(taker), 0.0, 0
        held = queue_node.total.of_user.get(taker)
        share = dominant_resource(held, quota_cache.capacity)[0] if held else 0.0
        return 0.0, share, self._cache.state.user_turns.get(taker, 0)


def first_of_each_taker(units: "SortedDict[Rank, SchedulingUnit]") -> Iterator[SchedulingUnit]:
    """Yield the first unit of each user or tenant. The units are by `position`."""
    at = 0
    while at < len(units):
        yield (unit := units.peekitem(at)[1])
        at = units.bisect_left((f"{unit.pending.taker}\0",))
