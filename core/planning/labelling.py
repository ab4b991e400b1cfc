"""The labels that plugins add to nodes."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from moorage.core.counters import plugin_failures
from moorage.core.framework.systems import NodeLabeller
from moorage.core.model.node import Node
from moorage.core.state.cluster import ClusterState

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
