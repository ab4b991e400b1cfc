"""How much of a node's free GPU the pods to come could not use, and how much a placement adds to that.

Three measures are summed, each in thousandths of a GPU and as a mean over the mix.

1. Unusable, counted twice: all that is free if the shape cannot run there, or else the remainders that are too small.
   Alone, this is Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023). It sees only the next pod.
2. Left over if the node were filled with that shape. This sees the remainders and the lack of CPU that are to come.
3. Stranded: what is free beyond what the free CPU could feed, at the mix's own ratio of CPU to GPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from moorage.core.api import GPU, MAX_SCORE, IntArray, Mask, Nodes, Pod, View
from moorage.plugins.gpus.devices import THOUSANDTHS, Devices, pick_devices
from moorage.plugins.packing.mix import ARRIVALS, MIB, Mix, Shape

# The weights of a mix add up to about this.
WHOLE_MIX = 2**14
# More change the outcome by less than the noise, and each costs as much as any.
_SHAPES_WEIGHED = 64
_MANY_NODES = 64
_RATE_BITS = 16
_MOST_FREE, _UNBOUNDED = 2**24, 2**50


class FreeResources(NamedTuple):
    """What is free on some nodes, a row for each. What is left of shared GPUs is in thousandths."""

    cpu: IntArray
    memory: IntArray
    whole: IntArray
    remainders: IntArray

    def at(self, rows: IntArray) -> "FreeResources":
        return FreeResources(*(each[rows] for each in self))


class WasteModel:
    """A mix as arrays for devices of one size, from which the waste of many nodes is computed at once."""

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
        remainders = np.arange(THOUSANDTHS + 1)[:, None]
        tables = [remainders >= parts, remainders // parts, remainders * (remainders < parts)]
        self._tables = np.stack(tables, axis=1).astype(np.int32)
        self._sizes = parts * self._devices
        sizes = self._sizes[self._group]
        self._by_cpu = (sizes << _RATE_BITS) // np.maximum(self._cpu, 1)
        self._by_memory = (sizes << _RATE_BITS) // np.maximum(self._memory, 1)
        self._feeds = (int(sizes @ self._weights) << _RATE_BITS) // max(int(self._cpu @ self._weights), 1)
        self._feeds = min(self._feeds, 2**36)
        self._terms = list(dict.fromkeys(shape.node_terms for shape in shapes))
        self._term = np.array([self._terms.index(shape.node_terms) for shape in shapes])

    def allowed(self, nodes: Nodes) -> Mask | None:
        """Mark, by node and shape, where its node affinity lets it go. None is everywhere."""
        if self._terms == [None]:
            return None
        masks = [np.ones(len(nodes), np.bool_) if terms is None else nodes.matching(terms) for terms in self._terms]
        return np.array(masks).T[:, self._term]

    def waste(self, free: FreeResources, allowed: Mask | None) -> IntArray:
        if len(free.cpu) < _MANY_NODES:
            return self._waste(free, allowed)
        # Nodes that are unused, or full, mostly stand side by side.
        table = np.column_stack(free if allowed is None else (*free, allowed))
        first, back = _runs((table[1:] != table[:-1]).any(axis=1))
        return self._waste(free.at(first), None if allowed is None else allowed[first])[back]

    def _waste(self, free: FreeResources, allowed: Mask | None) -> IntArray:
        free_gpu = free.whole * THOUSANDTHS + free.remainders.sum(axis=1)
        sums = self._tables[free.remainders].sum(axis=1) + free.whole[:, None, None] * self._tables[THOUSANDTHS]
        fits = (sums[:, 0] >= self._devices)[:, self._group]
        fits &= (free.cpu[:, None] >= self._cpu) & (free.memory[:, None] >= self._memory)
        if allowed is not None:
            fits &= allowed
        usable = (free_gpu[:, None] - sums[:, 2])[:, self._group]
        if self._plain:
            unusable: IntArray = (free_gpu[:, None] - usable * fits) @ self._weights
            return unusable
        by_cpu = (free.cpu[:, None] + 1) * self._by_cpu + (self._cpu == 0) * _UNBOUNDED
        by_memory = (free.memory[:, None] + 1) * self._by_memory + (self._memory == 0) * _UNBOUNDED
        fed = np.minimum(by_cpu, by_memory)
        filled = np.minimum((sums[:, 1] // self._devices * self._sizes)[:, self._group], fed >> _RATE_BITS)
        stranded = np.maximum(free_gpu - ((free.cpu + 1) * self._feeds >> _RATE_BITS), 0)
        used = ((2 * usable + filled) * fits) @ self._weights
        waste: IntArray = (3 * free_gpu + stranded) * self._weights.sum() - used
        return waste


class Placements(NamedTuple):
    """Ways to place a pod: on which node, on a device with how much left, and how much waste that adds."""

    rows: IntArray
    remainders: IntArray
    added: IntArray


def placements(shape: Shape, nodes: Nodes, among: Mask, mix: Mix, *, plain: bool) -> list[Placements]:
    """List the ways to place the shape on the marked nodes, for each size of device."""
    devices, cpu = Devices.of(nodes), np.minimum(nodes.free("cpu"), _MOST_FREE)
    memory = np.minimum(nodes.free("memory") // MIB, _MOST_FREE)
    among = among & (devices.total > 0) & (devices.whole >= 0) & (cpu >= shape.cpu) & (memory >= shape.memory)
    left_of_shared = devices.remainders // np.maximum(devices.memory, 1)[:, None]
    free = FreeResources(cpu, memory, np.minimum(devices.whole, 1024), left_of_shared)
    sizes = devices.memory if shape.gpu_memory or _goes_by_memory(mix) else np.zeros_like(cpu)
    found = []
    for size in set(sizes[among].tolist()):
        rows, remainders, after = _placed(shape, _part(shape, size), free, np.flatnonzero(among & (sizes == size)))
        if len(rows):
            first, back = _runs(rows[1:] != rows[:-1])
            model, before = _waste_model(mix, size, plain), rows[first]
            allowed, unplaced = model.allowed(nodes), free.at(before)
            padded = np.zeros((len(before), after.remainders.shape[1]), np.int64)
            padded[:, : unplaced.remainders.shape[1]] = unplaced.remainders
            both = FreeResources(*map(np.concatenate, zip(after, unplaced._replace(remainders=padded), strict=True)))
            waste = model.waste(both, None if allowed is None else allowed[np.concatenate([rows, before])])
            found.append(Placements(rows, remainders, waste[: len(rows)] - waste[len(rows) :][back]))
    return found


def _placed(shape: Shape, part: int, free: FreeResources, rows: IntArray) -> tuple[IntArray, IntArray, FreeResources]:
    """Try each device for a share of one, and the fullest that have room for a share of several."""
    if not shape.devices or part == THOUSANDTHS:
        rows = rows[free.whole[rows] >= shape.devices]
        here, chosen = free.at(rows), np.full(len(rows), THOUSANDTHS)
        whole, remainders = here.whole - shape.devices, here.remainders
    else:
        shared = free.remainders.shape[1]
        unused = np.arange(min(shape.devices, 64)) < free.whole[rows, None]
        offered = np.hstack([free.remainders[rows], unused * THOUSANDTHS])
        if shape.devices == 1:
            at, column = np.nonzero(offered >= part)
            taken = column[:, None] == np.arange(offered.shape[1])
        else:
            at = np.flatnonzero((offered >= part).sum(axis=1) >= shape.devices)
            fullest = np.where(offered[at] >= part, offered[at], 2 * THOUSANDTHS).argsort(axis=1, kind="stable")
            taken = fullest.argsort(axis=1) < shape.devices
        rows, offered = rows[at], offered[at]
        here, chosen = free.at(rows), (offered * taken).max(axis=1, initial=0)
        remainders = offered - taken * part
        remainders[:, shared:] *= taken[:, shared:]
        whole = here.whole - taken[:, shared:].sum(axis=1)
    return rows, chosen, FreeResources(here.cpu - shape.cpu, here.memory - shape.memory, whole, remainders)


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
def _waste_model(mix: Mix, gpu_memory: int, plain: bool) -> WasteModel:
    return WasteModel(mix, gpu_memory, plain=plain)


# A raw score has the waste that is saved above these bits, and in them a score that breaks ties.
_TIE_BITS = 14
# FGD's published scores are whole percents of a sigmoid, and one is about 40 thousandths of a GPU.
_PLAIN_STEP = 40 * WHOLE_MIX
_NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Fragmentation:
    """The scorer and the allotter that go by the waste that a pod would add.

    Attributes:
        given: With a mix that is given in advance, it is plain FGD.
    """

    given: Mix | None = None

    def score(self, pod: Pod, nodes: Nodes, view: View, ties: IntArray) -> IntArray:
        mix = self.given or view.slice(ARRIVALS).mix
        if not mix.weights:
            return ties
        shape, among = Shape.of(pod), nodes.allocatable(GPU) > 0
        if not shape.devices and np.count_nonzero(among):
            # Most such pods are kept off GPU nodes, which spares working those out.
            among &= nodes.count_taints(lambda taint: taint.effect == "NoSchedule" and not taint.tolerated_by(pod)) == 0
        if not np.count_nonzero(among):
            return ties
        added = np.full(len(nodes), _NOWHERE)
        for found in placements(shape, nodes, among, mix, plain=bool(self.given)):
            np.minimum.at(added, found.rows, found.added)
        saved = np.where(added == _NOWHERE, 0, -added)
        scores: IntArray = ((saved // _PLAIN_STEP if self.given else saved) << _TIE_BITS) + ties
        return scores

    def allot(self, pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
        """Pick the device that wastes least. The plugin `gpus` picks for a share of several, or with no choice."""
        shape, mix = Shape.of(pod), self.given or view.slice(ARRIVALS).mix
        if shape.devices > 1 or not (mix.weights and Devices.of(nodes).remainders.any()):
            return {}
        for found in placements(shape, nodes, np.ones(1, np.bool_), mix, plain=bool(self.given)):
            _, remainder = min(zip(found.added.tolist(), found.remainders.tolist(), strict=True))
            (node,) = nodes
            return pick_devices(node, pod, first=remainder)
        return {}


def normalize(raw: IntArray) -> IntArray:
    """Give the nodes that waste least the upper half of the range, unless all are alike."""
    least, most = raw.item(raw.argmin()) >> _TIE_BITS, raw.item(raw.argmax()) >> _TIE_BITS
    ties = raw - (most << _TIE_BITS)
    if least == most:
        return ties
    saved, half = raw >> _TIE_BITS, MAX_SCORE // 2
    return np.where(saved == most, half + ties // 2, (saved - least) * (half - 1) // (most - least))
