"""Asks for a decided pod's volumes, and waits until its claims are bound."""

from functools import partial
from typing import Any

from moorage.core.api import Cause, Object, Pod, Progress, Site, Write, get_path, set_path
from moorage.plugins.volumes.claims import WAITING
from moorage.plugins.volumes.matching import picks_of
from moorage.plugins.volumes.objects import CLAIM, SELECTED_NODE, VOLUME, Pvc, is_bound, spans_nodes


def prepare(pod: Pod, site: Site) -> Progress:
    writes, waiting = [], None
    for name, volume in picks_of(pod).items():
        if (claim := site.get(CLAIM, name, pod.namespace)) is None or claim.body is None or claim.terminating:
            raise ValueError(f'persistentvolumeclaim "{name}" has gone')
        if not (is_bound(claim) and _is_within_reach(claim.body.spec.volume_name, pod.node, site)):
            waiting = Cause(WAITING, f'persistentvolumeclaim "{name}" is not bound yet, for node {pod.node}')
            if not claim.body.spec.volume_name:
                writes += _reserving(volume, claim, site) if volume else _selecting(pod.node, claim)
    return Progress(waiting, writes)


def _is_within_reach(name: str, node: str, site: Site) -> bool:
    """Say whether the node can reach the volume. It is False until the watch shows the volume."""
    volume, found = site.get(VOLUME, name), site.node(node)
    if not (volume and volume.body and found):
        return False
    if volume.body.reach is None or any(term.matches(node, found.labels) for term in volume.body.reach):
        return True
    raise ValueError(f'persistentvolume "{name}" cannot be reached from node {node}')


def _selecting(node: str, claim: Object[Pvc]) -> list[Write]:
    """Return the write that asks the provisioner for a volume on this node, unless that is done."""

    def will_do(selected: str | None) -> bool:
        return selected == node or (selected is not None and spans_nodes(claim))

    def select(manifest: dict[str, Any]) -> None:
        if (selected := get_path(manifest, path := ("metadata", "annotations", SELECTED_NODE))) is None:
            set_path(manifest, path, node)
        elif not will_do(selected):
            raise ValueError(f'persistentvolumeclaim "{claim.name}" is being provisioned for node {selected}')

    # A provisioner takes the annotation off to say that it cannot.
    undone = f'persistentvolumeclaim "{claim.name}" could not be provisioned for node {node}'
    done = will_do(claim.annotations.get(SELECTED_NODE))
    return [] if done else [Write(CLAIM, claim.name, claim.namespace, edit=select, uid=claim.uid, undone=undone)]


def _reserving(name: str, claim: Object[Pvc], site: Site) -> list[Write]:
    """Return the write that points an existing volume at the claim, unless that is done."""
    lost = f'persistentvolume "{name}" is no longer there for persistentvolumeclaim "{claim.name}"'
    if (volume := site.get(VOLUME, name)) is None or volume.body is None:
        raise ValueError(lost)
    if (holder := volume.body.spec.claim_ref) and holder.uid == claim.uid:
        return []
    return [Write(VOLUME, name, edit=partial(_reserve, claim=claim, lost=lost), uid=volume.uid, undone=lost)]


def _reserve(manifest: dict[str, Any], claim: Object[Pvc], lost: str) -> None:
    ours = {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid}
    if holder := get_path(manifest, ("spec", "claimRef")):
        if any(holder.get(field) not in (None, "", value) for field, value in ours.items()):
            raise ValueError(lost)
    else:
        set_path(manifest, ("metadata", "annotations", "pv.kubernetes.io/bound-by-controller"), "yes")
    set_path(manifest, ("spec", "claimRef"), {"apiVersion": "v1", "kind": CLAIM.name, **(holder or {}), **ours})
