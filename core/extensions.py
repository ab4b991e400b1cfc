"""What plugins contribute. Every function in here must be pure: no I/O, clock or randomness, subscribers apart."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from moorage.core.events import Record
from moorage.core.model.base import Value, require
from moorage.core.model.objects import Kind
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Membership, Workload

if TYPE_CHECKING:
    from moorage.core.planning.nodes import NodeInfo, Nodes
    from moorage.core.planning.table import Mask, Numbers
    from moorage.core.planning.view import View

T = TypeVar("T")

# A pseudo-field for `reads`: those of the pod's labels that some pod's affinity or spread selects by. Unlike
# "labels", it does not tell apart pods that differ only in an index or a hash.
SELECTED_LABELS = "selected_labels"


@dataclass(frozen=True, kw_only=True)
class About:
    """How a plugin is set up."""

    # A msgspec struct whose fields all have defaults; the config file's `settings` are checked against it.
    settings: type | None = None
    # Plugins run in rising rank, then by name, unless the config file gives an order.
    rank: int = 1000
    enabled: bool = True


class Depends(enum.Enum):
    """What of the cluster an answer about one node can change with."""

    NODE = enum.auto()
    """That Node object alone."""
    LOAD = enum.auto()
    """That node and the pods on it."""
    TOPOLOGY = enum.auto()
    """Other nodes, the pods on them and namespaces too."""


class Refusal(Value, frozen=True):
    """Why a node will not do. Nodes are counted by reason, so it should read like "node(s) were too hot"."""

    reason: str
    eviction_helps: bool = False
    # Filled in by the planner.
    plugin: str = ""

    def __post_init__(self) -> None:
        require(self, reason=str, eviction_helps=bool)


@dataclass(frozen=True)
class StateSlice(Generic[T]):
    """State that a plugin owns. `reduce` returns the same object for a record that changes nothing."""

    name: str
    _: KW_ONLY
    # A type that msgspec can encode, since the value is saved in snapshots.
    type: Any
    initial: T
    reduce: Callable[[T, Record], T]


def anybody(pod: Pod, other: Pod) -> bool:
    return True


def nobody(pod: Pod, other: Pod) -> bool:
    """For `helped_by`: the filter only keeps pods apart, so no arrival lifts a refusal and order does not matter."""
    return False


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """What a rule declares so that its answers can be cached. What is undeclared is not cached."""

    # The fields of `Pod` that it reads, of any pod. Pods that agree in them share answers.
    reads: tuple[str, ...] | None = None
    # The kinds and slices that it reads through the view.
    uses: tuple[Kind[Any] | StateSlice[Any], ...] = ()
    # If given, the rule is asked only about pods for which this is true.
    when: Callable[[Pod], object] | None = None


@dataclass(frozen=True, eq=False)
class Precheck(Rule):
    """Holds a pod back whatever the node, by returning the cause. It must not read nodes or other pods."""

    check: "Callable[[Pod, View], Cause | None]"


@dataclass(frozen=True, kw_only=True, eq=False)
class NodeRule(Rule):
    depends: Depends | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FilterRule(NodeRule):
    # Whether placing `other` might lift a refusal of `pod`. It decides which arrivals cause a retry, and in which
    # orders a gang's members are tried. `other.node` is empty if it is a fellow member that has yet to be placed.
    helped_by: Callable[[Pod, Pod], bool] = anybody
    # A bound that spares the search for a gang that cannot fit. It is given pods, each with its number of copies; at
    # most how many of them each node can take, by the filters before it; and all the nodes. It returns a tighter bound
    # for each node, or one for all together, or None.
    room: "Callable[[Sequence[tuple[Pod, int]], Numbers, Nodes, View], Numbers | int | None] | None" = None
    # True if it refuses every node that lacks the pod's requests, so that a retry can wait until some node has them.
    enforces_requests: bool = False
    # Says more about one refused node, when someone asks.
    detail: "Callable[[Pod, NodeInfo], Sequence[str]] | None" = None


@dataclass(frozen=True, eq=False)
class Filter(FilterRule):
    """Judges one node. It is spared those that earlier filters have refused, where that is already known."""

    check: "Callable[[Pod, NodeInfo, View], Refusal | None]"


@dataclass(frozen=True, eq=False)
class ArrayFilter(FilterRule):
    """Judges many nodes at once: it yields each refusal with a mask of the nodes that it refuses.

    With `Depends.NODE` or `Depends.LOAD` it is given only the nodes that changed; otherwise, all.
    """

    check: "Callable[[Pod, Nodes, View], Iterable[tuple[Refusal, Mask]]]"


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreRule(NodeRule):
    weight: int = 1
    # Maps the raw scores of the nodes that passed every filter onto 0..MAX_SCORE. Without it they are clipped.
    normalize: "Callable[[Numbers], Numbers] | None" = None


@dataclass(frozen=True, eq=False)
class Scorer(ScoreRule):
    """Scores one node that passed every filter. Higher is better."""

    score: "Callable[[Pod, NodeInfo, View], int]"


@dataclass(frozen=True, eq=False)
class ArrayScorer(ScoreRule):
    """Scores many nodes at once, refused ones too; it is given them as an `ArrayFilter` is. None means all zeros."""

    score: "Callable[[Pod, Nodes, View], Numbers | None]"


@dataclass(frozen=True)
class Grouper:
    """Says which workload a pod belongs to, or None to leave it to the next grouper."""

    group: Callable[[Pod], Membership | None]


@dataclass(frozen=True)
class Order:
    """Workloads with a lower key are tried first."""

    key: Callable[[Workload], float]


@dataclass(frozen=True)
class Field:
    """A field to keep in `extra`, by a dotted path such as `spec.runtimeClassName`."""

    kind: Kind[Any]
    path: str


@dataclass(frozen=True)
class Subscriber:
    """Receives each record once it is durable, on a thread of its own. It may block; if it lags far, it misses some."""

    receive: Callable[[Record], None]
