"""The mix of GPU pods that have arrived lately."""

from collections import Counter
from typing import Annotated

import msgspec

from moorage.core.api import GPU, NodeTerm, Observed, Pod, Record, StateSlice

MIB = 2**20

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]

# Each change makes every score stale, so arrivals are taken in by the batch, and each is half as large as all before.
_LARGEST_BATCH = 1024
# From here on, the past counts a sixteenth less with each batch.
_MEMORY = 8192
_ARRIVAL = 16
_MOST_SHAPES = 256


class Shape(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The size of a GPU pod, as far as fragmentation depends on it.

    Attributes:
        cpu, memory: In millicores and MiB.
        devices, thousandths, gpu_memory: So many devices, and of each so many thousandths or MiB.
    """

    cpu: _Count = 0
    memory: _Count = 0
    devices: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    thousandths: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 1000
    gpu_memory: _Count = 0
    node_terms: tuple[NodeTerm, ...] | None = None

    @staticmethod
    def of(pod: Pod) -> "Shape":
        cpu, memory = min(pod.requests.get("cpu", 0), 2**40), pod.requests.get("memory", 0) // MIB
        if share := pod.share:
            return Shape(cpu, memory, share.devices, share.thousandths, share.memory, _models(pod))
        return Shape(cpu, memory, min(pod.requests.get(GPU, 0), 1024), node_terms=_models(pod))


def _models(pod: Pod) -> tuple[NodeTerm, ...] | None:
    """Keep what the pod's node affinity says of GPUs. If zones counted, the least wanted would be filled first."""
    asked = (term.match_expressions for term in pod.node_terms or ())
    terms = [tuple(each for each in term if "gpu" in each.key or "accelerator" in each.key) for term in asked]
    return tuple(map(NodeTerm, terms)) if terms and all(terms) else None


class Mix(msgspec.Struct, frozen=True, cache_hash=True):
    """How common each shape is, with the most common first.

    Attributes:
        weights: Each shape with its weight.
    """

    weights: tuple[tuple[Shape, _Count], ...] = ()


class Arrivals(msgspec.Struct, frozen=True):
    """The mix that has been learnt, and the batch of pods that is not in it yet."""

    mix: Mix = Mix()
    batch: tuple[Shape, ...] = ()


def _learn(arrivals: Arrivals, record: Record) -> Arrivals:
    if not (isinstance(record.event, Observed) and isinstance(pod := record.event.object, Pod)):
        return arrivals
    # A record does not say whether its pod is new, but one that has been tried shows it.
    tried = pod.node or pod.reported or pod.nominated or pod.gates or pod.terminating or pod.finished
    if tried or not (GPU in pod.requests or pod.share) or (pod.share and pod.share.problem):
        return arrivals
    batch = (*arrivals.batch, Shape.of(pod))
    known = _size(arrivals.mix)
    if len(batch) < min(known // 2, _LARGEST_BATCH):
        return Arrivals(arrivals.mix, batch)
    fading = known >= _MEMORY
    weights = Counter({shape: weight * (16 - fading) // 16 for shape, weight in arrivals.mix.weights})
    weights += Counter({shape: count * _ARRIVAL for shape, count in Counter(batch).items()})
    return Arrivals(Mix(tuple(weights.most_common(_MOST_SHAPES))))


def _size(mix: Mix) -> int:
    return sum([weight for _, weight in mix.weights]) // _ARRIVAL


ARRIVALS = StateSlice("gpu-mix", type=Arrivals, initial=Arrivals(), reduce=_learn, shown=lambda arrivals: arrivals.mix)
