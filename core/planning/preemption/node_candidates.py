"""Opens one node after another for a batch, each time the one where that costs least."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moorage.core.model.gpus import GpuSeat, cost_of
from moorage.core.model.pod import Pod
from moorage.core.nodes.table import Mask
from moorage.core.planning.placement.placer import NodeFinder
from moorage.core.planning.placement.request import PodClass, can_be_helped
from moorage.core.planning.preemption.victims import Cost, VictimGroup, VictimSource

# A pod, what goes with it, and what that frees on its node.
_Choice = tuple[Pod, VictimGroup, dict[str, int]]


class Price(NamedTuple):
    """Of some units together: the dearest one's cost, how many pods, and the worst tiebreak."""

    cost: Cost
    pods: int
    tiebreak: float

    @classmethod
    def of(cls, units: list[VictimGroup]) -> "Price":
        return cls(
            max((unit.cost for unit in units), default=()),
            sum(unit.size for unit in units),
            max((unit.tiebreak for unit in units), default=0.0),
        )


class NodeCandidates:
    """Nodes are priced as the stream reaches them, so the work grows with the ask and not with the cluster."""

    def __init__(
        self, node_finder: NodeFinder, source: VictimSource, batch: PodClass, stream: Iterator[Pod], within: Mask | None
    ) -> None:
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._source = source
        self._gpu = node_finder.node_cache.gpu
        self._batch = batch
        self._stream = stream
        self._next = next(stream, None)
        self._heap: list[tuple[Price, int]] = []
        self._orders: dict[int, list[Pod]] = {}
        filters = [each for each in batch.shape.filters if each.plugin != "queues" and not can_be_helped(each)]
        self._unseen = self._rules.curable(batch.pods[0], filters)
        if within is not None:
            self._unseen &= within
        self._bounded = any(each.rule.enforces_requests for each in filters)

    def open(self, log: list[VictimGroup]) -> int | None:
        """Take and lift what must go for the batch's next pod, add that to the log, and return the row."""
        while self._look_ahead():
            _, row = heapq.heappop(self._heap)
            # The estimate knew nothing of what has been taken since, nor of how its own units bear on each other.
            if (units := self._take_enough(row, self._orders.pop(row, None))) is None:
                continue
            if self._heap and (price := Price.of(units), row) > self._heap[0]:
                self._give_back(units)
                heapq.heappush(self._heap, (price, row))
            elif self._opens(row, units) or self._opens(row, units := self._take_everything(row)):
                log += units
                heapq.heappush(self._heap, (Price.of([]), row))
                return row
        return None

    def _look_ahead(self) -> bool:
        rows, enough = self._node_cache.table.rows, max(self._source.patience, self._batch.left)
        while (pod := self._next) is not None:
            row = rows.get(pod.node)
            if row is not None and self._unseen[row] and self._is_hopeless(row):
                self._unseen[row] = False
            if row is not None and self._unseen[row] and (unit := self._unit(pod)):
                if len(self._heap) >= enough and unit.cost >= self._heap[0][0].cost:
                    break
                self._unseen[row] = False
                if (price := self._estimate(row)) is not None:
                    heapq.heappush(self._heap, (price, row))
            self._next = next(self._stream, None)
        return bool(self._heap)

    def _is_hopeless(self, row: int) -> bool:
        """Say whether those who are sure to stay, and those for whom room is held, leave too little of the node."""
        node, might_go = self._node_cache.table.nodes[row], self._source.might_go
        pins = self._node_cache.pins.get(node.name, {}).values()
        staying = [pod for pod in self._here(row) if not might_go(pod) and not any(pin.awaits(pod) for pin in pins)]
        staying += [pod for pin in pins for pod in pin.pods]
        return self._bounded and any(
            amount + sum([pod.requests.get(name, 0) for pod in staying]) > node.allocatable.get(name, 0)
            for name, amount in self._batch.next_pod.requests.items()
        )

    def _unit(self, pod: Pod) -> VictimGroup | None:
        return None if pod.key in self._source.taken else self._source.unit(pod)

    def _lacking(self, row: int) -> dict[str, int]:
        table, requests = self._node_cache.table, self._batch.next_pod.requests
        offered, used = table.nodes[row].allocatable, table.loads[row].requested
        lacking = {name: amount + used.get(name, 0) - offered.get(name, 0) for name, amount in requests.items()}
        return {name: amount for name, amount in lacking.items() if amount > 0 and self._bounded}

    def _choices(self, row: int, lacking: dict[str, int]) -> list[_Choice]:
        """List the node's pods that could help, with what each frees: the cheapest first, and of those the largest."""
        here, choices = self._here(row), list[tuple[Cost, float, float, int, _Choice]]()
        for pod in here:
            if not lacking.keys().isdisjoint(pod.requests) and (unit := self._unit(pod)):
                freed = _freed(unit, here, lacking)
                help_given = sum([min(amount / lacking[name], 1) for name, amount in freed.items()])
                choices.append((unit.cost, unit.size / help_given, unit.tiebreak, len(choices), (pod, unit, freed)))
        return [choice[-1] for choice in sorted(choices)]

    def _goes_by_device(self, row: int) -> bool:
        """Say whether sums cannot tell who is in the way."""
        pod = self._batch.next_pod
        return bool(pod.share) or (self._gpu in pod.requests and any(map(GpuSeat.of, self._here(row))))

    def _take_fewest(self, row: int) -> list[VictimGroup] | None:
        """Take all, and give back each that the filters let stay: the dearest first, and of those the smallest."""
        units, needed = self._take_everything(row), list[VictimGroup]()
        if not self._opens(row, units):
            return None
        for unit in sorted(
            units, key=lambda unit: (unit.cost, -_cost_in(self._gpu, unit), unit.tiebreak), reverse=True
        ):
            if self._spare(unit):
                self._node_cache.restore_pods(unit.pods.values())
                if self._rules.feasible(self._batch.next_pod, self._batch.shape.filters)[row]:
                    continue
                self._node_cache.remove_pods(unit.pods.values())
                self._source.take(unit.pods.values())
            needed.append(unit)
        self._node_cache.restore_pods([pod for unit in needed for pod in unit.pods.values()])
        return needed[::-1]

    def _estimate(self, row: int) -> Price | None:
        if self._goes_by_device(row):
            return min((Price.of([unit]) for unit in map(self._unit, self._here(row)) if unit), default=None)
        if not (lacking := self._lacking(row)):
            return Price.of(list(filter(None, map(self._unit, self._here(row)))))
        choices, chosen, counted = self._choices(row, lacking), [], set[str]()
        for pod, unit, freed in choices:
            if pod.key not in counted and any(lacking[name] > 0 for name, amount in freed.items() if amount):
                chosen.append((unit, freed))
                counted.update(unit.pods)
                lacking = {name: amount - freed[name] for name, amount in lacking.items()}
        if max(lacking.values()) > 0:
            return None
        self._orders[row] = [pod for pod, _, _ in choices]
        return Price.of(_needed(chosen, lacking, lambda unit: True))

    def _take_enough(self, row: int, order: list[Pod] | None) -> list[VictimGroup] | None:
        if self._goes_by_device(row):
            return self._take_fewest(row)
        if not (lacking := self._lacking(row)):
            return self._take_everything(row) or None
        here, chosen = self._here(row), []
        for pod in order or [pod for pod, _, _ in self._choices(row, lacking)]:
            if any(lacking.get(name, 0) > 0 for name in pod.requests) and (unit := self._unit(pod)):
                self._source.take(unit.pods.values())
                chosen.append((unit, freed := _freed(unit, here, lacking)))
                lacking = {name: amount - freed[name] for name, amount in lacking.items()}
        if max(lacking.values()) > 0:
            self._give_back([unit for unit, _ in chosen])
            return None
        return _needed(chosen, lacking, self._spare)

    def _spare(self, unit: VictimGroup) -> bool:
        self._source.give_back(unit.pods.values())
        if not (coherent := self._source.coherent(unit.pods.values())):
            self._source.take(unit.pods.values())
        return coherent

    def _take_everything(self, row: int) -> list[VictimGroup]:
        """Some other filter refuses the node, or room on it is held. The final reprieve finds out who is needed."""
        units: list[VictimGroup] = []
        for pod in self._here(row):
            if unit := self._unit(pod):
                self._source.take(unit.pods.values())
                units.append(unit)
        return units

    def _opens(self, row: int, units: list[VictimGroup]) -> bool:
        """Lift these, and ask the real filters. If they still refuse, undo it all."""
        pods = [pod for unit in units for pod in unit.pods.values()]
        self._node_cache.remove_pods(pods)
        if self._rules.feasible(self._batch.next_pod, self._batch.shape.filters)[row]:
            return True
        self._node_cache.restore_pods(pods)
        self._give_back(units)
        return False

    def _give_back(self, units: list[VictimGroup]) -> None:
        self._source.give_back([pod for unit in units for pod in unit.pods.values()])

    def _here(self, row: int) -> tuple[Pod, ...]:
        return self._node_cache.load(self._node_cache.table.nodes[row].name).pods


def _needed(
    chosen: list[tuple[VictimGroup, dict[str, int]]], lacking: dict[str, int], spare: Callable[[VictimGroup], bool]
) -> list[VictimGroup]:
    """Spare the dearest first, so that the cheap ones pay."""
    needed = []
    for unit, freed in reversed(chosen):
        without = {name: amount + freed[name] for name, amount in lacking.items()}
        if max(without.values()) <= 0 and spare(unit):
            lacking = without
        else:
            needed.append(unit)
    return needed[::-1]


def _cost_in(resource: str, unit: VictimGroup) -> int:
    return sum(cost_of(pod).get(resource, 0) for pod in unit.pods.values())


def _freed(unit: VictimGroup, here: tuple[Pod, ...], resources: dict[str, int]) -> dict[str, int]:
    if len(unit.pods) == 1:
        (only,) = unit.pods.values()
        return {name: only.requests.get(name, 0) for name in resources}
    going = [pod for pod in here if pod.key in unit.pods]
    return {name: sum(pod.requests.get(name, 0) for pod in going) for name in resources}
