"""Regular expressions, in RE2's syntax as in Kubernetes.

RE2 never backtracks: a search takes at most the size of the compiled pattern times the length of the text.
Compiling can cost more than searching, so it is estimated from the pattern's text and paid for first.
"""

import re
from functools import lru_cache
from typing import Any

from moorage.core.cel.budget import MOST_STEPS, Budget
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import CelError, List

_MOST_BYTES = 256 * 1024
_TRANSITIONS_PER_STEP = 50
_REPEAT = re.compile(r"\{(?:[0-9]*,)?([0-9]{1,4}),?\}")
_UNICODE_CLASS = re.compile(r"\\[pP]")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_RANGE_BEYOND_ASCII = re.compile(r"-(?:\\|[^\x00-\x7f])")


@lru_cache(maxsize=128)
def _compile(pattern: str) -> Any:
    """Return the compiled pattern, or the reason why there is none."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _MOST_BYTES
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        return error.args[0].decode(errors="replace")


def _steps_to_compile(pattern: str) -> int:
    """Estimate the work before RE2's own limit applies: it expands repeats and Unicode classes, and folds ranges."""
    repeats = sum(map(int, _REPEAT.findall(pattern))) + pattern.count("?")
    # Neighbouring repeats of one letter are merged, and compiling that takes time by the square of their sum.
    steps = 30 + len(pattern) + repeats + repeats**2 // 400
    steps += 500 * len(_UNICODE_CLASS.findall(pattern))
    if _IGNORES_CASE.search(pattern):
        steps += 500 * len(_RANGE_BEYOND_ASCII.findall(pattern))
    return steps


def _compiled(budget: Budget, pattern: str) -> Any:
    """Return a compiled pattern. Each evaluation pays for it once, whether or not an earlier one has compiled it."""
    paid = pattern in budget.patterns
    if not paid:
        budget.spend(_steps_to_compile(pattern))
    compiled = _compile(pattern)
    if type(compiled) is str:
        budget.spend(MOST_STEPS if "too large" in compiled else 0)
        raise CelError(f"invalid regular expression: {compiled}")
    if not paid:
        budget.spend(compiled.programsize)
        budget.patterns.add(pattern)
    return compiled


def _search(budget: Budget, compiled: Any, data: bytes, start: int = 0) -> Any:
    budget.spend(8 + compiled.programsize * (len(data) - start) // _TRANSITIONS_PER_STEP)
    return compiled.search(data, start)


def _matches(budget: Budget, text: str, pattern: str) -> bool:
    return _search(budget, _compiled(budget, pattern), text.encode()) is not None


def _find_all(budget: Budget, text: str, pattern: str, most: int = -1) -> List:
    """Return the matches as Go does, which skips an empty one that touches the one before."""
    compiled, data = _compiled(budget, pattern), text.encode()
    found: list[str] = []
    start, last_end = 0, -1
    while len(found) != most and start <= len(data) and (match := _search(budget, compiled, data, start)):
        begin, end = match.span()
        within_character = begin < len(data) and data[begin] & 0xC0 == 0x80
        if end != last_end and not within_character:
            found.append(data[begin:end].decode(errors="replace"))
        start, last_end = end + (begin == end), end
    return tuple(found)


def _find(budget: Budget, text: str, pattern: str) -> str:
    return "".join(_find_all(budget, text, pattern, 1))


OVERLOADS = [
    Overload("matches", (str, str), _matches, metered=True),
    Overload(".matches", (str, str), _matches, metered=True),
    Overload(".find", (str, str), _find, metered=True),
    Overload(".findAll", (str, str), _find_all, metered=True),
    Overload(".findAll", (str, str, int), _find_all, metered=True),
]
