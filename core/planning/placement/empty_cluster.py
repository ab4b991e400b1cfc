"""The cluster as it would be if every pod that can end had ended. What does not fit there could never fit."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from moorage.core.framework.rules import Depends
from moorage.core.framework.view import View
from moorage.core.model.node import NO_USAGE, NodeUsage
from moorage.core.model.pod import is_node_bound
from moorage.core.model.resources import total
from moorage.core.model.selectors import Selector
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.placer import NodeFinder
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest, PodClass, can_be_helped
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter

_MOST_VERDICTS = 4096
_MOST_COLUMNS = 256


class EmptyCluster:
    """It catches up only when it is asked, so a cluster in which everything fits pays nothing for it."""

    def __init__(self, real: NodeCache, view_of: Callable[[NodeCache], View], selector: Selector) -> None:
        self._real = real
        self._node_cache = NodeCache(selector)
        self._node_finder = NodeFinder(self._node_cache, RuleRunner(self._node_cache, view_of(self._node_cache)))
        self._nodes: set[str] = set()
        self._touched: set[str] = set()
        self._used: set[str] = set()
        self._verdicts: dict[Hashable, bool] = {}
        self._slots: dict[Hashable, list[IntArray]] = {}

    def catch_up(self, changes: Changes) -> None:
        self._nodes |= changes.nodes
        self._touched |= changes.touched
        if changes.nodes or changes.namespaces or changes.tree or changes.touched & self._used:
            self._verdicts.clear()
            self._slots.clear()
        if len(self._nodes) > 2 * len(self._real.table):
            self._bring_up_to_date()

    def could_fit(self, request: PlacementRequest, quota_filter: QuotaFilter | None = None) -> bool:
        key = (request.signature, quota_filter and quota_filter.key)
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._bring_up_to_date()
            self._used |= request.uses()
            fits = self._node_finder.fit(_relaxed(request), quota_filter)
            self._verdicts[key] = bool(fits or self._node_finder.gave_up)
        return self._verdicts[key]

    def usable(self, request: PlacementRequest) -> Mask:
        """Mark the nodes that could take any of its pods."""
        usable: Mask = np.logical_or.reduce([slots > 0 for slots in self.slots(request)])
        return usable

    def slots(self, request: PlacementRequest) -> list[IntArray]:
        if request.signature not in self._slots:
            if sum(map(len, self._slots.values())) >= _MOST_COLUMNS:
                self._slots.clear()
            self._bring_up_to_date()
            self._used |= request.uses()
            self._slots[request.signature] = [self._node_finder.slots(batch) for batch in _relaxed(request).batches]
        return self._slots[request.signature]

    def _bring_up_to_date(self) -> None:
        state = self._node_cache.state = self._real.state
        self._node_cache.selected_label_keys = self._real.selected_label_keys
        changes, table = Changes(touched=self._touched), self._node_cache.table
        if self._nodes:
            fixed = {node.name: load for node, load in zip(table.nodes, table.loads, strict=True)}
            for name in self._nodes:
                pods = tuple(filter(is_node_bound, state.loads.get(name, NO_USAGE).pods))
                fixed[name] = NodeUsage(pods, total(pod.requests for pod in pods))
            changes.former_rows = table.set_nodes(self._real.labelling.of(self._nodes, state), fixed)
            self._node_cache.index.rows_moved()
            for name in self._nodes & table.rows.keys():
                table.set_load(table.rows[name], fixed[name])
        self._node_finder.rules.answers.catch_up(changes)
        self._nodes, self._touched = set(), set()


def _relaxed(request: PlacementRequest) -> PlacementRequest:
    """Drop what some other pod could lift, what may read anything, and what is only preferred."""

    def lasting(applied: AppliedFilter) -> bool:
        rule = applied.rule
        return rule.reads is not None and (
            rule.depends is Depends.NODE or bool(rule.depends and not can_be_helped(applied))
        )

    batches = [
        PodClass(
            replace(each.shape, filters=tuple(filter(lasting, each.shape.filters)), scorers=()), each.sets, each.pods
        )
        for each in request.batches
    ]
    return PlacementRequest(batches, request.shortfall, request.topology, request.anchors, request.exempt)
