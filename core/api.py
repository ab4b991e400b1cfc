"""The public API for plugins. docs/plugin-api.md describes each name, and says which are stable and which provisional.

Whatever is not listed here may change in any release.
"""

from moorage.core.config import parse_timeout
from moorage.core.decode.constraints import LabelSelector
from moorage.core.decode.gpus import gpu_share
from moorage.core.decode.nesting import DEEPEST, check_yaml
from moorage.core.decode.pod import read_pod
from moorage.core.decode.sizing import requests_of_spec
from moorage.core.errors import FieldError, did_you_mean
from moorage.core.events import (
    Admit,
    Bind,
    BindFailed,
    BindSucceeded,
    Deferred,
    Deleted,
    Evict,
    EvictFailed,
    Gap,
    Held,
    Observed,
    Overdue,
    Record,
    Released,
    Staged,
    Started,
    Stopped,
    Wait,
)
from moorage.core.framework.eviction import (
    Action,
    ActionContext,
    Budget,
    Consolidation,
    GangRelease,
    Preemption,
    Reservation,
    Shield,
    Victim,
)
from moorage.core.framework.hookspecs import hookimpl
from moorage.core.framework.jobs import (
    Companion,
    JobInfo,
    JobKind,
    JobProjector,
    JobSpec,
    Lookup,
    Phase,
    PodJobKind,
    RoleSpec,
    Translator,
)
from moorage.core.framework.plugin import About, Field, Patch, StateSlice, Subscriber
from moorage.core.framework.preparation import Preparer, Progress, Site, Write
from moorage.core.framework.queueing import Applicant, Claim, QueueForest, QueueSource, Sharing, Vote, Voter
from moorage.core.framework.queues import (
    Admission,
    Contest,
    Flavor,
    Queue,
    QueueInfo,
    ResourceGroup,
    Share,
    UsageBudget,
)
from moorage.core.framework.rules import (
    MAX_SCORE,
    SELECTED_LABELS,
    Allotter,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Filter,
    Precheck,
    Refusal,
    Scorer,
    nobody,
    normalize,
)
from moorage.core.framework.systems import Booking, BookingSource, NodeLabeller, System
from moorage.core.framework.view import GroupInfo, Projector, View
from moorage.core.framework.webhooks import (
    WEBHOOKS,
    Converter,
    Delegate,
    DelegatedJob,
    Identity,
    Mutator,
    Outfitter,
    Submission,
)
from moorage.core.framework.workloads import Annotator, Grouper, Order
from moorage.core.model.admission import AdmissionStatus, EvictionRecord, Grant, Ground
from moorage.core.model.gpus import (
    RESERVATIONS,
    RESERVED_SLOT,
    RESERVED_UUID,
    DeviceType,
    GpuSeat,
    cost_of,
    exactly,
    stated_memory,
)
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.job import Exclusive, Job, Outcome, Role
from moorage.core.model.limits import MOST_MEMBERS, MOST_RESOURCES, MOST_ROLES, at_most
from moorage.core.model.meta import Manifest, Path
from moorage.core.model.node import Node, Taint
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind, Object
from moorage.core.model.pod import (
    ALLOTTED,
    AffinityTerm,
    Binding,
    Cause,
    GpuShare,
    Pod,
    SpreadConstraint,
    Toleration,
    label_keys_selected_by,
)
from moorage.core.model.quantity import format_amount, parse_amount, parse_quota, parse_seconds, quantities, timestamp
from moorage.core.model.queue import (
    CLUSTER,
    FINALIZERS,
    IN_USE,
    Account,
    Amounts,
    NodeReservation,
    Pool,
    in_cluster,
    of_cluster,
)
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources, add, total
from moorage.core.model.selectors import NodeTerm, Requirement, Selector
from moorage.core.model.stage import Step
from moorage.core.model.terms import Placement, ResourceTransformations, Terms, WaitForPodsReady
from moorage.core.model.usage import HOUR_UNITS, USAGE_RECORD
from moorage.core.model.workload import Allocation, Conduct, Membership, PodSet, Topology, Workload, within_levels
from moorage.core.nodes.arrays import NodeInfo, Nodes
from moorage.core.nodes.pod_index import PodQuery
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.notices import ignored_label_warning
from moorage.core.paths import format_path, get_path, set_path
from moorage.core.reasons import HELD, INVALID_WORKLOAD

