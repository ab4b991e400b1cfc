"""How plugins see nodes: one at a time, or many as arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from moorage.core.model.base import Value
from moorage.core.model.node import Node, Taint
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import NodeTerm, Requirement
from moorage.core.nodes.pod_index import PodIndex, PodQuery
from moorage.core.nodes.table import NO_VALUE, IntArray, Mask, NodeTable

Scalar = TypeVar("Scalar", bound=np.generic)

_LARGEST = 2**62
_MOST_TERMS, _MOST_MATCHES = 16_384, 16_000_000


class NodeInfo(Value, frozen=True):
    """A node, the pods that occupy it (tentatively placed ones too), and their summed requests."""

    node: Node
    pods: tuple[Pod, ...]
    requested: Resources


def node_info(table: NodeTable, row: int) -> NodeInfo:
    load = table.loads[row]
    return NodeInfo(table.nodes[row], load.pods, load.requested)


class Nodes:
    """Some nodes in name order. Each array has an entry for each of them, and is the caller's to keep or change."""

    def __init__(self, table: NodeTable, index: PodIndex, rows: IntArray | None = None) -> None:
        self._table = table
        self._index = index
        self._rows = rows

    def __len__(self) -> int:
        return len(self._table.nodes if self._rows is None else self._rows)

    def __iter__(self) -> Iterator[NodeInfo]:
        rows = range(len(self._table)) if self._rows is None else self._rows.tolist()
        return (node_info(self._table, row) for row in rows)

    def allocatable(self, resource: str) -> IntArray:
        return self._of_these(self._table.allocatable(resource))

    def requested(self, resource: str) -> IntArray:
        return self._of_these(self._table.requested(resource))

    def free(self, resource: str) -> IntArray:
        """Return what is allocatable and not requested. It is negative on a node that is overcommitted."""
        allocatable, requested, rows = self._table.allocatable(resource), self._table.requested(resource), self._rows
        return allocatable - requested if rows is None else allocatable[rows] - requested[rows]

    def in_pool(self) -> Mask:
        """Mark the nodes that `--node-selector` allows."""
        return self._of_these(self._table.in_pool)

    def matching(self, terms: Iterable[NodeTerm]) -> Mask:
        """Mark the nodes that match any of the terms. An empty or malformed term matches none."""
        known, terms = self._table.matches, tuple(terms)
        if (matched := known.get(terms)) is None:
            if len(known) * len(self._table) >= _MOST_MATCHES or len(known) >= _MOST_TERMS:
                known.clear()
            matched = known[terms] = self._match(terms)
        return self._of_these(matched)

    def _match(self, terms: Iterable[NodeTerm]) -> Mask:
        matched = np.zeros(len(self._table), np.bool_)
        for term in terms:
            masks = [self._with_label(requirement) for requirement in term.match_expressions]
            masks += [self._with_field(requirement) for requirement in term.match_fields]
            if masks:
                matched |= np.logical_and.reduce(masks)
        return matched

    def summary(self, summarize: Callable[[NodeInfo], Sequence[int]]) -> IntArray:
        """Give a row of numbers for each node, padded with zeros. It is cached until the node or its pods change.

        The function must be the same one each time.
        """
        table, rows = self._table, np.arange(len(self._table)) if self._rows is None else self._rows
        cached = table.summaries.get(summarize)
        values, stamps = cached or (np.zeros((len(table), 0), np.int64), np.full(len(table), -1))
        for row in rows[table.load_stamps[rows] > stamps[rows]].tolist():
            numbers = summarize(node_info(table, row))
            if (lacking := len(numbers) - values.shape[1]) > 0:
                values = np.pad(values, ((0, 0), (0, lacking)))
            try:
                values[row] = [*numbers, *[0] * -lacking]
            except OverflowError:
                # Pods that name their node can ask for more, together, than the array holds.
                values[row] = [*(max(min(each, _LARGEST), -_LARGEST) for each in numbers), *[0] * -lacking]
            stamps[row] = table.clock
            table.summaries[summarize] = values, stamps
        return values[rows]

    def count_taints(self, where: Callable[[Taint], bool]) -> IntArray:
        """Count each node's taints for which the function is true."""
        taints = self._table.taints()
        chosen = tuple([bool(where(taint)) for taint in taints.distinct])
        return self._of_these(self._table.taint_counts(chosen))

    def count_pods(self, query: PodQuery) -> IntArray:
        """Count each node's pods that match the query."""
        return self._of_these(self._index.count(query))

    def domains(self, label: str) -> IntArray:
        """Number the values of a label from 0. A node without the label has -1."""
        return self._of_these(self._table.label(label).codes)

    def domain_totals(self, label: str, amounts: IntArray) -> IntArray:
        """Give each node the sum of the amounts of all that share its value of the label, or 0 if it has none."""
        slots = self.domains(label) - NO_VALUE
        totals = np.bincount(slots, weights=amounts, minlength=1).astype(np.int64)
        totals[0] = 0
        return totals[slots]

    def _of_these(self, column: NDArray[Scalar]) -> NDArray[Scalar]:
        """Copy these nodes' entries out of a column of the whole table."""
        return column.copy() if self._rows is None else column[self._rows]

    def _with_label(self, requirement: Requirement) -> Mask:
        """Mark the nodes that meet a requirement. It is tested once for each value, and not for each node."""
        if not requirement.well_formed:
            return np.zeros(len(self._table), np.bool_)
        codes, numbers = self._table.label(requirement.key)
        # Whether each value is accepted. The last entry, which NO_VALUE picks, is for nodes without the label.
        accepted = np.full(len(numbers) + 1, requirement.operator in ("NotIn", "Exists"))
        to_test = numbers if requirement.operator in ("Gt", "Lt", "Spells") else numbers.keys() & requirement.values
        for value in to_test:
            accepted[numbers[value]] = requirement.accepts(value)
        accepted[NO_VALUE] = requirement.accepts(None)
        return accepted[codes]

    def _with_field(self, requirement: Requirement) -> Mask:
        """Mark the nodes that meet a `matchFields` requirement. Kubernetes allows only one, on a single name."""
        named, values = np.zeros(len(self._table), np.bool_), requirement.values
        if requirement.key != "metadata.name" or requirement.operator not in ("In", "NotIn") or len(values) != 1:
            return named
        if (row := self._table.rows.get(values[0])) is not None:
            named[row] = True
        return named if requirement.operator == "In" else ~named
