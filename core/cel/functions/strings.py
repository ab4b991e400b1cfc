"""The functions on strings, other than regular expressions."""

import re

from moorage.core.cel.budget import CHARACTERS_PER_STEP, Budget
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import CelError, List, Uint, Value, no_overload, type_name

# What Go's `unicode.IsSpace` accepts. Python would also strip four control characters.
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_QUOTED = str.maketrans({plain: "\\" + letter for plain, letter in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)})
_CLAUSE = re.compile(r"(%(?:\.[0-9]*)?.?)", re.DOTALL)
_COMPARISONS_PER_STEP = 1000


def _pay_for_search(budget: Budget, text: str, part: str) -> None:
    budget.spend(len(text) * len(part) // _COMPARISONS_PER_STEP)


def _check_index(text: str, index: int) -> int:
    if not 0 <= index <= len(text):
        raise CelError(f"index out of range: {index}")
    return index


def _contains(budget: Budget, text: str, part: str) -> bool:
    _pay_for_search(budget, text, part)
    return part in text


def _index_of(budget: Budget, text: str, part: str, start: int = 0) -> int:
    _pay_for_search(budget, text, part)
    if not part:
        return start
    if start < 0:
        raise CelError(f"index out of range: {start}")
    return text.find(part, start)


def _last_index_of(budget: Budget, text: str, part: str, start: int | None = None) -> int:
    _pay_for_search(budget, text, part)
    if start is None:
        return text.rfind(part)
    if not part:
        return start
    if start < 0:
        raise CelError(f"index out of range: {start}")
    return text.rfind(part, 0, start + len(part)) if start < len(text) else -1


def _substring(text: str, start: int, end: int | None = None) -> str:
    if end is not None and start > _check_index(text, end):
        raise CelError(f"invalid substring range: start {start}, end {end}")
    return text[_check_index(text, start) : end]


def _replace(budget: Budget, text: str, old: str, new: str, most: int = -1) -> str:
    _pay_for_search(budget, text, old)
    count = text.count(old) if most < 0 else min(most, text.count(old))
    budget.spend(count * len(new) // CHARACTERS_PER_STEP)
    return text.replace(old, new, count)


def _split(budget: Budget, text: str, separator: str, most: int = -1) -> List:
    _pay_for_search(budget, text, separator)
    count = text.count(separator) + 1 if separator else len(text)
    count = count if most < 0 else min(most, count)
    budget.spend(count)
    if count == 0:
        return ()
    return tuple(text.split(separator, count - 1)) if separator else (*text[: count - 1], text[count - 1 :])


def _join(budget: Budget, items: List, separator: str = "") -> str:
    if any(type(item) is not str for item in items):
        raise no_overload("join", items)
    budget.spend(len(items) * len(separator) // CHARACTERS_PER_STEP)
    return separator.join(items)


def _format(budget: Budget, template: str, arguments: List) -> str:
    budget.spend(template.count("%"))
    parts = _CLAUSE.split(template)
    left = list(reversed(arguments))
    for place in range(1, len(parts), 2):
        if parts[place] != "%%" and not left:
            raise CelError("format has too few arguments")
        parts[place] = "%" if parts[place] == "%%" else _format_one(parts[place], left.pop())
    return "".join(parts)


def _format_one(clause: str, value: Value) -> str:
    if clause == "%s" and type(value) in (str, bool):
        return value if type(value) is str else str(value).lower()
    if clause in ("%s", "%d", "%x", "%X", "%o", "%b") and type(value) in (int, Uint):
        return format(value, clause[1].replace("s", "d"))
    raise CelError(f"unsupported function: format with {clause} of a {type_name(value)}")


OVERLOADS = [
    Overload(".startsWith", (str, str), str.startswith),
    Overload(".endsWith", (str, str), str.endswith),
    Overload(".lowerAscii", (str,), lambda text: text.encode().lower().decode()),
    Overload(".upperAscii", (str,), lambda text: text.encode().upper().decode()),
    Overload(".trim", (str,), lambda text: text.strip(_SPACES)),
    Overload(".charAt", (str, int), lambda text, index: text[_check_index(text, index) : index + 1]),
    Overload(".substring", (str, int), _substring),
    Overload(".substring", (str, int, int), _substring),
    Overload("strings.quote", (str,), lambda text: f'"{text.translate(_QUOTED)}"'),
    Overload(".contains", (str, str), _contains, metered=True),
    Overload(".indexOf", (str, str), _index_of, metered=True),
    Overload(".indexOf", (str, str, int), _index_of, metered=True),
    Overload(".lastIndexOf", (str, str), _last_index_of, metered=True),
    Overload(".lastIndexOf", (str, str, int), _last_index_of, metered=True),
    Overload(".replace", (str, str, str), _replace, metered=True),
    Overload(".replace", (str, str, str, int), _replace, metered=True),
    Overload(".split", (str, str), _split, metered=True),
    Overload(".split", (str, str, int), _split, metered=True),
    Overload(".join", (tuple,), _join, metered=True),
    Overload(".join", (tuple, str), _join, metered=True),
    Overload(".format", (str, tuple), _format, metered=True),
]
