"""Shares among sibling queues by guarantee, priority and weight, and serves the one with the least dominant use.

With `halfLife`, what a queue has borrowed lately counts against it too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple, cast

import msgspec

from moorage.core.api import (
    CLUSTER,
    About,
    Account,
    Amounts,
    Claim,
    QueueInfo,
    Resources,
    Share,
    Sharing,
    StateSlice,
    View,
    hookimpl,
    parse_seconds,
)


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """`half_life` is the time after which past usage counts half as much.

    Attributes:
        half_life: None forgets the past.
    """

    half_life: str | float | None = None

    def __post_init__(self) -> None:
        if self.half_life is not None and parse_seconds(self.half_life) < 1:
            raise ValueError("halfLife must be at least 1s")


@hookimpl
def moorage_about() -> About:
    return About(rank=50, settings=Settings)


@hookimpl
def moorage_slices(settings: Settings) -> list[StateSlice[History]]:
    return [] if settings.half_life is None else [history_slice(parse_seconds(settings.half_life))]


@hookimpl
def moorage_sharing(settings: Settings) -> list[Sharing]:
    slices = moorage_slices(settings)
    history = slices[0] if slices else None
    return [
        Sharing(
            name="Weighted",
            divide=partial(_divide, history=history),
            order=partial(_order, history=history),
            claim=_claim,
            claims_by_guarantee=True,
            uses=tuple(slices),
        )
    ]


def _divide(
    account: Account,
    total: int,
    wants: Sequence[tuple[QueueInfo, int]],
    view: View,
    history: StateSlice[History] | None,
) -> list[Share]:
    parts = [Part(want, queue.guaranteed(account), queue.spec.priority, queue.spec.weight) for queue, want in wants]
    plain = divide_finely(total, parts, grain := view.grain(account[1]))
    if history is None:
        return plain
    past = [borrowed_lately(queue, view.slice(history)).get(account, 0) for queue, _ in wants]
    with_past = [part._replace(head_start=start) for part, start in zip(parts, past, strict=True)]
    remembered = divide_finely(total, with_past, grain)
    # The past may decide who goes next, but only what both divisions agree on is worth an eviction.
    return [
        Share(later.amount, min(now.least, later.least), max(now.most, later.most))
        for now, later in zip(plain, remembered, strict=True)
    ]


def _order(queue: QueueInfo, view: View, history: StateSlice[History] | None) -> tuple[float, ...]:
    """Sort queues below their guarantee first; then by priority; then by how full, or by weighted dominant share."""
    spec, usage, filled = queue.spec, queue.usage, dict[str, float]()
    for (pool, resource), amount in queue.guarantee.items():
        if amount:
            filled[pool] = max(filled.get(pool, 0), usage.get((pool, resource), 0) / amount)
    if (least_filled := min(filled.values(), default=1)) < 1:
        return 0, -spec.priority, least_filled
    past = borrowed_lately(queue, view.slice(history)) if history else {}
    dominant = max(
        (
            (usage.get(account, 0) - queue.guaranteed(account) + past.get(account, 0))
            / (view.capacity(account) or math.inf)
            for account in usage.keys() | past.keys()
            if account[1] != "pods"
        ),
        default=0,
    )
    return 1, -spec.priority, max(dominant, 0) / spec.weight if spec.weight else math.inf


def _claim(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    """Judge a queue's usage against its guarantee first, and then against its fair share."""
    shares = ((account, queue.share(account)) for account in usage)
    over = {
        account[1] for account, share in shares if share and usage[account] > (share.least if asking else share.most)
    }
    guarantee = queue.guarantee
    listed = [account for account in usage if guarantee.get(account)]
    # Where a pool has a guarantee of its own, that is the one that counts there.
    in_pools = {resource for pool, resource in listed if pool}
    listed = [(pool, resource) for pool, resource in listed if pool or resource not in in_pools]
    if listed and all(usage[account] <= guarantee[account] for account in listed):
        # A guarantee brings CPU and memory. One of devices also brings the other devices of their nodes, such as NICs.
        unlisted = (resource for resource in over - {resource for _, resource in listed} if "/" in resource)
        devices = [account for account in listed if "/" in account[1]]
        if all(any(queue.brought_by(account, resource) for account in devices) for resource in unlisted):
            return Claim.STRETCHED if over else Claim.GUARANTEED
    return Claim.BORROWED if over else Claim.FAIR


class Part(NamedTuple):
    """What one queue brings to the division of one resource.

    Attributes:
        head_start: What it counts as having had already.
    """

    want: int
    guarantee: int
    priority: int
    weight: float
    head_start: int = 0


