"""Runs the plugins' rules for one pod: where it may go, where it goes best, and why it cannot go elsewhere.

`RuleRunner` combines the rules' answers. `RuleCache` keeps each answer until what it depends on changes.
"""

import operator
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from moorage.core.errors import PluginError, blame
from moorage.core.framework.fit_errors import FitError, FitErrors
from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import (
    MAX_SCORE,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Filter,
    FilterRule,
    Refusal,
    Rule,
    Scorer,
)
from moorage.core.framework.view import View
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.nodes.arrays import Nodes, node_info
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.shapes import Applied, AppliedFilter, Shape

# Answers kept, over all columns. Each takes up to 17 bytes.
_MOST_CELLS = 3_000_000
_MOST_COLUMNS = 4096
# Many shapes belong to one job only. A column is dropped once it has been unused for so many changes to nodes.
_UNUSED_TICKS = 50_000
_NEVER = -1
_NO_ROWS = np.zeros(0, np.int64)

AnyRule = Filter | ArrayFilter | Scorer | ArrayScorer
_ARRAY_RULES = (ArrayFilter, ArrayScorer)


@dataclass(slots=True)
class _Column:
    """One rule's cached answers for all nodes, about the pods that agree in what it reads.

    Attributes:
        values: Each node's score, or whether it passes.
        answered: The table's clock when each row was answered. It is not kept for array rules.
        all_answered: The table's clock when every row was last up to date.
        refusals: A plain filter's refusals. An array filter is simply run again for them.
        matters: False while every node has passed, or scored 0. Most rules have nothing to say about most pods.
        last_used: The table's clock when it was last read.
    """

    values: NDArray[Any]
    answered: IntArray
    all_answered: int
    refusals: NDArray[np.object_] | None
    matters: bool = False
    last_used: int = 0


