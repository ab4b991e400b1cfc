"""What plugins may read of the cluster while the planner decides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from moorage.core.framework.jobs import JobInfo
from moorage.core.framework.plugin import Patch, StateSlice
from moorage.core.framework.queues import QueueInfo
from moorage.core.model.device_index import DeviceIndex
from moorage.core.model.hold import Hold
from moorage.core.model.objects import Kind, Object
from moorage.core.model.past_usage import PastUsage
from moorage.core.model.pod import AffinityTerm, Cause, Pod
from moorage.core.model.queue import Account, NodeReservation, Pool
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Allocation, Workload
from moorage.core.nodes.arrays import NodeInfo, Nodes

T = TypeVar("T")
D = TypeVar("D")


class GroupInfo(NamedTuple):
    """The status of a group, such as a PodGroup, for a projector to show.

    Attributes:
        pods: Its pods as the API server has them, so a bind that is only decided does not show.
        enqueued: False while its booking waits.
        cause: Why its booking waits, or else why the first of its waiting pods does.
    """

    pods: list[Pod]
    enqueued: bool
    cause: Cause | None


class View(Protocol):
    """A read-only view. Pods that the plan has placed tentatively, such as a gang's earlier members, are in it."""

    @property
    def nodes(self) -> Nodes:
        """All the nodes, as arrays."""

    def node(self, name: str) -> NodeInfo | None: ...

    def pods(
        self,
        selector: Selector | None = None,
        *,
        where: Callable[[Pod], bool] | None = None,
        with_affinity: bool = False,
    ) -> list[Pod]:
        """List the pods that occupy nodes. `with_affinity` visits only those with inter-pod affinity terms."""

    def claimants(self, namespace: str, claim: str) -> list[Pod]:
        """List the pods that occupy nodes and mount this claim."""

    def unprepared(self) -> list[Pod]:
        """List the placed pods whose volumes have been chosen, and whose claims are not yet bound to those."""

    @property
    def devices(self) -> DeviceIndex:
        """The pools and claims of DRA. A node's own are in `Node.devices`, and a pod's in `Pod.devices`."""

    def device_sharers(self) -> list[Pod]:
        """List the placed and held pods that share a ResourceClaim, or may have a device that other nodes reach."""

    def grain(self, resource: str) -> int:
        """Return into how many parts a unit is divided among queues: 1,000 for GPUs while any are shared."""

    def terms_selecting(self, pod: Pod) -> list[AffinityTerm]:
        """List the distinct affinity terms of placed pods that select this pod."""

    def workload(self, pod: Pod) -> Workload | None:
        """Return the pod's workload, or None for another scheduler's pod."""

    def allocation(self, pod: Pod) -> Allocation:
        """Return what the pod's workload holds on nodes."""

    def queues(self) -> list[QueueInfo]:
        """List the queues in name order."""

    def queue(self, name: str) -> QueueInfo | None:
        """Return a queue that is declared, or that some pod names."""

    def taken(self, account: Account) -> int:
        """Return what all pods hold of a (pool, resource), whichever scheduler bound them."""

    def group(self, kind: str, name: str, namespace: str) -> GroupInfo:
        """Return the status of the workload with this kind and name. It is for projectors."""

    def pools(self) -> list[Pool]: ...

    def reservations(self) -> list[NodeReservation]: ...

    def capacity(self, account: Account) -> int:
        """Return what the nodes in service offer of a (pool, resource), with scalable pools at their maximum."""

    def holds(self) -> list[Hold]:
        """List the holds: the capacity and quota that are kept for pods that cannot start yet."""

    def jobs(self) -> list[JobInfo]:
        """List the jobs that need admission."""

    def past_usage(self, tenant: str) -> PastUsage:
        """Return a tenant's usage as it was last sampled. Its time is 0 if it has never had any."""

    @property
    def time(self) -> float:
        """The time of the last record. Only projectors may read it, since no rule is run again as time passes."""

    def namespace_labels(self, name: str) -> Mapping[str, str]: ...

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        """Look up an object of a watched kind other than Pod and Node."""

    def objects(self, kind: Kind[T], namespace: str | None = None) -> list[Object[T]]: ...

    def digest(self, kind: Kind[T], work_out: Callable[[list[Object[T]]], D]) -> D:
        """Return what a function, which must be the same one each time, makes of a kind's objects. It is cached."""

    def slice(self, owned: StateSlice[T]) -> T:
        """Return the state that a plugin keeps for itself."""


@dataclass(frozen=True)
class Projector:
    """Says what objects should show, such as a queue's status, as patches.

    It is asked at most once a second, and a patch is sent when it is new. While nothing happens it is not asked at
    all, unless it shows what `drifts` with time.
    """

    project: Callable[[View], Iterable[Patch]]
    drifts: bool = False
