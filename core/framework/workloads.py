"""From pods to workloads, and the order of those."""

from collections.abc import Callable
from dataclasses import dataclass

from moorage.core.framework.jobs import Lookup
from moorage.core.model.pod import Pod
from moorage.core.model.scheduling_group import SchedulingGroup
from moorage.core.model.workload import Membership, Workload


@dataclass(frozen=True)
class Grouper:
    """Gathers pods into workloads: `group` returns a pod's `Membership`, or None to leave it to the next grouper."""

    group: Callable[[Pod], Membership | None]


@dataclass(frozen=True)
class GroupReader:
    """Looks up the group that a pod of ours names in its `scheduling_group`. Only the first reader is asked."""

    read: Callable[[Pod, Lookup], SchedulingGroup]


@dataclass(frozen=True)
class Annotator:
    """Fills in a pod's `Membership` with its queue, time limit and the like. It writes no annotation.

    With a `key`, it is asked only about the pods that have such a label or annotation.
    """

    annotate: Callable[[Pod, Membership], Membership]
    key: str = ""


@dataclass(frozen=True)
class Order:
    """A sort key for the workloads of one queue. Those with a lower key are tried first."""

    key: Callable[[Workload], float]
