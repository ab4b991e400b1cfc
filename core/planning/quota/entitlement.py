"""What an ask is entitled to at others' expense."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from moorage.core.framework.queueing import Claim
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.quota.queues import Queues
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge, Footprint

# What is to be added to each queue's usage.
Change = Mapping[QueueNode, Amounts]


class Entitlement:
    """Two queues are compared where their paths part. It is good for one state."""

    def __init__(
        self, queues: Queues, queue_node: QueueNode, priority: int, requests: Resources, change: Change
    ) -> None:
        self._queues = queues
        self.queue_node = queue_node
        self.priority = priority
        self.requests = requests
        self._change = change
        self._claims: dict[tuple[QueueNode, Region], Claim] = {}
        preemption = queue_node.preemption[1] if queue_node.preemption else None
        self.within = bool(preemption and preemption.within)
        self.across = bool(preemption and preemption.across and queues.several)

    def claim(self, queue_node: QueueNode, region: Region) -> Claim:
        """Return the claim of a queue on its path, with the ask in these pools."""
        if (queue_node, region) not in self._claims:
            self._claims[queue_node, region] = self._queues.claim(
                queue_node, self._after(queue_node, region), asking=True
            )
        return self._claims[queue_node, region]

    def takes_from_a_sibling(self, queue_node: QueueNode, region: Region) -> bool:
        """Say whether it would go beyond its share while another of its parent's children waits below theirs."""
        assert queue_node.parent is not None
        after = self._after(queue_node, region)
        if self._queues.claim(queue_node, after, asking=False) is not Claim.BORROWED:
            return False
        siblings = (
            each for each in queue_node.parent.children.values() if each is not queue_node and each.total.pending
        )
        shares = ((each, account, self._queues.shares.of(each, account)) for each in siblings for account in after)
        return any(
            share and account[1] != "pods" and each.total.usage().get(account, 0) < share.least
            for each, account, share in shares
        )

    def _after(self, queue_node: QueueNode, region: Region) -> Amounts:
        usage, change, asked = (
            queue_node.total.usage(),
            self._change.get(queue_node, {}),
            charges(self.requests, region),
        )
        return {key: usage.get(key, 0) + change.get(key, 0) + amount for key, amount in asked.items()}

    def borrows(self, region: Region) -> bool:
        return any(self.claim(queue_node, region) is Claim.BORROWED for queue_node in self.queue_node.path)

    def could_reclaim(self, sure_of: Region) -> bool:
        """Say from its own queue's figures whether anybody's claim could be worse."""
        if not self.across:
            return False
        regions = (region for region in self._queues.quota_cache.capacity.regions if set(sure_of) <= set(region))
        claim = max((self.claim(self.queue_node, region) for region in regions), default=Claim.BORROWED)
        scarce = not self._queues.shares.scarce.keys().isdisjoint(self.requests)
        guaranteed_above = any(queue_node.guarantee for queue_node in self.queue_node.path[1:])
        return claim > Claim.FAIR or (claim is Claim.FAIR and (scarce or guaranteed_above))

    def over(self, other: QueueNode, region: Region) -> Claim:
        """Return the claim that it can make against another queue."""
        if other.isolated_root is not self.queue_node.isolated_root:
            return Claim.BORROWED
        claims = [self.claim(queue_node, region) for queue_node in self.queue_node.path if queue_node not in other.path]
        return claims[-1] if claims and Claim.BORROWED not in claims else Claim.BORROWED

    def against(self, other: QueueNode, footprint: Footprint, change: Change) -> Claim | None:
        """Return another queue's claim to a pod after this change, if it is worse than this one's."""
        best, theirs = self.over(other, footprint.region), Claim.BORROWED
        if best is Claim.BORROWED:
            return None
        # It must have no right to the pod as a whole, nor to the part of it that is wanted here.
        parts = {footprint.resources, footprint.resources.intersection(self.requests)}
        queue_nodes = [queue_node for queue_node in other.path if queue_node not in self.queue_node.path]
        above = queue_nodes[-1].parent if queue_nodes else None
        for queue_node in queue_nodes[-1:] if above and above.sharing and above.sharing[1].conclusive else queue_nodes:
            usage, changed = queue_node.total.usage(), change.get(queue_node, {})
            for resources in parts:
                accounts = [(pool, resource) for pool in footprint.region for resource in sorted(resources)]
                used = {account: usage.get(account, 0) + changed.get(account, 0) for account in accounts}
                theirs = max(theirs, self._queues.claim(queue_node, used, asking=False))
                if theirs >= best:
                    return None
        return theirs

    def outranks(self, held: list[Charge]) -> bool:
        """Say whether it could evict another queue's holder, were that running."""
        other = self._queues.quota_cache.queue_node(held[0].queue)
        reserved = change_of(self._queues, (entry for entry in held if not entry.columns), 1)
        footprints = {Footprint(entry.pools, frozenset(entry.requests)) for entry in held}
        return all(self.against(other, each, reserved) is not None for each in footprints)

    def yields_to(self, other: QueueNode, requests: Resources, region: Region) -> bool:
        """Say whether its claim is too weak against a starved workload of this size.

        One that is larger than its queue's share could never run within that, so it gives way only to a guarantee.
        """
        if self.over(other, region) > Claim.FAIR:
            return False
        theirs = (queue_node for queue_node in other.path if queue_node not in self.queue_node.path)
        return any(
            self._queues.claim(queue_node, charges(requests, region), asking=False) is Claim.BORROWED
            for queue_node in theirs
        )


def change_of(queues: Queues, entries: Iterable[Charge], times: int) -> dict[QueueNode, dict[Account, int]]:
    change: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
    for entry in entries:
        for queue_node in queues.quota_cache.queue_node(entry.queue).path:
            accrue(change[queue_node], charges(entry.requests, entry.pools), times)
    return change
