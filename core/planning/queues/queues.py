"""The ledger, the shares and the line, kept in step with each other."""

from collections import defaultdict

from moorage.core.errors import PluginError
from moorage.core.framework.plugin import names_of
from moorage.core.framework.queueing import Claim
from moorage.core.model.queue import Account, Amounts
from moorage.core.planning.changes import Changes
from moorage.core.planning.memo import Memo
from moorage.core.planning.queues.info import QueueInfo
from moorage.core.planning.queues.ledger import Ledger
from moorage.core.planning.queues.line import Line
from moorage.core.planning.queues.lobby import Lobby
from moorage.core.planning.queues.shares import Shares
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.view import View
from moorage.core.policy import Policy


class Queues:
    def __init__(self, memo: Memo, policy: Policy) -> None:
        self._memo = memo
        self._used = names_of(tuple(used for _, sharing in policy.sharing for used in sharing.uses))
        self._fair_shares: dict[Book, dict[Account, int]] | None = None
        self.has_flavors = bool(policy.admitting_labels)
        self.has_other_accounts = bool(policy.admitting_labels or policy.readers)
        self.ledger = Ledger(policy)
        self.lobby = Lobby(self, policy)
        self.view = View(memo, self)
        self.shares, self.line = Shares(self), Line(self)

    @property
    def several(self) -> bool:
        return len(self.ledger.in_use) > 1

    def info(self, book: Book) -> QueueInfo:
        return QueueInfo(book, self)

    def peek(self, name: str) -> QueueInfo:
        """The same for a queue that may have no pods, and so no place in the tree."""
        tree = self.ledger.tree
        known = set(tree.sprouts)
        book = self.ledger.book(name)
        for each in book.path:
            if each.name in tree.sprouts and each.name not in known:
                tree.remove(each)
        return self.info(book)

    def catch_up(self, changes: Changes) -> None:
        ledger, self._fair_shares = self.ledger, None
        shared = bool(ledger.sharers)
        ledger.catch_up(self._memo.state, changes)
        self.lobby.catch_up(self._memo.state, changes)
        if changes.tree:
            self.shares, self.line = Shares(self), Line(self)
        books = ledger.tree.books
        changed = [books[name] for name in changes.queues if name in books]
        self.shares.note([*changed, *ledger.dropped])
        for book in ledger.dropped:
            self.line.forget(book)
        rejudged = bool(changes.touched & self._used) or shared != bool(ledger.sharers)
        self.line.note(books.values() if ledger.resized or rejudged else changed)
        if ledger.resized or ledger.retotalled or rejudged:
            self.shares.note_totals(everywhere=rejudged)
        # One queue has nobody to share with.
        if self.several or ledger.dropped:
            scarce = set(self.shares.scarce)
            moved = self.shares.refresh()
            changes.victims |= bool(moved)
            changes.prospects.update(books if ledger.resized or scarce != set(self.shares.scarce) else moved)

    def claim(self, book: Book, usage: Amounts, *, asking: bool) -> Claim:
        """Judge this usage by the policy of the queue's parent. Without one, nobody borrows."""
        if book.parent is None or book.parent.sharing is None:
            return Claim.FAIR
        plugin, sharing = book.parent.sharing
        try:
            return Claim(sharing.claim(self.info(book), usage, asking))
        except Exception as error:
            raise PluginError(plugin, error) from error

    def fair_shares(self) -> dict[Book, dict[Account, int]]:
        if self._fair_shares is None:
            self.shares.refresh()
            self._fair_shares = defaultdict(dict)
            capacity = self.ledger.capacity
            for account in capacity.accounts():
                self._spread(self.ledger.tree.root, account, capacity.total(account), self._fair_shares)
        return self._fair_shares

    def _spread(self, parent: Book, account: Account, total: int, result: dict[Book, dict[Account, int]]) -> None:
        every = list(parent.children.values())
        books = [book for book in every if book.declared or book.total.running or book.total.pending] or every
        if self.shares.of(books[0], account) is not None:
            amounts = {book: share.amount for book in books if (share := self.shares.of(book, account))}
        else:
            amounts = _with_spare({book: self.shares.want(book, account) for book in books}, account, total)
        for book, amount in amounts.items():
            result[book][account] = amount
            if book.children:
                self._spread(book, account, amount, result)


def _with_spare(wants: dict[Book, int], account: Account, total: int) -> dict[Book, int]:
    """Top up each want towards its guarantee, and then by weight, as far as the spare goes and its limit allows."""
    amounts, spare = dict(wants), max(total - sum(wants.values()), 0)
    books = sorted(wants, key=lambda book: book.name)
    for book in books:
        extra = min(max(book.guarantee.get(account, 0) - amounts[book], 0), spare)
        amounts[book], spare = amounts[book] + extra, spare - extra
    weights = {book: round(book.queue.weight * 1000) for book in books}
    whole = sum(weights.values()) or 1
    return {
        book: min(amount + spare * weights[book] // whole, book.queue.limit.get(account, total))
        for book, amount in amounts.items()
    }
