"""One candidate in one state: what it asks, of which queue, and which holds it must respect."""

import math
from collections.abc import Collection, Hashable
from functools import cached_property

from moorage.core.events import Bind
from moorage.core.fold.preemption_backoff import barred_until
from moorage.core.framework.eviction import Reservation
from moorage.core.framework.queueing import Applicant
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding
from moorage.core.model.queue import Amounts
from moorage.core.model.resources import Resources
from moorage.core.planning.ask import Ask
from moorage.core.planning.bench import Bench
from moorage.core.planning.candidates import Candidate
from moorage.core.planning.failure import Failure
from moorage.core.planning.queues.capacity import Region
from moorage.core.planning.queues.fence import Fence
from moorage.core.planning.queues.headroom import Headroom
from moorage.core.planning.queues.tally import Entry, accrue
from moorage.core.planning.room.rights import Rights, change_of
from moorage.core.planning.setback import Wakes
from moorage.core.state.cluster import Deferral


class Case:
    def __init__(self, bench: Bench, candidate: Candidate, now: float) -> None:
        self.bench = bench
        self.candidate = candidate
        self.need = candidate.need
        self.now = now
        self.book = bench.ledger.book(self.need.workload.queue)
        self.ask: Ask = bench.placer.ask(candidate)
        # The whole ask, if a precheck has left members out of it.
        self.left_out: Ask | None = None
        self.hold = bench.state.holds.get(candidate.key)
        self.wakes = Wakes()

    @property
    def own_charges(self) -> list[Entry]:
        """What its hold already adds to its queue's usage."""
        return [entry for entry in self.bench.ledger.held[self.hold.key] if entry.columns] if self.hold else []

    @cached_property
    def time_limit(self) -> float:
        limits = (member.membership.time_limit if member.membership else None for member in self.candidate.members)
        return max(limit or math.inf for limit in limits)

    @property
    def priority(self) -> int:
        if self.need.conduct.own_priorities:
            return max(member.pod.priority for member in self.candidate.members)
        return self.need.workload.priority

    @property
    def may_evict(self) -> bool:
        never = any(member.pod.never_preempts for member in self.candidate.members)
        return not (self.barred or never or self.now < self.evicts_at)

    @cached_property
    def evicts_at(self) -> float:
        delay = self.need.conduct.evicts_after
        return min(member.pod.created for member in self.candidate.members) + delay if delay else -math.inf

    @property
    def untimed(self) -> bool:
        """Say whether it is a gang whose time to gather has yet to begin."""
        return bool(self.need.conduct.gathers and self.need.shortfall and self.need.key not in self.bench.state.stages)

    @cached_property
    def barred(self) -> bool:
        """Say whether it has too often lost its room and evicted others."""
        state = self.bench.state
        until = (
            max(barred_until(state, member, self.hold) for member in self.candidate.members)
            if state.preemption_backoff
            else -math.inf
        )
        if until > self.now:
            self.wakes.by(until)
        return until > self.now

    @property
    def preemptible(self) -> bool:
        return all(member.membership and member.membership.preemptible for member in self.candidate.members)

    @cached_property
    def starves_at(self) -> float:
        reservation = self.bench.policy.tactic(Reservation)
        if reservation is None or self.need.begun:
            return math.inf
        after = self.need.conduct.starves_after
        return min(member.pod.created for member in self.candidate.members) + (
            reservation.after if after is None else after
        )

    @property
    def starved(self) -> bool:
        return self.starves_at <= self.now

    def last_pause(self, purpose: Purpose) -> Deferral | None:
        pause = self.bench.state.requeued.get(self.need.key)
        return pause if pause and pause.purpose is purpose else None

    @property
    def pausing(self) -> Deferral | None:
        """Return its pause, if a hold of its own has lately come to nothing."""
        pause = self.bench.state.requeued.get(self.need.key)
        if pause is None or pause.until <= self.now:
            return None
        self.wakes.by(pause.until, repeats=True)
        return pause

    @cached_property
    def applicant(self) -> Applicant:
        workload, nothing = self.need.workload, dict[str, int]()
        requests: Resources = self.ask.requests
        return Applicant(
            workload=workload,
            queue=self.bench.queues.info(self.book),
            requests=nothing if self.own_charges else requests,
            pools=self.sure_region,
            allocated=self.bench.state.workloads[self.need.key].allocated,
            in_queue=nothing if workload.running else requests,
            admitted=self.need.key in self.book.own.running,
            preemptible=self.preemptible,
        )

    def rights(self, less: Amounts | None = None, requests: Resources | None = None) -> Rights:
        """Judge it without its own hold, and without this much more of its queue's usage."""
        change = change_of(self.bench.queues, self.own_charges, -1)
        for book in self.book.path if less else ():
            accrue(change[book], less or {}, -1)
        return Rights(self.bench.queues, self.book, self.need.workload.priority, requests or self.ask.requests, change)

    @cached_property
    def sure_region(self) -> Region:
        return self.bench.ledger.capacity.confining_all(batch.pods[0] for batch in self.ask.batches)

    @cached_property
    def plain_rights(self) -> Rights:
        return self.rights()

    @cached_property
    def could_reclaim(self) -> bool:
        return self.bench.queues.several and self.plain_rights.could_reclaim(self.sure_region)

    @cached_property
    def seniors(self) -> frozenset[str]:
        """Name the reservations of workloads that have waited longer than this one."""
        held = self.bench.ledger.held
        waiting = {
            key: self.bench.state.workloads[held[key][0].workload] for key in self.bench.holds.windows if held[key]
        }
        return frozenset(
            key for key, workload_pods in waiting.items() if workload_pods.eldest[0] < self.need.workload.created
        )

    @cached_property
    def ignored(self) -> frozenset[str]:
        """Name the holds that would not bind it now: its own, later reservations, and those that it ends before."""
        holds, windows = self.bench.state.holds, self.bench.holds.windows
        if not (self.hold or windows):
            return frozenset()
        ignored = {key for key, window in windows.items() if self.now <= window - self.time_limit}
        for key in ignored if self.book.limited else ():
            # From then on that reservation's quota counts against it, which may change its reason.
            self.wakes.by(math.nextafter(windows[key] - self.time_limit, math.inf))
        if self.hold:
            ignored.update([self.hold.key, *(key for key in windows if holds[key].seq > self.hold.seq)])
        return frozenset(ignored)

    def headroom(self, ignored: Collection[str]) -> Headroom:
        reserved = (key for key in self.bench.holds.windows if key not in ignored)
        return Headroom(self.bench.ledger, self.book, self.ask, ignored, reserved)

    @property
    def bounded(self) -> bool:
        return bool(self.book.limited or self.bench.ledger.growing)

    def fence(self) -> Fence | None:
        if not self.bounded:
            return None
        headroom = self.headroom(self.ignored)
        return headroom.fence(headroom.left())

    def place(self, ignored: frozenset[str]) -> tuple[Binding, ...] | Failure | None:
        """Decide quota and nodes together. None means that a limit forbids it, wherever it went."""
        fence = None
        if self.bounded:
            headroom = self.headroom(ignored)
            if headroom.exceeded(left := headroom.left()):
                return None
            fence = headroom.fence(left)
        self.bench.holds.show(ignored)
        return self.bench.placer.place(self.ask, fence, ignored)

    def bind(self, bindings: tuple[Binding, ...]) -> Bind:
        return Bind(self.need.key, bindings)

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
            key=self.candidate.key,
            workload=self.need.key,
            purpose=purpose,
            places=places,
            pool=pool,
            awaits=awaits,
            start=start,
            seq=self.bench.state.seq,
            since=self.now,
            began=renewed.first_held if renewed else None,
        )

    @property
    def singular(self) -> bool:
        """Say whether its verdict hangs on more of its workload than its signature could hold."""
        return bool(self.need.begun or self.hold or self.untimed or self.need.key in self.bench.state.requeued)

    @cached_property
    def signature(self) -> Hashable:
        workload, first = self.need.workload, self.candidate.members[0].pod
        cause = self.bench.state.causes.get(first.key) if self.book.limited else None
        return (
            self.ask.signature,
            self.left_out and self.left_out.signature,
            self.candidate.lane,
            workload.queue,
            workload.namespace,
            self.priority,
            workload.accounts,
            self.need.conduct,
            self.time_limit,
            self.may_evict,
            self.barred and self.need.key,
            # With equal keys the first of a lot is its oldest, who may take the most reservations' room.
            self.could_reclaim and self.need.order_keys,
            self.preemptible,
            self.starved,
            cause and cause.reason,
            self.singular and self.need.key,
            self.hold and self.hold.key,
            self.bench.votes.undeclared and self.candidate,
        )
