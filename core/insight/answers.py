"""The API's answers. Times are RFC 3339, and amounts are numbers of cores, bytes or devices."""

from collections.abc import Mapping
from typing import Generic, Literal, TypeVar

import msgspec

from moorage.core.model.resources import Resources

T = TypeVar("T")

State = Literal["Waiting", "Running", "Finished"]


class Answer(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The base of all answers. Field names are camelCase in JSON."""


class Moment(Answer, frozen=True):
    """The last record that an answer knows of, and the time that it is about. `cursor` continues in `events`."""

    seq: int
    time: str
    cursor: str


class Page(Answer, Generic[T], frozen=True, kw_only=True):
    """One page of a list.

    `total` counts the items of all pages, and `hidden` those more in namespaces that the asker may not see. `continue_`
    is empty on the last page.
    """

    as_of: Moment
    items: list[T]
    total: int
    hidden: int = 0
    continue_: str = msgspec.field(default="", name="continue")


class Ref(Answer, frozen=True):
    """Names a workload, a pod or a node."""

    kind: str
    namespace: str
    name: str


class Overview(Answer, frozen=True, kw_only=True):
    """The cluster's totals. `oldest` is how far back the log goes. `namespaces` are those the asker may see, or None
    for all.
    """

    as_of: Moment
    oldest: str
    now: str
    namespaces: list[str] | None
    nodes: int
    running: int
    waiting: int
    capacity: Mapping[str, float]
    used: Mapping[str, float]


class Quota(Answer, frozen=True, kw_only=True):
    """A queue's amounts of one resource. `pool` is a pool or a flavor, or empty for the whole cluster."""

    resource: str
    pool: str
    used: float
    pending: float
    guarantee: float
    share: float
    limit: float | None


class Balance(Answer, frozen=True, kw_only=True):
    """A queue's budget of one resource, in hours of a core, a GiB or a device. `used` includes what is promised."""

    resource: str
    period: str
    hours: float
    used: float
    renews: str


class QueueRow(Answer, frozen=True, kw_only=True):
    """A queue, listed after its parent. Its amounts include the queues below it. `submitters` words who may submit."""

    name: str
    parent: str
    state: str
    problem: str
    running: int
    waiting: int
    quotas: list[Quota]
    submitters: str = ""
    budgets: list[Balance] = []
    warnings: list[str] = []


class Tenant(Answer, frozen=True, kw_only=True):
    """What one workload has of a node.

    For another scheduler's pods `queue` is empty. `workload` is None for those, and where the asker may not see it.
    `devices` pairs a GPU's index with the share of it. The indexes are for display, since the kubelet picks the
    devices.
    """

    queue: str
    workload: Ref | None
    pods: int
    requests: Mapping[str, float]
    devices: list[tuple[int, float]]


class Reserved(Answer, frozen=True, kw_only=True):
    """A Reservation that has not ended. With no queues it is maintenance."""

    name: str
    start: str
    end: str
    queues: list[str]


class NodeDetail(Answer, frozen=True, kw_only=True):
    """What decides whether a job could ever run on a node.

    `labels` has those that were asked for. `offers` is what is allocatable, less the requests of the pods that do not
    leave: DaemonSets', static ones, and other schedulers' that are in kube-system or have a system's priority.
    """

    labels: Mapping[str, str]
    taints: list[Mapping[str, str]]
    offers: Mapping[str, float]


class NodeRow(Answer, frozen=True, kw_only=True):
    """A node.

    It is `down` if it is unready or unreachable, and `held` if some of its capacity is kept for a workload that waits.
    """

    name: str
    gpu_model: str
    gpus: int
    cordoned: bool
    down: bool = False
    held: bool
    allocatable: Mapping[str, float]
    used: Mapping[str, float]
    tenants: list[Tenant]
    reservations: list[Reserved] = []
    detail: NodeDetail | None = None


class WorkloadRow(Answer, frozen=True, kw_only=True):
    """A workload. `requests` sums its pods that have not ended, and `since` is when it began to wait or to run.

    If some of its pods wait, `place` is its place in its queue, from 1, and `reason` and `message` say why.
    """

    workload: Ref
    queue: str
    state: State
    priority: int
    pods: int
    placed: int
    requests: Mapping[str, float]
    created: str
    since: str
    place: int | None
    reason: str
    message: str


class Shortage(Answer, frozen=True, kw_only=True):
    """A queue's limit that leaves too little."""

    queue: str
    resource: str
    pool: str
    limit: float
    left: float
    needed: float
    short_by: float


class Objection(Answer, frozen=True, kw_only=True):
    """A reason why nodes refuse a pod. A node counts under the first filter that refuses it, once for each reason."""

    plugin: str
    reason: str
    nodes: int


class Change(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """One suggested change. docs/api.md lists the actions, and what the other fields mean for each."""

    action: str
    target: str = ""
    resource: str = ""
    pool: str = ""
    value: str = ""


class Suggestion(Answer, frozen=True, kw_only=True):
    """Changes that together would start a workload now, and how many pods that would evict."""

    message: str
    changes: list[Change]
    evicts: int


class Eviction(Answer, frozen=True, kw_only=True):
    """An eviction of a workload's pods.

    `rule` is Priority, Reclaim, or the reason of its Event where there was no preemptor. `by` is the preemptor, or None
    if there was none or the asker may not see it.
    """

    time: str
    pods: int
    rule: str
    by: Ref | None
    by_queue: str
    message: str


class Explanation(Answer, frozen=True, kw_only=True):
    """Why a workload is in its state. `message` is the short answer.

    - `placed`: how many of its pods have nodes.
    - `place`: from 1, among the `waiting_in_queue`.
    - `outlook`: what `expected_start` assumes, or why that is unknown.
    - `eviction`: the latest.
    - `complete`: False if the time ran out, so that there may be more suggestions.
    """

    as_of: Moment
    workload: Ref
    queue: str = ""
    state: State | Literal["Gone"]
    placed: int = 0
    reason: str
    message: str
    shortages: list[Shortage] = []
    objections: list[Objection] = []
    nodes: int = 0
    place: int | None = None
    waiting_in_queue: int = 0
    expected_start: str | None = None
    outlook: str = ""
    suggestions: list[Suggestion] = []
    eviction: Eviction | None = None
    complete: bool = True


class Happening(Answer, frozen=True, kw_only=True):
    """One event of the event feed, or of a workload's history.

    - `type`: Created, Waiting, Reserved, Released, Admitted, Placed, BindFailed, Evicted, Preempting, Succeeded,
      Failed, Deleted, NodeChanged, Changed, Restarted or Gap. Later versions may add more.
    - `about`: None for what concerns the whole cluster.
    - `state`: in a history, the workload's state from here on.
    """

    seq: int
    time: str
    type: str
    about: Ref | None
    reason: str = ""
    message: str = ""
    state: State | Literal["Gone", ""] = ""


class Happenings(Answer, frozen=True, kw_only=True):
    """A part of the event feed. `cursor` is for `after`, and moves with every record, also those that give no item."""

    items: list[Happening]
    cursor: str
    more: bool


class QueueUsage(Answer, frozen=True, kw_only=True):
    """A queue's usage in a period. Waits are seconds, of the workloads that started in it. `waiting` is at its end."""

    queue: str
    gpu_hours: float
    cpu_hours: float
    started: int
    median_wait: float | None
    p95_wait: float | None
    longest_wait: float | None
    evicted_pods: int
    waiting: int


class Interval(Answer, frozen=True):
    """A part of a report's period."""

    since: str
    until: str


class Usage(Answer, frozen=True, kw_only=True):
    """Usage by queue in a period, of which the log lacks `missing` seconds: those in `lacks`.

    A utilisation is the part of the nodes' GPUs or cores that was allocated, or None if they had none.
    """

    since: str
    until: str
    items: list[QueueUsage]
    total: QueueUsage
    gpu_utilisation: float | None
    cpu_utilisation: float | None
    missing: float
    lacks: list[Interval] = []


class Hours(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """What was used under one value of each key that was asked for. `hours` has every resource.

    A `subtotal` sums up a queue's subtree. The other rows add up to the total.
    """

    queue: str | None = None
    user: str | None = None
    namespace: str | None = None
    pool: str | None = None
    model: str | None = None
    day: str | None = None
    parent: str | None = None
    subtotal: bool
    gpu_hours: float
    cpu_hours: float
    memory_gib_hours: float
    hours: Mapping[str, float]


class UsageTotals(Answer, frozen=True, kw_only=True):
    """Hours in a period. No controller watched for `missing` seconds of it: those in `lacks`."""

    since: str
    until: str
    by: list[str]
    items: list[Hours]
    total: Hours
    missing: float
    lacks: list[Interval]


class Outcome(Answer, frozen=True, kw_only=True):
    """What a what-if does to one workload, which is None where the asker may not see it.

    `time` is when it starts or is evicted, or for one that waits, when it is expected to start.
    """

    workload: Ref | None
    queue: str
    pods: int
    nodes: list[str] = []
    time: str | None = None
    reason: str = ""
    message: str = ""


class Prediction(Answer, frozen=True, kw_only=True):
    """What the change brings about that would not have happened anyway."""

    as_of: Moment
    starts: list[Outcome]
    waits: list[Outcome]
    evictions: list[Outcome]
    notes: list[str]


def number(resource: str, amount: float) -> float:
    """Convert an amount to the API's units: cores for millicores."""
    return round(amount / 1000 if resource == "cpu" else float(amount), 3)


def numbers(resources: Resources) -> dict[str, float]:
    return {name: number(name, amount) for name, amount in sorted(resources.items()) if amount and name != "pods"}
