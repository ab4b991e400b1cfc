"""Shares GPUs by fraction or by memory, device by device."""

import re
from functools import partial
from typing import Any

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
    Outfitter,
    Pod,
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
from moorage.plugins.gpus import devices, reservations
from moorage.plugins.vendors import NVIDIA

_READS = ("requests", "share", "allotted")


class Settings(msgspec.Struct, frozen=True, rename="camel"):
    """How the reservation pods are made, which keep shared GPUs from the device plugin.

    Attributes:
        image: Their image. It needs a shell, and a C library that nvidia-smi runs on.
        runtime_class_name: For them and for the pods that share, where NVIDIA's runtime is not the default.
        timeout: How long one may take to report its GPU.
    """

    image: str = "debian:12-slim"
    priority_class_name: str = "moorage-gpu-reservation"
    runtime_class_name: str = ""
    timeout: str | float = "3m"

    def __post_init__(self) -> None:
        if parse_seconds(self.timeout) < 1:
            raise ValueError("timeout must be at least 1s")


@hookimpl
def moorage_about() -> About:
    return About(rank=155, settings=Settings)


@hookimpl
def moorage_slices() -> list[StateSlice[Any]]:
    return [reservations.KEYS]


@hookimpl
def moorage_prechecks() -> list[Precheck]:
    return [Precheck(_check_share, when=_shares, reads=("share",))]


@hookimpl
def moorage_filters() -> list[ArrayFilter | Filter]:
    return [
        ArrayFilter(
            devices.check,
            when=_wants_a_gpu,
            reads=_READS,
            depends=Depends.LOAD,
            helped_by=nobody,
            room=devices.room,
            detail=devices.detail,
        ),
        Filter(devices.check_slices, when=_shares, reads=(), depends=Depends.NODE),
    ]


@hookimpl
def moorage_allotters() -> list[Allotter]:
    return [Allotter(devices.allot, when=_shares, reads=_READS)]


@hookimpl
def moorage_preparers(settings: Settings) -> list[Preparer]:
    template = reservations.ReservationTemplate(
        settings.image, settings.runtime_class_name, settings.priority_class_name
    )
    prepare = partial(reservations.prepare, template=template)
    return [Preparer(prepare, when=_wants_a_gpu, seconds=parse_seconds(settings.timeout), sweep=reservations.sweep)]


@hookimpl
def moorage_webhooks(settings: Settings) -> list[Outfitter]:
    asking = ("gpu-fraction", "gpu-memory", "gpu-fraction-num-devices")
    return [Outfitter(partial(_mutate_pod, runtime_class_name=settings.runtime_class_name), asking)]


def _shares(pod: Pod) -> bool:
    return pod.share is not None


def _wants_a_gpu(pod: Pod) -> bool:
    return pod.share is not None or GPU in pod.requests


def _check_share(pod: Pod, view: View) -> Cause | None:
    return Cause(INVALID_WORKLOAD, pod.share.problem) if pod.share and pod.share.problem else None


def _mutate_pod(pod: dict[str, Any], runtime_class_name: str) -> None:
    """Refuse a new pod whose share cannot be given, or else expose the share to its container."""
    containers = [each for field in ("containers", "initContainers") for each in get_path(pod, ("spec", field)) or ()]
    limits = (get_path(each, ("resources", "limits")) or {} for each in containers)
    asked = {name for each in limits for name, amount in each.items() if str(amount) != "0"}
    also_whole = any(name == GPU or re.fullmatch(NVIDIA.partitions, name) for name in asked)
    if (share := gpu_share(pod["metadata"]["annotations"], also_whole=also_whole)) and share.problem:
        raise ValueError(share.problem)
    if get_path(pod, ("spec", "nodeName")):
        raise ValueError("a pod that names its node is not scheduled, and so gets no share of a GPU")
    reservations.expose_share(pod, runtime_class_name)
