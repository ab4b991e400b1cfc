"""Nodes, and the pods that occupy them."""

from bisect import bisect_left
from operator import attrgetter
from typing import ClassVar, Literal

from msgspec.structs import replace

from moorage.core.model.base import NOTHING, Value, seal
from moorage.core.model.devices import NodeDevices
from moorage.core.model.meta import Meta
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources, add

_by_key = attrgetter("key")
_DOWN = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


class Taint(Value, frozen=True):
    """An entry of a node's `spec.taints`."""

    key: str
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
    value: str = ""

    def tolerated_by(self, pod: Pod) -> bool:
        return any(
            toleration.effect in ("", self.effect)
            and toleration.key in ("", self.key)
            and (
                toleration.operator == "Exists"
                or (toleration.operator in ("", "Equal") and toleration.value == self.value)
            )
            for toleration in pod.tolerations
        )


class Node(Meta, frozen=True, kw_only=True, tag="Node"):
    """What scheduling needs to know of a node."""

    kind: ClassVar[str] = "Node"

    allocatable: Resources = NOTHING
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    # Its `status.declaredFeatures`.
    features: tuple[str, ...] = ()
    # Set by the fold, if a DRA driver publishes devices on it.
    devices: NodeDevices | None = None

    def __post_init__(self) -> None:
        seal(self, "labels", "annotations", "extra", "allocatable")

    def as_observed(self) -> "Node":
        """Return the node without what DRA adds to it."""
        if self.devices is None:
            return self
        return replace(self, allocatable=add(self.allocatable, self.devices.offers, -1), devices=None)

    @property
    def is_down(self) -> bool:
        """Whether the node controller has tainted it as unreachable or not ready, so that its pods cannot end."""
        return any(taint.key in _DOWN for taint in self.taints)


class NodeUsage(Value, frozen=True):
    """The pods that occupy one node, in key order, and their summed requests."""

    pods: tuple[Pod, ...] = ()
    requested: Resources = NOTHING

    def __post_init__(self) -> None:
        seal(self, "requested")

    def with_pod(self, pod: Pod) -> "NodeUsage":
        at = bisect_left(self.pods, pod.key, key=_by_key)
        return NodeUsage((*self.pods[:at], pod, *self.pods[at:]), add(self.requested, pod.requests))

    def without_pod(self, pod: Pod) -> "NodeUsage":
        at = bisect_left(self.pods, pod.key, key=_by_key)
        return NodeUsage(self.pods[:at] + self.pods[at + 1 :], add(self.requested, pod.requests, times=-1))


NO_USAGE = NodeUsage()
