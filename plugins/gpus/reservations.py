"""Makes and deletes the reservation pods, which take shared GPUs from the device plugin and report their UUIDs."""

import hashlib
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import msgspec

from moorage.core.api import (
    GPU,
    POD,
    RESERVATIONS,
    RESERVED_SLOT,
    WAITING_FOR_DEVICE,
    Cause,
    Deleted,
    GpuSeat,
    KeeperSite,
    NewPod,
    Observed,
    Pod,
    Progress,
    Record,
    Site,
    StateSlice,
    Write,
)
from moorage.plugins.gpus import exposure
from moorage.plugins.gpus.runtime import detect, policies_of
from moorage.plugins.gpus.shared_gpus import SharedGpus, report_of, slot_of, uuid_of

_LONGEST_STEM = 200
# Virtual nodes advertise absurd amounts.
_MOST_AT_ONCE = 64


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

    A pod that asks for whole GPUs only waits until the kubelet has some for it, and could give it none that is shared.
    """
    there = site.pods_on(pod.node)
    if not any(other.allotted for other in there):
        return Progress()
    shared_gpus, node = _ledger(pod.node, site), site.node(pod.node)
    offered = node.allocatable.get(GPU, 0) if node else 0
    spare = offered - sum(other.requests.get(GPU, 0) for other in there) - shared_gpus.taken
    if spare < 0 and shared_gpus.slots:
        raise ValueError(f"node {pod.node} no longer has a GPU for it")
    obstacle = _obstacle(pod.node, shared_gpus, spare)
    if (seat := GpuSeat.of(pod)) is None:
        return Progress(obstacle)
    uuids = [_uuid(pod.node, slot, shared_gpus) for slot in seat.slots]
    if all(uuids):
        runtime = detect(policies_of(site), template.runtime_class_name)
        return exposure.ready(pod, seat, uuids, runtime, template.runtime_class_name)
    waiting = [slot for slot, uuid in zip(seat.slots, uuids, strict=True) if not uuid]
    if obstacle and (shared_gpus.lost or not all(map(shared_gpus.holder_of_new, waiting))):
        return Progress(obstacle)
    names = {slot: _name_for_new(pod.node, slot, shared_gpus, site) for slot in waiting}
    writes = [
        Write(
            POD,
            name,
            RESERVATIONS,
            create=_manifest(name, pod.node, slot, template, site),
            undone=f"{RESERVATIONS}/{name} went before it reported a GPU",
        )
        for slot, name in names.items()
        if _existing(name, site) is None
    ]
    return Progress(
        Cause(WAITING_FOR_DEVICE, f"it waits for {RESERVATIONS}/{names[waiting[0]]} to report its GPU"), writes
    )


def _obstacle(node: str, shared_gpus: SharedGpus, spare: int) -> Cause | None:
    """Say why no pod may ask this node's kubelet for a GPU now."""
    if shared_gpus.lost:
        return Cause(WAITING_FOR_DEVICE, f"it waits for a shared GPU of {node} to be reserved again")
    # The kubelet would fail a pod whose GPU a reservation still has.
    if len(leftovers := shared_gpus.leftovers()) > max(spare, 0):
        return Cause(WAITING_FOR_DEVICE, f"it waits for {leftovers[0].key} to give up its GPU")
    return None


def _uuid(node: str, slot: int, shared_gpus: SharedGpus) -> str:
    """Return the GPU that a pod of this slot may use, or "" if there is none yet. Raise ValueError if it is unfit."""
    if slot in shared_gpus.lost:
        return ""
    known = min(shared_gpus.slots[slot], default="")
    own = [pod for pod in shared_gpus.reservations if slot_of(pod) == slot and not pod.terminating]
    reports = [uuid_of(pod) for pod in shared_gpus.reservations if not pod.terminating]
    if known:
        has_two_slots = sum(known in uuids for uuids in shared_gpus.slots.values()) > 1
    else:
        has_two_slots = any(reports.count(uuid) > 1 for uuid in filter(None, map(uuid_of, own)))
    if has_two_slots:
        raise ValueError(f"node {node} gave out one GPU twice, as it does with time-slicing or MPS")
    if known or (holder := shared_gpus.holder_of_new(slot)) is None:
        return known
    if report_of(holder) and not uuid_of(holder):
        raise ValueError(_got_no_gpu(holder))
    return uuid_of(holder)


