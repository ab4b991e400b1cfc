from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

T = TypeVar("T")


class Alarms(Generic[T]):
    """At most one time for each thing."""

    def __init__(self) -> None:
        self._by_time: SortedDict[tuple[float, int], T] = SortedDict()
        self._times: dict[T, tuple[float, int]] = {}
        self._serial = count()

    @property
    def next(self) -> float:
        return self._by_time.peekitem(0)[0][0] if self._times else float("inf")

    def set(self, thing: T, time: float) -> None:
        self.cancel(thing)
        if time < float("inf"):
            self._times[thing] = (time, next(self._serial))
            self._by_time[self._times[thing]] = thing

    def cancel(self, thing: T) -> None:
        if thing in self._times:
            del self._by_time[self._times.pop(thing)]

    def ringing(self, now: float) -> Iterator[T]:
        while self.next <= now:
            thing = self._by_time.popitem(0)[1]
            del self._times[thing]
            yield thing
