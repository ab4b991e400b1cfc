"""The figures of one queue, or of a subtree.

Our running pods in the orders in which they may go: by priority and age, and by time limit.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Literal, NamedTuple, TypeVar, get_args

from sortedcontainers import SortedDict, SortedList

from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.workload import Charges
from moorage.core.planning.cache.capacity import Region

K = TypeVar("K")

Column = Literal["allocated", "leaving", "promised", "non_preemptible", "pending", "marked", "marked_stuck"]


class Charge(NamedTuple):
    """What one pod adds to its queue's figures."""

    queue: str
    workload: str
    columns: tuple[Column, ...]
    pools: tuple[str, ...]
    requests: Resources
    # None unless it is pending.
    created: float | None = None
    charges: Charges = ()
    # Those of its `Membership`, while it holds room; and its priority, while it is pending.
    accounts: tuple[str, ...] = ()
    priority: int = 0

    def amount_in(self, account: Account) -> int:
        """Return what it counts in the account of a pool, or of a flavor."""
        if account[0] in self.pools:
            return self.requests.get(account[1], 0)
        return next((amount for own, amount in self.charges if own == account), 0)


class QueueUsage:
    def __init__(self, parts: Iterable["QueueUsage"] = ()) -> None:
        # Pods that hold room: those that stay, and those that are terminating.
        self.allocated: dict[Account, int] = {}
        self.leaving: dict[Account, int] = {}
        # Holds, reservations apart.
        self.promised: dict[Account, int] = {}
        # What of the allocated and the promised is not preemptible.
        self.non_preemptible: dict[Account, int] = {}
        # Pending pods: those that are not stuck, and of those and of the stuck, the ones that ask for more nodes.
        self.pending: dict[Account, int] = {}
        self.marked: dict[Account, int] = {}
        self.marked_stuck: dict[Account, int] = {}
        # How many entries each workload has.
        self.running: dict[str, int] = {}
        self.waiting: dict[str, int] = {}
        # How many of the pods in `pending` were created at each time.
        self.ages: SortedDict[float, int] = SortedDict()
        # How many have each priority.
        self.priorities: dict[int, int] = {}
        # How many entries each workload has in each of its own accounts, and how many workloads each account has.
        self._entries_in: dict[tuple[str, str], int] = {}
        self.running_in: dict[str, int] = {}
        for part in parts:
            for name in (*get_args(Column), "running", "waiting", "ages", "priorities", "_entries_in", "running_in"):
                accrue(getattr(self, name), getattr(part, name), 1)

    def post(self, entry: Charge, times: int) -> None:
        for column in entry.columns:
            sums = getattr(self, column)
            for pool in (*entry.pools, *entry.accounts) if entry.accounts else entry.pools:
                for resource, amount in entry.requests.items():
                    if new := sums.get(account := (pool, resource), 0) + amount * times:
                        sums[account] = new
                    else:
                        del sums[account]
            if entry.charges:
                accrue(sums, dict(entry.charges), times)
        _count(self.running if entry.created is None else self.waiting, entry.workload, times)
        if entry.created is not None and "pending" in entry.columns:
            _count(self.ages, entry.created, times)
            _count(self.priorities, entry.priority, times)
        for name in entry.accounts:
            before = (key := (name, entry.workload)) in self._entries_in
            _count(self._entries_in, key, times)
            accrue(self.running_in, {name: (key in self._entries_in) - before}, 1)

    def usage(self) -> Amounts:
        """Return what counts against its share: what it will hold once its victims have gone and its holds begun."""
        if not self.promised:
            return self.allocated
        usage = dict(self.allocated)
        accrue(usage, self.promised, 1)
        return usage


def _count(counts: MutableMapping[K, int], key: K, times: int) -> None:
    if new := counts.get(key, 0) + times:
        counts[key] = new
    else:
        del counts[key]


class Footprint(NamedTuple):
    """The accounts that a pod uses, on which alone its queue's claim to it depends."""

    region: Region
    resources: frozenset[str]


# Priority, the start time negated, and the pod's key.
VictimRank = tuple[int, float, str]