def _name_for_new(node: str, slot: int, shared_gpus: SharedGpus, site: Site) -> str:
    """Name the reservation pod that a new slot has, or is to get. Raise ValueError if that has failed."""
    if holder := shared_gpus.holder_of_new(slot):
        return holder.name
    others = {pod.name for pod in shared_gpus.reservations if not pod.terminating}
    name = next(name for name in _names(node, slot) if name not in others)
    if (ended := _existing(name, site)) and not (ended.terminating or uuid_of(ended)):
        raise ValueError(_got_no_gpu(ended))
    return name


def _got_no_gpu(reservation: Pod) -> str:
    return f"{reservation.key} got no GPU" + (f": {report!r}" if (report := report_of(reservation)) else "")


def recover(site: KeeperSite, template: ReservationTemplate) -> Iterator[NewPod]:
    """Take back the GPUs that are in use and have lost their reservation pods.

    The device plugin picks a pod's GPU, so every free GPU of the node gets a reservation pod. That also leaves none to
    other schedulers. `sweep` deletes the others once the right one has reported.
    """
    for name in sorted({pod.node for pod in site.followed() if pod.node}):
        shared_gpus, node = SharedGpus(there := site.pods_on(name)), site.node(name)
        if not (shared_gpus.lost and node and site.is_ours(name)):
            continue
        # A pod that only waits to be bound has nothing from the kubelet.
        given = sum(pod.requests.get(GPU, 0) for pod in there if site.is_bound(pod)) + len(shared_gpus.reservations)
        free = min(max(node.allocatable.get(GPU, 0) - given, 0), _MOST_AT_ONCE)
        slot, taken = shared_gpus.lost[0], {pod.name for pod in shared_gpus.reservations}
        # A name that an ended pod still has is passed over, as a finalizer could keep that for ever.
        usable = (each for each in _names(name, slot) if each not in taken and not _has_reported_a_gpu(each, site))
        for each in islice(usable, free):
            if _existing(each, site) is None:
                yield NewPod(_manifest(each, name, slot, template, site))


def _has_reported_a_gpu(name: str, site: Site) -> bool:
    return bool((pod := _existing(name, site)) and uuid_of(pod))


def sweep(site: Site) -> Iterator[Pod]:
    """Pick the reservation pods to delete: those that no share needs, or that have ended."""
    by_node: dict[str, list[Pod]] = {}
    for pod in filter(None, map(site.pod, sorted(site.slice(KEYS)))):
        if slot_of(pod) is not None and not pod.terminating and site.is_ours(pod.node):
            by_node.setdefault(pod.node, []).append(pod)
    for node, pods in by_node.items():
        shared_gpus = _ledger(node, site)
        leftovers = {pod.key for pod in shared_gpus.leftovers()}
        awaited = {slot for slot, uuids in shared_gpus.slots.items() if not uuids}
        for pod in pods:
            # One that failed before it had a GPU stays until those who wait for it have seen why.
            is_spent = (pod.finished or not node) and (uuid_of(pod) or slot_of(pod) not in awaited)
            if is_spent or pod.key in leftovers:
                yield pod


def _ledger(node: str, site: Site) -> SharedGpus:
    """Return a node's shared_gpus, in which a reservation pod that a sweep has picked is terminating already."""
    return SharedGpus((slot_of(pod) is not None and site.pod(pod.key)) or pod for pod in site.pods_on(node))


def _existing(name: str, site: Site) -> Pod | None:
    return site.pod(f"{RESERVATIONS}/{name}")


def _names(node: str, slot: int) -> Iterator[str]:
    """Yield the names for a slot's reservation pods. It needs more than the first only to recover a GPU."""
    stem = node if len(node) <= _LONGEST_STEM else hashlib.sha256(node.encode()).hexdigest()
    yield f"{stem}-gpu-{slot}"
    yield from (f"{stem}-gpu-{slot}-{number}" for number in count(1))


def _manifest(name: str, node: str, slot: int, template: ReservationTemplate, site: Site) -> dict[str, Any]:
    def container(name: str, script: str) -> dict[str, Any]:
        return {
            "name": name,
            "image": template.image,
            "command": ["sh", "-c", script],
            # The kubelet gives a pod's containers the device that its init container had.
            "resources": {"limits": {GPU: "1"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }

    # With CDI the default runtime gives a pod the GPU that it asks for, and NVIDIA's may fail to start it.
    runtime_class = "" if detect(policies_of(site), "").cdi_kind else template.runtime_class_name
    classes = {"runtimeClassName": runtime_class, "priorityClassName": template.priority_class_name}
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
    metadata = {"name": name, "namespace": RESERVATIONS, "labels": {RESERVED_SLOT: str(slot)}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
