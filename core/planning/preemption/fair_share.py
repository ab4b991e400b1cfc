"""The victims of pods that preempt: lower priorities in their own queue, and weaker claims in other queues."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, takewhile

from moorage.core.errors import blame
from moorage.core.framework.eviction import Reservation, Victim
from moorage.core.framework.queueing import Claim
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import accrue, total
from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.grace import capped_graces
from moorage.core.planning.preemption.lost_work import Progress
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod
from moorage.core.planning.quota.entitlement import Entitlement, change_of
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import Footprint, SortedRanks, VictimRank, merged

# The tier of the preemptor's own queue, whose pods go only after all that can be reclaimed from others.
_OWN = max(Claim) + 1
# The nodes come in the order of their least work, so the cheapest is nearly always among the first.
_NODES_WITH_LEAST_WORK = 32
# Of equal losses, that of fewer pods is the cheaper.
_PER_POD = 1e-6
# Each better claim makes a victim's work count so many times as much.
_PER_CLAIM = 4
# The preemptor's wait for a victim that takes longer than usual to leave counts so many times, beside lost work.
_PER_DELAY, _USUAL_GRACE_SECONDS = 4, 30

# A queue, and which resources some of its pods use in which pools.
_Use = tuple[QueueNode, Footprint]


class FairShareVictims(EvictablePods):
    """The running pods that an entitlement allows the preemptor to evict.

    Attributes:
        _across: Other queues' pods may be victims.
        _with_own_victims: The entitlement holds only if lower priorities of the preemptor's own queue go too.
        _spared: The classes of victim that `unsafe_victims` found in earlier plans. They are left alone.
        _past_budgets: No disruption budget protects those that a guarantee takes back.
        _by_lost_work: Victims are priced by the work that they would lose. Dialects keep to their own order.
        _change: What the victims so far add to each queue's usage, which is negative.
    """

    def __init__(
        self,
        ctx: CycleContext,
        entitlement: Entitlement,
        *,
        across: bool,
        with_own_victims: bool,
        spared: Collection[Hashable],
        past_budgets: bool = False,
    ) -> None:
        super().__init__(ctx)
        self._past_budgets = past_budgets
        self._entitlement = entitlement
        self._own_queue = ctx.queue_node
        self._charges = ctx.cache.quota_cache.pod_charges
        self._across = across
        self._with_own_victims = with_own_victims
        self._spared = spared
        reservation = ctx.cache.policy.tactic(Reservation)
        self._starves_after = reservation.after if reservation else math.inf
        self._change: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
        self._claims: dict[_Use, Claim | None] = {}
        self._by_lost_work = ctx.queue_node.isolated_root is None
        if self._by_lost_work:
            self.nodes_to_compare = _NODES_WITH_LEAST_WORK
        self._own_size, _ = dominant_resource(ctx.request.requests, self._quota_cache.capacity)
        self._yielding: dict[tuple[str, tuple[str, ...]], bool] = {}
        self._uses_of_gang: dict[str, tuple[_Use, ...]] = {}

    def work_to_weigh(self) -> list[Progress]:
        """List the work of the victims that must be worth it. Those that a guarantee takes back need not be."""
        return [self._progress_of(each.key) for each in self._taken_pods() if not self._yields_to_guarantee(each.key)]

    def least_losses(self) -> list[tuple[float, Pod]]:
        """List the possible victims, each with the work of its own that would be weighed, in the order of that."""
        keys, members = (key for _, _, key in self._ranked()), self._state.members
        losses = (
            (0.0 if self._yields_to_guarantee(key) else self._progress_of(key).weighed_at(self._now), key)
            for key in keys
        )
        return [(loss, members[key].pod) for loss, key in sorted(losses)]

    def could_justify(self, pods: Iterable[Pod]) -> bool:
        """Say whether the entitlement could hold if no more than these pods went."""
        if not self._with_own_victims:
            return True
        own = [charge for pod in pods if (charge := self._charges[pod.key]).queue == self._own_queue.name]
        less = change_of(self._queues, own, 1)[self._own_queue]
        return bool(own) and self._ctx.entitlement(less).could_reclaim(self._ctx.sure_region)

    def _yields_to_guarantee(self, pod: str) -> bool:
        if (key := (self._charges[pod].queue, self._charges[pod].pools)) not in self._yielding:
            other = self._quota_cache.queue_node(key[0])
            self._yielding[key] = self._entitlement.guarantee_against(other, key[1]) > Claim.FAIR
        return self._yielding[key]

    def _may_break_budgets(self, running: RunningPod) -> bool:
        return self._past_budgets and self._yields_to_guarantee(running.key)

    def _grace_of(self, key: str) -> int:
        pod = self._state.members[key].pod
        if pod.grace <= _USUAL_GRACE_SECONDS:
            return pod.grace
        return capped_graces([pod], self._ctx.cache).get(key, pod.grace)

    def _size_of(self, pods: Collection[str]) -> float:
        """Price the work that they would lose, and the time for which they and the preemptor would do none."""
        if not self._by_lost_work:
            return len(pods)
        time, progress = self._ctx.prices_at, [(self._progress_of(key), self._grace_of(key)) for key in pods]
        price = sum(each.lost_at(time) + each.size * (grace + 1) + _PER_POD for each, grace in progress)
        slowest = max(grace for _, grace in progress)
        price += _PER_DELAY * self._own_size * max(slowest - _USUAL_GRACE_SECONDS, 0)
        running = self._look_up(next(iter(pods)))
        claim = running and self._claims.get((running.queue_node, self._running_pods.footprint(running.key)))
        return float(price * _PER_CLAIM ** (claim or 0))

    def justified(self) -> bool:
        return not self._with_own_victims or self._is_entitled(self._ctx.entitlement(self._own_victims()))

    def justifies(self, pod: Pod) -> bool:
        return not pod.terminating and self._charges[pod.key].queue == self._own_queue.name

    def unsafe_victims(self, bindings: Collection[Binding]) -> set[Hashable]:
        """Name the classes of victim that could come back after the finished plan, and evict the preemptor.

        Each was judged when it was taken, by the least that the preemptor might need. A larger victim may have followed
        it, and the members that are placed may be larger too.
        """
        others = [running for running in self._taken_pods() if running.queue_node is not self._own_queue]
        if not others:
            return set()
        placed = total(self._charges[binding.pod].requests for binding in bindings)
        mine = self._ctx.entitlement(self._own_victims(), placed, by_guarantee=self._entitlement.by_guarantee)
        classes = {self._class_of(running): running for running in others}
        if not self._is_entitled(mine):
            return set(classes)
        return {key for key, running in classes.items() if self._could_preempt_back(running, mine)}

    def _could_preempt_back(self, running: RunningPod, mine: Entitlement) -> bool:
        """Say whether this victim, once pending again, would have a stronger claim than the preemptor."""
        region, queue_node = self._charges[running.key].pools, running.queue_node
        members = [running.pod] if running.gang.viable else [member.pod for member in running.gang.running]
        change = {each: dict(amounts) for each, amounts in self._change.items()}
        # Like the preemptor, it could count on evicting the lower priorities that are left in its own queue.
        if queue_node.preempts_within and (lower := self._running_pods.below(queue_node.name, running.gang.priority)):
            for other in self._taken_pods():
                if other.queue_node is queue_node and other.pod.priority < running.gang.priority:
                    accrue(lower, charges(cost_of(other.pod), self._charges[other.key].pools), -1)
            for each in queue_node.path:
                accrue(change[each], lower, -1)
        theirs = Entitlement(self._queues, queue_node, running.gang.priority, total(map(cost_of, members)), change)
        if not theirs.across:
            return False
        # A claim that assumes its own victims is lost once its queue's other work starts again, so it loses a tie.
        their_claim, my_claim = theirs.claim_against(mine.queue_node, region), mine.claim_against(queue_node, region)
        return their_claim >= my_claim if self._with_own_victims else their_claim > my_claim

    def _is_entitled(self, entitlement: Entitlement) -> bool:
        """Say whether every victim from another queue has a weaker claim than this entitlement."""
        others = (running for running in self._taken_pods() if running.queue_node is not self._own_queue)
        judged = {self._judged_by(each, whole=not each.gang.viable) for each in others}
        return all(any(entitlement.weaker_claim(*each, {}) is not None for each in uses) for uses in judged)

    def _judged_by(self, running: RunningPod, *, whole: bool) -> tuple[_Use, ...]:
        """Return the uses by which a pod is judged. It may go if the claim to any of them is weaker.

        A native gang that goes whole is judged by all its members' too. Otherwise one member within a guarantee would
        protect all that the others borrow.
        """
        own = running.queue_node, self._running_pods.footprint(running.key)
        if not (whole and self._by_lost_work and running.gang.is_tied):
            return (own,)
        if (key := self._charges[running.key].workload) not in self._uses_of_gang:
            by_queue: dict[str, set[Footprint]] = defaultdict(set)
            for charge in filter(None, (self._charges.get(member.pod.key) for member in running.gang.running)):
                by_queue[charge.queue].add(Footprint(charge.pools, frozenset(charge.requests)))
            self._uses_of_gang[key] = tuple(
                (self._quota_cache.queue_node(queue), footprint)
                for queue in sorted(by_queue.keys() - {self._own_queue.name})
                for footprint in _of_devices(by_queue[queue])
            )
        return own, *self._uses_of_gang[key]

    def _own_victims(self) -> Amounts:
        """Return the quota of the victims that are in the preemptor's own queue."""
        own = (self._charges[each.key] for each in self._taken_pods() if each.queue_node is self._own_queue)
        return change_of(self._queues, own, 1)[self._own_queue]

    def _taken_pods(self) -> Iterator[RunningPod]:
        return filter(None, map(self._look_up, self.taken))

    def _class_of(self, running: RunningPod) -> Hashable:
        """Return a key that is equal for victims that are interchangeable, as far as fair shares go."""
        gang, pools = running.gang, self._charges[running.key].pools
        return running.queue_node, gang.priority, gang.size, pools, *sorted(cost_of(running.pod).items())

    @cached_property
    def _by_claim(self) -> dict[Claim, list[tuple[str, SortedRanks]]]:
        """Other queues' pods whose claim is weaker before any victim is taken, by that claim."""
        if not self._across:
            return {}
        found: dict[Claim, list[tuple[str, SortedRanks]]] = defaultdict(list)
        for queue, footprints in self._running_pods.by_queue.items():
            if queue != self._own_queue.name:
                for footprint, ranks in footprints.items():
                    claim = self._entitlement.weaker_claim(self._quota_cache.queue_node(queue), footprint, {})
                    if claim is not None:
                        found[claim].append((queue, ranks))
        return found

    @cached_property
    def _reclaimable_queues(self) -> set[str]:
        return {queue for lists in self._by_claim.values() for queue, _ in lists}

    def may_be_victim(self, pod: Pod) -> bool:
        if pod.terminating or (charge := self._charges.get(pod.key)) is None:
            return pod.terminating
        if charge.queue == self._own_queue.name:
            return pod.priority < self._entitlement.priority
        return charge.queue in self._reclaimable_queues

    def _ranked(self) -> Iterator[VictimRank]:
        by_claim = [lists for _, lists in sorted(self._by_claim.items())]
        if self._by_lost_work:
            yield from self._running_pods.least_unsaved_first(chain(*by_claim), self._ctx.prices_at)
        else:
            yield from chain(*(merged(ranks for _, ranks in lists) for lists in by_claim))
        if self._entitlement.within:
            own = self._running_pods.of_queue(self._own_queue.name)
            yield from takewhile(lambda rank: rank[0] < self._entitlement.priority, own)

    def _tier(self, running: RunningPod, extra: bool) -> int | None:
        if running.queue_node is self._own_queue:
            return _OWN if self._entitlement.within and running.gang.priority < self._entitlement.priority else None
        if not self._across or (self._spared and self._class_of(running) in self._spared):
            return None
        claim = None
        for key in self._judged_by(running, whole=not extra):
            if key not in self._claims:
                self._claims[key] = self._entitlement.weaker_claim(*key, self._change)
            if (claim := self._claims[key]) is not None:
                break
        if claim is None or (not extra and self._is_safe_after_starving(running)):
            return None
        # By lost work, the claim counts in the price instead.
        return 0 if self._by_lost_work else claim

    def _is_safe_after_starving(self, running: RunningPod) -> bool:
        """Say whether a pod that starved before it started is still safe from a claim to a mere fair share.

        That lasts until its time limit or, without one, for as long as it waited.
        """
        if (waited := running.started - running.pod.created) < self._starves_after:
            return False
        until = self._running_pods.deadline(running.key)
        until = until if until < math.inf else running.started + waited
        region = self._charges[running.key].pools
        if until <= self._now or not self._entitlement.yields_to(running.queue_node, running.gang.allocated, region):
            return False
        self.retry_at = min(self.retry_at, until)
        return True

    def _cost(self, victim: Victim) -> Cost | None:
        parent = self._own_queue.parent
        if parent and parent.sharing and (victim_cost := parent.sharing[1].victim_cost):
            with blame(parent.sharing[0]):
                return tuple(map(float, victim_cost(victim, self._queues.view)))
        assert self._own_queue.preemption is not None
        plugin, preemption = self._own_queue.preemption
        with blame(plugin):
            return tuple(map(float, preemption.cost(victim)))

    def _on_counted(self, running: RunningPod, times: int) -> None:
        if self._across:
            amounts = charges(cost_of(running.pod), self._charges[running.key].pools)
            for queue_node in running.queue_node.path:
                accrue(self._change[queue_node], amounts, -times)
            self._claims.clear()


def _of_devices(footprints: set[Footprint]) -> list[Footprint]:
    """Keep a gang's footprints that have devices, if any do, and add to each the gang's other resources.

    So a launcher that borrows CPU does not cost a gang the GPUs of its guarantee.
    """
    plain = frozenset(name for each in footprints for name in each.resources if "/" not in name)
    kept = [each for each in footprints if each.resources - plain] or footprints
    widened = (Footprint(each.region, each.resources | plain) for each in kept)
    return sorted(widened, key=lambda each: (each.region, sorted(each.resources)))
