"""The cluster as it would be if every pod that can end had ended. What does not fit there could never fit."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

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
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter

_MOST_RESULTS = 4096
_MOST_COLUMNS = 256


class EmptyCluster:
    """A second node cache, with only other schedulers' DaemonSet pods and static pods on its nodes.

    It catches up only when it is asked, so a cluster in which everything fits pays nothing for it.
    """

    def __init__(self, real: NodeCache, view_of: Callable[[NodeCache], View], selector: Selector) -> None:
        self._real = real
        self._node_cache = NodeCache(selector)
        self._node_finder = NodeFinder(self._node_cache, RuleRunner(self._node_cache, view_of(self._node_cache)))
        self._changed_nodes: set[str] = set()
        self._changed_kinds: set[str] = set()
        self._used_kinds: set[str] = set()
        self._fits: dict[Hashable, bool] = {}
        self._slots: dict[Hashable, list[IntArray]] = {}

    def catch_up(self, changes: Changes) -> None:
        self._changed_nodes |= changes.nodes
        self._changed_kinds |= changes.kinds
        if changes.nodes or changes.namespaces or changes.tree_rebuilt or changes.kinds & self._used_kinds:
            self._fits.clear()
            self._slots.clear()
        if len(self._changed_nodes) > 2 * len(self._real.table):
            self._bring_up_to_date()

    def could_fit(self, request: PlacementRequest, quota_filter: QuotaFilter | None = None) -> bool:
        """Say whether the request would fit. A search that gives up counts as a yes."""
        key = (request.signature, quota_filter and quota_filter.key)
        if key not in self._fits:
            if len(self._fits) >= _MOST_RESULTS:
                self._fits.clear()
            self._bring_up_to_date()
            self._used_kinds |= request.uses()
            fits = self._node_finder.fit(_relaxed(request), quota_filter)
            self._fits[key] = bool(fits or self._node_finder.gave_up)
        return self._fits[key]

    def usable(self, request: PlacementRequest) -> Mask:
        """Mark the nodes that could take any of its pods."""
        usable: Mask = np.logical_or.reduce([slots > 0 for slots in self.slots(request)])
        return usable

    def slots(self, request: PlacementRequest) -> list[IntArray]:
        """Return, for each of its pod classes, at most how many pods each node could take."""
        if request.signature not in self._slots:
            if sum(map(len, self._slots.values())) >= _MOST_COLUMNS:
                self._slots.clear()
            self._bring_up_to_date()
            self._used_kinds |= request.uses()
            self._slots[request.signature] = list(map(self._node_finder.slots, _relaxed(request).pod_classes))
        return self._slots[request.signature]

    def _bring_up_to_date(self) -> None:
        """Copy the changed nodes from the real cache, each with only its DaemonSet and static pods."""
        state = self._node_cache.state = self._real.state
        self._node_cache.selected_label_keys = self._real.selected_label_keys
        changes, table = Changes(kinds=self._changed_kinds), self._node_cache.table
        if self._changed_nodes:
            fixed = {node.name: load for node, load in zip(table.nodes, table.loads, strict=True)}
            for name in self._changed_nodes:
                bound = filter(is_node_bound, state.loads.get(name, NO_USAGE).pods)
                # Any tenant can make such an owner up, so a pod in a queue counts as one that can end.
                pods = tuple(pod for pod in bound if state.members[pod.key].membership is None)
                fixed[name] = NodeUsage(pods, total(pod.requests for pod in pods))
            changes.former_rows = table.set_nodes(self._real.labels.of(self._changed_nodes, state), fixed)
            self._node_cache.index.rows_moved()
            for name in self._changed_nodes & table.rows.keys():
                table.set_load(table.rows[name], fixed[name])
        self._node_finder.rules.cache.catch_up(changes)
        self._changed_nodes, self._changed_kinds = set(), set()


def _relaxed(request: PlacementRequest) -> PlacementRequest:
    """Return the request without its scorers, and without the filters whose refusals may not be permanent."""
    pod_classes = []
    for each in request.pod_classes:
        filters = tuple(filter(_is_permanent, each.filters_never_helped()))
        pod_classes.append(PodClass(replace(each.shape, filters=filters, scorers=()), each.sets, each.pods))
    return replace(request, pod_classes=pod_classes)


def _is_permanent(applied: AppliedFilter) -> bool:
    """A filter that does not declare what it reads and depends on may answer otherwise at any time."""
    return applied.rule.reads is not None and applied.rule.depends is not None
