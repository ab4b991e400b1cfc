"""The order `FairByUser`: the user who holds the least goes next and, of equals, whose last start is longest ago.

That changes with every bind, so it is no part of a unit's rank. The rank only keeps each user's units together, and the
users are compared when a unit is picked.
"""

from collections.abc import Iterator

from sortedcontainers import SortedDict

from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import URGENT, PendingWorkload, Rank, SchedulingUnit

# The position of the user in a workload's rank.
_USER = -5


class UserTurns:
    """Ranks workloads with their users' present usage in place of the users' names."""

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._keys: dict[tuple[str, str], tuple[float, int]] = {}

    def forget(self) -> None:
        self._keys.clear()

    def apply_in(self, subqueue: str) -> bool:
        quota_cache = self._cache.quota_cache
        return (
            quota_cache.tree.counts_users
            and subqueue != URGENT
            and quota_cache.queue_node(subqueue).queue.order == "FairByUser"
        )

    def rank_of(self, pending: PendingWorkload) -> Rank:
        queue, user = pending.workload.queue, pending.workload.user
        if (queue, user) not in self._keys:
            self._keys[queue, user] = self._key(queue, user) if self.apply_in(queue) else (0.0, 0)
        return *pending.rank[:_USER], *self._keys[queue, user], *pending.rank[_USER + 1 :]

    def rank_of_unit(self, unit: SchedulingUnit) -> Rank:
        return self.rank_of(unit.pending), unit.rank

    def _key(self, queue: str, user: str) -> tuple[float, int]:
        quota_cache = self._cache.quota_cache
        held = quota_cache.queue_node(queue).total.of_user.get(user)
        return dominant_resource(held, quota_cache.capacity)[0] if held else 0.0, self._cache.state.user_turns.get(
            user, 0
        )


def first_of_each_user(units: "SortedDict[Rank, SchedulingUnit]") -> Iterator[SchedulingUnit]:
    """Yield the first unit of each user who has one of the highest priority."""
    at, best = 0, units.peekitem(0)[1].pending.rank[:_USER]
    while at < len(units) and (rank := (unit := units.peekitem(at)[1]).pending.rank)[:_USER] == best:
        yield unit
        at = units.bisect_left((*best, f"{rank[_USER]}\0"))
