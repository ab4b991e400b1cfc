"""Prefers the nodes on which a pod wastes least GPU, and otherwise the fullest; or just the fullest or emptiest."""

from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from moorage.core.api import (
    GPU,
    MAX_SCORE,
    About,
    Allotter,
    ArrayScorer,
    Depends,
    IntArray,
    Nodes,
    Pod,
    StateSlice,
    View,
    hookimpl,
)
from moorage.plugins.gpus.devices import Devices
from moorage.plugins.packing.mix import ARRIVALS, Arrivals, Mix, Shape
from moorage.plugins.packing.waste import Fragmentation, normalize

# Stranded GPUs cost far more than stranded cores.
_DEFAULT_WEIGHTS = {"nvidia.com/gpu": 4, "amd.com/gpu": 4, "pods": 0}
_READS = ("requests", "share", "allotted")


class Settings(msgspec.Struct, frozen=True):
    """The strategy, and how much each resource counts in a node's fullness.

    Attributes:
        weights: A resource listed neither here nor in the defaults weighs 1.
        mix: For `fgd`, which learns nothing: each shape with how often it will come.
    """

    strategy: Literal["fragmentation", "fgd", "binpack", "spread"] = "fragmentation"
    weights: dict[str, Annotated[int, msgspec.Meta(ge=0, le=1000)]] = {}
    mix: tuple[tuple[Shape, Annotated[int, msgspec.Meta(ge=1, le=2**32)]], ...] = ()

    def __post_init__(self) -> None:
        if bool(self.mix) != (self.strategy == "fgd"):
            raise ValueError("the strategy fgd needs a mix, and no other takes one")


@hookimpl
def moorage_about() -> About:
    return About(rank=200, settings=Settings)


@hookimpl
def moorage_slices(settings: Settings) -> list[StateSlice[Arrivals]]:
    return [ARRIVALS] if settings.strategy == "fragmentation" else []


@hookimpl
def moorage_scorers(settings: Settings) -> list[ArrayScorer]:
    fullness = partial(_fullness, weights=_DEFAULT_WEIGHTS | settings.weights, spread=settings.strategy == "spread")
    if (fragmentation := _fragmentation(settings)) is None:
        return [ArrayScorer(fullness, reads=_READS, depends=Depends.LOAD)]

    def score(pod: Pod, nodes: Nodes, view: View) -> IntArray:
        ties = np.zeros(len(nodes), np.int64) if fragmentation.given else fullness(pod, nodes, view)
        return fragmentation.score(pod, nodes, view, ties)

    uses = tuple(moorage_slices(settings))
    return [ArrayScorer(score, reads=(*_READS, "tolerations"), uses=uses, depends=Depends.LOAD, normalize=normalize)]


@hookimpl
def moorage_allotters(settings: Settings) -> list[Allotter]:
    fragmentation, uses = _fragmentation(settings), tuple(moorage_slices(settings))
    return [Allotter(fragmentation.allot, when=lambda pod: pod.share, reads=_READS, uses=uses)] if fragmentation else []


def _fragmentation(settings: Settings) -> Fragmentation | None:
    if settings.strategy == "fgd":
        return Fragmentation(Mix(settings.mix))
    return Fragmentation() if settings.strategy == "fragmentation" else None


def _fullness(pod: Pod, nodes: Nodes, view: View, *, weights: dict[str, int], spread: bool) -> IntArray:
    asked = sorted({*pod.requests, GPU} if pod.share else pod.requests)
    weighted = {resource: weight for resource in asked if (weight := weights.get(resource, 1))}
    # A pod that asks for nothing still takes a place.
    weighted = weighted or {"pods": 1}
    fullness = np.zeros(len(nodes))
    for resource, weight in weighted.items():
        used = _gpus_used(pod, nodes) if resource == GPU else nodes.requested(resource) + pod.requests[resource]
        fullness += used * float(weight) / np.maximum(nodes.allocatable(resource), used)
    scores = (fullness * (MAX_SCORE / sum(weighted.values()))).round().astype(np.int64)
    return MAX_SCORE - scores if spread else scores


def _gpus_used(pod: Pod, nodes: Nodes) -> NDArray[np.float64]:
    """Return how many of each node's GPUs would be in use with the pod."""
    devices = Devices.of(nodes)
    size = devices.size
    asked = np.maximum(devices.need(pod.share), 1) * pod.share.devices / size if pod.share else pod.requests[GPU]
    used: NDArray[np.float64] = devices.total - devices.whole - devices.remainders.sum(axis=1) / size + asked
    return used
