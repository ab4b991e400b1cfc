"""Starts minimums before extras, and releases a gang that stays below its minimum."""

import math

import msgspec

from moorage.core.api import About, GangRelease, Order, hookimpl, parse_timeout


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """How long a gang may stay below its minimum."""

    release_after: str | float | None = "1m"

    def __post_init__(self) -> None:
        parse_timeout(self.release_after)


@hookimpl
def moorage_about() -> About:
    return About(rank=25, settings=Settings)


@hookimpl
def moorage_orders() -> list[Order]:
    return [Order(lambda workload: workload.running)]


@hookimpl
def moorage_tactics(settings: Settings) -> list[GangRelease]:
    after = parse_timeout(settings.release_after)
    return [] if math.isinf(after) else [GangRelease(after=after)]
