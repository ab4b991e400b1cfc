"""Everything that can happen. The log is a sequence of these, and the state is their fold."""

from collections.abc import Mapping
from typing import Any

from moorage.core.model.base import Value
from moorage.core.model.node import Node
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod

AnyObject = Pod | Node | Object[Any]


class PluginRecord(Value, frozen=True):
    name: str
    version: str
    weight: int | None = None
    settings: Mapping[str, Any] = {}


class PolicyRecord(Value, frozen=True, kw_only=True):
    """All that is needed to build the same policy again, with the plugins in their order."""

    version: str = ""
    plugins: tuple[PluginRecord, ...] = ()
    scheduler_names: tuple[str, ...] = ()
    node_selector: str = ""


class Binding(Value, frozen=True):
    pod: str
    uid: str
    node: str


class Started(Value, frozen=True, tag="Started"):
    """A controller began under this policy. Whatever an earlier one had decided and not seen done is void."""

    policy: PolicyRecord
    shadow: bool = False
    # The slices as it resumed them. It may have folded the log's tail with other plugins than those that wrote it.
    slices: Mapping[str, Any] = {}


class Observed(Value, frozen=True, tag="Observed"):
    """An object appeared or changed."""

    object: AnyObject


class Deleted(Value, frozen=True, tag="Deleted"):
    """An object went. `kind` is its `Kind.id`."""

    kind: str
    key: str
    uid: str


class Bind(Value, frozen=True, tag="Bind"):
    """The decision to bind these pods of one workload. They hold their room from here on."""

    workload: str
    bindings: tuple[Binding, ...]


class Wait(Value, frozen=True, tag="Wait"):
    """The decision that these pods wait. A review only brings the message of an earlier one up to date."""

    workload: str
    pods: tuple[str, ...]
    reason: str
    message: str
    review: bool = False


class BindSucceeded(Value, frozen=True, tag="BindSucceeded"):
    """The API server has the pod on this node, which differs from the decided one if another binder came first."""

    binding: Binding


class BindFailed(Value, frozen=True, tag="BindFailed"):
    """The pod is known not to be bound, and its room is free again. If `refused`, the API server forbade it."""

    binding: Binding
    message: str
    refused: bool = False


class Deferred(Value, frozen=True, tag="Deferred"):
    """The workload is not tried for a while: its binds are refused or, with `costly`, searching for it is dear.

    A costly one is tried again sooner if it changes or room frees, so that it does not lose its turn.
    """

    workload: str
    seconds: float
    costly: bool = False


Decision = Bind | Wait
Outcome = BindSucceeded | BindFailed
Event = Started | Observed | Deleted | Bind | Wait | BindSucceeded | BindFailed | Deferred


class Record(Value, frozen=True):
    """An event with its sequence number, and its time in seconds since the epoch."""

    seq: int
    time: float
    event: Event
