"""Combines the rules' answers about one pod: where it may go, where it goes best, and why it cannot."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.framework.rules import MAX_SCORE, Depends, Refusal
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.nodes.arrays import Nodes, node_info
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.answers import Answers
from moorage.core.planning.fit_errors import FitError, FitErrors, summarize
from moorage.core.planning.memo import Memo
from moorage.core.planning.shapes import AppliedFilter, Shape
from moorage.core.planning.view import View

OUTSIDE_POOL = Refusal("node(s) were outside the scheduler's node selector")

_ANY_NUMBER = 2**20


class Judge:
    def __init__(self, memo: Memo, view: View) -> None:
        self._memo = memo
        self._table = memo.table
        self._view = view
        self.answers = Answers(memo, self._view)

    def obstacle(self, pod: Pod, shape: Shape) -> Cause | None:
        """Return what holds the pod back whatever the node."""
        for applied in shape.prechecks:
            try:
                cause = applied.rule.check(pod, self._view)
                if not isinstance(cause, Cause | None):
                    raise TypeError(f"a precheck must return a Cause or None, not {cause!r}")
            except Exception as error:
                raise PluginError(applied.plugin, error) from error
            if cause is not None:
                return cause
        return None

    def feasible(self, pod: Pod, filters: Iterable[AppliedFilter]) -> Mask:
        feasible = self._table.in_pool.copy()
        for applied in filters:
            if (passes := self.answers.ask(applied, pod, feasible)) is not None:
                feasible &= passes
        return feasible

    def best(self, pod: Pod, shape: Shape, feasible: Mask) -> int | None:
        """Return the row that was held for the pod, or else the best. A tie goes to the first name."""
        if pod.nominated and (row := self._table.rows.get(pod.nominated)) is not None and feasible[row]:
            return row
        rows = feasible.nonzero()[0]
        return int(rows[self._scores(pod, shape, feasible, rows).argmax()]) if len(rows) else None

    def allot(self, pod: Pod, shape: Shape, row: int) -> Allotment:
        picks: dict[str, str] = {}
        for applied in shape.allotters:
            try:
                picks |= applied.rule.allot(pod, Nodes(self._table, self._memo.index, np.array([row])), self._view)
                if not all(isinstance(each, str) for pick in picks.items() for each in pick):
                    raise TypeError(f"an allotter must return text for text, not {picks!r}")
            except Exception as error:
                raise PluginError(applied.plugin, error) from error
        return tuple(sorted(picks.items())) if picks else ()

    def ranking(self, pod: Pod, shape: Shape, feasible: Mask) -> IntArray:
        rows = feasible.nonzero()[0]
        return rows[np.argsort(-self._scores(pod, shape, feasible, rows), kind="stable")] if len(rows) else rows

    def _scores(self, pod: Pod, shape: Shape, feasible: Mask, rows: IntArray) -> IntArray:
        total = np.zeros(len(rows), np.int64)
        for applied in shape.scorers:
            rule = applied.rule
            if not rule.weight or (raw := self.answers.ask(applied, pod, feasible)) is None:
                continue
            try:
                scores = rule.normalize(raw[rows]) if rule.normalize else raw[rows]
                total += np.minimum(np.maximum(scores, 0), MAX_SCORE) * rule.weight
            except Exception as error:
                raise PluginError(applied.plugin, error) from error
        return total

    def room(self, copies: Sequence[tuple[Pod, int]], filters: Iterable[AppliedFilter], feasible: Mask) -> int:
        """Return at most how many of these pods the feasible nodes can take together."""
        most, slots = self._bounds(copies, filters, feasible)
        return min(most, int(slots.sum()))

    def slots(self, pod: Pod, filters: Sequence[AppliedFilter]) -> IntArray:
        """Return at most how many such pods each node can take."""
        return self._bounds([(pod, _ANY_NUMBER)], filters, self.feasible(pod, filters))[1]

    def _bounds(
        self, copies: Sequence[tuple[Pod, int]], filters: Iterable[AppliedFilter], feasible: Mask
    ) -> tuple[int, IntArray]:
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
        try:
            bound = applied.rule.room(copies, slots.copy(), self._view.nodes, self._view)
            if isinstance(bound, np.ndarray):
                return np.maximum(bound, np.zeros_like(slots), dtype=np.int64)
            return None if bound is None else int(bound)
        except Exception as error:
            raise PluginError(applied.plugin, error) from error

    def curable(self, pod: Pod, filters: Iterable[AppliedFilter]) -> Mask:
        """Mark the nodes on which no filter has a refusal that eviction could not lift."""
        curable = self._table.in_pool.copy()
        for applied in filters:
            if applied.rule.enforces_requests:
                for resource, amount in pod.requests.items():
                    curable &= self._table.allocatable(resource) >= amount
            elif applied.rule.depends is Depends.NODE:
                curable &= self.feasible(pod, [applied])
            else:
                for refusal, rows in self.answers.refusals(applied, pod, curable).items():
                    curable[rows] &= refusal.eviction_helps
        return curable

    def summary(self, pod: Pod, shape: Shape) -> str:
        counts: Counter[str] = Counter()
        for _, refusal, rows in self._refusals(pod, shape):
            counts[refusal.reason] += len(rows)
        return summarize(counts)

    def objections(self, pod: Pod, shape: Shape) -> Counter[tuple[str, str]]:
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
            try:
                details = tuple(applied.rule.detail(pod, node))
            except Exception as error:
                raise PluginError(applied.plugin, error) from error
        return FitError(pod.key, node.node.name, tuple(refusals), details)

    def _refusals(self, pod: Pod, shape: Shape) -> Iterator[tuple[AppliedFilter | None, Refusal, list[int]]]:
        """Report each node under the first filter that refuses it."""
        remaining = self._table.in_pool.copy()
        if outside := np.flatnonzero(~remaining).tolist():
            yield None, OUTSIDE_POOL, outside
        for applied in shape.filters:
            for refusal, rows in self.answers.refusals(applied, pod, remaining).items():
                yield applied, refusal, rows
                remaining[rows] = False
