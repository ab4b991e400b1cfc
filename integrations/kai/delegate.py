"""Prepares jobs for a real KAI, whose own grouper makes the gangs: its scheduler name, and the queue label on pods."""

from typing import Any

from moorage.core.api import About, Delegate, DelegatedJob, Mutator, hookimpl
from moorage.integrations.kai.keys import QUEUE, ROUTING_LABELS, ROUTING_TIER, SCHEDULER
from moorage.integrations.shared.delegation import LABELS, routing_mutators, set_missing


@hookimpl
def moorage_about() -> About:
    return About(rank=420, enabled=False, delegates="kai")


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    delegate = Delegate(scheduler=SCHEDULER, decorate=_decorate, prepared=((*LABELS, QUEUE),))
    return [*routing_mutators(SCHEDULER, ROUTING_LABELS, ROUTING_TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    if (job.source.kind, role) == ("RayJob.ray.io", "submitter"):
        # KAI's grouper has no subgroup for it, and would never bind it.
        pod["spec"]["schedulerName"] = "default-scheduler"
        return
    set_missing(pod, LABELS, {QUEUE: job.source.labels.get(QUEUE, "")})
