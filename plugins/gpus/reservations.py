"""Gives a share a real GPU, and tells the container which.

A reservation pod takes the GPU from the device plugin and reports its UUID. That lands on the sharing pod as an
annotation with its bind, and reaches the container through the downward API.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from moorage.core.api import (
    ALLOTTED,
    GPU,
    POD,
    RESERVATIONS,
    RESERVED_SLOT,
    RESERVED_UUID,
    Cause,
    Deleted,
    GpuSeat,
    Observed,
    Pod,
    Progress,
    Record,
    Site,
    StateSlice,
    Write,
    get_path,
    set_path,
)
from moorage.plugins.gpus.devices import seats_of

_WAITING = "WaitingForDevice"
_UUID = re.compile(r"GPU-[-0-9a-fA-F]{8,64}")
_LONGEST_STEM = 200


class ReservationTemplate(msgspec.Struct, frozen=True):
    """The settings that go into each reservation pod."""

    image: str
    runtime_class_name: str
    priority_class_name: str


def _follow(keys: frozenset[str], record: Record) -> frozenset[str]:
    """Keep the keys of the reservation pods."""
    event = record.event
    if isinstance(event, Observed) and event.object.namespace == RESERVATIONS and isinstance(event.object, Pod):
        return keys if event.object.key in keys else keys | {event.object.key}
    if keys and isinstance(event, Deleted) and event.kind == POD.id and event.key in keys:
        return keys - {event.key}
    return keys


KEYS = StateSlice[frozenset[str]](
    "gpu-reservations", type=frozenset[str], initial=frozenset(), reduce=_follow, shown=lambda _: None
)


def prepare(pod: Pod, site: Site, template: ReservationTemplate) -> Progress:
    """Create the reservation pods that a share needs, and wait for their GPUs.

    A pod that asks for whole GPUs only waits for leftover reservations to go.
    """
    there = site.pods_on(pod.node)
    if not any(other.allotted for other in there):
        return Progress()
    used = {slot for seat in seats_of(there) for slot in seat.slots}
    leftovers = [other for other in there if (slot := _slot_of(other)) is not None and slot not in used]
    node = site.node(pod.node)
    offered = node.allocatable.get(GPU, 0) if node else 0
    spare = offered - sum(other.requests.get(GPU, 0) for other in there) - len(used)
    if spare < 0 and used:
        raise ValueError(f"node {pod.node} no longer has a GPU for it")
    # The kubelet would fail a pod whose GPU a reservation still has.
    is_full = len(leftovers) > max(spare, 0)
    crowded = Cause(_WAITING, f"it waits for {leftovers[0].key} to give up its GPU") if is_full else None
    if (seat := GpuSeat.of(pod)) is None:
        return Progress(crowded)
    holders = {slot: site.pod(f"{RESERVATIONS}/{_name(pod.node, slot)}") for slot in seat.slots}
    uuids = [_uuid(holder) for holder in holders.values()]
    if all(uuids):
        return _ready(pod, seat, uuids)
    lacking = [slot for slot, holder in holders.items() if holder is None]
    if lacking and crowded:
        return Progress(crowded)
    name = _name(pod.node, seat.slots[uuids.index("")])
    writes = [_creation(pod.node, slot, template) for slot in lacking]
    return Progress(Cause(_WAITING, f"it waits for {RESERVATIONS}/{name} to report its GPU"), writes)


def sweep(site: Site) -> Iterator[Pod]:
    """Pick the reservation pods to delete: those that no share uses, or that have ended."""
    for pod in filter(None, map(site.pod, sorted(site.slice(KEYS)))):
        if (slot := _slot_of(pod)) is not None and not pod.terminating and site.is_ours(pod.node):
            used = any(slot in seat.slots for seat in seats_of(site.pods_on(pod.node)))
            # One that failed before it had a GPU stays until those who wait for it have seen why.
            if not used or (pod.finished and _UUID.fullmatch(dict(pod.allotted).get(RESERVED_UUID, ""))):
                yield pod


def _slot_of(pod: Pod) -> int | None:
    slot = pod.labels.get(RESERVED_SLOT, "") if pod.namespace == RESERVATIONS else ""
    return int(slot) if slot.isdecimal() else None


def _uuid(holder: Pod | None) -> str:
    if holder is None or holder.terminating:
        return ""
    reported = dict(holder.allotted).get(RESERVED_UUID, "")
    if holder.finished or (reported and not _UUID.fullmatch(reported)):
        raise ValueError(f"{holder.key} got no GPU" + (f": {reported!r}" if reported else ""))
    return reported


def _name(node: str, slot: int) -> str:
    stem = node if len(node) <= _LONGEST_STEM else hashlib.sha256(node.encode()).hexdigest()
    return f"{stem}-gpu-{slot}"


def _creation(node: str, slot: int, template: ReservationTemplate) -> Write:
    def container(name: str, script: str) -> dict[str, Any]:
        return {
            "name": name,
            "image": template.image,
            "command": ["sh", "-c", script],
            # The kubelet gives a pod's containers the device that its init container had.
            "resources": {"limits": {GPU: "1"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }

    classes = {"runtimeClassName": template.runtime_class_name, "priorityClassName": template.priority_class_name}
    spec = {
        "nodeName": node,
        "initContainers": [
            container("report", "nvidia-smi --query-gpu=uuid --format=csv,noheader >/dev/termination-log 2>&1")
        ],
        "containers": [container("hold", "trap exit TERM; sleep infinity & wait")],
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        **{field: name for field, name in classes.items() if name},
    }
    metadata = {"name": (name := _name(node, slot)), "labels": {RESERVED_SLOT: str(slot)}}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    undone = f"{RESERVATIONS}/{name} went before it reported a GPU"
    return Write(POD, name, RESERVATIONS, create=manifest, undone=undone)


CONTAINER = "gpu-fraction-container-name"

_UUIDS, _PORTION = f"{ALLOTTED}gpu-uuids", f"{ALLOTTED}gpu-portion"
_VARIABLES = {"NVIDIA_VISIBLE_DEVICES": _UUIDS, "GPU_PORTION": _PORTION, "RUNAI_NUM_OF_GPUS": _PORTION}
_EXPOSED_TO = "moorage.dev/gpu-container"
_NOT_EXPOSED = Cause("GpuNotExposed", "it was created without Moorage's webhook, so no container is told of its GPU")


def expose_share(pod: dict[str, Any], runtime_class_name: str) -> None:
    """Give the chosen container the variables that will name its GPUs and its part of them."""
    containers = [each for field in ("containers", "initContainers") for each in get_path(pod, ("spec", field)) or ()]
    name = get_path(pod, ("metadata", "annotations", CONTAINER))
    if (chosen := next((each for each in containers if name in (None, each.get("name"))), None)) is None:
        raise ValueError(f"{CONTAINER}: the pod has no container {name!r}")
    ours = [
        {
            "name": variable,
            "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}},
        }
        for variable, key in _VARIABLES.items()
    ]
    # They come first, so that the others can refer to them.
    chosen["env"] = [*ours, *(each for each in chosen.get("env") or () if each.get("name") not in _VARIABLES)]
    set_path(pod, ("metadata", "annotations", _EXPOSED_TO), chosen.get("name"))
    if runtime_class_name:
        pod["spec"].setdefault("runtimeClassName", runtime_class_name)


def _ready(pod: Pod, seat: GpuSeat, uuids: Sequence[str]) -> Progress:
    annotations = {_UUIDS: ",".join(uuids), _PORTION: f"{float(seat.part):.4g}"}
    return Progress(annotations=annotations, warning=None if _EXPOSED_TO in pod.annotations else _NOT_EXPOSED)
