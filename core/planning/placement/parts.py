"""Divides a request into parts that each need a topology domain of their own: groups of pod sets, and slices.

A part is a request itself, and may have parts. It is placed within the domain of the request that it is a part of.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from moorage.core.model.node import Node
from moorage.core.model.pod import Pod
from moorage.core.model.ranks import index_of, rank_order, ranks_among
from moorage.core.model.workload import WHOLE, Slice, Topology
from moorage.core.planning.placement.request import Anchor, PlacementRequest, PodClass

_Member = tuple[Pod, PodClass]


def parts_of(request: PlacementRequest, nodes: Mapping[str, Node]) -> list[PlacementRequest]:
    """Return the parts in the order in which to place them. Together they have just the pods that must start."""
    topology = request.topology
    assert topology is not None
    members, anchors, parts = _lowest_ranks(request), request.anchors, []
    for group in topology.groups:
        names = set(group.sets)
        inside = defaultdict[tuple[str, ...], list[_Member]](list)
        for member in members:
            if not names.isdisjoint(member[1].sets):
                inside[member[1].sets[:1] if group.by_subset else group.sets].append(member)
        for sets, own in inside.items():
            parts.append(_part(own, group.topology, [each for each in anchors if not set(sets).isdisjoint(each.sets)]))
        members = [member for member in members if names.isdisjoint(member[1].sets)]
    # The largest has the fewest domains to choose from.
    parts.sort(key=lambda part: -part.size)
    if not topology.slices:
        return [*parts, _part(members, None, ())] if members else parts
    for sets in dict.fromkeys(pod_class.sets for _, pod_class in members):
        own = [member for member in members if member[1].sets == sets]
        parts += _slices(own, [each for each in anchors if each.sets == sets], topology.slices, nodes)
    return parts


def _lowest_ranks(request: PlacementRequest) -> list[_Member]:
    """Choose the members that meet the minimum, the innermost sets first, and return them in rank order."""
    members = [(pod, pod_class) for pod_class in request.pod_classes for pod in pod_class.pods]
    members.sort(key=lambda member: rank_order(member[0]))
    depths = {name: len(each.sets) - at for each in request.pod_classes for at, name in enumerate(each.sets)}
    missing, chosen = Counter(request.missing), set[int]()
    for name in sorted(missing, key=lambda name: -depths.get(name, 0)):
        for at, (_, pod_class) in enumerate(members):
            if missing[name] > 0 and name in pod_class.sets and at not in chosen:
                missing.subtract(pod_class.sets)
                chosen.add(at)
    return [members[at] for at in sorted(chosen)]


def _slices(
    members: Sequence[_Member], anchors: Sequence[Anchor], slices: tuple[Slice, ...], nodes: Mapping[str, Node]
) -> Iterator[PlacementRequest]:
    """Cut one pod set into the widest of these slices. Those that have running members come first."""
    widest, topology = slices[0], Topology(slices[0].labels, slices=slices[1:])
    ranks = ranks_among([*(each.pod_index for each in anchors), *(index_of(pod) for pod, _ in members)])
    if ranks is None:
        ranks = _made_up_ranks(anchors, len(members), widest, nodes)
    running, waiting = defaultdict[int, list[Anchor]](list), defaultdict[int, list[_Member]](list)
    for anchor, rank in zip(anchors, ranks, strict=False):
        running[rank // widest.size].append(anchor)
    for member, rank in zip(members, ranks[len(anchors) :], strict=True):
        waiting[rank // widest.size].append(member)
    for number in sorted(waiting, key=lambda number: (number not in running, number)):
        yield _part(waiting[number], topology, running[number], room_for=widest.size - len(running[number]))


def _made_up_ranks(anchors: Sequence[Anchor], waiting: int, sliced: Slice, nodes: Mapping[str, Node]) -> list[int]:
    """Rank pods that have no ranks: each domain's running ones from the start of a slice, and the rest in the gaps."""
    by_domain = defaultdict[object, list[int]](list)
    for at, anchor in enumerate(anchors):
        labels = nodes[anchor.node].labels if anchor.node in nodes else {}
        by_domain[tuple(map(labels.get, sliced.labels))].append(at)
    ranks, start = [0] * len(anchors), 0
    for together in by_domain.values():
        for rank, at in enumerate(together, start):
            ranks[at] = rank
        start += -(-len(together) // sliced.size) * sliced.size
    return [*ranks, *sorted(set(range(start + waiting)).difference(ranks))[:waiting]]


def _part(
    members: Sequence[_Member], topology: Topology | None, anchors: Sequence[Anchor], room_for: int = 0
) -> PlacementRequest:
    pod_classes: dict[PodClass, PodClass] = {}
    for pod, pod_class in members:
        if pod_class not in pod_classes:
            pod_classes[pod_class] = PodClass(pod_class.shape, pod_class.sets)
        pod_classes[pod_class].pods.append(pod)
    shortfall = {WHOLE: len(members)}
    return PlacementRequest(list(pod_classes.values()), shortfall, topology, tuple(anchors), room_for=room_for)
