"""Gives a job's pods a grace period that is long enough for its `--signal`."""

from collections.abc import Callable
from typing import Any

from moorage.integrations.slurm.request import Alarm

_USUAL_SECONDS = 30
# The default of a Queue's maxGracePeriod. A pod that asks for more may be cut short without notice.
_MOST_SECONDS = 600
# `slurm_last_seconds` in pod/entrypoint.sh: what is left for SIGTERM.
_LAST_SECONDS = 3


def provide(pod: dict[str, Any], alarm: Alarm | None, note: Callable[[str], None]) -> list[dict[str, str]]:
    """Lengthen the pod's grace period unless it states one, and return the entrypoint's variables for it."""
    after_sigterm = grace = pod.get("terminationGracePeriodSeconds", _USUAL_SECONDS)
    if alarm and (needed := alarm.seconds_before + _LAST_SECONDS) > grace:
        grace = pod.setdefault("terminationGracePeriodSeconds", min(needed, _MOST_SECONDS))
        if grace < needed:
            notice = max(grace - _LAST_SECONDS, 1)
            note(f"--signal: before a preemption it comes only {notice} s ahead, as the grace period is {grace} s")
    return [
        # When the pod is told to end, --signal and then SIGTERM must both come within it.
        {"name": "SLURM_AGENT_GRACE", "value": str(grace)},
        # The time that was added for --signal must not let a job overstay its limit, or a cancellation.
        {"name": "SLURM_AGENT_KILL_WAIT", "value": str(after_sigterm)},
    ]
