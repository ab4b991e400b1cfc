"""Holds the room that frees soonest for a starved workload. Others may use it if their time limits end first."""

from typing import Annotated

import msgspec

from moorage.core.api import About, Reservation, hookimpl, parse_seconds


class Settings(msgspec.Struct, frozen=True):
    """The fields of `Reservation`, with durations as text."""

    after: str | float = "10m"
    depth: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1
    patience: str | float = "12h"

    def __post_init__(self) -> None:
        parse_seconds(self.after)
        if parse_seconds(self.patience) < 1:
            raise ValueError("patience must be at least 1s")


@hookimpl
def moorage_about() -> About:
    return About(rank=330, settings=Settings)


@hookimpl
def moorage_tactics(settings: Settings) -> list[Reservation]:
    after, patience = parse_seconds(settings.after), parse_seconds(settings.patience)
    return [Reservation(after=after, depth=settings.depth, patience=patience)]
