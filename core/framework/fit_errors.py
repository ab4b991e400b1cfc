"""Why no node would do: counted over nodes, or node by node."""

from collections import Counter
from collections.abc import Mapping

from moorage.core.framework.rules import Refusal
from moorage.core.model.base import Value

NO_NODES = "no nodes with enough resources were found"

# Reasons may name taints, of which each node can have its own.
_MOST_REASONS = 20


class FitError(Value, frozen=True):
    """Why one pod does not fit one node."""

    pod: str
    node: str
    refusals: tuple[Refusal, ...]
    # What was asked, what is used and what there is, where the filter can say; else its reasons again.
    details: tuple[str, ...]

    def __str__(self) -> str:
        reasons = ". \n".join(refusal.reason for refusal in self.refusals)
        return f"Pod {self.pod} cannot be scheduled on node {self.node}. reasons: {reasons}"


class FitErrors(Value, frozen=True):
    """Why one pod fits no node."""

    by_node: Mapping[str, FitError]
    header: str = NO_NODES

    def __str__(self) -> str:
        reasons = Counter(refusal.reason for error in self.by_node.values() for refusal in error.refusals)
        return summarize(reasons, self.header)

    def detailed(self) -> str:
        lines = [f"\n<{node}>: {', '.join(error.details)}." for node, error in self.by_node.items()]
        return "".join(sorted([f"\n{self.header}.", *lines]))


def summarize(nodes_by_reason: Mapping[str, int], header: str = NO_NODES) -> str:
    if not nodes_by_reason:
        return header
    commonest = sorted(nodes_by_reason.items(), key=lambda item: (-item[1], item[0]))
    items = sorted(f"{count} {reason}" for reason, count in commonest[:_MOST_REASONS])
    if rest := len(commonest) - len(items):
        items.append(f"and {rest} rarer reasons")
    return f"{header}: " + ". \n".join(items) + "."
