"""Fair sharing between sibling queues: each one's share of what is scarce, and the order in which they take turns.

The plugins' `Sharing` gives the policy. This keeps its answers, and asks again only where they could have changed.
"""

import logging
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sortedcontainers import SortedList

from moorage.core.counters import plugin_failures
from moorage.core.framework.queues import Share
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import Resources, accrue
from moorage.core.planning.quota.cache import QueueAccess
from moorage.core.planning.quota.tree import QueueNode

log = logging.getLogger(__name__)

_NOTHING = Share(0, 0, 0)


class Shares:
    """Each queue's fair share. An account is divided only where siblings demand more than their parent has.

    Elsewhere there are no shares, and each may have all that it demands.

    Attributes:
        scarce: For each resource, how many divisions it has.
        reordered: The queues whose turn depends on a share that has changed, until the caller takes them out.
        _demands, _children_demand: What each queue uses or waits for, within its limit; and its children together.
        _own_usage: What still runs in a queue that has been given children. That comes off what they divide.
        _divisions: By parent and account, its children's shares.
        _stale: By parent, the accounts to divide again.
        _isolated: The top queues that are `apart`.
        _top_usage, _all_usage: The usage of each top queue, and of all together. They are kept only for `_isolated`.
    """

    def __init__(self, queues: QueueAccess) -> None:
        self._queues = queues
        self._root = queues.quota_cache.tree.root
        self._demands: dict[QueueNode, dict[Account, int]] = {}
        self._children_demand: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
        self._own_usage: dict[QueueNode, dict[Account, int]] = {}
        self._divisions: dict[tuple[QueueNode, Account], dict[QueueNode, Share]] = {}
        self._stale: dict[QueueNode, set[Account]] = defaultdict(set)
        self._changed: set[QueueNode] = set(queues.quota_cache.tree.queue_nodes.values())
        self._top_usage: dict[QueueNode, dict[Account, int]] = {}
        self._all_usage: dict[Account, int] = {}
        self._isolated: set[QueueNode] = set()
        self.scarce: dict[str, int] = {}
        self.reordered: set[QueueNode] = set()

    def mark_changed(self, queue_nodes: Iterable[QueueNode]) -> None:
        """Record that these queues' usage or demand changed, for the next `refresh`."""
        self._changed.update(queue_nodes)

    def mark_totals_changed(self, *, everywhere: bool) -> None:
        """Record that the cluster's capacity changed or, with `everywhere`, that any division may have."""
        parents = self._children_demand if everywhere else (self._root, *self._isolated)
        for parent in parents:
            self._stale[parent].update(self._children_demand[parent])

    def of(self, queue_node: QueueNode, account: Account) -> Share | None:
        """Return a queue's share of an account, or None if that is not scarce among its siblings."""
        assert queue_node.parent is not None
        division = self._divisions.get((queue_node.parent, account))
        return None if division is None else division.get(queue_node, _NOTHING)

    def demand(self, queue_node: QueueNode, account: Account) -> int:
        return self._demands.get(queue_node, {}).get(account, 0)

    def refresh(self) -> set[str]:
        """Bring the shares up to date, and name the queues whose share changed."""
        changed, self._changed = self._changed, set()
        for queue_node in sorted(changed, key=lambda queue_node: -len(queue_node.path)):
            self._update_demand(queue_node)
        self._update_isolated([queue_node for queue_node in changed if queue_node.parent is self._root])
        moved: set[str] = set()
        while self._stale:
            depth = min(len(parent.path) for parent in self._stale)
            for parent in [parent for parent in self._stale if len(parent.path) == depth]:
                for account in self._stale.pop(parent):
                    moved.update(self._redivide(parent, account))
        return moved

    def _update_isolated(self, tops: list[QueueNode]) -> None:
        """Take in the usage of these changed top queues, since an isolated tree divides what the others leave."""
        if not self._isolated and any(top.queue.apart for top in tops):
            tops = [*tops, *self._root.children.values()]
        self._isolated.update(top for top in tops if top.queue.apart)
        self._isolated = {top for top in self._isolated if self._root.children.get(top.name) is top}
        if not (self._isolated or self._top_usage):
            return
        for top in tops:
            former, usage = self._top_usage.pop(top, {}), dict(top.total.usage())
            if usage:
                self._top_usage[top] = usage
            if usage != former:
                accrue(self._all_usage, former, -1)
                accrue(self._all_usage, usage, 1)
                for other in self._isolated - {top}:
                    self._stale[other].update(self._children_demand[other])

    def _current_demand(self, queue_node: QueueNode) -> dict[Account, int]:
        """Return what the queue and those below it use or wait for, up to its limit."""
        demands = dict(queue_node.own.allocated)
        if not queue_node.children:
            # A hold's pods are pending too, but it may have put them in a pool that they do not name.
            pending, promised = queue_node.own.pending, queue_node.own.promised
            accrue(demands, pending | {key: max(promised[key], pending.get(key, 0)) for key in promised}, 1)
        if self._queues.has_other_accounts:
            # Flavors and workloads' own accounts are not shared out.
            pools = self._queues.quota_cache.capacity.pools
            demands = {key: amount for key, amount in demands.items() if key[0] == CLUSTER or key[0] in pools}
        accrue(demands, self._children_demand.get(queue_node, {}), 1)
        if not queue_node.queue.admission:
            for account, lending in queue_node.queue.lending.items():
                # What it does not lend is its own, whether or not it uses that.
                if (kept := queue_node.guarantee.get(account, 0) - lending) > demands.get(account, 0):
                    demands[account] = kept
        for account, limit in queue_node.queue.limit.items():
            if demands.get(account, 0) > limit:
                demands[account] = limit
        return demands

    def _update_demand(self, queue_node: QueueNode) -> None:
        """Take in the queue's new demand, and mark as stale the divisions that it could change."""
        assert queue_node.parent is not None
        if queue_node.children and queue_node.own.allocated != self._own_usage.get(queue_node, {}):
            self._own_usage[queue_node] = dict(queue_node.own.allocated)
            self._stale[queue_node].update(self._children_demand[queue_node])
        demands, former = self._current_demand(queue_node), self._demands.pop(queue_node, {})
        if demands:
            self._demands[queue_node] = demands
        if demands == former:
            return
        for account in demands.keys() | former.keys():
            old, new = former.get(account, 0), demands.get(account, 0)
            if old != new:
                accrue(self._children_demand[queue_node.parent], {account: new - old}, 1)
                share = self.of(queue_node, account)
                # A demand that stays above the share changes no division, unless there is now enough for all.
                within_share = share is None or min(old, new) <= share.most
                if within_share or (new < old and self._suffices(queue_node.parent, account)):
                    self._stale[queue_node.parent].add(account)

    def _suffices(self, parent: QueueNode, account: Account) -> bool:
        """Say whether the parent has enough of an account for all that its children demand."""
        return self._children_demand[parent].get(account, 0) <= (self._total_of(parent, account) or 0)

    def _total_of(self, parent: QueueNode, account: Account) -> int | None:
        """Return what its children have to divide, or None if that is whatever they want."""
        if parent.parent is None:
            return self._queues.quota_cache.capacity.total(account)
        share = self.of(parent, account)
        total = parent.queue.limit.get(account) if share is None else share.amount
        if parent.isolated_root is parent and parent.queue.apart:
            # No eviction crosses into or out of its tree, so it has all that the others do not actually use.
            others = self._all_usage.get(account, 0) - self._top_usage.get(parent, {}).get(account, 0)
            rest = self._queues.quota_cache.capacity.total(account) - others
            total = min(rest, parent.queue.limit.get(account, rest))
        return None if total is None else max(total - parent.own.allocated.get(account, 0), 0)

    def _redivide(self, parent: QueueNode, account: Account) -> list[str]:
        """Divide one account among a parent's children again, and name those whose share changed."""
        total, old, new = self._total_of(parent, account), self._divisions.pop((parent, account), None), None
        if parent.sharing and total is not None and self._children_demand[parent].get(account, 0) > total:
            demands = {child: amount for child in parent.children.values() if (amount := self.demand(child, account))}
            new = self._divisions[parent, account] = self._divide(parent, account, total, demands)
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
        if parent.sharing and parent.sharing[1].looks_ahead:
            self.reordered.update(moved)
        return [child.name for child in moved]

    def _divide(
        self, parent: QueueNode, account: Account, total: int, demands: dict[QueueNode, int]
    ) -> dict[QueueNode, Share]:
        """Ask the parent's policy to divide the total. If that fails, none of them reclaims by share."""
        assert parent.sharing is not None
        plugin, sharing = parent.sharing
        queue_nodes = sorted(demands, key=operator.attrgetter("name"))
        try:
            infos = [(self._queues.info(queue_node), demands[queue_node]) for queue_node in queue_nodes]
            shares = dict(zip(queue_nodes, sharing.divide(account, total, infos, self._queues.view), strict=True))
            if not all(isinstance(share, Share) for share in shares.values()):
                raise TypeError("divide must give a Share for each queue")
        except Exception:
            plugin_failures[plugin] += 1
            log.exception("a division failed, so none of these queues reclaims by share", extra={"plugin": plugin})
            return {queue_node: Share(0, 0, demand) for queue_node, demand in demands.items()}
        return shares


