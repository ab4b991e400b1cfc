"""Plays the kubelets: notes when each pod ran, and on which GPUs."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count, islice

from moorage.core.model.pod import Cause, Pod

_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_MOST_DEVICES = 1024


@dataclass
class Run:
    """A pod's time on its node."""

    node: str
    started: float
    devices: tuple[int, ...]
    finished: float | None = None
    evicted: Cause | None = None


class Kubelets:
    def __init__(self) -> None:
        # Of the latest pod of each name.
        self.runs: dict[str, Run] = {}
        self._busy: dict[str, set[int]] = defaultdict(set)

    def start(self, pod: Pod, now: float) -> None:
        busy = self._busy[pod.node]
        wanted = 0 if pod.finished else min(sum(pod.requests.get(gpu, 0) for gpu in _GPUS), _MOST_DEVICES)
        devices = tuple(islice((index for index in count() if index not in busy), wanted))
        self.runs[pod.key] = Run(pod.node, round(now, 6), devices)
        busy.update(devices)

    def stop(self, pod: Pod, now: float) -> None:
        run = self.runs[pod.key]
        run.finished = round(now, 6)
        self._busy[pod.node].difference_update(run.devices)
