"""What each queue has held, as an average in which the past counts half as much with each half-life."""

from collections.abc import Mapping
from functools import partial

import msgspec

from moorage.core.api import CLUSTER, Account, QueueInfo, Resources, StateSlice

_SAMPLES_PER_HALF_LIFE = 100
_LONGEST_STEP_SECONDS = 60.0
# Less than this of a unit is forgotten, so that a queue that is gone leaves nothing behind.
_NEGLIGIBLE = 1e-6


class History(msgspec.Struct, frozen=True):
    time: float | None = None
    averages: Mapping[str, Mapping[str, float]] = {}


def history_slice(half_life: float) -> StateSlice[History]:
    return StateSlice("usage-history", type=History, initial=History(), meter=partial(_meter, half_life=half_life))


def _meter(history: History, time: float, allocated: Mapping[str, Resources], half_life: float) -> History:
    if history.time is None:
        return History(time)
    elapsed = time - history.time
    if elapsed < min(half_life / _SAMPLES_PER_HALF_LIFE, _LONGEST_STEP_SECONDS):
        return history
    kept, averages = 0.5 ** (elapsed / half_life), {}
    for queue in {*history.averages, *allocated}:
        past, present = history.averages.get(queue, {}), allocated.get(queue, {})
        mixed = {name: past.get(name, 0) * kept + present.get(name, 0) * (1 - kept) for name in {*past, *present}}
        if notable := {name: amount for name, amount in mixed.items() if amount > _NEGLIGIBLE}:
            averages[queue] = notable
    return History(time, averages)


def borrowed_lately(queue: QueueInfo, history: History) -> dict[Account, int]:
    """Use within its guarantee is not held against a queue."""
    beyond = {
        (CLUSTER, name): amount - queue.guaranteed((CLUSTER, name))
        for name, amount in _averages(queue, history).items()
    }
    return {account: round(amount) for account, amount in beyond.items() if amount > 0}


def _averages(queue: QueueInfo, history: History) -> dict[str, float]:
    averages = dict(history.averages.get(queue.spec.name, {}))
    for child in queue.children:
        for name, amount in _averages(child, history).items():
            averages[name] = averages.get(name, 0) + amount
    return averages
