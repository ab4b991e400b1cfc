"""What queues use: the sums of one queue or subtree, and the running pods in the order in which they are victims."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from itertools import takewhile
from typing import Literal, NamedTuple, TypeAlias, TypeVar, get_args

from sortedcontainers import SortedDict, SortedList

from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.workload import Charges, Membership
from moorage.core.planning.cache.capacity import Region

K = TypeVar("K")

# The names of the sums in a `QueueUsage`.
Column = Literal[
    "allocated", "terminating", "promised", "non_preemptible", "pending", "unschedulable", "unschedulable_stuck"
]
_COUNTS = ("stuck", "running", "waiting", "ages", "priorities", "_charges_in", "running_in")


class Charge(NamedTuple):
    """What one pod, or one place of a hold, adds to its queue's usage.

    Attributes:
        columns: The sums that it counts in. A reservation's charges have none.
        pools, requests: It counts with these amounts in each of these pools.
        created, priority: Those of a pending pod. For any other, `created` is None.
        in_flavors: What it counts in the accounts of flavors.
        accounts: The further accounts of its `Membership`, such as a user's, while it occupies a node.
        user: Whose it is, unless it is pending or no queue tells users apart.
    """

    queue: str
    workload: str
    columns: tuple[Column, ...]
    pools: tuple[str, ...]
    requests: Resources
    created: float | None = None
    in_flavors: Charges = ()
    accounts: tuple[str, ...] = ()
    priority: int = 0
    user: str | None = None

    def amount_in(self, account: Account) -> int:
        """Return what it counts in the account of a pool, or of a flavor."""
        if account[0] in self.pools:
            return self.requests.get(account[1], 0)
        return next((amount for own, amount in self.in_flavors if own == account), 0)


class QueueUsage:
    """The sum of the charges of one queue, or of a subtree. The first seven are amounts by account.

    Attributes:
        allocated, terminating: The pods that occupy nodes: those that stay, and those that are terminating.
        promised: The holds, other than reservations.
        non_preemptible: The part of `allocated` and `promised` that cannot be preempted.
        pending: The pending pods that are not stuck.
        unschedulable, unschedulable_stuck: The pending pods, not stuck and stuck, whose reason is Unschedulable, and so
            makes an autoscaler add nodes.
        stuck: What the other pending pods request, by resource.
        running, waiting: By workload, how many charges it has that are not pending, and that are.
        ages: How many of the pods in `pending` have each creation time.
        priorities: How many of the pending pods, stuck or not, have each priority.
        running_in: How many running workloads each of the further accounts has.
        of_user, workloads_of_user: By user, what they hold or are promised, and how many charges each workload has.
        _charges_in: How many charges each workload has in each of those, by (account, workload).
    """

    def __init__(self, parts: Iterable["QueueUsage"] = ()) -> None:
        self.allocated: dict[Account, int] = {}
        self.terminating: dict[Account, int] = {}
        self.promised: dict[Account, int] = {}
        self.non_preemptible: dict[Account, int] = {}
        self.pending: dict[Account, int] = {}
        self.unschedulable: dict[Account, int] = {}
        self.unschedulable_stuck: dict[Account, int] = {}
        self.stuck: dict[str, int] = {}
        self.running: dict[str, int] = {}
        self.waiting: dict[str, int] = {}
        self.ages: SortedDict[float, int] = SortedDict()
        self.priorities: dict[int, int] = {}
        self._charges_in: dict[tuple[str, str], int] = {}
        self.running_in: dict[str, int] = {}
        self.of_user: dict[str, dict[str, int]] = {}
        self.workloads_of_user: dict[str, dict[str, int]] = {}
        for part in parts:
            for user, workloads in part.workloads_of_user.items():
                self._add_to_user(user, part.of_user[user], workloads, 1)
            for name in (*get_args(Column), *_COUNTS):
                accrue(getattr(self, name), getattr(part, name), 1)

    def add(self, charge: Charge, times: int) -> None:
        """Add a charge (1), or take it away (-1)."""
        pools = (*charge.pools, *charge.accounts) if charge.accounts else charge.pools
        for column in charge.columns:
            sums = getattr(self, column)
            for pool in pools:
                for resource, amount in charge.requests.items():
                    if new := sums.get(account := (pool, resource), 0) + amount * times:
                        sums[account] = new
                    else:
                        del sums[account]
            if charge.in_flavors:
                accrue(sums, dict(charge.in_flavors), times)
        _count(self.running if charge.created is None else self.waiting, charge.workload, times)
        if charge.created is not None:
            _count(self.priorities, charge.priority, times)
            if "pending" in charge.columns:
                _count(self.ages, charge.created, times)
            else:
                accrue(self.stuck, charge.requests, times)
        if charge.user is not None:
            self._add_to_user(charge.user, charge.requests, {charge.workload: 1}, times)
        for name in charge.accounts:
            before = (key := (name, charge.workload)) in self._charges_in
            _count(self._charges_in, key, times)
            accrue(self.running_in, {name: (key in self._charges_in) - before}, 1)

    def _add_to_user(self, user: str, amounts: Resources, workloads: Mapping[str, int], times: int) -> None:
        accrue(self.of_user.setdefault(user, {}), amounts, times)
        accrue(self.workloads_of_user.setdefault(user, {}), workloads, times)
        if not self.workloads_of_user[user]:
            del self.of_user[user], self.workloads_of_user[user]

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
    """The pools and the resources that a pod uses. Its queue's claim to it depends on nothing else."""

    region: Region
    resources: frozenset[str]


