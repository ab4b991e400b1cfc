"""The quota that the head of a StrictFIFO queue keeps from borrowers, as in Kueue.

A head that cannot evict must wait for others' jobs to end. If new ones could take each part as it came free, it would
wait for ever, and its whole queue behind it.
"""

from collections.abc import Iterator, Mapping

from moorage.core.model.queue import Amounts
from moorage.core.planning.flavors import FlavorAssigner, HeadClaim
from moorage.core.planning.quota.available import Limit
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import Rank, SchedulingUnit


class StrictHeads:
    """The heads' claims in one state.

    A head that would be within its guarantee keeps its quota from every borrower. One that would be so only if its
    queue ran nothing else keeps it from those whose turn is later, if all that it lacks is in cohorts that they share.
    """

    def __init__(self, cache: SchedulerCache, heads: Mapping[str, SchedulingUnit]) -> None:
        self._cache = cache
        self._heads = heads
        self._claims: dict[QueueNode, list[tuple[HeadClaim, set[QueueNode]]]] = {}
        self._shares: dict[QueueNode, Rank] = {}

    def claims_against(self, unit: SchedulingUnit) -> Iterator[HeadClaim]:
        own = self._cache.quota_cache.queue_node(unit.pending.workload.queue)
        if (top := own.path[-1]) not in self._claims:
            self._claims[top] = list(self._claims_below(top))
        for claim, lacks_in in self._claims[top]:
            if claim.queue_node is own:
                continue
            theirs = self._share_of(claim.queue_node), self._heads[claim.queue_node.name].rank
            if not claim.borrows or (lacks_in.issubset(own.path) and theirs < (self._share_of(own), unit.rank)):
                yield claim

    def _share_of(self, queue_node: QueueNode) -> Rank:
        """Put all queues of a tree in one order by their fair shares, lest heads wait for each other in a ring."""
        if queue_node not in self._shares:
            keys = map(self._cache.queues.order.key_with, reversed(queue_node.path[:-1]))
            self._shares[queue_node] = tuple(filter(None, keys))
        return self._shares[queue_node]

    def _claims_below(self, top: QueueNode) -> Iterator[tuple[HeadClaim, set[QueueNode]]]:
        """Yield the claim of each head in a tree, with the queues whose limits keep it out."""
        for name, head in self._heads.items():
            queue_node, hold = self._cache.quota_cache.queue_node(name), self._cache.state.holds.get(head.key)
            admission = queue_node.queue.admission
            if queue_node.path[-1] is not top or admission is None or admission.always_reclaims:
                continue
            # The quota of a head that has preempted counts as used already.
            if queue_node is top or head.pending.admission != "Wanted" or (hold and hold.grants):
                continue
            flavors = FlavorAssigner(self._cache, head, (), preemptible=True)
            choices = [(each.amounts, each.quota) for each in flavors.assignments(flavors.counts) if each.quota]
            if within := next((amounts for amounts, quota in choices if not quota.borrows()), None):
                yield HeadClaim(queue_node, within, borrows=False), set()
                continue
            lacking = [(amounts or {}, quota.tight(quota.left())) for amounts, quota in choices]
            for amounts, limits in lacking if all(limits for _, limits in lacking) else ():
                if all(_could_own(queue_node, limit, amounts) for limit in limits):
                    yield HeadClaim(queue_node, amounts, borrows=True), {limit.queue_node for limit in limits}
                    break


def _could_own(queue_node: QueueNode, limit: Limit, amounts: Amounts) -> bool:
    """Say whether a limit that a head lacks is a cohort's, in an account of which its guarantee alone would do."""
    return limit.queue_node is not queue_node and amounts[limit.account] <= queue_node.guarantee.get(limit.account, 0)
