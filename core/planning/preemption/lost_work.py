"""The work that an eviction would destroy, and how long a preemptor must have waited for that to be worth it.

Work is size times time. A pod's size is its dominant share of the cluster, so GPUs, CPUs and memory can be compared.

The longer a workload has waited, the more it may destroy. That rises in steps, at its *reviews*, which come each
time that its wait has doubled. A review is on until capacity next frees, and only then does the workload look for
victims. So on a quiet cluster it is always on, and on a busy one a long wait costs few searches.
"""

import math
import sys
from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# So much of each victim's work counts for nothing, since a run's first minutes go on starting up.
_FREE_SECONDS = 300.0
# That holds for victims of up to so many times the preemptor's size, or small pods could keep restarting a gang.
_MOST_FREE_SIZES = 8
# A workload that has only just come may destroy as much work as it would do itself in this time.
_AT_ONCE_SECONDS = 120.0
# It may destroy as much again as it would have done in this part of its wait, and all that doubles every so often.
_PART_OF_WAIT = 0.5
_DOUBLING_SECONDS = 4 * 3600.0

# The waits at which the reviews come. After the last, of about three weeks, any eviction is worth it.
_REVIEWS = [0.0, *(30.0 * 2**step for step in range(17))]
_REVIEW_ARRAY = np.array([*_REVIEWS, math.inf])
# What frees so soon after a review's start does not end it, since a controller's timer is never quite punctual.
# It grows with the wait, so that a controller that is always late only puts the eviction off.
_LATENESS = [max(2.0, waited / 256) for waited in _REVIEWS]
_ENDS = np.array(_REVIEWS) + _LATENESS


class Progress(NamedTuple):
    """What one running pod has done and not saved.

    Attributes:
        since: Its start or, if that is later, its last checkpoint.
        most: The interval of its checkpoints, or infinity.
    """

    size: float
    since: float
    most: float

    def lost_at(self, time: float) -> float:
        return self.size * min(max(time - self.since, 0.0), self.most)

    def weighed_at(self, time: float) -> float:
        """Return the least part of the loss that a preemptor must have waited for."""
        return max(self.lost_at(time) - self.size * _FREE_SECONDS, 0.0)


class Review(NamedTuple):
    """A waiting workload's latest review. `since` is when it began to wait, in whole seconds."""

    since: float
    step: int

    @classmethod
    def at(cls, since: float, now: float) -> "Review":
        return cls(since, max(bisect(_REVIEWS, math.floor(now) - since) - 1, 0))

    @property
    def time(self) -> float:
        return self.since + _REVIEWS[self.step] if self.step < len(_REVIEWS) else math.inf

    @property
    def next(self) -> "Review":
        return Review(self.since, self.step + 1)

    def is_on(self, last_freed_at: float) -> bool:
        return last_freed_at <= self.since + float(_ENDS[self.step]) or self.next.time == math.inf

    @property
    def seconds_justified(self) -> float:
        """The workload may destroy as much work as it would do itself in so many seconds."""
        if self.next.time == math.inf:
            return sys.float_info.max
        waited = _REVIEWS[self.step]
        return float((_AT_ONCE_SECONDS + _PART_OF_WAIT * waited) * 2 ** (waited / _DOUBLING_SECONDS))

    def allowance(self, victims: Sequence[Progress], size: float, time: float) -> float:
        """Return how much of the victims' work a workload of this size may destroy, their first minutes included."""
        free = sum(each.lost_at(time) - each.weighed_at(time) for each in victims)
        return size * self.seconds_justified + min(free, size * _MOST_FREE_SIZES * _FREE_SECONDS)

    def first_to_justify(self, victims: Sequence[Progress], size: float, now: float) -> "Review":
        """Return this review or a later one: the first at which a workload of this size may destroy that work."""
        review, time = self, now
        while sum(each.lost_at(time) for each in victims) > review.allowance(victims, size, time):
            review = review.next
            time = review.time
        return review


def reviews_at(since: NDArray[Any], now: float, last_freed_at: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return `Review.is_on` and the time of the next review for many workloads at once."""
    steps = (np.searchsorted(_REVIEW_ARRAY, math.floor(now) - since, side="right") - 1).clip(0)
    upcoming = since + _REVIEW_ARRAY[steps + 1]
    return (last_freed_at <= since + _ENDS[steps]) | (upcoming == math.inf), upcoming
