"""Volcano's Queues as a tree of ours, how proportion and capacity share among them, and who is safe from eviction.

A guarantee is not lent, so it comes off the other queues' limits.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moorage.core.api import (
    CLUSTER,
    IMPLICIT_PREFIX,
    Account,
    Amounts,
    Claim,
    Lookup,
    Object,
    Preemption,
    Queue,
    QueueInfo,
    Resources,
    Share,
    Sharing,
    Victim,
    View,
    in_cluster,
    of_cluster,
)
from moorage.integrations.shared.policies import water_fill
from moorage.integrations.shared.schema import Quantities, amounts
from moorage.integrations.volcano import objects
from moorage.integrations.volcano.conf import Conf, ConfSource
from moorage.integrations.volcano.keys import DEFAULT, NO_MINIMUM, ROOT, ours

_DEFAULT = Object(kind=objects.QUEUE.id, name=DEFAULT, body=objects.Queue())


@dataclass(frozen=True)
class Details:
    """What a Volcano queue has beyond our `Queue`.

    Attributes:
        spares_minimums: Whether only the pods beyond a group's minimum may go: for its own queue, and for another.
    """

    deserved: Resources = field(default_factory=dict)
    reclaimable: bool = True
    spares_minimums: tuple[bool, bool] = (False, False)


def declared(lookup: Lookup, source: ConfSource) -> Iterator[Queue]:
    """Yield the tree of queues. The root and `default` need no object, as Volcano's scheduler makes them."""
    found = {each.name: each for each in lookup.all(objects.QUEUE) if each.name != ROOT}
    if not found:
        return
    conf, children = source.read(lookup), defaultdict[str, list[Queue]](list)
    for each in found.values():
        queue = _queue(each, conf, lookup)
        children[queue.parent].append(queue)
    if ours(DEFAULT) in children and DEFAULT not in found:
        children[ours(ROOT)].append(_queue(_DEFAULT, conf, lookup))
    yield (root := _root(lookup, source))
    yield from _below(root.name, root.limit, {}, children)
    # Their parents are missing or form a cycle, which the tree reports.
    yield from (queue for queues in children.values() for queue in queues)


def implied(name: str, lookup: Lookup, source: ConfSource) -> Queue | None:
    """Return the root or `default`, for a pod that needs one that no object declares."""
    if name != ours(DEFAULT):
        return _root(lookup, source) if name == ours(ROOT) else None
    conf = source.read(lookup)
    siblings = (
        queue for each in lookup.all(objects.QUEUE) if (queue := _queue(each, conf, lookup)).parent == ours(ROOT)
    )
    reserved = sum((Counter(queue.guarantee) for queue in siblings), Counter())
    limit = {account: max(most - reserved[account], 0) for account, most in _root(lookup, source).limit.items()}
    return replace(_queue(_DEFAULT, conf, lookup), reserved_for_others=dict(reserved), limit=limit)


def _root(lookup: Lookup, source: ConfSource) -> Queue:
    conf, found = source.read(lookup), lookup.get(objects.QUEUE, ROOT)
    return Queue(
        name=ours(ROOT),
        limit=_queue(found, conf, lookup).limit if found and conf.hierarchy else {},
        apart=True,
        order="Fair" if conf.on("drf", "enableJobOrder") else "FIFO",
        sharing="VolcanoProportion" if conf.shares_by == "proportion" else "VolcanoCapacity",
        preemption=_preemption(conf.preempts, conf.reclaims, not conf.evicts_for_minimums_only),
        problem=source.problem(lookup),
    )


def _queue(found: Object[objects.Queue], conf: Conf, lookup: Lookup) -> Queue:
    if found.body is None:
        return Queue(name=ours(found.name), parent=ours(ROOT), details=Details(), problem=found.problem)
    spec, shared = found.body.spec, bool(conf.shares_by)
    capability = {
        name: amount
        for name, amount in _quota(spec.capability, lookup).items()
        if amount or name not in ("cpu", "memory")
    }
    guarantee = {name: amount for name, amount in _quota(spec.guarantee.resource, lookup).items() if amount}
    deserved = {name: amount for name, amount in _quota(spec.deserved, lookup).items() if amount}
    return Queue(
        name=ours(found.name),
        parent=ours(spec.parent if conf.hierarchy and spec.parent else ROOT),
        guarantee=in_cluster(guarantee) if shared else {},
        limit=in_cluster(capability) if shared else {},
        weight=max(spec.weight, 1),
        priority=spec.priority,
        state="Open" if found.body.status.state in ("", "Open") else "Closed",
        details=Details(
            dict(Counter(deserved) | Counter(guarantee)),
            spec.reclaimable,
            (
                conf.spares_minimums("enablePreemptable", "priority"),
                conf.spares_minimums("enableReclaimable", conf.shares_by),
            ),
        ),
    )


