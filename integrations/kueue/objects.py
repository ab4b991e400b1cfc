"""Kueue's kinds. A spec is kept as it is, and read strictly, so that no setting is ignored in silence."""

import enum
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from moorage.core.api import FieldError, Kind, LabelSelector, Object, Taint, Toleration
from moorage.integrations.kueue.keys import GROUP
from moorage.integrations.shared.schema import Loose, Quantity

T = TypeVar("T")

VERSION = f"{GROUP}/v1beta2"

StopPolicy = Literal["None", "Hold", "HoldAndDrain"]
_Search = Literal["MayStopSearch", "TryNextFlavor"]


class _Strict(Loose, frozen=True, forbid_unknown_fields=True):
    pass


class _Transition(Loose, frozen=True):
    type: str
    status: str
    last_transition_time: datetime


class Condition(_Transition, frozen=True):
    reason: str = ""
    message: str = ""


class _Transitions(Loose, frozen=True):
    conditions: tuple[_Transition, ...] = ()


class _Conditions(_Transitions, frozen=True):
    conditions: tuple[Condition, ...] = ()


class RawObject(Loose, frozen=True):
    """One of Kueue's queue objects, with its spec unread. `spec_of` reads that.

    Its conditions are kept without their wording, which is our own: each change in a queue has all its jobs read again.
    """

    spec: Mapping[str, Any] = {}
    status: _Transitions = _Transitions()


class _RawCheck(RawObject, frozen=True):
    """An AdmissionCheck, whose controller says in a condition's message why it is not active."""

    status: _Conditions = _Conditions()


class ResourceQuota(_Strict, frozen=True):
    name: str
    nominal_quota: Quantity
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class _FlavorQuotas(_Strict, frozen=True):
    name: str
    resources: tuple[ResourceQuota, ...]


class Group(_Strict, frozen=True):
    covered_resources: tuple[str, ...]
    flavors: tuple[_FlavorQuotas, ...]


class _Weight(_Strict, frozen=True):
    weight: Quantity = 1


class _Borrowing(_Strict, frozen=True):
    policy: Literal["Never", "LowerPriority"] = "Never"
    max_priority_threshold: int | None = None


class Preemption(_Strict, frozen=True):
    within_cluster_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    reclaim_within_cohort: Literal["Never", "LowerPriority", "Any"] = "Never"
    borrow_within_cohort: _Borrowing = _Borrowing()


class _Fungibility(_Strict, frozen=True):
    when_can_borrow: _Search = "MayStopSearch"
    when_can_preempt: _Search = "TryNextFlavor"
    preference: Literal["BorrowingOverPreemption", "PreemptionOverBorrowing"] = "BorrowingOverPreemption"


class _Scope(_Strict, frozen=True):
    admission_mode: str = "NoAdmissionFairSharing"


class _CheckRule(_Strict, frozen=True):
    name: str
    on_flavors: tuple[str, ...] = ()


class _Checks(_Strict, frozen=True):
    admission_checks: tuple[_CheckRule, ...] = ()


class _Reference(Loose, frozen=True):
    api_group: str = ""
    kind: str = ""
    name: str = ""


class AdmissionCheckSpec(Loose, frozen=True):
    """It is read loosely, since its settings are for its own controller."""

    controller_name: str
    parameters: _Reference = _Reference()


_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class RetryStrategy(_Strict, frozen=True):
    backoff_limit_count: _Count = 3
    backoff_base_seconds: _Count = 60
    backoff_max_seconds: _Count = 1800


class _SelectorRule(_Strict, frozen=True):
    key: str
    value_from_provisioning_class_detail: str


class _PodSetUpdates(_Strict, frozen=True):
    node_selector: tuple[_SelectorRule, ...] = ()


class ProvisioningConfigSpec(_Strict, frozen=True):
    provisioning_class_name: str
    parameters: Mapping[str, str] = {}
    managed_resources: tuple[str, ...] = ()
    retry_strategy: RetryStrategy = RetryStrategy()
    pod_set_merge_policy: Literal["IdenticalPodTemplates", "IdenticalWorkloadSchedulingRequirements"] | None = None
    pod_set_updates: _PodSetUpdates = _PodSetUpdates()


class _RequestedPodSet(Loose, frozen=True):
    pod_template_ref: _Reference


class _RequestSpec(Loose, frozen=True):
    provisioning_class_name: str = ""
    parameters: Mapping[str, str] = {}
    pod_sets: tuple[_RequestedPodSet, ...] = ()


class _RequestStatus(_Conditions, frozen=True):
    provisioning_class_details: Mapping[str, str] = {}


class Request(Loose, frozen=True):
    """An autoscaler's ProvisioningRequest."""

    spec: _RequestSpec = _RequestSpec()
    status: _RequestStatus = _RequestStatus()


class ClusterQueueSpec(_Strict, frozen=True):
    cohort_name: str = ""
    resource_groups: tuple[Group, ...] = ()
    namespace_selector: LabelSelector | None = None
    queueing_strategy: Literal["BestEffortFIFO", "StrictFIFO"] = "BestEffortFIFO"
    stop_policy: StopPolicy = "None"
    fair_sharing: _Weight = _Weight()
    preemption: Preemption = Preemption()
    flavor_fungibility: _Fungibility = _Fungibility()
    admission_checks_strategy: _Checks = _Checks()
    admission_scope: _Scope = _Scope()


class CohortSpec(_Strict, frozen=True):
    parent_name: str = ""
    resource_groups: tuple[Group, ...] = ()
    fair_sharing: _Weight = _Weight()


