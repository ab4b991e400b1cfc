"""The base class of the model's structs, and checks for their constructors."""

from typing import Any, NoReturn

import msgspec


class Value(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    """An immutable value that may be written to the log.

    Fields are stored by name and defaults are left out. So a new field needs a default, and neither the name nor the
    default of a released field may change. Being frozen, it is in no cycle, and the collector need not visit it.
    """


class ReadOnlyDict(dict[str, Any]):
    """A dict that plugins cannot change by mistake. Unlike a mapping proxy, msgspec encodes it at full speed."""

    __slots__ = ()

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("this mapping is read-only; copy it with dict() to change it")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnlyDict, (dict(self),)


NOTHING = ReadOnlyDict()


def seal(value: Value, *fields: str) -> None:
    """For `__post_init__`: make these mappings read-only."""
    for field in fields:
        if type(mapping := getattr(value, field)) is not ReadOnlyDict:
            msgspec.structs.force_setattr(value, field, ReadOnlyDict(mapping) if mapping else NOTHING)


def require(value: Value, **types: Any) -> None:
    """For `__post_init__` of what plugins build: raise TypeError unless these fields have these types.

    msgspec's constructors check no types, and a wrong one could be written to the log and never be read back.
    """
    for field, wanted in types.items():
        if not isinstance(found := getattr(value, field), wanted):
            type_name = getattr(wanted, "__name__", wanted)
            raise TypeError(f"{type(value).__name__}.{field} must be {type_name}, not {found!r}")