def divide_finely(total: int, parts: Sequence[Part], grain: int) -> list[Share]:
    """Like `divide`, with each unit split into `grain` parts, as for shared GPUs."""
    if grain == 1 and all(isinstance(each, int) for part in parts for each in (total, part.want, part.guarantee)):
        return divide(total, parts)
    fine = [
        Part(math.ceil(want * grain), math.floor(guarantee * grain), priority, weight, head_start * grain)
        for want, guarantee, priority, weight, head_start in parts
    ]
    shares = divide(math.floor(total * grain), fine)
    return [Share(*(cast(int, Fraction(each, grain)) for each in share)) for share in shares]


def divide(total: int, parts: Sequence[Part]) -> list[Share]:
    """Divide one resource: guarantees first, and then the rest by priority and, within a priority, by weight.

    Odd units go to the largest fractions. Where those tie, whoever has the unit keeps it.
    """
    given = [min(part.want, part.guarantee) for part in parts]
    shares = [Share(amount, amount, amount) for amount in given]
    left = total - sum(given)
    bands: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for at, part in enumerate(parts):
        if part.want > given[at]:
            # A queue of weight 0 gets only what nobody else wants.
            bands[part.weight == 0, -part.priority].append(at)
    for _, band in sorted(bands.items()):
        if left <= 0:
            break
        demands = [
            (parts[at].want - given[at], max(round(parts[at].weight * 1000), 1), parts[at].head_start) for at in band
        ]
        for at, (amount, least, most) in zip(band, _water_fill(left, demands), strict=True):
            shares[at] = Share(given[at] + amount, given[at] + least, given[at] + most)
            left -= amount
    return shares


def _water_fill(total: int, demands: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Raise one level for all, each (want, weight, head start) taking `level * weight - head start`, up to its want."""
    if sum(want for want, _, _ in demands) <= total:
        return [(want, want, want) for want, _, _ in demands]
    starts = ((start / weight, True, at) for at, (_, weight, start) in enumerate(demands))
    ends = (((start + want) / weight, False, at) for at, (want, weight, start) in enumerate(demands))
    # Those that are filling have `level * weights - spare` between them, less the total.
    spare, weights, filling, full = total, 0, set[int](), set[int]()
    for level, begins, at in sorted([*starts, *ends], key=lambda event: (event[0], not event[1])):
        if weights and level * weights > spare:
            break
        want, weight, start = demands[at]
        spare, weights = (spare + start, weights + weight) if begins else (spare - start - want, weights - weight)
        (filling.add if begins else full.add)(at)
    wholes, remainders = [0] * len(demands), [0] * len(demands)
    for at in filling:
        want, weight, start = demands[at]
        whole, remainder = (want + start, 0) if at in full else divmod(spare * weight, weights)
        wholes[at] = min(max(whole - start, 0), want)
        remainders[at] = remainder if wholes[at] < want else 0
    odd, ranked = total - sum(wholes), sorted(range(len(demands)), key=lambda at: -remainders[at])
    winners = {at for at in ranked[: max(odd, 0)] if remainders[at]}
    is_tie = 0 < odd < len(ranked) and remainders[ranked[odd]] == remainders[ranked[odd - 1]]
    tied, shares = remainders[ranked[odd]] if is_tie else 0, []
    for at, whole in enumerate(wholes):
        amount = whole + (at in winners)
        shares.append((amount, whole, whole + 1) if tied and remainders[at] == tied else (amount, amount, amount))
    return shares


_SAMPLES_PER_HALF_LIFE = 100
_LONGEST_STEP_SECONDS = 60.0
# Less than this of a unit is forgotten, so that a queue that is gone leaves nothing behind.
_NEGLIGIBLE = 1e-6


class History(msgspec.Struct, frozen=True):
    """Each queue's usage by resource, as a decaying average up to `time`."""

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
    """Return the queue's average usage beyond its guarantee. Use within that is not held against it."""
    averages = _averages(queue, history)
    beyond = {(CLUSTER, name): amount - queue.guaranteed((CLUSTER, name)) for name, amount in averages.items()}
    return {account: round(amount) for account, amount in beyond.items() if amount > 0}


def _averages(queue: QueueInfo, history: History) -> dict[str, float]:
    averages = dict(history.averages.get(queue.spec.name, {}))
    for child in queue.children:
        for name, amount in _averages(child, history).items():
            averages[name] = averages.get(name, 0) + amount
    return averages
