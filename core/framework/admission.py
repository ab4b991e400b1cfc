"""Queues that admit whole jobs on the quota of flavors, before those have pods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from moorage.core.model.node import Taint
from moorage.core.model.pod import Toleration
from moorage.core.model.queue import Amounts
from moorage.core.model.workload import Workload

if TYPE_CHECKING:
    from moorage.core.planning.queues.info import QueueInfo


@dataclass(frozen=True, kw_only=True)
class Flavor:
    """A pool that a job is assigned, whatever other flavors its nodes are in. No `Pool` may have its name."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    # The job's pods are given these.
    tolerations: tuple[Toleration, ...] = ()
    # An autoscaler adds its nodes, so quota alone admits a job.
    scalable: bool = False
    # The node labels of its topology, from wide to narrow.
    levels: tuple[str, ...] = ()


@dataclass(frozen=True)
class ResourceGroup:
    """Each role gets one of these flavors for all of these resources."""

    resources: tuple[str, ...]
    flavors: tuple[Flavor, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Contest:
    """A job that asks to be admitted, and an admitted one whose going could help: its own queue's, or a borrower."""

    asker: Workload
    victim: Workload
    asked: Amounts
    held: Amounts
    # The queues where their paths part, which are one if they have the same.
    ours: "QueueInfo"
    theirs: "QueueInfo"
    # The usage of each, without the victims so far.
    our_usage: Amounts
    their_usage: Amounts
    # The asker will stay within the guarantee of `ours`, or of a queue below that.
    entitled: bool


@dataclass(frozen=True, kw_only=True)
class Admission:
    """How a queue admits. Its functions must compare equal where they do the same."""

    # A resource that none covers keeps a job out, but for `pods`.
    groups: tuple[ResourceGroup, ...] = ()
    # Whether to take the first flavor that fits by borrowing, or by evicting, and not look for one that fits without.
    borrow_first: bool = True
    evict_first: bool = False
    # Where none fits without, whether to evict rather than borrow.
    rather_evict: bool = False
    # Gives the cost of evicting the victim, the lowest going first, or None if it may stay. Without it, all may.
    judge: Callable[[Contest], tuple[float, ...] | None] | None = None
    # The child with the lowest key goes next. Without it, the jobs of all below it go as if they were in one queue.
    order: "Callable[[QueueInfo], tuple[float, ...]] | None" = None
