"""The API's answers. Times are RFC 3339, and amounts are numbers of cores, bytes or devices."""

from collections.abc import Mapping
from typing import Generic, Literal, TypeVar

import msgspec

from moorage.core.model.resources import Resources

T = TypeVar("T")

State = Literal["Waiting", "Running", "Finished"]


class Answer(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Moment(Answer, frozen=True):
    """The last record that an answer knows of, and the time that it is about."""

    seq: int
    time: str
    # For `events`, to go on from here.
    cursor: str


class Page(Answer, Generic[T], frozen=True, kw_only=True):
    as_of: Moment
    items: list[T]
    # In all its pages; and how many more there are in namespaces that the asker may not see.
    total: int
    hidden: int = 0
    # Empty on the last page.
    continue_: str = msgspec.field(default="", name="continue")


class Ref(Answer, frozen=True):
    kind: str
    namespace: str
    name: str


class Overview(Answer, frozen=True, kw_only=True):
    as_of: Moment
    # How far back the log goes, and the present.
    oldest: str
    now: str
    # Those that the asker may see, or None for all.
    namespaces: list[str] | None
    nodes: int
    running: int
    waiting: int
    capacity: Mapping[str, float]
    used: Mapping[str, float]


class Quota(Answer, frozen=True, kw_only=True):
    resource: str
    # A pool or a flavor. Empty for the whole cluster.
    pool: str
    used: float
    pending: float
    guarantee: float
    share: float
    limit: float | None


class QueueRow(Answer, frozen=True, kw_only=True):
    """Each comes after its parent. Its figures include the queues below it."""

    name: str
    parent: str
    state: str
    problem: str
    running: int
    waiting: int
    quotas: list[Quota]


class Tenant(Answer, frozen=True, kw_only=True):
    """What one workload has of a node."""

    # Empty for another scheduler's pods.
    queue: str
    # None for those, and where the asker may not see it.
    workload: Ref | None
    pods: int
    requests: Mapping[str, float]
    # Pairs of a device and the part of it. The numbers are for show, since the kubelet picks the devices.
    devices: list[tuple[int, float]]


class NodeRow(Answer, frozen=True, kw_only=True):
    name: str
    gpu_model: str
    gpus: int
    cordoned: bool
    # Some of its room is kept for a workload that waits.
    held: bool
    allocatable: Mapping[str, float]
    used: Mapping[str, float]
    tenants: list[Tenant]


class WorkloadRow(Answer, frozen=True, kw_only=True):
    workload: Ref
    queue: str
    state: State
    priority: int
    pods: int
    placed: int
    # Of all its pods that have not ended.
    requests: Mapping[str, float]
    created: str
    # When it began to wait or to run.
    since: str
    # Where some of its pods wait: its place in its queue from 1, and why.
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
    """Each node counts under the first filter that refuses it, once for each of that filter's reasons."""

    plugin: str
    reason: str
    nodes: int


class Change(Answer, frozen=True, kw_only=True, omit_defaults=True):
    """docs/api.md lists the actions, and what the other fields mean for each."""

    action: str
    target: str = ""
    resource: str = ""
    pool: str = ""
    value: str = ""


class Suggestion(Answer, frozen=True, kw_only=True):
    message: str
    changes: list[Change]
    # How many pods it would have evicted.
    evicts: int


class Eviction(Answer, frozen=True, kw_only=True):
    time: str
    pods: int
    # Priority, Reclaim, or the reason of its Event where no rival was behind it.
    rule: str
    # Who got the room. None if nobody did, or if the asker may not see it.
    by: Ref | None
    by_queue: str
    message: str


class Explanation(Answer, frozen=True, kw_only=True):
    as_of: Moment
    workload: Ref
    queue: str = ""
    state: State | Literal["Gone"]
    # How many of its pods have nodes.
    placed: int = 0
    reason: str
    # The short answer.
    message: str
    shortages: list[Shortage] = []
    objections: list[Objection] = []
    nodes: int = 0
    # From 1, among so many that wait in its queue.
    place: int | None = None
    waiting_in_queue: int = 0
    expected_start: str | None = None
    # What that assumes, or why it is unknown.
    outlook: str = ""
    suggestions: list[Suggestion] = []
    # The latest.
    eviction: Eviction | None = None
    # False if its time ran out, so that there may be more suggestions.
    complete: bool = True


class Happening(Answer, frozen=True, kw_only=True):
    seq: int
    time: str
    # Created, Waiting, Reserved, Released, Admitted, Placed, BindFailed, Evicted, Preempting, Succeeded, Failed,
    # Deleted, NodeChanged, Changed, Restarted or Gap. Later versions may add more.
    type: str
    # None for what concerns the whole cluster.
    about: Ref | None
    reason: str = ""
    message: str = ""
    # In a history, the workload's state from here on.
    state: State | Literal["Gone", ""] = ""


class Happenings(Answer, frozen=True, kw_only=True):
    items: list[Happening]
    # For `after`. It moves with every record, also those that give no item.
    cursor: str
    more: bool


class QueueUsage(Answer, frozen=True, kw_only=True):
    """Waits are seconds, of the workloads that started in the period."""

    queue: str
    gpu_hours: float
    cpu_hours: float
    started: int
    median_wait: float | None
    p95_wait: float | None
    longest_wait: float | None
    evicted_pods: int
    # At the end of the period.
    waiting: int


class Usage(Answer, frozen=True, kw_only=True):
    since: str
    until: str
    items: list[QueueUsage]
    total: QueueUsage
    # The part of the nodes' GPUs and cores that was allocated, or None if they had none.
    gpu_utilisation: float | None
    cpu_utilisation: float | None
    # The seconds of the period that the log lacks.
    missing: float


class Outcome(Answer, frozen=True, kw_only=True):
    # None where the asker may not see it.
    workload: Ref | None
    queue: str
    pods: int
    nodes: list[str] = []
    # When it starts or is evicted. For one that waits, when it is expected to start.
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
    return round(amount / 1000 if resource == "cpu" else float(amount), 3)


def numbers(resources: Resources) -> dict[str, float]:
    return {name: number(name, amount) for name, amount in sorted(resources.items()) if amount and name != "pods"}
