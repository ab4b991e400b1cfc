"""Which pod sets a workload starts, where only some of them are needed.

A set with `least_sets` needs so many of the sets directly in it. Each of those is still a gang: it starts whole or not
at all, whether it is one of the needed or an extra.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache

from moorage.core.model.workload import WHOLE, Membership, PodSet, minimums, undeclared_set


def has_choice(membership: Membership) -> bool:
    """Say whether the workload can do without some of its pod sets."""
    return bool(membership.pod_sets) and _has_choice(membership)


@lru_cache(maxsize=4096)
def _has_choice(membership: Membership) -> bool:
    return any(each.least_sets is not None for each in membership.pod_sets)


def falls_short(membership: Membership, started: Counter[str]) -> bool:
    """Say whether so many started pods, by pod set, are below the workload's minimum."""
    if has_choice(membership):
        return bool(SetChoice(membership, started).lack(WHOLE))
    return any(started[name] < least for name, least in minimums(membership).items())


class SetChoice:
    """What a workload's pod sets lack, given how many pods have `started` and are `waiting` in each.

    Of the sets that would do, it picks those that are whole, then those that have all their pods, those that have
    begun, and the first.
    """

    def __init__(self, membership: Membership, started: Counter[str], waiting: Counter[str] | None = None) -> None:
        self._started, self._waiting = started, waiting or Counter()
        sets = membership.pod_sets
        if any(each.subset_minimum for each in sets):
            # Shorter names go first, so that numbers are in order.
            names = sorted(self._started.keys() | self._waiting.keys(), key=lambda name: (len(name), name))
            sets = (*sets, *filter(None, (undeclared_set(name, membership.pod_sets) for name in names)))
        self._sets = {each.name: each for each in (PodSet(WHOLE, membership.minimum), *sets)}
        self._children: dict[str, list[str]] = defaultdict(list)
        for each in sets:
            self._children[each.parent].append(each.name)
        self._lacks: dict[str, dict[str, int]] = {}

    def lack(self, name: str) -> dict[str, int]:
        """Return how many more pods make this set whole: in it, and in each set below it that is picked."""
        if name not in self._lacks:
            own, picked = self._sets[name], self._children[name]
            if own.least_sets is not None:
                picked = sorted(picked, key=self._preference)[: own.least_sets]
            lack = {each: count for child in picked for each, count in self.lack(child).items()}
            missing = max(own.minimum - self._started[name], sum(lack.get(child, 0) for child in picked))
            self._lacks[name] = {name: missing, **lack} if missing else {}
        return self._lacks[name]

    def shortfall(self) -> dict[str, int]:
        """Return what is to start together next: the workload's minimum or, once it has that, one more set."""
        shortfall = dict(self.lack(WHOLE))
        while True:
            left_out = list(self.left_out(shortfall))
            usable = self._waiting[WHOLE] - sum(self._waiting[name] for name in left_out)
            ready = [name for name in left_out if self._is_ready(name)]
            if not ready or 0 < shortfall.get(WHOLE, 0) <= usable:
                return shortfall
            name = min(ready, key=self._preference)
            shortfall |= self.lack(name)
            while name != WHOLE:
                name = self._sets[name].parent
                below = sum(shortfall.get(child, 0) for child in self._children[name])
                shortfall[name] = max(shortfall.get(name, 0), below)

    def left_out(self, shortfall: Mapping[str, int], within: str = WHOLE) -> Iterator[str]:
        """Name the outermost sets that are not whole, and that this shortfall does not make so."""
        for child in self._children[within]:
            if child in shortfall or not self.lack(child):
                yield from self.left_out(shortfall, child)
            else:
                yield child

    def broken(self) -> list[str]:
        """Name the sets that have begun and are not whole. It is for a workload that has its minimum."""
        return [name for name in self.left_out({}) if self._started[name]]

    def _is_ready(self, name: str) -> bool:
        return all(self._waiting[each] >= count for each, count in self.lack(name).items())

    def _preference(self, name: str) -> tuple[bool, bool, bool]:
        return bool(self.lack(name)), not self._is_ready(name), not self._started[name]
