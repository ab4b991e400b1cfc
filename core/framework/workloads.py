"""From pods to workloads, and the order of those."""

from collections.abc import Callable
from dataclasses import dataclass

from moorage.core.model.pod import Pod
from moorage.core.model.workload import Membership, Workload


@dataclass(frozen=True)
class Grouper:
    """Says which workload a pod belongs to, or None to leave it to the next grouper."""

    group: Callable[[Pod], Membership | None]


@dataclass(frozen=True)
class Annotator:
    """Adds what the pod says of its queue, time limit and the like. It returns the membership, changed or not."""

    annotate: Callable[[Pod, Membership], Membership]


@dataclass(frozen=True)
class Order:
    """Workloads with a lower key are tried first."""

    key: Callable[[Workload], float]
