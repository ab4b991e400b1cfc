"""What a job asks of Volcano, wherever its operator lets that be said."""

import re
from typing import Any

from moorage.core.api import FieldError, Job, Object
from moorage.integrations.jobs import ray
from moorage.integrations.shared.delegation import first_of, roles_of
from moorage.integrations.volcano.keys import (
    GROUP_NAME,
    HIGHEST_TIER,
    HIGHEST_TIER_ALLOWED,
    QUEUE_ANNOTATION,
    QUEUE_LABEL,
    TOPOLOGY_MODE,
)

_QUEUE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LONGEST_NAME = 253
KUBEFLOW_QUEUE = "spec.runPolicy.schedulingPolicy.queue"


def named_group(source: Object[Any]) -> str:
    return first_of([GROUP_NAME], source.annotations, *(role.template.annotations for role in roles_of(source)))


def asked_queue(source: Object[Any]) -> str:
    places = [
        keys for each in (source, *(r.template for r in roles_of(source))) for keys in (each.labels, each.annotations)
    ]
    queue = first_of([QUEUE_LABEL, QUEUE_ANNOTATION], *places) or str(source.extra.get(KUBEFLOW_QUEUE, ""))
    if queue and (len(queue) > _LONGEST_NAME or not _QUEUE_NAME.fullmatch(queue)):
        raise FieldError(QUEUE_LABEL, f"{queue[:64]!r} cannot be a Queue's name, which is in lower case, as team-a")
    return queue


def asked_priority_class(source: Object[Any], job: Job) -> str:
    """Volcano takes a job's priority from its group alone."""
    stated = (source.labels.get(ray.PRIORITY_CLASS), job.priority_class, *(role.priority_class for role in job.roles))
    return next(filter(None, stated), "")


def asked_topology(source: Object[Any]) -> dict[str, Any] | None:
    places = [source.labels, *(role.template.annotations for role in roles_of(source))]
    tier = first_of([HIGHEST_TIER_ALLOWED, HIGHEST_TIER], *places)
    mode = first_of([TOPOLOGY_MODE], *places) or ("hard" if first_of([HIGHEST_TIER], *places) else "")
    if not mode:
        return None
    if mode.lower() not in ("hard", "soft"):
        raise FieldError(TOPOLOGY_MODE, f"{mode[:64]!r} is neither hard nor soft")
    return {"mode": mode.lower()} | ({"highestTierAllowed": stated_number(HIGHEST_TIER_ALLOWED, tier)} if tier else {})


def stated_number(key: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise FieldError(key, f"{text[:64]!r} is not a whole number")
    return int(text)
