"""Takes Volcano's place: schedules its pods by its PodGroups, Queues, HyperNodes and conf, and writes their status."""

from functools import partial
from typing import Any

import msgspec

from moorage.core.api import (
    About,
    ArrayScorer,
    BookingSource,
    Field,
    JobKind,
    Kind,
    Mutator,
    NodeLabeller,
    Preemption,
    Projector,
    QueueForest,
    Sharing,
    Shield,
    System,
    hookimpl,
)
from moorage.integrations.shared.delegation import routing_mutators
from moorage.integrations.shared.policies import PRIORITY_CLASS, PRIORITY_FIELDS
from moorage.integrations.volcano import groups, job, placement, queues, status, takeover
from moorage.integrations.volcano.conf import ConfSource
from moorage.integrations.volcano.keys import ROUTING_LABELS, ROUTING_TIER, SCHEDULER
from moorage.integrations.volcano.objects import HYPER_NODE, POD_GROUP, QUEUE


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """Where Volcano was installed, and the name of its scheduler's ConfigMap."""

    namespace: str = "volcano-system"
    config_map: str = "volcano-scheduler-configmap"

    @property
    def conf(self) -> ConfSource:
        return ConfSource(self.namespace, self.config_map)


@hookimpl
def moorage_about() -> About:
    return About(rank=410, settings=Settings, enabled=False, serves="volcano")


@hookimpl
def moorage_kinds(settings: Settings) -> list[Kind[Any]]:
    return [POD_GROUP, QUEUE, HYPER_NODE, PRIORITY_CLASS, settings.conf.kind]


@hookimpl
def moorage_fields() -> list[Field]:
    return PRIORITY_FIELDS


@hookimpl
def moorage_jobs() -> list[JobKind]:
    return [job.KIND]


@hookimpl
def moorage_systems(settings: Settings) -> list[System | BookingSource | NodeLabeller]:
    system = System(
        name="volcano",
        namespace=settings.namespace,
        labels=({"app": "volcano-scheduler"},),
        scheduler=SCHEDULER,
        read=partial(groups.read, source=settings.conf),
        unscored_by=("packing",),
        takeover=takeover.TAKEOVER,
    )
    return [system, groups.bookings(settings.conf), NodeLabeller(HYPER_NODE, placement.labeller)]


@hookimpl
def moorage_queues(settings: Settings) -> list[QueueForest]:
    source = settings.conf
    translate, sprout = partial(queues.declared, source=source), partial(queues.implied, source=source)
    return [QueueForest((QUEUE, source.kind), translate, sprout=sprout)]


@hookimpl
def moorage_sharing() -> list[Sharing]:
    return [queues.PROPORTION, queues.CAPACITY]


@hookimpl
def moorage_tactics() -> list[Preemption]:
    return queues.PREEMPTIONS


@hookimpl
def moorage_scorers(settings: Settings) -> list[ArrayScorer]:
    return [placement.scorer(settings.conf)]


@hookimpl
def moorage_shields() -> list[Shield]:
    return [Shield(queues.safe_until)]


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(status.statuses)]


@hookimpl
def moorage_webhooks() -> list[Mutator]:
    return routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER)
