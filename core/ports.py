"""The interfaces that the core needs from the outside world, which adapters/ implements."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from moorage.core.decode.decoder import Decoder
from moorage.core.errors import MoorageError
from moorage.core.events import AnyObject, Evict, EvictFailed, Outcome, Record
from moorage.core.fold.jobs.mutations import Mutation
from moorage.core.fold.snapshot import Snapshot
from moorage.core.framework.view import View
from moorage.core.model.admission import Ground
from moorage.core.model.base import NOTHING
from moorage.core.model.meta import Meta, Owner
from moorage.core.model.objects import Kind
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.start_terms import StartTerms
from moorage.core.state.cluster import ClusterState


class LogError(MoorageError):
    """The event log cannot be used just now."""


class UnreadableLogError(LogError):
    """The log is corrupt, or of a newer version, so waiting will not help."""


class FencedError(LogError):
    """A later leader has claimed the log."""


class Term(NamedTuple):
    """One leader's term: the uid of the Lease, and how often that had changed hands."""

    lease: str = ""
    number: int = 0


class EventSource(Protocol):
    """The read side of an event log."""

    def checkpoints(self) -> list[tuple[int, float]]:
        """List the sequence number and time of each snapshot, oldest first."""

    def snapshot(self, seq: int) -> Snapshot: ...

    def records(self, after: int) -> Iterator[Record]:
        """Yield the records whose sequence number is higher, in order."""


class EventStore(EventSource, Protocol):
    """An event log that can be written. Calls may block, fail only with a LogError, and come one at a time."""

    @property
    def shared(self) -> bool:
        """Whether all replicas have this one log, so that only the leader may write to it."""

    def claim(self, term: Term) -> int:
        """Become its only writer, unless a later term of the same Lease has. Do so first, and after each failure.

        Return the highest sequence number of any record or snapshot, or 0.
        """

    def set_aside(self, term: Term) -> str:
        """Keep an unreadable log intact under another name, which is returned. A claim then starts an empty one."""

    def append(self, records: Sequence[Record]) -> None:
        """Store all of the records or none, durably."""

    def wants_snapshot(self) -> bool:
        """Say whether enough has been appended since the last snapshot for another to be due."""

    def save(self, snapshot: Snapshot) -> None:
        """Store the state, and drop the history that retention no longer covers.

        It is as of the last record appended or, after a gap, of a later one that was lost.
        """


class LogCopier(Protocol):
    """Keeps a replica's own store a copy of the leader's, so that the replicas can treat it as a shared log."""

    async def run(self) -> None:
        """Copy from whoever leads until cancelled, through any failure."""

    async def hand_over(self) -> None:
        """As the leader, wait a short while for the standbys to have all that it has written."""


class RecordListener(Protocol):
    """Something that follows the records as they are made, such as the metrics."""

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        """Take in one of the leader's records. It is called on the loop, so it must be quick and must not raise."""


class ControllerStatus(NamedTuple):
    """A replica's health at one moment, for probes and metrics.

    `view` may be used only on the event loop, until the next await, and gives None while the planner catches up.
    `unsynced` names the kinds whose watches are not in sync. `log_lag` is the age in seconds of the oldest record that
    is not yet stored, and `log_failing` says that history is being lost. `logs_set_aside` and `api_errors` count from
    the start of the process; the errors are by method and HTTP status, which is 0 where no answer came.
    """

    state: ClusterState
    view: Callable[[], View | None]
    leading: bool
    unsynced: Sequence[str]
    log_lag: float
    log_failing: bool
    logs_set_aside: int
    api_errors: Mapping[tuple[str, int], int]


class Observer(Protocol):
    """The handler of a watch's events."""

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        """Take a complete list of the kind. Known objects that it lacks have been deleted."""

    async def listing(self, objects: Iterable[AnyObject]) -> None:
        """Take a page of the first list of pods, so that it is folded while the server prepares the next."""

    def changed(self, observed: AnyObject) -> None: ...

    def deleted(self, observed: AnyObject) -> None: ...

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        """Say whether changes to the kind are coming in."""

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        """Note that the kind's CRD is installed, but served only in these API versions, which we cannot read."""


class Watcher(Protocol):
    """The source of the cluster's objects."""

    async def watch(self, decoder: Decoder, observer: Observer) -> None:
        """List and watch one kind until cancelled, through any failure."""


