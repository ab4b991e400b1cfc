"""Finds nodes for a gang's minimum, all or nothing.

There are three stages, each costlier and rarer than the last.

1. A bound. The filters say at most how many members the nodes could take. If that is too few, no order of placing them
   can help, which settles nearly every gang that does not fit without placing a pod. A small gang that has a feasible
   node for each member will almost surely fit, so its bound is taken only if the next stage fails.
2. A greedy pass: the most constrained members first, each on its best node. This settles nearly every gang that fits.
3. Backtracking, with the bound checked at each step, until the budget is spent.

Two things keep the last stage small. Members of one `PodClass` are interchangeable, so a move is "one more of this
class on this node". And most filters only keep pods apart, so the order of placing does not matter: once a move has led
nowhere, it leads nowhere after other moves either, and is banned. Order does matter between pods of which one may help
the other (`helped_by`: affinity, spread). Those are tried in every order, and only repeated positions are skipped.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from moorage.core.nodes.table import NO_VALUE, Mask
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.request import PodClass
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter

# The budget counts how often a pod is filtered against all nodes. A small problem gets enough for a full search,
# and a large one enough to try each node for its first member and then make one greedy pass.
_SMALL_PROBLEM = 5**6
_SMALL_BUDGET = 30_000
_BASE_BUDGET = 1000
_SMALL_GANG = 8


class GangSearch:
    """One search, to be run within `NodeCache.trial`. After a success the placements are in its `tentative`.

    Attributes:
        pod_classes: The classes, in the order in which they are placed.
        gave_up: It failed because its budget was spent, so the gang may still fit.
        passed_bound: The first stage did not rule the gang out.
        _missing: How many more pods each pod set needs.
    """

    def __init__(
        self, node_cache: NodeCache, rules: RuleRunner, pod_classes: Sequence[PodClass], shortfall: Mapping[str, int]
    ) -> None:
        self._node_cache = node_cache
        self._rules = rules
        self.pod_classes = list(pod_classes)
        self._missing = Counter(shortfall)
        self._moves: list[tuple[PodClass, int]] = []
        self._banned: dict[PodClass, set[int]] = {each: set() for each in pod_classes}
        self._budget = 0
        self.gave_up = self.passed_bound = False
        self._masks = {each: self._feasible(each, each.filters_not_helped()) for each in pod_classes}
        self.pod_classes.sort(key=lambda pod_class: np.count_nonzero(self._masks[pod_class]))

    def run(self) -> bool:
        """Run the module's three stages, and say whether the minimum was placed."""
        pods = sum(len(pod_class.pods) for pod_class in self.pod_classes)
        bound_waits = pods <= _SMALL_GANG and all(np.count_nonzero(mask) >= pods for mask in self._masks.values())
        if not (bound_waits or self._could_complete()):
            return False
        self.place_greedily()
        if self._complete:
            self.passed_bound = True
            return True
        while self._moves:
            self._undo()
        self.passed_bound = not bound_waits or self._could_complete()
        return self.passed_bound and self._backtrack()

    def place_greedily(self, free_node: Callable[[PodClass], int | None] = lambda _: None) -> PodClass | None:
        """Place members greedily until the minimum is met. Failing that, return a class that found no node.

        Where no node is feasible, `free_node` may remove victims from one and return its row.
        """
        while not self._complete:
            before, unplaced = len(self._moves), None
            for pod_class in self.pod_classes:
                while self._needed(pod_class):
                    nodes = self._feasible(pod_class, pod_class.shape.filters)
                    if pod_class.next_pod.affinity and not pod_class.placed:
                        nodes = self._in_large_enough_domains(pod_class, nodes)
                    row = self._rules.best(pod_class.next_pod, pod_class.shape, nodes)
                    if row is None and (row := free_node(pod_class)) is None:
                        unplaced = unplaced or pod_class
                        break
                    self._place(pod_class, row)
            # Go round again if anything was placed, since an earlier class may have affinity to a later one.
            if len(self._moves) == before:
                return unplaced
        return None

    def _in_large_enough_domains(self, pod_class: PodClass, nodes: Mask) -> Mask:
        """Narrow the nodes to domains that could take all the members that the class's affinity ties it to.

        The first such member settles the domain for the rest, and in a large gang backtracking undoes that too late.
        """
        for term in pod_class.next_pod.affinity:
            if term.anti or term.weight is not None or not term.selects(pod_class.next_pod, {}):
                continue
            peers = [other for other in self.pod_classes if self._needed(other) and term.selects(other.pods[0], {})]
            most = max(peers, key=lambda other: other.left)
            slots = self._rules.slots(most.next_pod, most.filters_never_helped())
            domains = self._node_cache.table.label(term.topology_key).codes - NO_VALUE
            large_enough = np.bincount(domains, weights=slots)[domains] >= sum(other.left for other in peers)
            if (nodes & large_enough).any():
                nodes = nodes & large_enough
        return nodes

    def _backtrack(self) -> bool:
        """Search depth first through all the moves, within a budget."""
        pods = sum(len(pod_class.pods) for pod_class in self.pod_classes)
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
        for pod_class in self.pod_classes:
            if not (self._needed(pod_class) or (pod_class.helps and pod_class.left)):
                continue
            feasible = self._feasible(pod_class, pod_class.shape.filters)
            for row in map(int, self._rules.ranking(pod_class.next_pod, pod_class.shape, feasible)):
                self._place(pod_class, row)
                yield True
                self._undo()
                if not pod_class.order_matters:
                    self._banned[pod_class].add(row)
                    bans.append((pod_class, row))
            if not pod_class.order_matters and not self._could_complete():
                break
        for pod_class, row in bans:
            self._banned[pod_class].remove(row)

    def _first_visit(self, seen: set[int]) -> bool:
        position = hash(frozenset(Counter(self._moves).items()))
        if position in seen:
            return False
        seen.add(position)
        return True

    def _could_complete(self) -> bool:
        """Say whether the filters' upper bounds leave enough capacity for what each pod set still needs."""
        masks, bounds = {}, {}
        for pod_class in filter(self._needed, self.pod_classes):
            masks[pod_class] = self._feasible(pod_class, pod_class.filters_not_helped())
            bounding = pod_class.filters_not_helped(except_by=[pod_class])
            bounds[pod_class] = self._rules.max_pods([(pod_class.next_pod, pod_class.left)], bounding, masks[pod_class])
        for name, missing in (+self._missing).items():
            inside = [each for each, bound in bounds.items() if bound and name in each.sets]
            if sum(bounds[pod_class] for pod_class in inside) < missing:
                return False
            if len(inside) > 1:
                copies = [(pod_class.next_pod, bounds[pod_class]) for pod_class in inside]
                anywhere = np.logical_or.reduce([masks[pod_class] for pod_class in inside])
                if self._rules.max_pods(copies, _shared_filters(inside), anywhere) < missing:
                    return False
        return True

    def _feasible(self, pod_class: PodClass, filters: Sequence[AppliedFilter]) -> Mask:
        """Mark the nodes that pass these filters and are not banned. It spends one step of the budget."""
        self._budget -= 1
        feasible = self._rules.feasible(pod_class.next_pod, filters)
        if banned := self._banned[pod_class]:
            feasible[list(banned)] = False
        return feasible

    @property
    def _complete(self) -> bool:
        return all(missing <= 0 for missing in self._missing.values())

    def _needed(self, pod_class: PodClass) -> bool:
        return pod_class.left > 0 and any(self._missing[name] > 0 for name in pod_class.sets)

    def _place(self, pod_class: PodClass, row: int) -> None:
        self._node_cache.place(pod_class.next_pod, row, self._rules.allot(pod_class.next_pod, pod_class.shape, row))
        self._moves.append((pod_class, row))
        self._missing.subtract(pod_class.sets)
        pod_class.placed += 1

    def _undo(self) -> None:
        pod_class, _ = self._moves.pop()
        self._node_cache.unplace_last()
        self._missing.update(pod_class.sets)
        pod_class.placed -= 1


def _shared_filters(pod_classes: Sequence[PodClass]) -> list[AppliedFilter]:
    """Return the filters that apply to all of these classes, and whose refusals no other class can lift."""
    among = set(pod_classes)
    shared = set.intersection(*({applied.rule for applied in each.shape.filters} for each in pod_classes))
    distinct = {id(helpers): (applied, helpers) for each in pod_classes for applied, helpers in each.helpers.items()}
    for applied, helpers in distinct.values():
        if any(helper.left and helper not in among for helper in helpers):
            shared.discard(applied.rule)
    return [applied for applied in pod_classes[0].shape.filters if applied.rule in shared]
