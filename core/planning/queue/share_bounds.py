"""Says whether a waiting job could evict from other queues of a cohort that shares fairly. It serves the retry filter.

On a full cluster nearly none can, since each would put its own queue ahead of the rest. To learn that from a cycle
takes a verdict on every running job.

It is enough to ask about the first victim from another queue. Until that one, only the job's own queue has lost any.
"""

import math
from collections import defaultdict
from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple

from moorage.core.model.queue import Account, Amounts
from moorage.core.model.resources import accrue
from moorage.core.model.workload import Charges
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.borrowing import TreeUsage
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.result import Choice
from moorage.core.planning.scheduler_cache import SchedulerCache


class _AtBest(NamedTuple):
    """A queue with a job: its key without all that job's own victims, and the accounts that it need not borrow."""

    key: tuple[float, ...]
    covered: frozenset[Account]


class _Left(NamedTuple):
    """Bounds on the quota that a cycle would find left of one account."""

    least: float
    most: float


class ShareBounds:
    """The bounds, each kept until the usage that it was worked out from changes.

    Attributes:
        _own_victims: By queue and by priority, the quota that its jobs below that priority hold.
        _at_best: By a queue or a cohort, and then by the queue, the priority and the choice of a job in or below it.
        _rivals: By a queue or a cohort, its siblings that run anything, with their keys, the highest first.
    """

    def __init__(self, cache: SchedulerCache) -> None:
        self._cache = cache
        self._own_victims: dict[str, dict[float, Amounts]] = defaultdict(dict)
        self._at_best: dict[str, dict[tuple[str, float, Choice], _AtBest]] = defaultdict(dict)
        self._keys: dict[str, tuple[float, ...]] = {}
        self._keeps_key: dict[str, bool] = {}
        self._rivals: dict[str, list[tuple[tuple[float, ...], QueueNode]]] = {}
        self._left: dict[tuple[str, Account], _Left] = {}
        self._keeps_quota: dict[str, bool] = {}

    def catch_up(self, changes: Changes) -> set[str]:
        """Forget what may have changed, and name the top queues of the trees in which anything has."""
        if not (changes.queue_trees or changes.holds):
            return set()
        quota_cache = self._cache.quota_cache
        # A job's priority can change without its queue's usage doing so.
        jobs = filter(None, map(self._cache.state.jobs.get, changes.jobs))
        queues = changes.queues.union(each.overrides.queue for each in jobs) & quota_cache.tree.queue_nodes.keys()
        for each in {each.name for name in queues for each in quota_cache.queue_node(name).path}:
            for known in (self._own_victims, self._at_best, self._keys, self._keeps_key):
                known.pop(each, None)
        self._rivals.clear()
        self._left.clear()
        return {quota_cache.queue_node(name).path[-1].name for name in queues} | changes.queue_trees

    def could_take_from_others(self, queue_node: QueueNode, below: float, choice: Choice) -> bool:
        """Say whether a job that needs this quota, and may evict its queue's priorities `below` that, could."""
        for branch in queue_node.path[:-1]:
            known = self._at_best[branch.name]
            if (at_best := known.get(key := (queue_node.name, below, choice))) is None:
                at_best = known[key] = self._work_out(branch, queue_node, below, choice)
            if self._has_a_rival(branch, at_best.key):
                return True
            if at_best.covered and self._could_be_entitled(queue_node, choice, at_best.covered):
                return True
        return False

    def _work_out(self, branch: QueueNode, queue_node: QueueNode, below: float, choice: Choice) -> _AtBest:
        usage, now = TreeUsage().add(queue_node, dict(choice)), branch.total.usage()
        covered = frozenset(account for account, _ in choice if not usage.borrows(branch, [account]))
        after = usage.add(queue_node, self._victims_in(queue_node, below), -1).of(branch)
        floors = {account: max(after.get(account, 0), now.get(account, 0)) for account, _ in choice}
        return _AtBest(self._cache.queues.order.key_with(branch, {**after, **floors}), covered)

    def _victims_in(self, queue_node: QueueNode, below: float) -> Amounts:
        if below not in (known := self._own_victims[queue_node.name]):
            held: dict[Account, int] = {}
            for key in self._cache.quota_cache.running_pods.keys_below(queue_node.name, below):
                accrue(held, dict(self._cache.state.members[key].charges), 1)
            known[below] = held
        return known[below]

    def _has_a_rival(self, branch: QueueNode, key: tuple[float, ...]) -> bool:
        """Say whether a sibling has a higher key, or would still have this one after losing a job."""
        if branch.name not in self._rivals:
            others = (each for each in branch.path[1].children.values() if each is not branch and each.total.running)
            keyed = ((self._key_of(each), each) for each in others)
            self._rivals[branch.name] = sorted(keyed, key=itemgetter(0), reverse=True)
        rivals = takewhile(lambda rival: rival[0] >= key, self._rivals[branch.name])
        return any(theirs > key or self._could_keep_its_key(rival) for theirs, rival in rivals)

    def _could_keep_its_key(self, rival: QueueNode) -> bool:
        """Evictions go on until keys are level, so ties are the usual case. One that borrows nothing loses no job."""
        if rival.name not in self._keeps_key:
            usage, key_with = TreeUsage(), self._cache.queues.order.key_with
            without_one = (TreeUsage().add(queue_node, dict(held), -1) for queue_node, held in self._pods_below(rival))
            self._keeps_key[rival.name] = usage.borrows(rival, usage.of(rival)) and any(
                key_with(rival, each.of(rival)) >= self._key_of(rival) for each in without_one
            )
        return self._keeps_key[rival.name]

    def _pods_below(self, queue_node: QueueNode) -> set[tuple[QueueNode, Charges]]:
        """Return the distinct charges of the pods in and below a queue. Any job holds at least one of these."""
        keys = self._cache.quota_cache.running_pods.keys_below(queue_node.name, math.inf)
        own = {(queue_node, self._cache.state.members[key].charges) for key in keys}
        return own.union(*map(self._pods_below, queue_node.children.values()))

    def _key_of(self, queue_node: QueueNode) -> tuple[float, ...]:
        if queue_node.name not in self._keys:
            self._keys[queue_node.name] = self._cache.queues.order.key_with(queue_node, TreeUsage().of(queue_node))
        return self._keys[queue_node.name]

    def _could_be_entitled(self, queue_node: QueueNode, choice: Choice, covered: frozenset[Account]) -> bool:
        """Say whether these accounts could be all that it lacks. If it lacks none, it is taken to lack them all."""
        may_lack = len(covered) == len(choice)
        for account, amount in choice:
            left = self._left_of(queue_node, account)
            if account in covered:
                may_lack |= amount > left.least
            elif amount > left.most:
                return False
        return may_lack

    def _left_of(self, queue_node: QueueNode, account: Account) -> _Left:
        if (key := (queue_node.name, account)) not in self._left:
            least = most = math.inf
            for each in queue_node.path:
                free, usage = each.queue.limit.get(account, math.inf) - each.total.allocated.get(account, 0), each.total
                most = min(most, free)
                least = min(least, free - usage.terminating.get(account, 0) - usage.promised.get(account, 0))
            self._left[key] = _Left(-math.inf if self._may_keep_quota(queue_node.path[-1]) else least, most)
        return self._left[key]

    def _may_keep_quota(self, queue_node: QueueNode) -> bool:
        """Say whether a lending limit, or a strict head, in or below it could keep idle quota from a job."""
        if queue_node.name not in self._keeps_quota:
            keeps = bool(queue_node.queue.lending) or queue_node.queue.order == "StrictFIFO"
            self._keeps_quota[queue_node.name] = keeps or any(map(self._may_keep_quota, queue_node.children.values()))
        return self._keeps_quota[queue_node.name]
