"""Kubernetes' functions on quantities, such as `quantity("40Gi")`.

They have their own parser: the scheduler's rounds to thousandths, while a selector sees billionths, and sees through
`isInteger` how a quantity was written.
"""

import math
import re
from fractions import Fraction

from moorage.core.cel.budget import Budget, LimitError
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import CelError, Quantity, order

_QUANTITY = re.compile(r"([+-]?)([0-9]*+)(?:\.([0-9]*+))?(?:[eE]([+-]?[0-9]+)|([KMGTPE])i|([numkMGTPE]))?")
_BILLION = 10**9
_LARGEST_INT = 2**63 - 1
_LONGEST = 128
_LARGEST_EXPONENT = 400


def from_thousandths(amount: int) -> Quantity:
    """Return the quantity of a device's capacity."""
    return _quantity(amount * 10**6, written_as_integer=amount % 1000 == 0)


def _quantity(nanos: int, *, written_as_integer: bool) -> Quantity:
    return Quantity(nanos, written_as_integer and -_LARGEST_INT - 1 <= nanos // _BILLION <= _LARGEST_INT)


def _read(budget: Budget, text: str) -> Quantity | None:
    """Parse a quantity, rounding away from zero. It is an integer only if Go's parser would keep it as one."""
    budget.spend(8)
    match = _QUANTITY.fullmatch(text)
    if match is None or not text:
        return None
    sign, whole, fraction, exponent, binary, decimal = match.groups(default="")
    if len(text) > _LONGEST or abs(int(exponent or 0)) > _LARGEST_EXPONENT:
        raise LimitError(f"the quantity {text[:32]} is out of range")
    whole = whole.lstrip("0") or "0"
    scale = (3 * ("num kMGTPE".index(decimal) - 3) if decimal else int(exponent or 0)) - len(fraction)
    power = " KMGTPE".index(binary) if binary else 0
    nanos = math.ceil(int(whole + fraction) * 1024**power * Fraction(10) ** (scale + 9))
    if binary:
        nanos = min(nanos, _LARGEST_INT * _BILLION)
    most_digits = 14 - 3 * power if binary else 18
    is_integer = scale >= 0 and len(whole + fraction) <= most_digits
    return _quantity(-nanos if sign == "-" else nanos, written_as_integer=is_integer)


def _parse(budget: Budget, text: str) -> Quantity:
    quantity = _read(budget, text)
    if quantity is None:
        raise CelError(f"{text[:32]!r} is not a quantity, such as 2, 500m or 4Gi")
    return quantity


def _as_integer(quantity: Quantity) -> int:
    if not quantity.is_integer:
        raise CelError("cannot convert value to integer")
    return quantity.nanos // _BILLION


def _as_double(quantity: Quantity) -> float:
    try:
        return quantity.nanos / _BILLION
    except OverflowError:
        return math.inf if quantity.nanos > 0 else -math.inf


def _add(left: Quantity, right: Quantity | int, sign: int = 1) -> Quantity:
    if isinstance(right, int):
        right = Quantity(right * _BILLION, True)
    return _quantity(left.nanos + sign * right.nanos, written_as_integer=left.is_integer and right.is_integer)


OVERLOADS = [
    Overload("quantity", (str,), _parse, metered=True),
    Overload("isQuantity", (str,), lambda budget, text: _read(budget, text) is not None, metered=True),
    Overload("sign", (Quantity,), lambda quantity: order(quantity.nanos, 0)),
    Overload(".compareTo", (Quantity, Quantity), lambda left, right: order(left.nanos, right.nanos)),
    Overload(".isGreaterThan", (Quantity, Quantity), lambda left, right: left.nanos > right.nanos),
    Overload(".isLessThan", (Quantity, Quantity), lambda left, right: left.nanos < right.nanos),
    Overload(".isInteger", (Quantity,), lambda quantity: quantity.is_integer),
    Overload(".asInteger", (Quantity,), _as_integer),
    Overload(".asApproximateFloat", (Quantity,), _as_double),
    *(Overload(".add", (Quantity, kind), _add) for kind in (Quantity, int)),
    *(Overload(".sub", (Quantity, kind), lambda left, right: _add(left, right, -1)) for kind in (Quantity, int)),
]
