"""An index of the placed pods, which finds and counts them without visiting them all."""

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

# The pods whose volumes are not prepared yet are indexed under this key, which no real claim has.
UNPREPARED = ""

_MOST_QUERIES = 512
_MOST_LABEL_KEYS = 32
_MOST_MOVES = 4096


class PodQuery(Value, frozen=True, cache_hash=True, kw_only=True):
    """Which placed pods to count.

    Attributes:
        namespaces: None for all.
        carrying: Only pods that have this affinity term among their own.
        with_held: Also the stand-ins of pods for which capacity is held. A filter that keeps pods apart should count
            them.
    """

    selector: Selector = Selector()
    namespaces: frozenset[str] | None = None
    with_terminating: bool = True
    carrying: AffinityTerm | None = None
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
class _Counts:
    """The cached answer to one query: its matching pods on each node, after the first so many `moves`."""

    per_node: IntArray
    moves: int


class PodIndex:
    """The pods that occupy nodes, by key, label, affinity term and volume claim.

    A move is the addition or the removal of a pod. The latest moves are logged, so that a query's counts catch up from
    those and are not made again. The index of a label key is built when a query first needs it.

    Attributes:
        pods, with_affinity: By key, all the pods, and those that have inter-pod affinity terms.
        with_shared_devices: By key, the pods whose claims bear on other nodes.
        _carriers: By affinity term, the pods that have it.
        _terms: The terms, by a label that the pods they select must have, or under None if there is no such label.
    """

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self.pods: dict[str, Pod] = {}
        self.with_affinity: dict[str, Pod] = {}
        self.with_shared_devices: dict[str, Pod] = {}
        self._by_claim: dict[str, set[str]] = {}
        self._carriers: dict[AffinityTerm, set[str]] = {}
        self._terms: dict[tuple[str, str] | None, set[AffinityTerm]] = {}
        self._by_label: dict[str, dict[str, set[str]]] = {}
        self._counts: OrderedDict[PodQuery, _Counts] = OrderedDict()
        self._moves: list[tuple[Pod, int]] = []
        self._moves_dropped = 0

    def add(self, pod: Pod) -> None:
        key = pod.key
        self.pods[key] = pod
        if pod.devices and pod.devices.crosses_nodes:
            self.with_shared_devices[key] = pod
        for label, by_value in self._by_label.items():
            if label in pod.labels:
                by_value.setdefault(pod.labels[label], set()).add(key)
        for term in pod.affinity:
            self.with_affinity[key] = pod
            self._carriers.setdefault(term, set()).add(key)
            for label_pair in _required_labels(term):
                self._terms.setdefault(label_pair, set()).add(term)
        for claim in _claim_keys(pod):
            self._by_claim.setdefault(claim, set()).add(key)
        self._log_move(pod, 1)

    def remove(self, pod: Pod) -> None:
        key = pod.key
        del self.pods[key]
        self.with_affinity.pop(key, None)
        self.with_shared_devices.pop(key, None)
        for label, by_value in self._by_label.items():
            if label in pod.labels:
                _discard(by_value, pod.labels[label], key)
        for term in set(pod.affinity):
            _discard(self._carriers, term, key)
            if term not in self._carriers:
                for label_pair in _required_labels(term):
                    _discard(self._terms, label_pair, term)
        for claim in _claim_keys(pod):
            _discard(self._by_claim, claim, key)
        self._log_move(pod, -1)

    def with_claim(self, claim: str) -> list[Pod]:
        """List the pods that mount the PersistentVolumeClaim with this key, or else the `UNPREPARED` ones."""
        return [self.pods[key] for key in sorted(self._by_claim.get(claim, ()))]

    def rows_moved(self) -> None:
        """Drop the cached counts, since the table's rows have new numbers."""
        self._counts.clear()

    def terms_that_may_select(self, pod: Pod) -> Iterator[AffinityTerm]:
        """Yield the placed pods' affinity terms that select this pod, and perhaps others."""
        for label_pair in (None, *pod.labels.items()):
            yield from self._terms.get(label_pair, ())

    def matching(self, query: PodQuery) -> Iterator[Pod]:
        return filter(query.matches, map(self.pods.__getitem__, self._keys_to_test(query)))

    def count(self, query: PodQuery) -> IntArray:
        """Count matching pods on each node, by catching up with the moves since the query was last asked."""
        counts = self._counts.pop(query, None)
        moves: Iterable[tuple[Pod, int]]
        if counts is None or counts.moves < self._moves_dropped:
            counts = _Counts(np.zeros(len(self._table), np.int64), 0)
            moves = ((pod, 1) for pod in self.matching(query))
        else:
            moves = (move for move in self._moves[counts.moves - self._moves_dropped :] if query.matches(move[0]))
        for pod, change in moves:
            if (row := self._table.rows.get(pod.node)) is not None:
                counts.per_node[row] += change
        counts.moves = self._moves_dropped + len(self._moves)
        self._counts[query] = counts
        if len(self._counts) > _MOST_QUERIES:
            self._counts.popitem(last=False)
        return counts.per_node

    def _keys_to_test(self, query: PodQuery) -> Iterable[str]:
        """Narrow down by an index the pods that could match."""
        if query.carrying is not None:
            return self._carriers.get(query.carrying, ())
        required = _first_in_requirement(query.selector)
        if required is None:
            return self.pods
        by_value = self._label_index(required.key)
        return (key for value in set(required.values) for key in by_value.get(value, ()))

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

    def _log_move(self, pod: Pod, change: int) -> None:
        if not self._counts:
            return
        self._moves.append((pod, change))
        if len(self._moves) > _MOST_MOVES:
            del self._moves[: _MOST_MOVES // 2]
            self._moves_dropped += _MOST_MOVES // 2


def _claim_keys(pod: Pod) -> Iterable[str]:
    if not pod.volume_claims:
        return ()
    claims = {object_key(pod.namespace, claim.name) for claim in pod.volume_claims}
    return claims | {UNPREPARED} if persisted_part(pod.allotted) != pod.allotted else claims


def _first_in_requirement(selector: Selector) -> Requirement | None:
    return next((requirement for requirement in selector.requirements if requirement.operator == "In"), None)


def _required_labels(term: AffinityTerm) -> set[tuple[str, str] | None]:
    required = _first_in_requirement(term.selector or Selector())
    return {(required.key, value) for value in required.values} if required else {None}


def _discard(sets: dict[K, set[V]], key: K, value: V) -> None:
    sets[key].discard(value)
    if not sets[key]:
        del sets[key]
