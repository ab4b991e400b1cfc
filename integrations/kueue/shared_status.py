"""The parts of a Workload's status that other controllers write: the states of checks, and conditions of their own.

Moorage keeps those as they are. It only lists the checks that apply, and resets them when a reservation ends.
"""

from collections.abc import Mapping
from typing import Any

from moorage.core.api import JobInfo, Manifest, checks_for, timestamp
from moorage.integrations.kueue.assignments import WAITING_FOR_NODES
from moorage.integrations.kueue.checks import entries_of, state_of
from moorage.integrations.kueue.elastic import SCALE_UP_PENDING
from moorage.integrations.kueue.foreign import DEACTIVATION_TARGET, finished_condition, has_foreign_workload
from moorage.integrations.kueue.objects import WORKLOAD

# Kueue's controller wrote these. What it left of them is dropped, since nothing would keep that up to date.
_OWN_FIELDS = (
    "accumulatedPastExecutionTimeSeconds",
    "admission",
    "admissionChecks",
    "conditions",
    "reclaimablePods",
    "requeueState",
    "resourceRequests",
    "unhealthyNodes",
)
_OWN_CONDITIONS = (
    "Admitted",
    "DeactivationTarget",
    "Evicted",
    "Finished",
    "PodsReady",
    "Preempted",
    "QuotaReserved",
    "Requeued",
    SCALE_UP_PENDING,
    "WaitingForReplacementPods",
    WAITING_FOR_NODES,
)


def with_others(
    stored: Manifest, *, own: Manifest, info: JobInfo, active: bool, answers: Mapping[str, Manifest]
) -> dict[str, Any]:
    """Return our part of the status together with what others have in the stored one.

    `active` is the Workload's `spec.active`. A rejection stays until that is false, so that a restart cannot lose it.
    `answers` are those of the checks whose controller Moorage is.
    """
    fields, types = _left_to_its_maker(stored, info, active=active)
    status = {name: value for name, value in stored.items() if name not in _OWN_FIELDS or name in fields}
    status |= {name: value for name, value in own.items() if name not in fields and name != "conditions"}
    ours = [each for each in own.get("conditions", ()) if each["type"] not in types]
    listed = stored.get("conditions") or ()
    others = [each for each in listed if each.get("type") not in _OWN_CONDITIONS or each.get("type") in types]
    if ours or others:
        status["conditions"] = [*ours, *others]
    entries, now = entries_of(stored), timestamp(info.time, "seconds")
    has_ended = _has_ended(stored, own, info)
    for name in _names(info, entries):
        entry = entries.get(name) or {"name": name, "state": "Pending", "message": "", "lastTransitionTime": now}
        is_due = not active if entry.get("state") == "Rejected" else has_ended
        if is_due:
            entry = _reset(entry, now)
        elif name in answers and entry.get("state") not in ("Retry", "Rejected"):
            entry = _answered(entry, answers[name], now)
        status.setdefault("admissionChecks", []).append(entry)
    return status


def _left_to_its_maker(stored: Manifest, info: JobInfo, *, active: bool) -> tuple[set[str], set[str]]:
    """Name the fields and the conditions that are usually ours, and that whoever made this Workload writes."""
    # A request to deactivate it stays until that is done, so that a restart cannot lose it.
    types = {DEACTIVATION_TARGET} if active else set()
    if info.source.kind == WORKLOAD.id:
        return {"reclaimablePods"}, types | {"Finished", "PodsReady"}
    return set(), types | ({"Finished"} if has_foreign_workload(info.source) and finished_condition(stored) else set())


def _reservation_in(status: Manifest) -> object:
    """Return what tells the reservation in a status from any other, or None if it has none or has been evicted."""
    true = {each.get("type"): each for each in status.get("conditions") or () if each.get("status") == "True"}
    if not (admission := status.get("admission")) or "Evicted" in true:
        return None
    assignments = admission.get("podSetAssignments") or ()
    assigned = [[each.get(key) for key in ("name", "count", "flavors")] for each in assignments]
    return true.get("QuotaReserved", {}).get("lastTransitionTime"), admission["clusterQueue"], assigned


def _has_ended(stored: Manifest, own: Manifest, info: JobInfo) -> bool:
    """Say whether the stored states are about a reservation that the job no longer has."""
    if not entries_of(stored) or (former := _reservation_in(stored)) is None:
        return False
    if (current := _reservation_in(own)) is None:
        return True
    return former != current and bool(info.admission_status and info.admission_status.awaits_checks)


def _names(info: JobInfo, entries: Mapping[str, Any]) -> list[str]:
    """Name the checks to list. A waiting job keeps those of its last flavors, for their counts of retries."""
    record, checks = info.admission_status, info.terms.checks
    if record and record.holds_quota:
        return sorted({check.name for check in checks_for(checks, record.grants)})
    return sorted({check.name for check in checks if not check.flavors or check.name in entries})


def _answered(entry: Mapping[str, Any], answer: Manifest, now: str) -> dict[str, Any]:
    kept = {field: entry[field] for field in ("name", "retryCount", "lastTransitionTime") if field in entry}
    return {**kept, **answer, **({} if entry.get("state") == answer["state"] else {"lastTransitionTime": now})}


def _reset(entry: Mapping[str, Any], now: str) -> dict[str, Any]:
    former = state_of(entry)
    message = f"it was reset from {former.state}" + (f": {former.message[:512]}" if former.message else "")
    retries = {"Retry": former.retry_count + 1, "Pending": former.retry_count}.get(former.state)
    reset = {"name": entry["name"], "state": "Pending", "message": message, "lastTransitionTime": now}
    return {**reset, "retryCount": retries} if retries else reset
