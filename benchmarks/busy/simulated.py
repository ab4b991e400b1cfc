"""Runs a load in the simulator, and measures its CPU time and what became of the work."""

import gc
import time
from typing import NamedTuple

from benchmarks.busy.load import GPU, GPUS_PER_NODE, Load
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing.scenario import manifests, policy_with, refuse
from moorage.core.api import Observed, Pod
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation


class Outcome(NamedTuple):
    """The CPU for each pod that started, in all and after the first moment; and parts of the GPU time."""

    cpu: float
    cpu_after_start: float
    lost: float
    used: float


class _Meter:
    """Adds up the GPU time that is given out, and that of the runs that an eviction ends."""

    def __init__(self) -> None:
        self.running: dict[str, tuple[float, int]] = {}
        self.started, self.given, self.lost = 0, 0.0, 0.0

    def saw(self, record, before, after) -> None:
        if not (isinstance(record.event, Observed) and isinstance(pod := record.event.object, Pod) and pod.node):
            return
        if not (pod.finished or pod.terminating):
            self.started += pod.uid not in self.running
            self.running.setdefault(pod.uid, (record.time, pod.requests[GPU]))
        elif run := self.running.pop(pod.uid, None):
            self.given += (work := (record.time - run[0]) * run[1])
            self.lost += work * (not pod.finished)


def simulated(load: Load) -> Outcome:
    """Run it for as long as jobs arrive. Reading the manifests is left out of the time."""
    policy, meter, end = policy_with(load.config), _Meter(), load.hours * 3600
    simulation = Simulation(to_arrivals(manifests_of(manifests(load.everything()), "load"), policy, refuse), policy)
    simulation.listener = meter
    gc.collect()
    began, moments = time.process_time(), simulation.instants(end)
    next(moments)
    settled, at_start = time.process_time(), meter.started
    while simulation.now < end and not simulation.is_over:
        # The last step also rewords every waiting pod's message, which is no part of scheduling.
        ended = time.process_time()
        if next(moments, None) is None:
            break
    given = meter.given + sum((end - start) * gpus for start, gpus in meter.running.values())
    return Outcome(
        (ended - began) / meter.started,
        (ended - settled) / (meter.started - at_start),
        meter.lost / given,
        given / (end * load.nodes * load.growth * GPUS_PER_NODE),
    )
