"""Refuses nodes without room for the pod's requests, or for one more pod."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from moorage.core.api import (
    About,
    ArrayFilter,
    Depends,
    IntArray,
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

_DISPLAY_NAMES = {"cpu": "CPU cores", "nvidia.com/gpu": "GPUs"}
_SIZES_BOUNDED = 8


@hookimpl
def moorage_about() -> About:
    return About(rank=150)


@hookimpl
def moorage_filters() -> list[ArrayFilter]:
    return [
        ArrayFilter(
            _check,
            reads=("requests",),
            depends=Depends.LOAD,
            helped_by=nobody,
            room=_room,
            enforces_requests=True,
            detail=_detail,
        )
    ]


def _check(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    for resource, amount in sorted(pod.requests.items()):
        if np.count_nonzero(short := nodes.free(resource) < amount):
            too_small = nodes.allocatable(resource) < amount
            yield _shortage(resource, eviction_helps=False), too_small
            yield _shortage(resource, eviction_helps=True), short ^ too_small


@lru_cache(maxsize=256)
def _shortage(resource: str, *, eviction_helps: bool) -> Refusal:
    return Refusal(f"node(s) didn't have enough resources: {_DISPLAY_NAMES.get(resource, resource)}", eviction_helps)


def _detail(pod: Pod, info: NodeInfo) -> list[str]:
    lines = []
    for resource, asked in sorted(pod.requests.items()):
        used, capacity = info.requested.get(resource, 0), info.node.allocatable.get(resource, 0)
        if used + asked > capacity:
            figures = (format_amount(resource, amount) for amount in (asked, used, capacity))
            template = "Node didn't have enough resources: {}, requested: {}, used: {}, capacity: {}"
            lines.append(template.format(_DISPLAY_NAMES.get(resource, resource), *figures))
    return lines


def _room(copies: Sequence[tuple[Pod, int]], slots: IntArray, nodes: Nodes, view: View) -> IntArray | int:
    """Bound how many of these pods fit: for each node if they are of one size, and else for all nodes together."""
    counts: Counter[tuple[tuple[str, int], ...]] = Counter()
    for pod, count in copies:
        counts[tuple(sorted(pod.requests.items()))] += count
    sizes = [(dict(size), count) for size, count in counts.most_common()]
    free = {name: nodes.free(name).clip(0) * (slots > 0) for name in {name for size, _ in sizes for name in size}}
    if len(sizes) == 1:
        return _slots_of(sizes[0][0], free)
    bounds = [_bound_by_total(name, sizes, sum(amounts.tolist())) for name, amounts in free.items()]
    for size, _ in sizes[:_SIZES_BOUNDED]:
        # Each pod at least this large takes one of the slots of this size.
        smaller = sum(count for other, count in sizes if any(other.get(name, 0) < size[name] for name in size))
        bounds.append(smaller + int(np.minimum(_slots_of(size, free), slots).sum()))
    return min(bounds)


def _slots_of(size: Mapping[str, int], free: Mapping[str, IntArray]) -> IntArray:
    slots: IntArray = np.minimum.reduce([free[name] // amount for name, amount in size.items()])
    return slots


def _bound_by_total(resource: str, sizes: Sequence[tuple[Mapping[str, int], int]], free: int) -> int:
    """Count the pods that would fit, smallest first, if the nodes were one."""
    fitted = 0
    for amount, count in sorted((size.get(resource, 0), count) for size, count in sizes):
        taken = min(count, free // amount) if amount else count
        free, fitted = free - taken * amount, fitted + taken
    return fitted
