"""The one quota calculator: what the limits of a queue, and of those above it, leave for one unit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import LARGEST_AMOUNT, Resources
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.messages import Shortage
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge

_Sums = Mapping[tuple[QueueNode, Account], int]


class Limit(NamedTuple):
    """The most of one account that a queue may use, together with those below it.

    It is the queue's own limit; or its guarantee, where it may not borrow; or for the root, the size of the cluster.
    """

    queue_node: QueueNode
    account: Account
    amount: int


class AvailableQuota:
    """The limits that bind one unit, and how much each leaves.

    `wanted` is a placement request for pods, which count in the pools that they land in. For a job that is to be
    admitted it is the amounts of its flavors. Three things count as used: what pods hold, terminating ones too; what
    holds have been promised; and the idle part of another queue's guarantee that is beyond its lending limit.

    The holds in `ignored` do not count, and the reservations in `reserved` do. In the accounts of `no_borrowing`, the
    queue's own guarantee binds as a limit. `kept` is what queues' limits must leave for the heads of other queues.
    `further` has limits for pods that bind beside the queues' own.
    """

    def __init__(
        self,
        quota_cache: QuotaCache,
        queue_node: QueueNode,
        wanted: PlacementRequest | Amounts,
        ignored: Iterable[str] = (),
        reserved: Iterable[str] = (),
        no_borrowing: Collection[Account] = (),
        kept: _Sums | None = None,
        further: Iterable[Limit] = (),
    ) -> None:
        self._quota_cache = quota_cache
        self._queue_node = queue_node
        # By account, the least and the most that it could take. They differ for a gang with more pods than it needs.
        self._least: Amounts
        self._most: Amounts
        if isinstance(wanted, PlacementRequest):
            self._request: PlacementRequest | None = wanted
            self.limits = [limit for limit in (*self._limits_in_pools(), *further) if limit.account[1] in wanted.most]
            self._least = {account: wanted.requests.get(account[1], 0) for _, account, _ in self.limits}
            self._most = {account: wanted.most[account[1]] for _, account, _ in self.limits}
        else:
            self._request, self._least, self._most = None, wanted, wanted
            self.limits = list(self._limits_in_flavors(no_borrowing))
        self._ignored = [charge for key in ignored for charge in quota_cache.hold_charges[key] if charge.columns]
        self._ignored_sums = self._sums(self._ignored)
        self._reserved_sums = kept or self._sums(charge for key in reserved for charge in quota_cache.hold_charges[key])

    def _limits_in_pools(self) -> Iterator[Limit]:
        for each in self._queue_node.limited:
            if each.parent:
                yield from (Limit(each, account, amount) for account, amount in sorted(each.queue.limit.items()))
            else:
                # The root is listed only if some queue has a lending limit. Its own limit is then the cluster.
                kept = (account for account in each.lending_limited_accounts if self._never_lent(each, account))
                yield from (Limit(each, account, self._quota_cache.capacity.total(account)) for account in kept)

    def _limits_in_flavors(self, no_borrowing: Collection[Account]) -> Iterator[Limit]:
        for each in self._queue_node.path:
            for account in sorted(self._least):
                if each is self._queue_node and account in no_borrowing:
                    yield Limit(each, account, each.guarantee.get(account, 0))
                elif account in each.queue.limit:
                    yield Limit(each, account, each.queue.limit[account])

    def left(self, without: Iterable[Pod] = ()) -> dict[Limit, int]:
        """Return what each limit leaves, or would leave if these pods had gone."""
        if not self.limits:
            return {}
        gone = [charge for pod in without if (charge := self._quota_cache.pod_charges.get(pod.key))]
        running_gone = self._sums(charge for charge in gone if "terminating" not in charge.columns)
        terminating_gone = self._sums(charge for charge in gone if "terminating" in charge.columns)

        def used(queue_node: QueueNode, account: Account, later: bool) -> int:
            """Return the usage now, with terminating pods, or `later`, with the holds that will replace those."""
            usage, key = queue_node.total, (queue_node, account)
            transient, less = (usage.promised, self._ignored_sums) if later else (usage.terminating, terminating_gone)
            running = usage.allocated.get(account, 0) - running_gone.get(key, 0)
            return running + transient.get(account, 0) - less.get(key, 0)

        def not_lent(queue_node: QueueNode, account: Account, later: bool) -> int:
            """Return how much other queues at or below this one keep idle."""
            below = sum([not_lent(child, account, later) for child in queue_node.lending_limited])
            kept = self._kept_by(queue_node, account)
            return max(below, kept - used(queue_node, account, later)) if kept else below

        def unused(queue_node: QueueNode, account: Account, later: bool) -> int:
            return queue_node.guarantee.get(account, 0) - used(queue_node, account, later)

        def left_at(limit: Limit, later: bool) -> int:
            queue_node, account, amount = limit
            free = amount - used(queue_node, account, later) - self._reserved_sums.get((queue_node, account), 0)
            if not (idle := not_lent(queue_node, account, later)):
                # A full cluster is for the nodes to refuse, so the root's limit binds only while something is kept.
                return free if queue_node.parent else LARGEST_AMOUNT
            # What is kept idle stands in a guarantee's way only as far as there are borrowers to evict instead.
            own = borrowed = 0
            for each in reversed(list(self._below(queue_node))):
                if each.parent and each.guarantee.get(account):
                    siblings = (other for other in each.parent.children.values() if other is not each)
                    borrowed += sum(max(-unused(other, account, later), 0) for other in siblings)
                    own = max(own, unused(each, account, later) - borrowed)
            return max(free - idle, min(free, own) if queue_node.parent else own) if own > 0 else free - idle

        return {limit: min(left_at(limit, False), left_at(limit, True)) for limit in self.limits}

    def left_if_idle(self) -> dict[Limit, int]:
        """Return what each limit would leave if nothing ran."""
        left = {limit: limit.amount - self._never_lent(limit.queue_node, limit.account) for limit in self.limits}
        for limit in self.limits:
            own = max((each.guarantee.get(limit.account, 0) for each in self._below(limit.queue_node)), default=0)
            left[limit] = max(left[limit], min(own, limit.amount) if limit.queue_node.parent else own)
        return left

    def left_for_new_nodes(self, own: Resources, *, stuck: bool) -> dict[Limit, int]:
        """Return what each queue's limit would leave if all other Unschedulable pods got new nodes.

        `own` is what the unit's own Unschedulable pods request. The stuck ones count only if it is `stuck` too.
        """
        left = {}
        for limit in filter(lambda limit: limit.queue_node.parent, self.limits):
            usage, account = limit.queue_node.total, limit.account
            asking = usage.unschedulable.get(account, 0) + stuck * usage.unschedulable_stuck.get(account, 0)
            left[limit] = limit.amount - usage.allocated.get(account, 0) - max(asking - own.get(account[1], 0), 0)
        return left

    def exceeded(self, left: Mapping[Limit, int], region: Region | None = None) -> Limit | None:
        """Return a limit that the unit would break in these pools; by default, in those that it cannot avoid."""
        short = [limit for limit, amount in left.items() if self._least[limit.account] > max(amount, 0)]
        if short and self._request:
            region = region or self._quota_cache.capacity.sure_region_of_all(self._request.samples())
            short = [limit for limit in short if limit.account[0] in region]
        return short[0] if short else None

    def tight(self, left: Mapping[Limit, int]) -> list[Limit]:
        """List the limits that would not let all of the unit's pods start."""
        return [limit for limit, amount in left.items() if amount < self._most[limit.account]]

    def shortage(self, limit: Limit, left: Mapping[Limit, int]) -> Shortage:
        return Shortage(limit.queue_node.name, limit.account, limit.amount, left[limit], self._least[limit.account])

    def borrows(self) -> bool:
        """Say whether these flavors would take the queue beyond its guarantee."""
        own, usage = self._queue_node, self._queue_node.total.usage()
        return any(
            usage.get(account, 0) - self._ignored_sums.get((own, account), 0) + amount > own.guarantee.get(account, 0)
            for account, amount in self._least.items()
        )

    def node_filter(
        self, left: Mapping[Limit, int], without: Collection[Pod] = (), *, growing_pools: bool = True
    ) -> QuotaFilter | None:
        """Return a filter for the limits that depend on where the pods go, or on which of them start, if any do."""
        if (request := self._request) is None:
            return None
        caps = [(limit.account, amount) for limit, amount in left.items()]
        if growing_pools:
            caps += self._left_of_growing_pools(request, without)
        tightest: dict[Account, int] = {}
        for (pool, resource), amount in caps:
            settled = pool == CLUSTER and (len(request.pod_classes) == 1 or request.requests == request.most)
            if not settled and amount < request.most[resource]:
                tightest[pool, resource] = min(max(amount, 0), tightest.get((pool, resource), request.most[resource]))
        return QuotaFilter(tightest, self._quota_cache.capacity) if tightest else None

    def _left_of_growing_pools(
        self, request: PlacementRequest, without: Collection[Pod]
    ) -> Iterator[tuple[Account, int]]:
        """Yield what each pool that is growing has left, with its holds counted.

        Its nodes come one at a time, and the first must not go to other work than that which the pool grows for.
        """
        cache = self._quota_cache
        for pool in (pool for pool in cache.capacity.scalable if pool.name in cache.growing_pools):
            gone = filter(None, (cache.pod_charges.get(pod.key) for pod in without if not pod.terminating))
            freed = [charge for charge in (*self._ignored, *gone) if pool.name in charge.pools]
            for resource, most in (pool.maximum or {}).items():
                if resource in request.most:
                    size = max(most, cache.capacity.offered.get(account := (pool.name, resource), 0))
                    taken = cache.taken_of(account) - sum(each.requests.get(resource, 0) for each in freed)
                    yield account, size - taken

    def counts_against(self, charges: Iterable[Charge], limits: Iterable[Limit]) -> bool:
        """Say whether any of these charges counts against any of these limits."""
        sums = self._sums(charges)
        return any((limit.queue_node, limit.account) in sums for limit in limits)

    def _below(self, ancestor: QueueNode) -> Iterator[QueueNode]:
        """Yield the queues between the unit and this one whose guarantees outweigh others' lending limits.

        Kueue's lending limits bind whatever the guarantees, so for a job that wants admission there are none.
        """
        return takewhile(lambda each: each is not ancestor, self._queue_node.path if self._request else ())

    def _kept_by(self, queue_node: QueueNode, account: Account) -> int:
        """Return how much of its guarantee a queue does not lend to this unit's."""
        lending = queue_node.queue.lending.get(account)
        if lending is None or (self._request and queue_node.problem) or queue_node in self._queue_node.path:
            return 0
        return queue_node.guarantee.get(account, 0) - lending

    def _never_lent(self, queue_node: QueueNode, account: Account) -> int:
        """Return how much the lending limits at or below a queue keep from this unit, if nothing runs there."""
        below = sum(self._never_lent(child, account) for child in queue_node.lending_limited)
        return max(self._kept_by(queue_node, account), below)

    def _sums(self, charges: Iterable[Charge]) -> _Sums:
        """Add up the charges in the accounts that the unit wants, for each queue that they count in."""
        sums: dict[tuple[QueueNode, Account], int] = defaultdict(int)
        if not self._least:
            return sums
        for charge in charges:
            path = self._quota_cache.queue_node(charge.queue).counted_in
            for account in self._least:
                if amount := charge.amount_in(account):
                    for each in path:
                        sums[each, account] += amount
        return sums
