"""Keeps system pods, non-preemptible work, and work within its queue's minimum runtime from being evicted."""

import math

from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, Shield, Victim, View, hookimpl
from moorage.plugins.keys import key_annotator, parse_flag

# That of system-cluster-critical. Users' classes stop at half of it.
_SYSTEM_PRIORITY = 2_000_000_000


@hookimpl
def moorage_about() -> About:
    return About(rank=305)


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("preemptible", _with_preemptible)]


@hookimpl
def moorage_shields() -> list[Shield]:
    return [Shield(_until)]


def _with_preemptible(membership: Membership, text: str) -> Membership:
    return replace(membership, preemptible=parse_flag(text))


def _until(victim: Victim, view: View) -> float | None:
    pod = victim.pod
    of_the_node = any(owner.kind in ("DaemonSet", "Node") for owner in pod.owners)
    looks_critical = of_the_node or pod.priority >= _SYSTEM_PRIORITY
    if pod.namespace == "kube-system" or (looks_critical and not _is_reclaimed(victim)):
        return math.inf
    # A gang that cannot work has nothing to lose.
    if victim.broken:
        return None
    if not victim.preemptible:
        return math.inf
    min_runtime = victim.queue.spec.min_runtime
    return victim.started + min_runtime if min_runtime else None


def _is_reclaimed(victim: Victim) -> bool:
    """Say whether another native queue wants its room. Any tenant can give a pod a system priority or such an owner."""
    is_other = victim.asker is not None and victim.asker.spec.name != victim.queue.spec.name
    return is_other and not (victim.queue.path[-1].spec.apart or victim.queue.spec.admission)
