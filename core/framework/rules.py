"""The rules that judge pods and nodes."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from moorage.core.framework.plugin import Uses
from moorage.core.framework.view import View
from moorage.core.model.base import Value, require
from moorage.core.model.pod import Cause, Pod
from moorage.core.nodes.arrays import NodeInfo, Nodes
from moorage.core.nodes.table import IntArray, Mask

# Fine enough that a small pod still shows on a large node.
MAX_SCORE = 10_000


def normalize(scores: ArrayLike, *, reverse: bool = False, top: int = MAX_SCORE) -> IntArray:
    """Scale scores so that the highest is `top`, rounding down. With `reverse`, the highest gets 0 instead.

    If any score is negative, all are first raised so that the lowest is 0. Scores that are all 0 stay so.
    """
    scaled = np.asarray(scores, np.int64)
    lowest, highest = int(scaled.min(initial=0)), int(scaled.max(initial=0))
    if lowest:
        scaled = scaled - lowest
        highest = int(scaled.max())
    if highest:
        # Amounts of memory are large enough for the product to overflow.
        exact = scaled if highest * top < 2**63 else scaled.astype(object)
        scaled = (exact * top // highest).astype(np.int64, copy=False)
    return top - scaled if reverse else scaled


# A pseudo-field for `reads`: those of the pod's labels that some pod's affinity or spread selects by. Unlike
# "labels", it does not tell apart pods that differ only in an index or a hash.
SELECTED_LABELS = "selected_labels"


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
    uses: Uses = ()
    # If given, the rule is asked only about pods for which this is true.
    when: Callable[[Pod], object] | None = None


@dataclass(frozen=True, eq=False)
class Precheck(Rule):
    """Holds a pod back whatever the node, by returning the cause. It must not read nodes or other pods."""

    check: Callable[[Pod, View], Cause | None]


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
    room: Callable[[Sequence[tuple[Pod, int]], IntArray, Nodes, View], IntArray | int | None] | None = None
    # True if it refuses every node that lacks the pod's requests, so that a retry can wait until some node has them.
    enforces_requests: bool = False
    # Says more about one refused node, when someone asks.
    detail: Callable[[Pod, NodeInfo], Sequence[str]] | None = None


@dataclass(frozen=True, eq=False)
class Filter(FilterRule):
    """Judges one node. It is spared those that earlier filters have refused, where that is already known."""

    check: Callable[[Pod, NodeInfo, View], Refusal | None]


@dataclass(frozen=True, eq=False)
class ArrayFilter(FilterRule):
    """Judges many nodes at once: it yields each refusal with a mask of the nodes that it refuses.

    With `Depends.NODE` or `Depends.LOAD` it is given only the nodes that changed; otherwise, all.
    """

    check: Callable[[Pod, Nodes, View], Iterable[tuple[Refusal, Mask]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreRule(NodeRule):
    weight: int = 1
    # Maps the raw scores of the nodes that passed every filter onto 0..MAX_SCORE. Without it they are clipped.
    normalize: Callable[[IntArray], IntArray] | None = None


@dataclass(frozen=True, eq=False)
class Scorer(ScoreRule):
    """Scores one node that passed every filter. Higher is better."""

    score: Callable[[Pod, NodeInfo, View], int]


@dataclass(frozen=True, eq=False)
class ArrayScorer(ScoreRule):
    """Scores many nodes at once, refused ones too; it is given them as an `ArrayFilter` is. None means all zeros."""

    score: Callable[[Pod, Nodes, View], IntArray | None]


@dataclass(frozen=True, eq=False)
class Allotter(Rule):
    """Picks what a pod gets on the one node that it is given, which has passed the filters. It becomes `allotted`.

    A later allotter's key replaces an earlier one's. A search does not try other picks.
    """

    allot: Callable[[Pod, Nodes, View], Mapping[str, str]]
