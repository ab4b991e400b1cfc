"""What the limits of a queue, and of those above it, leave of the flavors that a job asks for."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts
from moorage.core.planning.quota.available import Limit
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge


class Allowance:
    """The part of another queue's guarantee that it does not lend counts as used, whether or not it is."""

    def __init__(
        self,
        quota_cache: QuotaCache,
        queue_node: QueueNode,
        wanted: Amounts,
        hold: str | None,
        unborrowed: QueueNode | None = None,
    ) -> None:
        """It need not respect its own `hold`. The guarantee of `unborrowed` binds it as a limit."""
        self._quota_cache = quota_cache
        self._queue_node = queue_node
        self._wanted = wanted
        self._unpromised = self._sums(entry for entry in (quota_cache.held[hold] if hold else ()) if entry.columns)
        self._unborrowed = unborrowed
        self.limits = [
            Limit(each, account)
            for each in queue_node.path
            for account in sorted(wanted)
            if account in each.queue.limit or each is unborrowed
        ]

    def left(self, without: Iterable[Pod] = ()) -> dict[Limit, int]:
        gone = [entry for pod in without if (entry := self._quota_cache.pods.get(pod.key))]
        staying = self._sums(entry for entry in gone if "leaving" not in entry.columns)
        leaving = self._sums(entry for entry in gone if "leaving" in entry.columns)

        def used(queue_node: QueueNode, account: Account, later: bool) -> int:
            """A hold may count on a terminating pod's quota, so the two never cost it at the same time."""
            usage, key = queue_node.total, (queue_node, account)
            passing, less = (usage.promised, self._unpromised) if later else (usage.leaving, leaving)
            return usage.allocated.get(account, 0) - staying.get(key, 0) + passing.get(account, 0) - less.get(key, 0)

        def unlent(queue_node: QueueNode, account: Account, later: bool) -> int:
            """Return what is kept idle at or below the book, for others than the asker."""
            below = sum(unlent(child, account, later) for child in queue_node.lenders)
            if account not in queue_node.queue.lending or queue_node in self._queue_node.path:
                return below
            return max(
                below,
                queue_node.guarantee.get(account, 0)
                - queue_node.queue.lending[account]
                - used(queue_node, account, later),
            )

        return {
            limit: self.most(limit) - max(used(*limit, later) + unlent(*limit, later) for later in (False, True))
            for limit in self.limits
        }

    def unused(self) -> dict[Limit, int]:
        """Return what each limit would leave if nothing ran."""

        def kept(queue_node: QueueNode, account: Account) -> int:
            lent = None if queue_node in self._queue_node.path else queue_node.queue.lending.get(account)
            own = 0 if lent is None else queue_node.guarantee.get(account, 0) - lent
            return max(own, sum(kept(child, account) for child in queue_node.lenders))

        return {limit: self.most(limit) - kept(*limit) for limit in self.limits}

    def exceeded(self, left: Mapping[Limit, int]) -> Limit | None:
        return next(iter(self.tight(left)), None)

    def tight(self, left: Mapping[Limit, int]) -> list[Limit]:
        return [limit for limit, amount in left.items() if self._wanted[limit.account] > amount]

    def borrows(self) -> bool:
        usage, guarantee = self._queue_node.total.usage(), self._queue_node.guarantee
        return any(
            usage.get(account, 0) - self._unpromised.get((self._queue_node, account), 0) + amount
            > guarantee.get(account, 0)
            for account, amount in self._wanted.items()
        )

    def quota_filter(self, left: Mapping[Limit, int], without: Collection[Pod] = ()) -> None:
        """Flavors are assigned beforehand, so no limit depends on where the pods go."""

    def eases(self, pod: Pod, limits: Iterable[Limit]) -> bool:
        entry = self._quota_cache.pods.get(pod.key)
        return entry is not None and not self._sums([entry]).keys().isdisjoint(limits)

    def most(self, limit: Limit) -> int:
        return (
            limit.queue_node.guarantee.get(limit.account, 0) if limit.queue_node is self._unborrowed else limit.amount
        )

    def _sums(self, entries: Iterable[Charge]) -> dict[tuple[QueueNode, Account], int]:
        sums: dict[tuple[QueueNode, Account], int] = defaultdict(int)
        for entry in entries:
            for queue_node in self._quota_cache.queue_node(entry.queue).path:
                for account, amount in entry.charges:
                    sums[queue_node, account] += amount
        return sums
