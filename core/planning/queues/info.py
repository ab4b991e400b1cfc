"""How plugins see a queue."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from moorage.core.framework.queueing import Share
from moorage.core.model.queue import CLUSTER, Account, Amounts, Queue
from moorage.core.model.resources import Resources, total
from moorage.core.planning.queues.tree import Book

if TYPE_CHECKING:
    from moorage.core.planning.queues.queues import Queues


class QueueInfo:
    """A live, read-only view. Its figures include the queues below it, and go by (pool, resource)."""

    __slots__ = ("_book", "_queues")

    def __init__(self, book: Book, queues: "Queues") -> None:
        self._book = book
        self._queues = queues

    @property
    def spec(self) -> Queue:
        """The queue as it was declared, with what it inherits filled in."""
        return self._book.queue

    @property
    def declared(self) -> bool:
        """False for a `default` that has no object, and for a queue that only some pods name."""
        return self._book.declared

    @property
    def problem(self) -> str:
        """Why nothing starts in it, if that is so."""
        return self._book.problem

    @property
    def path(self) -> list["QueueInfo"]:
        """Itself, and then the queues above it."""
        return [QueueInfo(book, self._queues) for book in self._book.path]

    @property
    def children(self) -> list["QueueInfo"]:
        return [QueueInfo(book, self._queues) for _, book in sorted(self._book.children.items())]

    @property
    def guarantee(self) -> Amounts:
        """It is at least its children's together."""
        return MappingProxyType(self._book.guarantee)

    def guaranteed(self, account: Account) -> int:
        """Return its guarantee of one account. In the whole cluster, that is at least those of its pools together."""
        guarantee, (pool, resource) = self._book.guarantee, account
        if pool or not guarantee:
            return guarantee.get(account, 0)
        return max(
            guarantee.get(account, 0), sum(guarantee[each] for each in guarantee if each[0] and each[1] == resource)
        )

    @property
    def usage(self) -> Amounts:
        """What its pods hold, terminating ones apart, and what is held for those that preempt or await new nodes."""
        return MappingProxyType(self._book.total.usage())

    @property
    def non_preemptible(self) -> Amounts:
        """The part of `usage` that cannot be taken back."""
        return MappingProxyType(self._book.total.firm)

    @property
    def pending(self) -> Amounts:
        """What its pending pods ask for, apart from those that waiting alone would never start."""
        return MappingProxyType(self._book.total.pending)

    @property
    def running(self) -> int:
        """How many workloads have pods on nodes, or are counted in `usage`."""
        return len(self._book.total.running)

    @property
    def waiting(self) -> int:
        """How many other workloads have pending pods."""
        return len(self._book.total.waiting.keys() - self._book.total.running.keys())

    @property
    def top_priority(self) -> int | None:
        """The highest of the pods in `pending`."""
        return max(self._book.total.priorities, default=None)

    def running_in(self, account: str) -> int:
        """Count the running workloads that have this among their own accounts."""
        return self._book.total.running_in.get(account, 0)

    @property
    def allocated(self) -> Resources:
        """What its pods hold in the cluster, terminating ones too."""
        tally = self._book.total
        held = ((account, amount) for column in (tally.allocated, tally.leaving) for account, amount in column.items())
        return total({resource: amount} for (pool, resource), amount in held if pool == CLUSTER)

    @property
    def in_queue(self) -> Resources:
        """What its enqueued bookings have yet to be given."""
        return self._booked(self._queues.lobby.in_queue)

    @property
    def elastic(self) -> Resources:
        """What its bookings' pods hold beyond those."""
        return self._booked(self._queues.lobby.elastic)

    def _booked(self, by_queue: Mapping[str, Resources]) -> Resources:
        if self._book.realm is not self._book and not self._book.children:
            return dict(by_queue.get(self._book.name, {}))
        paths = ((self._queues.peek(name).path, amounts) for name, amounts in by_queue.items())
        return total(amounts for path, amounts in paths if any(each.spec.name == self._book.name for each in path))

    def share(self, account: Account) -> Share | None:
        """Return None where it and its siblings can all have what they want."""
        return self._queues.shares.of(self._book, account)

    def fair_share(self) -> Amounts:
        """Return its share of every account, for show. Of what is not scarce, it has its want and some spare."""
        return self._queues.fair_shares().get(self._book, {})
