"""The functions on optional values. `or`, `orValue` and `optMap` skip operands, so they are among the macros."""

from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import ABSENT, CelError, List, Optional, Value, no_overload


def _value(optional: Optional) -> Value:
    if not optional.values:
        raise CelError("optional.none() dereference")
    return optional.values[0]


def _unwrap(items: List) -> List:
    if any(type(item) is not Optional for item in items):
        raise no_overload("unwrap", items)
    return tuple(value for item in items for value in item.values)


OVERLOADS = [
    Overload("optional.of", (object,), lambda value: Optional((value,))),
    Overload("optional.ofNonZeroValue", (object,), lambda value: Optional((value,)) if value else ABSENT),
    Overload("optional.none", (), lambda: ABSENT),
    Overload("optional.unwrap", (tuple,), _unwrap),
    Overload(".unwrapOpt", (tuple,), _unwrap),
    Overload(".hasValue", (Optional,), lambda optional: bool(optional.values)),
    Overload(".value", (Optional,), _value),
    Overload(".first", (tuple,), lambda items: Optional(items[:1])),
    Overload(".last", (tuple,), lambda items: Optional(items[-1:])),
]
