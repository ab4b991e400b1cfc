"""Which admission checks a ClusterQueue has, and what their states in a Workload mean for its job."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from moorage.core.api import (
    AdmissionStatus,
    Cause,
    Check,
    CheckVerdict,
    Flavor,
    Grant,
    Job,
    Lookup,
    ResourceGroup,
    Terms,
    Toleration,
    checks_for,
    grants_digest,
)
from moorage.integrations.kueue.keys import GROUP, ours, theirs
from moorage.integrations.kueue.objects import (
    ADMISSION_CHECK,
    CLUSTER_QUEUE,
    PROVISIONING_CONFIG,
    AdmissionCheckSpec,
    ClusterQueueSpec,
    InactiveError,
    InactiveReason,
    Workload,
    spec_of,
)
from moorage.integrations.kueue.provisioning_config import config_of, is_provisioning
from moorage.integrations.shared.schema import Loose

DEACTIVATED = "Deactivated"
_MULTIKUEUE = f"{GROUP}/multikueue"


class _PodSetUpdate(Loose, frozen=True):
    name: str
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    node_selector: Mapping[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class CheckState(Loose, frozen=True):
    """An entry of a Workload's `status.admissionChecks`."""

    state: Literal["Pending", "Ready", "Retry", "Rejected"] = "Pending"
    message: str = ""
    last_transition_time: datetime | None = None
    requeue_after_seconds: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    retry_count: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    pod_set_updates: tuple[_PodSetUpdate, ...] = ()


