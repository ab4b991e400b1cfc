"""KAI's Queues as a tree of ours, with its fair share, reclaim, cap on non-preemptible work and minimum runtimes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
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
    Pool,
    Queue,
    QueueInfo,
    Resources,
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
from moorage.integrations.kai import objects, pools
from moorage.integrations.kai.history import Memory
from moorage.integrations.kai.keys import ROOT, ours, theirs
from moorage.integrations.shared.schema import LARGEST_AMOUNT

# It counts CPU in millicores, as we do, and memory in millions of bytes.
_UNITS = {"gpu": (GPU, 1), "cpu": ("cpu", 1), "memory": ("memory", 10**6)}
_RESOURCES = tuple(name for name, _ in _UNITS.values())


@dataclass(frozen=True)
class Details:
    """What a KAI queue has beyond our `Queue`.

    Attributes:
        quotas, weights: By resource, for the three that KAI shares out. An unlimited quota is infinite.
        preempt_after, reclaim_after: Its minimum runtimes, in seconds.
        pool: The pool that it has its share of. It is the cluster where there are no node pools.
    """

    quotas: Mapping[str, float] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    created: float = 0.0
    preempt_after: float | None = None
    reclaim_after: float | None = None
    pool: str = CLUSTER


def declared(lookup: Lookup) -> Iterator[Queue | Pool]:
    if found := lookup.all(objects.QUEUE):
        yield Queue(name=ROOT, apart=True, order="FIFO", sharing="KAI", preemption="Always")
        in_pool = {each.name: pools.pool_in(each.labels) for each in found}
        if has_pools := set(in_pool.values()) != {pools.DEFAULT}:
            yield from pools.declared(set(in_pool.values()))
        for each in found:
            pool = in_pool[each.name]
            queue = _queue(each, ours(pool) if has_pools else CLUSTER)
            if (above := in_pool.get(theirs(queue.parent), pool)) != pool:
                queue = replace(queue, problem=f"it is in node pool {pool}, and its parent in {above}")
            yield queue


def _queue(found: Object[objects.Queue], pool: str) -> Queue:
    if found.body is None:
        return Queue(name=ours(found.name), parent=ROOT, details=Details(pool=pool), problem=found.problem)
    spec = found.body.spec
    given = {name: (getattr(spec.resources, key), unit) for key, (name, unit) in _UNITS.items()}
    limits = {name: _amount(each.limit, unit, name) for name, (each, unit) in given.items()}
    quotas = {name: min(_amount(each.quota, unit, name), limits[name]) for name, (each, unit) in given.items()}
    weights = {name: each.over_quota_weight for name, (each, _) in given.items()}
    preempt_after, reclaim_after = (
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
        details=Details(quotas, weights, found.created, preempt_after, reclaim_after, pool),
    )


def _amount(given: float, unit: int, name: str) -> float:
    if given < 0:
        return math.inf
    # Only GPUs may be given in parts, down to a thousandth.
    grain = 1000 if name == GPU else 1
    return exactly(Fraction(math.floor(round(min(given * unit, LARGEST_AMOUNT) * grain, 6)), grain))


OVER_QUOTA = "NonPreemptibleOverQuota"

_NO_DETAILS = Details()
# What usage is divided by in place of a share of 0.
_NO_SHARE = 0.001


def safe_until(victim: Victim, view: View) -> float | None:
    """Return the end of a victim's minimum runtime.

    For a reclaim that is the setting of the victim's queue where the two paths part, or of the nearest above that has
    one.
    """
    if not isinstance(victim.queue.spec.details, Details) or victim.asker is None or victim.extra:
        return None
    path, askers = victim.queue.path, {queue.spec.name for queue in victim.asker.path}
    if unshared := sum(queue.spec.name not in askers for queue in path):
        runtimes = [_details(queue).reclaim_after for queue in path[unshared - 1 :]]
    else:
        runtimes = [_details(queue).preempt_after for queue in path]
    seconds = next((each for each in runtimes if each is not None), 0)
    return victim.started + seconds if seconds else None


def _details(queue: QueueInfo) -> Details:
    return details if isinstance(details := queue.spec.details, Details) else _NO_DETAILS


def _divide(
    account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View, memory: Memory | None
) -> list[Share]:
    """Divide an account as KAI does, which shares out only its three resources, each in its own pool."""
    pool, resource = account
    details = [each if (each := _details(queue)).pool == pool else _NO_DETAILS for queue, _ in wants]
    if not any(resource in each.quotas for each in details):
        return [Share(min(want, total), want, want) for _, want in wants]
    by_age = sorted(range(len(wants)), key=lambda at: details[at].created)
    grain = view.grain(resource)
    parts = [
        Part(
            math.ceil(wants[at][1] * grain),
            details[at].quotas.get(resource, 0) * grain,
            wants[at][0].spec.priority,
            details[at].weights.get(resource, 0),
            memory.part_used(wants[at][0], account, view) if memory else 0,
        )
        for at in by_age
    ]
    divided = (
        exactly(Fraction(each, grain)) for each in divide(int(total * grain), parts, memory.weight if memory else 0)
    )
    amounts = dict(zip(by_age, divided, strict=True))
    return [Share(amounts[at], amounts[at], amounts[at]) for at in range(len(wants))]


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    return _standing(queue, view, queue.next_requests)


def _victim_cost(victim: Victim, view: View) -> tuple[float, ...]:
    """The queue whose turn would be last loses first, where the paths part and then below. Then the lowest priority."""
    askers = {queue.spec.name for queue in victim.asker.path} if victim.asker else set()
    apart = [queue for queue in victim.queue.path if queue.spec.name not in askers]
    keys = (key for queue in apart[-1:] + apart[:1] for key in _standing(queue, view, {}))
    return *(-key for key in keys), victim.priority, not victim.extra


def _standing(queue: QueueInfo, view: View, gained: Resources) -> tuple[float, ...]:
    """Return a queue's key in KAI's order, if it were to gain so much.

    First goes the one that is not beyond its fair share; then the one within its quota, of higher priority, that uses
    nothing that it has no share of, with the least of its share used, the smallest, and the oldest.
    """
    details, usage = _details(queue), queue.usage
    beyond_share, beyond_quota, lacks_share, used_after, used, sizes = True, False, False, 0.0, 0.0, []
    for name in _RESOURCES:
        held, quota = usage.get((CLUSTER, name), 0), details.quotas.get(name, 0)
        after, fair = held + gained.get(name, 0), _fair_share(queue, name)
        size = max(quota, fair) if quota < math.inf else view.capacity((details.pool, name))
        beyond_share, beyond_quota = beyond_share and held > fair, beyond_quota or after > quota
        lacks_share = lacks_share or bool(after and not size)
        used_after = max(used_after, after / (size or _NO_SHARE))
        used = max(used, held / (size or _NO_SHARE))
        sizes.append(size)
    return beyond_share, beyond_quota, -queue.spec.priority, lacks_share, used_after, used, *sizes, details.created


def _fair_share(queue: QueueInfo, resource: str) -> float:
    """Where there is enough for all, that is what the queue wants, but without a weight no more than its quota."""
    details, account = _details(queue), (CLUSTER, resource)
    if share := queue.share((details.pool, resource)):
        return share.amount
    most = queue.spec.limit.get(account, math.inf) if details.weights.get(resource) else details.quotas.get(resource, 0)
    return min(queue.usage.get(account, 0) + queue.pending.get(account, 0), most)


def _claim(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    quotas = _details(queue).quotas
    beyond = [(name, amount) for name, amount in of_cluster(usage).items() if amount > quotas.get(name, math.inf)]
    if not beyond:
        return Claim.GUARANTEED
    details = _details(queue)
    shares = ((queue.share((details.pool, name)), name, amount) for name, amount in beyond)
    over = any(amount > share.amount if share else not details.weights[name] for share, name, amount in shares)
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


def sharing(memory: Memory | None) -> Sharing:
    return Sharing(
        name="KAI",
        divide=partial(_divide, memory=memory),
        order=_order,
        claim=_claim,
        victim_cost=_victim_cost,
        uses=(memory.history,) if memory else (),
        looks_ahead=True,
        conclusive=True,
        by_default=False,
    )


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
    # The part of the capacity that it has used lately.
    used: float = 0


def divide(total: int, parts: Sequence[Part], past_weight: float = 0) -> list[int]:
    """Divide one resource: quotas first; then by priority and weight, in whole units; then the odd units.

    A queue that has used more than its weight's part gets less, as far as `past_weight` says. The earlier wins a tie.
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
            if past_weight and weights:
                weights = _after_use(weights, parts, Fraction(past_weight))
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


def _after_use(weights: Mapping[int, Fraction], parts: Sequence[Part], past_weight: Fraction) -> dict[int, Fraction]:
    """Return the weights that are left once past usage is set against them."""
    whole = sum(weights.values())
    due = {at: weight / whole for at, weight in weights.items()}
    adjusted = {at: part + past_weight * (part - Fraction(parts[at].used)) for at, part in due.items()}
    return {at: weight for at, weight in adjusted.items() if weight > 0}
