"""The nodes as a table of arrays, with a row for each node in name order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.core.model.node import NO_USAGE, Node, NodeUsage, Taint
from moorage.core.model.resources import LARGEST_AMOUNT
from moorage.core.model.selectors import NodeTerm, Selector

Mask = NDArray[np.bool_]
IntArray = NDArray[np.int64]

NO_VALUE = -1

# Users choose resource names and label keys, so there is no natural bound on them.
_MOST_COLUMNS = 256


class LabelColumn(NamedTuple):
    """One label key's values, as numbers.

    Attributes:
        codes: For each row, the number of its value, or NO_VALUE.
        numbers: The number of each value.
    """

    codes: IntArray
    numbers: Mapping[str, int]


class TaintColumn(NamedTuple):
    """All the nodes' taints, as numbers.

    Attributes:
        codes, rows: For every taint on every node, its index in `distinct` and the node's row.
        counts: A cache: for a choice among the distinct taints, how many of those each row has.
    """

    distinct: list[Taint]
    codes: IntArray
    rows: IntArray
    counts: dict[tuple[bool, ...], IntArray]


class NodeTable:
    """The nodes and their loads, which are the pods on them. A column is built when it is first asked for.

    Each change stamps its row from a rising clock, which is how a cached answer is known to be out of date.

    Attributes:
        rows: The row of each node's name.
        in_pool: Marks the nodes that `--node-selector` allows.
        node_clock, node_stamps: The clock at the last change to a Node object: of any row, and of each.
        clock, load_stamps: The same for a change to a Node object or to the pods on it.
        matches: The cache of `Nodes.matching`.
        summaries: The cache of `Nodes.summary`: by function, each row's numbers and the clock when they were made.
    """

    def __init__(self, pool: Selector) -> None:
        self._pool = pool
        self.nodes: list[Node] = []
        self.loads: list[NodeUsage] = []
        self.rows: dict[str, int] = {}
        self.in_pool: Mask = np.zeros(0, np.bool_)
        self.clock = self.node_clock = 0
        self.node_stamps: IntArray = np.zeros(0, np.int64)
        self.load_stamps: IntArray = np.zeros(0, np.int64)
        self._requested: dict[str, IntArray] = {}
        self._allocatable: dict[str, IntArray] = {}
        self._labels: dict[str, LabelColumn] = {}
        self._taints: TaintColumn | None = None
        self.matches: dict[tuple[NodeTerm, ...], Mask] = {}
        self.summaries: dict[object, tuple[IntArray, IntArray]] = {}

    def __len__(self) -> int:
        return len(self.nodes)

    def set_nodes(self, changed: Mapping[str, Node | None], loads: Mapping[str, NodeUsage]) -> IntArray | None:
        """Add, replace and remove nodes. If rows moved, return each row's former number, or -1 for a new one."""
        self.clock = self.node_clock = self.clock + 1
        moved = any((node is None) == (name in self.rows) for name, node in changed.items())
        former = self._renumber_rows(changed, loads) if moved else None
        for name, node in changed.items():
            if node is not None:
                row = self.rows[name]
                self.nodes[row] = node
                self.in_pool[row] = self._pool.matches(node.labels)
                self.node_stamps[row] = self.load_stamps[row] = self.clock
        self._allocatable, self._labels, self._taints, self.matches = {}, {}, None, {}
        return former

    def _renumber_rows(self, changed: Mapping[str, Node | None], loads: Mapping[str, NodeUsage]) -> IntArray:
        by_name: dict[str, Node | None] = {node.name: node for node in self.nodes}
        by_name.update(changed)
        self.nodes = [node for name in sorted(by_name) if (node := by_name[name]) is not None]
        former = np.array([self.rows.get(node.name, -1) for node in self.nodes], np.int64)
        self.rows = {node.name: row for row, node in enumerate(self.nodes)}
        self.loads = [loads.get(node.name, NO_USAGE) for node in self.nodes]
        self.in_pool = np.append(self.in_pool, False)[former]
        self.node_stamps = np.append(self.node_stamps, 0)[former]
        self.load_stamps = np.append(self.load_stamps, 0)[former]
        self._requested, self.summaries = {}, {}
        return former

    def set_load(self, row: int, load: NodeUsage) -> None:
        for resource in self.loads[row].requested.keys() | load.requested.keys():
            if (column := self._requested.get(resource)) is not None:
                column[row] = min(load.requested.get(resource, 0), LARGEST_AMOUNT)
        self.loads[row] = load
        self.clock += 1
        self.load_stamps[row] = self.clock

    def allocatable(self, resource: str) -> IntArray:
        if resource not in self._allocatable:
            _evict_if_full(self._allocatable)
            self._allocatable[resource] = np.array([node.allocatable.get(resource, 0) for node in self.nodes], np.int64)
        return self._allocatable[resource]

    def requested(self, resource: str) -> IntArray:
        if resource not in self._requested:
            _evict_if_full(self._requested)
            amounts = [min(load.requested.get(resource, 0), LARGEST_AMOUNT) for load in self.loads]
            self._requested[resource] = np.array(amounts, np.int64)
        return self._requested[resource]

    def label(self, key: str) -> LabelColumn:
        if key not in self._labels:
            _evict_if_full(self._labels)
            numbers: dict[str, int] = {}
            values = (node.labels.get(key) for node in self.nodes)
            codes = [NO_VALUE if value is None else numbers.setdefault(value, len(numbers)) for value in values]
            self._labels[key] = LabelColumn(np.array(codes, np.int64), numbers)
        return self._labels[key]

    def taints(self) -> TaintColumn:
        if self._taints is None:
            numbers: dict[Taint, int] = {}
            entries = [
                (numbers.setdefault(taint, len(numbers)), row)
                for row, node in enumerate(self.nodes)
                for taint in node.taints
            ]
            codes, rows = np.array(entries, np.int64).reshape(-1, 2).T
            self._taints = TaintColumn(list(numbers), codes, rows, {})
        return self._taints

    def taint_counts(self, chosen: tuple[bool, ...]) -> IntArray:
        """Count each row's taints among the chosen. `chosen` has a flag for each distinct taint."""
        _, codes, rows, counts = self.taints()
        if chosen not in counts:
            _evict_if_full(counts)
            counts[chosen] = np.bincount(rows[np.array(chosen, np.bool_)[codes]], minlength=len(self))
        return counts[chosen]


def _evict_if_full(columns: dict[Any, Any]) -> None:
    if len(columns) >= _MOST_COLUMNS:
        del columns[next(iter(columns))]
