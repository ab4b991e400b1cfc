"""Prepares jobs for a real Volcano: its scheduler name, a PodGroup that follows the job, and each pod's annotations."""

from typing import Any

from moorage.core.api import About, Delegate, DelegatedJob, Field, JobProjector, Kind, Mutator, Translator, hookimpl
from moorage.integrations.jobs import ray
from moorage.integrations.shared import routing
from moorage.integrations.shared.delegation import ANNOTATIONS, LABELS, give, roles_of, task_name
from moorage.integrations.volcano.delegate.asked import asked_queue, asked_topology, named_group
from moorage.integrations.volcano.delegate.naming import POD_GROUP
from moorage.integrations.volcano.delegate.pod_group import FIELDS, project, translate
from moorage.integrations.volcano.keys import (
    ASKING,
    GROUP_NAME,
    HIGHEST_TIER,
    QUEUE_ANNOTATION,
    QUEUE_LABEL,
    SCHEDULER,
    TASK,
    TIER,
    TOPOLOGY_MODE,
)


@hookimpl
def moorage_about() -> About:
    return About(rank=410, enabled=False, delegates="volcano")


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [field.kind for field in FIELDS]


@hookimpl
def moorage_fields() -> list[Field]:
    return FIELDS


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(translate)]


@hookimpl
def moorage_projectors() -> list[JobProjector]:
    return [JobProjector(project)]


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    delegate = Delegate(
        scheduler=SCHEDULER, decorate=_decorate, prepared=((*ANNOTATIONS, GROUP_NAME),), reads=(POD_GROUP,)
    )
    return [*routing.mutators(SCHEDULER, ASKING, TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    source = job.source
    give(pod, LABELS, {key: source.labels.get(key, "") for key in (QUEUE_LABEL, ray.PRIORITY_CLASS)})
    # What a job makes as it goes, such as Ray's pod that cleans Redis, could never make up its gang.
    if not source.terminating and (job.terms.delegate == SCHEDULER or named_group(source)):
        task = next((task_name(source, each) for each in roles_of(source) if each.name == role), "")
        give(pod, ANNOTATIONS, {GROUP_NAME: named_group(source) or job.terms.delegate_group, TASK: task})
        return
    # Volcano's controller makes a group for such a pod, from these.
    topology = asked_topology(source) or {}
    keys = {TOPOLOGY_MODE: topology.get("mode", ""), HIGHEST_TIER: str(topology.get("highestTierAllowed", ""))}
    give(pod, ANNOTATIONS, {QUEUE_ANNOTATION: asked_queue(source), **keys})
