"""Which pods a job is expected to have, and what they will look like. The planner holds room and quota for them.

A job that waits for admission expects all its pods, and an admitted one those that have no node yet. Any other job
expects two sorts: pods that its operator creates only once others run, such as a launcher; and replacements for the
members that a running gang has lost, which an operator may create only after a backoff.

Keeps the places of a group's missing pods, since their replacements are let through on its old admission.

Bounds the expected pods of a namespace's large jobs, since a few lines of a manifest call for thousands of those.

Such jobs stand in line. Those at its front are tried as usual, and the rest have an obstacle until they get there.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.decode.gpus import pod_with_devices
from moorage.core.fold.jobs.members import MOST_EXPECTED, too_large, unganged, with_annotators
from moorage.core.framework.jobs import JobKind, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus, Ground
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.workload import WHOLE, Member, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import STOPPING, WAITING_IN_LINE
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import (
    ARRIVED,
    BudgetQueue,
    BudgetRequest,
    ExpectedPods,
    InheritedMetadata,
    JobPods,
    JobState,
    PodPhase,
    ResolvedJob,
)


class _Span(NamedTuple):
    """The expected pods of a role, or of one of its exclusive groups. `ExpectedPods` describes the numbers."""

    role: Role
    group: str
    first: int
    yielded: int
    end: int


def expected_pods(job_state: JobState, policy: Policy, models: Mapping[str, Member]) -> dict[str, ExpectedPods]:
    """Return them by slot. `models` are those from before, if they still hold, and only spare work."""
    expected = {}
    for span in _spans(job_state):
        if span.first < span.end:
            slot = span.role.slot(span.group)
            model = models.get(slot) or _model(job_state, span, policy)
            expected[slot] = ExpectedPods(model, span.first, span.yielded, span.end)
    return expected


def _spans(job_state: JobState) -> Iterator[_Span]:
    if job_state.phase is Phase.WAITING:
        return _awaiting_admission(job_state)
    if job_state.phase is Phase.ADMITTED:
        return _admitted(job_state)
    overrides = job_state.overrides
    held_back = overrides.memberships[WHOLE].obstacle or (overrides.reading and overrides.reading.obstacle)
    return _of_a_free_job(job_state) if job_state.phase is Phase.FREE and not held_back else iter(())


def _awaiting_admission(job_state: JobState) -> Iterator[_Span]:
    roles = job_state.resolved.job.roles
    if _refusal(job_state):
        # One pod is enough to carry the reason.
        yield from (_Span(role, "", 0, 0, 1) for role in roles[:1])
        return
    for role in roles:
        yield from (_Span(role, group, 0, 0, size) for group, size in _groups(job_state, role, role.left))


def _admitted(job_state: JobState) -> Iterator[_Span]:
    job_pods, grants = job_state.pods, job_state.overrides.grants
    for role in job_state.resolved.job.roles:
        if role.name not in grants:
            continue
        for group, size in _groups(job_state, role, min(role.left, grants[role.name].count, MOST_EXPECTED)):
            slot = role.slot(group)
            first = job_pods.count(PodPhase.PLACED, PodPhase.LEAVING, slot=slot)
            yield _Span(role, group, first, first + job_pods.count(PodPhase.PENDING, slot=slot, ours=True), size)


def _of_a_free_job(job_state: JobState) -> Iterator[_Span]:
    for role in job_state.resolved.job.roles:
        if role.name not in job_state.overrides.memberships:
            continue
        needed = _needed_later(job_state, role) if role.later else _needed_to_go_on(job_state, role)
        for group, size in _groups(job_state, role, min(needed, role.left)):
            first = job_state.pods.count(*ARRIVED, slot=role.slot(group))
            yield _Span(role, group, first, first, size)


def _needed_later(job_state: JobState, role: Role) -> int:
    """Return how many pods of a `later` role need room, which is none until the job has others."""
    roles, job_pods, gang = job_state.resolved.job.roles, job_state.pods, job_state.overrides.gangs.get(role.name)
    stage = [other for other in roles if other.after == role.after]
    early = [other for other in stage if not other.later]
    # Where all of a job's roles come later, any of its pods calls for them.
    names: list[str | None] = [other.name for other in early or (stage if role.exclusive else ())]
    counts = (
        job_pods.count(PodPhase.PENDING, PodPhase.PLACED, role=name, ours=not gang, grouped=bool(gang))
        for name in names or [None]
    )
    if not any(counts):
        return 0
    # A gang that is not the job's own counts on them only as far as the other pods fall short of its size.
    return gang.minimum - sum(other.left for other in early) if gang else role.minimum


def _needed_to_go_on(job_state: JobState, role: Role) -> int:
    """Return how many pods of this role a gang that runs must have. It is 0 if it does not run, or needs none."""
    resolved, overrides, job_pods = job_state.resolved, job_state.overrides, job_state.pods
    gang = overrides.gangs.get(role.name)
    if not isinstance(resolved.kind, JobKind) or overrides.start_only or (gang and overrides.reading):
        return 0
    if gang:
        return gang.minimum if job_pods.count(PodPhase.PLACED, grouped=True) else 0
    if (whole := overrides.memberships[role.name].minimum) <= 1:
        return 0
    stage = [other.name for other in resolved.job.roles if other.after == role.after]
    if not any(job_pods.count(PodPhase.PLACED, role=name, ours=True) for name in stage):
        return 0
    return whole if len(stage) == 1 else role.minimum


def _groups(job_state: JobState, role: Role, pods: int) -> list[tuple[str, int]]:
    """Divide so many pods among the role's exclusive groups, if it has any, with those that are done last."""
    if role.exclusive is None or not role.count:
        return [("", pods)]
    size = role.count // len(role.exclusive.groups)

    def succeeded(group: str) -> int:
        return job_state.pods.count(PodPhase.SUCCEEDED, slot=role.slot(group))

    return [(group, size) for group in sorted(role.exclusive.groups, key=succeeded)[: pods // size]]


def _refusal(job_state: JobState) -> Cause | None:
    """Say why a waiting job cannot be admitted, whatever the quota."""
    terms, admission_status = job_state.resolved.terms, job_state.admission_status
    if cause := terms.halt or terms.obstacle:
        return cause
    if admission_status and admission_status.ended and admission_status.stop:
        return Cause(admission_status.stop.ground.value, admission_status.stop.message)
    if old := job_state.pods.overdue_blockers():
        return Cause(STOPPING, f"it can start again only once its old pod {old[0]} has finished terminating")
    return too_large() if sum(role.left for role in job_state.resolved.job.roles) > MOST_EXPECTED else None


def _model(job_state: JobState, span: _Span, policy: Policy) -> Member:
    """Return the member that each of these expected pods is a copy of."""
    resolved, overrides, admission_status, role = (
        job_state.resolved,
        job_state.overrides,
        job_state.admission_status,
        span.role,
    )
    source, terms, grant = resolved.source, resolved.terms, overrides.grants.get(role.name)
    requeued = (
        admission_status.stop.time
        if admission_status and admission_status.stop and admission_status.stop.ground is Ground.NOT_READY
        else None
    )
    label = {resolved.kind.label: resolved.id.name} if resolved.kind.label and not resolved.kind.name_of else {}
    pod = replace(
        terms.as_created(role.name, role.template),
        labels={**role.template.labels, **label, **role.labels},
        created=requeued or source.created,
        priority=terms.implied_priority if terms.priority is None else terms.priority,
        expected=True,
    )
    pod = pod_with_devices(pod, policy.devices)
    if role.exclusive and span.group:
        pod = role.exclusive.confine(pod, span.group)
    membership = overrides.gangs.get(role.name) or overrides.memberships[role.name]
    if job_state.phase is Phase.WAITING:
        sets = tuple(PodSet(each.name, each.left) for each in resolved.job.roles)
        membership = replace(
            membership,
            minimum=max(sum(each.minimum for each in sets), 1),
            pod_sets=sets,
            pod_set=role.name,
            obstacle=_refusal(job_state),
            topology=terms.topology,
            admission="Wanted",
        )
    elif grant:
        pod, membership = grant.confine(pod), unganged(membership)
    elif not role.later:
        # The job may be about to fail for the loss, so nobody is evicted until the replacement exists.
        pod, membership = replace(pod, never_preempts=True), replace(membership, replacement=True)
    membership = with_annotators(InheritedMetadata.of([source]).merged_into(pod), membership, overrides.queue, policy)
    if overrides.reading:
        pod, membership = overrides.reading.applied(pod, membership)
    return Member(
        pod, overrides.guarded(role.name, membership), job_state.key, terms.exchange.charges(pod.requests, grant)
    )


_NO_NODE = "(no node yet)"


def expected_member(job_state: JobState, slot: str, index: int, state: ClusterState) -> Member | None:
    expected = job_state.expected.get(slot)
    if expected is None or not expected.first <= index < expected.end:
        return None
    key, model = job_state.expected_key(slot, index), expected.model
    pod = replace(model.pod, name=key.partition("/")[2], uid=f"{job_state.resolved.source.uid}/{key}")
    if node := state.assumed.get(key):
        pod = replace(pod, node=node, allotted=state.allotments.get(key, ()))
    elif job_state.phase is Phase.ADMITTED:
        # The gate keeps it from counting towards its gang's minimum.
        pod = replace(pod, node=f"{_NO_NODE} {job_state.key}".replace("/", " "), gates=(_NO_NODE,))
    return replace(model, pod=pod)


def with_absentees(resolved: ResolvedJob, admission_status: AdmissionStatus | None) -> ResolvedJob:
    job = resolved.job
    if (
        not (isinstance(resolved.kind, PodJobKind) and admission_status and admission_status.grants and job.roles)
        or admission_status.stop
    ):
        return resolved
    roles = {role.name: role for role in job.roles}
    for grant in admission_status.grants:
        if role := roles.get(grant.role):
            absent = max(grant.count - role.count, 0)
            roles[role.name] = replace(role, count=role.count + absent, left=role.left + absent)
        elif requests := admission_status.sizes.get(grant.role):
            roles[grant.role] = Role.like(
                replace(job.roles[0].template, requests=requests), grant.role, grant.count, minimum=0
            )
    return resolved._replace(job=replace(job, roles=tuple(roles.values())))


MOST_IN_A_NAMESPACE = 50_000
# A job of so many pods costs no more than its manifest could in other ways.
SMALL_JOB_PODS = 100

_BEHIND = Cause(
    WAITING_IN_LINE,
    f"its namespace's large jobs are tried {MOST_IN_A_NAMESPACE:,} pods at a time, and others are ahead",
)


def ticket_of(
    resolved: ResolvedJob, job_pods: JobPods, admission_status: AdmissionStatus | None
) -> BudgetRequest | None:
    """It does not depend on the job's place in line."""
    job, terms = resolved.job, resolved.terms
    if (pods := sum(role.left for role in job.roles)) <= SMALL_JOB_PODS:
        return None
    if job.outcome or resolved.source.terminating or terms.halt or terms.obstacle not in (None, _BEHIND):
        return None
    if terms.queue:
        if admission_status and (admission_status.ended or (admission_status.grants and not admission_status.stop)):
            return None
    elif job.suspended or not job_pods.count(PodPhase.PENDING, PodPhase.PLACED, ours=True):
        return None
    else:
        later = (role for role in job.roles if role.later)
        pods = sum(max(min(role.minimum, role.left) - job_pods.count(*ARRIVED, role=role.name), 0) for role in later)
    priority = terms.implied_priority if terms.priority is None else terms.priority
    rank = (not job_pods.count(PodPhase.PLACED), -priority, resolved.source.created)
    return BudgetRequest(rank, resolved.id.key, pods) if SMALL_JOB_PODS < pods <= MOST_EXPECTED else None


def exchanged(backlog: BudgetQueue, old: BudgetRequest | None, new: BudgetRequest | None) -> BudgetQueue:
    tickets = list(backlog)
    if old:
        del tickets[bisect_left(tickets, old)]
    if new:
        tickets.insert(bisect_left(tickets, new), new)
    return tuple(tickets)


def front(backlog: BudgetQueue) -> set[str]:
    """One that is too large for what is left holds up no smaller one."""
    jobs, room = set(), MOST_IN_A_NAMESPACE
    for ticket in backlog:
        if ticket.pods <= room:
            jobs.add(ticket.job)
            room -= ticket.pods
    return jobs


def in_line(resolved: ResolvedJob, *, behind: bool) -> ResolvedJob:
    if behind == (resolved.terms.obstacle is _BEHIND):
        return resolved
    return resolved._replace(terms=replace(resolved.terms, obstacle=_BEHIND if behind else None))
