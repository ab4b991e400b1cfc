"""Prepares jobs for a real KAI, whose own grouper makes the gangs: its scheduler name, and the queue label on pods."""

from typing import Any

from moorage.core.api import About, Delegate, DelegatedJob, Mutator, hookimpl
from moorage.integrations.kai.keys import ASKING, QUEUE, SCHEDULER, TIER
from moorage.integrations.shared import routing
from moorage.integrations.shared.delegation import LABELS, give


@hookimpl
def moorage_about() -> About:
    return About(rank=420, enabled=False, delegates="kai")


@hookimpl
def moorage_webhooks() -> list[Mutator | Delegate]:
    delegate = Delegate(scheduler=SCHEDULER, decorate=_decorate, prepared=((*LABELS, QUEUE),))
    return [*routing.mutators(SCHEDULER, ASKING, TIER), delegate]


def _decorate(pod: dict[str, Any], role: str, job: DelegatedJob) -> None:
    if (job.source.kind, role) == ("RayJob.ray.io", "submitter"):
        # KAI's grouper has no subgroup for it, and would never bind it.
        pod["spec"]["schedulerName"] = "default-scheduler"
        return
    give(pod, LABELS, {QUEUE: job.source.labels.get(QUEUE, "")})