def _quota(quantities: Quantities, lookup: Lookup) -> Resources:
    """Read a quota, in which `deviceclass/NAME` is a number of that DeviceClass's devices."""
    named = amounts(quantities, "").items()
    return lookup.counted({re.sub("^deviceclass/", IMPLICIT_PREFIX, name): amount for name, amount in named})


def _below(
    parent: str,
    limit: Mapping[tuple[str, str], int],
    reserved_for_others: Mapping[tuple[str, str], int],
    children: dict[str, list[Queue]],
) -> Iterator[Queue]:
    """Take its descendants out of `children`. Each may have what its parent may, less its siblings' guarantees."""
    siblings = children.pop(parent, [])
    guaranteed = sum((Counter(queue.guarantee) for queue in siblings), Counter())
    for queue in siblings:
        others, own = guaranteed - Counter(queue.guarantee), dict(queue.limit)
        for account in others.keys() & limit.keys():
            most = max(limit[account] - others[account], queue.guarantee.get(account, 0))
            own[account] = min(most, own.get(account, most))
        kept = dict(Counter(reserved_for_others) + others)
        yield replace(queue, limit=own, reserved_for_others=kept)
        yield from _below(queue.name, {**limit, **own}, kept, children)


def safe_until(victim: Victim, view: View) -> float | None:
    details = victim.queue.spec.details
    if not isinstance(details, Details) or victim.asker is None:
        return None
    across = victim.asker.spec.name != victim.queue.spec.name
    extra = victim.extra or NO_MINIMUM in victim.pod.labels
    spared = (across and not details.reclaimable) or (details.spares_minimums[across] and not extra)
    return math.inf if spared else None


def dominant_share(held: dict[str, int], queue: QueueInfo, view: View) -> float:
    parts = (amount / (view.capacity((CLUSTER, name)) or math.inf) for name, amount in held.items() if name != "pods")
    return max(parts, default=0) / (queue.spec.weight or 1)


def _divide_by_weight(account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View) -> list[Share]:
    parts = [(queue.guaranteed(account), want, max(round(queue.spec.weight), 1)) for queue, want in wants]
    return water_fill(total, parts)


def _order_by_weight(queue: QueueInfo, view: View) -> tuple[float, ...]:
    return -queue.spec.priority, dominant_share(of_cluster(queue.usage), queue, view)


def _claim_by_share(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    shares = ((amount, queue.share(account)) for account, amount in usage.items() if account[1] != "pods")
    over = any(share and amount > (share.least if asking else share.most) for amount, share in shares)
    return Claim.BORROWED if over else Claim.FAIR


def _deserved(queue: QueueInfo) -> dict[str, int]:
    return dict(details.deserved) if isinstance(details := queue.spec.details, Details) else {}


def _divide_by_deserved(
    account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View
) -> list[Share]:
    floors = (0 if account[0] else _deserved(queue).get(account[1], 0) for queue, _ in wants)
    return water_fill(total, [(min(floor, want), want, 1) for floor, (_, want) in zip(floors, wants, strict=True)])


def _order_by_deserved(queue: QueueInfo, view: View) -> tuple[float, ...]:
    usage, deserved = of_cluster(queue.usage), _deserved(queue)
    share = max((usage.get(name, 0) / amount for name, amount in deserved.items()), default=1)
    return -queue.spec.priority, share, not deserved


def _claim_by_deserved(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    """One that is within only some of what it deserves ranks in between, so that two such never evict each other."""
    deserved = _deserved(queue)
    within = [amount <= deserved[name] for name, amount in of_cluster(usage).items() if name in deserved]
    if not any(within):
        return Claim.BORROWED
    return Claim.GUARANTEED if all(within) else Claim.FAIR


def _cost(victim: Victim) -> tuple[float, ...]:
    """Extras go first; then the pods of the queue whose turn would be last; and in that, the lowest priority."""
    queue = victim.queue
    if queue.path[-1].spec.sharing == CAPACITY.name:
        due = {(CLUSTER, name): amount for name, amount in _deserved(queue).items()}
    else:
        due = {account: share.amount for account in queue.usage if (share := queue.share(account))}
    ratios = (queue.usage.get(account, 0) / max(amount, 1) for account, amount in due.items())
    return not victim.extra, queue.spec.priority, -max(ratios, default=1), victim.priority


def _preemption(within: bool, across: bool, for_extras: bool) -> str:
    return f"Volcano{'Preempt' * within}{'Reclaim' * across}{'ForExtras' * for_extras}" if within or across else "Never"


PREEMPTIONS = [
    Preemption(name=_preemption(within, across, extras), within=within, across=across, cost=_cost, for_extras=extras)
    for within, across in ((True, True), (True, False), (False, True))
    for extras in (False, True)
]
PROPORTION = Sharing(
    name="VolcanoProportion",
    divide=_divide_by_weight,
    order=_order_by_weight,
    claim=_claim_by_share,
    binding=True,
    by_default=False,
)
CAPACITY = Sharing(
    name="VolcanoCapacity",
    divide=_divide_by_deserved,
    order=_order_by_deserved,
    claim=_claim_by_deserved,
    by_default=False,
)
