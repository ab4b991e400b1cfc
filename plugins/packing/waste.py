"""How much of a node's free GPU the pods to come could not use, and how much a placement adds to that.

Three measures are summed, each in thousandths of a GPU and as a mean over the mix.

1. Unusable, counted twice: all that is free if the shape cannot run there, or else the rests that are too small for it.
   Alone, this is Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023). It sees only the next pod.
2. Left over if the node were filled with that shape. This sees the rests and the lack of CPU that are to come.
3. Stranded: what is free beyond what the free CPU could feed, at the mix's own ratio of CPU to GPU.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from moorage.core.api import IntArray, Mask, Nodes
from moorage.plugins.gpus.devices import THOUSANDTHS, Devices
from moorage.plugins.packing.mix import MIB, Mix, Shape

# The weights of a mix add up to about this.
WHOLE_MIX = 2**14
# More change the outcome by less than the noise, and each costs as much as any.
_SHAPES_WEIGHED = 64
_MANY_NODES = 64
_RATE_BITS = 16
_MOST_FREE, _UNBOUNDED = 2**24, 2**50


class Room(NamedTuple):
    """What is free on some nodes, a row for each. Rests are in thousandths."""

    cpu: IntArray
    memory: IntArray
    whole: IntArray
    rests: IntArray

    def at(self, rows: IntArray) -> "Room":
        return Room(*(each[rows] for each in self))


class Demand:
    """A mix as arrays, for devices of one size."""

    def __init__(self, mix: Mix, gpu_memory: int, *, plain: bool) -> None:
        """`plain` keeps to the first measure."""
        self._plain = plain
        weighed = mix.weights if plain else mix.weights[:_SHAPES_WEIGHED]
        shapes, counts = [shape for shape, _ in weighed], np.array([count for _, count in weighed], np.int64)
        self._weights = counts * WHOLE_MIX // max(counts.sum(), 1)
        self._cpu, self._memory = np.array([(shape.cpu, shape.memory) for shape in shapes], np.int64).T
        asks = [(_part(shape, gpu_memory), max(shape.devices, 1)) for shape in shapes]
        groups, self._group = np.unique(np.array(asks, np.int64), axis=0, return_inverse=True)
        parts, self._devices = groups.T
        # By what is left of a device and by group: whether it has room, how many times over, and what is too small.
        rests = np.arange(THOUSANDTHS + 1)[:, None]
        self._tables = np.stack([rests >= parts, rests // parts, rests * (rests < parts)], axis=1).astype(np.int32)
        self._sizes = parts * self._devices
        sizes = self._sizes[self._group]
        self._by_cpu, self._by_memory = (
            (sizes << _RATE_BITS) // np.maximum(each, 1) for each in (self._cpu, self._memory)
        )
        self._feeds = (int(sizes @ self._weights) << _RATE_BITS) // max(int(self._cpu @ self._weights), 1)
        self._feeds = min(self._feeds, 2**36)
        self._terms = list(dict.fromkeys(shape.node_terms for shape in shapes))
        self._term = np.array([self._terms.index(shape.node_terms) for shape in shapes])

    def welcome(self, nodes: Nodes) -> Mask | None:
        """Mark, by node and shape, where its node affinity lets it go. None is everywhere."""
        if self._terms == [None]:
            return None
        masks = [np.ones(len(nodes), np.bool_) if terms is None else nodes.matching(terms) for terms in self._terms]
        return np.array(masks).T[:, self._term]

    def waste(self, room: Room, welcome: Mask | None) -> IntArray:
        if len(room.cpu) < _MANY_NODES:
            return self._waste(room, welcome)
        # Nodes that are unused, or full, mostly stand side by side.
        table = np.column_stack(room if welcome is None else (*room, welcome))
        first, back = _runs((table[1:] != table[:-1]).any(axis=1))
        return self._waste(room.at(first), None if welcome is None else welcome[first])[back]

    def _waste(self, room: Room, welcome: Mask | None) -> IntArray:
        free = room.whole * THOUSANDTHS + room.rests.sum(axis=1)
        sums = self._tables[room.rests].sum(axis=1) + room.whole[:, None, None] * self._tables[THOUSANDTHS]
        fits = (sums[:, 0] >= self._devices)[:, self._group]
        fits &= (room.cpu[:, None] >= self._cpu) & (room.memory[:, None] >= self._memory)
        if welcome is not None:
            fits &= welcome
        usable = (free[:, None] - sums[:, 2])[:, self._group]
        if self._plain:
            unusable: IntArray = (free[:, None] - usable * fits) @ self._weights
            return unusable
        by_cpu = (room.cpu[:, None] + 1) * self._by_cpu + (self._cpu == 0) * _UNBOUNDED
        fed = np.minimum(by_cpu, (room.memory[:, None] + 1) * self._by_memory + (self._memory == 0) * _UNBOUNDED)
        filled = np.minimum((sums[:, 1] // self._devices * self._sizes)[:, self._group], fed >> _RATE_BITS)
        stranded = np.maximum(free - ((room.cpu + 1) * self._feeds >> _RATE_BITS), 0)
        waste: IntArray = (3 * free + stranded) * self._weights.sum() - ((2 * usable + filled) * fits) @ self._weights
        return waste


class Options(NamedTuple):
    """Ways to place a pod: on which node, on a device with how much left, and how much waste that adds."""

    rows: IntArray
    rests: IntArray
    added: IntArray


def options(shape: Shape, nodes: Nodes, among: Mask, mix: Mix, *, plain: bool) -> list[Options]:
    """Give those of each size of device, on the marked nodes that have GPUs and room for it."""
    devices, cpu = Devices.of(nodes), np.minimum(nodes.free("cpu"), _MOST_FREE)
    memory = np.minimum(nodes.free("memory") // MIB, _MOST_FREE)
    among = among & (devices.total > 0) & (devices.whole >= 0) & (cpu >= shape.cpu) & (memory >= shape.memory)
    room = Room(cpu, memory, np.minimum(devices.whole, 1024), devices.rests // np.maximum(devices.memory, 1)[:, None])
    sizes = devices.memory if shape.gpu_memory or _goes_by_memory(mix) else np.zeros_like(cpu)
    found = []
    for size in set(sizes[among].tolist()):
        rows, rests, after = _placed(shape, _part(shape, size), room, np.flatnonzero(among & (sizes == size)))
        if len(rows):
            first, back = _runs(rows[1:] != rows[:-1])
            demand, before = _demand(mix, size, plain), rows[first]
            welcome, unplaced = demand.welcome(nodes), room.at(before)
            padded = np.zeros((len(before), after.rests.shape[1]), np.int64)
            padded[:, : unplaced.rests.shape[1]] = unplaced.rests
            both = Room(*map(np.concatenate, zip(after, unplaced._replace(rests=padded), strict=True)))
            waste = demand.waste(both, None if welcome is None else welcome[np.concatenate([rows, before])])
            found.append(Options(rows, rests, waste[: len(rows)] - waste[len(rows) :][back]))
    return found


def _placed(shape: Shape, part: int, room: Room, rows: IntArray) -> tuple[IntArray, IntArray, Room]:
    """Try each device for a share of one, and the fullest that have room for a share of several."""
    if not shape.devices or part == THOUSANDTHS:
        rows = rows[room.whole[rows] >= shape.devices]
        here, chosen = room.at(rows), np.full(len(rows), THOUSANDTHS)
        whole, rests = here.whole - shape.devices, here.rests
    else:
        shared, unused = room.rests.shape[1], np.arange(min(shape.devices, 64)) < room.whole[rows, None]
        offered = np.hstack([room.rests[rows], unused * THOUSANDTHS])
        if shape.devices == 1:
            at, column = np.nonzero(offered >= part)
            taken = column[:, None] == np.arange(offered.shape[1])
        else:
            at = np.flatnonzero((offered >= part).sum(axis=1) >= shape.devices)
            fullest = np.where(offered[at] >= part, offered[at], 2 * THOUSANDTHS).argsort(axis=1, kind="stable")
            taken = fullest.argsort(axis=1) < shape.devices
        rows, offered = rows[at], offered[at]
        here, chosen, rests = room.at(rows), (offered * taken).max(axis=1, initial=0), offered - taken * part
        rests[:, shared:] *= taken[:, shared:]
        whole = here.whole - taken[:, shared:].sum(axis=1)
    return rows, chosen, Room(here.cpu - shape.cpu, here.memory - shape.memory, whole, rests)


def _runs(differs: Mask) -> tuple[IntArray, IntArray]:
    """Told which entries differ from the one before, return where each run begins, and the run of each entry."""
    begins = np.concatenate([[True], differs])
    return begins.nonzero()[0], begins.cumsum() - 1


def _part(shape: Shape, gpu_memory: int) -> int:
    """In thousandths of a device. More than it has, for a shape that could use none."""
    if not shape.devices or (shape.gpu_memory and not gpu_memory):
        return THOUSANDTHS + 1
    part = -(-shape.gpu_memory * THOUSANDTHS // gpu_memory) if shape.gpu_memory else shape.thousandths
    return min(max(part, 1), THOUSANDTHS + 1)


@lru_cache(maxsize=4)
def _goes_by_memory(mix: Mix) -> bool:
    return any(shape.gpu_memory for shape, _ in mix.weights)


@lru_cache(maxsize=32)
def _demand(mix: Mix, gpu_memory: int, plain: bool) -> Demand:
    return Demand(mix, gpu_memory, plain=plain)
