"""How far up its tree of cohorts a queue must reach for the quota of flavors. The nearer, the better its claim."""

from collections.abc import Iterable, Mapping

from moorage.core.model.queue import Account, Amounts
from moorage.core.model.resources import accrue
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge


class TreeUsage:
    """The usage of a tree's queues after some changes, as Kueue counts it.

    What a lending limit keeps idle is of no use to the cohort above, so it counts as used there.
    """

    def __init__(self) -> None:
        self._change: dict[QueueNode, dict[Account, int]] = {}
        self._usage: dict[QueueNode, Amounts] = {}

    def add(self, queue_node: QueueNode, amounts: Amounts, times: int = 1) -> "TreeUsage":
        """Add these amounts (1) to a queue and those above it, or take them away (-1)."""
        for each in queue_node.path:
            accrue(self._change.setdefault(each, {}), amounts, times)
            self._usage.pop(each, None)
        return self

    def without(self, queue_node: QueueNode, charges: Iterable[Charge]) -> "TreeUsage":
        for charge in charges:
            self.add(queue_node, dict(charge.in_flavors), -1)
        return self

    def of(self, queue_node: QueueNode) -> Amounts:
        if queue_node not in self._usage:
            usage = self._actual(queue_node)
            for child in queue_node.lending_limited:
                accrue(usage, self._kept_idle(child), 1)
            self._usage[queue_node] = usage
        return self._usage[queue_node]

    def borrows(self, queue_node: QueueNode, accounts: Iterable[Account]) -> bool:
        """Say whether the queue is beyond its guarantee in any of these accounts."""
        usage, guarantee = self.of(queue_node), queue_node.guarantee
        return any(usage.get(account, 0) > guarantee.get(account, 0) for account in accounts)

    def level(self, queue_node: QueueNode, accounts: Iterable[Account]) -> int:
        """Return the height of the lowest cohort whose guarantee covers the queue's usage, or 0 if its own does."""
        *below, top = queue_node.path
        covering = (next((each for each in below if not self.borrows(each, [account])), top) for account in accounts)
        return max((each.height for each in covering), default=0)

    def _actual(self, queue_node: QueueNode) -> dict[Account, int]:
        usage = dict(queue_node.total.usage())
        accrue(usage, self._change.get(queue_node, {}), 1)
        return usage

    def _kept_idle(self, queue_node: QueueNode) -> Mapping[Account, int]:
        counted = dict(self.of(queue_node))
        for account, lending in queue_node.queue.lending.items():
            counted[account] = max(counted.get(account, 0), queue_node.guarantee.get(account, 0) - lending)
        accrue(counted, self._actual(queue_node), -1)
        return counted


def branch_towards(queue_node: QueueNode, other: QueueNode) -> QueueNode:
    """Return the queue's highest ancestor that is not above the other too, or else the queue itself."""
    return next((each for each in reversed(queue_node.path) if each not in other.path), queue_node)