def entries_of(status: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the entries of a Workload's `status.admissionChecks` by name, as they are."""
    listed = found if isinstance(found := status.get("admissionChecks"), list) else []
    return {each["name"]: each for each in listed if isinstance(each, dict) and isinstance(each.get("name"), str)}


def state_of(entry: Mapping[str, Any] | None) -> CheckState:
    """Read an entry. One that is missing or makes no sense is pending, which neither starts a job nor stops it."""
    try:
        return msgspec.convert(entry or {}, CheckState)
    except msgspec.ValidationError as error:
        return CheckState(message=f"its state cannot be read: {error}")


def checks_of(spec: ClusterQueueSpec, lookup: Lookup) -> tuple[Check, ...]:
    flavors = {flavor.name for group in spec.resource_groups for flavor in group.flavors}
    return tuple(
        _check(rule.name, lookup, () if flavors <= {*rule.on_flavors} else tuple(map(ours, rule.on_flavors)))
        for rule in spec.admission_checks_strategy.admission_checks
    )


def _check(name: str, lookup: Lookup, flavors: tuple[str, ...] = ()) -> Check:
    return Check(name=name, flavors=flavors, brings_nodes=is_provisioning(lookup.get(ADMISSION_CHECK, name)))


def with_provisioning(group: ResourceGroup, checks: Sequence[Check]) -> ResourceGroup:
    """Have quota alone decide in the flavors whose nodes a check asks for."""
    provisioned = {
        name
        for check in checks
        if check.brings_nodes
        for name in check.flavors or [each.name for each in group.flavors]
    }
    flavors = (dataclasses.replace(each, scalable=True) if each.name in provisioned else each for each in group.flavors)
    return dataclasses.replace(group, flavors=tuple(flavors))


def require_active(check: Check, lookup: Lookup) -> None:
    """Raise ValueError unless the check exists and its controller is ready for work."""
    title = f"AdmissionCheck {check.name}"
    if (found := lookup.get(ADMISSION_CHECK, check.name)) is None:
        raise InactiveError(InactiveReason.CHECK_NOT_FOUND, f"there is no {title}")
    controller = spec_of(found, AdmissionCheckSpec).controller_name
    if controller == _MULTIKUEUE:
        raise InactiveError(InactiveReason.NOT_SUPPORTED, f"{title}: being a MultiKueue manager is not supported")
    if is_provisioning(found):
        try:
            config_of(found, partial(lookup.get, PROVISIONING_CONFIG))
        except ValueError as error:
            raise InactiveError(InactiveReason.CHECK_INACTIVE, f"{title} is not active: {error}") from None
        return
    conditions = found.body.status.conditions if found.body else ()
    active = next((each for each in conditions if each.type == "Active"), None)
    if not (active and active.status == "True"):
        why = active.message if active else f"its controller {controller} has not said that it is"
        raise InactiveError(InactiveReason.CHECK_INACTIVE, f"{title} is not active: {why}")


def with_checks(terms: Terms, job: Job, workload: Workload | None, lookup: Lookup) -> Terms:
    """Add the checks of the job's queue, and their verdict on the reservation in `terms.recorded`."""
    entries, recorded = entries_of(workload.status) if workload else {}, terms.recorded
    checks = _checks_of_queue(theirs(terms.queue), entries, lookup)
    # With no checks left, a job that waited for some still needs a verdict.
    if not (checks or entries or (recorded and recorded.awaits_checks)):
        return terms
    states = {check.name: state_of(entries.get(check.name)) for check in checks}
    rejection = next(
        (_says(name, "rejected it", each) for name, each in states.items() if each.state == "Rejected"), ""
    )
    verdict = None
    if recorded and recorded.holds_quota:
        verdict = _verdict(recorded, {each.name: states[each.name] for each in checks_for(checks, recorded.grants)})
        if not recorded.awaits_checks:
            recorded = replace(recorded, grants=verdict.applied(recorded.grants))
        elif conflict := next(_conflicts(job, recorded, states), ""):
            rejection = rejection or conflict
    halt = Cause(DEACTIVATED, rejection) if rejection and not job.outcome else terms.halt
    return replace(terms, checks=checks, verdict=verdict, recorded=recorded, halt=halt)


def _checks_of_queue(name: str, entries: Mapping[str, Any], lookup: Lookup) -> tuple[Check, ...]:
    """If the ClusterQueue is gone or unreadable, the Workload's own list counts, so that no check is skipped."""
    found = lookup.get(CLUSTER_QUEUE, name)
    if found and found.body and "admissionChecksStrategy" not in found.body.spec:
        return ()
    try:
        if found:
            return checks_of(spec_of(found, ClusterQueueSpec), lookup)
    except ValueError:
        pass
    return tuple(_check(each, lookup) for each in entries)


def _says(name: str, what: str, state: CheckState) -> str:
    return f"admission check {name} {what}" + (f": {state.message[:512]}" if state.message else "")


def _verdict(recorded: AdmissionStatus, states: Mapping[str, CheckState]) -> CheckVerdict:
    updates: dict[str, Grant] = {}
    for _, update in _updates(states):
        updates[update.role] = updates[update.role].plus(update) if update.role in updates else update
    retries = {name: each for name, each in states.items() if each.state == "Retry"}
    causes = (Cause("AdmissionCheck", _says(name, "asked for a retry", each)) for name, each in retries.items())
    times = (
        (each.last_transition_time.timestamp() if each.last_transition_time else recorded.since)
        + each.requeue_after_seconds
        for each in retries.values()
    )
    return CheckVerdict(
        since=recorded.since,
        grants=grants_digest(recorded.grants),
        pending=tuple(name for name, each in states.items() if each.state != "Ready"),
        updates=tuple(updates.values()),
        retry=next(causes, None),
        retry_at=max(times, default=0.0),
    )


def _updates(states: Mapping[str, CheckState]) -> Iterator[tuple[str, Grant]]:
    """Yield what the checks that have passed add to a role, each with the name of its check."""
    for name, state in states.items():
        for each in state.pod_set_updates if state.state == "Ready" else ():
            placement = Grant(role=each.name, count=0, tolerations=each.tolerations, node_labels=each.node_selector)
            yield name, replace(placement, labels=each.labels, annotations=each.annotations)


def _conflicts(job: Job, recorded: AdmissionStatus, states: Mapping[str, CheckState]) -> Iterator[str]:
    """Yield a message for each update that contradicts the job's template, its flavors or an earlier update."""
    for role in job.roles:
        pod, grant = role.template, recorded.grant(role.name) or Grant(role=role.name, count=0)
        grant = replace(grant, labels=pod.labels, annotations=pod.annotations)
        for name, update in ((name, update) for name, update in _updates(states) if update.role == role.name):
            title = f"admission check {name} gives pod set {role.name}"
            yield from (f"{title} a second value for {key}" for key in _clashing_keys(grant, update))
            if pod.node_terms and not any(
                map(Flavor(name=name, labels=update.node_labels).could_match, pod.node_terms)
            ):
                yield f"{title} a node selector that contradicts its own"
            grant = grant.plus(update)


def _clashing_keys(grant: Grant, update: Grant) -> Sequence[str]:
    pairs = (
        (grant.labels, update.labels),
        (grant.annotations, update.annotations),
        (grant.node_labels, update.node_labels),
    )
    return [key for old, new in pairs for key, value in new.items() if old.get(key, value) != value]
