"""Moves restartable pods to open room for a waiting workload, if each of them fits elsewhere."""

from typing import Annotated

import msgspec

from moorage.core.api import About, Consolidation, hookimpl


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """How many pods may be moved for one workload."""

    max_moves: Annotated[int, msgspec.Meta(ge=1)] = 16


@hookimpl
def moorage_about() -> About:
    return About(rank=320, settings=Settings, enabled=False)


@hookimpl
def moorage_tactics(settings: Settings) -> list[Consolidation]:
    return [Consolidation(most=settings.max_moves)]
