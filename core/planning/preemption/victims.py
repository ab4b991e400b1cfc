"""The sources of victims: which pods a search may take, at what cost, and which it has taken so far.

`VictimSource` is the interface. `EvictablePods` adds what holds for every eviction: a gang keeps its minimum or goes
whole, and shields and disruption budgets are respected.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from moorage.core.errors import blame
from moorage.core.framework.eviction import Budget, Shield, Victim
from moorage.core.framework.view import View
from moorage.core.model.pod import Pod
from moorage.core.model.set_choice import SetChoice, has_choice
from moorage.core.model.workload import WHOLE, Member, MemberPhase, Membership, enclosing_sets, in_sets, minimums
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.lost_work import Progress
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.holds import overdue_at
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import VictimRank
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

Cost = tuple[float, ...]


class VictimGroup(NamedTuple):
    """Pods that go together or not at all, such as a gang at its minimum.

    Attributes:
        pods: By key.
        cost, size, tiebreak: Compared in this order, the lowest going first. `size` adds up over groups. It is the
            work that would be lost or, where that is not priced, how many pods are evicted.
    """

    pods: Mapping[str, Pod]
    cost: Cost
    size: float
    tiebreak: float = 0.0


class VictimSource(ABC):
    """The possible victims of one search, and those that it has `taken` so far, by key.

    `nodes_to_compare` is how many nodes are priced before the cheapest so far will do.
    """

    nodes_to_compare: int

    def __init__(self) -> None:
        self.taken: dict[str, Pod] = {}

    @abstractmethod
    def cheapest_first(self) -> Iterator[Pod]:
        """Yield the pods that might be victims, roughly the cheapest first."""

    @abstractmethod
    def group_of(self, pod: Pod) -> VictimGroup | None:
        """Return all that must go if this pod does, or None if that is not allowed beside what is taken."""

    def may_be_victim(self, pod: Pod) -> bool:
        """A quick test, which every pod that has a group passes."""
        return True

    def take(self, pods: Collection[Pod]) -> None:
        self.taken.update((pod.key, pod) for pod in pods)

    def give_back(self, pods: Collection[Pod]) -> None:
        for pod in pods:
            del self.taken[pod.key]

    def can_spare(self, given_back: Iterable[Pod]) -> bool:
        """Say whether these pods, just given back, may stay while the other victims go."""
        return True

    def whole_gangs(self) -> Iterator[list[Pod]]:
        """Yield the taken pods of each gang that goes whole."""
        return iter(())

    def justified(self) -> bool:
        """Say whether the preemptor is entitled to all that is taken."""
        return True

    def justifies(self, pod: Pod) -> bool:
        """Say whether taking this pod too would add to its entitlement."""
        return False


# A terminating pod costs nothing to wait for, unless its grace period is longer than this. It is then the last resort.
_SOON_SECONDS = 3600.0
# The first key of the cost of victims that break a disruption budget. It is above every tier.
_PAST_BUDGETS = 100


class _Gang:
    """A running workload, and how much of it a search has taken.

    Attributes:
        size, taken: How many members it has, and how many of those are taken.
        irreplaceable_taken: How many of the taken are pods that its job cannot do without.
        is_tied: Its pods can be evicted only together, since it needs more than one or can do without none.
        spare: How many members each pod set still has beyond its minimum. An admitted job has none.
    """

    def __init__(self, workload_pods: WorkloadPods) -> None:
        self._workload_pods = workload_pods
        self.priority = workload_pods.priority
        self.allocated = workload_pods.allocated
        self.size = self.taken = 0
        self.irreplaceable_taken = 0
        self._is_admitted = any(traits.membership.admission for traits in workload_pods.groups)
        self.spare: dict[str, int] = {}
        least: dict[str, int] = {}
        fewest: dict[str, int] = {}
        for membership, group in workload_pods.having(MemberPhase.STARTED):
            self.size += len(group)
            least |= {name: max(minimum, least.get(name, 0)) for name, minimum in minimums(membership).items()}
            if membership.fewest is not None:
                fewest[membership.pod_set] = membership.fewest
            for name in enclosing_sets(membership):
                self.spare[name] = self.spare.get(name, 0) + len(group)
        for name, count in fewest.items():
            least[WHOLE] -= max(least[name] - count, 0)
            least[name] = min(least[name], count)
        can_lose_one = any(membership.replaceable for membership, _ in workload_pods.having(MemberPhase.STARTED))
        self.is_tied = max(least.values(), default=0) > 1 or (self.size > 1 and not can_lose_one)
        self.spare = {name: self.spare.get(name, 0) - minimum for name, minimum in least.items()}
        if self._is_admitted:
            self.size = len(self.running)
            self.spare = Counter({WHOLE: 0})

    @cached_property
    def running(self) -> list[Member]:
        return self._workload_pods.holding() if self._is_admitted else self._workload_pods.running()

    @property
    def viable(self) -> bool:
        """Whether it can go on without the pods that are taken."""
        return not self.irreplaceable_taken and min(self.spare.values()) >= 0

    def extra_with(self, running: "RunningPod") -> Sequence[Member] | None:
        """List the other pods that must go with this one, or return None if the gang cannot then go on."""
        return () if all(self.spare[name] > 0 for name in running.sets) else None


class _GangWithChoice(_Gang):
    """A workload that needs only some of its pod sets. It can lose the others, each whole."""

    def __init__(self, workload_pods: WorkloadPods, membership: Membership) -> None:
        super().__init__(workload_pods)
        self._membership, self._started = membership, workload_pods.count(MemberPhase.STARTED)
        self._spare_at_first, self._broken = dict(self.spare), workload_pods.broken_sets()

    @property
    def viable(self) -> bool:
        return not self.irreplaceable_taken and self._goes_on_with(self._left())

    def extra_with(self, running: "RunningPod") -> Sequence[Member] | None:
        if self._goes_on_with(self._left() - Counter(running.sets)):
            return ()
        for at, name in enumerate(running.sets[:-1]):
            members, left = in_sets(self.running, {name}), self._left()
            memberships = [each.membership for each in members if each.membership]
            left.subtract(dict.fromkeys(running.sets[at + 1 :], left[name]))
            for inner in {each for membership in memberships for each in enclosing_sets(membership)}:
                left[inner] *= inner in running.sets[at + 1 :]
            if all(each.replaceable for each in memberships) and self._goes_on_with(left):
                return members
        return None

    def _left(self) -> Counter[str]:
        """Count the started pods that are not taken, by pod set."""
        return self._started - Counter({name: count - self.spare[name] for name, count in self._spare_at_first.items()})

    def _goes_on_with(self, left: Counter[str]) -> bool:
        choice = SetChoice(self._membership, left)
        return not choice.lack(WHOLE) and self._broken.issuperset(choice.broken())


def _gang_of(workload_pods: WorkloadPods, membership: Membership) -> _Gang:
    if has_choice(membership) and not membership.admission:
        return _GangWithChoice(workload_pods, membership)
    return _Gang(workload_pods)


class RunningPod(NamedTuple):
    """One of our running pods, as a possible victim.

    Attributes:
        sets: The pod sets that it is in.
        allowances: The disruption budgets that its eviction draws on, each with how many evictions it allows.
        preemptible, worth, replaceable: As in its `Membership`.
    """

    key: str
    pod: Pod
    queue_node: QueueNode
    gang: _Gang
    sets: tuple[str, ...]
    started: float
    preemptible: bool
    worth: int
    allowances: Mapping[str, int]
    replaceable: bool


class EvictablePods(VictimSource):
    """The base of the sources that evict. A subclass gives `_ranked`, `_tier` and `_cost`.

    Pods that are terminating already go first, since waiting for them evicts nobody.

    Attributes:
        retry_at: When the first pod that was passed over loses its protection.
        met_a_budget: Some victim was beyond a disruption budget.
        _spent: How many of the taken pods draw on each disruption budget.
    """

    nodes_to_compare = 100

    def __init__(self, ctx: CycleContext) -> None:
        super().__init__()
        self._ctx = ctx
        self._state = ctx.cache.state
        self._queues = ctx.cache.queues
        self._quota_cache = ctx.cache.quota_cache
        self._running_pods = ctx.cache.quota_cache.running_pods
        self._preemptor = ctx.pending.key
        self._now = ctx.now
        self._policy = ctx.cache.policy
        self._budgets = [(plugin, budget) for plugin, budget in self._policy.shields if isinstance(budget, Budget)]
        self._gangs: dict[str, _Gang] = {}
        self._costs: dict[tuple[str, bool], Cost | None] = {}
        self._looked_up: dict[str, RunningPod | None] = {}
        self._spent: Counter[str] = Counter()
        self._progress: dict[str, Progress] = {}
        self._surplus: dict[QueueNode, set[str]] = {}
        self._least_protection: dict[_Gang, tuple[bool, float]] = {}
        self.retry_at = math.inf
        self.met_a_budget = False

    @abstractmethod
    def _ranked(self) -> Iterator[VictimRank]:
        """Yield the running pods that might be victims, roughly the cheapest first."""

    @abstractmethod
    def _tier(self, running: RunningPod, extra: bool) -> int | None:
        """Return the first key of the pod's cost, or None if it may not go. `extra`: its gang can spare it.

        Unlike `_cost` it is not cached, so it may depend on what is taken.
        """

    @abstractmethod
    def _cost(self, victim: Victim) -> Cost | None:
        """Return what its eviction costs, the lowest going first; or None if it may not go."""

    def cheapest_first(self) -> Iterator[Pod]:
        yield from (pod for _, pod in sorted(self._running_pods.terminating.items()))
        yield from (self._state.members[key].pod for _, _, key in self._ranked())

    def group_of(self, pod: Pod) -> VictimGroup | None:
        key = pod.key
        if pod.terminating:
            cost: Cost = () if pod.leaves - _SOON_SECONDS <= self._now else (math.inf,)
            self.retry_at = min(self.retry_at, pod.leaves - _SOON_SECONDS) if cost else self.retry_at
            return VictimGroup({key: pod}, cost, 0, -math.inf) if self._now < overdue_at(pod) else None
        if (running := self._look_up(key)) is None:
            return None
        gang = running.gang
        can_go_on = running.replaceable and gang.size - gang.taken > 1 and gang.viable
        others = gang.extra_with(running) if can_go_on else None
        extra = others is not None
        if (own_cost := self._cost_of_pod(running, extra)) is None:
            return None
        pods, cost, started = {key: pod}, own_cost, running.started
        if not extra and gang.size - gang.taken > 1:
            others = gang.running
        if others:
            for other in (member.pod for member in others if member.pod.key not in self.taken):
                if (peer := self._look_up(other.key)) is None or (its_cost := self._cost_of_pod(peer, extra)) is None:
                    return None
                pods[other.key], cost, started = other, max(cost, its_cost), min(started, peer.started)
        if not self._within_budgets(pods):
            self.met_a_budget = True
            if not self._may_break_budgets(running):
                return None
            cost = (_PAST_BUDGETS, *cost)
        return VictimGroup(pods, cost, self._size_of(pods), -started)

    def _may_break_budgets(self, running: RunningPod) -> bool:
        """Say whether the pod may go, as a last resort, though a disruption budget forbids that."""
        return False

    def work_to_weigh(self) -> list[Progress]:
        """List the work of the victims so far, which must be worth the eviction."""
        return [self._progress_of(key) for key in self.taken if self._look_up(key)]

    def _progress_of(self, key: str) -> Progress:
        if key not in self._progress:
            size, _ = dominant_resource(self._quota_cache.pod_charges[key].requests, self._quota_cache.capacity)
            self._progress[key] = Progress(size, *self._running_pods.unsaved(key))
        return self._progress[key]

    def _size_of(self, pods: Collection[str]) -> float:
        """Return the `size` of a group of these running pods."""
        return len(pods)

    def take(self, pods: Collection[Pod]) -> None:
        super().take(pods)
        self._count(pods, 1)

    def give_back(self, pods: Collection[Pod]) -> None:
        super().give_back(pods)
        self._count(pods, -1)

    def can_spare(self, given_back: Iterable[Pod]) -> bool:
        spared = filter(None, (self._look_up(pod.key) for pod in given_back))
        return all(each.gang.viable or not each.gang.taken for each in spared)

    def whole_gangs(self) -> Iterator[list[Pod]]:
        whole = [gang for _, gang in sorted(self._gangs.items()) if gang.taken > 1 and not gang.viable]
        return ([member.pod for member in gang.running] for gang in whole)

    def _count(self, pods: Iterable[Pod], times: int) -> None:
        """Count these pods as taken (1) or as given back (-1), in their gangs and budgets."""
        for running in filter(None, (self._look_up(pod.key) for pod in pods)):
            running.gang.taken += times
            running.gang.irreplaceable_taken += 0 if running.replaceable else times
            for name in running.sets:
                running.gang.spare[name] -= times
            for name in running.allowances:
                self._spent[name] += times
            self._on_counted(running, times)

    def _on_counted(self, running: RunningPod, times: int) -> None:
        """A hook for subclasses: a pod was taken (1) or given back (-1)."""

    def _look_up(self, key: str) -> RunningPod | None:
        """Look up a possible victim. A pod that is not ours, not running or the preemptor's own gives None."""
        if key not in self._looked_up:
            charge, self._looked_up[key] = self._quota_cache.pod_charges.get(key), None
            if charge and "allocated" in charge.columns and charge.workload != self._preemptor:
                member = self._state.members[key]
                assert member.membership is not None
                if charge.workload not in self._gangs:
                    self._gangs[charge.workload] = _gang_of(self._state.workloads[charge.workload], member.membership)
                self._looked_up[key] = RunningPod(
                    key,
                    member.pod,
                    self._quota_cache.queue_node(charge.queue),
                    self._gangs[charge.workload],
                    enclosing_sets(member.membership),
                    self._state.starts[key],
                    member.membership.preemptible,
                    member.membership.worth,
                    self._allowances(member.pod),
                    member.membership.replaceable,
                )
        return self._looked_up[key]

    def _cost_of_pod(self, running: RunningPod, extra: bool) -> Cost | None:
        """Return one pod's tier and cost, or None if it may not be evicted."""
        reachable = running.queue_node.isolated_root is self._ctx.queue_node.isolated_root
        if not reachable or (tier := self._tier(running, extra)) is None:
            return None
        if (key := (running.key, extra)) not in self._costs:
            preemptible, started = self._protection(running, extra)
            victim = Victim(
                pod=running.pod,
                queue=self._queues.info(running.queue_node),
                priority=running.gang.priority,
                preemptible=preemptible,
                started=started,
                extra=extra,
                worth=running.worth,
                asker=self._queues.info(self._ctx.queue_node),
                asker_priority=self._ctx.priority,
            )
            self._costs[key] = None if self._is_shielded(victim) else self._cost(victim)
        cost = self._costs[key]
        return None if cost is None else (tier, *cost)

    def _protection(self, running: RunningPod, extra: bool) -> tuple[bool, float]:
        """Return whether the pod counts as preemptible, and as of when it has run.

        Against another native queue, a gang that must go whole is as safe as its least safe member. Otherwise one young
        or non-preemptible pod that joined it would protect all the rest.
        """
        if running.queue_node is self._ctx.queue_node or running.queue_node.isolated_root:
            return running.preemptible, running.started
        if extra or not running.gang.is_tied:
            return running.preemptible or self._is_surplus(running), running.started
        if running.gang not in self._least_protection:
            peers = list(filter(None, (self._look_up(member.pod.key) for member in running.gang.running))) or [running]
            preemptible = any(each.preemptible or self._is_surplus(each) for each in peers)
            self._least_protection[running.gang] = preemptible, min(each.started for each in peers)
        return self._least_protection[running.gang]

    def _is_surplus(self, running: RunningPod) -> bool:
        """Say whether it is one of the newest replicas, by which a rollout has gone beyond a guarantee."""
        for each in running.queue_node.path:
            if each not in self._surplus:
                self._surplus[each] = set(surplus_replicas(each, self._quota_cache, self._state))
        return any(running.key in self._surplus[each] for each in running.queue_node.path)

    def _is_shielded(self, victim: Victim) -> bool:
        until = shielded_until(victim, self._state, self._policy, self._queues.view)
        if until > self._now:
            self.retry_at = min(self.retry_at, until)
        return until > self._now

    def _within_budgets(self, pods: Iterable[str]) -> bool:
        """Say whether the disruption budgets allow these evictions, beside those taken and in flight."""
        allowances = [each for key in pods if (running := self._looked_up[key]) for each in running.allowances.items()]
        if not allowances:
            return True
        drawn = Counter(name for name, _ in allowances)
        return all(self._in_flight[name] + self._spent[name] + drawn[name] <= most for name, most in allowances)

    @cached_property
    def _in_flight(self) -> Counter[str]:
        """Evictions that are decided, and that no budget's status has seen yet."""
        return Counter(name for key in self._state.evicting for name in self._allowances(self._state.pods[key]))

    def _allowances(self, pod: Pod) -> Mapping[str, int]:
        allowances: dict[str, int] = {}
        if not pod.expected:
            for plugin, budget in self._budgets:
                with blame(plugin):
                    for name, most in budget.allowances(pod, self._queues.view).items():
                        allowances[f"{plugin}/{name}"] = int(most)
        return allowances


