"""How the dialects' objects, annotations and quantities are read."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from moorage.core.api import parse_amount

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Loose(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of a schema whose undeclared fields are ignored."""


def whole_number(text: Any, default: int) -> int:
    """Read a 32-bit number. These systems take the default for anything else."""
    try:
        return number if -(2**31) <= (number := int(str(text)[:32])) < 2**31 else default
    except ValueError:
        return default


Quantity = str | int | float
Quantities = Mapping[str, Quantity]

LARGEST_AMOUNT = 2**62


def amount_of(resource: str, quantity: Quantity, field: str) -> int:
    """Read a quantity, or raise ValueError that names the field."""
    try:
        return min(parse_amount(resource, quantity), LARGEST_AMOUNT)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def amounts(quantities: Quantities, field: str) -> dict[str, int]:
    return {name: amount_of(name, quantity, f"{field}.{name}") for name, quantity in quantities.items()}
