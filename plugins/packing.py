"""Prefers the fullest nodes (binpack) or the emptiest (spread), by the resources that the pod asks for."""

from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from moorage.core.api import MAX_SCORE, About, ArrayScorer, Depends, Nodes, Numbers, Pod, View, hookimpl

# Stranded GPUs cost far more than stranded cores.
_DEFAULT_WEIGHTS = {"nvidia.com/gpu": 4, "amd.com/gpu": 4, "pods": 0}


class Settings(msgspec.Struct, frozen=True):
    strategy: Literal["binpack", "spread"] = "binpack"
    # A resource listed neither here nor in the defaults weighs 1.
    weights: dict[str, Annotated[int, msgspec.Meta(ge=0, le=1000)]] = {}


@hookimpl
def moorage_about() -> About:
    return About(rank=200, settings=Settings)


@hookimpl
def moorage_scorers(settings: Settings) -> list[ArrayScorer]:
    score = partial(_score, weights=_DEFAULT_WEIGHTS | settings.weights, spread=settings.strategy == "spread")
    return [ArrayScorer(score, reads=("requests",), depends=Depends.LOAD)]


def _score(pod: Pod, nodes: Nodes, view: View, *, weights: dict[str, int], spread: bool) -> Numbers:
    weighted = {resource: weight for resource in sorted(pod.requests) if (weight := weights.get(resource, 1))}
    # A pod that asks for nothing still takes a place.
    weighted = weighted or {"pods": 1}
    fullness = np.zeros(len(nodes))
    for resource, weight in weighted.items():
        used = nodes.requested(resource) + pod.requests[resource]
        fullness += used * float(weight) / np.maximum(nodes.allocatable(resource), used)
    scores = (fullness * (MAX_SCORE / sum(weighted.values()))).round().astype(np.int64)
    return MAX_SCORE - scores if spread else scores
