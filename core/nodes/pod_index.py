"""Finds and counts placed pods without visiting them all. Part of the memo."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from moorage.core.model.base import Value
from moorage.core.model.meta import object_key
from moorage.core.model.pod import AffinityTerm, Pod, persisted_part
from moorage.core.model.selectors import Requirement, Selector
from moorage.core.nodes.table import IntArray, NodeTable

K = TypeVar("K")
V = TypeVar("V")

# No claim has this key.
UNPREPARED = ""

_MOST_TALLIES = 512
_MOST_LABEL_KEYS = 32
_MOST_MOVES = 4096


class PodQuery(Value, frozen=True, cache_hash=True, kw_only=True):
    """Which placed pods to count."""

    selector: Selector = Selector()
    # None for all.
    namespaces: frozenset[str] | None = None
    with_terminating: bool = True
    # Only pods that have this term among their own.
    carrying: AffinityTerm | None = None
    # Also the stand-ins of pods for which room is held. A filter that keeps pods apart should count them.
    with_held: bool = False

    def matches(self, pod: Pod) -> bool:
        return (
            (self.namespaces is None or pod.namespace in self.namespaces)
            and (self.with_terminating or not pod.terminating)
            and (self.with_held or not pod.held)
            and (self.carrying is None or self.carrying in pod.affinity)
            and self.selector.matches(pod.labels)
        )


@dataclass
class _Tally:
    per_node: IntArray
    # How many moves it has taken in.
    moves: int


class PodIndex:
    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self.pods: dict[str, Pod] = {}
        self.with_affinity: dict[str, Pod] = {}
        self._tagged: dict[str, set[str]] = {}
        self._carriers: dict[AffinityTerm, set[str]] = {}
        # Terms by a label that the pods they select must have, or under None if there is no such label.
        self._terms: dict[tuple[str, str] | None, set[AffinityTerm]] = {}
        # Built for a label key when a query first needs it.
        self._by_label: dict[str, dict[str, set[str]]] = {}
        self._tallies: OrderedDict[PodQuery, _Tally] = OrderedDict()
        self._moves: list[tuple[Pod, int]] = []
        self._moves_dropped = 0

    def add(self, pod: Pod) -> None:
        key = pod.key
        self.pods[key] = pod
        for label, by_value in self._by_label.items():
            if label in pod.labels:
                by_value.setdefault(pod.labels[label], set()).add(key)
        for term in pod.affinity:
            self.with_affinity[key] = pod
            self._carriers.setdefault(term, set()).add(key)
            for label_pair in _demanded_labels(term):
                self._terms.setdefault(label_pair, set()).add(term)
        for tag in _tags(pod) if pod.volume_claims else ():
            self._tagged.setdefault(tag, set()).add(key)
        self._note_move(pod, 1)

    def remove(self, pod: Pod) -> None:
        key = pod.key
        del self.pods[key]
        self.with_affinity.pop(key, None)
        for label, by_value in self._by_label.items():
            if label in pod.labels:
                _discard(by_value, pod.labels[label], key)
        for term in set(pod.affinity):
            _discard(self._carriers, term, key)
            if term not in self._carriers:
                for label_pair in _demanded_labels(term):
                    _discard(self._terms, label_pair, term)
        for tag in _tags(pod) if pod.volume_claims else ():
            _discard(self._tagged, tag, key)
        self._note_move(pod, -1)

    def tagged(self, tag: str) -> list[Pod]:
        return [self.pods[key] for key in sorted(self._tagged.get(tag, ()))]

    def rows_moved(self) -> None:
        self._tallies.clear()

    def terms_that_may_select(self, pod: Pod) -> Iterator[AffinityTerm]:
        for label_pair in (None, *pod.labels.items()):
            yield from self._terms.get(label_pair, ())

    def matching(self, query: PodQuery) -> Iterator[Pod]:
        return filter(query.matches, map(self.pods.__getitem__, self._candidates(query)))

    def count(self, query: PodQuery) -> IntArray:
        """Count matching pods on each node, by catching up with the moves since the query was last asked."""
        tally = self._tallies.pop(query, None)
        moves: Iterable[tuple[Pod, int]]
        if tally is None or tally.moves < self._moves_dropped:
            tally = _Tally(np.zeros(len(self._table), np.int64), 0)
            moves = ((pod, 1) for pod in self.matching(query))
        else:
            moves = (move for move in self._moves[tally.moves - self._moves_dropped :] if query.matches(move[0]))
        for pod, change in moves:
            if (row := self._table.rows.get(pod.node)) is not None:
                tally.per_node[row] += change
        tally.moves = self._moves_dropped + len(self._moves)
        self._tallies[query] = tally
        if len(self._tallies) > _MOST_TALLIES:
            self._tallies.popitem(last=False)
        return tally.per_node

    def _candidates(self, query: PodQuery) -> Iterable[str]:
        if query.carrying is not None:
            return self._carriers.get(query.carrying, ())
        demand = _first_demand(query.selector)
        if demand is None:
            return self.pods
        by_value = self._label_index(demand.key)
        return (key for value in set(demand.values) for key in by_value.get(value, ()))

    def _label_index(self, label: str) -> dict[str, set[str]]:
        if label not in self._by_label:
            if len(self._by_label) >= _MOST_LABEL_KEYS:
                del self._by_label[next(iter(self._by_label))]
            by_value = defaultdict(set)
            for key, pod in self.pods.items():
                if label in pod.labels:
                    by_value[pod.labels[label]].add(key)
            self._by_label[label] = dict(by_value)
        return self._by_label[label]

    def _note_move(self, pod: Pod, change: int) -> None:
        if not self._tallies:
            return
        self._moves.append((pod, change))
        if len(self._moves) > _MOST_MOVES:
            del self._moves[: _MOST_MOVES // 2]
            self._moves_dropped += _MOST_MOVES // 2


def _tags(pod: Pod) -> set[str]:
    claims = {object_key(pod.namespace, claim.name) for claim in pod.volume_claims}
    return claims | {UNPREPARED} if pod.volume_claims and persisted_part(pod.allotted) != pod.allotted else claims


def _first_demand(selector: Selector) -> Requirement | None:
    return next((requirement for requirement in selector.requirements if requirement.operator == "In"), None)


def _demanded_labels(term: AffinityTerm) -> set[tuple[str, str] | None]:
    demand = _first_demand(term.selector or Selector())
    return {(demand.key, value) for value in demand.values} if demand else {None}


def _discard(sets: dict[K, set[V]], key: K, value: V) -> None:
    sets[key].discard(value)
    if not sets[key]:
        del sets[key]
