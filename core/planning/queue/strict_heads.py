"""The quota that the head of a StrictFIFO queue keeps from borrowers, as in Kueue.

A head that cannot evict the borrowers of its queue's guarantee must wait for them to end. If new ones could take each
part as it came free, it would wait for ever, and its whole queue behind it.
"""

from collections.abc import Iterator, Mapping

from moorage.core.model.queue import Amounts
from moorage.core.planning.flavors import FlavorAssigner
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit


def claims_of_heads(
    cache: SchedulerCache, heads: Mapping[str, SchedulingUnit], top: QueueNode
) -> Iterator[tuple[QueueNode, Amounts]]:
    """Yield each queue of a tree whose head would be within its guarantee, with the quota that the head needs."""
    for name, head in heads.items():
        queue_node, hold = cache.quota_cache.queue_node(name), cache.state.holds.get(head.key)
        admission, usage = queue_node.queue.admission, queue_node.total.usage()
        if queue_node.path[-1] is not top or admission is None or admission.always_reclaims:
            continue
        # The quota of a head that has preempted counts as used already.
        if head.pending.admission != "Wanted" or (hold and hold.grants):
            continue
        if all(usage.get(account, 0) >= amount for account, amount in queue_node.guarantee.items()):
            continue
        flavors = FlavorAssigner(cache, head, (), preemptible=True)
        within = (each for each in flavors.assignments(flavors.counts) if each.quota and not each.quota.borrows())
        if (first := next(within, None)) and first.amounts:
            yield queue_node, first.amounts
