"""KAI's Queues as a tree of ours, in our units."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from moorage.core.api import GPU, Lookup, Object, Queue, exactly, in_cluster, parse_seconds
from moorage.integrations.kai import objects
from moorage.integrations.kai.keys import ROOT, ours
from moorage.integrations.shared.schema import LARGEST_AMOUNT

# It counts CPU in millicores, as we do, and memory in millions of bytes.
_UNITS = {"gpu": (GPU, 1), "cpu": ("cpu", 1), "memory": ("memory", 10**6)}


@dataclass(frozen=True)
class Details:
    """What a KAI queue has beyond our `Queue`.

    Attributes:
        quotas, weights: By resource, for the three that KAI shares out. An unlimited quota is infinite.
        preempt_after, reclaim_after: Its minimum runtimes, in seconds.
    """

    quotas: Mapping[str, float] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    created: float = 0.0
    preempt_after: float | None = None
    reclaim_after: float | None = None


def declared(lookup: Lookup) -> Iterator[Queue]:
    if found := lookup.all(objects.QUEUE):
        yield Queue(name=ROOT, apart=True, order="FIFO", sharing="KAI", preemption="Always")
        yield from map(_queue, found)


def _queue(found: Object[objects.Queue]) -> Queue:
    if found.body is None:
        return Queue(name=ours(found.name), parent=ROOT, details=Details(), problem=found.problem)
    spec = found.body.spec
    given = {name: (getattr(spec.resources, theirs), unit) for theirs, (name, unit) in _UNITS.items()}
    limits = {name: _amount(each.limit, unit, name) for name, (each, unit) in given.items()}
    quotas = {name: min(_amount(each.quota, unit, name), limits[name]) for name, (each, unit) in given.items()}
    runtimes = (
        None if each is None else parse_seconds(each or 0)
        for each in (spec.preempt_min_runtime, spec.reclaim_min_runtime)
    )
    return Queue(
        name=ours(found.name),
        parent=ours(spec.parent_queue) if spec.parent_queue else ROOT,
        guarantee=in_cluster(
            {name: exactly(Fraction(amount)) for name, amount in quotas.items() if 0 < amount < math.inf}
        ),
        limit=in_cluster({name: exactly(Fraction(amount)) for name, amount in limits.items() if amount < math.inf}),
        priority=spec.priority,
        details=Details(
            quotas, {name: each.over_quota_weight for name, (each, _) in given.items()}, found.created, *runtimes
        ),
    )


def _amount(given: float, unit: int, name: str) -> float:
    if given < 0:
        return math.inf
    # Only GPUs may be given in parts, down to a thousandth.
    grain = 1000 if name == GPU else 1
    return exactly(Fraction(math.floor(round(min(given * unit, LARGEST_AMOUNT) * grain, 6)), grain))
