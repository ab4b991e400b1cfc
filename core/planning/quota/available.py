"""What a queue's limits, and those above it, leave for one ask."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, Account, charges, spoken
from moorage.core.model.resources import Resources, accrue
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge


class Limit(NamedTuple):
    queue_node: QueueNode
    account: Account

    @property
    def amount(self) -> int:
        return self.queue_node.queue.limit[self.account]

    def __str__(self) -> str:
        return f"queue {self.queue_node.name} is limited to {spoken(self.account, self.amount)}"


class AvailableQuota:
    """A terminating pod keeps its quota until it has gone, and a hold may count on it without being charged twice."""

    def __init__(
        self,
        quota_cache: QuotaCache,
        queue_node: QueueNode,
        request: PlacementRequest,
        ignored: Iterable[str] = (),
        reserved: Iterable[str] = (),
    ) -> None:
        """`ignored` names holds that it need not respect, and `reserved` the reservations that it must."""
        self._quota_cache = quota_cache
        self._ask = request
        self.limits = [
            Limit(each, account)
            for each in queue_node.limited
            for account in sorted(each.queue.limit)
            if account[1] in request.most
        ]
        self._ignored = [entry for key in ignored for entry in quota_cache.held[key] if entry.columns]
        self._unpromised = self._sums(self._ignored)
        self._reserved = self._sums(entry for key in reserved for entry in quota_cache.held[key])

    def left(self, without: Iterable[Pod] = ()) -> dict[Limit, int]:
        """Return what each limit would leave if these pods had gone."""
        gone = [entry for pod in without if (entry := self._quota_cache.pods.get(pod.key))] if self.limits else []
        staying = self._sums(entry for entry in gone if "leaving" not in entry.columns)
        leaving = self._sums(entry for entry in gone if "leaving" in entry.columns)
        left = {}
        for limit in self.limits:
            usage, account = limit.queue_node.total, limit.account
            passing = max(
                usage.leaving.get(account, 0) - leaving.get(limit, 0),
                usage.promised.get(account, 0) - self._unpromised.get(limit, 0),
            )
            held = usage.allocated.get(account, 0) - staying.get(limit, 0) + passing + self._reserved.get(limit, 0)
            left[limit] = limit.amount - held
        return left

    def unused(self) -> dict[Limit, int]:
        return {limit: limit.amount for limit in self.limits}

    def left_by_marks(self, own: Resources, *, stuck: bool) -> dict[Limit, int]:
        """Return what would be left if the other pods that ask for more nodes got them."""
        left = {}
        for limit in self.limits:
            usage, account = limit.queue_node.total, limit.account
            marked = usage.marked.get(account, 0) + stuck * usage.marked_stuck.get(account, 0)
            others = max(marked - own.get(account[1], 0), 0)
            left[limit] = limit.amount - usage.allocated.get(account, 0) - others
        return left

    def exceeded(self, left: Mapping[Limit, int], region: Region | None = None) -> Limit | None:
        """Return a limit that the ask would break in these pools; by default, in those that it cannot avoid."""
        if not left:
            return None
        region = region or self._quota_cache.capacity.confining_all(batch.pods[0] for batch in self._ask.batches)
        requests = self._ask.requests
        short = (limit for limit, amount in left.items() if requests.get(limit.account[1], 0) > max(amount, 0))
        return next((limit for limit in short if limit.account[0] in region), None)

    def tight(self, left: Mapping[Limit, int]) -> list[Limit]:
        """List the limits that would not let all of the ask's members start."""
        return [limit for limit, amount in left.items() if amount < self._ask.most[limit.account[1]]]

    def quota_filter(
        self, left: Mapping[Limit, int], without: Collection[Pod] = (), *, of_pools: bool = True
    ) -> QuotaFilter | None:
        """Return None where `exceeded` has said all that there is to say."""
        request, tightest = self._ask, dict[Account, int]()
        caps = [(limit.account, amount) for limit, amount in left.items()]
        for (pool, resource), amount in (*caps, *self._left_of_growing_pools(without)) if of_pools else caps:
            settled = pool == CLUSTER and (len(request.batches) == 1 or request.requests == request.most)
            if not settled and amount < request.most[resource]:
                tightest[pool, resource] = min(max(amount, 0), tightest.get((pool, resource), request.most[resource]))
        return QuotaFilter(tightest, self._quota_cache.capacity) if tightest else None

    def _left_of_growing_pools(self, without: Collection[Pod]) -> Iterator[tuple[Account, int]]:
        """Nodes come one at a time, and the first must not go to work that the pool has no room to admit."""
        for pool in self._quota_cache.capacity.scalable:
            for resource, most in (pool.maximum or {}).items() if pool.name in self._quota_cache.growing else ():
                if resource in self._ask.most:
                    gone = filter(None, (self._quota_cache.pods.get(pod.key) for pod in without if not pod.terminating))
                    entries = (entry for entry in (*self._ignored, *gone) if pool.name in entry.pools)
                    own = sum(entry.requests.get(resource, 0) for entry in entries)
                    size = max(most, self._quota_cache.capacity.offered.get((pool.name, resource), 0))
                    yield (pool.name, resource), size - self._quota_cache.taken_of((pool.name, resource)) + own

    def eases(self, pod: Pod, limits: Iterable[Limit]) -> bool:
        """Say whether the pod's going would free some of these."""
        return pod.key in self._quota_cache.pods and self.counts([self._quota_cache.pods[pod.key]], limits)

    def counts(self, entries: Iterable[Charge], against: Iterable[Limit]) -> bool:
        return not self._sums(entries).keys().isdisjoint(against)

    def _sums(self, entries: Iterable[Charge]) -> dict[Limit, int]:
        sums: dict[Limit, int] = {}
        for entry in entries if self.limits else ():
            path, amounts = self._quota_cache.queue_node(entry.queue).path, charges(entry.requests, entry.pools)
            accrue(sums, {limit: amounts.get(limit.account, 0) for limit in self.limits if limit.queue_node in path}, 1)
        return sums
