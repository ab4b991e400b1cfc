"""The cluster state as the plugins' preparers see it."""

from collections.abc import Collection
from typing import Any, TypeVar

from msgspec.structs import replace

from moorage.core.framework.plugin import StateSlice
from moorage.core.model.device_index import DeviceIndex
from moorage.core.model.dra import Results
from moorage.core.model.meta import object_key
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.model.selectors import Selector
from moorage.core.model.start_terms import StartTerms
from moorage.core.state.cluster import ClusterState

T = TypeVar("T")


class ClusterSite:
    """A `Site` over one state. `pool` selects our nodes, and `deleting` has the uids of pods that are being deleted."""

    def __init__(self, state: ClusterState, pool: Selector, deleting: Collection[str] = ()) -> None:
        self._state = state
        self._pool = pool
        self._deleting = deleting

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        return self._state.objects(kind.id).get(object_key(namespace, name))

    @property
    def devices(self) -> DeviceIndex:
        return self._state.devices

    @property
    def time(self) -> float:
        return self._state.time

    def node(self, name: str) -> Node | None:
        return self._state.nodes.get(name)

    def is_ours(self, node: str) -> bool:
        return (found := self.node(node)) is None or self._pool.matches(found.labels)

    def pod(self, key: str) -> Pod | None:
        pod = member.pod if (member := self._state.members.get(key)) else None
        return replace(pod, terminating=True) if pod and pod.uid in self._deleting else pod

    def allocation_mark(self, pod: Pod) -> dict[str, Any]:
        return Results.config_for(self._state.start_terms.get(pod.key) or StartTerms())

    def pods_on(self, node: str) -> tuple[Pod, ...]:
        return self._state.loads.get(node, NO_USAGE).pods

    def slice(self, owned: StateSlice[T]) -> T:
        value: T = self._state.slices.get(owned.name, owned.initial)
        return value
