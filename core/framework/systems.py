"""Other schedulers whose place we take: how their pods are read, and how their groups are let in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.core.framework.jobs import Lookup
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.node import Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources


@dataclass(frozen=True, kw_only=True)
class System:
    """While a pod in `namespace` has all of any of `labels`, the real one is live, and its plugin is switched off."""

    name: str
    namespace: str
    labels: tuple[Mapping[str, str], ...]
    # Its scheduler name, which becomes one of ours.
    scheduler: str = ""
    # Is given each pod with that name, and the jobs that it descends from, the nearest first.
    read: Callable[[Pod, Sequence[Object[Any]], Lookup], Reading] | None = None
    # The plugins whose scorers leave those pods to its own.
    unscored_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeLabeller:
    """Gives nodes more labels in the planner's eyes, for a topology that objects of this kind describe."""

    kind: Kind[Any]
    # Is given all those objects whenever one changes.
    prepare: Callable[[Sequence[Object[Any]]], Callable[[Node], Mapping[str, str]]]


class Booking(NamedTuple):
    """What a group says that it will need, perhaps before it has pods. Its pods wait until it is enqueued."""

    queue: str
    resources: Resources
    priority: int = 0
    # The cluster has it as enqueued already.
    enqueued: bool = False


@dataclass(frozen=True, kw_only=True)
class BookingSource:
    """Each object of the kind stands for the workload that has its name, and `group` as its kind."""

    kind: Kind[Any]
    group: str
    # None needs no enqueueing and counts for nothing.
    read: Callable[[Object[Any], Lookup], Booking | None]
    # Says why these resources must wait. A bind must never lift that. It may read the figures, and what it `uses`.
    vote: Callable[[Resources, QueueInfo, View], Cause | None]
    # The queue with the lowest key is asked first.
    order: Callable[[QueueInfo, View], tuple[float, ...]]
    uses: tuple[Kind[Any], ...] = ()

    def workload(self, key: str) -> str:
        """Return the key of the workload that the object with this key stands for."""
        return key.replace("/", f"/{self.group}/", 1)
