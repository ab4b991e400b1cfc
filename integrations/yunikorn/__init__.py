"""Takes YuniKorn's place: schedules its pods as applications, by the queues and rules of its ConfigMap."""

import re
from functools import partial
from typing import Any

import msgspec
import numpy as np

from moorage.core.api import (
    MAX_SCORE,
    NAMESPACE,
    WEBHOOKS,
    About,
    ArrayScorer,
    Depends,
    Identity,
    IntArray,
    Kind,
    Mutator,
    Nodes,
    Pod,
    PodJobKind,
    QueueForest,
    Sharing,
    Shield,
    System,
    View,
    Voter,
    hookimpl,
)
from moorage.integrations.shared.delegation import routing_mutators
from moorage.integrations.shared.policies import PRIORITY_CLASS, fullness
from moorage.integrations.yunikorn import applications, queues, takeover
from moorage.integrations.yunikorn.config import ConfigSource
from moorage.integrations.yunikorn.identity import CONTROLLERS, identity
from moorage.integrations.yunikorn.keys import ROUTING_LABELS, ROUTING_TIER, SCHEDULER


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """The plugin's settings.

    Attributes:
        namespace: Where YuniKorn was installed.
        trusted_users: Matches the controllers whose pods are those of whoever submitted their template.
    """

    namespace: str = "yunikorn"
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
    return [*ConfigSource(settings.namespace).kinds, WEBHOOKS, PRIORITY_CLASS]


@hookimpl
def moorage_jobs() -> list[PodJobKind]:
    return [applications.APPLICATION, applications.WITHOUT_GANGS]


@hookimpl
def moorage_systems(settings: Settings) -> list[System]:
    system = System(
        name="yunikorn",
        namespace=settings.namespace,
        labels=({"component": "yunikorn-scheduler"},),
        scheduler=SCHEDULER,
        read=partial(applications.read, source=ConfigSource(settings.namespace)),
        unscored_by=("packing",),
        takeover=takeover.TAKEOVER,
    )
    return [system]


@hookimpl
def moorage_queues(settings: Settings) -> list[QueueForest]:
    source = ConfigSource(settings.namespace)
    translate, sprout = partial(queues.declared, source=source), partial(queues.dynamic, source=source)
    return [QueueForest((*source.kinds, NAMESPACE), translate, sprout=sprout)]


@hookimpl
def moorage_sharing() -> list[Sharing]:
    return [queues.SHARING]


@hookimpl
def moorage_voters() -> list[Voter]:
    return [queues.VOTER]


@hookimpl
def moorage_scorers(settings: Settings) -> list[ArrayScorer]:
    return [_scorer(ConfigSource(settings.namespace))]


@hookimpl
def moorage_shields() -> list[Shield]:
    return [Shield(queues.safe_until)]


@hookimpl
def moorage_webhooks(settings: Settings) -> list[Mutator | Identity]:
    return [*routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER), identity(settings.trusted_users)]


def _scorer(source: ConfigSource) -> ArrayScorer:
    return ArrayScorer(
        partial(_score, source=source),
        reads=(),
        depends=Depends.LOAD,
        uses=source.kinds,
        when=lambda pod: pod.scheduler == SCHEDULER,
    )


def _score(pod: Pod, nodes: Nodes, view: View, source: ConfigSource) -> IntArray:
    """Score by the node sorting policy: the emptiest node wins, or the fullest."""
    config = source.read(view).config
    used = fullness(nodes, config.node_weights, {})
    return ((used if config.packs else 1 - used) * MAX_SCORE).round().astype(np.int64)
