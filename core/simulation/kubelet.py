"""The simulated kubelets, which record when each pod ran, and on which GPUs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, islice

from moorage.core.model.gpus import DeviceTypes, GpuSeat, claimed_devices, claimed_indexes
from moorage.core.model.node import Node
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
    # The devices of its claims, each as `driver/pool/device`.
    claimed: tuple[str, ...] = ()


class Kubelets:
    """All the nodes' kubelets. `runs` has the run of the latest pod of each name.

    For each node, `_users` counts the pods on each device, and `_slots` maps each shared GPU slot to its device.
    """

    def __init__(self, devices: DeviceTypes) -> None:
        self._resources = devices.resources
        self.runs: dict[str, Run] = {}
        self._users: dict[str, Counter[int]] = defaultdict(Counter)
        self._slots: dict[str, dict[int, int]] = defaultdict(dict)

    def start(self, pod: Pod, node: Node | None, now: float) -> None:
        users, slots = self._users[pod.node], self._slots[pod.node]
        unused = (index for index in count() if not users[index])
        devices = claimed_indexes(pod, node, self._resources) if node else []
        if not devices:
            devices = list(islice(unused, min(sum(pod.requests.get(gpu, 0) for gpu in self._resources), _MOST_DEVICES)))
        if not pod.finished and (share := GpuSeat.of(pod)):
            slots |= {slot: next(unused) for slot in dict.fromkeys(share.slots) if slot not in slots}
            devices += (slots[slot] for slot in share.slots)
        run = self.runs[pod.key] = Run(pod.node, round(now, 6), () if pod.finished else tuple(sorted(devices)))
        run.claimed = tuple(f"{each.pool_key}/{each.device}" for each in claimed_devices(pod))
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