class Election(Protocol):
    """Leader election. At most one replica may write to the cluster at a time."""

    @property
    def is_leader(self) -> bool:
        """Whether this replica may write just now. While it may not, the executor's writes fail unsent."""

    async def won(self) -> Term:
        """Wait until this replica is the leader."""

    async def lost(self) -> None:
        """Keep the lease for as long as can be, through any outage. Return once another replica has it."""

    async def stop_writing(self) -> None:
        """Let no write begin, and wait for those under way."""

    async def resign(self) -> None:
        """Give the lease up, so that a successor need not wait for it to expire."""


class WriteError(Exception):
    """A read or write of an object failed.

    Attributes:
        conflict: An update's copy was stale, so a new read may help.
        refused: The API server found the write forbidden or invalid, so the same one will fail again.
    """

    def __init__(self, message: str, *, conflict: bool = False, refused: bool = False) -> None:
        super().__init__(message)
        self.conflict = conflict
        self.refused = refused


class ObjectRef(NamedTuple):
    """The address of an object. A `uid` is a precondition: another object of that name is left alone."""

    kind: Kind[Any]
    namespace: str
    name: str
    uid: str = ""

    @classmethod
    def of(cls, kind: Kind[Any], observed: Meta) -> "ObjectRef":
        return cls(kind, observed.namespace, observed.name, observed.uid)


class ObjectWrite(NamedTuple):
    """A write to one object or, with `status`, to its status subresource. `control.writes.send` carries it out.

    - create: `body` is the object. It is no failure if it exists.
    - update: a read-modify-write. `change` edits the manifest in place and says which part it changed. `send` reads
      the object, and gives the executor the result as `body`, with its resourceVersion.
    - merge: `body` is a JSON merge patch of the object, or of its status. In a status it may instead `overwrite` each
      top-level field that it names, or all of the status, which drops the keys that it lacks.
    - patch: `body` is a strategic merge patch, which only built-in kinds take. The executor returns the object.
    - delete: it is no failure if the object is gone.

    A `background` write only keeps an object informative. It does not hold back pod conditions and Events as other
    writes do, it is no failure if the object is gone, and the executor logs any other.
    """

    verb: Literal["create", "update", "merge", "patch", "delete"]
    target: ObjectRef
    body: Mapping[str, Any] = NOTHING
    change: Mutation | None = None
    status: bool = False
    overwrite: Literal["keys", "fields", "all"] = "keys"
    dry_run: bool = False
    background: bool = False


# Awaited just before each try to evict a pod. It returns the resource version that the pod must still have, or nothing
# if any will do. A WriteError counts as a refusal of that eviction.
BeforeEviction = Callable[[Binding], Awaitable[str]]


class Executor(Protocol):
    """The only writer to the cluster.

    Binds, evictions, pod conditions and Events are many, and each has a method that is tuned for it. All else is an
    `ObjectWrite`.
    """

    async def bind(
        self, binding: Binding, still_wanted: Callable[[], bool], annotations: Mapping[str, str]
    ) -> Outcome | None:
        """Keep at it until the outcome is certain. Return None if the pod is unbound and the bind no longer wanted.

        The annotations, and what lasts of its allotment, land on the pod with its node.
        A failure that is not a refusal means that the pod is gone or going.
        """

    async def evict(
        self,
        evict: Evict,
        groups: Sequence[Sequence[Binding]],
        still_wanted: Callable[[], bool],
        before: BeforeEviction | None = None,
    ) -> EvictFailed | None:
        """Evict the victims, given by workload. If any is refused, as few as possible of the others are evicted."""

    def report_waiting(self, pod: Pod, cause: Cause, *, nominated: str, with_event: bool) -> None:
        """Queue the pod's `PodScheduled=False` condition and nominated node, and if asked an Event too."""

    def report_terms(self, pod: Pod, terms: StartTerms) -> None:
        """Queue the condition that records a running pod's terms."""

    async def read(self, target: ObjectRef) -> dict[str, Any] | None:
        """Get the object of that name, or None if there is none. Try once, and raise WriteError if that fails."""

    def cached(self, target: ObjectRef) -> dict[str, Any] | None:
        """Return the object as its watch last showed it, if that was kept. It may be out of date."""

    async def write(self, write: ObjectWrite) -> dict[str, Any] | None:
        """Make one request, and raise WriteError if it fails. Only an update returns the object.

        Call `control.writes.send`, which does an update's reads and retries.
        """

    def report_evicted(self, victim: Binding, ground: Ground, message: str) -> None:
        """Queue the condition and the Event that say why a pod is evicted."""

    def post_event(self, about: Owner, namespace: str, severity: str, reason: str, message: str) -> None:
        """Queue a Kubernetes Event."""

    async def run(self) -> None:
        """Send the queued conditions and Events until cancelled."""

    async def drained(self) -> None:
        """Return when none is left to send."""
