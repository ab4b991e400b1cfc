"""Starts minimums before extras, and releases a gang that stays below its minimum."""

import msgspec

from moorage.core.api import About, GangRelease, Order, hookimpl, parse_seconds


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    # None never releases.
    release_after: str | float | None = "1m"

    def __post_init__(self) -> None:
        if self.release_after is not None:
            parse_seconds(self.release_after)


@hookimpl
def moorage_about() -> About:
    return About(rank=25, settings=Settings)


@hookimpl
def moorage_orders() -> list[Order]:
    return [Order(lambda workload: workload.running)]


@hookimpl
def moorage_tactics(settings: Settings) -> list[GangRelease]:
    return [] if settings.release_after is None else [GangRelease(after=parse_seconds(settings.release_after))]
