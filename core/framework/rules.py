"""The rules that judge pods and nodes: prechecks, filters, scorers and allotters."""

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
    """Which part of the cluster a rule's answer about one node can change with. It decides how long that is cached."""

    NODE = enum.auto()
    """That Node object alone."""
    LOAD = enum.auto()
    """That node and the pods on it."""
    TOPOLOGY = enum.auto()
    """Other nodes, the pods on them and namespaces too."""


class Refusal(Value, frozen=True):
    """A filter's reason for rejecting a node.

    Attributes:
        reason: Nodes are counted by it, so it should read like "node(s) were too hot".
        eviction_helps: Evicting pods from the node might lift it.
        plugin: Filled in by the planner.
    """

    reason: str
    eviction_helps: bool = False
    plugin: str = ""

    def __post_init__(self) -> None:
        require(self, reason=str, eviction_helps=bool)


def anybody(pod: Pod, other: Pod) -> bool:
    """The default of `helped_by`: placing any other pod might lift a refusal."""
    return True


def nobody(pod: Pod, other: Pod) -> bool:
    """For `helped_by`: the filter only keeps pods apart, so no arrival lifts a refusal and order does not matter."""
    return False


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """The base of all rules: what one declares so that its answers can be cached. What is undeclared is not cached.

    Attributes:
        reads: The fields of `Pod` that it reads, of any pod. Pods that agree in them share answers.
        uses: The kinds and slices that it reads through the view.
        when: If given, the rule is asked only about pods for which this is true.
    """

    reads: tuple[str, ...] | None = None
    uses: Uses = ()
    when: Callable[[Pod], object] | None = None


@dataclass(frozen=True, eq=False)
class Precheck(Rule):
    """Holds a pod back whatever the node, like kube-scheduler's PreFilter. It must not read nodes or other pods."""

    check: Callable[[Pod, View], Cause | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class NodeRule(Rule):
    """The base of the rules that answer for each node."""

    depends: Depends | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FilterRule(NodeRule):
    """The base of `Filter` and `ArrayFilter`: optional hints that spare the planner work, or explain a refusal.

    Attributes:
        helped_by: Whether placing `other` might lift a refusal of `pod`. It decides which arrivals cause a retry, and
            in which orders a gang's members are tried. `other.node` is empty if it is a fellow member that has yet to
            be placed.
        room: A bound that spares the search for a gang that cannot fit. It is given pods, each with its number of
            copies; at most how many of them each node can take, by the filters before it; and all the nodes. It returns
            a tighter bound for each node, or one for all together, or None.
        enforces_requests: True if it refuses every node that lacks the pod's requests, so that a retry can wait until
            some node has them.
        detail: Says more about one refused node, for `--why`.
    """

    helped_by: Callable[[Pod, Pod], bool] = anybody
    room: Callable[[Sequence[tuple[Pod, int]], IntArray, Nodes, View], IntArray | int | None] | None = None
    enforces_requests: bool = False
    detail: Callable[[Pod, NodeInfo], Sequence[str]] | None = None


@dataclass(frozen=True, eq=False)
class Filter(FilterRule):
    """Accepts or refuses one node. It is not asked about nodes that earlier filters are known to have refused."""

    check: Callable[[Pod, NodeInfo, View], Refusal | None]


@dataclass(frozen=True, eq=False)
class ArrayFilter(FilterRule):
    """Judges many nodes at once: it yields each refusal with a mask of the nodes that it refuses.

    With `Depends.NODE` or `Depends.LOAD` it is given only the nodes that changed; otherwise, all.
    """

    check: Callable[[Pod, Nodes, View], Iterable[tuple[Refusal, Mask]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreRule(NodeRule):
    """The base of `Scorer` and `ArrayScorer`. A node's total is the sum of `weight` times its normalised score.

    Attributes:
        normalize: Maps the raw scores of the nodes that passed every filter onto 0..MAX_SCORE. Without it they are
            clipped.
    """

    weight: int = 1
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
    """Picks a pod's devices or volumes on the node that was chosen for it. The result becomes the pod's `allotted`.

    It is given that node alone. A later allotter's key replaces an earlier one's. A search does not try other picks.
    """

    allot: Callable[[Pod, Nodes, View], Mapping[str, str]]
