"""Each queue's share of what is scarce, divided again only where that could come out differently.

Whose turn it is: down the tree, by each parent's order of its children.
"""

import logging
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sortedcontainers import SortedList

from moorage.core.counters import plugin_failures
from moorage.core.framework.queues import Share
from moorage.core.model.queue import Account
from moorage.core.model.resources import accrue
from moorage.core.planning.quota.cache import QueueAccess
from moorage.core.planning.quota.tree import QueueNode

log = logging.getLogger(__name__)

_NOTHING = Share(0, 0, 0)


class Shares:
    """An account has shares only among siblings that want more of it than their parent has. Elsewhere, all get all."""

    def __init__(self, queues: QueueAccess) -> None:
        self._queues = queues
        self._root = queues.quota_cache.tree.root
        # What each queue wants, within its limit; and what each one's children do together.
        self._wants: dict[QueueNode, dict[Account, int]] = {}
        self._wanted: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
        # What still runs in a queue that has been given children comes off their total.
        self._own: dict[QueueNode, dict[Account, int]] = {}
        self._divisions: dict[tuple[QueueNode, Account], dict[QueueNode, Share]] = {}
        self._stale: dict[QueueNode, set[Account]] = defaultdict(set)
        self._changed: set[QueueNode] = set(queues.quota_cache.tree.queue_nodes.values())
        # What each top queue holds, and all together. It is kept only beside a tree that is apart.
        self._held: dict[QueueNode, dict[Account, int]] = {}
        self._held_by_all: dict[Account, int] = {}
        self._realms: set[QueueNode] = set()
        # How many divisions each resource has.
        self.scarce: dict[str, int] = {}

    def note(self, queue_nodes: Iterable[QueueNode]) -> None:
        """The figures of these queues changed."""
        self._changed.update(queue_nodes)

    def note_totals(self, *, everywhere: bool) -> None:
        for parent in self._wanted if everywhere else (self._root, *self._realms):
            self._stale[parent].update(self._wanted[parent])

    def of(self, queue_node: QueueNode, account: Account) -> Share | None:
        assert queue_node.parent is not None
        division = self._divisions.get((queue_node.parent, account))
        return None if division is None else division.get(queue_node, _NOTHING)

    def want(self, queue_node: QueueNode, account: Account) -> int:
        return self._wants.get(queue_node, {}).get(account, 0)

    def refresh(self) -> set[str]:
        """Bring the shares up to date, and name the queues whose share changed."""
        changed, self._changed = self._changed, set()
        for queue_node in sorted(changed, key=lambda queue_node: -len(queue_node.path)):
            self._update_wants(queue_node)
        self._update_realms([queue_node for queue_node in changed if queue_node.parent is self._root])
        moved: set[str] = set()
        while self._stale:
            depth = min(len(parent.path) for parent in self._stale)
            for parent in [parent for parent in self._stale if len(parent.path) == depth]:
                for account in self._stale.pop(parent):
                    moved.update(self._redivide(parent, account))
        return moved

    def _update_realms(self, tops: list[QueueNode]) -> None:
        if not self._realms and any(queue_node.queue.apart for queue_node in tops):
            tops = [*tops, *self._root.children.values()]
        self._realms.update(queue_node for queue_node in tops if queue_node.queue.apart)
        self._realms = {
            queue_node for queue_node in self._realms if self._root.children.get(queue_node.name) is queue_node
        }
        for queue_node in tops if self._realms or self._held else ():
            former, held = self._held.pop(queue_node, {}), dict(queue_node.total.usage())
            self._held |= {queue_node: held} if held else {}
            accrue(self._held_by_all, former, -1)
            accrue(self._held_by_all, held, 1)
            for isolated_root in self._realms - {queue_node} if held != former else ():
                self._stale[isolated_root].update(self._wanted[isolated_root])

    def _demand(self, queue_node: QueueNode) -> dict[Account, int]:
        """Return what the queue and those below it use or wait for, up to its limit."""
        wants = dict(queue_node.own.allocated)
        if not queue_node.children:
            # A hold's pods are pending too, but it may have put them in a pool that they do not name.
            pending, promised = queue_node.own.pending, queue_node.own.promised
            accrue(wants, pending | {key: max(promised[key], pending.get(key, 0)) for key in promised}, 1)
        if self._queues.has_other_accounts:
            # Flavors and workloads' own accounts are not shared out.
            pools = self._queues.quota_cache.capacity.pools
            wants = {account: amount for account, amount in wants.items() if not account[0] or account[0] in pools}
        accrue(wants, self._wanted.get(queue_node, {}), 1)
        if not queue_node.queue.admission:
            for account, lending in queue_node.queue.lending.items():
                # What it does not lend is its own, whether or not it uses that.
                if (kept := queue_node.guarantee.get(account, 0) - lending) > wants.get(account, 0):
                    wants[account] = kept
        for account, limit in queue_node.queue.limit.items():
            if wants.get(account, 0) > limit:
                wants[account] = limit
        return wants

    def _update_wants(self, queue_node: QueueNode) -> None:
        """Take in the queue's new demand, and mark as stale the divisions that it could change."""
        assert queue_node.parent is not None
        if queue_node.children and queue_node.own.allocated != self._own.get(queue_node, {}):
            self._own[queue_node] = dict(queue_node.own.allocated)
            self._stale[queue_node].update(self._wanted[queue_node])
        wants, former = self._demand(queue_node), self._wants.pop(queue_node, {})
        if wants:
            self._wants[queue_node] = wants
        for account in wants.keys() | former.keys() if wants != former else ():
            old, new = former.get(account, 0), wants.get(account, 0)
            if old != new:
                accrue(self._wanted[queue_node.parent], {account: new - old}, 1)
                share = self.of(queue_node, account)
                if (
                    share is None
                    or min(old, new) <= share.most
                    or (new < old and self._suffices(queue_node.parent, account))
                ):
                    self._stale[queue_node.parent].add(account)

    def _suffices(self, parent: QueueNode, account: Account) -> bool:
        """A division that leaves some of the total over can end though no want has come down to its share."""
        return self._wanted[parent].get(account, 0) <= (self._total_of(parent, account) or 0)

    def _total_of(self, parent: QueueNode, account: Account) -> int | None:
        """Return what its children have to divide, or None if that is whatever they want."""
        if parent.parent is None:
            return self._queues.quota_cache.capacity.total(account)
        share = self.of(parent, account)
        total = parent.queue.limit.get(account) if share is None else share.amount
        if parent.isolated_root is parent and parent.queue.apart:
            # Nobody can take from it nor it from anybody, so what the others merely want is no loss to it.
            others = self._held_by_all.get(account, 0) - self._held.get(parent, {}).get(account, 0)
            rest = self._queues.quota_cache.capacity.total(account) - others
            total = min(rest, parent.queue.limit.get(account, rest))
        return None if total is None else max(total - parent.own.allocated.get(account, 0), 0)

    def _redivide(self, parent: QueueNode, account: Account) -> list[str]:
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

    def _divide(
        self, parent: QueueNode, account: Account, total: int, wants: dict[QueueNode, int]
    ) -> dict[QueueNode, Share]:
        assert parent.sharing is not None
        plugin, sharing = parent.sharing
        queue_nodes = sorted(wants, key=operator.attrgetter("name"))
        try:
            asking = [(self._queues.info(queue_node), wants[queue_node]) for queue_node in queue_nodes]
            shares = dict(zip(queue_nodes, sharing.divide(account, total, asking, self._queues.view), strict=True))
            if not all(isinstance(share, Share) for share in shares.values()):
                raise TypeError("divide must give a Share for each queue")
        except Exception:
            plugin_failures[plugin] += 1
            log.exception("a division failed, so none of these queues reclaims by share", extra={"plugin": plugin})
            return {queue_node: Share(0, 0, want) for queue_node, want in wants.items()}
        return shares


