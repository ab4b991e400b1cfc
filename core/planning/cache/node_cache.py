"""The node cache: the nodes and their pods, kept in step with whichever state it is given.

Placements and evictions are tried out on it and then undone, like the statements of Volcano or KAI.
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
from moorage.core.model.usage import USAGE_RECORD
from moorage.core.nodes.pod_index import PodIndex
from moorage.core.nodes.table import NodeTable
from moorage.core.planning.cache.changes import Changes, differences
from moorage.core.state.cluster import (
    CAUSE,
    DEFERRAL,
    ENDED_RUN,
    EVICTION_BACKOFF,
    HOLD,
    JOB,
    PREEMPTION_BACKOFF,
    SLICE,
    ClusterState,
)


class NominatedPods(NamedTuple):
    """One hold's part on one node, like kube-scheduler's nominated pods.

    Attributes:
        pods: Stand-ins for the pods that are to start there.
        awaits: Says whether a pod that is there now will have gone by then.
    """

    pods: tuple[Pod, ...]
    awaits: Callable[[Pod], bool]


def pods_once_started(pods: Iterable[Pod], nominated: Collection[NominatedPods]) -> list[Pod]:
    """Return a node's pods as they will be once the awaited ones have gone and the nominated ones have started."""
    staying = [pod for pod in pods if not any(each.awaits(pod) for each in nominated)]
    return staying + [pod for each in nominated for pod in each.pods]


def with_nominated(load: NodeUsage, nominated: Collection[NominatedPods]) -> NodeUsage:
    """Return a load that leaves free only what is free both now and once the holders have started."""
    nothing: Resources = {}
    extra = reduce(add, (_extra_needed(load, [each]) for each in nominated), nothing)
    if len(nominated) > 1:
        # Several holds may await the same pod, and no hold may count on what another leaves over.
        extra = larger(extra, _extra_needed(load, nominated))
    pods = sorted((*load.pods, *(pod for each in nominated for pod in each.pods)), key=attrgetter("key"))
    return NodeUsage(tuple(pods), add(load.requested, extra))


def _extra_needed(load: NodeUsage, nominated: Collection[NominatedPods]) -> Resources:
    """Return what the nominated pods need beyond what the pods that they await will free."""
    awaited: Iterable[Pod] = (pod for pod in load.pods if any(each.awaits(pod) for each in nominated))
    needed = total(pod.requests for each in nominated for pod in each.pods)
    return larger({}, add(needed, total(pod.requests for pod in awaited), times=-1))


log = logging.getLogger(__name__)


