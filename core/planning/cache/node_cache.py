"""How a node looks to others while room on it is held.

The labels that plugins add to nodes.

The planner's arrays and indexes, kept in step with whichever state it is given, and what it tries out on them.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.counters import plugin_failures
from moorage.core.framework.systems import NodeLabeller
from moorage.core.model.node import NO_USAGE, Node, NodeUsage
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import Allotment, Pod, is_node_bound, occupies_node
from moorage.core.model.resources import Resources, add, larger, total
from moorage.core.model.selectors import Selector
from moorage.core.nodes.pod_index import PodIndex
from moorage.core.nodes.table import NodeTable
from moorage.core.planning.cache.changes import Changes, differences
from moorage.core.state.cluster import (
    CAUSE,
    DEFERRAL,
    EVICTION_BACKOFF,
    HOLD,
    JOB,
    PREEMPTION_BACKOFF,
    SLICE,
    ClusterState,
)


class NominatedPods(NamedTuple):
    """One hold's part on one node: stand-ins for its pods, and a test for the pods that will have gone by then."""

    pods: tuple[Pod, ...]
    awaits: Callable[[Pod], bool]


def pinned(load: NodeUsage, pins: Collection[NominatedPods]) -> NodeUsage:
    """Return a load that leaves free only what is free both now and once the holders have started."""
    nothing: Resources = {}
    surcharge = reduce(add, (_surcharge(load, [pin]) for pin in pins), nothing)
    if len(pins) > 1:
        # Several holds may count on one pod's room, and no hold may count on another's surplus.
        surcharge = larger(surcharge, _surcharge(load, pins))
    pods = sorted((*load.pods, *(pod for pin in pins for pod in pin.pods)), key=attrgetter("key"))
    return NodeUsage(tuple(pods), add(load.requested, surcharge))


def _surcharge(load: NodeUsage, pins: Collection[NominatedPods]) -> Resources:
    going: Iterable[Pod] = (pod for pod in load.pods if any(pin.awaits(pod) for pin in pins))
    coming = total(pod.requests for pin in pins for pod in pin.pods)
    return larger({}, add(coming, total(pod.requests for pod in going), times=-1))


log = logging.getLogger(__name__)


class Labelling:
    def __init__(self, labellers: Iterable[tuple[str, NodeLabeller]]) -> None:
        self._labellers = list(labellers)
        # By the labeller's place, for those whose kind has objects.
        self._prepared: dict[int, Callable[[Node], Mapping[str, str]]] = {}

    def catch_up(self, state: ClusterState, touched: Collection[str]) -> bool:
        """Say whether any node's labels may have changed."""
        stale = [(at, each) for at, (_, each) in enumerate(self._labellers) if each.kind.id in touched]
        for at, labeller in stale:
            self._prepared.pop(at, None)
            try:
                if objects := sorted(state.objects(labeller.kind.id).values(), key=lambda each: each.key):
                    self._prepared[at] = labeller.prepare(objects)
            except Exception:
                plugin_failures[self._labellers[at][0]] += 1
                log.exception("a labeller failed, and adds no labels", extra={"kind": labeller.kind.id})
        return bool(stale)

    def of(self, names: Iterable[str], state: ClusterState) -> dict[str, Node | None]:
        return {name: (node := state.nodes.get(name)) and self._labelled(node) for name in names}

    def _labelled(self, node: Node) -> Node:
        for at, label in sorted(self._prepared.items()):
            try:
                node = replace(node, labels={**node.labels, **label(node)})
            except Exception:
                plugin_failures[self._labellers[at][0]] += 1
                log.exception("a labeller failed, and adds no labels", extra={"node": node.name})
        return node


