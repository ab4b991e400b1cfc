"""Kubernetes quantities in exact arithmetic, Go durations, and times."""

import math
import re
from datetime import UTC, datetime
from fractions import Fraction
from functools import lru_cache

from moorage.core.model.gpus import THOUSANDTHS, exactly
from moorage.core.model.resources import Resources

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_DECIMAL = {letter.strip(): Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)}
_SCALES = _BINARY | _DECIMAL
_NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"
_QUANTITY = re.compile(rf"([+-]?(?:{_NUMBER}))(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE])?)")
_LONGEST = 64
_LARGEST_EXPONENT = 400

# The last second of the year 9999.
END_OF_TIME = 253402300799.0

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")


@lru_cache(maxsize=4096)
def parse_thousandths(quantity: str | float) -> int:
    """Return a quantity in thousandths, rounded up as the API server rounds it."""
    return math.ceil(parse_exactly(quantity) * 1000)


def parse_exactly(quantity: str | float) -> Fraction:
    text = str(quantity).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        raise ValueError(f"{text[:_LONGEST]!r} is not a quantity, such as 2, 500m or 4Gi")
    number, exponent, suffix = match.groups(default="")
    if exponent and abs(int(exponent)) > _LARGEST_EXPONENT:
        raise ValueError(f"{text!r} is out of range")
    scale = Fraction(10) ** int(exponent) if exponent else _SCALES[suffix]
    return Fraction(number) * scale


def parse_amount(resource: str, quantity: str | float) -> int:
    """Read a quantity as an amount of a resource, rounded up. Raise ValueError if it is none."""
    thousandths = parse_thousandths(quantity)
    if thousandths < 0:
        raise ValueError(f"{quantity} is negative")
    return thousandths if resource == "cpu" else -(-thousandths // 1000)


def parse_quota(resource: str, quantity: str | float, *, fractional: bool) -> int:
    """Read a guarantee or a limit. A `fractional` one, as of shared GPUs, is kept to thousandths and not rounded up."""
    amount = parse_amount(resource, quantity)
    return exactly(Fraction(parse_thousandths(quantity), THOUSANDTHS)) if fractional else amount


def format_amount(resource: str, amount: int) -> str:
    """Write an amount of a resource as a quantity."""
    if isinstance(amount, Fraction):
        resource, amount = "cpu", math.ceil(amount * THOUSANDTHS)
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and (resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")):
        for suffix, scale in sorted(_SCALES.items(), key=lambda item: item[1], reverse=True):
            if amount % scale == 0:
                return f"{amount // scale}{suffix}"
    return str(amount)


def quantities(resources: Resources) -> dict[str, str]:
    """Format the amounts for a manifest or a report, leaving out the count of `pods`."""
    return {name: format_amount(name, amount) for name, amount in sorted(resources.items()) if name != "pods"}


def format_seconds(seconds: float) -> str:
    """Write seconds as a duration such as 1h30m."""
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    parts = (f"{hours}h" if hours else "", f"{minutes}m" if minutes else "", f"{rest:g}s" if rest else "")
    return "".join(parts) or "0s"


@lru_cache(maxsize=256)
def timestamp(time: float, precision: str = "milliseconds") -> str:
    """Format seconds since the epoch as RFC 3339, in UTC."""
    return datetime.fromtimestamp(min(time, END_OF_TIME), UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def parse_seconds(duration: str | float) -> float:
    """Read a number of seconds, or a duration such as `1h30m`."""
    text = str(duration).strip()
    if len(text) <= _LONGEST:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if re.fullmatch(f"(?:{_DURATION_PART.pattern})+", text):
            return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    raise ValueError(f"{text[:_LONGEST]!r} is neither seconds nor a duration, such as 90, 2.5 or 1h30m")
