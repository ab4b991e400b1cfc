"""Conversions between types, such as `int("3")`."""

import math
import re
from decimal import Decimal

from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import NUMBERS, CelError, Type, Uint, as_int, as_uint, type_name

_INTEGER = re.compile(r"[+-]?[0-9]{1,64}")
_DOUBLE = re.compile(r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[+-]?inf(?:inity)?|nan", re.IGNORECASE | re.ASCII)
_BOOLS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


def _cannot_convert(name: str) -> CelError:
    return CelError(f"type conversion error from 'string' to '{name}'")


def _parse_int(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise _cannot_convert("int")
    return as_int(int(text))


def _parse_uint(text: str) -> Uint:
    if not _INTEGER.fullmatch(text) or text[0] in "+-":
        raise _cannot_convert("uint")
    return as_uint(int(text))


def _parse_double(text: str) -> float:
    if _NOT_FINITE.fullmatch(text) or (_DOUBLE.fullmatch(text) and math.isfinite(float(text))):
        return float(text)
    raise _cannot_convert("double")


def _parse_bool(text: str) -> bool:
    if text not in _BOOLS:
        raise _cannot_convert("bool")
    return _BOOLS[text]


def _double_to_int(number: float) -> int:
    if not -(2**63) < number < 2**63:
        raise CelError("integer overflow")
    return int(number)


def _double_to_uint(number: float) -> Uint:
    if not 0 <= number < 2**64:
        raise CelError("unsigned integer overflow")
    return Uint(number)


def _format_double(number: float) -> str:
    """Write a double as Go's `%g` does: the fewest digits that identify it, with an exponent from a million on."""
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    decimal = Decimal(repr(number).removesuffix(".0"))
    if -4 <= decimal.adjusted() < 6:
        return f"{decimal:f}"
    mantissa = f"{decimal:e}".partition("e")[0]
    return f"{mantissa.rstrip('0').rstrip('.')}e{decimal.adjusted():+03}"


def _decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise CelError("invalid UTF-8 in bytes") from None


OVERLOADS = [
    *(Overload("int", (kind,), as_int) for kind in (int, Uint)),
    Overload("int", (float,), _double_to_int),
    Overload("int", (str,), _parse_int),
    *(Overload("uint", (kind,), as_uint) for kind in (int, Uint)),
    Overload("uint", (float,), _double_to_uint),
    Overload("uint", (str,), _parse_uint),
    *(Overload("double", (kind,), float) for kind in NUMBERS),
    Overload("double", (str,), _parse_double),
    *(Overload("string", (kind,), str) for kind in (str, int, Uint)),
    Overload("string", (bool,), lambda value: str(value).lower()),
    Overload("string", (float,), _format_double),
    Overload("string", (bytes,), _decode),
    Overload("bytes", (bytes,), bytes),
    Overload("bytes", (str,), str.encode),
    Overload("bool", (bool,), bool),
    Overload("bool", (str,), _parse_bool),
    Overload("dyn", (object,), lambda value: value),
    Overload("type", (object,), lambda value: Type(type_name(value))),
]
