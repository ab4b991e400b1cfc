"""The table of all functions, and the choice among a function's overloads by the types of its arguments."""

from functools import lru_cache

from moorage.core.cel.budget import Budget
from moorage.core.cel.functions import conversions, lists, operators, optionals, patterns, quantities, strings, versions
from moorage.core.cel.functions.overload import Overload
from moorage.core.cel.values import CelError, Value, no_overload

_OVERLOADS: list[Overload] = [
    overload
    for library in (conversions, lists, operators, optionals, patterns, quantities, strings, versions)
    for overload in library.OVERLOADS
]
_BY_NAME = {name: [each for each in _OVERLOADS if each.name == name] for name in {each.name for each in _OVERLOADS}}


def require(name: str) -> None:
    """Raise CelError if there is no such function."""
    if name not in _BY_NAME:
        raise CelError(f"unsupported function: {name.lstrip('.')}")


def call(name: str, arguments: list[Value], budget: Budget) -> Value:
    """Apply a function, and pay for it."""
    budget.spend(2)
    overload = _choose(name, tuple(map(type, arguments)))
    if overload is None:
        raise no_overload(name, *arguments)
    for argument in arguments:
        budget.read(argument)
    return overload.run(budget, *arguments) if overload.metered else overload.run(*arguments)


@lru_cache(maxsize=1024)
def _choose(name: str, types: tuple[type, ...]) -> Overload | None:
    for overload in _BY_NAME[name]:
        if len(overload.types) == len(types) and all(
            wanted in (given, object) for wanted, given in zip(overload.types, types, strict=True)
        ):
            return overload
    return None
