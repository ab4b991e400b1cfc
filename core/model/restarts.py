"""The annotations by which a Job's pods ask to be requeued, and learn how often they have been started again."""

from collections.abc import Mapping

from moorage.core.model.meta import Meta

# On a pod template: the exit code that asks for it. The Job's podFailurePolicy must ignore that code.
REQUEUE_CODE = "moorage.dev/requeue-code"
# Ours, on such a pod from its bind: how many earlier runs its index has had.
RESTARTS = "moorage.dev/restarts"
# Ours, on its Job: the same for each index that has had any, as in `0:2 7:1`; and when it last asked, in Unix seconds.
INDEX_RESTARTS = "moorage.dev/index-restarts"
QUEUED_AT = "moorage.dev/queued-at"


def number_in(text: str) -> int:
    """Read a number that a job's owner could have overwritten. Anything else is 0."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 10 else 0


def index_restarts(annotations: Mapping[str, str]) -> dict[int, int]:
    pairs = (entry.partition(":") for entry in annotations.get(INDEX_RESTARTS, "").split())
    return {number_in(index): number_in(count) for index, _, count in pairs}


def queued_at(job: Meta) -> float:
    """Return the time that gives a job its place in its queue. The annotation can only make it later."""
    return max(job.created, number_in(job.annotations[QUEUED_AT])) if QUEUED_AT in job.annotations else job.created
