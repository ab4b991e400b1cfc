"""The public API for plugins. Whatever is not listed here may change in any release."""

from moorage.core.decode.constraints import LabelSelector
from moorage.core.events import (
    Bind,
    BindFailed,
    BindSucceeded,
    Deferred,
    Deleted,
    Event,
    Evict,
    EvictFailed,
    Ground,
    Held,
    Observed,
    Record,
    Released,
    Started,
    Wait,
)
from moorage.core.extensions.eviction import Budget, Consolidation, GangRelease, Preemption, Reservation, Shield, Victim
from moorage.core.extensions.plugin import About, Field, Patch, Projector, StateSlice, Subscriber
from moorage.core.extensions.queueing import Applicant, Claim, QueueSource, Share, Sharing, Vote, Voter
from moorage.core.extensions.rules import (
    SELECTED_LABELS,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Filter,
    Precheck,
    Refusal,
    Scorer,
    nobody,
)
from moorage.core.extensions.workloads import Annotator, Grouper, Order
from moorage.core.hookspecs import hookimpl
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node, Taint
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind, Object, Owner
from moorage.core.model.pod import (
    AffinityTerm,
    Binding,
    Cause,
    HostPort,
    NodePreference,
    Pod,
    SpreadConstraint,
    Toleration,
    VolumeClaim,
)
from moorage.core.model.quantity import format_amount, parse_amount, parse_seconds
from moorage.core.model.queue import CLUSTER, Account, Amounts, Pool, Queue
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import NodeTerm, Requirement, Selector
from moorage.core.model.workload import Allocation, Membership, PodSet, Topology, Workload
from moorage.core.planning.fit_errors import FitError, FitErrors
from moorage.core.planning.nodes import NodeInfo, Nodes
from moorage.core.planning.pod_index import PodQuery
from moorage.core.planning.queues.info import QueueInfo
from moorage.core.planning.scores import MAX_SCORE, normalize
from moorage.core.planning.table import Mask, Numbers
from moorage.core.planning.view import View
from moorage.core.reasons import INVALID_WORKLOAD

__all__ = [
    "CLUSTER",
    "INVALID_WORKLOAD",
    "MAX_SCORE",
    "NAMESPACE",
    "NODE",
    "POD",
    "SELECTED_LABELS",
    "About",
    "Account",
    "AffinityTerm",
    "Allocation",
    "Amounts",
    "Annotator",
    "Applicant",
    "ArrayFilter",
    "ArrayScorer",
    "Bind",
    "BindFailed",
    "BindSucceeded",
    "Binding",
    "Budget",
    "Cause",
    "Claim",
    "Consolidation",
    "Deferred",
    "Deleted",
    "Depends",
    "Event",
    "Evict",
    "EvictFailed",
    "Field",
    "Filter",
    "FitError",
    "FitErrors",
    "GangRelease",
    "Ground",
    "Grouper",
    "Held",
    "Hold",
    "HostPort",
    "Kind",
    "LabelSelector",
    "Mask",
    "Membership",
    "Node",
    "NodeInfo",
    "NodePreference",
    "NodeTerm",
    "Nodes",
    "Numbers",
    "Object",
    "Observed",
    "Order",
    "Owner",
    "Patch",
    "Pod",
    "PodQuery",
    "PodSet",
    "Pool",
    "Precheck",
    "Preemption",
    "Projector",
    "Purpose",
    "Queue",
    "QueueInfo",
    "QueueSource",
    "Record",
    "Refusal",
    "Released",
    "Requirement",
    "Reservation",
    "Resources",
    "Scorer",
    "Selector",
    "Share",
    "Sharing",
    "Shield",
    "SpreadConstraint",
    "Started",
    "StateSlice",
    "Subscriber",
    "Taint",
    "Toleration",
    "Topology",
    "Victim",
    "View",
    "VolumeClaim",
    "Vote",
    "Voter",
    "Wait",
    "Workload",
    "format_amount",
    "hookimpl",
    "nobody",
    "normalize",
    "parse_amount",
    "parse_seconds",
]
