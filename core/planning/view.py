"""What plugins may read of the plan in progress."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from moorage.core.framework.jobs import JobInfo
from moorage.core.framework.plugin import StateSlice
from moorage.core.model.gpus import GPU, THOUSANDTHS, cost_of
from moorage.core.model.hold import Hold
from moorage.core.model.meta import object_key
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind, Object
from moorage.core.model.pod import AffinityTerm, Cause, Pod
from moorage.core.model.queue import Account, Pool
from moorage.core.model.resources import add
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Allocation, Workload
from moorage.core.nodes.arrays import NodeInfo, Nodes, node_info
from moorage.core.nodes.pod_index import UNPREPARED, PodQuery
from moorage.core.planning.memo import Memo
from moorage.core.planning.queues.info import QueueInfo

if TYPE_CHECKING:
    from moorage.core.planning.queues.queues import Queues

T = TypeVar("T")
D = TypeVar("D")

_by_key = attrgetter("key")


class GroupInfo(NamedTuple):
    # As the API server has them, and so without the nodes that are only decided.
    pods: list[Pod]
    # False while its booking waits; and why that does, or else the first of its pods.
    enqueued: bool
    cause: Cause | None


class View:
    """A read-only view. Pods that the plan has placed tentatively, such as a gang's earlier members, are in it."""

    def __init__(self, memo: Memo, queues: "Queues") -> None:
        self._memo = memo
        self._queues = queues
        # For each kind, the objects that it was made from.
        self._by_namespace: dict[str, tuple[object, dict[str, list[Object[Any]]]]] = {}
        self._digests: dict[object, tuple[object, Any]] = {}

    @property
    def nodes(self) -> Nodes:
        return Nodes(self._memo.table, self._memo.index)

    def node(self, name: str) -> NodeInfo | None:
        row = self._memo.table.rows.get(name)
        return None if row is None else node_info(self._memo.table, row)

    def pods(
        self,
        selector: Selector | None = None,
        *,
        where: Callable[[Pod], bool] | None = None,
        with_affinity: bool = False,
    ) -> list[Pod]:
        """List the pods that hold room on nodes. `with_affinity` visits only those with inter-pod affinity terms."""
        index, query = self._memo.index, PodQuery(selector=selector or Selector())
        found = filter(query.matches, index.with_affinity.values()) if with_affinity else index.matching(query)
        return sorted(filter(where, found), key=_by_key)

    def claimants(self, namespace: str, claim: str) -> list[Pod]:
        """List the pods that hold room on nodes and mount this claim."""
        return self._memo.index.tagged(object_key(namespace, claim))

    def unprepared(self) -> list[Pod]:
        """List the pods with claims that are not bound yet, and have an allotment that lasts only until they are."""
        return self._memo.index.tagged(UNPREPARED)

    def grain(self, resource: str) -> int:
        """Return into how many parts a unit is divided among queues: 1,000 for GPUs while any are shared."""
        return THOUSANDTHS if resource == GPU and self._queues.ledger.sharers else 1

    def terms_selecting(self, pod: Pod) -> list[AffinityTerm]:
        """List the distinct affinity terms of placed pods that select this pod."""
        if not self._memo.index.with_affinity:
            return []
        terms, labels = self._memo.index.terms_that_may_select(pod), self.namespace_labels(pod.namespace)
        return sorted((term for term in terms if term.selects(pod, labels)), key=msgspec.msgpack.encode)

    def workload(self, pod: Pod) -> Workload | None:
        """Return None for another scheduler's pod."""
        key = self._workload_key(pod)
        return self._memo.state.workloads[key].workload() if key else None

    def allocation(self, pod: Pod) -> Allocation:
        """Return what the pod's workload holds on nodes."""
        key = self._workload_key(pod)
        if key is None:
            return Allocation(0, {})
        tentative = (cost_of(other) for other in self._memo.tentative if self._workload_key(other) == key)
        held = reduce(add, tentative, self._memo.state.workloads[key].allocated)
        return Allocation(held.get("pods", 0), held)

    def queues(self) -> list[QueueInfo]:
        return [self._queues.info(book) for _, book in sorted(self._queues.ledger.tree.books.items())]

    def taken(self, account: Account) -> int:
        """Return what all pods hold of it, whoever bound them."""
        tallies = (book.total for book in self._queues.ledger.tree.root.children.values())
        ours = sum(each.allocated.get(account, 0) + each.leaving.get(account, 0) for each in tallies)
        return ours + self._queues.ledger.capacity.foreign.get(account, 0)

    def group(self, kind: str, name: str, namespace: str) -> GroupInfo:
        """Return how the workload of these names stands. It is for projectors."""
        state, key = self._memo.state, f"{namespace}/{kind}/{name}"
        workload_pods, unqueued = state.workloads.get(key), self._queues.lobby.objection(key)
        members = (
            [member for group in workload_pods.groups.values() for member in group.values()] if workload_pods else []
        )
        pods = sorted((state.pods[each.pod.key] for each in members if not each.pod.expected), key=_by_key)
        cause = unqueued or next(filter(None, (state.causes.get(pod.key) for pod in pods)), None)
        return GroupInfo(pods, unqueued is None, cause)

    def pools(self) -> list[Pool]:
        return list(self._queues.ledger.capacity.pools.values())

    def capacity(self, account: Account) -> int:
        """Return what the nodes in service offer of a (pool, resource), with scalable pools at their maximum."""
        return self._queues.ledger.capacity.size(account)

    def holds(self) -> list[Hold]:
        return sorted(self._memo.state.holds.values(), key=_by_key)

    def jobs(self) -> list[JobInfo]:
        """List the jobs that need admission."""
        state = self._memo.state
        return [state.jobs[key].info(state) for key in sorted(state.jobs) if state.jobs[key].resolved.terms.queue]

    @property
    def time(self) -> float:
        """That of the last record. It is for projectors: a rule that read it would not be asked again as it moves."""
        return self._memo.state.time

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.get(NAMESPACE, name)
        return namespace.labels if namespace else {}

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        """Look up an object of a watched kind other than Pod and Node."""
        return self._objects(kind).get(object_key(namespace, name))

    def objects(self, kind: Kind[T], namespace: str | None = None) -> list[Object[T]]:
        objects = self._objects(kind)
        if namespace is None:
            return sorted(objects.values(), key=_by_key)
        if not objects:
            return []
        if kind.id not in self._by_namespace or self._by_namespace[kind.id][0] is not objects:
            self._by_namespace[kind.id] = objects, {}
            for each in self.objects(kind):
                self._by_namespace[kind.id][1].setdefault(each.namespace, []).append(each)
        return list(self._by_namespace[kind.id][1].get(namespace, ()))

    def digest(self, kind: Kind[T], work_out: Callable[[list[Object[T]]], D]) -> D:
        """Return what a function, which must be the same one each time, makes of a kind's objects. It is cached."""
        objects = self._objects(kind)
        if work_out not in self._digests or self._digests[work_out][0] is not objects:
            self._digests[work_out] = objects, work_out(self.objects(kind))
        digest: D = self._digests[work_out][1]
        return digest

    def slice(self, owned: StateSlice[T]) -> T:
        value: T = self._memo.state.slices.get(owned.name, owned.initial)
        return value

    def _objects(self, kind: Kind[Any]) -> Mapping[str, Object[Any]]:
        if kind.id in (POD.id, NODE.id):
            raise ValueError("pods and nodes have methods of their own")
        return self._memo.state.objects(kind.id)

    def _workload_key(self, pod: Pod) -> str | None:
        member = self._memo.state.members.get(pod.key)
        return member.workload_key if member else None
