"""The checks of a pod's claims: whether they are usable, where their volumes reach, and how many a node can attach."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from moorage.core.api import Cause, Lookup, Mask, NodeInfo, Nodes, Object, Placement, Pod, Refusal, Site, Terms, View
from moorage.plugins.volumes.objects import (
    ATTACHMENT,
    CLAIM,
    CLASS,
    CSI_NODE,
    VOLUME,
    Attachment,
    CsiNode,
    Pvc,
    class_of,
    is_bound,
)

WAITING = "WaitingForVolume"

_OUT_OF_REACH = Refusal("node(s) didn't match PersistentVolume's node affinity")
_IN_USE = Refusal("node(s) could not mount a ReadWriteOncePod claim that another pod has", eviction_helps=True)


def claims_of(pod: Pod, view: View | Site) -> list[Object[Pvc]]:
    found = (view.get(CLAIM, name, pod.namespace) for name in dict.fromkeys(each.name for each in pod.volume_claims))
    return [claim for claim in found if claim and claim.body]


def ephemeral_claims(pod: Pod) -> list[str]:
    return [claim.name for claim in pod.volume_claims if claim.ephemeral]


def check_ownership(pod: Pod, view: View) -> Cause | None:
    for name in ephemeral_claims(pod):
        claim = view.get(CLAIM, name, pod.namespace)
        if claim and not any(owner.controller and owner.uid == pod.uid for owner in claim.owners):
            return Cause(WAITING, f'persistentvolumeclaim "{name}" was not created for this pod')
    return None


def check_usable(pod: Pod, view: View | Site) -> Cause | None:
    for wanted in pod.volume_claims:
        if trouble := _trouble_with(view.get(CLAIM, wanted.name, pod.namespace), view):
            return Cause(WAITING, f'persistentvolumeclaim "{wanted.name}" {trouble}')
    return None


def _trouble_with(claim: Object[Pvc] | None, view: View | Site) -> str | None:
    if claim is None:
        return "not found"
    if claim.body is None:
        return f"cannot be read: {claim.problem}"
    if claim.terminating:
        return "is being deleted"
    name = claim.body.spec.volume_name
    if claim.body.status.phase == "Lost":
        return f'has lost its persistentvolume "{name}"'
    if not is_bound(claim):
        return "is not bound" if name else _trouble_with_class(class_of(claim), view)
    volume = view.get(VOLUME, name)
    if volume is None:
        return f'is bound to persistentvolume "{name}", which does not exist'
    return f'is bound to persistentvolume "{name}", which cannot be read: {volume.problem}' if volume.problem else None


def _trouble_with_class(name: str, view: View | Site) -> str | None:
    if not name:
        return "is not bound, and has no storage class"
    if (found := view.get(CLASS, name)) is None or found.body is None:
        return f'is not bound, and its storageclass "{name}" does not exist or cannot be read'
    waits = found.body.volume_binding_mode == "WaitForFirstConsumer"
    return None if waits else f'is not bound yet, and its storageclass "{name}" binds without waiting for a pod'


def check_reach(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for claim in claims_of(pod, view):
        volume = view.get(VOLUME, claim.body.spec.volume_name) if claim.body else None
        if volume and volume.body and volume.body.reach is not None:
            yield _OUT_OF_REACH, ~nodes.matching(volume.body.reach)


def keep_within_reach(job: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    """Hold capacity for a job's expected pods only on nodes that its bound volumes can be reached from."""
    placements = dict(terms.placements)
    for role in job.job.roles if job.job else ():
        claims = filter(None, (lookup.get(CLAIM, name, job.namespace) for name in role.claims))
        names = (claim.body.spec.volume_name for claim in claims if claim.body and is_bound(claim))
        volumes = filter(None, (lookup.get(VOLUME, name) for name in names))
        if reaches := tuple(volume.body.reach for volume in volumes if volume.body and volume.body.reach is not None):
            placements[role.name] = placements.get(role.name, Placement()).plus(Placement(node_terms=reaches))
    return replace(terms, placements=placements) if placements else terms


def check_exclusive(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for claim in claims_of(pod, view):
        is_exclusive = claim.body and "ReadWriteOncePod" in claim.body.spec.access_modes
        if is_exclusive and view.claimants(pod.namespace, claim.name):
            yield _IN_USE, nodes.allocatable("pods") >= 0


_TOO_MANY = Refusal("node(s) exceed max volume count", eviction_helps=True)

# Its driver, and what tells it from that driver's others.
_Handle = tuple[str, str]


def check_attach_limits(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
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
