"""What must be done in the cluster between a decision and its binds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import replace

from moorage.core.framework.plugin import StateSlice
from moorage.core.model.base import NOTHING
from moorage.core.model.meta import object_key
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.selectors import Selector

if TYPE_CHECKING:
    from moorage.core.state.cluster import ClusterState

T = TypeVar("T")


class Site:
    """The cluster as it is now, with the pods whose binds are decided on their nodes."""

    def __init__(self, state: "ClusterState", pool: Selector, swept: Collection[str] = ()) -> None:
        self._state = state
        self._pool = pool
        self._swept = swept

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        return self._state.objects(kind.id).get(object_key(namespace, name))

    def node(self, name: str) -> Node | None:
        return self._state.nodes.get(name)

    def is_ours(self, node: str) -> bool:
        """False for one that `--node-selector` leaves to another instance."""
        return (found := self.node(node)) is None or self._pool.matches(found.labels)

    def pod(self, key: str) -> Pod | None:
        """One that a sweep has picked is terminating from then on."""
        pod = member.pod if (member := self._state.members.get(key)) else None
        return replace(pod, terminating=True) if pod and pod.uid in self._swept else pod

    def pods_on(self, node: str) -> tuple[Pod, ...]:
        return self._state.loads.get(node, NO_USAGE).pods

    def slice(self, owned: StateSlice[T]) -> T:
        value: T = self._state.slices.get(owned.name, owned.initial)
        return value


@dataclass(frozen=True)
class Write:
    """Creates an object, or edits the one with this uid in place. An edit raises ValueError if it no longer should."""

    kind: Kind[Any]
    name: str
    namespace: str = ""
    _: KW_ONLY
    create: Mapping[str, Any] | None = None
    edit: Callable[[dict[str, Any]], None] | None = None
    uid: str = ""
    # What it means if the write is still wanted some seconds after it went through.
    undone: str


class Progress(NamedTuple):
    # None once the pod is ready. Each of the writes is sent once.
    waiting: Cause | None = None
    writes: Sequence[Write] = ()
    # For a pod that is ready: they land on it with its bind, and the warning becomes an Event.
    annotations: Mapping[str, str] = NOTHING
    warning: Cause | None = None


@dataclass(frozen=True)
class Preparer:
    """Is asked about a decided pod until it is ready. No member of a gang is bound before all are.

    If it raises ValueError or runs out of time, the gang gives its room up and is tried again later.
    """

    prepare: Callable[[Pod, Site], Progress]
    _: KW_ONLY
    when: Callable[[Pod], object]
    seconds: float
    # Picks pods that it once created and that are now to be deleted. It is asked about once a second.
    sweep: Callable[[Site], Iterable[Pod]] | None = None
