"""Opens one node after another for a batch, each time the one where that costs least."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from moorage.core.model.pod import Pod
from moorage.core.planning.batches import Batch, can_be_helped
from moorage.core.planning.fitter import Fitter
from moorage.core.planning.room.leavers import Cost, Leavers, Unit
from moorage.core.planning.table import Mask


class Price(NamedTuple):
    """Of some units together: the dearest one's cost, how many pods, and the worst tiebreak."""

    cost: Cost
    pods: int
    tiebreak: float

    @classmethod
    def of(cls, units: list[Unit]) -> "Price":
        return cls(
            max((unit.cost for unit in units), default=()),
            sum(unit.size for unit in units),
            max((unit.tiebreak for unit in units), default=0.0),
        )


class Offers:
    """Nodes are priced as the stream reaches them, so the work grows with the ask and not with the cluster."""

    def __init__(
        self, fitter: Fitter, leavers: Leavers, batch: Batch, stream: Iterator[Pod], within: Mask | None
    ) -> None:
        self._memo = fitter.memo
        self._judge = fitter.judge
        self._leavers = leavers
        self._batch = batch
        self._stream = stream
        self._next = next(stream, None)
        self._heap: list[tuple[Price, int]] = []
        filters = [each for each in batch.shape.filters if each.plugin != "queues" and not can_be_helped(each)]
        self._unseen = self._judge.curable(batch.pods[0], filters)
        if within is not None:
            self._unseen &= within
        self._bounded = any(each.rule.enforces_requests for each in filters)

    def open(self, log: list[Unit]) -> int | None:
        """Lift what must go for the batch's next pod, add that to the log, and return the row."""
        while self._look_ahead():
            _, row = heapq.heappop(self._heap)
            # What has been taken since it was priced may have made it dearer.
            if (units := self._offer(row)) is None:
                continue
            if self._heap and (price := Price.of(units), row) > self._heap[0]:
                heapq.heappush(self._heap, (price, row))
                continue
            if self._try(row, units, log) or self._try(row, self._everything_on(row), log):
                heapq.heappush(self._heap, (Price.of([]), row))
                return row
        return None

    def _look_ahead(self) -> bool:
        rows, enough = self._memo.table.rows, max(self._leavers.patience, self._batch.left)
        while (pod := self._next) is not None:
            row = rows.get(pod.node)
            if row is not None and self._unseen[row] and (unit := self._unit(pod)):
                if len(self._heap) >= enough and unit.cost >= self._heap[0][0].cost:
                    break
                self._unseen[row] = False
                if (units := self._offer(row)) is not None:
                    heapq.heappush(self._heap, (Price.of(units), row))
            self._next = next(self._stream, None)
        return bool(self._heap)

    def _unit(self, pod: Pod) -> Unit | None:
        return None if pod.key in self._leavers.taken else self._leavers.unit(pod)

    def _offer(self, row: int) -> list[Unit] | None:
        """Return units that free the pod's requests on this node: the cheapest first, and of those the largest."""
        table, requests = self._memo.table, self._batch.next_pod.requests
        node, requested = table.nodes[row], table.loads[row].requested
        lacking = {
            name: amount + requested.get(name, 0) - node.allocatable.get(name, 0) for name, amount in requests.items()
        }
        lacking = {name: amount for name, amount in lacking.items() if amount > 0 and self._bounded}
        if not lacking:
            return self._everything_on(row) or None
        here = self._memo.load(node.name).pods
        choices = []
        for pod in here:
            if any(name in pod.requests for name in lacking) and (unit := self._unit(pod)):
                freed = _freed(unit, here, lacking)
                help_given = sum(min(amount / lacking[name], 1) for name, amount in freed.items())
                choices.append(((unit.cost, unit.size / help_given, unit.tiebreak, pod.key), pod, unit))
        chosen: list[tuple[Unit, dict[str, int]]] = []
        for _, pod, first_sight in sorted(choices, key=lambda choice: choice[0]):
            if not any(amount > 0 and name in pod.requests for name, amount in lacking.items()):
                continue
            if unit := self._unit(pod) if chosen else first_sight:
                self._leavers.take(unit.pods.values())
                chosen.append((unit, freed := _freed(unit, here, lacking)))
                lacking = {name: amount - freed[name] for name, amount in lacking.items()}
        enough = max(lacking.values()) <= 0
        return self._needed_of(chosen, lacking, enough=enough)

    def _needed_of(
        self, chosen: list[tuple[Unit, dict[str, int]]], lacking: dict[str, int], *, enough: bool
    ) -> list[Unit] | None:
        """Give them all back, having first spared the dearest that are not needed, so that the cheap ones pay."""
        needed: list[Unit] = []
        for unit, freed in reversed(chosen):
            spare = enough and all(amount + freed[name] <= 0 for name, amount in lacking.items())
            if spare:
                self._leavers.give_back(unit.pods.values())
                if self._leavers.coherent(unit.pods.values()):
                    lacking = {name: amount + freed[name] for name, amount in lacking.items()}
                    continue
                self._leavers.take(unit.pods.values())
            needed.insert(0, unit)
        self._leavers.give_back([pod for unit in needed for pod in unit.pods.values()])
        return needed if enough else None

    def _everything_on(self, row: int) -> list[Unit]:
        """Some other filter refuses the node, or room on it is held. The final reprieve finds out who is needed."""
        units: list[Unit] = []
        for pod in self._memo.load(self._memo.table.nodes[row].name).pods:
            if unit := self._unit(pod):
                self._leavers.take(unit.pods.values())
                units.append(unit)
        self._leavers.give_back([pod for unit in units for pod in unit.pods.values()])
        return units

    def _try(self, row: int, units: list[Unit], log: list[Unit]) -> bool:
        pods = [pod for unit in units for pod in unit.pods.values()]
        self._memo.lift(pods)
        if self._judge.feasible(self._batch.next_pod, self._batch.shape.filters)[row]:
            self._leavers.take(pods)
            log += units
            return True
        self._memo.put_back(pods)
        return False


def _freed(unit: Unit, here: tuple[Pod, ...], resources: dict[str, int]) -> dict[str, int]:
    going = list(unit.pods.values()) if len(unit.pods) == 1 else [pod for pod in here if pod.key in unit.pods]
    return {name: sum(pod.requests.get(name, 0) for pod in going) for name in resources}
