"""Unbound claims: finds each a free volume or the space to provision one, and has it bound before its pod is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from moorage.core.api import (
    Cause,
    IntArray,
    Mask,
    Nodes,
    NodeTerm,
    Object,
    Pod,
    Progress,
    Refusal,
    Requirement,
    Site,
    View,
    Write,
    get_path,
    set_path,
)
from moorage.plugins.volumes.claims import WAITING, claims_of
from moorage.plugins.volumes.objects import (
    CAPACITY,
    CLAIM,
    CLASS,
    DRIVER,
    SELECTED_NODE,
    VOLUME,
    Capacity,
    Pvc,
    Volume,
    class_of,
    is_bound,
    size_of,
    spans_nodes,
)

# With the claim's name, it is the key of the allotment. The value is the volume's name, or nothing for a new one.
PICK = "volume:"

_PINNED = Refusal("node(s) were not the one that a claim is being provisioned for")
_NO_VOLUME = Refusal("node(s) didn't find available persistent volumes to bind")
_NO_SPACE = Refusal("node(s) did not have enough free storage")
_NEW = -1


class AssumedVolumes:
    """What decisions have taken that the claims do not show yet: volumes, and the space for new ones."""

    def __init__(self, view: View) -> None:
        self.volumes: set[str] = set()
        # By claim, its node and its pick.
        self.claims = {claim.key: (claim.annotations[SELECTED_NODE], "") for claim in view.digest(CLAIM, _provisioning)}
        for pod in view.unprepared():
            for name, volume in picks_of(pod).items():
                if (claim := view.get(CLAIM, name, pod.namespace)) and not is_bound(claim):
                    self.claims[claim.key] = pod.node, volume
                    self.volumes.add(volume)


class VolumeMatcher:
    """Matches one pod's unbound claims on many nodes at once.

    As in kube-scheduler, the smallest claim goes first, and each takes the smallest volume that will do.
    """

    def __init__(self, pod: Pod, nodes: Nodes, view: View) -> None:
        self._nodes, self._view = nodes, view
        self.refusals: list[tuple[Refusal, Mask]] = []
        # For each claim, its candidates and the place among them of each node's pick.
        self._picks: dict[str, tuple[Sequence[str], IntArray]] = {}
        claims = claims_of(pod, view)
        unbound = [(claim.body.size, claim.name, claim) for claim in claims if claim.body and not is_bound(claim)]
        if not unbound:
            return
        self._assumed = AssumedVolumes(view)
        self._own = {claim.key for _, _, claim in unbound}
        self._taken: dict[str, Mask] = {}
        new: dict[str, list[tuple[int, Mask]]] = defaultdict(list)
        for size, _, claim in sorted(unbound, key=lambda each: each[:2]):
            _, picks = self._picks[claim.name] = self._match(claim)
            new[class_of(claim)].append((size, picks == _NEW))
        for name, wanted in sorted(new.items()):
            self._provision(name, wanted)

    def allotment(self) -> Mapping[str, str]:
        """Return the picks for the first node."""
        return {
            PICK + claim: "" if picks[0] == _NEW else names[picks[0]] for claim, (names, picks) in self._picks.items()
        }

    def _match(self, claim: Object[Pvc]) -> tuple[Sequence[str], IntArray]:
        picks, open_to = np.full(len(self._nodes), _NEW), self._reach(None)
        if assumed := self._assumed.claims.get(claim.key):
            node, name = assumed
            taken = self._view.get(VOLUME, name)
            named = (NodeTerm(match_fields=(Requirement("metadata.name", "In", (node,)),)),)
            # Others could join it once it is bound, but a gang's first member is not bound without them.
            if name or SELECTED_NODE in claim.annotations or not spans_nodes(claim):
                self.refusals.append((_PINNED, ~self._reach(taken.body.reach if taken and taken.body else named)))
            return [name], np.zeros_like(picks) if name else picks
        candidates = self._candidates(claim)
        for at, (name, volume) in enumerate(candidates):
            if (here := self._reach(volume.reach) & open_to & ~self._taken.get(name, np.False_)).any():
                picks[here], self._taken[name] = at, here | self._taken.get(name, np.False_)
                if not (open_to := open_to & ~here).any():
                    break
        return [name for name, _ in candidates], picks

    def _candidates(self, claim: Object[Pvc]) -> list[tuple[str, Volume]]:
        assert claim.body is not None
        wanted, size, found = claim.body.spec, claim.body.size, []
        selector = wanted.selector.selector() if wanted.selector else None
        for capacity, each, volume in self._view.digest(VOLUME, _volumes_by_class).get(class_of(claim), ()):
            spec, holder = volume.spec, volume.spec.claim_ref
            modes = (spec.volume_mode, spec.volume_attributes_class_name)
            if capacity < size or modes != (wanted.volume_mode, wanted.volume_attributes_class_name):
                continue
            is_named = holder and (holder.namespace, holder.name) == (claim.namespace, claim.name)
            if holder and is_named and holder.uid in ("", claim.uid):
                return [(each.name, volume)]
            # Only a manifest has no phase, and it need not name the claim that names it.
            phase = volume.status.phase or ("Bound" if each.name in self._view.digest(CLAIM, _named) else "Available")
            free = not holder and phase == "Available" and each.name not in self._assumed.volumes
            suits = free and set(wanted.access_modes) <= set(spec.access_modes)
            if suits and (not selector or selector.matches(each.labels)):
                found.append((each.name, volume))
        return found

    def _provision(self, name: str, wanted: Sequence[tuple[int, Mask]]) -> None:
        """Refuse the nodes where the class cannot provision. `wanted` has each claim's size and lacking nodes."""
        if not (lacking := np.logical_or.reduce([where for _, where in wanted])).any():
            return
        found = self._view.get(CLASS, name)
        if found is None or found.body is None or found.body.provisioner in ("", "kubernetes.io/no-provisioner"):
            self.refusals.append((_NO_VOLUME, lacking))
            return
        allowed = self._reach(found.body.reach)
        self.refusals.append((_NO_VOLUME, lacking & ~allowed))
        driver = self._view.get(DRIVER, found.body.provisioner)
        if driver and driver.body and driver.body.spec.storage_capacity:
            sizes = np.array([np.where(where, min(size, 2**56), 0) for size, where in wanted])
            has_space = self._has_space(name, sizes.max(axis=0), sizes.sum(axis=0))
            self.refusals.append((_NO_SPACE, lacking & allowed & ~has_space))

    def _has_space(self, name: str, largest: IntArray, together: IntArray) -> Mask:
        has_space, promised = ~self._reach(None), list(self._promised(name))
        for space, terms in self._view.digest(CAPACITY, _spaces_by_class).get(name, ()):
            bound = space.capacity if space.maximum_volume_size is None else space.maximum_volume_size
            fits = self._reach(terms) & (largest <= min(size_of(bound or 0), 2**62))
            if space.capacity is not None and fits.any():
                taken = sum(size for labels, size in promised if terms is None or terms[0].matches("", labels))
                fits &= together <= max(min(size_of(space.capacity) - taken, 2**62), -1)
            has_space |= fits
        return has_space

    def _promised(self, name: str) -> Iterator[tuple[Mapping[str, str], int]]:
        """Yield the labels of the node, and the size, of each other volume of the class that is yet to be made."""
        for key, (node, volume) in self._assumed.claims.items():
            namespace, _, claim_name = key.partition("/")
            claim, there = self._view.get(CLAIM, claim_name, namespace), self._view.node(node)
            if not volume and key not in self._own and there and claim and claim.body and class_of(claim) == name:
                yield there.node.labels, claim.body.size

    def _reach(self, terms: Sequence[NodeTerm] | None) -> Mask:
        return np.ones(len(self._nodes), np.bool_) if terms is None else self._nodes.matching(terms)


