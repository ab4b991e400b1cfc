"""Amounts of resources, between the dialects' quantities and our accounts."""

from collections.abc import Mapping

from moorage.core.api import CLUSTER, Account, Amounts, Resources, format_amount, parse_amount

Quantity = str | int | float
Quantities = Mapping[str, Quantity]

LARGEST_AMOUNT = 2**62


def amount_of(resource: str, quantity: Quantity, field: str) -> int:
    """Raise ValueError, naming the field."""
    try:
        return min(parse_amount(resource, quantity), LARGEST_AMOUNT)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def amounts(quantities: Quantities, field: str) -> dict[str, int]:
    return {name: amount_of(name, quantity, f"{field}.{name}") for name, quantity in quantities.items()}


def in_cluster(resources: Resources) -> dict[Account, int]:
    return {(CLUSTER, name): amount for name, amount in resources.items()}


def of_cluster(figures: Amounts) -> dict[str, int]:
    return {name: amount for (pool, name), amount in figures.items() if pool == CLUSTER}


def quantities(resources: Resources) -> dict[str, str]:
    """The schedulers count pods for themselves."""
    return {name: format_amount(name, amount) for name, amount in sorted(resources.items()) if name != "pods"}
