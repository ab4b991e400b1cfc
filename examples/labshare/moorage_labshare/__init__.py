"""Takes the place of Labshare, a made-up scheduler: runs Experiments within Labs, and writes their status.

objects.py says what is watched, translation.py what that means to Moorage, and status.py what is written back.
"""

from typing import Any

import msgspec

from moorage.core.api import About, Kind, Projector, QueueForest, System, hookimpl
from moorage_labshare import status, translation
from moorage_labshare.objects import EXPERIMENT, LAB


class Settings(msgspec.Struct, frozen=True):
    # Where Labshare was installed. While its scheduler runs there, this plugin stands aside.
    namespace: str = "labshare-system"


@hookimpl
def moorage_about() -> About:
    # Installing it changes nothing in a cluster until `moorage run --serve labshare`.
    return About(settings=Settings, enabled=False, serves="labshare")


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [LAB, EXPERIMENT]


@hookimpl
def moorage_queues() -> list[QueueForest]:
    return [QueueForest((LAB,), translation.queues)]


@hookimpl
def moorage_systems(settings: Settings) -> list[System]:
    return [
        System(
            name="labshare",
            namespace=settings.namespace,
            labels=({"app": "labshare-scheduler"},),
            scheduler="labshare",
            read=translation.reading,
        )
    ]


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(status.of_labs), Projector(status.of_experiments)]
