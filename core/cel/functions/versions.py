"""Kubernetes' functions on semantic versions, such as `semver("550.54.15")`."""

import re

from moorage.core.cel.budget import Budget
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import CelError, Version

_WORDS = r"[0-9A-Za-z-]++(?:\.[0-9A-Za-z-]++)*+"
_VERSION = re.compile(rf"([0-9]++)\.([0-9]++)\.([0-9]++)(?:-({_WORDS}))?(?:\+{_WORDS})?")
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9])")


def parse_version(text: str) -> Version:
    """Read a version as semver.org defines it, or raise CelError."""
    match = _VERSION.fullmatch(text)
    if match is None:
        raise CelError(f"{text[:64]!r} is not a semantic version, such as 1.2.3")
    *numbers, prerelease = match.groups()
    words = prerelease.split(".") if prerelease else []
    return Version(tuple(map(_number, numbers)), tuple(_number(word) if word.isdigit() else word for word in words))


def _number(digits: str) -> int:
    if len(digits) > 20 or int(digits) >= 2**64 or digits != str(int(digits)):
        raise CelError(f"{digits[:32]} in a semantic version is too large or begins with 0")
    return int(digits)


def _normalized(text: str) -> str:
    """Drop a leading `v` and leading zeros, and add a missing minor and patch."""
    parts = [_LEADING_ZEROS.sub("", part) for part in text.removeprefix("v").split(".", 2)]
    parts = ["0" + part if len(part) > 1 and not part[0].isdigit() else part for part in parts]
    return ".".join([*parts, "0", "0"][:3])


def _parse(budget: Budget, text: str, normalize: bool = False) -> Version:
    budget.spend(8 + text.count("."))
    return parse_version(_normalized(text) if normalize else text)


def _is_version(budget: Budget, text: str, normalize: bool = False) -> bool:
    try:
        _parse(budget, text, normalize)
    except CelError:
        return False
    return True


def _compare(left: Version, right: Version) -> int:
    """Order two versions. A prerelease comes before its release, and within it a number before a word."""
    first, second = (
        (each.numbers, not each.prerelease, [(type(word) is str, word) for word in each.prerelease])
        for each in (left, right)
    )
    return (first > second) - (first < second)


def _part(version: Version, place: int) -> int:
    """Return a number of the version. As in Go, one that does not fit an int wraps around."""
    return (version.numbers[place] + 2**63) % 2**64 - 2**63


OVERLOADS = [
    *(Overload("semver", types, _parse, metered=True) for types in ((str,), (str, bool))),
    *(Overload("isSemver", types, _is_version, metered=True) for types in ((str,), (str, bool))),
    Overload(".major", (Version,), lambda version: _part(version, 0)),
    Overload(".minor", (Version,), lambda version: _part(version, 1)),
    Overload(".patch", (Version,), lambda version: _part(version, 2)),
    Overload(".compareTo", (Version, Version), _compare),
    Overload(".isGreaterThan", (Version, Version), lambda left, right: _compare(left, right) > 0),
    Overload(".isLessThan", (Version, Version), lambda left, right: _compare(left, right) < 0),
]
