"""Where Volcano places a pod: HyperNodes, as a node label for each tier; and the scores of binpack and nodeorder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from moorage.core.api import ArrayScorer, Depends, IntArray, Lookup, Node, Nodes, Object, Pod, Topology, View
from moorage.integrations.shared.configs import go_pattern
from moorage.integrations.shared.policies import fullness
from moorage.integrations.volcano.conf import ConfSource
from moorage.integrations.volcano.keys import SCHEDULER
from moorage.integrations.volcano.objects import HYPER_NODE, HyperNode, HyperNodeSpec, MemberSelector, NetworkTopology


def topology_of(asked: NetworkTopology | None, lookup: Lookup) -> Topology | None:
    if asked is None:
        return None
    specs = _specs(lookup.all(HYPER_NODE)).values()
    tiers, highest = sorted({spec.tier for spec in specs}, reverse=True), asked.highest_tier_allowed
    if highest is None and asked.highest_tier_name:
        highest = min((spec.tier for spec in specs if spec.tier_name == asked.highest_tier_name), default=None)
    # The whole cluster is one more HyperNode, a tier above the others.
    if asked.mode == "soft" or highest is None or highest > max(tiers, default=0):
        return Topology((), tuple(map(_label, tiers))) if tiers else None
    # With no HyperNode that low, no node has the label, and the message names it.
    widest, *narrower = [tier for tier in tiers if tier <= highest] or [highest]
    return Topology((_label(widest),), tuple(map(_label, narrower)))


def labeller(objects: Sequence[Object[HyperNode]]) -> Callable[[Node], Mapping[str, str]]:
    """Return a function that gives a node the label of each tier."""
    specs = _specs(objects)
    tiers = sorted({spec.tier for spec in specs.values()})
    of_nodes, of_hyper_nodes = _ParentIndex(specs, "Node"), _ParentIndex(specs, "HyperNode")
    parents = {each.name: of_hyper_nodes.of(each.name, each.labels) for each in objects}

    def labels(node: Node) -> dict[str, str]:
        """At each tier it is in the highest HyperNode above it that is no higher."""
        ancestry, name = dict[int, str](), of_nodes.of(node.name, node.labels)
        while name and specs[name].tier > max(ancestry, default=-1):
            ancestry[specs[name].tier], name = name, parents[name]
        return {
            _label(tier): ancestry[max(low)] for tier in tiers if (low := [each for each in ancestry if each <= tier])
        }

    return labels


class _ParentIndex:
    """Finds the HyperNode that has a member of one type. Most members are named, and those cost no search."""

    def __init__(self, specs: Mapping[str, HyperNodeSpec], member_type: str) -> None:
        lowest_first = sorted(specs.items(), key=lambda item: (item[1].tier, item[0]))
        members = [
            (name, each.selector) for name, spec in lowest_first for each in spec.members if each.type == member_type
        ]
        self._named = {each.exact_match.name: name for name, each in reversed(members) if each.exact_match}
        self._others = [(name, _matcher(each)) for name, each in members if not each.exact_match]

    def of(self, name: str, labels: Mapping[str, str]) -> str:
        return self._named.get(name) or next((parent for parent, has in self._others if has(name, labels)), "")


def _matcher(member: MemberSelector) -> Callable[[str, Mapping[str, str]], object]:
    if member.regex_match:
        search = go_pattern(member.regex_match.pattern)
        return lambda name, _: search(name)
    selector = member.label_match.selector() if member.label_match else None
    return lambda _, labels: selector is not None and selector.matches(labels)


def _specs(objects: Sequence[Object[HyperNode]]) -> dict[str, HyperNodeSpec]:
    return {each.name: each.body.spec for each in objects if each.body}


def _label(tier: int) -> str:
    return f"topology.volcano.sh/tier-{tier}"


# Each plugin gives up to so many points times its weight. With this weight too, a point is what it is to our scorers.
_POINTS = 100


def scorer(source: ConfSource) -> ArrayScorer:
    return ArrayScorer(
        partial(_score, source=source),
        reads=("requests",),
        depends=Depends.LOAD,
        uses=(source.kind,),
        when=lambda pod: pod.scheduler == SCHEDULER,
        weight=_POINTS,
    )


def _score(pod: Pod, nodes: Nodes, view: View, source: ConfSource) -> IntArray:
    conf = source.read(view)
    cpu, memory = (fullness(nodes, {name: 1}, pod.requests) for name in ("cpu", "memory"))
    mean, weights = (cpu + memory) / 2, conf.node_order
    score = weights["leastrequested"] * (1 - mean) + weights["mostrequested"] * mean
    score += weights["balancedresource"] * (1 - abs(cpu - memory) / 2)
    if conf.binpack:
        packed = {name: weight for name, weight in conf.packed.items() if name in pod.requests}
        score += conf.binpack * fullness(nodes, packed, pod.requests)
    return (score * _POINTS).round().astype(np.int64)
