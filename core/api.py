"""The public API for plugins. Whatever is not listed here may change in any release."""

from moorage.core.events import (
    Bind,
    BindFailed,
    Binding,
    BindSucceeded,
    Deferred,
    Deleted,
    Event,
    Observed,
    Record,
    Started,
    Wait,
)
from moorage.core.extensions import (
    SELECTED_LABELS,
    About,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Field,
    Filter,
    Grouper,
    Order,
    Precheck,
    Refusal,
    Scorer,
    StateSlice,
    Subscriber,
    nobody,
)
from moorage.core.hookspecs import hookimpl
from moorage.core.model.node import Node, Taint
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind, Object, Owner
from moorage.core.model.pod import (
    AffinityTerm,
    Cause,
    HostPort,
    NodePreference,
    Pod,
    SpreadConstraint,
    Toleration,
    VolumeClaim,
)
from moorage.core.model.quantity import format_amount
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import NodeTerm, Requirement, Selector
from moorage.core.model.workload import Allocation, Membership, PodSet, Workload
from moorage.core.planning.fit_errors import FitError, FitErrors
from moorage.core.planning.nodes import NodeInfo, Nodes
from moorage.core.planning.pod_index import PodQuery
from moorage.core.planning.scores import MAX_SCORE, normalize
from moorage.core.planning.table import Mask, Numbers
from moorage.core.planning.view import View
from moorage.core.reasons import INVALID_WORKLOAD

__all__ = [
    "INVALID_WORKLOAD",
    "MAX_SCORE",
    "NAMESPACE",
    "NODE",
    "POD",
    "SELECTED_LABELS",
    "About",
    "AffinityTerm",
    "Allocation",
    "ArrayFilter",
    "ArrayScorer",
    "Bind",
    "BindFailed",
    "BindSucceeded",
    "Binding",
    "Cause",
    "Deferred",
    "Deleted",
    "Depends",
    "Event",
    "Field",
    "Filter",
    "FitError",
    "FitErrors",
    "Grouper",
    "HostPort",
    "Kind",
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
    "Pod",
    "PodQuery",
    "PodSet",
    "Precheck",
    "Record",
    "Refusal",
    "Requirement",
    "Resources",
    "Scorer",
    "Selector",
    "SpreadConstraint",
    "Started",
    "StateSlice",
    "Subscriber",
    "Taint",
    "Toleration",
    "View",
    "VolumeClaim",
    "Wait",
    "Workload",
    "format_amount",
    "hookimpl",
    "nobody",
    "normalize",
]
