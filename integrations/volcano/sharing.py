"""The plugins proportion and capacity, and who is safe from the actions preempt and reclaim."""

import math
from collections.abc import Sequence

from moorage.core.api import CLUSTER, Account, Amounts, Claim, QueueInfo, Share, Sharing, Victim, View, of_cluster
from moorage.integrations.shared.policies import water_fill
from moorage.integrations.volcano.queues import Details


def safe_until(victim: Victim, view: View) -> float | None:
    details = victim.queue.spec.details
    if not isinstance(details, Details) or victim.asker is None:
        return None
    across = victim.asker.spec.name != victim.queue.spec.name
    spared = (across and not details.reclaimable) or (details.spares_minimums[across] and not victim.extra)
    return math.inf if spared else None


def dominant_share(held: dict[str, int], queue: QueueInfo, view: View) -> float:
    parts = (amount / (view.capacity((CLUSTER, name)) or math.inf) for name, amount in held.items() if name != "pods")
    return max(parts, default=0) / (queue.spec.weight or 1)


def _divide_by_weight(account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View) -> list[Share]:
    return water_fill(
        total, [(queue.guaranteed(account), want, max(round(queue.spec.weight), 1)) for queue, want in wants]
    )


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
    deserved = _deserved(queue)
    within = [amount <= deserved[name] for name, amount in of_cluster(usage).items() if name in deserved]
    return Claim.GUARANTEED if within and all(within) else Claim.BORROWED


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
