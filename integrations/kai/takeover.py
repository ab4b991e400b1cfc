"""KAI's part in `moorage migrate`, and the care of the GPUs that it has shared out.

Its grouper stays. So does its admission, which has other duties, but it no longer sees pods that ask for a share.
"""

from collections.abc import Callable, Iterator
from typing import Any

from moorage.core.api import (
    INVALID_WORKLOAD,
    Cause,
    KeeperSite,
    Kind,
    Leftover,
    Lookup,
    Manifest,
    Part,
    Pod,
    PodKeeper,
    Precheck,
    Takeover,
    View,
    get_path,
)
from moorage.integrations.kai.keys import SCHEDULER
from moorage.integrations.shared.flags import changed_flags

_BIND_REQUEST: Kind[None] = Kind("scheduling.run.ai/v1alpha2", "BindRequest", "bindrequests")
# On a reservation pod and on the pods that share its GPU. A pod with several GPUs has one below it for each.
_GPU_GROUP = "runai-gpu-group"
# KAI's admission gives a share this annotation, and a volume of that ConfigMap, which only its binder creates.
_CONFIG_MAP = "runai/shared-gpu-configmap"
_ASKS_FOR_NO_SHARE = "!['gpu-fraction', 'gpu-memory'].exists(k, k in object.?metadata.?annotations.orValue({}))"
_PREPARED_FOR_KAI = "KAI's webhook has prepared its share of a GPU for KAI's binder alone, so it must be created again"
_FLAGS = {"scheduler-name": SCHEDULER, "restrict-node-scheduling": "false", "partition-label-value": ""}


def _settings(
    config: dict[str, Any] | None, namespace: str, image: str, flag: Callable[[str], list[str]]
) -> dict[str, Any]:
    settings: dict[str, Any] = {"namespace": namespace, **changed_flags(flag, _FLAGS)}
    for given in flag("max-consolidation-preemptees")[-1:]:
        settings["maxMoves"] = int(given) if given.isascii() and given.isdecimal() else given
    for given in flag("default-staleness-grace-period")[-1:]:
        # With a negative period, KAI evicts no stale gang.
        settings["staleAfter"] = None if given.startswith("-") else given
    return settings


def _is_prepared_for_kai(pod: Pod) -> bool:
    return pod.share is not None and _CONFIG_MAP in pod.annotations


def _difference(pod: Pod, lookup: Lookup) -> str:
    return _PREPARED_FOR_KAI if _is_prepared_for_kai(pod) else ""


def _objection(pod: Pod, lookup: Lookup) -> str:
    if pod.share and _CONFIG_MAP not in pod.annotations:
        return "KAI's webhook has not prepared its share of a GPU, so it must be created again"
    return ""


def _is_unfinished(request: Manifest) -> bool:
    """KAI's binder would carry it out on its return, on a node that may be full by then."""
    return bool(get_path(request, ("status", "phase")) != "Succeeded")


def _check_share(pod: Pod, view: View) -> Cause | None:
    return Cause(INVALID_WORKLOAD, _PREPARED_FOR_KAI)


def _is_reservation(pod: Pod) -> bool:
    return _GPU_GROUP in pod.labels and pod.name.startswith("gpu-reservation-") and pod.scheduler != SCHEDULER


def _unused_reservations(site: KeeperSite) -> Iterator[Pod]:
    """Yield KAI's reservation pods whose GPU no pod shares any more. Its binder would have deleted those."""
    for reservation in site.followed():
        if reservation.terminating or not (reservation.node and site.is_ours(reservation.node)):
            continue
        group, others = reservation.labels[_GPU_GROUP], site.pods_on(reservation.node)
        if not any(_shares(pod, group) for pod in others if not _is_reservation(pod)):
            yield reservation


def _shares(pod: Pod, group: str) -> bool:
    return pod.labels.get(_GPU_GROUP) == group or f"{_GPU_GROUP}/{group}" in pod.labels


# Bound, such a pod would hold its room and never start.
PREPARED_SHARES = Precheck(_check_share, when=_is_prepared_for_kai, reads=())
RESERVATIONS = PodKeeper(_unused_reservations, follows=_is_reservation)
TAKEOVER = Takeover(
    settings=_settings,
    own_settings=("usageHalfLife", "usageWeight"),
    parts=(
        Part({"app": "kai-operator"}, restores_others=True),
        Part({"app": f"{SCHEDULER}-*"}),
        *(Part({"app": name}) for name in ("binder", "podgroup-controller", "queue-controller", "node-scale-adjuster")),
        Part({"app": "admission"}, stays_for=_ASKS_FOR_NO_SHARE),
    ),
    leftovers=(Leftover(_BIND_REQUEST, _is_unfinished),),
    pod_difference=_difference,
    pod_objection=_objection,
)
