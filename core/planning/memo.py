"""The planner's arrays and indexes, kept in step with whichever state it is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from moorage.core.model.node import NO_LOAD
from moorage.core.model.objects import NAMESPACE, NODE, POD
from moorage.core.model.pod import Pod, holds_room
from moorage.core.model.resources import Resources, add
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Member
from moorage.core.planning.pod_index import PodIndex
from moorage.core.planning.table import NodeTable, Numbers
from moorage.core.state import DEFERRAL, SLICE, ClusterState


@dataclass
class Changes:
    """How the state differs from the last one, in the terms that decide what is worth trying again."""

    # For each workload that changed, the pods that did.
    workloads: dict[str, set[str]] = field(default_factory=dict)
    # A node or a namespace changed, or a placed pod changed or left.
    loosened: bool = False
    # What is now free on each node where that happened.
    freed: list[Resources] = field(default_factory=list)
    arrivals: list[Pod] = field(default_factory=list)
    # Ids of kinds, and names of slices.
    touched: set[str] = field(default_factory=set)
    # Label keys that came to be selected by, or ceased to.
    label_keys: set[str] = field(default_factory=set)
    # Each row's former number, if nodes came or went.
    former_rows: Numbers | None = None

    @property
    def affect_placement(self) -> bool:
        return bool(self.loosened or self.arrivals or self.touched or self.label_keys)


class Memo:
    def __init__(self, pool: Selector) -> None:
        self.state = ClusterState()
        self.table = NodeTable(pool)
        self.index = PodIndex(self.table)
        self.selected_label_keys: frozenset[str] = frozenset()
        self.tentative: list[Pod] = []

    def catch_up(self, state: ClusterState) -> Changes:
        old, self.state = self.state, state
        changes, nodes, vacated = Changes(), {}, set()
        changed = state.trail.since(old.trail)
        for kind, key in set(_differences(old, state)) if changed is None else changed:
            if kind == POD.id:
                self._move_pod(key, was := old.members.get(key), state.members.get(key), changes)
                if was and holds_room(was.pod):
                    vacated.add(was.pod.node)
            elif kind == NODE.id:
                nodes[key] = state.nodes.get(key)
            elif kind == DEFERRAL:
                changes.workloads.setdefault(key, set())
            else:
                changes.touched.add(key if kind == SLICE else kind)
        if nodes:
            changes.former_rows = self.table.set_nodes(nodes, state.loads)
            if changes.former_rows is not None:
                self.index.rows_moved()
        if state.selected_label_keys is not old.selected_label_keys:
            keys = frozenset(state.selected_label_keys.keys())
            changes.label_keys, self.selected_label_keys = set(keys ^ self.selected_label_keys), keys
        changes.loosened = bool(nodes or vacated) or NAMESPACE.id in changes.touched
        for row in (self.table.rows.get(name) for name in vacated.union(nodes)):
            if row is not None:
                changes.freed.append(add(self.table.nodes[row].allocatable, self.table.loads[row].requested, times=-1))
        return changes

    def _move_pod(self, key: str, old: Member | None, new: Member | None, changes: Changes) -> None:
        if old and holds_room(old.pod):
            self.index.remove(old.pod)
        if new and holds_room(new.pod):
            self.index.add(new.pod)
            changes.arrivals.append(new.pod)
        for member in filter(None, (old, new)):
            if workload := member.workload_key:
                changes.workloads.setdefault(workload, set()).add(key)
            if (row := self.table.rows.get(member.pod.node)) is not None:
                self.table.set_load(row, self.state.loads.get(member.pod.node, NO_LOAD))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Scope tentative placements. All are undone at the end: only a folded decision changes the memo for good."""
        try:
            yield
        finally:
            while self.tentative:
                self.unplace_last()

    def place(self, pod: Pod, row: int) -> None:
        placed = replace(pod, node=self.table.nodes[row].name)
        self.tentative.append(placed)
        self.index.add(placed)
        self.table.set_load(row, self.table.loads[row].with_pod(placed))

    def unplace_last(self) -> None:
        placed = self.tentative.pop()
        row = self.table.rows[placed.node]
        self.index.remove(placed)
        self.table.set_load(row, self.table.loads[row].without_pod(placed))


def _differences(old: ClusterState, new: ClusterState) -> Iterator[tuple[str, str]]:
    """Compare two states that no trail joins: at the start, after a long pause, or for a fork."""
    compared = [
        (POD.id, old.members, new.members),
        (POD.id, old.causes, new.causes),
        (NODE.id, old.nodes, new.nodes),
        (DEFERRAL, old.deferrals, new.deferrals),
        (DEFERRAL, old.rests, new.rests),
        (SLICE, old.slices, new.slices),
        *((kind, old.objects(kind), new.objects(kind)) for kind in {*old.others, *new.others}),
    ]
    for kind, before, after in compared:
        was, now = dict(before.items()), dict(after.items())
        yield from ((kind, key) for key in was.keys() | now.keys() if was.get(key) != now.get(key))
