"""Upper bounds on what the cluster could offer to a waiting unit: free nodes, quota, and pods that it could evict.

Each bound looks at one resource and ignores most filters, so it may overstate the supply. It must never understate it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.core.framework.queueing import Claim
from moorage.core.model.hold import Purpose
from moorage.core.model.queue import CLUSTER, charges
from moorage.core.model.resources import LARGEST_AMOUNT, Resources, accrue, total
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import with_nominated
from moorage.core.planning.quota.entitlement import Entitlement
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import Need
from moorage.core.planning.scheduler_cache import SchedulerCache

Floats = NDArray[np.float64]


class Free(NamedTuple):
    """How much of one resource each node has free.

    Attributes:
        unheld: Less what is held for others.
        now: Whatever the holds.
        soon: Once the terminating pods have gone too.
    """

    unheld: Floats
    now: Floats
    soon: Floats


class QuotaLeft(NamedTuple):
    """What a queue has left of one resource. Only the limits of flavors count here.

    Attributes:
        now, soon: Of its limits; and of those once the terminating pods have gone.
        guarantee: Of the guarantee that has the most left.
    """

    now: float
    soon: float
    guarantee: float


NO_QUOTA = QuotaLeft(math.inf, math.inf, -math.inf)


class HeldCapacity(NamedTuple):
    """A hold, with what decides who may ignore it.

    Attributes:
        rows: Its nodes.
        backfill_by: The time by which a pod must end to use a reservation's capacity. For a preemption it is None.
        claim: No more than its queue's claim to it, so only a better claim can take it.
        safe_from: Workloads created after this can take it only by a guarantee.
    """

    rows: IntArray
    backfill_by: float | None
    queue: str
    priority: int
    claim: Claim
    safe_from: float


class Supply:
    """The bounds, kept in step with the caches. It is valid only while the nodes stay the same."""

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._free: dict[str, Free] = {}
        self._hold_rows: dict[str, IntArray] = {}
        self._stale_nodes: set[str] = set()
        self._left: dict[tuple[QueueNode, str], QuotaLeft] = {}
        self._note_holds(set(cache.holds.priorities))

    def catch_up(self, changes: Changes) -> None:
        self._stale_nodes |= changes.loads
        self._note_holds(changes.holds)
        if changes.queues:
            self._left.clear()

    def free(self, resource: str) -> Free:
        table = self._cache.node_cache.table
        while self._stale_nodes:
            if (row := table.rows.get(self._stale_nodes.pop())) is not None:
                self._measure(row, self._free)
        if resource not in self._free:
            new = {resource: Free(*np.zeros((3, len(table))))}
            for row in range(len(table)):
                self._measure(row, new)
            self._free |= new
        return self._free[resource]

    def holds(self) -> Iterator[tuple[str, IntArray]]:
        """Yield each hold with the rows of its nodes. One of quota alone has none."""
        return iter(self._hold_rows.items())

    def held_capacity(self, key: str) -> HeldCapacity:
        cache, hold = self._cache, self._cache.state.holds[key]
        backfill_by, priority = cache.holds.reservations.get(key), cache.holds.priorities[key]
        if not (held := cache.quota_cache.hold_charges[key]):
            return HeldCapacity(self._hold_rows[key], backfill_by, "", priority, Claim.BORROWED, math.inf)
        queue_node, claim, safe_from = cache.quota_cache.queue_node(held[0].queue), Claim.BORROWED, math.inf
        # Its own queue's claim counts against every other, unless a queue above is judged alone.
        if not any(
            each.parent and each.parent.sharing and each.parent.sharing[1].conclusive for each in queue_node.path
        ):
            usage = dict(queue_node.total.usage())
            for charge in (each for each in held if not each.columns):
                accrue(usage, charges(charge.requests, charge.pools), 1)
            used = {account: usage.get(account, 0) for account in sorted(charges(held[0].requests, held[0].pools))}
            claim = cache.queues.claim(queue_node, used, asking=False)
        if hold.purpose is Purpose.RESERVATION:
            alone = charges(total(charge.requests for charge in held), held[0].pools)
            if cache.queues.claim(queue_node, alone, asking=False) is Claim.BORROWED:
                safe_from = cache.state.workloads[held[0].workload].oldest[0]
        return HeldCapacity(self._hold_rows[key], backfill_by, queue_node.name, priority, claim, safe_from)

    def left(self, queue_node: QueueNode, resource: str) -> QuotaLeft:
        """Return what the queue and those above it have left of a resource."""
        if queue_node.parent is None:
            return NO_QUOTA
        if (key := (queue_node, resource)) not in self._left:
            above, own = self.left(queue_node.parent, resource), _left_of(queue_node, resource)
            # The top of a cohort has nobody to reclaim from.
            is_top = queue_node.queue.admission and queue_node.parent.parent is None
            guarantee = -math.inf if is_top else max(above.guarantee, own.guarantee)
            self._left[key] = QuotaLeft(min(above.now, own.now), min(above.soon, own.soon), guarantee)
        return self._left[key]

    def could_reclaim(self, need: Need, requests: Resources, *, with_own_victims: bool) -> bool:
        """Say whether pods that ask for so much could have a claim against another queue."""
        queue_node, change = self._cache.quota_cache.queue_node(need.queue), {}
        if with_own_victims:
            lower = self._cache.quota_cache.running_pods.below(need.queue, need.priority)
            change = {queue_node: {account: -amount for account, amount in lower.items()}}
        return Entitlement(self._cache.queues, queue_node, need.priority, requests, change).could_reclaim((CLUSTER,))

    def own_victims(self, need: Need, below: float) -> tuple[float, float]:
        """Return how many more pods would fit without the queue's lower priorities, and how much quota those hold."""
        cache, soon = self._cache, self.free(need.resource).soon
        usable: Mask = np.frombuffer(need.usable, np.bool_)
        rows, members, freed, quota = cache.node_cache.table.rows, cache.state.members, dict[int, float](), 0.0
        slots, is_admitted = 0.0, cache.quota_cache.queue_node(need.queue).queue.admission is not None
        for key in cache.quota_cache.running_pods.keys_below(need.queue, below):
            pod = members[key].pod
            if is_admitted:
                quota += sum(amount for (_, name), amount in members[key].charges if name == need.quota_resource)
            if (row := rows.get(pod.node)) is not None and usable[row]:
                before = freed.get(row, soon[row])
                freed[row] = before + pod.requests.get(need.resource, 0)
                slots += max(freed[row], 0) // need.per_pod - max(before, 0) // need.per_pod
            if slots >= need.pods and (not is_admitted or quota >= need.quota):
                return slots, LARGEST_AMOUNT
        return slots, quota

    def _note_holds(self, keys: set[str]) -> None:
        table, nominated = self._cache.node_cache.table, self._cache.holds.nominated
        for key in keys:
            self._stale_nodes.update(table.nodes[row].name for row in self._hold_rows.pop(key, ()))
            if key in self._cache.state.holds:
                nodes = [node for node in nominated.get(key, ()) if node in table.rows]
                self._hold_rows[key] = np.array([table.rows[node] for node in nodes], np.int64)
                self._stale_nodes.update(nodes)

    def _measure(self, row: int, into: dict[str, Free]) -> None:
        node = self._cache.node_cache.table.nodes[row]
        load, holds = self._cache.node_cache.load(node.name), self._cache.holds.on_node(node.name)
        with_holds = with_nominated(load, holds).requested if holds else load.requested
        for resource, free in into.items():
            offered = node.allocatable.get(resource, 0)
            free.unheld[row] = offered - with_holds.get(resource, 0)
            free.now[row] = now = offered - load.requested.get(resource, 0)
            free.soon[row] = now + sum([pod.requests.get(resource, 0) for pod in load.pods if pod.terminating])


