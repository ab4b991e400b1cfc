"""The result of a simulation, in the shape of `moorage simulate -o json`."""

from collections import Counter
from collections.abc import Collection, Mapping

import msgspec

from moorage.core.fold.jobs.building import growth_cause, wait_cause
from moorage.core.framework.jobs import Phase
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.quantity import quantities
from moorage.core.model.queue import of_cluster
from moorage.core.model.workload import DEFAULT_QUEUE, Member, Membership
from moorage.core.simulation.simulation import Simulation
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import as_seen_in


class PodResult(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """Where and when a pod ran, or why it did not."""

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
    expected_start: float | None = None
    claimed: tuple[str, ...] = ()


class EvictionResult(msgspec.Struct, frozen=True, kw_only=True):
    """One evicted pod. `for_` is the workload that got its capacity, if any did, and `started` when its run began."""

    time: float
    namespace: str
    name: str
    for_: str | None = msgspec.field(name="for")
    reason: str
    started: float | None = None


class QueueResult(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A queue at the end. `message` says why it is invalid, if it is."""

    name: str
    allocated: Mapping[str, str]
    fair_share: Mapping[str, str]
    parent: str = ""
    message: str = ""


class Report(msgspec.Struct, frozen=True):
    """The whole output."""

    pods: tuple[PodResult, ...]
    evictions: tuple[EvictionResult, ...]
    queues: tuple[QueueResult, ...]


def report_of(simulation: Simulation) -> Report:
    pods = tuple(pod_result(simulation, member) for member in simulation.members())
    return Report(pods, eviction_results(simulation), queue_results(simulation.view(), {pod.queue for pod in pods}))


def pod_result(simulation: Simulation, member: Member) -> PodResult:
    pod, membership, run = member.pod, member.membership, simulation.runs.get(member.pod.key)
    cause = run.evicted if run else simulation.absent.get(pod.key) or why_unplaced(simulation.state, pod)
    if membership is None and (job_state := simulation.state.jobs.get(member.job)):
        queue = job_state.overrides.queue or DEFAULT_QUEUE
        membership = Membership(kind="", name=job_state.resolved.id.title, queue=queue)
    return PodResult(
        namespace=pod.namespace,
        name=pod.name,
        workload=membership.name if membership else pod.name,
        queue=membership.queue if membership else DEFAULT_QUEUE,
        node=run.node if run else None,
        devices=run.devices if run else (),
        started=run.started if run else None,
        finished=run.finished if run else None,
        reason=cause.reason if cause else None,
        message=as_seen_in(pod.namespace, cause).message if cause else None,
        claimed=run.claimed if run else (),
        expected_start=simulation.promises.get(pod.key),
    )


def eviction_results(simulation: Simulation) -> tuple[EvictionResult, ...]:
    return tuple(
        EvictionResult(
            time=time,
            namespace=namespace,
            name=name,
            for_=workload if evict.hold else None,
            reason=evict.ground.value,
            started=starts.get(f"{namespace}/{name}"),
        )
        for time, evict, workload, starts in simulation.evictions
        for namespace, name in (victim.pod.split("/") for victim in evict.victims)
    )


def queue_results(view: View, used: Collection[str]) -> tuple[QueueResult, ...]:
    """`default` is left out where it has no object and no pods, unless it is the only queue."""
    queues = view.queues()
    return tuple(
        QueueResult(each.spec.name, quantities(of_cluster(each.usage)), _share(each), each.spec.parent, each.problem)
        for each in queues
        if each.declared or len(queues) == 1 or each.running or (each.spec.name in used and not each.problem)
    )


def why_unplaced(state: ClusterState, pod: Pod) -> Cause:
    if cause := state.causes.get(pod.key):
        return cause
    if pod.finished or pod.terminating:
        return Cause("Ended", "it ended before it had a node")
    member = state.members[pod.key]
    job_state = state.jobs.get(member.job)
    if job_state and job_state.phase is Phase.WAITING and (cause := wait_cause(job_state, state)):
        return cause
    if job_state and pod.gates and (cause := growth_cause(job_state, state)):
        return cause
    if member.membership is None:
        ours = " or ".join(state.policy.scheduler_names)
        return Cause("OtherScheduler", f"its schedulerName is {pod.scheduler}, not {ours}")
    if pod.gates:
        return Cause("SchedulingGated", f"it has scheduling gates: {', '.join(pod.gates)}")
    return Cause("Pending", "it has yet to be tried")


def _share(queue: QueueInfo) -> dict[str, str]:
    """Return its fair share. That of a queue that admits jobs is its own quota, summed over its flavors."""
    if queue.spec.admission is None:
        return quantities(of_cluster(queue.fair_share()))
    quota: Counter[str] = Counter()
    for (_, resource), amount in queue.spec.guarantee.items():
        quota[resource] += amount
    return quantities(quota)
