"""The functions on lists, and on lists taken as sets."""

from functools import cmp_to_key
from itertools import pairwise

from moorage.core.cel.budget import Budget
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import ORDERED, CelError, List, Uint, Value, as_int, as_uint, equal, no_overload, order

_BY_ORDER = cmp_to_key(order)


def sort_by(budget: Budget, keyed: list[tuple[Value, Value]]) -> List:
    """Return the items of (item, key) pairs in the order of their keys."""
    keys = tuple(key for _, key in keyed)
    if any(type(key) is not type(keys[0]) or type(key) not in ORDERED for key in keys):
        raise CelError("list elements must be comparable and have the same type")
    for _ in range(len(keys).bit_length()):
        budget.read(keys)
    return tuple(item for item, _ in sorted(keyed, key=lambda pair: _BY_ORDER(pair[1])))


def _sum(items: List) -> Value:
    total: Value = type(items[0])() if items and type(items[0]) in (Uint, float) else 0
    for item in items:
        if type(item) is not type(total):
            raise no_overload("sum", total, item)
        total = total + item if type(item) is float else (as_uint if type(item) is Uint else as_int)(total + item)
    return total


def _not_empty(items: List) -> List:
    if not items:
        raise CelError("min or max called on an empty list")
    return items


def _places(items: List, wanted: Value) -> list[int]:
    return [place for place, item in enumerate(items) if equal(item, wanted)] or [-1]


def _slice(items: List, start: int, end: int) -> List:
    if not 0 <= start <= end <= len(items):
        raise CelError(f"cannot slice({start}, {end}) a list of length {len(items)}")
    return items[start:end]


def _flatten(items: List, depth: int = 1) -> List:
    if depth < 0:
        raise CelError("level must be non-negative")
    flat: list[Value] = []
    for item in items:
        flat += _flatten(item, depth - 1) if depth and type(item) is tuple else (item,)
    return tuple(flat)


def _range(budget: Budget, count: int) -> List:
    budget.spend(max(count, 0))
    return tuple(range(count))


def _holds(budget: Budget, items: List, wanted: Value) -> bool:
    budget.read(items)
    return any(equal(item, wanted) for item in items)


def _distinct(budget: Budget, items: List) -> List:
    kept: List = ()
    for item in items:
        if not _holds(budget, kept, item):
            kept += (item,)
    return kept


def _contains(budget: Budget, whole: List, part: List) -> bool:
    return all(_holds(budget, whole, item) for item in part)


def _equivalent(budget: Budget, left: List, right: List) -> bool:
    return _contains(budget, left, right) and _contains(budget, right, left)


def _intersects(budget: Budget, left: List, right: List) -> bool:
    return any(_holds(budget, left, item) for item in right)


OVERLOADS = [
    Overload(".isSorted", (tuple,), lambda items: all(order(left, right) <= 0 for left, right in pairwise(items))),
    Overload(".sum", (tuple,), _sum),
    Overload(".min", (tuple,), lambda items: min(_not_empty(items), key=_BY_ORDER)),
    Overload(".max", (tuple,), lambda items: max(_not_empty(items), key=_BY_ORDER)),
    Overload(".indexOf", (tuple, object), lambda items, wanted: _places(items, wanted)[0]),
    Overload(".lastIndexOf", (tuple, object), lambda items, wanted: _places(items, wanted)[-1]),
    Overload(".slice", (tuple, int, int), _slice),
    Overload(".flatten", (tuple,), _flatten),
    Overload(".flatten", (tuple, int), _flatten),
    Overload(".reverse", (tuple,), lambda items: items[::-1]),
    Overload(".sort", (tuple,), lambda budget, items: sort_by(budget, [(item, item) for item in items]), metered=True),
    Overload(".distinct", (tuple,), _distinct, metered=True),
    Overload("lists.range", (int,), _range, metered=True),
    Overload("sets.contains", (tuple, tuple), _contains, metered=True),
    Overload("sets.equivalent", (tuple, tuple), _equivalent, metered=True),
    Overload("sets.intersects", (tuple, tuple), _intersects, metered=True),
]