# The policy's key, then the oldest pending pod, so that a tie starves nobody, then the name.
_Turn = tuple[tuple[float, ...], float, str]


class QueueOrder:
    """It holds the queues that have pending pods. A turn is worked out again only when somebody asks."""

    def __init__(self, queues: QueueAccess) -> None:
        self._queues = queues
        self._tree = queues.quota_cache.tree
        self._turns: dict[QueueNode, _Turn] = {}
        self._siblings: dict[QueueNode | None, SortedList[_Turn]] = defaultdict(SortedList)
        self._changed: set[QueueNode] = set(self._tree.queue_nodes.values())

    def note(self, queue_nodes: Iterable[QueueNode]) -> None:
        self._changed.update(queue_nodes)

    def forget(self, queue_node: QueueNode) -> None:
        self._changed.discard(queue_node)
        if queue_node in self._turns:
            self._siblings[queue_node.parent].remove(self._turns.pop(queue_node))

    def position(self, queue: str) -> list[_Turn]:
        self._refresh()
        return [self._turns[queue_node] for queue_node in reversed(self._tree.queue_nodes[queue].path)]

    def __iter__(self) -> Iterator[str]:
        self._refresh()
        return self._below(self._tree.root)

    def _below(self, parent: QueueNode) -> Iterator[str]:
        for _, _, name in self._siblings[parent]:
            yield name
            if (queue_node := parent.children[name]).children:
                yield from self._below(queue_node)

    def _refresh(self) -> None:
        while self._changed:
            self.forget(queue_node := self._changed.pop())
            if queue_node.total.waiting:
                ages = queue_node.total.ages
                turn = self._turns[queue_node] = (self._key(queue_node), next(iter(ages), math.inf), queue_node.name)
                self._siblings[queue_node.parent].add(turn)

    def _key(self, queue_node: QueueNode) -> tuple[float, ...]:
        if queue_node.parent is None or not (queue_node.parent.sharing or queue_node.parent.queue.admission):
            return ()
        info, admission = self._queues.info(queue_node), queue_node.parent.queue.admission
        plugin, sharing = queue_node.parent.sharing or ("", None)
        try:
            if admission:
                key = tuple(map(float, admission.order(info))) if admission.order else ()
            else:
                key = tuple(map(float, sharing.order(info, self._queues.view))) if sharing else ()
            if any(map(math.isnan, key)):
                raise ValueError("a key must not be NaN")
        except Exception:
            plugin_failures[plugin] += 1
            log.exception("a queue's order failed, so it goes last", extra={"plugin": plugin, "queue": queue_node.name})
            return (math.inf,)
        return key
