"""Each queue's share of what is scarce, divided again only where that could come out differently."""

import logging
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from moorage.core.counters import plugin_failures
from moorage.core.framework.queueing import Share
from moorage.core.model.queue import Account
from moorage.core.planning.queues.info import QueueInfo
from moorage.core.planning.queues.tally import accrue
from moorage.core.planning.queues.tree import Book

if TYPE_CHECKING:
    from moorage.core.planning.queues.queues import Queues

log = logging.getLogger(__name__)

_NOTHING = Share(0, 0, 0)


class Shares:
    """An account has shares only among siblings that want more of it than their parent has. Elsewhere, all get all."""

    def __init__(self, queues: "Queues") -> None:
        self._queues = queues
        self._root = queues.ledger.tree.root
        # What each queue wants, within its limit; and what each one's children do together.
        self._wants: dict[Book, dict[Account, int]] = {}
        self._wanted: dict[Book, dict[Account, int]] = defaultdict(dict)
        # What still runs in a queue that has been given children comes off their total.
        self._own: dict[Book, dict[Account, int]] = {}
        self._divisions: dict[tuple[Book, Account], dict[Book, Share]] = {}
        self._stale: dict[Book, set[Account]] = defaultdict(set)
        self._changed: set[Book] = set(queues.ledger.tree.books.values())
        # What each top queue holds, and all together. It is kept only beside a tree that is apart.
        self._held: dict[Book, dict[Account, int]] = {}
        self._held_by_all: dict[Account, int] = {}
        self._realms: set[Book] = set()
        # How many divisions each resource has.
        self.scarce: dict[str, int] = {}

    def note(self, books: Iterable[Book]) -> None:
        """The figures of these queues changed."""
        self._changed.update(books)

    def note_totals(self, *, everywhere: bool) -> None:
        for parent in self._wanted if everywhere else (self._root, *self._realms):
            self._stale[parent].update(self._wanted[parent])

    def of(self, book: Book, account: Account) -> Share | None:
        assert book.parent is not None
        division = self._divisions.get((book.parent, account))
        return None if division is None else division.get(book, _NOTHING)

    def want(self, book: Book, account: Account) -> int:
        return self._wants.get(book, {}).get(account, 0)

    def refresh(self) -> set[str]:
        """Bring the shares up to date, and name the queues whose share changed."""
        changed, self._changed = self._changed, set()
        for book in sorted(changed, key=lambda book: -len(book.path)):
            self._update_wants(book)
        self._update_realms([book for book in changed if book.parent is self._root])
        moved: set[str] = set()
        while self._stale:
            depth = min(len(parent.path) for parent in self._stale)
            for parent in [parent for parent in self._stale if len(parent.path) == depth]:
                for account in self._stale.pop(parent):
                    moved.update(self._redivide(parent, account))
        return moved

    def _update_realms(self, tops: list[Book]) -> None:
        if not self._realms and any(book.queue.apart for book in tops):
            tops = [*tops, *self._root.children.values()]
        self._realms.update(book for book in tops if book.queue.apart)
        self._realms = {book for book in self._realms if self._root.children.get(book.name) is book}
        for book in tops if self._realms or self._held else ():
            former, held = self._held.pop(book, {}), dict(book.total.usage())
            self._held |= {book: held} if held else {}
            accrue(self._held_by_all, former, -1)
            accrue(self._held_by_all, held, 1)
            for realm in self._realms - {book} if held != former else ():
                self._stale[realm].update(self._wanted[realm])

    def _update_wants(self, book: Book) -> None:
        assert book.parent is not None
        wants = dict(book.own.allocated)
        if book.children and wants != self._own.get(book, {}):
            self._own[book] = dict(wants)
            self._stale[book].update(self._wanted[book])
        if not book.children:
            # A hold's pods are pending too, but it may have put them in a pool that they do not name.
            promised = book.own.promised
            accrue(
                wants, book.own.pending | {key: max(promised[key], book.own.pending.get(key, 0)) for key in promised}, 1
            )
        if self._queues.has_other_accounts:
            # Flavors and workloads' own accounts are not shared out.
            pools = self._queues.ledger.capacity.pools
            wants = {account: amount for account, amount in wants.items() if not account[0] or account[0] in pools}
        accrue(wants, self._wanted.get(book, {}), 1)
        for account, limit in book.queue.limit.items():
            if wants.get(account, 0) > limit:
                wants[account] = limit
        former = self._wants.pop(book, {})
        if wants:
            self._wants[book] = wants
        for account in wants.keys() | former.keys() if wants != former else ():
            old, new = former.get(account, 0), wants.get(account, 0)
            if old != new:
                accrue(self._wanted[book.parent], {account: new - old}, 1)
                share = self.of(book, account)
                if share is None or min(old, new) <= share.most or (new < old and self._suffices(book.parent, account)):
                    self._stale[book.parent].add(account)

    def _suffices(self, parent: Book, account: Account) -> bool:
        """A division that leaves some of the total over can end though no want has come down to its share."""
        return self._wanted[parent].get(account, 0) <= (self._total_of(parent, account) or 0)

    def _total_of(self, parent: Book, account: Account) -> int | None:
        """Return what its children have to divide, or None if that is whatever they want."""
        if parent.parent is None:
            return self._queues.ledger.capacity.total(account)
        share = self.of(parent, account)
        total = parent.queue.limit.get(account) if share is None else share.amount
        if parent.realm is parent and parent.queue.apart:
            # Nobody can take from it nor it from anybody, so what the others merely want is no loss to it.
            others = self._held_by_all.get(account, 0) - self._held.get(parent, {}).get(account, 0)
            rest = self._queues.ledger.capacity.total(account) - others
            total = min(rest, parent.queue.limit.get(account, rest))
        return None if total is None else max(total - parent.own.allocated.get(account, 0), 0)

    def _redivide(self, parent: Book, account: Account) -> list[str]:
        total, old, new = self._total_of(parent, account), self._divisions.pop((parent, account), None), None
        if parent.sharing and total is not None and self._wanted[parent].get(account, 0) > total:
            wants = {child: want for child in parent.children.values() if (want := self.want(child, account))}
            new = self._divisions[parent, account] = self._divide(parent, account, total, wants)
        accrue(self.scarce, {account[1]: (new is not None) - (old is not None)}, 1)
        if old == new:
            return []
        if old is None or new is None:
            moved = list(parent.children.values())
        else:
            moved = [child for child in old.keys() | new.keys() if old.get(child) != new.get(child)]
        for child in moved:
            if child.children:
                self._stale[child].add(account)
        return [child.name for child in moved]

    def _divide(self, parent: Book, account: Account, total: int, wants: dict[Book, int]) -> dict[Book, Share]:
        assert parent.sharing is not None
        plugin, sharing = parent.sharing
        books = sorted(wants, key=operator.attrgetter("name"))
        try:
            asking = [(QueueInfo(book, self._queues), wants[book]) for book in books]
            shares = dict(zip(books, sharing.divide(account, total, asking, self._queues.view), strict=True))
            if not all(isinstance(share, Share) for share in shares.values()):
                raise TypeError("divide must give a Share for each queue")
        except Exception:
            plugin_failures[plugin] += 1
            log.exception("a division failed, so none of these queues reclaims by share", extra={"plugin": plugin})
            return {book: Share(0, 0, want) for book, want in wants.items()}
        return shares