class LocalQueueSpec(_Strict, frozen=True):
    cluster_queue: str
    stop_policy: StopPolicy = "None"
    # It counts only with an admission scope, which makes the ClusterQueue inactive.
    fair_sharing: _Weight = _Weight()


class FlavorSpec(_Strict, frozen=True):
    node_labels: Mapping[str, str] = {}
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology_name: str = ""


class _Level(_Strict, frozen=True):
    node_label: str


class TopologySpec(_Strict, frozen=True):
    levels: Annotated[tuple[_Level, ...], msgspec.Meta(min_length=1, max_length=16)]


class _PriorityClass(Loose, frozen=True):
    value: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _TopologyRequest(Loose, frozen=True):
    required: str | None = None
    preferred: str | None = None


class _PodSet(Loose, frozen=True):
    name: str = "main"
    count: int = 1
    min_count: int | None = None
    topology_request: _TopologyRequest | None = None


class _WorkloadSpec(Loose, frozen=True):
    pod_sets: tuple[_PodSet, ...] = ()
    queue_name: str = ""
    priority: int = 0
    active: bool = True
    maximum_execution_time_seconds: int | None = None


class Workload(Loose, frozen=True):
    """A Workload without its pod templates, since those have env values and commands."""

    spec: _WorkloadSpec = _WorkloadSpec()
    status: Mapping[str, Any] = {}


def _remarks_on_flavor(flavor: Object[RawObject]) -> Iterator[str]:
    listed = flavor.body.spec.get("tolerations") if flavor.body else None
    if isinstance(listed, list | tuple) and any(
        isinstance(each, dict) and "tolerationSeconds" in each for each in listed
    ):
        yield "spec.tolerations[].tolerationSeconds is not implemented"


def _stands_alone(workload: Object[Workload]) -> bool:
    """Say whether a Workload is all that says what to admit. One with an owner repeats what its job says."""
    return bool(workload.job and not (workload.job.apart or workload.owners))


CLUSTER_QUEUE = Kind(VERSION, "ClusterQueue", "clusterqueues", schema=RawObject, namespaced=False)
COHORT = Kind(VERSION, "Cohort", "cohorts", schema=RawObject, namespaced=False)
FLAVOR = Kind(
    VERSION, "ResourceFlavor", "resourceflavors", schema=RawObject, namespaced=False, remarks=_remarks_on_flavor
)
TOPOLOGY = Kind(VERSION, "Topology", "topologies", schema=RawObject, namespaced=False)
LOCAL_QUEUE = Kind(VERSION, "LocalQueue", "localqueues", schema=RawObject)
PRIORITY = Kind(
    VERSION,
    "WorkloadPriorityClass",
    "workloadpriorityclasses",
    schema=_PriorityClass,
    namespaced=False,
    exhaustive=True,
    unreported=("description",),
)
WORKLOAD = Kind(
    VERSION,
    "Workload",
    "workloads",
    schema=Workload,
    exhaustive=_stands_alone,
    # Its `JobKind` reads the templates, and `priority` has the class's value.
    unreported=("spec.podSets[].template", "spec.priorityClassRef"),
)
ADMISSION_CHECK: Kind[Any] = Kind(
    VERSION, "AdmissionCheck", "admissionchecks", schema=_RawCheck, namespaced=False, optional=True
)
PROVISIONING_CONFIG = Kind(
    VERSION,
    "ProvisioningRequestConfig",
    "provisioningrequestconfigs",
    schema=RawObject,
    namespaced=False,
    optional=True,
)
PROVISIONING_REQUEST = Kind(
    "autoscaling.x-k8s.io/v1", "ProvisioningRequest", "provisioningrequests", schema=Request, optional=True
)

QUEUE_KINDS: tuple[Kind[Any], ...] = (CLUSTER_QUEUE, COHORT, FLAVOR, TOPOLOGY, ADMISSION_CHECK, PROVISIONING_CONFIG)
KINDS: tuple[Kind[Any], ...] = (*QUEUE_KINDS, LOCAL_QUEUE, PRIORITY, WORKLOAD)


class InactiveReason(enum.StrEnum):
    """The reason of a ClusterQueue's condition `Active=False`. It is kept in `Queue.details`."""

    INVALID = "Invalid"
    FLAVOR_NOT_FOUND = "FlavorNotFound"
    TOPOLOGY_NOT_FOUND = "TopologyNotFound"
    CHECK_NOT_FOUND = "AdmissionCheckNotFound"
    CHECK_INACTIVE = "AdmissionCheckInactive"
    NOT_SUPPORTED = "NotSupported"


class InactiveError(ValueError):
    """A fault in a queue's objects that has a reason of its own. Any other ValueError is `INVALID`."""

    def __init__(self, reason: InactiveReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def reason_of(error: ValueError) -> InactiveReason:
    return error.reason if isinstance(error, InactiveError) else InactiveReason.INVALID


def spec_of(found: Object[RawObject], schema: type[T]) -> T:
    """Read an object's spec strictly, or raise ValueError that names the field."""
    if found.body is None:
        raise ValueError(found.problem)
    try:
        return msgspec.convert(found.body.spec, schema)
    except msgspec.ValidationError as error:
        problem = str(FieldError.of(error, schema, under="spec"))
        if str(error).startswith("Object contains unknown field"):
            problem = problem.replace("unknown key", "this setting is not supported")
            raise InactiveError(InactiveReason.NOT_SUPPORTED, problem) from None
        raise ValueError(problem) from None


def stop_policy(found: Object[RawObject]) -> str:
    """Return a queue's `stopPolicy`, even where the rest of it cannot be read."""
    return str(found.body.spec.get("stopPolicy", "None")) if found.body else "None"
