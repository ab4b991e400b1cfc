"""Amounts by resource name: millicores for `cpu`, whole units for the rest. Zeros are left out.

Where pods share GPUs, an amount of those in a queue's figures may be a Fraction.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Resources = Mapping[str, int]

# A thousand of these still add up within the 64-bit integers of the node arrays.
LARGEST_AMOUNT = 2**53

K = TypeVar("K")


def add(left: Resources, right: Resources, times: int = 1) -> Resources:
    """Return `left` plus `times` times `right`, without zeros."""
    sums = dict(left)
    accrue(sums, right, times)
    return sums


def accrue(sums: dict[K, int], amounts: Mapping[K, int], times: int) -> None:
    """Add `times` the amounts to the sums in place, and drop the keys that come to 0."""
    for key, amount in amounts.items():
        if new := sums.get(key, 0) + amount * times:
            sums[key] = new
        else:
            sums.pop(key, None)


def total(amounts: Iterable[Resources]) -> Resources:
    sums: dict[str, int] = {}
    for each in amounts:
        for name, amount in each.items():
            sums[name] = sums.get(name, 0) + amount
    return sums


def larger(left: Resources, right: Resources) -> Resources:
    """Return the larger amount of each resource."""
    return {**left, **{name: amount for name, amount in right.items() if amount > left.get(name, 0)}}
