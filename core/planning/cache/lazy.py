"""A `cached_property` for objects that are made for each scheduling cycle."""

from functools import cached_property
from typing import Any, Self, TypeVar, overload

T = TypeVar("T", covariant=True)


class lazy(cached_property[T]):  # noqa: N801 - a decorator, like cached_property
    """It takes no lock. Before Python 3.12, `cached_property` takes one on each first use, which is slow."""

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type[Any] | None = None) -> Any:
        if instance is None:
            return self
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value
