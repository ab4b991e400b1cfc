"""How many more whole GPUs a queue's shares may ask autoscalers for.

The planner keeps the sum of the shares within the queue's limits. But nodes come with whole GPUs, so a thousand shares
of 0.001 that cannot go together would bring a thousand. Here they are counted as the whole GPUs that they keep in use.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from moorage.core.api import CLUSTER, GPU, GpuSeat, KeeperSite, NodeTerm, Pool, UnschedulablePod, View, cost_of

# A queue, and a pool or a flavor.
Limit = tuple[str, str]


class GrowthLimits:
    """The GPUs that each limit leaves for new nodes. Rounding up may pass a limit, but by less than one GPU."""

    def __init__(self, site: KeeperSite, view: View, waiting: Sequence[UnschedulablePod]) -> None:
        self._view = view
        self._pools = {pool.name: pool for pool in view.pools()}
        self._limits_by_queue: dict[str, list[Limit]] = {}
        self._left: dict[Limit, Fraction] = {}
        for each in waiting:
            for limit in self.binding(each):
                # What waits for whole GPUs will bring them. What waits for shares is counted by `take`.
                asked = 0 if each.pod.share else cost_of(each.pod).get(GPU, 0)
                self._left[limit] -= asked - each.charged.get((limit[1], GPU), 0)
        if not self._left:
            return
        for queue, node, unused in _unused_parts(site):
            labels = found.labels if (found := site.node(node)) else {}
            for limit in self._limits_of(queue):
                if (pool := self._pools.get(limit[1])) is None or pool.labels.items() <= labels.items():
                    self._left[limit] -= unused

    def binding(self, waiting: UnschedulablePod) -> list[Limit]:
        """List the limits that the pod's new node would count in."""
        return [limit for limit in self._limits_of(waiting.queue) if self._lands_in(waiting, limit[1])]

    def take(self, wanted: Iterable[tuple[Limit, int]]) -> bool:
        """Count these GPUs against their limits and return True, unless some limit does not leave them."""
        totals: dict[Limit, int] = defaultdict(int)
        for limit, gpus in wanted:
            totals[limit] += gpus
        if any(gpus >= self._left[limit] + 1 for limit, gpus in totals.items()):
            return False
        for limit, gpus in totals.items():
            self._left[limit] -= gpus
        return True

    def _limits_of(self, queue: str) -> list[Limit]:
        """List the limits on GPUs of a queue and of those above it."""
        if queue not in self._limits_by_queue:
            info = self._view.queue(queue)
            self._limits_by_queue[queue] = limits = list[Limit]()
            for each in info.path if info else ():
                for account, amount in each.spec.limit.items():
                    if account[1] == GPU:
                        limits.append(limit := (each.spec.name, account[0]))
                        self._left.setdefault(limit, Fraction(amount - each.usage.get(account, 0)))
        return self._limits_by_queue[queue]

    def _lands_in(self, waiting: UnschedulablePod, name: str) -> bool:
        if name == CLUSTER or (name, GPU) in waiting.charged:
            return True
        pool, terms = self._pools.get(name), waiting.pod.node_terms or (NodeTerm(),)
        return pool is not None and all(_confines_to(term, pool) for term in terms)


def _confines_to(term: NodeTerm, pool: Pool) -> bool:
    demanded = {(each.key, each.values) for each in term.match_expressions if each.operator == "In"}
    return all((key, (value,)) in demanded for key, value in pool.labels.items())


def _unused_parts(site: KeeperSite) -> Iterator[tuple[str, str, Fraction]]:
    """Divide what is unused of each shared GPU among its pods, by their parts. Yield it with their queue and node."""
    users: dict[tuple[str, int], list[tuple[str | None, Fraction]]] = defaultdict(list)
    for pod in site.followed():
        if pod.node and (seat := GpuSeat.of(pod)):
            for slot in seat.slots:
                users[pod.node, slot].append((site.queue_of(pod), seat.part))
    for (node, _), parts in users.items():
        if 0 < (used := sum(part for _, part in parts)) < 1:
            yield from ((queue, node, part / used - part) for queue, part in parts if queue is not None)