class RuleCache:
    """A least-recently-used cache of the rules' answers. A rule runs again only for the nodes that have changed."""

    def __init__(self, node_cache: NodeCache, view: View) -> None:
        self._node_cache = node_cache
        self._table = node_cache.table
        self._view = view
        self._all_nodes = view.nodes
        self._columns: OrderedDict[tuple[Rule, bytes], _Column] = OrderedDict()
        self._used: set[str] = set()

    def catch_up(self, changes: Changes) -> None:
        if changes.kinds & self._used:
            for key in [key for key in self._columns if names_of(key[0].uses) & changes.kinds]:
                del self._columns[key]
        if (former := changes.former_rows) is not None:
            # The rows have moved. Array rules are cheap to run again, so only plain rules' answers are carried over.
            kept = [(key, column) for key, column in self._columns.items() if isinstance(key[0], Filter | Scorer)]
            self._columns = OrderedDict((key, _renumbered(column, former)) for key, column in kept)

    def evaluate(self, applied: Applied[AnyRule], pod: Pod, wanted: Mask) -> NDArray[Any] | None:
        """Mark the nodes that pass a filter, or give a scorer's scores. Only wanted rows mean anything.

        None means that all pass, or that all score 0.
        """
        rule = applied.rule
        try:
            if applied.cache_key is None and isinstance(rule, _ARRAY_RULES):
                return self._evaluate_nodes(rule, pod, self._all_nodes)
            column = self._up_to_date(applied, pod, wanted)
        except Exception as error:
            raise PluginError(applied.plugin, error) from error
        return column.values if column.matters else None

    def refusals(self, applied: AppliedFilter, pod: Pod, wanted: Mask) -> dict[Refusal, list[int]]:
        """List the wanted rows that the filter refuses, by refusal."""
        refused: dict[Refusal, list[int]] = {}
        with blame(applied.plugin):
            if isinstance(applied.rule, ArrayFilter):
                for refusal, mask in applied.rule.check(pod, self._all_nodes, self._view):
                    if rows := np.flatnonzero(mask & wanted).tolist():
                        refused[_checked(refusal)] = sorted({*refused.get(refusal, ()), *rows})
                return refused
            column = self._up_to_date(applied, pod, wanted)
        assert column.refusals is not None
        for row in np.flatnonzero(wanted & ~column.values).tolist():
            refused.setdefault(column.refusals[row], []).append(row)
        return refused

    def _up_to_date(self, applied: Applied[AnyRule], pod: Pod, wanted: Mask) -> _Column:
        """Return the rule's column, having run the rule for the wanted rows that are out of date."""
        rule, table, column = applied.rule, self._table, self._column(applied)
        of_node = rule.depends is Depends.NODE
        clock, stamps = (table.node_clock, table.node_stamps) if of_node else (table.clock, table.load_stamps)
        if column.all_answered == clock:
            return column
        if isinstance(rule, _ARRAY_RULES):
            # For a new column, None stands for all rows: whole arrays are copied much faster than rows are picked.
            some = None if column.all_answered == _NEVER else (stamps > column.all_answered).nonzero()[0]
            values = self._evaluate_nodes(rule, pod, Nodes(table, self._node_cache.index, some))
            column.values[... if some is None else some] = isinstance(rule, ArrayFilter) if values is None else values
            column.matters |= values is not None
            column.all_answered = clock
            return column
        stale = stamps > column.answered
        rows = (stale & wanted).nonzero()[0]
        for row in rows.tolist():
            self._evaluate_node(rule, pod, row, column)
        column.answered[rows] = clock
        if len(rows) == np.count_nonzero(stale):
            column.all_answered = clock
        return column

    def _evaluate_node(self, rule: Filter | Scorer, pod: Pod, row: int, column: _Column) -> None:
        node = node_info(self._table, row)
        if isinstance(rule, Scorer):
            column.values[row] = operator.index(rule.score(pod, node, self._view))
            column.matters = True
            return
        assert column.refusals is not None
        refusal = rule.check(pod, node, self._view)
        column.refusals[row] = None if refusal is None else _checked(refusal)
        column.values[row] = refusal is None
        column.matters |= refusal is not None

    def _evaluate_nodes(self, rule: ArrayFilter | ArrayScorer, pod: Pod, nodes: Nodes) -> NDArray[Any] | None:
        if isinstance(rule, ArrayScorer):
            scores = rule.score(pod, nodes, self._view)
            return None if scores is None else _sized(scores.astype(np.int64, casting="safe", copy=False), nodes)
        refused = None
        for refusal, mask in rule.check(pod, nodes, self._view):
            _checked(refusal)
            mask = _sized(mask.astype(np.bool_, casting="no", copy=False), nodes)
            refused = mask if refused is None else refused | mask
        return None if refused is None else ~refused

    def _column(self, applied: Applied[AnyRule]) -> _Column:
        """Return the cached column, or else a blank one, for which old ones may be evicted."""
        if (key := applied.cache_key) is None:
            return _blank_column(applied.rule, len(self._table))
        if column := self._columns.get(key):
            self._columns.move_to_end(key)
            column.last_used = self._table.clock
            return column
        most = min(_MOST_COLUMNS, _MOST_CELLS // max(len(self._table), 1))
        cutoff = self._table.clock - _UNUSED_TICKS
        while self._columns and (len(self._columns) >= most or next(iter(self._columns.values())).last_used < cutoff):
            self._columns.popitem(last=False)
        self._used |= names_of(applied.rule.uses)
        column = self._columns[key] = _blank_column(applied.rule, len(self._table))
        column.last_used = self._table.clock
        return column


def _blank_column(rule: AnyRule, size: int) -> _Column:
    values: NDArray[Any] = np.zeros(size, np.bool_ if isinstance(rule, FilterRule) else np.int64)
    answered = _NO_ROWS if isinstance(rule, _ARRAY_RULES) else np.full(size, _NEVER, np.int64)
    return _Column(values, answered, _NEVER, np.full(size, None, object) if isinstance(rule, Filter) else None)


def _renumbered(column: _Column, former: IntArray) -> _Column:
    """Return the column for a table whose rows have moved. `former` has each row's old number, or -1."""

    def moved(array: NDArray[Any], blank: Any) -> NDArray[Any]:
        return np.append(array, np.array([blank], array.dtype))[former]

    refusals = None if column.refusals is None else moved(column.refusals, None)
    values, answered = moved(column.values, 0), moved(column.answered, _NEVER)
    return _Column(values, answered, _NEVER, refusals, column.matters, column.last_used)


def _checked(refusal: object) -> Refusal:
    if not isinstance(refusal, Refusal):
        raise TypeError(f"a filter refuses with a Refusal and passes with None, not {refusal!r}")
    return refusal


def _sized(array: NDArray[Any], nodes: Nodes) -> NDArray[Any]:
    if array.shape != (len(nodes),):
        raise ValueError(f"an array of shape {array.shape} answers for {len(nodes)} nodes")
    return array


OUTSIDE_POOL = Refusal("node(s) were outside the scheduler's node selector")

_ANY_NUMBER = 2**20


class RuleRunner:
    """Runs the prechecks, filters, scorers and allotters for one pod, like kube-scheduler's framework.

    Nodes are given as rows of the node table. A node's slots are at most how many pods of some shape it can take.
    """

    def __init__(self, node_cache: NodeCache, view: View) -> None:
        self._node_cache = node_cache
        self._table = node_cache.table
        self._view = view
        self.cache = RuleCache(node_cache, self._view)

    def precheck(self, pod: Pod, shape: Shape) -> Cause | None:
        """Return what holds the pod back whatever the node."""
        for applied in shape.prechecks:
            with blame(applied.plugin):
                cause = applied.rule.check(pod, self._view)
                if not isinstance(cause, Cause | None):
                    raise TypeError(f"a precheck must return a Cause or None, not {cause!r}")
            if cause is not None:
                return cause
        return None

    def feasible(self, pod: Pod, filters: Iterable[AppliedFilter]) -> Mask:
        """Mark the nodes that pass all these filters."""
        feasible = self._table.in_pool.copy()
        for applied in filters:
            if (passes := self.cache.evaluate(applied, pod, feasible)) is not None:
                feasible &= passes
        return feasible

    def best(self, pod: Pod, shape: Shape, feasible: Mask) -> int | None:
        """Return the row of the pod's nominated node if that is feasible, or else the best. Names break ties."""
        if pod.nominated and (row := self._table.rows.get(pod.nominated)) is not None and feasible[row]:
            return row
        rows = feasible.nonzero()[0]
        return int(rows[self._scores(pod, shape, feasible, rows).argmax()]) if len(rows) else None

    def allot(self, pod: Pod, shape: Shape, row: int) -> Allotment:
        """Pick the pod's devices and volumes on a node."""
        picks: dict[str, str] = {}
        for applied in shape.allotters:
            node = Nodes(self._table, self._node_cache.index, np.array([row]))
            with blame(applied.plugin):
                picks |= applied.rule.allot(pod, node, self._view)
                if not all(isinstance(each, str) for pick in picks.items() for each in pick):
                    raise TypeError(f"an allotter must return text for text, not {picks!r}")
        return tuple(sorted(picks.items())) if picks else ()

    def ranking(self, pod: Pod, shape: Shape, feasible: Mask) -> IntArray:
        """List the feasible rows, the best first."""
        rows = feasible.nonzero()[0]
        return rows[np.argsort(-self._scores(pod, shape, feasible, rows), kind="stable")] if len(rows) else rows

    def _scores(self, pod: Pod, shape: Shape, feasible: Mask, rows: IntArray) -> IntArray:
        total = np.zeros(len(rows), np.int64)
        for applied in shape.scorers:
            rule = applied.rule
            if not rule.weight or (raw := self.cache.evaluate(applied, pod, feasible)) is None:
                continue
            try:
                scores = rule.normalize(raw[rows]) if rule.normalize else raw[rows]
                total += np.minimum(np.maximum(scores, 0), MAX_SCORE) * rule.weight
            except Exception as error:
                raise PluginError(applied.plugin, error) from error
        return total

    def max_pods(self, copies: Sequence[tuple[Pod, int]], filters: Iterable[AppliedFilter], feasible: Mask) -> int:
        """Return at most how many of these pods the feasible nodes can take together."""
        most, slots = self._bounds(copies, filters, feasible)
        return min(most, int(slots.sum()))

    def slots(self, pod: Pod, filters: Sequence[AppliedFilter]) -> IntArray:
        """Return at most how many such pods each node can take."""
        return self._bounds([(pod, _ANY_NUMBER)], filters, self.feasible(pod, filters))[1]

    def _bounds(
        self, copies: Sequence[tuple[Pod, int]], filters: Iterable[AppliedFilter], feasible: Mask
    ) -> tuple[int, IntArray]:
        """Ask each filter's `room` for an upper bound on these pods: in all, and on each node."""
        most = sum(count for _, count in copies)
        slots = feasible * most
        bounding = [applied for applied in filters if applied.rule.room]
        totalled: list[AppliedFilter] = []
        # A total is only as tight as the slots that it was given, so it is asked again if a later filter narrows them.
        while bounding and slots.any():
            bound = self._bound(applied := bounding.pop(0), copies, slots)
            if isinstance(bound, int):
                most = min(most, bound)
                totalled.append(applied)
            elif bound is not None and (bound < slots).any():
                slots = np.minimum(slots, bound)
                bounding, totalled = bounding + totalled, []
        return most, slots

    def _bound(
        self, applied: AppliedFilter, copies: Sequence[tuple[Pod, int]], slots: IntArray
    ) -> IntArray | int | None:
        assert applied.rule.room is not None
        with blame(applied.plugin):
            bound = applied.rule.room(copies, slots.copy(), self._view.nodes, self._view)
            if isinstance(bound, np.ndarray):
                return np.maximum(bound, np.zeros_like(slots), dtype=np.int64)
            return None if bound is None else int(bound)

    def resolvable(self, pod: Pod, filters: Iterable[AppliedFilter]) -> Mask:
        """Mark the nodes that evictions might make feasible: not UnschedulableAndUnresolvable ones."""
        resolvable = self._table.in_pool.copy()
        for applied in filters:
            if applied.rule.enforces_requests:
                for resource, amount in pod.requests.items():
                    resolvable &= self._table.allocatable(resource) >= amount
            elif applied.rule.depends is Depends.NODE:
                resolvable &= self.feasible(pod, [applied])
            else:
                for refusal, rows in self.cache.refusals(applied, pod, resolvable).items():
                    resolvable[rows] &= refusal.eviction_helps
        return resolvable

    def refusal_counts(self, pod: Pod, shape: Shape) -> Counter[tuple[str, str]]:
        """Count the nodes that refuse it, by plugin and reason."""
        counts: Counter[tuple[str, str]] = Counter()
        for applied, refusal, rows in self._refusals(pod, shape):
            counts[applied.plugin if applied else "", refusal.reason] += len(rows)
        return counts

    def fit_errors(self, pod: Pod, shape: Shape) -> FitErrors:
        by_row: dict[int, tuple[AppliedFilter | None, list[Refusal]]] = {}
        for applied, refusal, rows in self._refusals(pod, shape):
            signed = replace(refusal, plugin=applied.plugin) if applied else refusal
            for row in rows:
                by_row.setdefault(row, (applied, []))[1].append(signed)
        errors = [self._fit_error(pod, row, *by_row[row]) for row in sorted(by_row)]
        return FitErrors({error.node: error for error in errors})

    def _fit_error(self, pod: Pod, row: int, applied: AppliedFilter | None, refusals: list[Refusal]) -> FitError:
        node = node_info(self._table, row)
        details = tuple(refusal.reason for refusal in refusals)
        if applied and applied.rule.detail:
            with blame(applied.plugin):
                details = tuple(applied.rule.detail(pod, node))
        return FitError(pod.key, node.node.name, tuple(refusals), details)

    def _refusals(self, pod: Pod, shape: Shape) -> Iterator[tuple[AppliedFilter | None, Refusal, list[int]]]:
        """Report each node under the first filter that refuses it."""
        remaining = self._table.in_pool.copy()
        if outside := np.flatnonzero(~remaining).tolist():
            yield None, OUTSIDE_POOL, outside
        for applied in shape.filters:
            for refusal, rows in self.cache.refusals(applied, pod, remaining).items():
                yield applied, refusal, rows
                remaining[rows] = False
