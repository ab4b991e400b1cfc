"""Everything that can happen. The log is a sequence of these, and the state is their fold."""

from collections.abc import Mapping
from typing import Any

from moorage.core.migration import mentions_in_old
from moorage.core.model.admission import Grant, Ground
from moorage.core.model.base import Value
from moorage.core.model.hold import Hold
from moorage.core.model.node import Node
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Cause, Mention, Pod
from moorage.core.model.stage import Step
from moorage.core.model.start_terms import MAX_GRACE_SECONDS

AnyObject = Pod | Node | Object[Any]

# Raise this whenever the same state would give another decision or message. `replay --verify` then knows that a
# difference in an older log is no fault.
PLANNER_VERSION = 4

# The other workloads and pods that a decision's message names. It is None in logs of planner version 0.
_Mentions = tuple[Mention, ...] | None


def _cause(reason: str, message: str, mentions: _Mentions) -> Cause:
    return Cause(reason, message, mentions_in_old(message) if mentions is None else mentions)


class PluginRecord(Value, frozen=True):
    """An enabled plugin, with its version and settings."""

    name: str
    version: str
    weight: int | None = None
    settings: Mapping[str, Any] = {}


class PolicyRecord(Value, frozen=True, kw_only=True):
    """All that is needed to build the same policy again, with the plugins in their order."""

    version: str = ""
    # The `PLANNER_VERSION` of the Moorage that made the decisions. Logs from before there was one have 0.
    planner_version: int = 0
    plugins: tuple[PluginRecord, ...] = ()
    scheduler_names: tuple[str, ...] = ()
    node_selector: str = ""
    # With None, the nodes and pods of every shard are seen, as in a simulation.
    shard: str | None = None


class Started(Value, frozen=True, tag="Started"):
    """A controller began under this policy. The binds and evictions that an earlier one had not seen done are void."""

    policy: PolicyRecord
    shadow: bool = False
    # The slices as it resumed them. It may have folded the log's tail with other plugins than those that wrote it.
    slices: Mapping[str, Any] = {}


class Synced(Value, frozen=True, tag="Synced"):
    """The controller has listed every kind, and has decided nothing yet. It is left out if no job is affected."""


class Stopped(Value, frozen=True, tag="Stopped"):
    """A controller ended in good order. A log that ends otherwise has lost its last records."""


class Gap(Value, frozen=True, tag="Gap"):
    """What happened from `since` until now is not in the log. If that failed, a snapshot just before has the state."""

    since: float
    message: str


class Observed(Value, frozen=True, tag="Observed"):
    """An object appeared or changed."""

    object: AnyObject


class Deleted(Value, frozen=True, tag="Deleted"):
    """An object went. `kind` is its `Kind.id`. `missed` says that a new list lacked it, so it is unknown when."""

    kind: str
    key: str
    uid: str
    missed: bool = False


class Bind(Value, frozen=True, tag="Bind"):
    """The decision to bind these pods of one workload. They occupy their nodes from here on."""

    workload: str
    bindings: tuple[Binding, ...]
    # What their queue adds to their `StartTerms`. The time limit is for those that have none of their own.
    time_limit: float | None = None
    max_grace: int = MAX_GRACE_SECONDS


class Admit(Value, frozen=True, tag="Admit"):
    """The decision to let a job start in these flavors. `places` hold nodes for its pods, unless those are to come."""

    workload: str
    grants: tuple[Grant, ...]
    places: tuple[Binding, ...] = ()


class Reassign(Value, frozen=True, tag="Reassign"):
    """The decision on where an admitted job's missing pods are to run, within its topology.

    Attributes:
        grants: In place of the job's, if an assignment is made or changed.
        places: The expected pods that are to hold another node or, where that is empty, none.
        unhealthy: As in `AdmissionStatus`.
    """

    workload: str
    grants: tuple[Grant, ...] = ()
    places: tuple[Binding, ...] = ()
    unhealthy: tuple[str, ...] = ()


