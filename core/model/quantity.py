"""Kubernetes quantities and Go durations, in exact arithmetic."""

import math
import re
from fractions import Fraction
from functools import lru_cache

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_DECIMAL = {letter.strip(): Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)}
_SCALES = _BINARY | _DECIMAL
_NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"
_QUANTITY = re.compile(rf"([+-]?(?:{_NUMBER}))(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE])?)")
_LONGEST = 64
_LARGEST_EXPONENT = 400

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")


@lru_cache(maxsize=4096)
def parse_thousandths(quantity: str | float) -> int:
    """Return a quantity in thousandths, rounded up as the API server rounds it."""
    text = str(quantity).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        raise ValueError(f"{text[:_LONGEST]!r} is not a quantity, such as 2, 500m or 4Gi")
    number, exponent, suffix = match.groups(default="")
    if exponent and abs(int(exponent)) > _LARGEST_EXPONENT:
        raise ValueError(f"{text!r} is out of range")
    scale = Fraction(10) ** int(exponent) if exponent else _SCALES[suffix]
    return math.ceil(Fraction(number) * scale * 1000)


def format_amount(resource: str, amount: int) -> str:
    """Write an amount of a resource as a quantity."""
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and (resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")):
        for suffix, scale in sorted(_SCALES.items(), key=lambda item: item[1], reverse=True):
            if amount % scale == 0:
                return f"{amount // scale}{suffix}"
    return str(amount)


def parse_seconds(duration: str | float) -> float:
    """Read a number of seconds, or a duration such as `1h30m`."""
    text = str(duration).strip()
    if len(text) <= _LONGEST:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if re.fullmatch(f"(?:{_DURATION_PART.pattern})+", text):
            return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    raise ValueError(f"{text[:_LONGEST]!r} is neither seconds nor a duration, such as 90, 2.5 or 1h30m")
