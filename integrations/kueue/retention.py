"""Deletes the Workload of a finished job once `objectRetentionPolicies` no longer keeps it. The job stays."""

import msgspec

from moorage.core.api import Companion, JobInfo, Lookup, Phase
from moorage.integrations.kueue.objects import WORKLOAD, Condition
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.terms import find_workload, is_own


def expired_workload(info: JobInfo, lookup: Lookup, settings: Settings) -> Companion | None:
    """The time counts from the Workload's condition `Finished`, so a restart does not begin it anew."""
    if (kept_for := settings.kept_after_finish) is None or info.phase is not Phase.FINISHED:
        return None
    found = find_workload(info.source, lookup)
    if not (found and found.body and is_own(found, info.source)) or found.terminating:
        return None
    for each in msgspec.convert(found.body.status.get("conditions", ()), tuple[Condition, ...]):
        if (each.type, each.status) == ("Finished", "True"):
            due = each.last_transition_time.timestamp() + kept_for
            return Companion(kind=WORKLOAD, name=found.name, exists=True, delete=True, stamp=found.uid, not_before=due)
    return None
