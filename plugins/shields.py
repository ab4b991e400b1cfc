"""Keeps system pods, non-preemptible work, and work within its queue's minimum runtime from being evicted."""

import math

from msgspec.structs import replace

from moorage.core.api import About, Annotator, Membership, Shield, Victim, View, hookimpl
from moorage.plugins.keys import key_annotator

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
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{text[:64]!r} is neither true nor false")
    return replace(membership, preemptible=text.lower() == "true")


def _until(victim: Victim, view: View) -> float | None:
    pod = victim.pod
    of_the_node = any(owner.kind in ("DaemonSet", "Node") for owner in pod.owners)
    if of_the_node or pod.namespace == "kube-system" or pod.priority >= _SYSTEM_PRIORITY:
        return math.inf
    # A gang that cannot work has nothing to lose.
    if victim.broken:
        return None
    if not victim.preemptible:
        return math.inf
    min_runtime = victim.queue.spec.min_runtime
    return victim.started + min_runtime if min_runtime else None
