"""How a Slurm job is cancelled and yet kept, so that its state can be asked for later.

A script that runs is told to end from inside its pod, which then stays, with its log. The Job is first marked as
ending, so that Moorage places no further pod of it, and fails it if the script's end does not.

Any other Job gets the condition FailureTarget. The Job controller then deletes its pods and marks it Failed, even if it
is suspended, which a deadline would not do.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from moorage.core.model.job import ENDED, ENDING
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
    end: Annotated[float, msgspec.Meta(ge=0, le=2**33)] = 0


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


def announcement(job: Manifest, runs: Mapping[int, Run], message: str) -> dict[str, Any] | None:
    """Return the merge patch that marks the Job as cancelled and leaves its pods, or None if that is not needed."""
    if _has_verdict(job) or is_cancelled(job):
        return None
    return {"metadata": {"annotations": _notes(job, runs, message) | {ENDED: message, ENDING: "true"}}}


def cancellation(job: Manifest, runs: Mapping[int, Run], message: str, time: str) -> dict[str, Any] | None:
    """Return the merge patch for the Job's status subresource, or None if the job is ending already."""
    if _has_verdict(job):
        return None
    target = {"type": "FailureTarget", "status": "True", "reason": "Cancelled", "message": message}
    others = [each for each in status(job).get("conditions") or () if each["type"] != "FailureTarget"]
    return {
        "metadata": {"annotations": _notes(job, runs, message)},
        # The API server lets no Job finish without a start time, and a suspended one has none.
        "status": {
            "conditions": [*others, target | {"lastTransitionTime": time}],
            "startTime": status(job).get("startTime") or time,
        },
    }


def _has_verdict(job: Manifest) -> bool:
    return any(condition(job, kind) for kind in ("FailureTarget", "Failed", "SuccessCriteriaMet", "Complete"))


def _notes(job: Manifest, runs: Mapping[int, Run], message: str) -> dict[str, str]:
    """The snapshot is taken once, since a later one would have the indexes that cancelling has failed."""
    if is_cancelled(job):
        return {}
    failed = status(job).get("failedIndexes", "")
    choices = (msgspec.json.encode(each) for each in (Snapshot(failed, dict(runs)), Snapshot(failed)))
    snapshot = next((each for each in choices if len(each) <= _MOST_BYTES), b"{}").decode()
    return {CANCELLED: message, AT_CANCEL: snapshot}
