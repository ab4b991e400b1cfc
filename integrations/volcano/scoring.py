"""The plugins binpack and nodeorder, as far as they go by resources."""

from functools import partial

import numpy as np

from moorage.core.api import ArrayScorer, Depends, IntArray, Nodes, Pod, View
from moorage.integrations.shared.scoring import fullness
from moorage.integrations.volcano.keys import SCHEDULER
from moorage.integrations.volcano.source import Source

# Each plugin gives up to so many points times its weight. With this weight too, a point is what it is to our scorers.
_POINTS = 100


def scorer(source: Source) -> ArrayScorer:
    return ArrayScorer(
        partial(_score, source=source),
        reads=("requests",),
        depends=Depends.LOAD,
        uses=(source.kind,),
        when=lambda pod: pod.scheduler == SCHEDULER,
        weight=_POINTS,
    )


def _score(pod: Pod, nodes: Nodes, view: View, source: Source) -> IntArray:
    conf = source.read(view)
    cpu, memory = (fullness(nodes, {name: 1}, pod.requests) for name in ("cpu", "memory"))
    mean, weights = (cpu + memory) / 2, conf.node_order
    score = weights["leastrequested"] * (1 - mean) + weights["mostrequested"] * mean
    score += weights["balancedresource"] * (1 - abs(cpu - memory) / 2)
    if conf.binpack:
        packed = {name: weight for name, weight in conf.packed.items() if name in pod.requests}
        score += conf.binpack * fullness(nodes, packed, pod.requests)
    return (score * _POINTS).round().astype(np.int64)
