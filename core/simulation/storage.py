"""The simulated volume controllers and provisioners, which never fail and take no time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from moorage.core.decode.constraints import LabelSelector
from moorage.core.events import AnyObject, Deleted, Event, Observed
from moorage.core.framework.preparation import Write
from moorage.core.model.node import Node
from moorage.core.model.pod import Pod, VolumeClaim
from moorage.core.model.quantity import parse_amount
from moorage.core.model.selectors import Selector
from moorage.core.paths import get_path, set_path
from moorage.core.simulation.api_server import STORAGE, Arrival

_CLAIM, _VOLUME, _CLASS, _CAPACITY, _CSI_NODE = STORAGE

_Manifest = dict[str, Any]


class Storage:
    """Keeps the storage objects' manifests, and provisions and binds volumes.

    `_spent` has, by claim, the CSIStorageCapacity that its volume came out of, and the size. `_ephemeral` has the
    claims that were created for each pod, by its uid.
    """

    def __init__(self, record: Callable[[Event], None]) -> None:
        self._record = record
        self._stored: dict[str, dict[str, _Manifest]] = {kind: {} for kind in STORAGE}
        self._decode: Callable[[_Manifest], AnyObject]
        self._spent: dict[str, tuple[_Manifest, int]] = {}
        self._ephemeral: dict[str, list[AnyObject]] = {}

    def arrive(self, arrival: Arrival) -> None:
        assert arrival.stored is not None
        manifest, self._decode = arrival.stored
        self._store(copy.deepcopy(manifest))

    def create_claims(self, pod: Pod, arrival: Arrival) -> None:
        """Create the claims of a pod's ephemeral volumes, unless the manifests have them."""
        if arrival.stored is None:
            return
        manifest, self._decode = arrival.stored
        owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
        for volume in manifest["spec"]["volumes"]:
            name, spec = f"{pod.name}-{volume['name']}", get_path(volume, ("ephemeral", "volumeClaimTemplate", "spec"))
            if spec and f"{pod.namespace}/{name}" not in self._stored[_CLAIM]:
                uid = f"{pod.uid}/{name}"
                metadata = {"name": name, "namespace": pod.namespace, "uid": uid, "ownerReferences": [owner]}
                claim = {"apiVersion": "v1", "kind": _CLAIM, "metadata": metadata, "spec": copy.deepcopy(spec)}
                self._ephemeral.setdefault(pod.uid, []).append(self._store(claim))

    def delete_claims(self, pod: Pod) -> None:
        for claim in self._ephemeral.pop(pod.uid, ()):
            del self._stored[_CLAIM][claim.key]
            self._record(Deleted(claim.kind, claim.key, claim.uid))
            if spent := self._spent.pop(claim.key, None):
                self._resize(*spent)

    def write(self, write: Write, node: Node) -> None:
        """Make an edit for a pod on this node, and then bind the claim that it was about."""
        key = f"{write.namespace}/{write.name}" if write.namespace else write.name
        if write.status or not (write.edit and (manifest := self._stored.get(write.kind.id, {}).get(key))):
            return
        write.edit(manifest)
        volume = manifest if write.kind.id == _VOLUME else self._provision(key, manifest, node)
        holder = volume["spec"]["claimRef"]
        claim = self._stored[_CLAIM][f"{holder['namespace']}/{holder['name']}"]
        set_path(claim, ("spec", "volumeName"), volume["metadata"]["name"])
        set_path(claim, ("metadata", "annotations", "pv.kubernetes.io/bind-completed"), "yes")
        for each in (volume, claim):
            set_path(each, ("status", "phase"), "Bound")
            self._store(each)

    def _provision(self, key: str, claim: _Manifest, node: Node) -> _Manifest:
        """Return a new volume for a claim, and take its size out of a capacity that serves the node."""
        size = parse_amount("storage", get_path(claim, ("spec", "resources", "requests", "storage")) or 0)
        name = claim["spec"].get("storageClassName", "")
        storage_class = self._stored[_CLASS].get(name, {})
        capacities = [each for each in self._stored[_CAPACITY].values() if _serves(each, name, node)]
        large_enough = (each for each in capacities if parse_amount("storage", each.get("capacity", 0)) >= size)
        if capacity := next(large_enough, None):
            self._spent[key] = capacity, size
            self._resize(capacity, -size)
        labels = sorted(set(self._topology_keys(storage_class, capacities, node)) & node.labels.keys())
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": [node.labels[key]]} for key in labels]}
        metadata = claim["metadata"]
        volume = f"pvc-{len(self._stored[_VOLUME])}-{metadata['name']}"
        spec = {
            "claimRef": {field: metadata[field] for field in ("namespace", "name", "uid")},
            "csi": {"driver": storage_class.get("provisioner", ""), "volumeHandle": volume},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}} if labels else {},
        }
        return {"apiVersion": "v1", "kind": _VOLUME, "metadata": {"name": volume, "uid": volume}, "spec": spec}

    def _topology_keys(self, storage_class: _Manifest, capacities: list[_Manifest], node: Node) -> Iterator[str]:
        """Yield the node labels that a new volume's node affinity is made of."""
        for term in storage_class.get("allowedTopologies", ()):
            yield from (each["key"] for each in term.get("matchLabelExpressions", ()))
        for capacity in capacities:
            yield from (each.key for each in _topology(capacity).requirements)
        for driver in get_path(self._stored[_CSI_NODE].get(node.name), ("spec", "drivers")) or ():
            keys = driver.get("topologyKeys") if driver["name"] == storage_class.get("provisioner") else None
            yield from map(str, keys if isinstance(keys, list) else ())

    def _resize(self, capacity: _Manifest, change: int) -> None:
        capacity["capacity"] = parse_amount("storage", capacity.get("capacity", 0)) + change
        self._store(capacity)

    def _store(self, manifest: _Manifest) -> AnyObject:
        found = self._decode(manifest)
        self._stored[found.kind][found.key] = manifest
        self._record(Observed(found))
        return found


def with_own_claims(pod: Pod, arrival: Arrival) -> Pod:
    """Name the pod's ephemeral claims after it. A job's pods are copies of a template with another name."""
    if arrival.stored is None:
        return pod
    names = (each["name"] for each in arrival.stored[0]["spec"]["volumes"] if "ephemeral" in each)
    own = (VolumeClaim(f"{pod.name}-{name}", ephemeral=True) for name in names)
    shared = (each for each in pod.volume_claims if not each.ephemeral)
    return msgspec.structs.replace(pod, volume_claims=(*shared, *own))


def _serves(capacity: Mapping[str, Any], storage_class: str, node: Node) -> bool:
    of_class = capacity.get("storageClassName") == storage_class
    return of_class and "nodeTopology" in capacity and _topology(capacity).matches(node.labels)


def _topology(capacity: Mapping[str, Any]) -> Selector:
    return msgspec.convert(capacity["nodeTopology"], LabelSelector).selector()
