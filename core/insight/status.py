"""A workload's status, as far as the state shows it without running the planner."""

from typing import NamedTuple

from moorage.core.fold.jobs.admission import awaited_checks
from moorage.core.fold.jobs.building import growth_cause
from moorage.core.framework.jobs import Phase
from moorage.core.insight.answers import State
from moorage.core.insight.context import QueryContext
from moorage.core.insight.targets import Target
from moorage.core.model.admission import Ground
from moorage.core.model.job import ENDED, REQUEUED, Job
from moorage.core.model.pod import Cause
from moorage.core.model.workload import Member, MemberPhase
from moorage.core.planning.overdue import stuck_pods
from moorage.core.policy import Policy
from moorage.core.reasons import STOPPING, SUSPENDED
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import InheritedMetadata

OTHER_SCHEDULER, NOT_SERVED, DELEGATED = "OtherScheduler", "DialectNotServed", "Delegated"
NOT_CREATED, GATED, UNTRIED = "PodsNotCreated", "SchedulingGated", "Pending"

_UNTRIED = Cause(UNTRIED, "it has yet to be tried")
_NOTHING = Cause("", "")


class Status(NamedTuple):
    """Whether a workload waits, runs or has finished.

    `cause` says why it waits, or why some of its pods do while others run. Its reason is empty if none does. `pending`
    is the first pod that waits for the planner.
    """

    state: State
    cause: Cause
    pending: Member | None
    placed: list[Member]
    queue: str

    @property
    def waits(self) -> bool:
        return self.state != "Finished" and bool(self.cause.reason)


def status_of(target: Target, state: ClusterState, context: QueryContext) -> Status:
    live = [each for each in target.members if not (each.pod.finished or each.pod.terminating)]
    placed = [each for each in live if each.pod.node and not each.pod.expected]
    pending = next((each for each in live if each.membership and each.phase is MemberPhase.PENDING), None)
    memberships = filter(None, (each.membership for each in (*filter(None, [pending]), *target.members)))
    queue = next((each.queue for each in memberships), "") or _queue_of_job(target, context.policy)
    if (ending := _ending(target, live)) and not placed:
        return Status("Finished", ending, None, [], queue)
    if pending:
        cause = state.causes.get(pending.pod.key) or _UNTRIED
    elif unplaced := next((each for each in live if not each.pod.node), None):
        cause = _held_back(unplaced, target, context)
    else:
        cause = _unreplaced(target, live, state) if placed else _without_pods(target, state, context)
    return Status("Running" if placed else "Waiting", cause, pending, placed, queue)


def job_of(target: Target) -> Job | None:
    if target.job_state:
        return target.job_state.resolved.job
    return target.source.job if target.source else None


def _queue_of_job(target: Target, policy: Policy) -> str:
    """Return the queue that a job's pods would be in, or nothing if they would not be Moorage's."""
    if target.job_state is None:
        return ""
    resolved, admitting = target.job_state.resolved, target.job_state.overrides.queue
    ours = (role.template for role in resolved.job.roles if role.template.scheduler in policy.record.scheduler_names)
    if admitting or (template := next(ours, None)) is None:
        return admitting
    return policy.membership(InheritedMetadata.of([resolved.source]).merged_into(template), grouping=template).queue


def _ending(target: Target, live: list[Member]) -> Cause | None:
    """Say how the workload ended, or None if it has not."""
    job, source = job_of(target), target.source
    if source and (ended := source.annotations.get(ENDED)):
        return Cause(Ground.TIME_LIMIT.value, ended)
    if job and job.outcome:
        return Cause(job.outcome, f"it has {job.outcome.lower()}")
    if source and source.terminating:
        return Cause("Terminating", "it is being deleted")
    pods = [each.pod for each in target.members]
    if live or not pods or (source and not all(pod.finished for pod in pods)):
        return None
    if all(pod.succeeded for pod in pods):
        return Cause("Succeeded", "it has succeeded")
    if all(pod.finished for pod in pods):
        # A job's operator may yet try again.
        return None if source else Cause("Failed", "it has failed")
    return Cause("Terminating", "its pods are being stopped")


