"""How many volumes of each CSI driver a node can attach."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from moorage.core.api import Mask, NodeInfo, Nodes, Object, Pod, Refusal, View
from moorage.plugins.volumes.claims import claims_of
from moorage.plugins.volumes.objects import ATTACHMENT, CLASS, CSI_NODE, VOLUME, Attachment, CsiNode, class_of

_TOO_MANY = Refusal("node(s) exceed max volume count", eviction_helps=True)

# Its driver, and what tells it from that driver's others.
_Handle = tuple[str, str]


def check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    if (limits := view.digest(CSI_NODE, _limits)) and (wanted := set(_handles(pod, view))):
        exceeded = [_exceeds(wanted, node, limits.get(node.node.name), view) for node in nodes]
        yield _TOO_MANY, np.array(exceeded, np.bool_)


def _exceeds(wanted: set[_Handle], node: NodeInfo, limits: Mapping[str, int] | None, view: View) -> bool:
    attachments = view.digest(ATTACHMENT, _by_node).get(node.node.name, [])
    most = len(wanted) + len(attachments) + sum([len(other.volume_claims) for other in node.pods])
    if not limits or most <= min(limits.values()):
        return False
    there = {handle for other in node.pods for handle in _handles(other, view)}
    there.update(filter(None, (_handle(name, view) for name in attachments)))
    counts = Counter(driver for driver, _ in there | wanted)
    return any(counts[driver] > limits[driver] for driver, _ in wanted - there if driver in limits)


def _handles(pod: Pod, view: View) -> Iterator[_Handle]:
    for claim in claims_of(pod, view):
        name = claim.body.spec.volume_name if claim.body else ""
        if view.get(VOLUME, name):
            yield from filter(None, [_handle(name, view)])
        elif (found := view.get(CLASS, class_of(claim))) and found.body:
            yield found.body.provisioner, f"for {claim.key}"


def _handle(name: str, view: View) -> _Handle | None:
    csi = volume.body.spec.csi if (volume := view.get(VOLUME, name)) and volume.body else None
    return (csi.driver, csi.volume_handle) if csi else None


def _limits(nodes: list[Object[CsiNode]]) -> Mapping[str, Mapping[str, int]]:
    drivers = ((node.name, node.body.spec.drivers or ()) for node in nodes if node.body)
    counts = (
        (name, {each.name: each.allocatable["count"] for each in own if "count" in each.allocatable})
        for name, own in drivers
    )
    return {name: limits for name, limits in counts if limits}


def _by_node(attachments: list[Object[Attachment]]) -> Mapping[str, list[str]]:
    by_node = defaultdict(list)
    for spec in (each.body.spec for each in attachments if each.body):
        by_node[spec.node_name].append(spec.source.persistent_volume_name)
    return by_node
