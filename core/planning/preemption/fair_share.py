"""The victims of preemption and reclaim: lower priorities in the asker's queue, and worse claims in others."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import Reservation, Victim
from moorage.core.framework.queueing import Claim
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import accrue, total
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod
from moorage.core.planning.quota.entitlement import Entitlement, change_of
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Footprint, VictimRank, merged

# A queue's own work goes after all that others have borrowed.
_OWN = max(Claim) + 1


class FairShareVictims(EvictablePods):
    def __init__(
        self,
        ctx: CycleContext,
        entitlement: Entitlement,
        *,
        across: bool,
        on_credit: bool,
        spared: Collection[Hashable],
    ) -> None:
        """`on_credit` says that the rights assume the going of all its own queue's lower priorities."""
        super().__init__(ctx)
        self._entitlement = entitlement
        self._across = across
        self._on_credit = on_credit
        self._spared = spared
        reservation = ctx.cache.policy.tactic(Reservation)
        self._starving = reservation.after if reservation else math.inf
        # What the victims so far take off each queue's usage.
        self._change: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
        self._claims: dict[tuple[QueueNode, Footprint], Claim | None] = {}

    def justified(self) -> bool:
        return not self._on_credit or self._is_entitled(self._ctx.entitlement(self._own_victims()))

    def justifies(self, pod: Pod) -> bool:
        return not pod.terminating and self._quota_cache.pods[pod.key].queue == self._ctx.queue_node.name

    def in_the_wrong(self, bindings: Collection[Binding]) -> set[Hashable]:
        """Name the sorts of victim that could come back and evict the asker, as the finished plan would leave things.

        Each was judged when it was taken, by the least that the asker might need. A larger victim may have followed it,
        and the members that are placed may be larger too.
        """
        others = [tenant for tenant in self._taken_tenants() if tenant.queue_node is not self._ctx.queue_node]
        if not others:
            return set()
        placed = total(self._quota_cache.pods[binding.pod].requests for binding in bindings)
        mine = self._ctx.entitlement(self._own_victims(), placed)
        sorts = {self._sort_of(tenant): tenant for tenant in others}
        if not self._is_entitled(mine):
            return set(sorts)
        return {sort for sort, tenant in sorts.items() if self._could_strike_back(tenant, mine)}

    def _could_strike_back(self, tenant: RunningPod, mine: Entitlement) -> bool:
        region, queue_node = self._quota_cache.pods[tenant.key].pools, tenant.queue_node
        members = [tenant.pod] if tenant.gang.viable else [member.pod for member in tenant.gang.running]
        # It could count on its own queue's lower priorities going, as the asker can.
        lower = (
            self._quota_cache.running_pods.below(queue_node.name, tenant.gang.priority)
            if queue_node.preemption and queue_node.preemption[1].within
            else {}
        )
        change = {each: dict(amounts) for each, amounts in self._change.items()}
        for other in self._taken_tenants() if lower else ():
            if other.queue_node is queue_node and other.pod.priority < tenant.gang.priority:
                accrue(lower, charges(cost_of(other.pod), self._quota_cache.pods[other.key].pools), -1)
        for each in queue_node.path:
            accrue(change[each], lower, -1)
        theirs = Entitlement(self._queues, queue_node, tenant.gang.priority, total(map(cost_of, members)), change)
        # A claim on credit is lost as soon as the queue's other work fills in again.
        return theirs.across and theirs.over(mine.queue_node, region) + self._on_credit > mine.over(queue_node, region)

    def _is_entitled(self, entitlement: Entitlement) -> bool:
        others = (tenant for tenant in self._taken_tenants() if tenant.queue_node is not self._ctx.queue_node)
        footprints = {(tenant.queue_node, self._quota_cache.running_pods.footprint(tenant.key)) for tenant in others}
        return all(entitlement.against(queue_node, footprint, {}) is not None for queue_node, footprint in footprints)

    def _own_victims(self) -> Amounts:
        own = (
            self._quota_cache.pods[tenant.key]
            for tenant in self._taken_tenants()
            if tenant.queue_node is self._ctx.queue_node
        )
        return change_of(self._queues, own, 1)[self._ctx.queue_node]

    def _taken_tenants(self) -> Iterator[RunningPod]:
        return filter(None, map(self._tenant, self.taken))

    def _sort_of(self, tenant: RunningPod) -> Hashable:
        pools = self._quota_cache.pods[tenant.key].pools
        return tenant.queue_node, tenant.gang.priority, tenant.gang.size, pools, *sorted(cost_of(tenant.pod).items())

    @cached_property
    def _by_claim(self) -> dict[Claim, list[tuple[str, Iterable[VictimRank]]]]:
        """Other queues' pods whose claim is worse before anybody is taken."""
        found: dict[Claim, list[tuple[str, Iterable[VictimRank]]]] = defaultdict(list)
        for queue, footprints in self._quota_cache.running_pods.by_queue.items() if self._across else ():
            for footprint, places in footprints.items() if queue != self._ctx.queue_node.name else ():
                if (claim := self._entitlement.against(self._quota_cache.queue_node(queue), footprint, {})) is not None:
                    found[claim].append((queue, places))
        return found

    @cached_property
    def _exposed(self) -> set[str]:
        return {queue for lists in self._by_claim.values() for queue, _ in lists}

    def might_go(self, pod: Pod) -> bool:
        if pod.terminating or (entry := self._quota_cache.pods.get(pod.key)) is None:
            return pod.terminating
        return (
            pod.priority < self._entitlement.priority
            if entry.queue == self._ctx.queue_node.name
            else entry.queue in self._exposed
        )

    def _places(self) -> Iterator[VictimRank]:
        for _, lists in sorted(self._by_claim.items()):
            yield from merged(places for _, places in lists)
        if self._entitlement.within:
            own = self._quota_cache.running_pods.of_queue(self._ctx.queue_node.name)
            yield from takewhile(lambda place: place[0] < self._entitlement.priority, own)

    def _standing(self, tenant: RunningPod, extra: bool) -> int | None:
        if tenant.queue_node is self._ctx.queue_node:
            return _OWN if self._entitlement.within and tenant.gang.priority < self._entitlement.priority else None
        if not self._across or (self._spared and self._sort_of(tenant) in self._spared):
            return None
        key = (tenant.queue_node, self._quota_cache.running_pods.footprint(tenant.key))
        if key not in self._claims:
            self._claims[key] = self._entitlement.against(*key, self._change)
        return None if self._claims[key] is None or (not extra and self._has_its_turn(tenant)) else self._claims[key]

    def _has_its_turn(self, tenant: RunningPod) -> bool:
        """Having starved, it is safe from mere fair shares to its time limit, or else for as long as it waited."""
        if (waited := tenant.started - tenant.pod.created) < self._starving:
            return False
        until = self._quota_cache.running_pods.deadline(tenant.key)
        until = until if until < math.inf else tenant.started + waited
        region = self._quota_cache.pods[tenant.key].pools
        if until <= self._now or not self._entitlement.yields_to(tenant.queue_node, tenant.gang.allocated, region):
            return False
        self.retry_at = min(self.retry_at, until)
        return True

    def _cost(self, victim: Victim) -> Cost:
        assert self._ctx.queue_node.preemption is not None
        plugin, preemption = self._ctx.queue_node.preemption
        try:
            return tuple(map(float, preemption.cost(victim)))
        except Exception as error:
            raise PluginError(plugin, error) from error

    def _counted(self, tenant: RunningPod, times: int) -> None:
        if self._across:
            amounts = charges(cost_of(tenant.pod), self._quota_cache.pods[tenant.key].pools)
            for queue_node in tenant.queue_node.path:
                accrue(self._change[queue_node], amounts, -times)
            self._claims.clear()
