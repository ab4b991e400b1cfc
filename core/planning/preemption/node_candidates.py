"""Chooses the nodes on which to take victims: each time, the one where the next pod costs least."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from moorage.core.model.gpus import GpuSeat, cost_of
from moorage.core.model.pod import Pod
from moorage.core.nodes.table import Mask
from moorage.core.planning.cache.node_cache import pods_once_started
from moorage.core.planning.placement.placer import NodeFinder
from moorage.core.planning.placement.request import PodClass, enforce_requests
from moorage.core.planning.preemption.victims import Cost, VictimGroup, VictimSource

# A pod, the group that goes with it, and what that frees on its node.
_Choice = tuple[Pod, VictimGroup, dict[str, int]]


class Price(NamedTuple):
    """What some victim groups cost together: the highest cost, the sum of their sizes, and the worst tiebreak."""

    cost: Cost
    size: float
    tiebreak: float

    @classmethod
    def of(cls, groups: list[VictimGroup]) -> "Price":
        return cls(
            max((group.cost for group in groups), default=()),
            sum(group.size for group in groups),
            max((group.tiebreak for group in groups), default=0.0),
        )


class NodeCandidates:
    """The nodes on which evictions could fit a pod of one class, in a heap by their estimated price.

    A node is priced only when `victims`, which come cheapest first, reach a pod on it. So the work grows with the
    request and not with the cluster.

    Attributes:
        _unpriced: Marks the nodes that might do, and have not been priced yet.
        _orders: For each priced row, the order in which its estimate took the pods.
    """

    def __init__(
        self,
        node_finder: NodeFinder,
        source: VictimSource,
        pod_class: PodClass,
        victims: Iterator[Pod],
        within: Mask | None,
    ) -> None:
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._source = source
        self._gpu = node_finder.node_cache.gpu
        self._pod_class = pod_class
        self._victims = victims
        self._next = next(victims, None)
        self._heap: list[tuple[Price, int]] = []
        self._orders: dict[int, list[_Choice]] = {}
        filters = [each for each in pod_class.filters_never_helped() if each.plugin != "queues"]
        self._unpriced = self._rules.resolvable(pod_class.pods[0], filters)
        if within is not None:
            self._unpriced &= within
        self._enforces_requests = enforce_requests(filters)

    def free_cheapest(self, taken: list[VictimGroup]) -> int | None:
        """Remove the victims that the class's next pod needs, add them to `taken`, and return the node's row."""
        while self._price_more_nodes():
            _, row = heapq.heappop(self._heap)
            # The estimate knew nothing of what has been taken since, nor of how its own groups bear on each other.
            if (groups := self._take_enough(row, self._orders.pop(row, None))) is None:
                continue
            if self._heap and (price := Price.of(groups), row) > self._heap[0]:
                self._give_back(groups)
                heapq.heappush(self._heap, (price, row))
            elif self._try_removing(row, groups) or self._try_removing(row, groups := self._take_everything(row)):
                taken += groups
                heapq.heappush(self._heap, (Price.of([]), row))
                return row
        return None

    def _price_more_nodes(self) -> bool:
        """Price nodes until there are enough and no cheaper one can come, and say whether there are any."""
        rows, enough = self._node_cache.table.rows, max(self._source.nodes_to_compare, self._pod_class.left)
        while (pod := self._next) is not None:
            row = rows.get(pod.node)
            if row is not None and self._unpriced[row] and self._is_hopeless(row):
                self._unpriced[row] = False
            if row is not None and self._unpriced[row] and (group := self._group_of(pod)):
                if len(self._heap) >= enough and group.cost >= self._heap[0][0].cost:
                    break
                self._unpriced[row] = False
                if (price := self._estimate(row)) is not None:
                    heapq.heappush(self._heap, (price, row))
            self._next = next(self._victims, None)
        return bool(self._heap)

    def _is_hopeless(self, row: int) -> bool:
        """Say whether the pods that are sure to stay, and the nominated ones, leave too little of the node."""
        node, may_be_victim = self._node_cache.table.nodes[row], self._source.may_be_victim
        holds = self._node_cache.nominated.get(node.name, {}).values()
        protected = (pod for pod in self._pods_on(row) if not may_be_victim(pod))
        staying = pods_once_started(protected, holds)
        return self._enforces_requests and any(
            amount + sum([pod.requests.get(name, 0) for pod in staying]) > node.allocatable.get(name, 0)
            for name, amount in self._pod_class.next_pod.requests.items()
        )

    def _group_of(self, pod: Pod) -> VictimGroup | None:
        return None if pod.key in self._source.taken else self._source.group_of(pod)

    def _lacking(self, row: int) -> dict[str, int]:
        """Return how much of each resource the node lacks for the next pod."""
        table, requests = self._node_cache.table, self._pod_class.next_pod.requests
        offered, used = table.nodes[row].allocatable, table.loads[row].requested
        lacking = {name: amount + used.get(name, 0) - offered.get(name, 0) for name, amount in requests.items()}
        return {name: amount for name, amount in lacking.items() if amount > 0 and self._enforces_requests}

    def _choices(self, row: int, lacking: dict[str, int]) -> list[_Choice]:
        """List the node's pods that could help, with what each frees: the cheapest first, and of those the largest."""
        here, choices = self._pods_on(row), list[tuple[Cost, float, float, int, _Choice]]()
        for pod in here:
            if not lacking.keys().isdisjoint(pod.requests) and (group := self._group_of(pod)):
                freed = _freed(group, here, lacking)
                relief = sum([min(amount / lacking[name], 1) for name, amount in freed.items()])
                choices.append((group.cost, group.size / relief, group.tiebreak, len(choices), (pod, group, freed)))
        return [choice[-1] for choice in sorted(choices)]

    def _depends_on_devices(self, row: int) -> bool:
        """Say whether the node's totals cannot tell who is in the way: GPUs are shared here, or not all devices do."""
        pod = self._pod_class.next_pod
        if pod.devices and not pod.devices.fits_by_count:
            return True
        return bool(pod.share) or (self._gpu in pod.requests and any(map(GpuSeat.of, self._pods_on(row))))

    def _take_fewest(self, row: int) -> list[VictimGroup] | None:
        """Take the cheaper of two sets: that left by sparing the smallest pods first, or by sparing the dearest."""
        few = self._take_unspared(row, lambda group: (group.cost, -_cost_in(self._gpu, group), group.tiebreak))
        if few is None:
            return None
        self._give_back(few)
        cheap = self._take_unspared(row, lambda group: (group.cost, group.size, group.tiebreak)) or []
        if cheap and Price.of(cheap) <= Price.of(few):
            return cheap
        self._give_back(cheap)
        self._source.take(_pods_of(few))
        return few

    def _take_unspared(self, row: int, order: Callable[[VictimGroup], tuple[Any, ...]]) -> list[VictimGroup] | None:
        """Take all, and give back each that the filters let stay, from the last in this order to the first."""
        groups, needed = self._take_everything(row), list[VictimGroup]()
        if not self._try_removing(row, groups):
            return None
        groups.sort(key=order, reverse=True)
        for group in groups:
            if self._spare(group):
                self._node_cache.restore_pods(group.pods.values())
                if self._rules.feasible(self._pod_class.next_pod, self._pod_class.shape.filters)[row]:
                    continue
                self._node_cache.remove_pods(group.pods.values())
                self._source.take(group.pods.values())
            needed.append(group)
        self._node_cache.restore_pods(_pods_of(needed))
        return needed[::-1]

    def _estimate(self, row: int) -> Price | None:
        """Price a node without taking anything. None means that its victims cannot free enough."""
        if self._depends_on_devices(row):
            return min((Price.of([group]) for group in self._groups_on(row)), default=None)
        if not (lacking := self._lacking(row)):
            return Price.of(list(self._groups_on(row)))
        choices, chosen, counted = self._choices(row, lacking), [], set[str]()
        for pod, group, freed in choices:
            if pod.key not in counted and any(lacking[name] > 0 for name, amount in freed.items() if amount):
                chosen.append((group, freed))
                counted.update(group.pods)
                lacking = {name: amount - freed[name] for name, amount in lacking.items()}
        if max(lacking.values()) > 0:
            return None
        self._orders[row] = choices
        return Price.of(_needed(chosen, lacking, lambda group: True))

    def _take_enough(self, row: int, order: list[_Choice] | None) -> list[VictimGroup] | None:
        """Take from the source the victims that free what the node lacks. They stay in the node cache."""
        if self._depends_on_devices(row):
            return self._take_fewest(row)
        if not (lacking := self._lacking(row)):
            return self._take_everything(row) or None
        here, chosen = self._pods_on(row), []
        heap = [(group.cost, at, pod) for at, (pod, group, _) in enumerate(order or self._choices(row, lacking))]
        while heap:
            cost, at, pod = heapq.heappop(heap)
            if not (any(lacking.get(name, 0) > 0 for name in pod.requests) and (group := self._group_of(pod))):
                continue
            if group.cost > cost:
                # It has become dearer, as when its gang has just lost its last extra. Others may now be cheaper.
                heapq.heappush(heap, (group.cost, at, pod))
                continue
            self._source.take(group.pods.values())
            chosen.append((group, freed := _freed(group, here, lacking)))
            lacking = {name: amount - freed[name] for name, amount in lacking.items()}
        if max(lacking.values()) > 0:
            self._give_back([group for group, _ in chosen])
            return None
        return _needed(chosen, lacking, self._spare)

    def _spare(self, group: VictimGroup) -> bool:
        """Give a group back if the source allows that, and say whether it did."""
        self._source.give_back(group.pods.values())
        if not (spared := self._source.can_spare(group.pods.values())):
            self._source.take(group.pods.values())
        return spared

    def _take_everything(self, row: int) -> list[VictimGroup]:
        """Take all that may go, where totals do not show who is in the way. The reprieve gives back the needless."""
        groups: list[VictimGroup] = []
        for group in self._groups_on(row):
            self._source.take(group.pods.values())
            groups.append(group)
        return groups

    def _groups_on(self, row: int) -> Iterator[VictimGroup]:
        """Yield the groups of the node's pods lazily, so that each takes account of what has been taken since."""
        return filter(None, map(self._group_of, self._pods_on(row)))

    def _try_removing(self, row: int, groups: list[VictimGroup]) -> bool:
        """Remove these victims from the node cache, and run the filters. If those refuse, give them back."""
        pods = _pods_of(groups)
        self._node_cache.remove_pods(pods)
        if self._rules.feasible(self._pod_class.next_pod, self._pod_class.shape.filters)[row]:
            return True
        self._node_cache.restore_pods(pods)
        self._give_back(groups)
        return False

    def _give_back(self, groups: list[VictimGroup]) -> None:
        self._source.give_back(_pods_of(groups))

    def _pods_on(self, row: int) -> tuple[Pod, ...]:
        return self._node_cache.load(self._node_cache.table.nodes[row].name).pods


