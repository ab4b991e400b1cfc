"""Scores nodes, and picks devices, by the waste that a pod would add."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from moorage.core.api import GPU, MAX_SCORE, IntArray, Nodes, Pod, View
from moorage.plugins.gpus.devices import Devices
from moorage.plugins.gpus.fitting import seat_on
from moorage.plugins.packing.mix import ARRIVALS, Mix, Shape
from moorage.plugins.packing.waste import WHOLE_MIX, options

# A raw score has the waste that is saved above these bits, and in them a score that breaks ties.
_TIE_BITS = 14
# FGD's published scores are whole percents of a sigmoid, and one is about 40 thousandths of a GPU.
_PLAIN_STEP = 40 * WHOLE_MIX
_NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Fragmentation:
    # With a mix that is given in advance, it is plain FGD.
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
        for found in options(shape, nodes, among, mix, plain=bool(self.given)):
            np.minimum.at(added, found.rows, found.added)
        saved = np.where(added == _NOWHERE, 0, -added)
        scores: IntArray = ((saved // _PLAIN_STEP if self.given else saved) << _TIE_BITS) + ties
        return scores

    def allot(self, pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
        """It leaves a share of several devices, or one with no choice, to the plugin `gpus`."""
        shape, mix = Shape.of(pod), self.given or view.slice(ARRIVALS).mix
        if shape.devices > 1 or not (mix.weights and Devices.of(nodes).rests.any()):
            return {}
        for found in options(shape, nodes, np.ones(1, np.bool_), mix, plain=bool(self.given)):
            _, rest = min(zip(found.added.tolist(), found.rests.tolist(), strict=True))
            (node,) = nodes
            return seat_on(node, pod, first=rest)
        return {}


def normalize(raw: IntArray) -> IntArray:
    """The nodes that waste least get the upper half of the range, unless all are alike."""
    least, most = raw.item(raw.argmin()) >> _TIE_BITS, raw.item(raw.argmax()) >> _TIE_BITS
    if least == most:
        return raw - (most << _TIE_BITS)
    saved, half = raw >> _TIE_BITS, MAX_SCORE // 2
    return np.where(
        saved == most, half + (raw - (most << _TIE_BITS)) // 2, (saved - least) * (half - 1) // (most - least)
    )
