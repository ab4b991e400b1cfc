"""Decodes nodes."""

import msgspec

from moorage.core.decode.metadata import Quantities, Wire, WireObject, thousandths, whole_units
from moorage.core.model.node import Node, Taint
from moorage.core.model.resources import LARGEST_AMOUNT


class Spec(Wire):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class Status(Wire):
    allocatable: Quantities | None = None
    capacity: Quantities = {}
    declared_features: tuple[str, ...] = ()


class WireNode(WireObject):
    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = msgspec.field(default_factory=Status)


_decode = msgspec.json.Decoder(WireNode).decode


def decode_node(raw: bytes | msgspec.Raw) -> tuple[Node, str]:
    """Return the node and its resource version."""
    wire = _decode(raw)
    if wire.status.allocatable is None:
        offered = thousandths(wire.status.capacity, "status.capacity")
    else:
        offered = thousandths(wire.status.allocatable, "status.allocatable")
    node = Node(
        **wire.metadata.common_fields(),
        # Virtual nodes advertise absurd amounts, and mean "no limit".
        allocatable={name: min(amount, LARGEST_AMOUNT) for name, amount in whole_units(offered).items()},
        taints=wire.spec.taints,
        unschedulable=wire.spec.unschedulable,
        features=wire.status.declared_features,
    )
    return node, wire.metadata.resource_version
