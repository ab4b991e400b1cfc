"""Plays the kubelets: notes when each pod ran, and on which GPUs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, islice

from moorage.core.model.gpus import DeviceTypes, GpuSeat
from moorage.core.model.pod import Cause, Pod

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
    def __init__(self, devices: DeviceTypes) -> None:
        self._resources = devices.resources
        # Of the latest pod of each name.
        self.runs: dict[str, Run] = {}
        # By node, how many pods use each device; and the device of each slot that is shared.
        self._users: dict[str, Counter[int]] = defaultdict(Counter)
        self._slots: dict[str, dict[int, int]] = defaultdict(dict)

    def start(self, pod: Pod, now: float) -> None:
        users, slots = self._users[pod.node], self._slots[pod.node]
        unused = (index for index in count() if not users[index])
        devices = list(islice(unused, min(sum(pod.requests.get(gpu, 0) for gpu in self._resources), _MOST_DEVICES)))
        for slot in seat.slots if (seat := GpuSeat.of(pod)) and not pod.finished else ():
            if slot not in slots:
                slots[slot] = next(unused)
            devices.append(slots[slot])
        run = self.runs[pod.key] = Run(pod.node, round(now, 6), () if pod.finished else tuple(sorted(devices)))
        users.update(run.devices)

    def stop(self, pod: Pod, now: float) -> None:
        self._free(run := self.runs[pod.key])
        run.finished = round(now, 6)

    def forget(self, pod: str) -> None:
        if run := self.runs.pop(pod, None):
            self._free(run)

    def _free(self, run: Run) -> None:
        users = self._users[run.node]
        users.subtract(run.devices if run.finished is None else ())
        self._slots[run.node] = {slot: index for slot, index in self._slots[run.node].items() if users[index]}
