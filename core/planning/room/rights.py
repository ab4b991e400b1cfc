"""What an ask is entitled to at others' expense."""

from collections.abc import Iterable, Mapping

from moorage.core.extensions.queueing import Claim
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources
from moorage.core.planning.queues.capacity import Region
from moorage.core.planning.queues.queues import Queues
from moorage.core.planning.queues.tally import Entry, accrue
from moorage.core.planning.queues.tenancy import Footprint
from moorage.core.planning.queues.tree import Book


class Rights:
    """Two queues are compared where their paths part. It is good for one state."""

    def __init__(
        self, queues: Queues, book: Book, priority: int, requests: Resources, less: Iterable[Entry] = ()
    ) -> None:
        """`less` is what its queue is to be judged without: its own hold, and victims of its own."""
        self._queues = queues
        self.book = book
        self.priority = priority
        self.requests = requests
        self._less = amounts_of(less)
        self._claims: dict[tuple[Book, Region], Claim] = {}
        preemption = book.preemption[1] if book.preemption else None
        self.within = bool(preemption and preemption.within)
        self.across = bool(preemption and preemption.across and queues.several)

    def claim(self, book: Book, region: Region) -> Claim:
        """Return the claim of a queue on its path, with the ask in these pools."""
        if (book, region) not in self._claims:
            usage, asked = book.total.usage(), charges(self.requests, region)
            after = {key: usage.get(key, 0) - self._less.get(key, 0) + amount for key, amount in asked.items()}
            self._claims[book, region] = self._queues.claim(book, after, asking=True)
        return self._claims[book, region]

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
        return claim is Claim.GUARANTEED or (claim is Claim.FAIR and (scarce or guaranteed_above))

    def over(self, other: Book, region: Region) -> Claim:
        """Return the claim that it can make against another queue."""
        claims = [self.claim(book, region) for book in self.book.path if book not in other.path]
        return claims[-1] if claims and Claim.BORROWED not in claims else Claim.BORROWED

    def against(self, other: Book, footprint: Footprint, change: Mapping[Book, Amounts]) -> Claim | None:
        """Return another queue's claim to a pod, if it is worse than this one's. `change` is added to usages."""
        best, theirs = self.over(other, footprint.region), Claim.BORROWED
        if best is Claim.BORROWED:
            return None
        # It must have no right to the pod as a whole, nor to the part of it that is wanted here.
        parts = {footprint.resources, footprint.resources.intersection(self.requests)}
        for book in (book for book in other.path if book not in self.book.path):
            usage, changed = book.total.usage(), change.get(book, {})
            for resources in parts:
                accounts = [(pool, resource) for pool in footprint.region for resource in sorted(resources)]
                used = {account: usage.get(account, 0) + changed.get(account, 0) for account in accounts}
                theirs = max(theirs, self._queues.claim(book, used, asking=False))
                if theirs >= best:
                    return None
        return theirs

    def outranks(self, held: list[Entry], priority: int) -> bool:
        """Say whether it could evict the holder, were that running."""
        other = self._queues.ledger.book(held[0].queue)
        if other is self.book:
            return self.within and priority < self.priority
        if not self.across:
            return False
        reserved = amounts_of(entry for entry in held if not entry.columns)
        footprints = {Footprint(entry.pools, frozenset(entry.requests)) for entry in held}
        return all(self.against(other, each, dict.fromkeys(other.path, reserved)) is not None for each in footprints)


def amounts_of(entries: Iterable[Entry]) -> Amounts:
    amounts: dict[Account, int] = {}
    for entry in entries:
        accrue(amounts, charges(entry.requests, entry.pools), 1)
    return amounts