class Wait(Value, frozen=True, tag="Wait"):
    """The decision that these pods wait. With `review`, it only brings an earlier one's message up to date."""

    workload: str
    pods: tuple[str, ...]
    reason: str
    message: str
    review: bool = False
    # No amount of waiting for others would start them, so they are no part of their queue's demand.
    stuck: bool = False
    mentions: _Mentions = None

    @property
    def cause(self) -> Cause:
        return _cause(self.reason, self.message, self.mentions)


class Evict(Value, frozen=True, tag="Evict"):
    """The decision to evict pods: to free the capacity that `hold` keeps for the workload, or else its own pods."""

    workload: str
    victims: tuple[Binding, ...]
    ground: Ground
    message: str
    hold: Hold | None = None
    # The workload is a job that will borrow quota.
    borrowing: bool = False
    # The victims' job goes on without them.
    spares_job: bool = False
    mentions: _Mentions = None
    # A guarantee needs the victims, so they go even if a disruption budget refuses.
    past_budgets: bool = False
    # By pod, the grace period of each victim that gets less than its own.
    graces: Mapping[str, int] = {}

    @property
    def cause(self) -> Cause:
        return _cause(self.ground.value, self.message, self.mentions)


class Held(Value, frozen=True, tag="Held"):
    """The decision to hold capacity, in place of any earlier hold with that key. A `Bind` of its pods consumes it."""

    workload: str
    hold: Hold


class Released(Value, frozen=True, tag="Released"):
    """The decision that a hold ends unused. For `requeue` seconds, the workload may neither reserve nor grow a pool."""

    workload: str
    key: str
    message: str
    requeue: float = 0.0
    mentions: _Mentions = None

    @property
    def cause(self) -> Cause:
        return _cause("", self.message, self.mentions)


class Staged(Value, frozen=True, tag="Staged"):
    """The decision that a workload is enqueued, or that its gang timeout starts or has run out."""

    workload: str
    step: Step


class Overdue(Value, frozen=True, tag="Overdue"):
    """The decision that these pods, which cannot finish terminating, no longer count in their job or their queue.

    They may still be running, so they still occupy their nodes.
    """

    workload: str
    pods: tuple[Binding, ...]


class BindSucceeded(Value, frozen=True, tag="BindSucceeded"):
    """The API server has the pod on this node, which differs from the decided one if another binder came first."""

    binding: Binding


class BindFailed(Value, frozen=True, tag="BindFailed"):
    """The pod is known not to be bound, and its capacity is free again. If `refused`, the API server forbade it."""

    binding: Binding
    message: str
    refused: bool = False


class EvictFailed(Value, frozen=True, tag="EvictFailed"):
    """These victims stay. The API server refused to evict the pods in `refused`, which then get a backoff."""

    victims: tuple[Binding, ...]
    refused: tuple[str, ...]
    message: str


class Deferred(Value, frozen=True, tag="Deferred"):
    """The workload is not tried for a while: a backoff after a failure or, with `costly`, after a slow search.

    A costly one is tried again sooner if it changes or capacity frees, so that it does not lose its turn.
    `unwritten` says why an admitted job could not be started, which then also gives its quota back.
    """

    workload: str
    seconds: float
    costly: bool = False
    unwritten: str = ""


# What a plugin's `Action` may be given and may return. It stays as it is, so that such plugins keep their types.
ActionDecision = Admit | Bind | Wait | Evict | Held | Released | Staged | Overdue
Decision = ActionDecision | Reassign
Outcome = BindSucceeded | BindFailed
Event = Started | Synced | Stopped | Gap | Observed | Deleted | Decision | Outcome | EvictFailed | Deferred


class Record(Value, frozen=True):
    """An event with its sequence number, and its time in seconds since the epoch."""

    seq: int
    time: float
    event: Event
