"""What a simulation came to, in the shape of `moorage simulate -o json`."""

from collections.abc import Mapping
from functools import reduce

import msgspec

from moorage.adapters.simulator.simulation import Simulation
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.quantity import format_amount
from moorage.core.model.resources import Resources, add
from moorage.core.state import ClusterState

DEFAULT_QUEUE = "default"


class PodResult(msgspec.Struct, frozen=True, kw_only=True):
    namespace: str
    name: str
    workload: str
    queue: str
    node: str | None
    devices: tuple[int, ...]
    started: float | None
    finished: float | None
    reason: str | None
    message: str | None


class QueueResult(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    allocated: Mapping[str, str]
    fair_share: Mapping[str, str]


class Report(msgspec.Struct, frozen=True):
    pods: tuple[PodResult, ...]
    # Always empty: no policy evicts.
    evictions: tuple[()]
    queues: tuple[QueueResult, ...]


def report_of(simulation: Simulation) -> Report:
    state = simulation.state
    pods = sorted(state.pods.values(), key=lambda pod: (pod.namespace, pod.name))
    return Report(tuple(pod_result(simulation, pod) for pod in pods), (), (_default_queue(state),))


def pod_result(simulation: Simulation, pod: Pod) -> PodResult:
    run, membership = simulation.runs.get(pod.key), simulation.state.members[pod.key].membership
    cause = None if run else why_unplaced(simulation.state, pod)
    return PodResult(
        namespace=pod.namespace,
        name=pod.name,
        workload=membership.name if membership else pod.name,
        queue=DEFAULT_QUEUE,
        node=run.node if run else None,
        devices=run.devices if run else (),
        started=run.started if run else None,
        finished=run.finished if run else None,
        reason=cause.reason if cause else None,
        message=cause.message if cause else None,
    )


def why_unplaced(state: ClusterState, pod: Pod) -> Cause:
    if cause := state.causes.get(pod.key):
        return cause
    if pod.finished or pod.terminating:
        return Cause("Ended", "it ended before it had a node")
    if state.members[pod.key].membership is None:
        ours = " or ".join(state.policy.scheduler_names)
        return Cause("OtherScheduler", f"its schedulerName is {pod.scheduler}, not {ours}")
    if pod.gates:
        return Cause("SchedulingGated", f"it has scheduling gates: {', '.join(pod.gates)}")
    return Cause("Pending", "it has yet to be tried")


def _default_queue(state: ClusterState) -> QueueResult:
    """It is the only queue, so its share is the whole cluster."""
    nothing: Resources = {}
    allocated = reduce(add, (roster.allocated for roster in state.workloads.values()), nothing)
    offered = reduce(add, (node.allocatable for node in state.nodes.values()), nothing)
    return QueueResult(DEFAULT_QUEUE, quantities(allocated), quantities(offered))


def quantities(resources: Resources) -> dict[str, str]:
    return {name: format_amount(name, amount) for name, amount in sorted(resources.items()) if name != "pods"}