# Sorting so many stalls the loop for about a tenth of a second.
_MOST_UNSORTED = 20_000


class RunningPodIndex:
    """Most pods end without anybody having looked for victims, so they are sorted only when somebody does."""

    def __init__(self) -> None:
        # When each time limit ends, and whose it is.
        self.deadlines: SortedList[tuple[float, str]] = SortedList()
        # Terminating pods that still hold room, whoever bound them.
        self.leaving: dict[str, Pod] = {}
        self._tenants: dict[str, tuple[Pod, Charge, float, float]] = {}
        self._unsorted: set[str] = set()
        self._priorities: dict[str, dict[int, int]] = defaultdict(dict)
        self._by_queue: dict[str, dict[Footprint, SortedList[VictimRank]]] = defaultdict(
            lambda: defaultdict(SortedList)
        )
        self._amounts: dict[tuple[str, int], dict[Account, int]] = defaultdict(dict)

    def add(self, key: str, pod: Pod, entry: Charge, started: float, time_limit: float | None) -> bool:
        """Say whether it is the first of its priority in its queue."""
        self._tenants[key] = (pod, entry, started, started + time_limit if time_limit else math.inf)
        self._unsorted.add(key)
        if time_limit:
            self.deadlines.add((started + time_limit, key))
        if len(self._unsorted) > _MOST_UNSORTED:
            self._sort()
        counts = self._priorities[entry.queue]
        counts[pod.priority] = counts.get(pod.priority, 0) + 1
        return counts[pod.priority] == 1

    def discard(self, key: str) -> None:
        self.leaving.pop(key, None)
        if key not in self._tenants:
            return
        if key in self._unsorted:
            self._unsorted.remove(key)
        else:
            self._file(key, -1)
        pod, entry, _, deadline = self._tenants.pop(key)
        queue = entry.queue
        self.deadlines.discard((deadline, key))
        accrue(self._priorities[queue], {pod.priority: 1}, -1)
        if not self._priorities[queue]:
            del self._priorities[queue]

    @property
    def by_queue(self) -> Mapping[str, Mapping[Footprint, Iterable[VictimRank]]]:
        self._sort()
        return self._by_queue

    def footprint(self, key: str) -> Footprint:
        _, entry, _, _ = self._tenants[key]
        return Footprint(entry.pools, frozenset(entry.requests))

    def deadline(self, key: str) -> float:
        return self._tenants[key][3] if key in self._tenants else math.inf

    def lowest_priority(self, queue: str) -> float:
        return min(self._priorities.get(queue, ()), default=math.inf)

    def below(self, queue: str, priority: int) -> dict[Account, int]:
        """Return what the queue's preemptible pods of lower priority hold."""
        self._sort()
        amounts: dict[Account, int] = {}
        for theirs in self._priorities.get(queue, ()):
            accrue(amounts, self._amounts[queue, theirs], theirs < priority)
        return amounts

    def of_every_queue(self) -> Iterator[VictimRank]:
        return merged(ranks for footprints in self.by_queue.values() for ranks in footprints.values())

    def of_queue(self, queue: str) -> Iterator[VictimRank]:
        return merged(self.by_queue.get(queue, {}).values())

    def _sort(self) -> None:
        while self._unsorted:
            self._file(self._unsorted.pop(), 1)

    def _file(self, key: str, times: int) -> None:
        pod, entry, started, _ = self._tenants[key]
        queue = entry.queue
        lists, footprint = self._by_queue[queue], self.footprint(key)
        (lists[footprint].add if times > 0 else lists[footprint].remove)((pod.priority, -started, key))
        accrue(
            self._amounts[queue, pod.priority],
            charges(entry.requests, entry.pools),
            times * ("non_preemptible" not in entry.columns),
        )
        if not self._amounts[queue, pod.priority]:
            del self._amounts[queue, pod.priority]
        if not lists[footprint]:
            del lists[footprint]
        if not lists:
            del self._by_queue[queue]


def merged(lists: Iterable[Iterable[VictimRank]]) -> Iterator[VictimRank]:
    """Yield the lowest priorities first, and among those the youngest."""
    return iter(heapq.merge(*lists))
