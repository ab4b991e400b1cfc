"""Quota for a DeviceClass by what its devices consume, such as memory, and not by their number."""

from typing import NamedTuple

from moorage.core.model.devices import DeviceRequest


class DeviceMeter(NamedTuple):
    """One source of a device's cost.

    Attributes:
        name: A counter that the device consumes or, with `is_capacity`, a capacity of which a request takes a part.
        driver, selector: The devices that it applies to. The selector is in CEL, and may be empty.
    """

    name: str
    driver: str
    selector: str = ""
    is_capacity: bool = False


class DeviceQuery(NamedTuple):
    """All of a request that bears on what one of its devices could cost. None is any capacity at all."""

    device_class: str
    selectors: tuple[str, ...] = ()
    capacity: tuple[tuple[str, int], ...] | None = None

    @classmethod
    def of(cls, request: DeviceRequest) -> "DeviceQuery":
        return cls(request.device_class, request.selectors, request.capacity)
