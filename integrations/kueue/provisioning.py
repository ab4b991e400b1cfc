"""The controller of provisioning checks: it asks an autoscaler for a job's nodes, and passes the check once they exist.

It has no state of its own. It answers in the Workload, as any check's controller does, and the job goes by that.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from moorage.core.api import (
    AdmissionStatus,
    Companion,
    Grant,
    JobInfo,
    Lookup,
    Object,
    Phase,
    Terms,
    checks_for,
    grants_digest,
    timestamp,
)
from moorage.integrations.kueue.checks import entries_of, state_of
from moorage.integrations.kueue.keys import GROUP
from moorage.integrations.kueue.objects import (
    ADMISSION_CHECK,
    PROVISIONING_CONFIG,
    PROVISIONING_REQUEST,
    ProvisioningConfigSpec,
    Request,
    RetryStrategy,
    Workload,
)
from moorage.integrations.kueue.provisioning_config import config_of
from moorage.integrations.kueue.provisioning_requests import WantedRequest, deletion_of, shortened

_PARAMETER = f"provreq.{GROUP}/"
_CONSUME, _CLASS = "autoscaling.x-k8s.io/consume-provisioning-request", "autoscaling.x-k8s.io/provisioning-class-name"
_LONGEST_MESSAGE = 1024
_MOST_DOUBLINGS = 32

# The fields of a check's entry that its controller decides.
Answer = Mapping[str, Any]


def watch_requests(terms: Terms, workload: Object[Workload] | None, lookup: Lookup) -> None:
    """For the translator: read what `Provisioning` will, so that the job is looked at again when that changes."""
    for check in terms.checks:
        if check.brings_nodes and workload:
            _config(check.name, lookup)
            lookup.get(PROVISIONING_REQUEST, _request_name(workload, check.name), workload.namespace)


class Provisioning:
    """What one job's provisioning checks need just now.

    Attributes:
        answers: By check, what its entry in the Workload should say.
        writes: The requests to create and to delete.
    """

    def __init__(self, info: JobInfo, workload: Object[Workload] | None, lookup: Lookup) -> None:
        self.answers: dict[str, Answer] = {}
        self.writes: list[Companion] = []
        if not (workload and workload.body and (info.terms.checks or entries_of(workload.body.status))):
            return
        self._info, self._workload, self._lookup = info, workload, lookup
        record, verdict = info.admission_status, info.terms.verdict
        if info.phase in (Phase.WAITING, Phase.FINISHED):
            # Not while it is stopping, since its pods may need the nodes to save their work.
            self.writes += map(deletion_of, filter(self._owns, lookup.all(PROVISIONING_REQUEST)))
        elif record and verdict and verdict.is_for(record) and not (verdict.retry or info.terms.halt):
            for check in checks_for(info.terms.checks, record.grants):
                if check.brings_nodes and (answer := self._answer(check.name, record)):
                    self.answers[check.name] = answer

    def _owns(self, request: Object[Request]) -> bool:
        owned = any(owner.uid == self._workload.uid for owner in request.owners)
        return owned and request.namespace == self._workload.namespace and not request.terminating

    def _answer(self, check: str, record: AdmissionStatus) -> Answer | None:
        name, config = _request_name(self._workload, check), _config(check, self._lookup)
        found = self._lookup.get(PROVISIONING_REQUEST, name, self._workload.namespace)
        request = found.body if found and self._owns(found) else None
        retries = _retries(self._workload, check)
        if not record.awaits_checks:
            # A job that has started keeps its request, whatever becomes of the config.
            strategy = config.retry_strategy if config else RetryStrategy()
            return _failure(request, retries, strategy) if request else None
        if config is None:
            return _says("Pending", "the check is not active")
        if not (wanted := self._wanted(name, config, record)).grants:
            return _says("Ready", "it needs no provisioning request")
        if found is None:
            self.writes.append(wanted.creation())
        elif request is None:
            return _says("Pending", f"another ProvisioningRequest has the name {name}")
        elif not wanted.is_met_by(found):
            self.writes.append(deletion_of(found))
        else:
            failure = _failure(request, retries, config.retry_strategy, also="BookingExpired")
            return failure or _progress(request, wanted)
        return _says("Pending", f"it waits for ProvisioningRequest {name}")

    def _wanted(self, name: str, config: ProvisioningConfigSpec, record: AdmissionStatus) -> WantedRequest:
        requests = {role.name: role.template.requests for role in self._info.job.roles}
        managed = set(config.managed_resources)

        def needs_nodes(grant: Grant) -> bool:
            return bool(grant.count and grant.role in requests and (not managed or managed & {*requests[grant.role]}))

        annotations = self._info.source.annotations.items()
        own = {key.removeprefix(_PARAMETER): value for key, value in annotations if key.startswith(_PARAMETER)}
        return WantedRequest(
            name=name,
            workload=self._workload,
            config=config,
            parameters={**config.parameters, **own},
            grants=tuple(filter(needs_nodes, record.grants)),
            reservation=f"{timestamp(record.since, 'seconds')} {grants_digest(record.grants)}",
        )


def _config(check: str, lookup: Lookup) -> ProvisioningConfigSpec | None:
    with suppress(ValueError):
        if found := lookup.get(ADMISSION_CHECK, check):
            return config_of(found, partial(lookup.get, PROVISIONING_CONFIG))
    return None


def _retries(workload: Object[Workload], check: str) -> int:
    return state_of(entries_of(workload.body.status).get(check)).retry_count if workload.body else 0


def _request_name(workload: Object[Workload], check: str) -> str:
    return shortened(f"{workload.name}-{check}-{_retries(workload, check) + 1}")


def _says(state: str, message: str, **fields: Any) -> Answer:
    return {"state": state, "message": message[:_LONGEST_MESSAGE], **fields}


def _failure(request: Request, retries: int, strategy: RetryStrategy, also: str = "") -> Answer | None:
    """Return the answer if the request has failed. The condition `also` counts as a failure too."""
    true = {each.type: each for each in request.status.conditions if each.status == "True"}
    if not (ended := true.get("Failed") or true.get("CapacityRevoked") or true.get(also)):
        return None
    message = f"{ended.type}: {ended.message}"
    if ended.type == "CapacityRevoked" or retries >= strategy.backoff_limit_count:
        return _says("Rejected", message)
    seconds = min(strategy.backoff_base_seconds * 2 ** min(retries, _MOST_DOUBLINGS), strategy.backoff_max_seconds)
    return _says("Retry", message, requeueAfterSeconds=seconds)


def _progress(request: Request, wanted: WantedRequest) -> Answer:
    provisioned = next((each for each in request.status.conditions if each.type == "Provisioned"), None)
    message = (provisioned and provisioned.message) or f"it waits for ProvisioningRequest {wanted.name}"
    if not (provisioned and provisioned.status == "True"):
        return _says("Pending", message)
    update: dict[str, Any] = {"annotations": {_CONSUME: wanted.name, _CLASS: request.spec.provisioning_class_name}}
    details, rules = request.status.provisioning_class_details, wanted.config.pod_set_updates.node_selector
    named = ((rule.key, details.get(rule.value_from_provisioning_class_detail)) for rule in rules)
    if selector := {key: value for key, value in named if value is not None}:
        update["nodeSelector"] = selector
    return _says("Ready", provisioned.message, podSetUpdates=[{"name": each.role, **update} for each in wanted.grants])
