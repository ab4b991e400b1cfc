"""Our running pods in the orders in which they may go: by priority and age, and by time limit."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, charges
from moorage.core.model.resources import Resources
from moorage.core.planning.queues.capacity import Region
from moorage.core.planning.queues.tally import accrue


class Footprint(NamedTuple):
    """The accounts that a pod uses, on which alone its queue's claim to it depends."""

    region: Region
    resources: frozenset[str]


# Priority, the start time negated, and the pod's key.
Place = tuple[int, float, str]


class Tenancy:
    def __init__(self) -> None:
        self.by_queue: dict[str, dict[Footprint, SortedList[Place]]] = {}
        # When each time limit ends, and whose it is.
        self.deadlines: SortedList[tuple[float, str]] = SortedList()
        # Terminating pods that still hold room, whoever bound them.
        self.leaving: dict[str, Pod] = {}
        self._entries: dict[str, tuple[str, Footprint, Place, float, Resources]] = {}
        self._by_priority: dict[str, dict[int, dict[Account, int]]] = defaultdict(lambda: defaultdict(dict))
        self._footprints: dict[Footprint, Footprint] = {}

    def add(self, pod: Pod, queue: str, region: Region, started: float, time_limit: float | None) -> None:
        footprint = Footprint(region, frozenset(pod.requests))
        footprint = self._footprints.setdefault(footprint, footprint)
        key, deadline = pod.key, started + time_limit if time_limit else math.inf
        place, lists = (pod.priority, -started, key), self.by_queue.setdefault(queue, {})
        if footprint not in lists:
            lists[footprint] = SortedList()
        lists[footprint].add(place)
        if time_limit:
            self.deadlines.add((deadline, key))
        self._entries[key] = (queue, footprint, place, deadline, pod.requests)
        accrue(self._by_priority[queue][pod.priority], charges(pod.requests, region), 1)

    def discard(self, key: str) -> None:
        self.leaving.pop(key, None)
        if key not in self._entries:
            return
        queue, footprint, place, deadline, requests = self._entries.pop(key)
        sums = self._by_priority[queue]
        accrue(sums[place[0]], charges(requests, footprint.region), -1)
        if not sums[place[0]]:
            del sums[place[0]]
        self.deadlines.discard((deadline, key))
        lists = self.by_queue[queue]
        lists[footprint].remove(place)
        if not lists[footprint]:
            del lists[footprint]
            self._footprints.pop(footprint, None)
        if not lists:
            del self.by_queue[queue], self._by_priority[queue]

    def footprint(self, key: str) -> Footprint:
        return self._entries[key][1]

    def deadline(self, key: str) -> float:
        return self._entries[key][3] if key in self._entries else math.inf

    def lowest_priority(self, queue: str) -> float:
        return min(self._by_priority.get(queue, ()), default=math.inf)

    def below(self, queue: str, priority: int) -> dict[Account, int]:
        """Return what the queue's pods of lower priority hold."""
        amounts: dict[Account, int] = {}
        for theirs, sums in self._by_priority.get(queue, {}).items():
            accrue(amounts, sums, theirs < priority)
        return amounts

    def of_queue(self, queue: str) -> Iterator[Place]:
        return merged(self.by_queue.get(queue, {}).values())


def merged(lists: Iterable[Iterable[Place]]) -> Iterator[Place]:
    """Yield the lowest priorities first, and among those the youngest."""
    return iter(heapq.merge(*lists))
