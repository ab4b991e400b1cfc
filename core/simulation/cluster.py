"""What those who play a job's operator may do to the simulated cluster."""

from typing import Protocol

from moorage.core.events import Event
from moorage.core.model.pod import Cause, Pod
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import Arrival
from moorage.core.state.cluster import ClusterState


class Cluster(Protocol):
    """The part of `Simulation` that the simulated operators use. Its methods are documented there."""

    state: ClusterState
    policy: Policy

    def record(self, event: Event) -> None: ...

    def is_taken(self, pod: str) -> bool: ...

    def ours(self, pod: Pod) -> Pod: ...

    def create(self, arrival: Arrival) -> None: ...

    def update(self, pod: Pod) -> None: ...

    def delete(self, pod: Pod, cause: Cause) -> None: ...

    def fail(self, pod: Pod, cause: Cause) -> None: ...
