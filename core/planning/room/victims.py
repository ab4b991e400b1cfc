"""Who may be evicted, given who already is: gangs stay whole or at their minimum, and shields and budgets hold."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from moorage.core.errors import PluginError
from moorage.core.extensions.eviction import Budget, Shield, Victim
from moorage.core.model.pod import Pod
from moorage.core.model.workload import Member, Roster, Standing, enclosing_sets, minimums
from moorage.core.planning.queues.queues import Queues
from moorage.core.planning.queues.tenancy import Place
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.room.holds import overdue_at
from moorage.core.planning.room.leavers import Cost, Leavers, Unit
from moorage.core.policy import Policy
from moorage.core.state import ClusterState


class _Gang:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.priority = roster.priority
        self.preemptible = True
        self.size = self.taken = 0
        # How many members each pod set still has beyond its minimum.
        self.spare: dict[str, int] = {}
        least: dict[str, int] = {}
        for membership, group in roster.having(Standing.STARTED):
            self.size += len(group)
            self.preemptible &= membership.preemptible
            least |= {name: max(minimum, least.get(name, 0)) for name, minimum in minimums(membership).items()}
            for name in enclosing_sets(membership):
                self.spare[name] = self.spare.get(name, 0) + len(group)
        self.spare = {name: self.spare.get(name, 0) - minimum for name, minimum in least.items()}

    @cached_property
    def running(self) -> list[Member]:
        return self._roster.running()

    @property
    def viable(self) -> bool:
        return min(self.spare.values()) >= 0


class Victims(Leavers):
    patience = 100

    def __init__(self, state: ClusterState, queues: Queues, policy: Policy, asker: str, now: float) -> None:
        super().__init__()
        self._state = state
        self._queues = queues
        self._ledger = queues.ledger
        self._asker = asker
        self._now = now
        self._shields = [(plugin, shield) for plugin, shield in policy.shields if isinstance(shield, Shield)]
        self._budgets = [(plugin, budget) for plugin, budget in policy.shields if isinstance(budget, Budget)]
        self._gangs: dict[str, _Gang] = {}
        self._prices: dict[tuple[str, bool], Cost | None] = {}
        self._allowances: dict[str, Mapping[str, int]] = {}
        self._spent: Counter[str] = Counter()
        # When a pod that was passed over loses its shield.
        self.retry_at = math.inf

    @abstractmethod
    def _places(self) -> Iterator[Place]: ...

    @abstractmethod
    def _standing(self, pod: Pod, book: Book, priority: int) -> int | None:
        """Return how good the pod's right to stay is, the lowest going first; or None if it is too good."""

    @abstractmethod
    def _cost(self, victim: Victim) -> Cost: ...

    def stream(self) -> Iterator[Pod]:
        yield from (pod for _, pod in sorted(self._ledger.tenancy.leaving.items()))
        yield from (self._state.members[key].pod for _, _, key in self._places())

    def unit(self, pod: Pod) -> Unit | None:
        if pod.terminating:
            return Unit({pod.key: pod}, (), 0, -math.inf) if self._now < overdue_at(pod) else None
        member = self._state.members.get(pod.key)
        if member is None or member.membership is None or not member.pod.node or member.workload_key == self._asker:
            return None
        gang = self._gang(member)
        if self._standing(pod, self._ledger.book(member.membership.queue), gang.priority) is None:
            return None
        extra = gang.viable and all(gang.spare[name] > 0 for name in enclosing_sets(member.membership))
        alone = extra or gang.size - gang.taken == 1
        going = [member] if alone else [other for other in gang.running if other.pod.key not in self.taken]
        costs = []
        for other in going:
            if (cost := self._price(other, gang, extra)) is None:
                return None
            costs.append(cost)
        pods = {other.pod.key: other.pod for other in going}
        if self._budgets and not self._affordable(pods.values()):
            return None
        return Unit(pods, max(costs), len(pods), -min(self._state.starts[key] for key in pods))

    def take(self, pods: Collection[Pod]) -> None:
        super().take(pods)
        self._count(pods, 1)

    def give_back(self, pods: Collection[Pod]) -> None:
        super().give_back(pods)
        self._count(pods, -1)

    def coherent(self, given_back: Iterable[Pod]) -> bool:
        gangs = (self._gang(self._state.members[pod.key]) for pod in given_back if not pod.terminating)
        return all(gang.viable or not gang.taken for gang in gangs)

    def gangs(self) -> Iterator[list[Pod]]:
        whole = [gang for _, gang in sorted(self._gangs.items()) if gang.taken > 1 and not gang.viable]
        return ([member.pod for member in gang.running] for gang in whole)

    def _count(self, pods: Iterable[Pod], times: int) -> None:
        for pod in pods:
            if not pod.terminating and (membership := (member := self._state.members[pod.key]).membership):
                gang = self._gang(member)
                gang.taken += times
                for name in enclosing_sets(membership):
                    gang.spare[name] -= times
                for name in self._drawn_on(pod):
                    self._spent[name] += times

    def _gang(self, member: Member) -> _Gang:
        key = member.workload_key
        assert key is not None
        if key not in self._gangs:
            self._gangs[key] = _Gang(self._state.workloads[key])
        return self._gangs[key]

    def _price(self, member: Member, gang: _Gang, extra: bool) -> Cost | None:
        assert member.membership is not None
        pod, book = member.pod, self._ledger.book(member.membership.queue)
        if (standing := self._standing(pod, book, gang.priority)) is None:
            return None
        if (key := (pod.key, extra)) not in self._prices:
            victim = Victim(
                pod=pod,
                queue=self._queues.info(book),
                priority=gang.priority,
                preemptible=gang.preemptible,
                started=self._state.starts[pod.key],
                extra=extra,
            )
            self._prices[key] = None if self._is_shielded(victim) else self._cost(victim)
        cost = self._prices[key]
        return None if cost is None else (standing, *cost)

    def _is_shielded(self, victim: Victim) -> bool:
        until = self._state.spared.get(victim.pod.key, -math.inf)
        for plugin, shield in self._shields:
            try:
                if (time := shield.until(victim, self._queues.view)) is not None:
                    until = max(until, float(time))
            except Exception as error:
                raise PluginError(plugin, error) from error
        if until > self._now:
            self.retry_at = min(self.retry_at, until)
        return until > self._now

    def _affordable(self, pods: Collection[Pod]) -> bool:
        if not (allowances := [each for pod in pods for each in self._drawn_on(pod).items()]):
            return True
        drawn = Counter(name for name, _ in allowances)
        return all(self._in_flight[name] + self._spent[name] + drawn[name] <= most for name, most in allowances)

    @cached_property
    def _in_flight(self) -> Counter[str]:
        """Evictions that are decided, and that no budget's status has seen yet."""
        return Counter(name for key in self._state.evicting for name in self._drawn_on(self._state.pods[key]))

    def _drawn_on(self, pod: Pod) -> Mapping[str, int]:
        if (key := pod.key) not in self._allowances:
            allowances: dict[str, int] = {}
            for plugin, budget in self._budgets:
                try:
                    given = budget.allowances(pod, self._queues.view).items()
                    allowances |= {f"{plugin}/{name}": int(most) for name, most in given}
                except Exception as error:
                    raise PluginError(plugin, error) from error
            self._allowances[key] = allowances
        return self._allowances[key]
