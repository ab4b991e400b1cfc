"""KAI's fair share, its rules of reclaim, its cap on non-preemptible work, and its minimum runtimes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from moorage.core.api import (
    CLUSTER,
    Account,
    Amounts,
    Applicant,
    Cause,
    Claim,
    QueueInfo,
    Share,
    Sharing,
    Victim,
    View,
    Vote,
    Voter,
    exactly,
    format_amount,
    of_cluster,
)
from moorage.integrations.kai.queues import Details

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
                return Cause(
                    OVER_QUOTA, f"non-preemptible work must fit in a quota, and queue {queue.spec.name}'s is {figures}"
                )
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