# A queue's sort key among its siblings: the policy's key, its oldest pending pod so that ties starve nobody, its name.
_Turn = tuple[tuple[float, ...], float, str]


class QueueOrder:
    """The order in which the queues with pending pods are served: down the tree, by each parent's policy.

    Iterating gives their names. A changed queue's key is worked out again only when the order is next read.
    """

    def __init__(self, queues: QueueAccess) -> None:
        self._queues = queues
        self._tree = queues.quota_cache.tree
        self._turns: dict[QueueNode, _Turn] = {}
        self._siblings: dict[QueueNode | None, SortedList[_Turn]] = defaultdict(SortedList)
        self._changed: set[QueueNode] = set(self._tree.queue_nodes.values())
        self._next: dict[QueueNode, Resources] = {}

    def set_next(self, queue_node: QueueNode, requests: Resources) -> None:
        """Record what a leaf would start next."""
        if requests != self._next.get(queue_node, {}):
            self._next[queue_node] = requests
            self._changed.update(queue_node.path)

    def next_of(self, queue_node: QueueNode) -> Resources:
        """Return what a queue would start next: for a parent, what the first of its children with anything would."""
        if not queue_node.children:
            return self._next.get(queue_node, {})
        firsts = (self.next_of(queue_node.children[name]) for _, _, name in self._siblings[queue_node])
        return next(filter(None, firsts), {})

    def mark_changed(self, queue_nodes: Iterable[QueueNode]) -> None:
        self._changed.update(queue_nodes)

    def forget(self, queue_node: QueueNode) -> None:
        self._changed.discard(queue_node)
        if queue_node in self._turns:
            self._siblings[queue_node.parent].remove(self._turns.pop(queue_node))

    def position(self, queue: str) -> list[_Turn]:
        """Return a key that sorts queues in this order."""
        self._refresh()
        return [self._turns[queue_node] for queue_node in reversed(self._tree.queue_nodes[queue].path)]

    def key_of(self, queue_node: QueueNode) -> tuple[float, ...]:
        """Return the policy's key for a queue that has pending pods."""
        self._refresh()
        return self._turns[queue_node][0]

    def __iter__(self) -> Iterator[str]:
        self._refresh()
        return self._below(self._tree.root)

    def _below(self, parent: QueueNode) -> Iterator[str]:
        for _, _, name in self._siblings[parent]:
            yield name
            if (queue_node := parent.children[name]).children:
                yield from self._below(queue_node)

    def _refresh(self) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, set()
        if self._next:
            # A parent's key depends on the order of its children.
            changed.update([above for each in changed if each.looks_ahead for above in each.path])
        for queue_node in sorted(changed, key=lambda each: -len(each.path)) if self._next else changed:
            self.forget(queue_node)
            if queue_node.total.waiting:
                ages = queue_node.total.ages
                turn = self._turns[queue_node] = (
                    self.key_with(queue_node),
                    next(iter(ages), math.inf),
                    queue_node.name,
                )
                self._siblings[queue_node.parent].add(turn)

    def key_with(self, queue_node: QueueNode, usage: Amounts | None = None) -> tuple[float, ...]:
        """Ask the parent's policy for the queue's key, with this usage or its own. If that fails, it goes last."""
        if queue_node.parent is None or not (queue_node.parent.sharing or queue_node.parent.queue.admission):
            return ()
        info, admission = self._queues.info(queue_node, usage), queue_node.parent.queue.admission
        plugin, sharing = queue_node.parent.sharing or ("", None)
        plugin = f"of queue {queue_node.parent.name}" if admission else plugin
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
