"""How the dialects' objects and annotations are read."""

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Loose(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Fields that it does not declare are ignored."""


def whole_number(text: Any, default: int) -> int:
    """These systems take a default for whatever is no 32-bit number."""
    try:
        return number if -(2**31) <= (number := int(str(text)[:32])) < 2**31 else default
    except ValueError:
        return default
