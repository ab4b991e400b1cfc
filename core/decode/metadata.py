"""The parts of Kubernetes JSON that several kinds share."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec

from moorage.core.errors import FieldError
from moorage.core.model.job import GANG_MINIMUM, UNDO
from moorage.core.model.meta import Owner
from moorage.core.model.quantity import parse_thousandths
from moorage.core.model.resources import Resources

Quantities = Mapping[str, str | int | float]

# Each holds a copy of the manifest or of parts of it, with env values and commands.
_MANIFEST_COPIES = ("kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original", UNDO)
# The gang's minimum becomes a field of the pod, so that its annotations stay the same when the watch confirms a bind.
_LEFT_OUT = frozenset((*_MANIFEST_COPIES, GANG_MINIMUM))


class Wire(msgspec.Struct, rename="camel", gc=False):
    """Kubernetes JSON. What a struct does not declare is skipped unread."""


class Metadata(Wire):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None

    def common_fields(self) -> dict[str, Any]:
        """Return the arguments of `Meta`."""
        return {
            "name": self.name,
            "namespace": self.namespace,
            "uid": self.uid,
            "labels": self.labels,
            "annotations": {key: value for key, value in self.annotations.items() if key not in _LEFT_OUT},
            "owners": self.owner_references,
            "created": self.creation_timestamp.timestamp() if self.creation_timestamp else 0.0,
            "terminating": self.deletion_timestamp is not None,
        }


class WireObject(Wire):
    """Any object, as far as its metadata."""

    metadata: Metadata


def thousandths(quantities: Quantities, field: str) -> Resources:
    """Parse quantities into thousandths. `field` is their path, for errors."""
    amounts = {}
    for name, quantity in quantities.items():
        try:
            amounts[name] = parse_thousandths(quantity)
        except ValueError as error:
            raise FieldError(f"{field}.{name}", str(error)) from None
        if amounts[name] < 0:
            raise FieldError(f"{field}.{name}", f"{quantity} is negative")
    return amounts


def whole_units(in_thousandths: Resources) -> dict[str, int]:
    """Round thousandths up to the units of `Resources`, and drop zeros."""
    return {name: amount if name == "cpu" else -(-amount // 1000) for name, amount in in_thousandths.items() if amount}
