"""Quota as a node filter, for the limits that depend on where pods go, or on which of a gang's members start."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moorage.core.framework.rules import ArrayFilter, Depends, Refusal, nobody
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, Account
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.capacity import Capacity
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.shapes import Applied, AppliedFilter


class QuotaFilter:
    """Keeps pods off the nodes of a pool once they would exceed what is `left` of a limit there.

    Filters with equal `key`s refuse the same nodes.
    """

    def __init__(self, left: Mapping[Account, int], capacity: Capacity) -> None:
        self._left = left
        self._capacity = capacity
        self.key: Hashable = tuple(sorted(left.items()))

    def on(self, node_cache: NodeCache) -> AppliedFilter:
        """Return the filter for one search. It counts the pods that are placed in this cache from here on."""
        depth, table = len(node_cache.tentative), node_cache.table
        masks: dict[str, Mask] = {}
        for name in sorted({pool for pool, _ in self._left}):
            masks[name] = np.ones(len(table), np.bool_)
            labels = {} if name == CLUSTER else self._capacity.pools[name].labels
            for key, value in labels.items():
                masks[name] &= table.label(key).codes == table.label(key).numbers.get(value, len(table))

        def most_of(pods: Sequence[Pod]) -> Iterator[tuple[str, int]]:
            """Yield each limit's pool, with at most how many more such pods the limit allows."""
            placed = [(self._capacity.region(pod.node), cost_of(pod)) for pod in node_cache.tentative[depth:]]
            for (pool, resource), left in sorted(self._left.items()):
                if amount := min(cost_of(pod).get(resource, 0) for pod in pods):
                    used = sum(requests.get(resource, 0) for region, requests in placed if pool in region)
                    yield pool, max(left - used, 0) // amount

        def check(pod: Pod, *_: Any) -> Iterator[tuple[Refusal, Mask]]:
            for pool in dict.fromkeys(pool for pool, most in most_of([pod]) if not most):
                where = f" in pool {pool}" if pool else ""
                yield Refusal(f"node(s) were beyond the quota that is left{where}"), masks[pool]

        def room(copies: Sequence[tuple[Pod, int]], slots: IntArray, *_: Any) -> int:
            mosts: dict[str, int] = {}
            for pool, most in most_of([pod for pod, _ in copies]):
                mosts[pool] = min(most, mosts.get(pool, most))
            overall, bound = mosts.pop(CLUSTER, int(slots.sum())), 0
            for pool, most in mosts.items():
                bound += min(most, int(slots[masks[pool]].sum()))
                slots[masks[pool]] = 0
            return min(overall, bound + int(slots.sum()))

        rule = ArrayFilter(check, reads=("requests", "share"), depends=Depends.TOPOLOGY, helped_by=nobody, room=room)
        return Applied("queues", rule, None)
