"""The log of a simulation."""

import math
from types import SimpleNamespace

from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.testing.scenario import manifests
from moorage.core.events import Started, Stopped
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from tests.support.scene import default_policy


def simulated(*objects, policy=None, until=math.inf):
    """With `until`, its controller stops then."""
    policy = policy or default_policy()
    simulation = Simulation(to_arrivals(manifests_of(manifests(objects), "test"), policy, lambda note: None), policy)
    records = []
    simulation.listener = SimpleNamespace(saw=lambda record, before, after: records.append(record))
    simulation.record(Started(policy.record))
    for _ in simulation.running(until):
        pass
    if until < math.inf:
        simulation.now = until
        simulation.record(Stopped())
    return records
