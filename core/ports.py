"""What the core needs from the outside world."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from moorage.core.decode.decoder import Decoder
from moorage.core.errors import MoorageError
from moorage.core.events import AnyObject, Evict, EvictFailed, Outcome, Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.framework.plugin import Patch
from moorage.core.framework.view import View
from moorage.core.model.admission import Ground
from moorage.core.model.meta import Owner
from moorage.core.model.objects import Kind
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.state.cluster import ClusterState


class LogError(MoorageError):
    """The log cannot be used just now."""


class UnreadableLogError(LogError):
    """It is corrupt, or of a newer version, so waiting will not help."""


class FencedError(LogError):
    """It has a later writer."""


class Term(NamedTuple):
    """One leader's time in office: the uid of the Lease, and how often that had changed hands."""

    lease: str = ""
    number: int = 0


class EventSource(Protocol):
    """What a log is read by."""

    def checkpoints(self) -> list[tuple[int, float]]:
        """List the sequence number and time of each snapshot, oldest first."""

    def snapshot(self, seq: int) -> Snapshot: ...

    def records(self, after: int) -> Iterator[Record]: ...


class EventStore(EventSource, Protocol):
    """Calls may block, and fail only with a LogError. They come from one thread at a time."""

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

    def wants_snapshot(self) -> bool: ...

    def save(self, snapshot: Snapshot) -> None:
        """Store the state, and drop the history that retention no longer covers.

        It is as of the last record appended or, after a gap, of a later one that was lost.
        """


class RecordListener(Protocol):
    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        """Take in one of the leader's records. It is called on the loop, so it must be quick and must not raise."""


class ControllerStatus(NamedTuple):
    """How a controller is at one moment."""

    state: ClusterState
    # It may be used only on the loop, and only until the next await. It is None while the planner is catching up.
    view: Callable[[], View | None]
    leading: bool
    # The kinds that are not in sync.
    unsynced: Sequence[str]
    # The age in seconds of the oldest record that has yet to be stored.
    log_lag: float
    # History is being lost; and how many logs this process has set aside.
    log_failing: bool
    logs_set_aside: int
    # The requests that have failed since the process began, by method and HTTP status. 0 is no answer.
    api_errors: Mapping[tuple[str, int], int]


class Observer(Protocol):
    """Takes in what a watch sees."""

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        """These are all the objects of the kind."""

    def changed(self, observed: AnyObject) -> None: ...

    def deleted(self, observed: AnyObject) -> None: ...

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        """Say whether changes to the kind are coming in."""

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        """The kind is installed, but served only in these API versions, which it does not have."""


class Watcher(Protocol):
    async def watch(self, decoder: Decoder, observer: Observer) -> None:
        """Follow one kind until cancelled, through any failure."""


class Election(Protocol):
    """At most one replica may write to the cluster at a time."""

    @property
    def is_leader(self) -> bool:
        """Whether this one may just now. While it may not, the executor's writes fail unsent."""

    async def won(self) -> Term: ...

    async def lost(self) -> None:
        """Stay in office for as long as can be, through any outage. Return once another has it."""

    async def stop_writing(self) -> None:
        """Let no write begin, and wait for those under way."""

    async def resign(self) -> None: ...


class WriteError(Exception):
    def __init__(self, message: str, *, conflict: bool = False) -> None:
        super().__init__(message)
        # The object has changed since it was read.
        self.conflict = conflict


Verb = Literal["create", "replace", "merge", "status", "delete"]

# Awaited just before each try to evict a pod. It returns the resource version that the pod must still have, or nothing
# if any will do. A WriteError counts as a refusal of that eviction.
Prepare = Callable[[Binding], Awaitable[str]]


class Executor(Protocol):
    """The only writer to the cluster."""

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
        prepare: Prepare | None = None,
    ) -> EvictFailed | None:
        """Evict the victims, given by workload. If any is refused, as few as possible of the others are evicted."""

    def report(self, pod: Pod, cause: Cause, *, nominated: str, announce: bool) -> None:
        """Write the cause and the nominated node on the pod in due course, and with `announce`, in an Event too."""

    async def patch(self, patch: Patch) -> bool:
        """Try once, and say whether there is no need to try again."""

    async def read(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        """Try once, and raise WriteError if that fails. Return None if there is no such object."""

    def recall(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        """Return the object as its watch last showed it, if that was kept. It may be out of date."""

    async def write(
        self,
        verb: Verb,
        kind: Kind[Any],
        namespace: str,
        name: str,
        body: Mapping[str, Any],
        *,
        status: bool = False,
        dry_run: bool = False,
    ) -> dict[str, Any] | None:
        """Try once, and raise WriteError if that fails. Only `replace` returns the object.

        To create what exists, or to delete what is gone, is no failure. The verb `status` sets the whole status.
        """

    def evicted(self, victim: Binding, ground: Ground, message: str) -> None:
        """Say on the pod, in due course, why it goes."""

    def announce(self, about: Owner, namespace: str, severity: str, reason: str, message: str) -> None:
        """Write an Event in due course."""

    async def run(self) -> None:
        """Send reports and Events until cancelled."""

    async def drained(self) -> None:
        """Return when none is left to send."""
