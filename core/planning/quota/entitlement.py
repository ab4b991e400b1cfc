"""Whether a unit may reclaim from another queue, by comparing the two queues' claims."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise, takewhile

from moorage.core.framework.queueing import Claim
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.workload import WHOLE, MemberPhase
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.quota.queues import Queues
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Charge, Footprint

# What is to be added to each queue's usage.
Change = Mapping[QueueNode, Amounts]


class Entitlement:
    """One unit's claim against other queues. It is valid for one state.

    A `Claim` says how well a queue is entitled to some usage: as borrowed, within its fair share, or guaranteed. Two
    queues are compared just below the ancestor that they have in common.

    Attributes:
        within, across: Its queue's policy lets it evict lower priorities of the same queue, and work of other queues.
        by_guarantee: A guarantee counts even where a queue above it has none left, because a sibling has borrowed that.
        _change: What is added to each queue's usage before it is judged.
    """

    def __init__(
        self,
        queues: Queues,
        queue_node: QueueNode,
        priority: int,
        requests: Resources,
        change: Change,
        *,
        by_guarantee: bool = False,
    ) -> None:
        self.by_guarantee = by_guarantee
        self._queues = queues
        self.queue_node = queue_node
        self.priority = priority
        self.requests = requests
        self._change = change
        self._claims: dict[tuple[QueueNode, Region], Claim] = {}
        self.within = queue_node.preempts_within
        self.across = bool(queue_node.preemption and queue_node.preemption[1].across and queues.several_in_use)

    def claim(self, queue_node: QueueNode, region: Region) -> Claim:
        """Return the claim of a queue on its path, if the unit ran in these pools."""
        if (key := (queue_node, region)) not in self._claims:
            self._claims[key] = self._queues.claim(queue_node, self._usage_after(queue_node, region), asking=True)
        return self._claims[key]

    def takes_from_a_sibling(self, queue_node: QueueNode, region: Region) -> bool:
        """Say whether it would go beyond its share while another of its parent's children waits below theirs.

        Two that are both below their shares, and could only start by going beyond them, do not hold each other back.
        """
        assert queue_node.parent is not None
        after = self._usage_after(queue_node, region)
        if self._queues.claim(queue_node, after, asking=False) is not Claim.BORROWED:
            return False
        children = queue_node.parent.children.values()
        siblings = (each for each in children if each is not queue_node and each.total.pending)
        owed = ((each, room) for each in siblings if max((room := self._room(each, after)).values(), default=0) > 0)
        has_share = min(self._room(queue_node, after).values(), default=0) <= 0
        return any(has_share or not each.total.running or self._could_use(each, room) for each, room in owed)

    def most_within_share(self, queue_node: QueueNode, region: Region) -> Amounts:
        """Return the queue's share of each scarce account that the unit needs, or its usage where that is more."""
        usage, room = queue_node.total.usage(), self._room(queue_node, charges(self.requests, region))
        return {account: usage.get(account, 0) + max(left, 0) for account, left in room.items()}

    def _room(self, queue_node: QueueNode, accounts: Iterable[Account]) -> dict[Account, int]:
        """Return how far a queue is below its share, in those of the accounts that are scarce."""
        shares = ((each, self._queues.shares.of(queue_node, each)) for each in accounts if each[1] != "pods")
        usage = queue_node.total.usage()
        return {account: share.least - usage.get(account, 0) for account, share in shares if share}

    def _could_use(self, queue_node: QueueNode, room: Amounts) -> bool:
        """Say whether any of the queue's waiting workloads might take its next step within this room."""
        quota_cache = self._queues.quota_cache
        for workload_pods in map(quota_cache.workload_pods, queue_node.total.waiting):
            started = workload_pods.count(MemberPhase.STARTED)[WHOLE]
            waiting = [quota_cache.pod_charges[member.pod.key] for member in workload_pods.pending()]
            waiting = [charge for charge in waiting if "pending" in charge.columns]
            missing = max(max(each.membership.minimum for each in workload_pods.groups) - started, 1)
            least = {key: sum(sorted(each.amount_in(key) for each in waiting)[:missing]) for key in room}
            if waiting and all(amount <= max(room[key], 0) for key, amount in least.items()):
                return True
        return False

    def _usage_after(self, queue_node: QueueNode, region: Region) -> Amounts:
        """Return the queue's usage with the unit, of the accounts that the unit would use."""
        usage, change = queue_node.total.usage(), self._change.get(queue_node, {})
        needed = charges(self.requests, region)
        return {key: usage.get(key, 0) + change.get(key, 0) + amount for key, amount in needed.items()}

    def borrows(self, region: Region) -> bool:
        return any(self.claim(queue_node, region) is Claim.BORROWED for queue_node in self.queue_node.path)

    def could_reclaim(self, sure_of: Region) -> bool:
        """Say from its own queue's usage whether any other's claim could be weaker. `sure_of` has its sure pools."""
        if not self.across:
            return False
        regions = (region for region in self._queues.quota_cache.capacity.regions if set(sure_of) <= set(region))
        claim = max((self.claim(self.queue_node, region) for region in regions), default=Claim.BORROWED)
        scarce = not self._queues.shares.scarce.keys().isdisjoint(self.requests)
        guaranteed_above = any(queue_node.guarantee for queue_node in self.queue_node.path[1:])
        return claim > Claim.FAIR or (claim is Claim.FAIR and (scarce or guaranteed_above))

    def claim_against(self, other: QueueNode, region: Region) -> Claim:
        """Return the claim that it can make against another queue."""
        if other.isolated_root is not self.queue_node.isolated_root:
            return Claim.BORROWED
        claims = [self.claim(queue_node, region) for queue_node in self.queue_node.path if queue_node not in other.path]
        claim = claims[-1] if claims and Claim.BORROWED not in claims else Claim.BORROWED
        return max(claim, self.guarantee_against(other, region)) if self.by_guarantee else claim

    def guarantee_against(self, other: QueueNode, region: Region) -> Claim:
        """Return the best guarantee that covers it below where the other's path joins its own, or else BORROWED."""
        claims = (self.claim(queue_node, region) for queue_node in self.queue_node.path if queue_node not in other.path)
        best = max(takewhile(lambda claim: claim is not Claim.BORROWED, claims), default=Claim.BORROWED)
        return best if best > Claim.FAIR else Claim.BORROWED

    def has_guarantee(self) -> bool:
        """Say whether the guarantee of its queue, or of one above, covers it in any pools."""
        regions, path = self._queues.quota_cache.capacity.regions, self.queue_node.path
        return any(self.claim(queue_node, region) > Claim.FAIR for region in regions for queue_node in path)

    def is_weakened_from_above(self) -> bool:
        """Say whether `by_guarantee` could make a difference. The trees of dialects keep their own rules."""
        if self.queue_node.isolated_root or len(self.queue_node.path) < 2:
            return False
        for region in self._queues.quota_cache.capacity.regions:
            claims = [self.claim(queue_node, region) for queue_node in self.queue_node.path]
            if any(claim > max(Claim.FAIR, above) for claim, above in pairwise(claims)):
                return True
        return False

    def weaker_claim(self, other: QueueNode, footprint: Footprint, change: Change) -> Claim | None:
        """Return another queue's claim to a pod, after this change in usage, if it is weaker than the unit's."""
        best, theirs = self.claim_against(other, footprint.region), Claim.BORROWED
        if best is Claim.BORROWED:
            return None
        # The other's claim must be weaker both to all of the pod's resources, and to those of them that the unit needs.
        parts = {footprint.resources, footprint.resources.intersection(self.requests)}
        queue_nodes = [queue_node for queue_node in other.path if queue_node not in self.queue_node.path]
        above = queue_nodes[-1].parent if queue_nodes else None
        if above and above.sharing and above.sharing[1].conclusive:
            queue_nodes = queue_nodes[-1:]
        for queue_node in queue_nodes:
            usage, changed = queue_node.total.usage(), change.get(queue_node, {})
            for resources in parts:
                accounts = [(pool, resource) for pool in footprint.region for resource in sorted(resources)]
                used = {account: usage.get(account, 0) + changed.get(account, 0) for account in accounts}
                theirs = max(theirs, self._queues.claim(queue_node, used, asking=False))
                if theirs >= best:
                    return None
        return theirs

    def outranks(self, held: list[Charge]) -> bool:
        """Say whether it could evict the workload of another queue's hold, given by its charges, if that ran."""
        other = self._queues.quota_cache.queue_node(held[0].queue)
        reserved = change_of(self._queues, (charge for charge in held if not charge.columns), 1)
        footprints = {Footprint(charge.pools, frozenset(charge.requests)) for charge in held}
        return all(self.weaker_claim(other, each, reserved) is not None for each in footprints)

    def yields_to(self, other: QueueNode, requests: Resources, region: Region) -> bool:
        """Say whether its claim is too weak against a starved workload of this size.

        One that is larger than its queue's share could never run within that, so it gives way only to a guarantee.
        """
        if self.claim_against(other, region) > Claim.FAIR:
            return False
        theirs, needed = (each for each in other.path if each not in self.queue_node.path), charges(requests, region)
        return any(self._queues.claim(each, needed, asking=False) is Claim.BORROWED for each in theirs)


def change_of(queues: Queues, changed: Iterable[Charge], times: int) -> dict[QueueNode, dict[Account, int]]:
    """Add up these charges, times 1 or -1, for their queues and all those above."""
    change: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
    for charge in changed:
        for queue_node in queues.quota_cache.queue_node(charge.queue).path:
            accrue(change[queue_node], charges(charge.requests, charge.pools), times)
    return change