def _left_of(queue_node: QueueNode, resource: str) -> QuotaLeft:
    """Return what one queue has left, summed over its flavors if it has those."""
    usage, guarantee, limit = queue_node.total.usage(), queue_node.guarantee, queue_node.queue.limit
    if queue_node.queue.admission is None:
        if not guarantee:
            return NO_QUOTA
        # A guarantee of other resources, or in a pool, may cover the unit however much of this one is in use.
        is_plain = guarantee.get(account := (CLUSTER, resource)) and not any(pool for pool, _ in guarantee)
        return NO_QUOTA._replace(guarantee=float(guarantee[account] - usage.get(account, 0)) if is_plain else math.inf)
    if not (accounts := [account for account in guarantee.keys() | limit.keys() if account[1] == resource]):
        return NO_QUOTA._replace(guarantee=0.0)
    now = soon = 0.0
    for account in accounts:
        most, figures = limit.get(account, math.inf), queue_node.total
        soon += max(most - usage.get(account, 0), 0)
        now += max(
            most - max(usage.get(account, 0), figures.allocated.get(account, 0) + figures.terminating.get(account, 0)),
            0,
        )
    unused = [guarantee.get(account, 0) - usage.get(account, 0) for account in accounts]
    # Of several flavors, one that is overdrawn takes nothing from the others.
    return QuotaLeft(now, soon, float(sum(max(each, 0) for each in unused) if len(unused) > 1 else unused[0]))