def surplus_replicas(queue_node: QueueNode, quota_cache: QuotaCache, state: ClusterState) -> Iterator[str]:
    """Yield the newest of Deployments' non-preemptible pods, until the rest of such work is within the guarantee."""
    usage = queue_node.total
    if all(usage.non_preemptible.get(account, 0) <= amount for account, amount in queue_node.guarantee.items()):
        return
    keys = (member.pod.key for key in usage.running for member in state.workloads[key].holding())
    held = {
        key: each for key in keys if (each := quota_cache.pod_charges.get(key)) and "non_preemptible" in each.columns
    }
    held = {key: each for key, each in held.items() if queue_node in quota_cache.queue_node(each.queue).path}
    guarantees = ((account, amount) for account, amount in queue_node.guarantee.items() if amount)
    excess = {
        account: sum(each.amount_in(account) for each in held.values()) - amount for account, amount in guarantees
    }
    for key in sorted(held, key=lambda key: (state.starts[key], key), reverse=True):
        is_replica = (terms := state.start_terms.get(key)) and terms.replica
        if is_replica and any(amount > 0 and held[key].amount_in(account) for account, amount in excess.items()):
            excess = {account: amount - held[key].amount_in(account) for account, amount in excess.items()}
            yield key


def shielded_until(victim: Victim, state: ClusterState, policy: Policy, view: View) -> float:
    """Return until when the pod is protected, by a plugin's shield or by the backoff after a refused eviction."""
    until = state.eviction_backoff.get(victim.pod.key, -math.inf)
    for plugin, shield in policy.shields:
        with blame(plugin):
            if isinstance(shield, Shield) and (time := shield.until(victim, view)) is not None:
                until = max(until, float(time))
    return until
