"""Arithmetic, comparisons, `in` and `size`."""

import math
import operator
from collections.abc import Callable

from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import (
    CelError,
    Map,
    Quantity,
    Uint,
    Value,
    Version,
    as_int,
    as_uint,
    equal,
    no_overload,
    order,
)


def _divide(left: int, right: int) -> int:
    """Divide as Go does, towards zero."""
    if right == 0:
        raise CelError("division by zero")
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _remainder(left: int, right: int) -> int:
    if right == 0:
        raise CelError("modulus by zero")
    if (left, right) == (-(2**63), -1):
        raise CelError("integer overflow")
    return left - _divide(left, right) * right


def _divide_doubles(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _equals(left: Value, right: Value) -> bool:
    """Evaluate `==`. Kubernetes refuses to compare a quantity or a version with another type, though `!=` does."""
    if type(left) in (Quantity, Version) and type(right) not in (type(left), type(None)):
        raise no_overload("==", left, right)
    return equal(left, right)


def _checked(run: Callable[[int, int], int], check: Callable[[int], int]) -> Callable[[int, int], int]:
    return lambda left, right: check(run(left, right))


_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}

OVERLOADS = [
    *(
        Overload(name, (kind, kind), _checked(run, check))
        for name, run in (_ARITHMETIC | {"/": _divide, "%": _remainder}).items()
        for kind, check in ((int, as_int), (Uint, as_uint))
    ),
    *(Overload(name, (float, float), run) for name, run in (_ARITHMETIC | {"/": _divide_doubles}).items()),
    *(Overload("+", (kind, kind), operator.add) for kind in (str, bytes, tuple)),
    Overload("-", (int,), lambda number: as_int(-number)),
    Overload("-", (float,), operator.neg),
    Overload("!", (bool,), operator.not_),
    Overload("==", (object, object), _equals),
    Overload("!=", (object, object), lambda left, right: not equal(left, right)),
    Overload("<", (object, object), lambda left, right: order(left, right) < 0),
    Overload("<=", (object, object), lambda left, right: order(left, right) <= 0),
    Overload(">", (object, object), lambda left, right: order(left, right) > 0),
    Overload(">=", (object, object), lambda left, right: order(left, right) >= 0),
    Overload("in", (object, tuple), lambda wanted, items: any(equal(wanted, item) for item in items)),
    Overload("in", (object, Map), lambda key, entries: key in entries),
    *(Overload(name, (kind,), len) for name in ("size", ".size") for kind in (str, bytes, tuple, Map)),
]