def _held_back(member: Member, target: Target, context: QueryContext) -> Cause:
    """Say why a pod without a node is not before the planner."""
    pod = member.pod
    if target.job_state and (checks := awaited_checks(target.job_state)):
        return checks
    if target.job_state and pod.gates and (growth := growth_cause(target.job_state, context.state)):
        return growth
    if (status := target.job_state and target.job_state.admission_status) and status.unhealthy and status.holds_quota:
        return Cause(Ground.NODE_FAILURES.value, status.lack_of_nodes)
    if pod.gates:
        system = context.dialects.with_label(pod.labels.keys() - context.policy.admitting_labels)
        gated = f"it has scheduling gates: {', '.join(pod.gates)}"
        return _not_served(system, gated, context) if system else Cause(GATED, gated)
    if target.job_state and target.job_state.phase is Phase.ADMITTED:
        return Cause(OTHER_SCHEDULER, f"it is admitted, and {pod.scheduler} has yet to place its pods")
    return _for_another(pod.scheduler, context)


def _unreplaced(target: Target, live: list[Member], state: ClusterState) -> Cause:
    """Say that a running job lacks members that its operator has yet to replace, if it does."""
    job_state = target.job_state
    if job_state is None or not any(each.pod.expected for each in live):
        return _NOTHING
    early = (role.name for role in job_state.resolved.job.roles if not role.later)
    spans = filter(None, map(job_state.expected.get, early))
    if not (missing := sum(span.end - span.yielded for span in spans)):
        return _NOTHING
    return Cause(NOT_CREATED, f"its operator has yet to create {missing} of its pods{stuck_pods(state, target.key)}")


def _without_pods(target: Target, state: ClusterState, context: QueryContext) -> Cause:
    """Say why a workload that has not ended has no live pods."""
    job, job_state, source = job_of(target), target.job_state, target.source
    leaving = [each.pod for each in target.members if each.pod.terminating and not each.pod.finished]
    # An overdue pod holds up only a job whose operator waits for it.
    awaited = [pod for pod in leaving if pod.key not in state.overdue]
    if awaited or (job_state and job_state.pods.any_blocks_restart):
        down = next((pod for pod in awaited if (node := state.nodes.get(pod.node)) and node.is_down), None)
        why = f"; node {down.node} is down, so {down.name} cannot finish terminating" if down else ""
        message = "its pods are being stopped, and it waits again once they have gone"
        return Cause(STOPPING, message + (why or stuck_pods(state, target.key)))
    if job_state and (obstacle := job_state.resolved.terms.hindrance):
        return obstacle
    if job_state and (checks := awaited_checks(job_state)):
        return checks
    admitted = bool(job_state and job_state.phase is Phase.ADMITTED)
    if job and source and job.suspended and not admitted and REQUEUED not in source.annotations:
        system = context.dialects.with_label(source.labels.keys() - context.policy.admitting_labels)
        return _not_served(system, "it is suspended", context) if system else Cause(SUSPENDED, "it is suspended")
    schedulers = sorted({role.template.scheduler for role in job.roles}) if job and not admitted else []
    if schedulers and set(schedulers).isdisjoint(context.policy.record.scheduler_names):
        other = _for_another(schedulers[0], context)
        return Cause(other.reason, f"{other.message}; and it has no pods")
    return Cause(NOT_CREATED, f"{'it is admitted, but ' * admitted}its operator has created none of its pods")


def _for_another(scheduler: str, context: QueryContext) -> Cause:
    """Explain that the pods name another scheduler."""
    names, fact = context.policy.record.scheduler_names, f"its schedulerName is {scheduler}"
    if system := context.dialects.with_scheduler(scheduler):
        return _not_served(system, fact, context)
    return Cause(OTHER_SCHEDULER, f"{fact}, not {' or '.join(names)}, so Moorage leaves it alone")


def _not_served(system: str, fact: str, context: QueryContext) -> Cause:
    if system in context.dialects.delegated_by(context.policy):
        return Cause(DELEGATED, f"{fact}, and this controller leaves such work to {system} itself")
    return Cause(NOT_SERVED, f"{fact}, and this controller does not serve {system} (see --serve {system})")
