"""One form of a function: the types that it takes, and its code."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.core.cel.values import Value


class Overload(NamedTuple):
    """A function for arguments of certain types, where `object` is any. A method's name begins with a dot.

    Every call pays for one pass over its arguments. A function that does more than that, or returns more than it was
    given, is `metered`: it gets the budget as its first argument, and pays for the rest before it works.
    """

    name: str
    types: tuple[type, ...]
    run: Callable[..., Value]
    metered: bool = False