__all__ = [
    "ALLOTTED",
    "CLUSTER",
    "DEEPEST",
    "FINALIZERS",
    "GPU",
    "HELD",
    "HOUR_UNITS",
    "INVALID_WORKLOAD",
    "IN_USE",
    "MAX_SCORE",
    "MOST_MEMBERS",
    "MOST_RESOURCES",
    "MOST_ROLES",
    "NAMESPACE",
    "NODE",
    "POD",
    "RESERVATIONS",
    "RESERVED_SLOT",
    "RESERVED_UUID",
    "SELECTED_LABELS",
    "USAGE_RECORD",
    "WEBHOOKS",
    "About",
    "Account",
    "Action",
    "ActionContext",
    "Admission",
    "AdmissionStatus",
    "Admit",
    "AffinityTerm",
    "Allocation",
    "Allotter",
    "Amounts",
    "Annotator",
    "Applicant",
    "ArrayFilter",
    "ArrayScorer",
    "Bind",
    "BindFailed",
    "BindSucceeded",
    "Binding",
    "Booking",
    "BookingSource",
    "Budget",
    "Cause",
    "Claim",
    "Companion",
    "Conduct",
    "Consolidation",
    "Contest",
    "Converter",
    "Deferred",
    "Delegate",
    "DelegatedJob",
    "Deleted",
    "Depends",
    "DeviceType",
    "Evict",
    "EvictFailed",
    "EvictionRecord",
    "Exclusive",
    "Field",
    "FieldError",
    "Filter",
    "Flavor",
    "GangRelease",
    "Gap",
    "GpuSeat",
    "GpuShare",
    "Grant",
    "Ground",
    "GroupInfo",
    "Grouper",
    "Held",
    "Hold",
    "Identity",
    "IntArray",
    "Job",
    "JobInfo",
    "JobKind",
    "JobProjector",
    "JobSpec",
    "Kind",
    "LabelSelector",
    "Lookup",
    "Manifest",
    "Mask",
    "Membership",
    "Mutator",
    "Node",
    "NodeInfo",
    "NodeLabeller",
    "NodeReservation",
    "NodeTerm",
    "Nodes",
    "Object",
    "Observed",
    "Order",
    "Outcome",
    "Outfitter",
    "Overdue",
    "Patch",
    "Path",
    "Phase",
    "Placement",
    "Pod",
    "PodJobKind",
    "PodQuery",
    "PodSet",
    "Pool",
    "Precheck",
    "Preemption",
    "Preparer",
    "Progress",
    "Projector",
    "Purpose",
    "Queue",
    "QueueForest",
    "QueueInfo",
    "QueueSource",
    "Reading",
    "Record",
    "Refusal",
    "Released",
    "Requirement",
    "Reservation",
    "ResourceGroup",
    "ResourceTransformations",
    "Resources",
    "Role",
    "RoleSpec",
    "Scorer",
    "Selector",
    "Share",
    "Sharing",
    "Shield",
    "Site",
    "SpreadConstraint",
    "Staged",
    "Started",
    "StateSlice",
    "Step",
    "Stopped",
    "Submission",
    "Subscriber",
    "System",
    "Taint",
    "Terms",
    "Toleration",
    "Topology",
    "Translator",
    "UsageBudget",
    "Victim",
    "View",
    "Vote",
    "Voter",
    "Wait",
    "WaitForPodsReady",
    "Workload",
    "Write",
    "add",
    "at_most",
    "check_yaml",
    "cost_of",
    "did_you_mean",
    "exactly",
    "format_amount",
    "format_path",
    "get_path",
    "gpu_memory",
    "gpu_share",
    "hookimpl",
    "ignored_label_warning",
    "in_cluster",
    "label_keys_selected_by",
    "nobody",
    "normalize",
    "of_cluster",
    "parse_amount",
    "parse_quota",
    "parse_seconds",
    "parse_timeout",
    "quantities",
    "read_pod",
    "requests_of_spec",
    "set_path",
    "timestamp",
    "total",
    "within_levels",
]

# The one vendor's name in core/, kept for plugins. Nothing else in core/ uses it.
GPU = "nvidia.com/gpu"


def gpu_memory(node: Node) -> int:
    """Return the MiB of each `GPU` of the node, or 0 if it does not say."""
    return stated_memory(node, f"{GPU}.memory")
