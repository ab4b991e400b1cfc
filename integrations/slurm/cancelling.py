"""How a Slurm job is cancelled and yet kept, so that its state can be asked for later.

The Job gets the condition FailureTarget. The Job controller then deletes its pods and marks it Failed, even if it is
suspended, which a deadline would not do.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from moorage.core.model.job import ENDED
from moorage.integrations.kjob.pods import Manifest, annotations, condition, status

# Annotations: who cancelled it, and a `Snapshot`.
CANCELLED = "moorage.dev/cancelled"
AT_CANCEL = "moorage.dev/slurm-at-cancel"
# All of an object's annotations must fit in 256 KiB.
_MOST_BYTES = 40_000


class Run(msgspec.Struct, frozen=True, array_like=True):
    """When and where an element was running."""

    start: Annotated[float, msgspec.Meta(ge=0, le=2**33)]
    hosts: list[str]


class Snapshot(msgspec.Struct, frozen=True):
    """What cancelling would otherwise erase, since it deletes the pods and counts them as failed.

    Attributes:
        failed: The Job's failedIndexes.
        runs: By the element's position.
    """

    failed: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,6}(-[0-9]{1,6})?(,|\Z))*\Z")] = ""
    runs: dict[int, Run] = {}


def is_cancelled(job: Manifest) -> bool:
    """Moorage itself cancels a job whose dependency cannot be met, and marks it as ended."""
    has_ended = condition(job, "FailureTarget") or condition(job, "Failed") or ENDED in annotations(job)
    return CANCELLED in annotations(job) and bool(has_ended)


def snapshot_of(job: Manifest) -> Snapshot:
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(annotations(job)[AT_CANCEL], type=Snapshot)
    return Snapshot()


def cancellation(job: Manifest, runs: Mapping[int, Run], message: str, time: str) -> dict[str, Any] | None:
    """Return the merge patch for the Job's status subresource, or None if the job is ending already."""
    if any(condition(job, kind) for kind in ("FailureTarget", "Failed", "SuccessCriteriaMet", "Complete")):
        return None
    failed = status(job).get("failedIndexes", "")
    choices = (msgspec.json.encode(each) for each in (Snapshot(failed, dict(runs)), Snapshot(failed)))
    snapshot = next((each for each in choices if len(each) <= _MOST_BYTES), b"{}").decode()
    target = {"type": "FailureTarget", "status": "True", "reason": "Cancelled", "message": message}
    others = [each for each in status(job).get("conditions") or () if each["type"] != "FailureTarget"]
    return {
        "metadata": {"annotations": {CANCELLED: message, AT_CANCEL: snapshot}},
        # The API server lets no Job finish without a start time, and a suspended one has none.
        "status": {
            "conditions": [*others, target | {"lastTransitionTime": time}],
            "startTime": status(job).get("startTime") or time,
        },
    }
