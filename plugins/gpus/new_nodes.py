"""What a share needs of a node that does not exist yet, in terms that an autoscaler understands.

A GPU's model and size are demanded, and never ruled out. An autoscaler takes a label that it does not know for absent,
so a term that ruled values out would have it add one unsuitable node after another.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import compress
from typing import NamedTuple

import numpy as np

from moorage.core.api import GPU, NodeTerm, Pod, Requirement, Selector, View
from moorage.plugins.gpus.devices import THOUSANDTHS, Devices
from moorage.plugins.gpus.subdivided import why_unshareable
from moorage.plugins.vendors import NVIDIA

# Assumed while no suitable node exists: the MiB of a T4, and what a small node with one has free.
_SMALL_GPU = 15_360
_SMALL_NODE = {"cpu": 3_000, "memory": 12 * 2**30}
# The rest of a node is left for its DaemonSets.
_USABLE = Fraction(4, 5)


class NodeNeeds(NamedTuple):
    """The new nodes that would suit a share.

    Attributes:
        terms: Node affinity for them. One empty term allows any.
        gpu_memory: The MiB that each of their GPUs is taken to have.
        largest_requests: How much of each resource they are taken to have free.
    """

    terms: tuple[NodeTerm, ...]
    gpu_memory: int
    largest_requests: tuple[tuple[str, int], ...]

    def part_for(self, pod: Pod) -> Fraction:
        """Return the part of such a GPU that the pod's share would take."""
        assert pod.share is not None
        if memory := pod.share.memory:
            return Fraction(memory, max(self.gpu_memory, memory))
        return Fraction(pod.share.thousandths, THOUSANDTHS)

    def terms_for(self, pods: Iterable[Pod]) -> tuple[NodeTerm, ...]:
        """Return the terms, narrowed to GPUs that are large enough for each of these pods."""
        if not (memory := max(pod.share.memory for pod in pods if pod.share)):
            return self.terms
        enough = Requirement(NVIDIA.memory_label, "Gt", (str(memory - 1),))
        return tuple(NodeTerm((*term.match_expressions, enough)) for term in self.terms)


class NewNodes:
    """Works out `NodeNeeds`, taking the GPU nodes that exist and the pools' labels for what could be added."""

    def __init__(self, view: View, ours: Selector) -> None:
        self._nodes, self._ours = view.nodes, ours
        self._pools = {pool.name: pool.labels for pool in view.pools()}
        with_gpus = self._nodes.in_pool() & (self._nodes.allocatable(GPU) > 0)
        self._shareable = with_gpus & np.array([not why_unshareable(info.node) for info in self._nodes], np.bool_)
        labels = [*(info.node.labels for info in compress(self._nodes, self._shareable)), *self._pools.values()]
        self._models = sorted({model for each in labels if (model := each.get(NVIDIA.model_label))})
        # An autoscaler would otherwise count on the free replicas or slices, and add nothing.
        self._must_name_models = bool(self._models and (with_gpus & ~self._shareable).any())
        self._gpu_memory = Devices.of(self._nodes).memory
        self._known: dict[object, NodeNeeds | None] = {}

    def needs_of(self, pod: Pod, pool: str) -> NodeNeeds | None:
        """Return None if no new node could suit the pod, which waits for that scalable pool if one is named."""
        if (key := (pod.node_terms, pool)) not in self._known:
            own = (NodeTerm(),) if pod.node_terms is None else filter(_goes_by_labels, pod.node_terms)
            terms = tuple(filter(None, (self._translated(term, self._pools.get(pool, {})) for term in own)))
            self._known[key] = self._needs(terms) if terms else None
        return self._known[key]

    def _translated(self, term: NodeTerm, pool_labels: Mapping[str, str]) -> NodeTerm | None:
        """Confine a term to the pool and to our nodes, and spell its models out. Return None if none is known."""
        models = [each for each in term.match_expressions if each.operator == "Spells"]
        plain = [each for each in term.match_expressions if each.operator != "Spells"]
        plain += [*Selector.of(pool_labels).requirements, *self._ours.requirements]
        if models or (self._must_name_models and all(each.key != NVIDIA.model_label for each in plain)):
            if not (names := tuple(name for name in self._models if all(each.accepts(name) for each in models))):
                return None
            plain.append(Requirement(NVIDIA.model_label, "In", names))
        return NodeTerm(tuple(dict.fromkeys(plain)))

    def _needs(self, terms: tuple[NodeTerm, ...]) -> NodeNeeds:
        like = self._shareable if NodeTerm() in terms else self._shareable & self._nodes.matching(terms)
        largest = tuple(
            (name, int(int(self._nodes.allocatable(name)[like].max(initial=0)) * _USABLE) or assumed)
            for name, assumed in _SMALL_NODE.items()
        )
        sizes = self._gpu_memory[like & (self._gpu_memory > 0)]
        return NodeNeeds(terms, int(sizes.min()) if len(sizes) else _SMALL_GPU, largest)


def _goes_by_labels(term: NodeTerm) -> bool:
    """A term that names a node, or is empty, matches no new one."""
    return bool(term.match_expressions) and not term.match_fields
