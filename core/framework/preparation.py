"""What must be done in the cluster between a decision and its binds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from moorage.core.framework.plugin import StateSlice
from moorage.core.model.base import NOTHING
from moorage.core.model.device_index import DeviceIndex
from moorage.core.model.node import Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod

T = TypeVar("T")


class Site(Protocol):
    """What a `Preparer` sees: the cluster as it is now, with each pod whose bind is decided already on its node."""

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        """Return an object of a watched kind."""

    @property
    def devices(self) -> DeviceIndex:
        """The pools and claims of DRA."""

    @property
    def time(self) -> float:
        """The time of the last record."""

    def node(self, name: str) -> Node | None: ...

    def is_ours(self, node: str) -> bool:
        """Return False for a node that `--node-selector` leaves to another instance."""

    def pod(self, key: str) -> Pod | None:
        """Return a pod by namespace/name. One that a sweep has picked counts as terminating from then on."""

    def allocation_mark(self, pod: Pod) -> dict[str, Any]:
        """Return the entry for a claim's `allocation.devices.config` that says on what terms this pod was given it."""

    def pods_on(self, node: str) -> tuple[Pod, ...]: ...

    def slice(self, owned: StateSlice[T]) -> T:
        """Return the present value of a plugin's own state."""


@dataclass(frozen=True)
class Write:
    """Creates an object, or edits or patches the one with this uid.

    An edit changes the manifest in place, and raises ValueError if it no longer should. A patch is a strategic merge
    patch, which needs no read. A decision's writes to one object are sent in order, and a patch that follows another
    takes effect only if nobody wrote in between.
    """

    kind: Kind[Any]
    name: str
    namespace: str = ""
    _: KW_ONLY
    create: Mapping[str, Any] | None = None
    edit: Callable[[dict[str, Any]], None] | None = None
    patch: Mapping[str, Any] | None = None
    uid: str = ""
    # Tells apart several writes to the same part of one object.
    purpose: str = ""
    # The edit or patch is of the status subresource, and what it changes outside `status` is ignored.
    status: bool = False
    # What it means if the write is still wanted some seconds after it went through, though the watch is up to date.
    undone: str

    def __post_init__(self) -> None:
        if self.status and self.edit is None and self.patch is None:
            raise ValueError("a Write of a status needs an edit or a patch")


class Progress(NamedTuple):
    """A `Preparer`'s answer about one pod.

    Attributes:
        waiting: Why the pod cannot be bound yet. None once it is ready.
        writes: What must be written meanwhile. Each is sent once.
        annotations: For a pod that is ready: they are written on it with its bind.
        warning: For a pod that is ready: it becomes an Event.
    """

    waiting: Cause | None = None
    writes: Sequence[Write] = ()
    annotations: Mapping[str, str] = NOTHING
    warning: Cause | None = None


@dataclass(frozen=True)
class Preparer:
    """Readies the cluster for a pod whose node is decided, like kube-scheduler's PreBind.

    It is asked again until the pod is ready, and no member of a gang is bound before all are. If it raises ValueError
    or runs out of time, the gang gives its capacity up and is tried again later.

    Attributes:
        when: Picks the pods that it is asked about.
        seconds: Its time limit.
        sweep: Picks pods that it once created and that are now to be deleted. It is asked about once a second.
        undo: Gives edits that take earlier writes back, each with the pending pods that those were for. It is asked
            about once a second. An edit is made only while it is still given, and none of its pods has a node.
    """

    prepare: Callable[[Pod, Site], Progress]
    _: KW_ONLY
    when: Callable[[Pod], object]
    seconds: float
    sweep: Callable[[Site], Iterable[Pod]] | None = None
    undo: Callable[[Site], Iterable[tuple[Sequence[Pod], Write]]] | None = None
