"""Takes YuniKorn's place: schedules its pods as applications, by the queues and rules of its ConfigMap."""

import re
from functools import partial
from typing import Any

import msgspec

from moorage.core.api import (
    NAMESPACE,
    WEBHOOKS,
    About,
    ArrayScorer,
    Identity,
    Kind,
    Mutator,
    PodJobKind,
    QueueForest,
    Sharing,
    Shield,
    System,
    Voter,
    hookimpl,
)
from moorage.integrations.shared import routing
from moorage.integrations.shared.priorities import PRIORITY_CLASS
from moorage.integrations.yunikorn import applications, limits, queues, scoring, sharing, task_groups
from moorage.integrations.yunikorn.identity import CONTROLLERS, identity
from moorage.integrations.yunikorn.keys import ASKING, SCHEDULER, TIER
from moorage.integrations.yunikorn.source import Source


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    # Where YuniKorn was installed.
    namespace: str = "yunikorn"
    # Matches the controllers whose pods are those of whoever submitted their template.
    trusted_users: str = CONTROLLERS

    def __post_init__(self) -> None:
        try:
            re.compile(self.trusted_users)
        except re.error as error:
            raise ValueError(f"trustedUsers is no regular expression: {error}") from None


@hookimpl
def moorage_about() -> About:
    return About(rank=430, settings=Settings, enabled=False, serves="yunikorn")


@hookimpl
def moorage_kinds(settings: Settings) -> list[Kind[Any]]:
    return [*Source(settings.namespace).kinds, WEBHOOKS, PRIORITY_CLASS]


@hookimpl
def moorage_jobs() -> list[PodJobKind]:
    return [task_groups.APPLICATION, task_groups.WITHOUT_GANGS]


@hookimpl
def moorage_systems(settings: Settings) -> list[System]:
    system = System(
        name="yunikorn",
        namespace=settings.namespace,
        labels=({"component": "yunikorn-scheduler"},),
        scheduler=SCHEDULER,
        read=partial(applications.read, source=Source(settings.namespace)),
        unscored_by=("packing",),
    )
    return [system]


@hookimpl
def moorage_queues(settings: Settings) -> list[QueueForest]:
    source = Source(settings.namespace)
    translate, sprout = partial(queues.declared, source=source), partial(queues.dynamic, source=source)
    return [QueueForest((*source.kinds, NAMESPACE), translate, sprout=sprout)]


@hookimpl
def moorage_sharing() -> list[Sharing]:
    return [sharing.SHARING]


@hookimpl
def moorage_voters() -> list[Voter]:
    return [limits.VOTER]


@hookimpl
def moorage_scorers(settings: Settings) -> list[ArrayScorer]:
    return [scoring.scorer(Source(settings.namespace))]


@hookimpl
def moorage_shields() -> list[Shield]:
    return [Shield(sharing.safe_until)]


@hookimpl
def moorage_webhooks(settings: Settings) -> list[Mutator | Identity]:
    return [*routing.mutators(SCHEDULER, ASKING, TIER), identity(settings.trusted_users)]
