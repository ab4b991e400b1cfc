"""What the dialects score nodes by."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from moorage.core.api import (
    Nodes,
    Resources,
)


def fullness(nodes: Nodes, weights: Mapping[str, float], more: Resources) -> NDArray[np.float64]:
    """Return the weighted mean, from 0 to 1, of how full each node would be with so much more."""
    weighted = np.zeros(len(nodes))
    for name, weight in sorted(weights.items()):
        used = nodes.requested(name) + more.get(name, 0)
        weighted += used * float(weight) / np.maximum(np.maximum(nodes.allocatable(name), used), 1)
    return weighted / (sum(weights.values()) or 1)
