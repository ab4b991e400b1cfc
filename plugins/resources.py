"""Refuses nodes without room for the pod's requests, or for one more pod."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from moorage.core.api import (
    About,
    ArrayFilter,
    Depends,
    Mask,
    NodeInfo,
    Nodes,
    Pod,
    Refusal,
    View,
    format_amount,
    hookimpl,
    nobody,
)

_SPOKEN = {"cpu": "CPU cores", "nvidia.com/gpu": "GPUs"}
_SIZES_BOUNDED = 8


@hookimpl
def moorage_about() -> About:
    return About(rank=150)


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [
        ArrayFilter(_check, reads=("requests",), depends=Depends.LOAD, helped_by=nobody, room=_room, detail=_detail)
    ]


def _check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for resource, amount in sorted(pod.requests.items()):
        allocatable = nodes.allocatable(resource)
        short = allocatable - nodes.requested(resource) < amount
        if np.count_nonzero(short):
            too_small = allocatable < amount
            yield _shortage(resource, eviction_helps=False), too_small
            yield _shortage(resource, eviction_helps=True), short ^ too_small


@lru_cache(maxsize=256)
def _shortage(resource: str, *, eviction_helps: bool) -> Refusal:
    return Refusal(f"node(s) didn't have enough resources: {_SPOKEN.get(resource, resource)}", eviction_helps)


def _detail(pod: Pod, info: NodeInfo) -> list[str]:
    lines = []
    for resource, asked in sorted(pod.requests.items()):
        used, capacity = info.requested.get(resource, 0), info.node.allocatable.get(resource, 0)
        if used + asked > capacity:
            figures = (format_amount(resource, amount) for amount in (asked, used, capacity))
            template = "Node didn't have enough resources: {}, requested: {}, used: {}, capacity: {}"
            lines.append(template.format(_SPOKEN.get(resource, resource), *figures))
    return lines


def _room(copies: Sequence[tuple[Pod, int]], nodes: Nodes, view: View) -> int:
    sizes: Counter[tuple[tuple[str, int], ...]] = Counter()
    for pod, count in copies:
        sizes[tuple(sorted(pod.requests.items()))] += count
    requests = [(dict(size), count) for size, count in sizes.most_common()]
    bounds = [_bound_by_slots(size, requests, nodes) for size, _ in requests[:_SIZES_BOUNDED]]
    if len(requests) > 1:
        resources = {resource for size, _ in requests for resource in size}
        bounds += [_bound_by_total(resource, requests, nodes) for resource in resources]
    return min(bounds)


def _bound_by_slots(size: Mapping[str, int], requests: Sequence[tuple[Mapping[str, int], int]], nodes: Nodes) -> int:
    """Each pod at least this large takes one of the slots of this size that the nodes have left."""
    smaller = sum(count for other, count in requests if any(other.get(name, 0) < size[name] for name in size))
    slots = np.minimum.reduce([nodes.free(resource) // amount for resource, amount in size.items()])
    return smaller + int(slots.clip(0, sum(count for _, count in requests)).sum())


def _bound_by_total(resource: str, requests: Sequence[tuple[Mapping[str, int], int]], nodes: Nodes) -> int:
    """Even if the nodes were one, only so many would fit, smallest first."""
    free, fitted = sum(nodes.free(resource).clip(0).tolist()), 0
    for amount, count in sorted((size.get(resource, 0), count) for size, count in requests):
        taken = min(count, free // amount) if amount else count
        free, fitted = free - taken * amount, fitted + taken
    return fitted
