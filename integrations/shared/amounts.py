"""Reads the quantities in the dialects' objects."""

from collections.abc import Mapping

from moorage.core.api import parse_amount

Quantity = str | int | float
Quantities = Mapping[str, Quantity]

MIG_PREFIX = "nvidia.com/mig-"
LARGEST_AMOUNT = 2**62


def amount_of(resource: str, quantity: Quantity, field: str) -> int:
    """Raise ValueError, naming the field."""
    try:
        return min(parse_amount(resource, quantity), LARGEST_AMOUNT)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def amounts(quantities: Quantities, field: str) -> dict[str, int]:
    return {name: amount_of(name, quantity, f"{field}.{name}") for name, quantity in quantities.items()}
