"""One candidate in one state: what it asks, of which queue, and which holds it must respect."""

import math
from collections.abc import Collection, Hashable
from functools import cached_property

from moorage.core.events import Bind
from moorage.core.fold.preemption_backoff import preemption_blocked_until
from moorage.core.framework.eviction import Reservation
from moorage.core.framework.queueing import Applicant
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding
from moorage.core.model.queue import Amounts
from moorage.core.model.resources import Resources, accrue
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.quota.entitlement import Entitlement, change_of
from moorage.core.planning.quota.usage import Charge
from moorage.core.planning.result import Wakes
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.state.cluster import Deferral


class CycleContext:
    def __init__(self, cache: SchedulerCache, unit: SchedulingUnit, now: float) -> None:
        self.cache = cache
        self.unit = unit
        self.pending = unit.pending
        self.now = now
        self.queue_node = cache.quota_cache.queue_node(self.pending.workload.queue)
        self.request: PlacementRequest = cache.placer.request(unit)
        # The whole ask, if a precheck has left members out of it.
        self.left_out: PlacementRequest | None = None
        self.hold = cache.state.holds.get(unit.key)
        self.wakes = Wakes()

    @property
    def own_charges(self) -> list[Charge]:
        """What its hold already adds to its queue's usage."""
        return [entry for entry in self.cache.quota_cache.held[self.hold.key] if entry.columns] if self.hold else []

    @cached_property
    def time_limit(self) -> float:
        limits = (member.membership.time_limit if member.membership else None for member in self.unit.members)
        return max(limit or math.inf for limit in limits)

    @property
    def priority(self) -> int:
        if self.pending.conduct.own_priorities:
            return max(member.pod.priority for member in self.unit.members)
        return self.pending.workload.priority

    @property
    def may_evict(self) -> bool:
        never = any(member.pod.never_preempts for member in self.unit.members)
        return not (self.barred or never or self.now < self.evicts_at)

    @cached_property
    def evicts_at(self) -> float:
        delay = self.pending.conduct.evicts_after
        return min(member.pod.created for member in self.unit.members) + delay if delay else -math.inf

    @property
    def untimed(self) -> bool:
        """Say whether it is a gang whose time to gather has yet to begin."""
        return bool(
            self.pending.conduct.gathers and self.pending.shortfall and self.pending.key not in self.cache.state.stages
        )

    @cached_property
    def barred(self) -> bool:
        """Say whether it has too often lost its room and evicted others."""
        state = self.cache.state
        until = (
            max(preemption_blocked_until(state, member, self.hold) for member in self.unit.members)
            if state.preemption_backoff
            else -math.inf
        )
        if until > self.now:
            self.wakes.by(until)
        return until > self.now

    @property
    def preemptible(self) -> bool:
        return all(member.membership and member.membership.preemptible for member in self.unit.members)

    @cached_property
    def starves_at(self) -> float:
        reservation = self.cache.policy.tactic(Reservation)
        if reservation is None or self.pending.begun:
            return math.inf
        after = self.pending.conduct.starves_after
        return min(member.pod.created for member in self.unit.members) + (reservation.after if after is None else after)

    @property
    def starved(self) -> bool:
        return self.starves_at <= self.now

    def last_pause(self, purpose: Purpose) -> Deferral | None:
        pause = self.cache.state.requeued.get(self.pending.key)
        return pause if pause and pause.purpose is purpose else None

    @property
    def pausing(self) -> Deferral | None:
        """Return its pause, if a hold of its own has lately come to nothing."""
        pause = self.cache.state.requeued.get(self.pending.key)
        if pause is None or pause.until <= self.now:
            return None
        self.wakes.by(pause.until, repeats=True)
        return pause

    @cached_property
    def applicant(self) -> Applicant:
        workload, nothing = self.pending.workload, dict[str, int]()
        requests: Resources = self.request.requests
        return Applicant(
            workload=workload,
            queue=self.cache.queues.info(self.queue_node),
            requests=nothing if self.own_charges else requests,
            pools=self.sure_region,
            allocated=self.cache.state.workloads[self.pending.key].allocated,
            in_queue=nothing if workload.running else requests,
            admitted=self.pending.key in self.queue_node.own.running,
            preemptible=self.preemptible,
        )

    def entitlement(self, less: Amounts | None = None, requests: Resources | None = None) -> Entitlement:
        """Judge it without its own hold, and without this much more of its queue's usage."""
        change = change_of(self.cache.queues, self.own_charges, -1)
        for queue_node in self.queue_node.path if less else ():
            accrue(change[queue_node], less or {}, -1)
        return Entitlement(
            self.cache.queues,
            self.queue_node,
            self.pending.workload.priority,
            requests or self.request.requests,
            change,
        )

    @cached_property
    def sure_region(self) -> Region:
        return self.cache.quota_cache.capacity.confining_all(batch.pods[0] for batch in self.request.batches)

    @cached_property
    def plain_entitlement(self) -> Entitlement:
        return self.entitlement()

    @cached_property
    def could_reclaim(self) -> bool:
        return self.cache.queues.several and self.plain_entitlement.could_reclaim(self.sure_region)

    @cached_property
    def seniors(self) -> frozenset[str]:
        """Name the reservations of workloads that have waited longer than this one."""
        held = self.cache.quota_cache.held
        waiting = {
            key: self.cache.state.workloads[held[key][0].workload] for key in self.cache.holds.windows if held[key]
        }
        return frozenset(
            key for key, workload_pods in waiting.items() if workload_pods.oldest[0] < self.pending.workload.created
        )

    @cached_property
    def ignored(self) -> frozenset[str]:
        """Name the holds that would not bind it now: its own, later reservations, and those that it ends before."""
        holds, windows = self.cache.state.holds, self.cache.holds.windows
        if not (self.hold or windows):
            return frozenset()
        ignored = {key for key, window in windows.items() if self.now <= window - self.time_limit}
        for key in ignored if self.queue_node.limited else ():
            # From then on that reservation's quota counts against it, which may change its reason.
            self.wakes.by(math.nextafter(windows[key] - self.time_limit, math.inf))
        if self.hold:
            ignored.update([self.hold.key, *(key for key in windows if holds[key].seq > self.hold.seq)])
        return frozenset(ignored)

    def quota(self, ignored: Collection[str]) -> AvailableQuota:
        reserved = (key for key in self.cache.holds.windows if key not in ignored)
        return AvailableQuota(self.cache.quota_cache, self.queue_node, self.request, ignored, reserved)

    @property
    def bounded(self) -> bool:
        return bool(self.queue_node.limited or self.cache.quota_cache.growing)

    def quota_filter(self) -> QuotaFilter | None:
        if not self.bounded:
            return None
        quota = self.quota(self.ignored)
        return quota.quota_filter(quota.left())

    def place(self, ignored: frozenset[str]) -> tuple[Binding, ...] | NoFit | None:
        """Decide quota and nodes together. None means that a limit forbids it, wherever it went."""
        quota_filter = None
        if self.bounded:
            quota = self.quota(ignored)
            if quota.exceeded(left := quota.left()):
                return None
            quota_filter = quota.quota_filter(left)
        self.cache.holds.show(ignored)
        return self.cache.placer.place(self.request, quota_filter, ignored)

    def bind(self, bindings: tuple[Binding, ...]) -> Bind:
        return Bind(self.pending.key, bindings)

    def new_hold(
        self,
        purpose: Purpose,
        places: tuple[Binding, ...],
        awaits: tuple[Binding, ...] = (),
        start: float | None = None,
        pool: str = "",
    ) -> Hold:
        renewed = self.hold if self.hold and self.hold.purpose is purpose else None
        return Hold(
            key=self.unit.key,
            workload=self.pending.key,
            purpose=purpose,
            places=places,
            pool=pool,
            awaits=awaits,
            start=start,
            seq=self.cache.state.seq,
            since=self.now,
            began=renewed.first_held if renewed else None,
        )

    @property
    def singular(self) -> bool:
        """Say whether its verdict hangs on more of its workload than its signature could hold."""
        return bool(self.pending.begun or self.hold or self.untimed or self.pending.key in self.cache.state.requeued)

    @cached_property
    def signature(self) -> Hashable:
        workload, first = self.pending.workload, self.unit.members[0].pod
        cause = self.cache.state.causes.get(first.key) if self.queue_node.limited else None
        return (
            self.request.signature,
            self.left_out and self.left_out.signature,
            self.unit.lane,
            workload.queue,
            workload.namespace,
            self.priority,
            workload.accounts,
            self.pending.conduct,
            self.time_limit,
            self.may_evict,
            self.barred and self.pending.key,
            # With equal keys the first of a lot is its oldest, who may take the most reservations' room.
            self.could_reclaim and self.pending.order_keys,
            self.preemptible,
            self.starved,
            cause and cause.reason,
            self.singular and self.pending.key,
            self.hold and self.hold.key,
            self.cache.votes.undeclared and self.unit,
        )
