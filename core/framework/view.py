"""What plugins may read of the cluster while the planner decides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from moorage.core.framework.jobs import JobInfo
from moorage.core.framework.plugin import Patch, StateSlice
from moorage.core.framework.queues import QueueInfo
from moorage.core.model.hold import Hold
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import AffinityTerm, Cause, Pod
from moorage.core.model.queue import Account, Pool
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Allocation, Workload
from moorage.core.nodes.arrays import NodeInfo, Nodes

T = TypeVar("T")
D = TypeVar("D")


class GroupInfo(NamedTuple):
    # As the API server has them, and so without the nodes that are only decided.
    pods: list[Pod]
    # False while its booking waits; and why that does, or else the first of its pods.
    enqueued: bool
    cause: Cause | None


class View(Protocol):
    """A read-only view. Pods that the plan has placed tentatively, such as a gang's earlier members, are in it."""

    @property
    def nodes(self) -> Nodes: ...

    def node(self, name: str) -> NodeInfo | None: ...

    def pods(
        self,
        selector: Selector | None = None,
        *,
        where: Callable[[Pod], bool] | None = None,
        with_affinity: bool = False,
    ) -> list[Pod]:
        """List the pods that hold room on nodes. `with_affinity` visits only those with inter-pod affinity terms."""

    def claimants(self, namespace: str, claim: str) -> list[Pod]:
        """List the pods that hold room on nodes and mount this claim."""

    def unprepared(self) -> list[Pod]:
        """List the pods with claims that are not bound yet, and have an allotment that lasts only until they are."""

    def grain(self, resource: str) -> int:
        """Return into how many parts a unit is divided among queues: 1,000 for GPUs while any are shared."""

    def terms_selecting(self, pod: Pod) -> list[AffinityTerm]:
        """List the distinct affinity terms of placed pods that select this pod."""

    def workload(self, pod: Pod) -> Workload | None:
        """Return None for another scheduler's pod."""

    def allocation(self, pod: Pod) -> Allocation:
        """Return what the pod's workload holds on nodes."""

    def queues(self) -> list[QueueInfo]: ...

    def taken(self, account: Account) -> int:
        """Return what all pods hold of it, whoever bound them."""

    def group(self, kind: str, name: str, namespace: str) -> GroupInfo:
        """Return how the workload of these names stands. It is for projectors."""

    def pools(self) -> list[Pool]: ...

    def capacity(self, account: Account) -> int:
        """Return what the nodes in service offer of a (pool, resource), with scalable pools at their maximum."""

    def holds(self) -> list[Hold]: ...

    def jobs(self) -> list[JobInfo]:
        """List the jobs that need admission."""

    @property
    def time(self) -> float:
        """That of the last record. It is for projectors: a rule that read it would not be asked again as it moves."""

    def namespace_labels(self, name: str) -> Mapping[str, str]: ...

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        """Look up an object of a watched kind other than Pod and Node."""

    def objects(self, kind: Kind[T], namespace: str | None = None) -> list[Object[T]]: ...

    def digest(self, kind: Kind[T], work_out: Callable[[list[Object[T]]], D]) -> D:
        """Return what a function, which must be the same one each time, makes of a kind's objects. It is cached."""

    def slice(self, owned: StateSlice[T]) -> T: ...


@dataclass(frozen=True)
class Projector:
    """Says what objects should show. It is asked at most once a second, and a patch is sent when it is new."""

    project: Callable[[View], Iterable[Patch]]
