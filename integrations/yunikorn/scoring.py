"""YuniKorn's node sorting policies: the emptiest node, or the fullest."""

from functools import partial

import numpy as np

from moorage.core.api import MAX_SCORE, ArrayScorer, Depends, IntArray, Nodes, Pod, View
from moorage.integrations.shared.scoring import fullness
from moorage.integrations.yunikorn.keys import SCHEDULER
from moorage.integrations.yunikorn.source import Source


def scorer(source: Source) -> ArrayScorer:
    return ArrayScorer(
        partial(_score, source=source),
        reads=(),
        depends=Depends.LOAD,
        uses=source.kinds,
        when=lambda pod: pod.scheduler == SCHEDULER,
    )


def _score(pod: Pod, nodes: Nodes, view: View, source: Source) -> IntArray:
    config = source.read(view).config
    used = fullness(nodes, config.node_weights, {})
    return ((used if config.packs else 1 - used) * MAX_SCORE).round().astype(np.int64)
