"""What KAI's queues have used lately, for shares by past usage. KAI reads that from Prometheus."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from moorage.core.api import Account, PastUsage, QueueInfo, Resources, StateSlice, View
from moorage.integrations.kai.keys import theirs

_SAMPLES_PER_HALF_LIFE = 100
_LONGEST_STEP_SECONDS = 60.0
# Less than this is forgotten, so that a queue that is gone leaves nothing behind.
_NEGLIGIBLE = 1e-9


class History(msgspec.Struct, frozen=True):
    """Each queue's own usage by resource up to `time`, as the `average` of a `PastUsage`."""

    time: float | None = None
    averages: Mapping[str, Mapping[str, float]] = {}


class Memory(NamedTuple):
    """The history, and how much it counts: KAI's `kValue`."""

    history: StateSlice[History]
    weight: float

    @classmethod
    def of(cls, half_life: float, weight: float) -> "Memory":
        meter = partial(_meter, half_life=half_life)
        return cls(StateSlice("kai-usage-history", type=History, initial=History(), meter=meter), weight)

    def part_used(self, queue: QueueInfo, account: Account, view: View) -> float:
        """Return the part of the account's capacity that the queue and those below it have used."""
        own = view.slice(self.history).averages.get(queue.spec.name, {}).get(account[1], 0) * 1000
        below = sum(self.part_used(child, account, view) for child in queue.children)
        return own / (view.capacity(account) or 1) + below


def _meter(history: History, time: float, allocated: Mapping[str, Resources], half_life: float) -> History:
    if history.time is None:
        return History(time)
    if time - history.time < min(half_life / _SAMPLES_PER_HALF_LIFE, _LONGEST_STEP_SECONDS):
        return history
    averages = {}
    for queue in sorted({*history.averages, *(name for name in allocated if theirs(name) != name)}):
        past = PastUsage(time=history.time, average=history.averages.get(queue, {}), held=allocated.get(queue, {}))
        if notable := {name: each for name, each in past.at(time, half_life).average.items() if each > _NEGLIGIBLE}:
            averages[queue] = notable
    return History(time, averages)
