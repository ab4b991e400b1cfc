"""Keeps pods off the nodes that a Reservation has for others, unless they end before it starts."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from moorage.core.framework.rules import Depends, Filter, Refusal
from moorage.core.framework.view import View
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import NodeReservation
from moorage.core.nodes.arrays import NodeInfo
from moorage.core.planning.placement.shapes import Applied, AppliedFilter, Shape

_MOST_FILTERS = 1024


class Calendar(NamedTuple):
    """What the reservations mean to some work at one time.

    Attributes:
        barring: Those whose nodes it may not use.
        own: Those that are its queue's, and are on.
        changes_at: When either of those next changes.
    """

    barring: tuple[NodeReservation, ...] = ()
    own: tuple[NodeReservation, ...] = ()
    changes_at: float = math.inf


NO_CALENDAR = Calendar()


def calendar_for(
    reservations: Iterable[NodeReservation], queues: Collection[str], time_limit: float, now: float
) -> Calendar:
    """`queues` are the work's own and those above it. Work with no time limit would never end in time."""
    barring, own, times = list[NodeReservation](), list[NodeReservation](), [math.inf]
    for each in (each for each in reservations if now < each.end):
        is_own = any(queue in queues for queue in each.queues)
        begins = each.start if is_own else math.nextafter(each.start - time_limit, math.inf)
        times.append(begins if now < begins else each.end)
        if begins <= now:
            (own if is_own else barring).append(each)
    return Calendar(tuple(barring), tuple(own), min(times))


def reason_for(reservation: NodeReservation) -> str:
    start, end = (timestamp(time, "seconds") for time in (reservation.start, reservation.end))
    purpose = "other queues" if reservation.queues else "maintenance"
    return f"reserved for {purpose} from {start} to {end} by {reservation.name}"


class BarredShapes:
    """Adds to a shape the filter for some reservations. Equal arguments give the same shape, so caches apply."""

    def __init__(self) -> None:
        self._filters: dict[tuple[NodeReservation, ...], tuple[AppliedFilter, WeakKeyDictionary[Shape, Shape]]] = {}

    def of(self, shape: Shape, barring: tuple[NodeReservation, ...]) -> Shape:
        if barring not in self._filters:
            if len(self._filters) >= _MOST_FILTERS:
                self._filters.clear()
            self._filters[barring] = _filter_for(barring), WeakKeyDictionary()
        applied, shapes = self._filters[barring]
        if shape not in shapes:
            shapes[shape] = replace(shape, filters=(applied, *shape.filters))
        return shapes[shape]


def _filter_for(barring: Sequence[NodeReservation]) -> AppliedFilter:
    refusals = [(each, Refusal(f"node(s) were {reason_for(each)}")) for each in barring]

    def check(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
        return next((refusal for each, refusal in refusals if each.covers(info.node)), None)

    rule = Filter(check, reads=(), depends=Depends.NODE)
    return Applied("queues", rule, (rule, b""))
