"""Takes Kueue's place: admits the jobs that have its queue label, and writes its Workloads and its queues' status."""

from functools import partial
from typing import Any

from moorage.core.api import (
    About,
    Converter,
    Field,
    JobKind,
    JobProjector,
    Kind,
    MetricSource,
    Mutator,
    PodJobKind,
    Projector,
    QueueForest,
    Subresource,
    System,
    TenantSource,
    Translator,
    hookimpl,
)
from moorage.integrations.kueue import app_wrapper, foreign, metrics, pods, visibility, webhook
from moorage.integrations.kueue.admission_sharing import RECORD, tenant_source
from moorage.integrations.kueue.autoscalers import AUTOSCALER_KINDS
from moorage.integrations.kueue.configuration import CONFIG_GROUP, settings_of
from moorage.integrations.kueue.keys import QUEUE_NAME
from moorage.integrations.kueue.objects import KINDS, PROVISIONING_REQUEST, QUEUE_KINDS
from moorage.integrations.kueue.queues import queues_of
from moorage.integrations.kueue.retention import expired_workload
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.status import statuses
from moorage.integrations.kueue.takeover import TAKEOVER
from moorage.integrations.kueue.terms import terms_of
from moorage.integrations.kueue.webhook import convert
from moorage.integrations.kueue.workloads import workload_of


@hookimpl
def moorage_about() -> About:
    return About(
        rank=400, settings=Settings, enabled=False, serves="kueue", config_group=CONFIG_GROUP, read_settings=settings_of
    )


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [*KINDS, *AUTOSCALER_KINDS, PROVISIONING_REQUEST]


@hookimpl
def moorage_jobs() -> list[JobKind | PodJobKind]:
    return [*pods.KINDS, app_wrapper.KIND, foreign.KIND]


@hookimpl
def moorage_systems(settings: Settings) -> list[System]:
    labels = ({"control-plane": "controller-manager"},)
    return [System(name="kueue", namespace=settings.namespace, labels=labels, takeover=TAKEOVER)]


@hookimpl
def moorage_translators(settings: Settings) -> list[Translator]:
    translate = partial(terms_of, settings=settings, readiness=settings.readiness(), exchange=settings.exchange())
    return [Translator(translate, label=QUEUE_NAME)]


@hookimpl
def moorage_fields(settings: Settings) -> list[Field]:
    return [RECORD] if settings.usage_sharing else []


@hookimpl
def moorage_tenants(settings: Settings) -> list[TenantSource]:
    return [tenant_source(settings.usage_sharing)] if settings.usage_sharing else []


@hookimpl
def moorage_queues(settings: Settings) -> list[QueueForest]:
    return [QueueForest((*QUEUE_KINDS, *AUTOSCALER_KINDS), partial(queues_of, settings=settings))]


@hookimpl
def moorage_projectors(settings: Settings) -> list[Projector | JobProjector | MetricSource | Subresource]:
    return [
        Projector(partial(statuses, settings=settings), drifts=bool(settings.usage_sharing)),
        JobProjector(partial(workload_of, settings=settings)),
        JobProjector(partial(expired_workload, settings=settings)),
        MetricSource(
            gauges=partial(metrics.gauges, settings=settings),
            count=partial(metrics.count, settings=settings),
            relabel=partial(metrics.relabel, settings=settings),
        ),
        *visibility.SUBRESOURCES,
    ]


@hookimpl
def moorage_webhooks(settings: Settings) -> list[Mutator | Converter]:
    return [*webhook.mutators(settings), *(Converter(kind, convert) for kind in KINDS)]
