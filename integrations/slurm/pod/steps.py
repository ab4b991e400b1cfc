"""Shares a job's nodes among its steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Want(NamedTuple):
    tasks: int
    nodes: int
    # The nodes that it may use, by number, in the order in which it prefers them.
    candidates: Sequence[int]
    most_per_node: int
    cpus_per_task: int = 1
    gpus_per_task: int = 0
    gpus_per_node: int = 0
    # It shares with other steps, and so never waits.
    overlap: bool = False


class Seat(NamedTuple):
    """What a step has on one node. With no GPUs of its own, it sees all."""

    node: int
    tasks: int
    cpus: int
    gpus: Sequence[int]


class Allocation:
    def __init__(self, nodes: int, cpus: int, gpus: int) -> None:
        self._size = (nodes, cpus, gpus)
        self._cpus = [cpus] * nodes
        self._gpus = [set(range(gpus)) for _ in range(nodes)]

    def could_ever_take(self, want: Want) -> bool:
        return Allocation(*self._size).take(want._replace(overlap=False)) is not None

    def take(self, want: Want) -> list[Seat] | None:
        if want.overlap:
            return Allocation(*self._size).take(want._replace(overlap=False))
        room = {node: self._room(node, want) for node in want.candidates}
        # No node is worth more than its part of an even split, so those in front are preferred.
        enough = -(-want.tasks // want.nodes)
        chosen = sorted(sorted(room, key=lambda node: -min(room[node], enough))[: want.nodes])
        capacities = [room[node] for node in chosen]
        if len(chosen) < want.nodes or not all(capacities) or sum(capacities) < want.tasks:
            return None
        counts = _dealt(want.tasks, capacities)
        seats = [self._seat(node, counts[place], want) for place, node in enumerate(chosen)]
        for seat in seats:
            self._cpus[seat.node] -= seat.cpus
            self._gpus[seat.node] -= set(seat.gpus)
        return seats

    def give_back(self, want: Want, seats: Sequence[Seat]) -> None:
        for seat in () if want.overlap else seats:
            self._cpus[seat.node] += seat.cpus
            self._gpus[seat.node] |= set(seat.gpus)

    def _room(self, node: int, want: Want) -> int:
        gpus = len(self._gpus[node])
        needs = ((self._cpus[node], want.cpus_per_task), (gpus, want.gpus_per_task))
        bounds = [want.most_per_node, *(free // each for free, each in needs if each)]
        return min(bounds) if gpus >= want.gpus_per_node else 0

    def _seat(self, node: int, tasks: int, want: Want) -> Seat:
        gpus = sorted(self._gpus[node])[: max(want.gpus_per_node, tasks * want.gpus_per_task)]
        return Seat(node, tasks, tasks * want.cpus_per_task, gpus)


def _dealt(tasks: int, room: Sequence[int]) -> list[int]:
    """Deal the tasks out in turn, so that the earlier nodes are the fuller."""
    counts = [0] * len(room)
    while tasks:
        for place in [place for place, count in enumerate(counts) if count < room[place]][:tasks]:
            counts[place] += 1
            tasks -= 1
    return counts
