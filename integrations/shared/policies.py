"""Parts of policy that several dialects use: a group's priority, weighted division, and a node's fullness."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from moorage.core.api import Field, Kind, Lookup, Nodes, Resources, Share, View

PRIORITY_CLASS: Kind[None] = Kind(
    "scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False, optional=True
)
PRIORITY_FIELDS = [Field(PRIORITY_CLASS, "value"), Field(PRIORITY_CLASS, "globalDefault")]
# Above it are the system's own classes, whose use the API server can restrict for pods but not for groups.
_HIGHEST_PRIORITY = 1_000_000_000


def priority_of(name: str, lookup: Lookup | View) -> int | None:
    """Return the value of a PriorityClass, or None where there is no such class."""
    found = lookup.get(PRIORITY_CLASS, name) if name else None
    return min(int(found.extra.get("value", 0)), _HIGHEST_PRIORITY) if found else None


def default_priority(lookup: Lookup | View) -> int | None:
    classes = lookup.all(PRIORITY_CLASS) if isinstance(lookup, Lookup) else lookup.objects(PRIORITY_CLASS)
    defaults = (each for each in classes if each.extra.get("globalDefault"))
    return min((int(each.extra.get("value", 0)) for each in defaults), default=None)


def water_fill(total: int, parts: Sequence[tuple[int, int, int]]) -> list[Share]:
    """Divide a total by weight: one level rises, and each (floor, ceiling, weight) takes `level * weight` in bounds.

    A fraction of a unit may be kept, but not reclaimed.
    """
    bounds = [(floor, max(floor, ceiling), weight) for floor, ceiling, weight in parts]
    starts = ((Fraction(floor, weight), weight, -floor) for floor, _, weight in bounds)
    ends = ((Fraction(ceiling, weight), -weight, ceiling) for _, ceiling, weight in bounds)
    fixed, slope, level = sum(floor for floor, _, _ in bounds), 0, Fraction(0)
    breakpoints = sorted([*starts, *ends]) if fixed < total else []
    for level, more_slope, more_fixed in breakpoints:
        if slope > 0 and fixed + slope * level >= total:
            level = Fraction(total - fixed, slope)
            break
        fixed, slope = fixed + more_fixed, slope + more_slope
    exact = (min(max(level * weight, Fraction(floor)), Fraction(ceiling)) for floor, ceiling, weight in bounds)
    return [Share(math.floor(each), math.floor(each), math.ceil(each)) for each in exact]


def fullness(nodes: Nodes, weights: Mapping[str, float], more: Resources) -> NDArray[np.float64]:
    """Return the weighted mean, from 0 to 1, of how full each node would be with so much more."""
    weighted = np.zeros(len(nodes))
    for name, weight in sorted(weights.items()):
        used = nodes.requested(name) + more.get(name, 0)
        weighted += used * float(weight) / np.maximum(np.maximum(nodes.allocatable(name), used), 1)
    return weighted / (sum(weights.values()) or 1)
