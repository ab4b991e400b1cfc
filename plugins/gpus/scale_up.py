"""Shows waiting shares to autoscalers, which see no GPU in a pod that only has annotations.

Shares that lack a node are packed into whole GPUs, and a scale-up pod asks for each lot. It names a scheduler that does
not exist, so it never runs or takes a GPU from anybody. It is deleted once its shares have nodes or no longer wait.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec

from moorage.core.api import (
    GPU,
    RESERVATIONS,
    KeeperSite,
    NewPod,
    NodeTerm,
    Pod,
    Resources,
    Toleration,
    UnschedulablePod,
    View,
    quantities,
    total,
)
from moorage.plugins.gpus.growth_limits import GrowthLimits, Limit
from moorage.plugins.gpus.new_nodes import NewNodes, NodeNeeds

# The label of a scale-up pod, and its annotation that names the oldest of its shares.
_LABEL, _FOR = "moorage.dev/gpu-scale-up", "moorage.dev/gpu-scale-up-for"
_NO_SCHEDULER = "moorage-gpu-scale-up"
_MESSAGE = "it never runs, and only asks an autoscaler for GPUs on behalf of pods that wait for shares of them"
# These bound the work and the pods that tenants can cause: the units looked at in each queue, and the pods of all.
_MOST_TRIED, _MOST_IN_ALL = 1000, 1000


class _Needs(NamedTuple):
    """What shares must have in common to be packed together."""

    queue: str
    limits: tuple[Limit, ...]
    devices: int
    node: NodeNeeds
    tolerations: tuple[Toleration, ...]
    # Cluster Autoscaler adds no node for a pod of very low priority, so a negative one is passed on.
    priority_class: str


@dataclass(frozen=True)
class _Bin:
    """Shares that fit on the same GPUs, and the part of each GPU that they take together."""

    pods: tuple[Pod, ...]
    part: Fraction


def follows(pod: Pod) -> bool:
    return pod.share is not None or _is_scale_up_pod(pod)


def reconcile(site: KeeperSite, *, image: str, most: int) -> Iterator[NewPod | Pod]:
    """Give the scale-up pods that are wanted, and those that are to go. `most` bounds those of each queue."""
    pods, wanted = site.followed(), dict[str, NewPod]()
    waiting = site.unschedulable() if most and any(pod.share and not pod.node for pod in pods) else []
    if any(each.pod.share for each in waiting):
        if (view := site.view()) is None:
            return
        for needs, bins in _pack(site, view, waiting, most).items():
            manifests = (_manifest(needs, each, image) for each in bins)
            wanted |= {manifest["metadata"]["name"]: NewPod(manifest, _MESSAGE) for manifest in manifests}
    for pod in filter(_is_scale_up_pod, pods):
        if pod.name not in wanted and not pod.terminating and not _is_anothers(pod, site):
            yield pod
    yield from wanted.values()


def _is_scale_up_pod(pod: Pod) -> bool:
    return pod.namespace == RESERVATIONS and _LABEL in pod.labels


def _is_anothers(scale_up_pod: Pod, site: KeeperSite) -> bool:
    """Say whether it is for a share that still waits for another shard or instance."""
    share = site.pod(scale_up_pod.annotations.get(_FOR, ""))
    return share is not None and not (share.node or share.finished) and site.queue_of(share) is None


def _pack(site: KeeperSite, view: View, waiting: Sequence[UnschedulablePod], most: int) -> dict[_Needs, list[_Bin]]:
    """Pack the shares into GPUs, the oldest first. A gang is packed whole or not at all, and may pass `most`."""
    limits, new_nodes = GrowthLimits(site, view, waiting), NewNodes(view, site.node_selector)
    units: dict[str, list[UnschedulablePod]] = {}
    for each in (each for each in waiting if each.pod.share):
        units.setdefault(each.unit, []).append(each)
    packed, count = dict[_Needs, list[_Bin]](), Counter[str]()
    tried = Counter[str]()
    for unit in units.values():
        if count[queue := unit[0].queue] >= most or tried[queue] >= _MOST_TRIED:
            continue
        if count.total() >= _MOST_IN_ALL:
            break
        tried[queue] += 1
        # Each share could need a GPU of its own, and packing takes time for each pair of them.
        if len(unit) > _MOST_IN_ALL - count.total() or (needed := _needs_of(unit, limits, new_nodes)) is None:
            continue
        trial = {needs: list(packed.get(needs, ())) for _, needs in needed}
        for pod, needs in sorted(needed, key=lambda pair: -pair[1].node.part_for(pair[0])):
            _add_to_first_with_room(trial[needs], pod, needs.node.part_for(pod))
        added = {needs: len(bins) - len(packed.get(needs, ())) for needs, bins in trial.items()}
        if limits.take((limit, new * needs.devices) for needs, new in added.items() if new for limit in needs.limits):
            packed |= trial
            count[queue] += sum(added.values())
    return packed


def _needs_of(
    unit: Sequence[UnschedulablePod], limits: GrowthLimits, new_nodes: NewNodes
) -> list[tuple[Pod, _Needs]] | None:
    """Return each pod with its needs, or None if no node can be asked for one of them."""
    found = []
    for each in unit:
        pod = each.pod
        if pod.share is None or (node := new_nodes.needs_of(pod, each.pool)) is None:
            return None
        priority_class = pod.priority_class if pod.priority < 0 else ""
        binding = tuple(limits.binding(each))
        found.append((pod, _Needs(each.queue, binding, pod.share.devices, node, pod.tolerations, priority_class)))
    return found


def _add_to_first_with_room(bins: list[_Bin], pod: Pod, part: Fraction) -> None:
    most_taken = 1 - part
    for index, each in enumerate(bins):
        if each.part <= most_taken:
            bins[index] = _Bin((*each.pods, pod), each.part + part)
            return
    bins.append(_Bin((pod,), part))


def _manifest(needs: _Needs, shares: _Bin, image: str) -> dict[str, Any]:
    """Return a scale-up pod. A pod's spec cannot change, so its name follows from that."""
    amounts = quantities({**_requests(shares.pods, needs.node.largest_requests), GPU: needs.devices})
    container = {
        "name": "none",
        "image": image,
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec: dict[str, Any] = {
        "schedulerName": _NO_SCHEDULER,
        "containers": [container],
        "tolerations": msgspec.to_builtins(needs.tolerations),
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        **({"priorityClassName": needs.priority_class} if needs.priority_class else {}),
    }
    if (terms := needs.node.terms_for(shares.pods)) != (NodeTerm(),):
        required = {"nodeSelectorTerms": msgspec.to_builtins(terms)}
        spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    first = shares.pods[0]
    name = f"scale-up-{hashlib.sha256(msgspec.json.encode([first.key, first.uid, spec])).hexdigest()[:20]}"
    metadata = {"name": name, "namespace": RESERVATIONS, "labels": {_LABEL: "true"}, "annotations": {_FOR: first.key}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _requests(pods: Sequence[Pod], largest: Sequence[tuple[str, int]]) -> Resources:
    """Sum the shares' requests, but not beyond what a node is likely to have, or no node would come for any of them."""
    ceilings = dict(largest)
    return {
        name: max(min(amount, ceilings.get(name, 0)), *(pod.requests.get(name, 0) for pod in pods))
        for name, amount in total(pod.requests for pod in pods).items()
    }
