"""How a node looks to others while room on it is held."""

from collections.abc import Callable, Collection, Iterable
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

from moorage.core.model.node import NodeUsage
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources, add, larger, total


class Pin(NamedTuple):
    """One hold's part on one node: stand-ins for its pods, and a test for the pods that will have gone by then."""

    pods: tuple[Pod, ...]
    awaits: Callable[[Pod], bool]


def pinned(load: NodeUsage, pins: Collection[Pin]) -> NodeUsage:
    """Return a load that leaves free only what is free both now and once the holders have started."""
    nothing: Resources = {}
    surcharge = reduce(add, (_surcharge(load, [pin]) for pin in pins), nothing)
    if len(pins) > 1:
        # Several holds may count on one pod's room, and no hold may count on another's surplus.
        surcharge = larger(surcharge, _surcharge(load, pins))
    pods = sorted((*load.pods, *(pod for pin in pins for pod in pin.pods)), key=attrgetter("key"))
    return NodeUsage(tuple(pods), add(load.requested, surcharge))


def _surcharge(load: NodeUsage, pins: Collection[Pin]) -> Resources:
    going: Iterable[Pod] = (pod for pod in load.pods if any(pin.awaits(pod) for pin in pins))
    coming = total(pod.requests for pin in pins for pod in pin.pods)
    return larger({}, add(coming, total(pod.requests for pod in going), times=-1))