def _needed(
    chosen: list[tuple[VictimGroup, dict[str, int]]], lacking: dict[str, int], spare: Callable[[VictimGroup], bool]
) -> list[VictimGroup]:
    """Drop the chosen groups that later ones made needless, the costliest first. `lacking` counts all as gone."""
    needed = []
    for group, freed in reversed(chosen):
        without = {name: amount + freed[name] for name, amount in lacking.items()}
        if max(without.values()) <= 0 and spare(group):
            lacking = without
        else:
            needed.append(group)
    return needed[::-1]


def _pods_of(groups: list[VictimGroup]) -> list[Pod]:
    return [pod for group in groups for pod in group.pods.values()]


def _cost_in(resource: str, group: VictimGroup) -> int:
    return sum(cost_of(pod).get(resource, 0) for pod in group.pods.values())


def _freed(group: VictimGroup, here: tuple[Pod, ...], resources: dict[str, int]) -> dict[str, int]:
    """Return how much of these resources a group frees on the node that has the pods `here`."""
    if len(group.pods) == 1:
        (only,) = group.pods.values()
        return {name: only.requests.get(name, 0) for name in resources}
    leaving = [pod for pod in here if pod.key in group.pods]
    return {name: sum(pod.requests.get(name, 0) for pod in leaving) for name in resources}
