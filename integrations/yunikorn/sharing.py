"""The order of YuniKorn's queues, and its preemption, which restores guarantees within fences."""

import math
from collections.abc import Sequence

from moorage.core.api import CLUSTER, Account, Amounts, Claim, QueueInfo, Share, Sharing, Victim, View, of_cluster
from moorage.integrations.shared.filling import fill
from moorage.integrations.yunikorn.config import Site

_PLAIN = Site("")


def safe_until(victim: Victim, view: View) -> float | None:
    if not isinstance(victim.queue.spec.details, Site) or victim.asker is None:
        return None
    ours, theirs = ([_site(queue) for queue in each.path] for each in (victim.asker, victim.queue))
    shared = {site.path for site in ours} & {site.path for site in theirs}
    up, down = ([site for site in line if site.path not in shared] for line in (ours, theirs[::-1]))
    fenced = any(site.preemption == "fence" for site in up)
    entitled = any(site.guaranteed for site in up)
    exposed = theirs[0].preemption != "disabled" and _outranks(victim.asker_priority, victim.pod.priority, up, down)
    return None if entitled and exposed and not fenced else math.inf


def _outranks(priority: int, victims: int, up: Sequence[Site], down: Sequence[Site]) -> bool:
    """Equal priority is enough. A priority fence shows the outside its offset alone."""
    for site in up:
        priority = site.offset + (0 if site.priority_fence else priority)
    for site in down:
        if site.priority_fence:
            return site.offset <= priority
        priority -= site.offset
    return victims <= priority


def _site(queue: QueueInfo) -> Site:
    return site if isinstance(site := queue.spec.details, Site) else _PLAIN


def _priority(queue: QueueInfo) -> float:
    site, children = _site(queue), queue.children
    if (top := queue.top_priority) is None:
        return -math.inf
    highest = max(map(_priority, children)) if children else top
    return min(max(site.offset + (0 if site.priority_fence else highest), -(2**31)), 2**31 - 1)


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    site, path, share = _site(queue), queue.path, 0.0
    for name, amount in of_cluster(queue.usage).items():
        maxima = (most[name] for each in path if name in (most := _site(each).most))
        measure = site.guaranteed[name] if name in site.guaranteed else next(maxima, view.capacity((CLUSTER, name)))
        share = max(share, amount / measure if measure else 1)
    priority = -_priority(queue)
    return (priority, share) if len(path) < 2 or _site(path[1]).by_priority else (share, priority)


def _divide(account: Account, total: int, wants: Sequence[tuple[QueueInfo, int]], view: View) -> list[Share]:
    """This is for show: no claim goes by it."""
    return fill(total, [(min(queue.guaranteed(account), want), want, 1) for queue, want in wants])


def _claim(queue: QueueInfo, usage: Amounts, asking: bool) -> Claim:
    """A queue that guarantees none of it neither gives a right nor stands in the way of one that is above or below."""
    guaranteed = _site(queue).guaranteed
    if within := [amount <= guaranteed[name] for name, amount in of_cluster(usage).items() if name in guaranteed]:
        return Claim.GUARANTEED if all(within) else Claim.BORROWED
    if not asking:
        return Claim.BORROWED
    above = (name for each in queue.path[1:] for name in _site(each).guaranteed if (CLUSTER, name) in usage)
    return Claim.GUARANTEED if queue.children or any(above) else Claim.BORROWED


SHARING = Sharing(name="YuniKorn", divide=_divide, order=_order, claim=_claim, by_default=False)