def picks_of(pod: Pod) -> dict[str, str]:
    """Return, by claim, the volume that was picked for the pod, or an empty name for a new one."""
    return {key.removeprefix(PICK): volume for key, volume in pod.allotted if key.startswith(PICK)}


def _named(claims: list[Object[Pvc]]) -> set[str]:
    return {claim.body.spec.volume_name for claim in claims if claim.body}


def _provisioning(claims: list[Object[Pvc]]) -> list[Object[Pvc]]:
    return [claim for claim in claims if SELECTED_NODE in claim.annotations and not is_bound(claim)]


def _volumes_by_class(volumes: list[Object[Volume]]) -> Mapping[str, list[tuple[int, Object[Volume], Volume]]]:
    """The smallest first. One that is bound may be so to a claim that does not show it yet."""
    by_class = defaultdict(list)
    for each in volumes:
        if each.body and not each.terminating:
            by_class[class_of(each)].append((size_of(each.body.spec.capacity.storage), each, each.body))
    return {name: sorted(found, key=lambda each: each[0]) for name, found in by_class.items()}


def _spaces_by_class(spaces: list[Object[Capacity]]) -> Mapping[str, list[tuple[Capacity, tuple[NodeTerm] | None]]]:
    by_class = defaultdict(list)
    for space in (each.body for each in spaces):
        if space and space.node_topology:
            requirements = space.node_topology.selector().requirements
            by_class[space.storage_class_name].append((space, (NodeTerm(requirements),) if requirements else None))
    return by_class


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