# A running pod's sort key as a victim: its priority, its start time negated, and its key.
VictimRank = tuple[int, float, str]

# Sorting so many stalls the loop for about a tenth of a second.
_MOST_UNSORTED = 20_000


SortedRanks: TypeAlias = "SortedList[VictimRank]"


class RunningPodIndex:
    """Our running pods in victim order, which is the lowest priority first and then the youngest.

    Most pods end without any search for victims, so they are sorted only when there is one.

    Attributes:
        deadlines: The end of each time limit, with its pod's key, in time order.
        terminating: The terminating pods that still occupy nodes, whichever scheduler bound them.
        _pods: By key, each pod with its charge, its start and the end of its time limit.
        _checkpoints: By queue and then by key, the pods that save their work, each with what `unsaved` returns.
        _priorities: By queue, how many pods have each priority.
        _amounts: By (queue, priority), what the sorted preemptible pods hold.
    """

    def __init__(self) -> None:
        self.deadlines: SortedList[tuple[float, str]] = SortedList()
        self.terminating: dict[str, Pod] = {}
        self._pods: dict[str, tuple[Pod, Charge, float, float]] = {}
        self._checkpoints: dict[str, dict[str, tuple[float, float]]] = {}
        self._unsorted: set[str] = set()
        self._priorities: dict[str, dict[int, int]] = defaultdict(dict)
        self._by_queue: dict[str, dict[Footprint, SortedList[VictimRank]]] = {}
        self._amounts: dict[tuple[str, int], dict[Account, int]] = defaultdict(dict)

    def add(self, key: str, pod: Pod, charge: Charge, started: float, membership: Membership) -> bool:
        """Add a pod, and say whether it is the first of its priority in its queue."""
        time_limit, last, interval = membership.time_limit, membership.last_checkpoint, membership.checkpoint_interval
        if last is not None or interval is not None:
            unsaved = started if last is None else max(started, last), math.inf if interval is None else interval
            self._checkpoints.setdefault(charge.queue, {})[key] = unsaved
        self._pods[key] = (pod, charge, started, started + time_limit if time_limit else math.inf)
        self._unsorted.add(key)
        if time_limit:
            self.deadlines.add((started + time_limit, key))
        if len(self._unsorted) > _MOST_UNSORTED:
            self._sort()
        counts = self._priorities[charge.queue]
        counts[pod.priority] = counts.get(pod.priority, 0) + 1
        return counts[pod.priority] == 1

    def discard(self, key: str) -> None:
        self.terminating.pop(key, None)
        if key not in self._pods:
            return
        if key in self._unsorted:
            self._unsorted.remove(key)
        else:
            self._index(key, -1)
        pod, charge, _, deadline = self._pods.pop(key)
        queue = charge.queue
        self.deadlines.discard((deadline, key))
        if self._checkpoints.get(queue, {}).pop(key, None) and not self._checkpoints[queue]:
            del self._checkpoints[queue]
        accrue(self._priorities[queue], {pod.priority: 1}, -1)
        if not self._priorities[queue]:
            del self._priorities[queue]

    @property
    def by_queue(self) -> Mapping[str, Mapping[Footprint, SortedRanks]]:
        self._sort()
        return self._by_queue

    def footprint(self, key: str) -> Footprint:
        _, charge, _, _ = self._pods[key]
        return Footprint(charge.pools, frozenset(charge.requests))

    def deadline(self, key: str) -> float:
        return self._pods[key][3] if key in self._pods else math.inf

    def lowest_priority(self, queue: str) -> float:
        return min(self._priorities.get(queue, ()), default=math.inf)

    def below(self, queue: str, priority: int) -> dict[Account, int]:
        """Return what the queue's preemptible pods of lower priority hold."""
        self._sort()
        amounts: dict[Account, int] = {}
        for theirs in self._priorities.get(queue, ()):
            accrue(amounts, self._amounts[queue, theirs], theirs < priority)
        return amounts

    def keys_below(self, queue: str, priority: float) -> Iterator[str]:
        """Yield the keys of the queue's pods of lower priority, in no order."""
        for ranks in self.by_queue.get(queue, {}).values():
            yield from (key for _, _, key in takewhile(lambda rank: rank[0] < priority, ranks))

    def unsaved(self, key: str) -> tuple[float, float]:
        """Return since when the pod's work is not saved, and the most seconds of it that can be."""
        _, charge, started, _ = self._pods[key]
        return self._checkpoints.get(charge.queue, {}).get(key) or (started, math.inf)

    def least_unsaved_first(self, lists: Iterable[tuple[str, SortedRanks]], time: float) -> Iterator[VictimRank]:
        """Yield the pods of these lists from `by_queue`, whatever their priority, by how long they have not saved."""
        streams: list[Iterable[tuple[float, VictimRank]]] = []
        for queue, ranks in lists:
            saving = self._checkpoints.get(queue, {})
            for priority in self._priorities[queue]:
                same = ranks.irange((priority, -math.inf, ""), (priority, math.inf, ""))
                streams.append(_by_age(same, time, saving))
            if saving:
                found = ((saving[rank[2]], rank) for rank in ranks if rank[2] in saving)
                streams.append(sorted((min(time - since, most), rank) for (since, most), rank in found))
        return (rank for _, rank in heapq.merge(*streams))

    def of_every_queue(self) -> Iterator[VictimRank]:
        return merged(ranks for footprints in self.by_queue.values() for ranks in footprints.values())

    def of_queue(self, queue: str) -> Iterator[VictimRank]:
        return merged(self.by_queue.get(queue, {}).values())

    def _sort(self) -> None:
        while self._unsorted:
            self._index(self._unsorted.pop(), 1)

    def _index(self, key: str, times: int) -> None:
        """Add a pod to the sorted lists and the amounts (1), or take it out (-1)."""
        pod, charge, started, _ = self._pods[key]
        queue, footprint = charge.queue, self.footprint(key)
        if queue not in self._by_queue:
            self._by_queue[queue] = defaultdict(SortedList)
        lists, amounts = self._by_queue[queue], self._amounts[queue, pod.priority]
        (lists[footprint].add if times > 0 else lists[footprint].remove)((pod.priority, -started, key))
        if "non_preemptible" not in charge.columns:
            accrue(amounts, charges(charge.requests, charge.pools), times)
        if not amounts:
            del self._amounts[queue, pod.priority]
        if not lists[footprint]:
            del lists[footprint]
        if not lists:
            del self._by_queue[queue]


def _by_age(ranks: Iterable[VictimRank], time: float, skip: Container[str]) -> Iterator[tuple[float, VictimRank]]:
    return ((time + rank[1], rank) for rank in ranks if rank[2] not in skip)


def merged(lists: Iterable[Iterable[VictimRank]]) -> Iterator[VictimRank]:
    """Yield the lowest priorities first, and among those the youngest."""
    return iter(heapq.merge(*lists))
