"""Finds room for a gang's minimum, all or nothing.

Three stages, each dearer and rarer than the last.

1. A bound. The filters say at most how many members the nodes could take. If that is too few, no order of placing
   them can help, which settles nearly every gang that does not fit without placing a pod.
2. A greedy dive: the most constrained members first, each on its best node. This settles nearly every gang that fits.
3. Backtracking, with the bound checked at each step, until the budget is spent.

Two things keep the last stage small. Members of one shape are interchangeable, so it moves batches, not pods. And most
filters only keep pods apart, so the order of placing does not matter: once "one more of this batch on this node" has
led nowhere, it leads nowhere after other moves either, and is banned. Order does matter between pods of which one may
help the other (`helped_by`: affinity, spread). Those are tried in every order, and only repeated positions are skipped.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from moorage.core.nodes.table import NO_VALUE, Mask
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.request import PodClass, can_be_helped
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter

# The budget counts judgements of one pod against all nodes. A small problem gets enough to be searched to its end;
# a large one enough to try each node for its first member and then dive once.
_SMALL_PROBLEM = 5**6
_SMALL_BUDGET = 30_000
_BASE_BUDGET = 1000


class GangSearch:
    """Use within `memo.trial()`. After a success, the placements are in `memo.tentative`."""

    def __init__(
        self, node_cache: NodeCache, rules: RuleRunner, batches: Sequence[PodClass], shortfall: Mapping[str, int]
    ) -> None:
        self._node_cache = node_cache
        self._rules = rules
        self.batches = list(batches)
        self._missing = Counter(shortfall)
        self._moves: list[tuple[PodClass, int]] = []
        self._banned: dict[PodClass, set[int]] = {batch: set() for batch in batches}
        self._budget = 0
        self.gave_up = False
        self._masks = {batch: self._open_nodes(batch, batch.filters_not_helped()) for batch in batches}
        self.batches.sort(key=lambda batch: np.count_nonzero(self._masks[batch]))

    def run(self) -> bool:
        if not self._could_complete():
            return False
        if self.place_greedily() is None:
            return True
        while self._moves:
            self._undo()
        return self._backtrack()

    def place_greedily(self, make_room: Callable[[PodClass], int | None] = lambda batch: None) -> PodClass | None:
        """Place members greedily until the minimum is met. Failing that, return a batch that is stuck."""
        while not self._complete:
            before, stuck = len(self._moves), None
            for batch in self.batches:
                while self._needed(batch):
                    nodes = self._open_nodes(batch, batch.shape.filters)
                    if batch.next_pod.affinity and not batch.placed:
                        nodes = self._with_room_for_fellows(batch, nodes)
                    row = self._rules.best(batch.next_pod, batch.shape, nodes)
                    if row is None and (row := make_room(batch)) is None:
                        stuck = stuck or batch
                        break
                    self._place(batch, row)
            # A later batch may have been what an earlier one was waiting for.
            if len(self._moves) == before:
                return stuck
        return None

    def _with_room_for_fellows(self, batch: PodClass, nodes: Mask) -> Mask:
        """Narrow the nodes to domains that could take all the members that the batch's affinity ties it to.

        The first such member settles the domain for the rest, and in a large gang backtracking undoes that too late.
        """
        for term in batch.next_pod.affinity:
            if term.anti or term.weight is not None or not term.selects(batch.next_pod, {}):
                continue
            fellows = [other for other in self.batches if self._needed(other) and term.selects(other.pods[0], {})]
            most = max(fellows, key=lambda other: other.left)
            slots = self._rules.slots(most.next_pod, [each for each in most.shape.filters if not can_be_helped(each)])
            domains = self._node_cache.table.label(term.topology_key).codes - NO_VALUE
            roomy = np.bincount(domains, weights=slots)[domains] >= sum(other.left for other in fellows)
            if (nodes & roomy).any():
                nodes = nodes & roomy
        return nodes

    def _backtrack(self) -> bool:
        pods = sum(len(batch.pods) for batch in self.batches)
        nodes = int(np.count_nonzero(np.logical_or.reduce(list(self._masks.values()))))
        small = pods * math.log(nodes + 1) <= math.log(_SMALL_PROBLEM + 1)
        self._budget = _SMALL_BUDGET if small else _BASE_BUDGET + 2 * nodes + 3 * pods
        seen: set[int] = set()
        # A stack of generators, since a gang can be deeper than Python's own stack.
        stack = [self._each_move()]
        while stack:
            if not next(stack[-1], False):
                stack.pop()
            elif self._complete:
                return True
            elif self._budget <= 0:
                self.gave_up = True
                return False
            elif self._first_visit(seen) and self._could_complete():
                stack.append(self._each_move())
        return False

    def _each_move(self) -> Iterator[bool]:
        """Make each move from the present position in turn, and undo it when resumed."""
        bans: list[tuple[PodClass, int]] = []
        for batch in self.batches:
            if not (self._needed(batch) or (batch.helps and batch.left)):
                continue
            for row in map(
                int, self._rules.ranking(batch.next_pod, batch.shape, self._open_nodes(batch, batch.shape.filters))
            ):
                self._place(batch, row)
                yield True
                self._undo()
                if not batch.order_matters:
                    self._banned[batch].add(row)
                    bans.append((batch, row))
            if not batch.order_matters and not self._could_complete():
                break
        for batch, row in bans:
            self._banned[batch].remove(row)

    def _first_visit(self, seen: set[int]) -> bool:
        position = hash(frozenset(Counter(self._moves).items()))
        if position in seen:
            return False
        seen.add(position)
        return True

    def _could_complete(self) -> bool:
        masks, rooms = {}, {}
        for batch in filter(self._needed, self.batches):
            masks[batch] = self._open_nodes(batch, batch.filters_not_helped())
            bounding = batch.filters_not_helped(except_by=[batch])
            rooms[batch] = self._rules.room([(batch.next_pod, batch.left)], bounding, masks[batch])
        for name, missing in (+self._missing).items():
            inside = [batch for batch, room in rooms.items() if room and name in batch.sets]
            if sum(rooms[batch] for batch in inside) < missing:
                return False
            if len(inside) > 1:
                copies = [(batch.next_pod, rooms[batch]) for batch in inside]
                anywhere = np.logical_or.reduce([masks[batch] for batch in inside])
                if self._rules.room(copies, _shared_filters(inside), anywhere) < missing:
                    return False
        return True

    def _open_nodes(self, batch: PodClass, filters: Sequence[AppliedFilter]) -> Mask:
        self._budget -= 1
        feasible = self._rules.feasible(batch.next_pod, filters)
        if banned := self._banned[batch]:
            feasible[list(banned)] = False
        return feasible

    @property
    def _complete(self) -> bool:
        return all(missing <= 0 for missing in self._missing.values())

    def _needed(self, batch: PodClass) -> bool:
        return batch.left > 0 and any(self._missing[name] > 0 for name in batch.sets)

    def _place(self, batch: PodClass, row: int) -> None:
        self._node_cache.place(batch.next_pod, row, self._rules.allot(batch.next_pod, batch.shape, row))
        self._moves.append((batch, row))
        self._missing.subtract(batch.sets)
        batch.placed += 1

    def _undo(self) -> None:
        batch, _ = self._moves.pop()
        self._node_cache.unplace_last()
        self._missing.update(batch.sets)
        batch.placed -= 1


def _shared_filters(batches: Sequence[PodClass]) -> list[AppliedFilter]:
    """Return the filters that apply to all of the batches, and that only they can help."""
    among = set(batches)
    shared = set.intersection(*({applied.rule for applied in batch.shape.filters} for batch in batches))
    helper_lists = {id(helpers): (applied, helpers) for batch in batches for applied, helpers in batch.helpers.items()}
    for applied, helpers in helper_lists.values():
        if any(helper.left and helper not in among for helper in helpers):
            shared.discard(applied.rule)
    return [applied for applied in batches[0].shape.filters if applied.rule in shared]
