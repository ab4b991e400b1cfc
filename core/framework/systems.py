"""Dialects: how the pods, the groups and the topology of a scheduler whose place we take are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.core.framework.jobs import Lookup
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.takeover import Takeover
from moorage.core.framework.view import View
from moorage.core.model.node import Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources


@dataclass(frozen=True, kw_only=True)
class System:
    """Another scheduler whose place a plugin takes, such as Volcano.

    Attributes:
        namespace, labels: How to detect the real one. While a pod in that namespace has all of any one set of labels,
            the real one is running, and the plugin is switched off.
        scheduler: Its scheduler name, which becomes one of ours.
        read: Reads each pod with that scheduler name. It is also given the jobs that the pod descends from, the nearest
            first.
        unscored_by: The plugins whose scorers and allotters skip those pods, since this one has its own.
        gpu_classes: A DeviceClass with this in its name counts as GPUs too, in the quota of those pods.
        takeover: What `moorage migrate` needs to know. Without it, the command refuses this system.
    """

    name: str
    namespace: str
    labels: tuple[Mapping[str, str], ...]
    scheduler: str = ""
    read: Callable[[Pod, Sequence[Object[Any]], Lookup], Reading] | None = None
    unscored_by: tuple[str, ...] = ()
    gpu_classes: str = ""
    takeover: Takeover | None = None


@dataclass(frozen=True)
class NodeLabeller:
    """Gives nodes more labels, which only the planner sees, for a topology that objects of this kind describe.

    Attributes:
        prepare: Is given all those objects whenever one changes, and returns a function that gives a node's added
            labels.
    """

    kind: Kind[Any]
    prepare: Callable[[Sequence[Object[Any]]], Callable[[Node], Mapping[str, str]]]


class Booking(NamedTuple):
    """A group's request to be enqueued, such as a PodGroup's `minResources`. Its pods, if any, wait until it is.

    Attributes:
        enqueued: Its object in the cluster says that it is enqueued already.
    """

    queue: str
    resources: Resources
    priority: int = 0
    enqueued: bool = False


@dataclass(frozen=True, kw_only=True)
class BookingSource:
    """A kind of group that must be enqueued before its pods run, with the policy for that, as Volcano's enqueue action.

    Attributes:
        group: Each object stands for the workload that has its name, and this as its `Membership.kind`.
        read: Returns None for an object that needs no enqueueing and counts for nothing.
        vote: Says why these resources must wait. A bind must never lift that. It may read the queues' figures, and what
            it `uses`.
        preempts: Says whether a group's pods could evict the lower priorities of its queue.
        vote_to_preempt: A second vote for such a group. Its first argument is what those lower priorities are
            promised, or hold with preemptible pods.
        order: The queue with the lowest key is asked first.
    """

    kind: Kind[Any]
    group: str
    read: Callable[[Object[Any], Lookup], Booking | None]
    vote: Callable[[Resources, QueueInfo, View], Cause | None]
    order: Callable[[QueueInfo, View], tuple[float, ...]]
    uses: tuple[Kind[Any], ...] = ()
    preempts: Callable[[Object[Any], Lookup], bool] | None = None
    vote_to_preempt: Callable[[Resources, Resources, QueueInfo, View], Cause | None] | None = None

    def workload(self, key: str) -> str:
        """Return the key of the workload that the object with this key stands for."""
        return key.replace("/", f"/{self.group}/", 1)
