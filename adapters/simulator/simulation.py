"""Runs the controller's own fold and planner on a virtual clock, until nothing more can happen."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice

from msgspec.structs import replace

from moorage.adapters.simulator.admission import Arrival
from moorage.core.events import AnyObject, Bind, Event, Observed, Started
from moorage.core.fold import advance
from moorage.core.model.pod import Pod
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.state import ClusterState

_GPUS = ("nvidia.com/gpu", "amd.com/gpu")
_MOST_DEVICES = 1024


@dataclass
class Run:
    """A pod's time on its node."""

    node: str
    started: float
    devices: tuple[int, ...]
    finished: float | None = None


class Simulation:
    def __init__(self, arrivals: Iterable[Arrival], policy: Policy) -> None:
        self.policy = policy
        self.state = ClusterState()
        self.runs: dict[str, Run] = {}
        self._planner = Planner(policy)
        self._runtimes: dict[str, float] = {}
        self._serial = count()
        self._timeline: list[tuple[float, int, AnyObject]] = []
        self._busy_devices: dict[str, set[int]] = {}
        for arrival in arrivals:
            self._schedule(arrival.time, arrival.object)
            if arrival.runtime is not None and isinstance(arrival.object, Pod):
                self._runtimes[arrival.object.key] = arrival.runtime

    def instants(self) -> Iterator[float]:
        """Run, yielding each moment once the cluster has come to rest in it."""
        self._record(Started(self.policy.record), 0.0)
        while self._timeline:
            now = self._timeline[0][0]
            while self._timeline and self._timeline[0][0] == now:
                self._observe(heapq.heappop(self._timeline)[2], now)
            self._plan(now)
            yield now
        for pod in self._planner.waiting(self.state, self.state.time):
            if wait := self._planner.review(self.state, self.state.time, pod):
                self._record(wait, self.state.time)

    def run(self) -> "Simulation":
        for _ in self.instants():
            pass
        return self

    def fit_errors(self, pod: str) -> FitErrors | None:
        return self._planner.fit_errors(self.state, self.state.time, pod)

    def _plan(self, now: float) -> None:
        while decision := self._planner.decide(self.state, now):
            self._record(decision, now)
            for binding in decision.bindings if isinstance(decision, Bind) else ():
                self._observe(replace(self.state.pods[binding.pod], node=binding.node, reported=None), now)

    def _observe(self, observed: AnyObject, now: float) -> None:
        self._record(Observed(observed), now)
        if isinstance(observed, Pod) and observed.node:
            self._play_kubelet(observed, now)

    def _play_kubelet(self, pod: Pod, now: float) -> None:
        busy = self._busy_devices.setdefault(pod.node, set())
        if pod.key not in self.runs:
            wanted = 0 if pod.finished else min(sum(pod.requests.get(gpu, 0) for gpu in _GPUS), _MOST_DEVICES)
            self.runs[pod.key] = Run(
                pod.node, now, tuple(islice((index for index in count() if index not in busy), wanted))
            )
        run = self.runs[pod.key]
        if pod.finished:
            run.finished = now
            busy.difference_update(run.devices)
            return
        busy.update(run.devices)
        if pod.key in self._runtimes:
            self._schedule(now + self._runtimes[pod.key], replace(pod, finished=True, succeeded=True))

    def _schedule(self, time: float, observed: AnyObject) -> None:
        # Rounded, so that a pod that ends at 0.1 + 0.2 makes room for one that comes at 0.3.
        entry = (round(time, 6), next(self._serial), observed)
        heapq.heappush(self._timeline, entry)

    def _record(self, event: Event, now: float) -> None:
        self.state, _ = advance(self.state, event, now, self.policy)