class NodeCache:
    def __init__(self, pool: Selector, labellers: Iterable[tuple[str, NodeLabeller]] = (), gpu: str = "") -> None:
        # The resource of the device that pods can share.
        self.gpu = gpu
        self.labelling = Labelling(labellers)
        self.state = ClusterState()
        self.table = NodeTable(pool)
        self.index = PodIndex(self.table)
        self.selected_label_keys: frozenset[str] = frozenset()
        self.tentative: list[Pod] = []
        self.removed: dict[str, Pod] = {}
        # By node, and then by hold. The table has the loads of these nodes as others must see them.
        self.pins: dict[str, dict[str, NominatedPods]] = {}
        self._unpinned: dict[str, NodeUsage] = {}

    def catch_up(self, state: ClusterState) -> Changes:
        old, self.state = self.state, state
        changes, nodes, vacated = Changes(), {}, set[str]()
        changed = state.change_log.between(old.change_log)
        for kind, key in set(differences(old, state)) if changed is None else changed:
            if kind == POD.id:
                self._move_pod(key, old, changes, vacated)
            elif kind == NODE.id:
                nodes[key] = state.nodes.get(key)
            else:
                _note(kind, key, changes)
        if self.labelling.catch_up(state, changes.touched):
            nodes |= dict(state.nodes.items())
        if nodes:
            changes.nodes.update(nodes)
            changes.former_rows = self.table.set_nodes(self.labelling.of(nodes, state), state.loads)
            if changes.former_rows is not None:
                self.index.rows_moved()
        for name in changes.loads.union(self.pins) if nodes else changes.loads:
            self._set_load(name, state.loads.get(name, NO_USAGE))
        if state.selected_label_keys is not old.selected_label_keys:
            keys = frozenset(state.selected_label_keys.keys())
            changes.label_keys, self.selected_label_keys = set(keys ^ self.selected_label_keys), keys
        changes.loosened = changes.namespaces
        self.note_freed(vacated.union(nodes), changes)
        return changes

    def note_freed(self, nodes: Iterable[str], changes: Changes) -> None:
        for name in nodes:
            changes.loosened = True
            if node := self.state.nodes.get(name):
                changes.freed.append(add(node.allocatable, self.load(name).requested, times=-1))

    def _move_pod(self, key: str, before: ClusterState, changes: Changes, vacated: set[str]) -> None:
        old, new = before.members.get(key), self.state.members.get(key)
        changes.pods.add(key)
        if old and occupies_node(old.pod):
            self.index.remove(old.pod)
            vacated.add(old.pod.node)
        if new and occupies_node(new.pod):
            self.index.add(new.pod)
            changes.arrivals.append(new.pod)
        for member in filter(None, (old, new)):
            if workload := member.workload_key:
                changes.workloads.setdefault(workload, set()).add(key)
            if member.pod.node:
                changes.loads.add(member.pod.node)
                if member.pod.owners and is_node_bound(member.pod):
                    changes.nodes.add(member.pod.node)

    def load(self, node: str) -> NodeUsage:
        """Return what is on the node in the plan in progress, without the room that is held."""
        if node in self._unpinned:
            return self._unpinned[node]
        row = self.table.rows.get(node)
        return self.state.loads.get(node, NO_USAGE) if row is None else self.table.loads[row]

    def _set_load(self, node: str, load: NodeUsage) -> None:
        if pins := self.pins.get(node):
            self._unpinned[node], load = load, pinned(load, pins.values())
        if (row := self.table.rows.get(node)) is not None:
            self.table.set_load(row, load)

    def pin(self, hold: str, pins: Mapping[str, NominatedPods]) -> None:
        for node, pin in pins.items():
            load = self.load(node)
            self.pins.setdefault(node, {})[hold] = pin
            self._set_load(node, load)
            for pod in pin.pods:
                self.index.add(pod)

    def repin(self, node: str) -> None:
        """Ask the node's pins again which pods they await."""
        self._set_load(node, self.load(node))

    def unpin(self, hold: str, nodes: Iterable[str]) -> None:
        for node in nodes:
            for pod in self.pins[node].pop(hold).pods:
                self.index.remove(pod)
            if not self.pins[node]:
                del self.pins[node]
            self._set_load(node, self._unpinned.pop(node))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Scope tentative placements. All are undone at the end: only a folded decision changes the memo for good."""
        depth = len(self.tentative)
        try:
            yield
        finally:
            while len(self.tentative) > depth:
                self.unplace_last()

    def place(self, pod: Pod, row: int, allotment: Allotment = ()) -> None:
        placed = replace(pod, node=self.table.nodes[row].name, allotted=allotment)
        self.tentative.append(placed)
        self.index.add(placed)
        self._set_load(placed.node, self.load(placed.node).with_pod(placed))

    def unplace_last(self) -> None:
        placed = self.tentative.pop()
        self.index.remove(placed)
        self._set_load(placed.node, self.load(placed.node).without_pod(placed))

    @contextmanager
    def trial_removal(self) -> Iterator[None]:
        """Scope the taking away of placed pods. It does not nest."""
        try:
            yield
        finally:
            self.restore_pods(list(self.removed.values()))

    def remove_pods(self, pods: Iterable[Pod]) -> None:
        for node, there in _by_node(pods).items():
            for pod in there:
                self.removed[pod.key] = pod
                self.index.remove(pod)
            load, keys = self.load(node), {pod.key for pod in there}
            rest = tuple(pod for pod in load.pods if pod.key not in keys)
            self._set_load(node, NodeUsage(rest, add(load.requested, total(pod.requests for pod in there), times=-1)))

    def restore_pods(self, pods: Iterable[Pod]) -> None:
        for node, there in _by_node(pods).items():
            for pod in there:
                del self.removed[pod.key]
                self.index.add(pod)
            load = self.load(node)
            together = tuple(sorted((*load.pods, *there), key=lambda pod: pod.key))
            self._set_load(node, NodeUsage(together, add(load.requested, total(pod.requests for pod in there))))


def _note(kind: str, key: str, changes: Changes) -> None:
    if kind == CAUSE:
        changes.pods.add(key)
        changes.retold.add(key)
    elif kind == DEFERRAL:
        changes.workloads.setdefault(key, set())
    elif kind == HOLD:
        changes.holds.add(key)
    elif kind == JOB:
        changes.jobs.add(key)
    elif kind in (EVICTION_BACKOFF, PREEMPTION_BACKOFF):
        changes.victims = True
    else:
        changes.touched.add(key if kind == SLICE else kind)
        changes.objects.add((kind, key))


def _by_node(pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    by_node: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        by_node[pod.node].append(pod)
    return by_node
