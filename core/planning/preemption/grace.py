"""Caps the grace period of evicted pods, so that no tenant keeps capacity that is not its own by leaving slowly."""

from collections.abc import Iterable

from moorage.core.framework.queueing import Claim
from moorage.core.model.pod import Pod
from moorage.core.model.queue import charges
from moorage.core.planning.scheduler_cache import SchedulerCache


def capped_graces(pods: Iterable[Pod], cache: SchedulerCache, *, at_time_limit: bool = False) -> dict[str, int]:
    """Give the grace period of each of these victims that gets less than its own.

    A pod within its queue's guarantee keeps its own, except at its time limit. So does every pod where no Queue exists.
    """
    if not cache.quota_cache.tree.has_native:
        return {}
    caps = ((pod, terms.max_grace) for pod in pods if (terms := cache.state.start_terms.get(pod.key)) and terms.queue)
    return {
        pod.key: most
        for pod, most in caps
        if pod.grace > most and not pod.terminating and (at_time_limit or _borrows(pod, cache))
    }


def _borrows(pod: Pod, cache: SchedulerCache) -> bool:
    charge = cache.quota_cache.pod_charges[pod.key]
    queue_node = cache.quota_cache.queue_node(charge.queue)
    used = {account: queue_node.total.usage().get(account, 0) for account in charges(charge.requests, charge.pools)}
    return cache.queues.claim(queue_node, used, asking=False) < Claim.GUARANTEED
