"""The pods that a plan may count on going, and those that it so far does.

Who may be evicted, given who already is: gangs stay whole or at their minimum, and shields and budgets hold.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import Budget, Shield, Victim
from moorage.core.framework.view import View
from moorage.core.model.pod import Pod
from moorage.core.model.workload import WHOLE, Member, MemberPhase, enclosing_sets, minimums
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.context import CycleContext
from moorage.core.planning.quota.holds import overdue_at
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import VictimRank
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

Cost = tuple[float, ...]


class VictimGroup(NamedTuple):
    """Pods that go together or not at all."""

    pods: Mapping[str, Pod]
    cost: Cost
    # How many pods it costs, and what settles a tie.
    size: int
    tiebreak: float = 0.0


class VictimSource(ABC):
    # How many nodes' offers to compare before the best so far will do.
    patience: int

    def __init__(self) -> None:
        self.taken: dict[str, Pod] = {}

    @abstractmethod
    def stream(self) -> Iterator[Pod]:
        """Yield the pods that may be able to go, roughly the cheapest first."""

    @abstractmethod
    def unit(self, pod: Pod) -> VictimGroup | None:
        """Return what must go if this pod does, or None if that may not, beside what is taken."""

    def might_go(self, pod: Pod) -> bool:
        """A quick test, which every pod that has a unit passes."""
        return True

    def take(self, pods: Collection[Pod]) -> None:
        self.taken.update((pod.key, pod) for pod in pods)

    def give_back(self, pods: Collection[Pod]) -> None:
        for pod in pods:
            del self.taken[pod.key]

    def coherent(self, given_back: Iterable[Pod]) -> bool:
        """Say whether these may stay while the rest go."""
        return True

    def gangs(self) -> Iterator[list[Pod]]:
        """Yield the taken pods of each gang that goes whole."""
        return iter(())

    def justified(self) -> bool:
        """Say whether the asker is entitled to all that is taken."""
        return True

    def justifies(self, pod: Pod) -> bool:
        """Say whether taking this pod too would add to its entitlement."""
        return False


# A terminating pod costs nothing to wait for, unless its grace period is longer than this. It is then the last resort.
_SOON_SECONDS = 3600.0


class _Gang:
    def __init__(self, workload_pods: WorkloadPods) -> None:
        self._workload_pods = workload_pods
        self.priority = workload_pods.priority
        self.allocated = workload_pods.allocated
        self.size = self.taken = 0
        # How many of the taken pods its job cannot do without.
        self.vital_taken = 0
        self._whole = any(traits.membership.admission for traits in workload_pods.groups)
        # How many members each pod set still has beyond its minimum.
        self.spare: dict[str, int] = {}
        least: dict[str, int] = {}
        for membership, group in workload_pods.having(MemberPhase.STARTED):
            self.size += len(group)
            least |= {name: max(minimum, least.get(name, 0)) for name, minimum in minimums(membership).items()}
            for name in enclosing_sets(membership):
                self.spare[name] = self.spare.get(name, 0) + len(group)
        fewest = {
            each.pod_set: each.fewest
            for each, _ in workload_pods.having(MemberPhase.STARTED)
            if each.fewest is not None
        }
        for name, count in fewest.items():
            least[WHOLE] -= max(least[name] - count, 0)
            least[name] = min(least[name], count)
        self.spare = {name: self.spare.get(name, 0) - minimum for name, minimum in least.items()}
        if self._whole:
            self.size = len(self.running)
            self.spare = Counter({WHOLE: 0})

    @cached_property
    def running(self) -> list[Member]:
        return self._workload_pods.holding() if self._whole else self._workload_pods.running()

    @property
    def viable(self) -> bool:
        return not self.vital_taken and min(self.spare.values()) >= 0


class RunningPod(NamedTuple):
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
    patience = 100

    def __init__(self, ctx: CycleContext) -> None:
        super().__init__()
        self._ctx = ctx
        self._state = ctx.cache.state
        self._queues = ctx.cache.queues
        self._quota_cache = ctx.cache.quota_cache
        self._asker = ctx.pending.key
        self._now = ctx.now
        self._policy = ctx.cache.policy
        self._budgets = [(plugin, budget) for plugin, budget in self._policy.shields if isinstance(budget, Budget)]
        self._gangs: dict[str, _Gang] = {}
        self._prices: dict[tuple[str, bool], Cost | None] = {}
        self._tenants: dict[str, RunningPod | None] = {}
        self._spent: Counter[str] = Counter()
        # When a pod that was passed over loses its shield.
        self.retry_at = math.inf

    @abstractmethod
    def _places(self) -> Iterator[VictimRank]: ...

    @abstractmethod
    def _standing(self, tenant: RunningPod, extra: bool) -> int | None:
        """Return how good the pod's right to stay is, the lowest going first; or None if it is too good."""

    @abstractmethod
    def _cost(self, victim: Victim) -> Cost | None:
        """Return what its eviction costs, the lowest going first; or None if it may not go."""

    def stream(self) -> Iterator[Pod]:
        yield from (pod for _, pod in sorted(self._quota_cache.running_pods.leaving.items()))
        yield from (self._state.members[key].pod for _, _, key in self._places())

    def unit(self, pod: Pod) -> VictimGroup | None:
        key = pod.key
        if pod.terminating:
            cost: Cost = () if pod.leaves < self._now + _SOON_SECONDS else (math.inf,)
            return VictimGroup({key: pod}, cost, 0, -math.inf) if self._now < overdue_at(pod) else None
        if (tenant := self._tenant(key)) is None:
            return None
        gang = tenant.gang
        can_go_on = tenant.replaceable and gang.size - gang.taken > 1 and gang.viable
        extra = can_go_on and all(gang.spare[name] > 0 for name in tenant.sets)
        if (price := self._price(tenant, extra)) is None:
            return None
        pods, cost, started = {key: pod}, price, tenant.started
        for other in (member.pod for member in gang.running) if not extra and gang.size - gang.taken > 1 else ():
            if other.key not in self.taken:
                if (fellow := self._tenant(other.key)) is None or (its_cost := self._price(fellow, extra)) is None:
                    return None
                pods[other.key], cost, started = other, max(cost, its_cost), min(started, fellow.started)
        return VictimGroup(pods, cost, len(pods), -started) if self._affordable(pods) else None

    def take(self, pods: Collection[Pod]) -> None:
        super().take(pods)
        self._count(pods, 1)

    def give_back(self, pods: Collection[Pod]) -> None:
        super().give_back(pods)
        self._count(pods, -1)

    def coherent(self, given_back: Iterable[Pod]) -> bool:
        tenants = filter(None, (self._tenant(pod.key) for pod in given_back))
        return all(tenant.gang.viable or not tenant.gang.taken for tenant in tenants)

    def gangs(self) -> Iterator[list[Pod]]:
        whole = [gang for _, gang in sorted(self._gangs.items()) if gang.taken > 1 and not gang.viable]
        return ([member.pod for member in gang.running] for gang in whole)

    def _count(self, pods: Iterable[Pod], times: int) -> None:
        for tenant in filter(None, (self._tenant(pod.key) for pod in pods)):
            tenant.gang.taken += times
            tenant.gang.vital_taken += 0 if tenant.replaceable else times
            for name in tenant.sets:
                tenant.gang.spare[name] -= times
            for name in tenant.allowances:
                self._spent[name] += times
            self._counted(tenant, times)

    def _counted(self, tenant: RunningPod, times: int) -> None:
        """Hear that a pod was taken, or given back."""

    def _tenant(self, key: str) -> RunningPod | None:
        """Return None for a pod that is not one of our running ones, or is the asker's own."""
        if key not in self._tenants:
            entry, self._tenants[key] = self._quota_cache.pods.get(key), None
            if entry and "allocated" in entry.columns and entry.workload != self._asker:
                member = self._state.members[key]
                assert member.membership is not None
                if entry.workload not in self._gangs:
                    self._gangs[entry.workload] = _Gang(self._state.workloads[entry.workload])
                self._tenants[key] = RunningPod(
                    key,
                    member.pod,
                    self._quota_cache.queue_node(entry.queue),
                    self._gangs[entry.workload],
                    enclosing_sets(member.membership),
                    self._state.starts[key],
                    member.membership.preemptible,
                    member.membership.worth,
                    self._allowances(member.pod),
                    member.membership.replaceable,
                )
        return self._tenants[key]

    def _price(self, tenant: RunningPod, extra: bool) -> Cost | None:
        if (
            tenant.queue_node.isolated_root is not self._ctx.queue_node.isolated_root
            or (standing := self._standing(tenant, extra)) is None
        ):
            return None
        if (key := (tenant.key, extra)) not in self._prices:
            victim = Victim(
                pod=tenant.pod,
                queue=self._queues.info(tenant.queue_node),
                priority=tenant.gang.priority,
                preemptible=tenant.preemptible,
                started=tenant.started,
                extra=extra,
                worth=tenant.worth,
                asker=self._queues.info(self._ctx.queue_node),
                asker_priority=self._ctx.priority,
            )
            self._prices[key] = None if self._is_shielded(victim) else self._cost(victim)
        cost = self._prices[key]
        return None if cost is None else (standing, *cost)

    def _is_shielded(self, victim: Victim) -> bool:
        until = shielded_until(victim, self._state, self._policy, self._queues.view)
        if until > self._now:
            self.retry_at = min(self.retry_at, until)
        return until > self._now

    def _affordable(self, pods: Iterable[str]) -> bool:
        allowances = [each for key in pods if (tenant := self._tenants[key]) for each in tenant.allowances.items()]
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
        for plugin, budget in () if pod.expected else self._budgets:
            try:
                for name, most in budget.allowances(pod, self._queues.view).items():
                    allowances[f"{plugin}/{name}"] = int(most)
            except Exception as error:
                raise PluginError(plugin, error) from error
        return allowances


def shielded_until(victim: Victim, state: ClusterState, policy: Policy, view: View) -> float:
    until = state.eviction_backoff.get(victim.pod.key, -math.inf)
    for plugin, shield in policy.shields:
        try:
            if isinstance(shield, Shield) and (time := shield.until(victim, view)) is not None:
                until = max(until, float(time))
        except Exception as error:
            raise PluginError(plugin, error) from error
    return until
