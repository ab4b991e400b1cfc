"""What an ask is entitled to at others' expense."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from moorage.core.framework.queueing import Claim
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources
from moorage.core.planning.queues.capacity import Region
from moorage.core.planning.queues.queues import Queues
from moorage.core.planning.queues.tally import Entry, accrue
from moorage.core.planning.queues.tenancy import Footprint
from moorage.core.planning.queues.tree import Book

# What is to be added to each queue's usage.
Change = Mapping[Book, Amounts]


class Rights:
    """Two queues are compared where their paths part. It is good for one state."""

    def __init__(self, queues: Queues, book: Book, priority: int, requests: Resources, change: Change) -> None:
        self._queues = queues
        self.book = book
        self.priority = priority
        self.requests = requests
        self._change = change
        self._claims: dict[tuple[Book, Region], Claim] = {}
        preemption = book.preemption[1] if book.preemption else None
        self.within = bool(preemption and preemption.within)
        self.across = bool(preemption and preemption.across and queues.several)

    def claim(self, book: Book, region: Region) -> Claim:
        """Return the claim of a queue on its path, with the ask in these pools."""
        if (book, region) not in self._claims:
            self._claims[book, region] = self._queues.claim(book, self._after(book, region), asking=True)
        return self._claims[book, region]

    def takes_from_a_sibling(self, book: Book, region: Region) -> bool:
        """Say whether it would go beyond its share while another of its parent's children waits below theirs."""
        assert book.parent is not None
        after = self._after(book, region)
        if self._queues.claim(book, after, asking=False) is not Claim.BORROWED:
            return False
        siblings = (each for each in book.parent.children.values() if each is not book and each.total.pending)
        shares = ((each, account, self._queues.shares.of(each, account)) for each in siblings for account in after)
        return any(
            share and account[1] != "pods" and each.total.usage().get(account, 0) < share.least
            for each, account, share in shares
        )

    def _after(self, book: Book, region: Region) -> Amounts:
        usage, change, asked = book.total.usage(), self._change.get(book, {}), charges(self.requests, region)
        return {key: usage.get(key, 0) + change.get(key, 0) + amount for key, amount in asked.items()}

    def borrows(self, region: Region) -> bool:
        return any(self.claim(book, region) is Claim.BORROWED for book in self.book.path)

    def could_reclaim(self, sure_of: Region) -> bool:
        """Say from its own queue's figures whether anybody's claim could be worse."""
        if not self.across:
            return False
        regions = (region for region in self._queues.ledger.capacity.regions if set(sure_of) <= set(region))
        claim = max((self.claim(self.book, region) for region in regions), default=Claim.BORROWED)
        scarce = not self._queues.shares.scarce.keys().isdisjoint(self.requests)
        guaranteed_above = any(book.guarantee for book in self.book.path[1:])
        return claim > Claim.FAIR or (claim is Claim.FAIR and (scarce or guaranteed_above))

    def over(self, other: Book, region: Region) -> Claim:
        """Return the claim that it can make against another queue."""
        if other.realm is not self.book.realm:
            return Claim.BORROWED
        claims = [self.claim(book, region) for book in self.book.path if book not in other.path]
        return claims[-1] if claims and Claim.BORROWED not in claims else Claim.BORROWED

    def against(self, other: Book, footprint: Footprint, change: Change) -> Claim | None:
        """Return another queue's claim to a pod after this change, if it is worse than this one's."""
        best, theirs = self.over(other, footprint.region), Claim.BORROWED
        if best is Claim.BORROWED:
            return None
        # It must have no right to the pod as a whole, nor to the part of it that is wanted here.
        parts = {footprint.resources, footprint.resources.intersection(self.requests)}
        books = [book for book in other.path if book not in self.book.path]
        above = books[-1].parent if books else None
        for book in books[-1:] if above and above.sharing and above.sharing[1].conclusive else books:
            usage, changed = book.total.usage(), change.get(book, {})
            for resources in parts:
                accounts = [(pool, resource) for pool in footprint.region for resource in sorted(resources)]
                used = {account: usage.get(account, 0) + changed.get(account, 0) for account in accounts}
                theirs = max(theirs, self._queues.claim(book, used, asking=False))
                if theirs >= best:
                    return None
        return theirs

    def outranks(self, held: list[Entry]) -> bool:
        """Say whether it could evict another queue's holder, were that running."""
        other = self._queues.ledger.book(held[0].queue)
        reserved = change_of(self._queues, (entry for entry in held if not entry.columns), 1)
        footprints = {Footprint(entry.pools, frozenset(entry.requests)) for entry in held}
        return all(self.against(other, each, reserved) is not None for each in footprints)

    def yields_to(self, other: Book, requests: Resources, region: Region) -> bool:
        """Say whether its claim is too weak against a starved workload of this size.

        One that is larger than its queue's share could never run within that, so it gives way only to a guarantee.
        """
        if self.over(other, region) > Claim.FAIR:
            return False
        theirs = (book for book in other.path if book not in self.book.path)
        return any(
            self._queues.claim(book, charges(requests, region), asking=False) is Claim.BORROWED for book in theirs
        )


def change_of(queues: Queues, entries: Iterable[Entry], times: int) -> dict[Book, dict[Account, int]]:
    change: dict[Book, dict[Account, int]] = defaultdict(dict)
    for entry in entries:
        for book in queues.ledger.book(entry.queue).path:
            accrue(change[book], charges(entry.requests, entry.pools), times)
    return change