class NodeLabels:
    """Adds to nodes the labels of the plugins' `NodeLabeller`s. One that fails adds none.

    `_prepared` has the function of each labeller whose kind has objects, by the labeller's index.
    """

    def __init__(self, labellers: Iterable[tuple[str, NodeLabeller]]) -> None:
        self._labellers = list(labellers)
        self._prepared: dict[int, Callable[[Node], Mapping[str, str]]] = {}

    def catch_up(self, state: ClusterState, kinds: Collection[str]) -> bool:
        """Prepare the labellers of these changed kinds again, and say whether there were any."""
        stale = [(at, each) for at, (_, each) in enumerate(self._labellers) if each.kind.id in kinds]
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
        """Return these nodes with their added labels, and None for one that has gone."""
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
    """The node table and the pod index of a state, with the changes of the plan in progress.

    Attributes:
        gpu: The resource of the device that pods can share.
        selected_label_keys: The label keys by which some pod selects others.
        tentative: The pods that the plan in progress has placed, in order.
        removed: The pods that it has taken off their nodes, by key.
        nominated: By node and then by hold, the holds that are applied. The table shows their capacity as used.
        _actual_loads: The loads of those nodes without the holds.
    """

    def __init__(self, pool: Selector, labellers: Iterable[tuple[str, NodeLabeller]] = (), gpu: str = "") -> None:
        self.gpu = gpu
        self.labels = NodeLabels(labellers)
        self.state = ClusterState()
        self.table = NodeTable(pool)
        self.index = PodIndex(self.table)
        self.selected_label_keys: frozenset[str] = frozenset()
        self.tentative: list[Pod] = []
        self.removed: dict[str, Pod] = {}
        self.nominated: dict[str, dict[str, NominatedPods]] = {}
        self._actual_loads: dict[str, NodeUsage] = {}

    def catch_up(self, state: ClusterState) -> Changes:
        """Move to another state, earlier or later, and return what changed."""
        old, self.state = self.state, state
        changes, nodes, freed = Changes(), {}, set[str]()
        if (changed := state.change_log.between(old.change_log)) is None:
            changed = set(differences(old, state))
        for kind, key in changed:
            if kind == POD.id:
                self._update_pod(key, old, changes, freed)
            elif kind == NODE.id:
                nodes[key] = state.nodes.get(key)
            else:
                _record_change(kind, key, changes)
        if self.labels.catch_up(state, changes.kinds):
            nodes |= dict(state.nodes.items())
        if nodes:
            changes.nodes.update(nodes)
            changes.former_rows = self.table.set_nodes(self.labels.of(nodes, state), state.loads)
            if changes.former_rows is not None:
                self.index.rows_moved()
        # Renumbering the rows resets every load, so the holds must be applied again.
        to_reload = changes.loads.union(self.nominated) if nodes else changes.loads
        for name in to_reload:
            self._set_load(name, state.loads.get(name, NO_USAGE))
        if state.selected_label_keys is not old.selected_label_keys:
            keys = frozenset(state.selected_label_keys.keys())
            changes.label_keys, self.selected_label_keys = set(keys ^ self.selected_label_keys), keys
        changes.capacity_freed = changes.namespaces
        self.note_freed(freed.union(nodes), changes)
        return changes

    def note_freed(self, nodes: Iterable[str], changes: Changes) -> None:
        """Record in the changes that these nodes may have gained free capacity."""
        for name in nodes:
            changes.capacity_freed = True
            if node := self.state.nodes.get(name):
                changes.free_on_nodes.append(add(node.allocatable, self.load(name).requested, times=-1))

    def _update_pod(self, key: str, before: ClusterState, changes: Changes, freed: set[str]) -> None:
        """Bring the index up to date with one pod, and record the change. A node that it left joins `freed`."""
        old, new = before.members.get(key), self.state.members.get(key)
        changes.pods.add(key)
        if old and occupies_node(old.pod):
            self.index.remove(old.pod)
            freed.add(old.pod.node)
        if new and occupies_node(new.pod):
            self.index.add(new.pod)
            changes.placed_pods.append(new.pod)
        for member in filter(None, (old, new)):
            if workload := member.workload_key:
                changes.workloads.setdefault(workload, set()).add(key)
            if member.pod.node:
                changes.loads.add(member.pod.node)
                if member.pod.owners and is_node_bound(member.pod):
                    changes.nodes.add(member.pod.node)

    def load(self, node: str) -> NodeUsage:
        """Return what is on the node in the plan in progress, without the capacity that is held."""
        if node in self._actual_loads:
            return self._actual_loads[node]
        row = self.table.rows.get(node)
        return self.state.loads.get(node, NO_USAGE) if row is None else self.table.loads[row]

    def _set_load(self, node: str, load: NodeUsage) -> None:
        if nominated := self.nominated.get(node):
            self._actual_loads[node], load = load, with_nominated(load, nominated.values())
        if (row := self.table.rows.get(node)) is not None:
            self.table.set_load(row, load)

    def add_nominated(self, hold: str, by_node: Mapping[str, NominatedPods]) -> None:
        """Make a hold's capacity count as used."""
        for node, nominated in by_node.items():
            load = self.load(node)
            self.nominated.setdefault(node, {})[hold] = nominated
            self._set_load(node, load)
            for pod in nominated.pods:
                self.index.add(pod)

    def refresh_nominated(self, node: str) -> None:
        """Work out again which of the node's pods its holds await."""
        self._set_load(node, self.load(node))

    def remove_nominated(self, hold: str, nodes: Iterable[str]) -> None:
        for node in nodes:
            for pod in self.nominated[node].pop(hold).pods:
                self.index.remove(pod)
            if not self.nominated[node]:
                del self.nominated[node]
            self._set_load(node, self._actual_loads.pop(node))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Scope tentative placements. All are undone at the end: only a new state changes the cache for good."""
        depth = len(self.tentative)
        try:
            yield
        finally:
            while len(self.tentative) > depth:
                self.unplace_last()

    def place(self, pod: Pod, row: int, allotment: Allotment = ()) -> None:
        """Place a pod tentatively, within a `trial`."""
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
        """Scope `remove_pods`. All are restored at the end. It does not nest."""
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


def _record_change(kind: str, key: str, changes: Changes) -> None:
    """Record a change to anything but a pod or a node."""
    if kind == CAUSE:
        changes.pods.add(key)
        changes.new_reasons.add(key)
    elif kind == DEFERRAL:
        changes.workloads.setdefault(key, set())
    elif kind == HOLD:
        changes.holds.add(key)
    elif kind == JOB:
        changes.jobs.add(key)
    elif kind == ENDED_RUN:
        changes.ended_runs.add(key)
    elif kind == USAGE_RECORD.id:
        changes.usage_recorded = True
    elif kind in (EVICTION_BACKOFF, PREEMPTION_BACKOFF):
        changes.victims_changed = True
    else:
        changes.kinds.add(key if kind == SLICE else kind)
        changes.objects.add((kind, key))


def _by_node(pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    by_node: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        by_node[pod.node].append(pod)
    return by_node
