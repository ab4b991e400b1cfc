"""Takes KAI Scheduler's place: schedules its pods by its Queues, PodGroups and Topologies, and writes their status."""

from functools import partial
from typing import Annotated, Any

import msgspec

from moorage.core.api import (
    About,
    ArrayFilter,
    ArrayScorer,
    Conduct,
    Field,
    Filter,
    Kind,
    Mutator,
    PodKeeper,
    Precheck,
    Projector,
    QueueForest,
    Sharing,
    Shield,
    StateSlice,
    System,
    Translator,
    Voter,
    hookimpl,
    parse_seconds,
    parse_timeout,
)
from moorage.integrations.kai import groups, placement, queues, status, takeover
from moorage.integrations.kai.history import History, Memory
from moorage.integrations.kai.keys import ROUTING_LABELS, ROUTING_TIER, SCHEDULER
from moorage.integrations.kai.objects import POD_GROUP, QUEUE, TOPOLOGY
from moorage.integrations.shared.delegation import routing_mutators
from moorage.integrations.shared.policies import PRIORITY_CLASS, PRIORITY_FIELDS


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """What KAI has in its flags and its scheduler's config.

    Attributes:
        namespace: Where it was installed.
        stale_after, max_moves: Its stale gang eviction and its consolidation.
        usage_half_life, usage_weight: Its shares by past usage. With no half-life the past counts for nothing.
    """

    namespace: str = "kai-scheduler"
    stale_after: str | float | None = "1m"
    max_moves: Annotated[int, msgspec.Meta(ge=0)] = 16
    usage_half_life: str | float | None = None
    usage_weight: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1

    def __post_init__(self) -> None:
        self.conduct()
        if self.usage_half_life is not None and parse_seconds(self.usage_half_life) < 1:
            raise ValueError("usageHalfLife must be at least 1s")

    def memory(self) -> Memory | None:
        return (
            None if self.usage_half_life is None else Memory.of(parse_seconds(self.usage_half_life), self.usage_weight)
        )

    def conduct(self) -> Conduct:
        return Conduct(release_after=parse_timeout(self.stale_after), moves=self.max_moves)


@hookimpl
def moorage_about() -> About:
    return About(rank=420, settings=Settings, enabled=False, serves="kai")


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [QUEUE, POD_GROUP, TOPOLOGY, PRIORITY_CLASS]


@hookimpl
def moorage_fields() -> list[Field]:
    return PRIORITY_FIELDS


@hookimpl
def moorage_systems(settings: Settings) -> list[System]:
    system = System(
        name="kai",
        namespace=settings.namespace,
        labels=({"app": "kai-scheduler-default"}, {"app": "scheduler"}),
        scheduler=SCHEDULER,
        read=partial(groups.read, conduct=settings.conduct()),
        unscored_by=("packing",),
        takeover=takeover.TAKEOVER,
        gpu_classes="gpu",
    )
    return [system]


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(groups.job_minimum)]


@hookimpl
def moorage_queues() -> list[QueueForest]:
    return [QueueForest((QUEUE,), queues.declared)]


@hookimpl
def moorage_slices(settings: Settings) -> list[StateSlice[History]]:
    return [memory.history] if (memory := settings.memory()) else []


@hookimpl
def moorage_sharing(settings: Settings) -> list[Sharing]:
    return [queues.sharing(settings.memory())]


@hookimpl
def moorage_voters() -> list[Voter]:
    return [queues.VOTER]


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [takeover.PREPARED_SHARES]


@hookimpl
def moorage_filters() -> list[ArrayFilter | Filter]:
    return list(placement.FILTERS)


@hookimpl
def moorage_scorers() -> list[ArrayScorer]:
    return [placement.SCORER]


@hookimpl
def moorage_shields() -> list[Shield]:
    return [Shield(queues.safe_until)]


@hookimpl
def moorage_projectors() -> list[Projector | PodKeeper]:
    return [takeover.RESERVATIONS, Projector(status.statuses)]


@hookimpl
def moorage_webhooks() -> list[Mutator]:
    return routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER)
