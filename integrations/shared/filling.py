"""Divides a resource by weight, between a floor and a ceiling for each."""

import math
from collections.abc import Sequence
from fractions import Fraction

from moorage.core.api import Share


def fill(total: int, parts: Sequence[tuple[int, int, int]]) -> list[Share]:
    """Raise one level for all, each (floor, ceiling, weight) taking `level * weight` within its bounds.

    A fraction of a unit may be kept, but not reclaimed.
    """
    bounds = [(floor, max(floor, ceiling), weight) for floor, ceiling, weight in parts]
    starts = ((Fraction(floor, weight), weight, -floor) for floor, _, weight in bounds)
    ends = ((Fraction(ceiling, weight), -weight, ceiling) for _, ceiling, weight in bounds)
    fixed, slope, level = sum(floor for floor, _, _ in bounds), 0, Fraction(0)
    for level, more_slope, more_fixed in sorted([*starts, *ends]) if fixed < total else ():
        if slope > 0 and fixed + slope * level >= total:
            level = Fraction(total - fixed, slope)
            break
        fixed, slope = fixed + more_fixed, slope + more_slope
    exact = (min(max(level * weight, Fraction(floor)), Fraction(ceiling)) for floor, ceiling, weight in bounds)
    return [Share(math.floor(each), math.floor(each), math.ceil(each)) for each in exact]
