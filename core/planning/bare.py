"""The cluster as it would be if every pod that can end had ended. What does not fit there could never fit."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from moorage.core.framework.rules import Depends
from moorage.core.model.node import NO_USAGE, NodeUsage
from moorage.core.model.pod import is_node_bound
from moorage.core.model.resources import total
from moorage.core.model.selectors import Selector
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.ask import Ask
from moorage.core.planning.batches import Batch, can_be_helped
from moorage.core.planning.changes import Changes
from moorage.core.planning.fitter import Fitter
from moorage.core.planning.judge import Judge
from moorage.core.planning.memo import Memo
from moorage.core.planning.queues.fence import Fence
from moorage.core.planning.queues.queues import Queues
from moorage.core.planning.shapes import AppliedFilter
from moorage.core.planning.view import View

_MOST_VERDICTS = 4096
_MOST_COLUMNS = 256


class BareCluster:
    """It catches up only when it is asked, so a cluster in which everything fits pays nothing for it."""

    def __init__(self, real: Memo, queues: Queues, selector: Selector) -> None:
        self._real = real
        self._queues = queues
        self._memo = Memo(selector)
        self._fitter = Fitter(self._memo, Judge(self._memo, View(self._memo, queues)))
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

    def could_fit(self, ask: Ask, fence: Fence | None = None) -> bool:
        key = (ask.signature, fence and fence.key)
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._bring_up_to_date()
            self._used |= ask.uses()
            fits = self._fitter.fit(_relaxed(ask), fence)
            self._verdicts[key] = bool(fits or self._fitter.gave_up)
        return self._verdicts[key]

    def usable(self, ask: Ask) -> Mask:
        """Mark the nodes that could take any of its pods."""
        usable: Mask = np.logical_or.reduce([slots > 0 for slots in self.slots(ask)])
        return usable

    def slots(self, ask: Ask) -> list[IntArray]:
        if ask.signature not in self._slots:
            if sum(map(len, self._slots.values())) >= _MOST_COLUMNS:
                self._slots.clear()
            self._bring_up_to_date()
            self._used |= ask.uses()
            self._slots[ask.signature] = [self._fitter.slots(batch) for batch in _relaxed(ask).batches]
        return self._slots[ask.signature]

    def _bring_up_to_date(self) -> None:
        state = self._memo.state = self._real.state
        self._memo.selected_label_keys = self._real.selected_label_keys
        changes, table = Changes(touched=self._touched), self._memo.table
        if self._nodes:
            fixed = {node.name: load for node, load in zip(table.nodes, table.loads, strict=True)}
            for name in self._nodes:
                pods = tuple(filter(is_node_bound, state.loads.get(name, NO_USAGE).pods))
                fixed[name] = NodeUsage(pods, total(pod.requests for pod in pods))
            changes.former_rows = table.set_nodes(self._real.labelling.of(self._nodes, state), fixed)
            self._memo.index.rows_moved()
            for name in self._nodes & table.rows.keys():
                table.set_load(table.rows[name], fixed[name])
        self._fitter.judge.answers.catch_up(changes)
        self._nodes, self._touched = set(), set()


def _relaxed(ask: Ask) -> Ask:
    """Drop what some other pod could lift, what may read anything, and what is only preferred."""

    def lasting(applied: AppliedFilter) -> bool:
        rule = applied.rule
        return rule.reads is not None and (
            rule.depends is Depends.NODE or bool(rule.depends and not can_be_helped(applied))
        )

    batches = [
        Batch(replace(each.shape, filters=tuple(filter(lasting, each.shape.filters)), scorers=()), each.sets, each.pods)
        for each in ask.batches
    ]
    return Ask(batches, ask.shortfall, ask.topology, ask.anchors, ask.exempt)
