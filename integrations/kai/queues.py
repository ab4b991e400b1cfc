"""KAI's Queues as a tree of ours, with its fair share, reclaim, cap on non-preemptible work and minimum runtimes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from moorage.core.api import (
    CLUSTER,
    GPU,
    Account,
    Amounts,
    Applicant,
    Cause,
    Claim,
    Lookup,
    Object,
    Queue,
    QueueInfo,
    Share,
    Sharing,
    Victim,
    View,
    Vote,
    Voter,
    exactly,
    format_amount,
    in_cluster,
    of_cluster,
    parse_seconds,
)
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


OVER_QUOTA = "NonPreemptibleOverQuota"

_NO_DETAILS = Details()


def safe_until(victim: Victim, view: View) -> float | None:
    """Return the end of a victim's minimum runtime.

    For a reclaim that is the setting of the victim's queue where the two paths part, or of the nearest above that has
    one.
    """
    if not isinstance(victim.queue.spec.details, Details) or victim.asker is None or victim.extra:
        return None
    path, theirs = victim.queue.path, {queue.spec.name for queue in victim.asker.path}
    if unshared := sum(queue.spec.name not in theirs for queue in path):
        runtimes = [_details(queue).reclaim_after for queue in path[unshared - 1 :]]
    else:
        runtimes = [_details(queue).preempt_after for queue in path]
    seconds = next((each for each in runtimes if each is not None), 0)
    return victim.started + seconds if seconds else None


def _details(queue: QueueInfo) -> Details:
    return details if isinstance(details := queue.spec.details, Details) else _NO_DETAILS


def _divide(account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View) -> list[Share]:
    """Divide an account as KAI does, which shares out only its three resources and knows no pools."""
    pool, resource = account
    details = [_details(queue) for queue, _ in wants]
    if pool or not any(resource in each.quotas for each in details):
        return [Share(min(want, total), want, want) for _, want in wants]
    by_age = sorted(range(len(wants)), key=lambda at: details[at].created)
    grain = view.grain(resource)
    parts = [
        Part(
            math.ceil(wants[at][1] * grain),
            details[at].quotas.get(resource, 0) * grain,
            wants[at][0].spec.priority,
            details[at].weights.get(resource, 0),
        )
        for at in by_age
    ]
    divided = (exactly(Fraction(each, grain)) for each in divide(int(total * grain), parts))
    amounts = dict(zip(by_age, divided, strict=True))
    return [Share(amounts[at], amounts[at], amounts[at]) for at in range(len(wants))]


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    details, usage = _details(queue), of_cluster(queue.usage)
    used = {name: (usage.get(name, 0), quota) for name, quota in details.quotas.items()}
    is_within_quota = all(amount < quota or not amount for amount, quota in used.values())
    if is_within_quota and any(quota for _, quota in used.values()):
        sizes = ((amount, min(quota, view.capacity((CLUSTER, name)))) for name, (amount, quota) in used.items())
        return 0, -queue.spec.priority, max(amount / (size or 1) for amount, size in sizes)
    beyond = (
        (amount - quota) / (view.capacity((CLUSTER, name)) or 1) / (details.weights[name] or 1e-9)
        for name, (amount, quota) in used.items()
        if amount > quota
    )
    return 1, -queue.spec.priority, max(beyond, default=0)


def _claim(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    quotas = _details(queue).quotas
    beyond = [(name, amount) for name, amount in of_cluster(usage).items() if amount > quotas.get(name, math.inf)]
    if not beyond:
        return Claim.GUARANTEED
    over = any((share := queue.share((CLUSTER, name))) and amount > share.amount for name, amount in beyond)
    return Claim.BORROWED if over else Claim.FAIR


def _vote(applicant: Applicant, view: View) -> Vote | Cause:
    if applicant.preemptible:
        return Vote.ABSTAIN
    for queue in applicant.queue.path:
        for name, quota in _details(queue).quotas.items():
            wanted, taken = applicant.requests.get(name, 0), queue.non_preemptible.get((CLUSTER, name), 0)
            if wanted and taken + wanted > quota:
                most, held, asked = (format_amount(name, exactly(Fraction(each))) for each in (quota, taken, wanted))
                figures = f"{most} {name}, of which {held} are taken, and {asked} more are needed"
                message = f"non-preemptible work must fit in a quota, and queue {queue.spec.name}'s is {figures}"
                return Cause(OVER_QUOTA, message)
    return Vote.ABSTAIN


SHARING = Sharing(name="KAI", divide=_divide, order=_order, claim=_claim, conclusive=True, by_default=False)
VOTER = Voter(
    _vote,
    tier=0,
    when=lambda queue: isinstance(queue.spec.details, Details),
    watches=lambda applicant, queue: not applicant.preemptible and isinstance(queue.spec.details, Details),
)


class Part(NamedTuple):
    """What one queue brings to the division of one resource."""

    want: int
    quota: float
    priority: int
    weight: float


def divide(total: int, parts: Sequence[Part]) -> list[int]:
    """Divide one resource: quotas first; then by priority and weight, in whole units; then the odd units.

    The earlier queue wins a tie.
    """
    given = [int(min(part.want, part.quota, total if part.quota == float("inf") else part.want)) for part in parts]
    left, fractions = total - sum(given), dict[int, Fraction]()
    for priority in sorted({part.priority for part in parts}, reverse=True):
        again = True
        while again and left > 0:
            weights = {
                at: Fraction(part.weight)
                for at, part in enumerate(parts)
                if part.priority == priority and part.weight and given[at] < part.want
            }
            pool, whole, again = left, sum(weights.values()), False
            for at, weight in weights.items():
                offer, unmet = pool * weight / whole, parts[at].want - given[at]
                taken = min(unmet, int(offer))
                given[at] += taken
                left -= taken
                fractions[at] = offer - taken
                again = again or unmet < offer
    unsatisfied = (at for at in fractions if given[at] < parts[at].want)
    for at in sorted(unsatisfied, key=lambda at: (-parts[at].priority, -fractions[at], at))[: max(left, 0)]:
        given[at] += 1
    return given
