"""Shares GPUs by fraction or by memory, device by device."""

import re
from functools import partial
from typing import Annotated, Any

import msgspec

from moorage.core.api import (
    GPU,
    INVALID_WORKLOAD,
    About,
    Allotter,
    ArrayFilter,
    Cause,
    Depends,
    Filter,
    Kind,
    Outfitter,
    Pod,
    PodKeeper,
    Precheck,
    Preparer,
    StateSlice,
    View,
    get_path,
    gpu_share,
    hookimpl,
    nobody,
    parse_seconds,
)
from moorage.plugins.gpus import devices, exposure, reservations, runtime, scale_up, subdivided
from moorage.plugins.vendors import NVIDIA

_READS = ("requests", "share", "allotted")
_WITH_A_REPLICA = f"a share of a GPU cannot go with a request for {subdivided.RENAMED}"


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """How the reservation pods are made, which keep shared GPUs from the device plugin, and the scale-up pods.

    Attributes:
        image: Their image. It needs a shell, and a C library that nvidia-smi runs on.
        runtime_class_name: For the pods that share, in place of the one that is found. Without CDI, for them too.
        timeout: How long one may take to report its GPU.
        max_scale_up_pods: How many pods may ask autoscalers for nodes on behalf of one queue's shares.
    """

    image: str = "debian:12-slim"
    priority_class_name: str = "moorage-gpu-reservation"
    runtime_class_name: str = ""
    timeout: str | float = "3m"
    max_scale_up_pods: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 32

    def __post_init__(self) -> None:
        if parse_seconds(self.timeout) < 1:
            raise ValueError("timeout must be at least 1s")


@hookimpl
def moorage_about() -> About:
    return About(rank=155, settings=Settings)


@hookimpl
def moorage_kinds() -> list[Kind[Any]]:
    return [runtime.CLUSTER_POLICY]


@hookimpl
def moorage_slices() -> list[StateSlice[Any]]:
    return [reservations.KEYS, runtime.POLICY_NAMES]


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [Precheck(_check_share, when=_shares, reads=("share", "requests"))]


@hookimpl
def moorage_filters() -> list[ArrayFilter | Filter]:
    return [
        Filter(subdivided.check_share, when=_shares, reads=(), depends=Depends.NODE),
        ArrayFilter(
            devices.check,
            when=_wants_a_gpu,
            reads=_READS,
            depends=Depends.LOAD,
            helped_by=nobody,
            room=devices.room,
            detail=devices.detail,
        ),
        ArrayFilter(subdivided.check_several, when=subdivided.wants_several, reads=(), depends=Depends.NODE),
    ]


@hookimpl
def moorage_allotters() -> list[Allotter]:
    return [Allotter(devices.allot, when=_shares, reads=_READS)]


@hookimpl
def moorage_preparers(settings: Settings) -> list[Preparer]:
    prepare = partial(reservations.prepare, template=_template(settings))
    return [Preparer(prepare, when=_wants_a_gpu, seconds=parse_seconds(settings.timeout), sweep=reservations.sweep)]


@hookimpl
def moorage_projectors(settings: Settings) -> list[PodKeeper]:
    return [
        PodKeeper(partial(reservations.recover, template=_template(settings)), follows=_shares),
        PodKeeper(
            partial(scale_up.reconcile, image=settings.image, most=settings.max_scale_up_pods), follows=scale_up.follows
        ),
    ]


@hookimpl
def moorage_webhooks(settings: Settings) -> list[Outfitter]:
    asking = ("gpu-fraction", "gpu-memory", "gpu-fraction-num-devices")
    adapt = partial(exposure.set_runtime_class, configured_class=settings.runtime_class_name)
    return [Outfitter(_mutate_pod, asking, adapt=adapt, reads=(runtime.CLUSTER_POLICY, runtime.RUNTIME_CLASS))]


def _template(settings: Settings) -> reservations.ReservationTemplate:
    return reservations.ReservationTemplate(settings.image, settings.runtime_class_name, settings.priority_class_name)


def _shares(pod: Pod) -> bool:
    return pod.share is not None


def _wants_a_gpu(pod: Pod) -> bool:
    return pod.share is not None or GPU in pod.requests


def _check_share(pod: Pod, view: View) -> Cause | None:
    if subdivided.RENAMED in pod.requests:
        return Cause(INVALID_WORKLOAD, _WITH_A_REPLICA)
    return Cause(INVALID_WORKLOAD, pod.share.problem) if pod.share and pod.share.problem else None


def _mutate_pod(pod: dict[str, Any]) -> None:
    """Refuse a new pod whose share cannot be given, or else expose the share to its container."""
    containers = [each for field in ("containers", "initContainers") for each in get_path(pod, ("spec", field)) or ()]
    limits = (get_path(each, ("resources", "limits")) or {} for each in containers)
    asked = {name for each in limits for name, amount in each.items() if str(amount) != "0"}
    also_whole = any(name == GPU or re.fullmatch(NVIDIA.partitions, name) for name in asked)
    if (share := gpu_share(pod["metadata"]["annotations"], also_whole=also_whole)) and share.problem:
        raise ValueError(share.problem)
    if subdivided.RENAMED in asked:
        raise ValueError(_WITH_A_REPLICA)
    if get_path(pod, ("spec", "nodeName")):
        raise ValueError("a pod that names its node is not scheduled, and so gets no share of a GPU")
    exposure.expose_share(pod)
    exposure.tolerate_gpu_nodes(pod)
