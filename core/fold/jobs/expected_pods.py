"""Expected pods: members that stand for pods that a job will have, so that capacity and quota are held for them.

The planner admits, places and evicts them like any other member. When a real pod arrives for us to bind, an expected
one hands its node to that. In an admitted job it keeps the quota until the real one is bound.

A job that waits for admission expects all its pods, and an admitted one those that have no node yet. Any other job
expects two sorts: pods that its operator creates only once others run, such as a launcher; and replacements for the
members that a running gang has lost, which an operator may create only after a backoff.

A few lines of a manifest can call for thousands of expected pods, so the large jobs of a namespace share a budget.
Those within it are tried as usual, and the rest have an obstacle until their turn comes.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.decode.gpus import pod_with_devices
from moorage.core.fold.jobs.growth import pods_covered
from moorage.core.fold.jobs.members import (
    MOST_EXPECTED,
    too_large,
    with_annotators,
    with_prerequisites,
    without_minimums,
)
from moorage.core.framework.jobs import JobKind, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus, Ground
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.restarts import queued_at
from moorage.core.model.terms import Terms
from moorage.core.model.workload import WHOLE, Member, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import REQUEUED, STOPPING, WAITING_FOR_DEVICE, WAITING_IN_LINE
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

MOST_IN_A_NAMESPACE = 50_000
# A job of up to so many pods needs no budget: it costs no more than its manifest could in other ways.
SMALL_JOB_PODS = 100

_NO_NODE = "(no node yet)"
_OVER_BUDGET = Cause(
    WAITING_IN_LINE,
    f"its namespace's large jobs are tried {MOST_IN_A_NAMESPACE:,} pods at a time, and others are ahead",
)


class _Span(NamedTuple):
    """The expected pods of a role, or of one of its exclusive groups. `ExpectedPods` describes the numbers."""

    role: Role
    group: str
    first: int
    yielded: int
    end: int


def expected_pods_of(job_state: JobState, policy: Policy, cached: Mapping[str, Member]) -> dict[str, ExpectedPods]:
    """Return the job's expected pods by slot. `cached` has the earlier prototypes that are still valid."""
    expected = {}
    for span in _spans(job_state):
        if span.first < span.end:
            slot = span.role.slot(span.group)
            prototype = cached.get(slot) or _prototype(job_state, span, policy)
            expected[slot] = ExpectedPods(prototype, span.first, span.yielded, span.end)
    return expected


def expected_member(job_state: JobState, slot: str, index: int, state: ClusterState) -> Member | None:
    """Return the member for one expected pod, or None if the job does not expect it."""
    expected = job_state.expected.get(slot)
    if expected is None or not expected.first <= index < expected.end:
        return None
    key = job_state.expected_key(slot, index)
    pod = replace(expected.prototype.pod, name=key.partition("/")[2], uid=f"{job_state.resolved.source.uid}/{key}")
    if node := state.assumed.get(key):
        pod = replace(pod, node=node, allotted=state.allotments.get(key, ()))
    elif job_state.phase is Phase.ADMITTED:
        # A node that does not exist makes it cost quota. The gate keeps it from counting towards its gang's minimum.
        pod = replace(pod, node=f"{_NO_NODE} {job_state.key}".replace("/", " "), gates=(_NO_NODE,))
    return replace(expected.prototype, pod=pod)


def _spans(job_state: JobState) -> Iterable[_Span]:
    if job_state.phase is Phase.WAITING:
        return _spans_while_waiting(job_state)
    if job_state.phase is Phase.ADMITTED:
        return _spans_while_admitted(job_state)
    overrides = job_state.overrides
    held_back = overrides.memberships[WHOLE].obstacle or (overrides.reading and overrides.reading.obstacle)
    return _spans_without_admission(job_state) if job_state.phase is Phase.FREE and not held_back else ()


def _spans_while_waiting(job_state: JobState) -> list[_Span]:
    roles = job_state.resolved.job.roles
    if _why_inadmissible(job_state):
        # One pod is enough to carry the reason.
        return [_Span(role, "", 0, 0, 1) for role in roles[:1]]
    return [_Span(role, group, 0, 0, size) for role in roles for group, size in _groups(job_state, role, role.left)]


def _spans_while_admitted(job_state: JobState) -> Iterator[_Span]:
    job_pods, grants = job_state.pods, job_state.overrides.grants
    for role in job_state.resolved.job.roles:
        if role.name not in grants:
            continue
        covered = pods_covered(role, grants[role.name], job_pods)
        for group, size in _groups(job_state, role, min(covered, MOST_EXPECTED)):
            slot = role.slot(group)
            first = job_pods.count(PodPhase.PLACED, PodPhase.LEAVING, slot=slot)
            yield _Span(role, group, first, first + job_pods.count(PodPhase.PENDING, slot=slot, ours=True), size)


def _spans_without_admission(job_state: JobState) -> Iterator[_Span]:
    for role in job_state.resolved.job.roles:
        if role.name not in job_state.overrides.memberships:
            continue
        needed = _needed_later(job_state, role) if role.later else _needed_to_keep_running(job_state, role)
        for group, size in _groups(job_state, role, min(needed, role.left)):
            first = job_state.pods.count(*ARRIVED, slot=role.slot(group))
            yield _Span(role, group, first, first, size)


def _needed_later(job_state: JobState, role: Role) -> int:
    """Return for how many pods of a `later` role to hold capacity, which is none until the job has other pods."""
    gang = job_state.overrides.named_gangs.get(role.name)
    peers = [other for other in job_state.resolved.job.roles if other.after == role.after]
    early = [other for other in peers if not other.later]
    # Where all the roles come later, any pod of the job calls for them. None counts the pods of every role.
    triggers: list[str | None] = [other.name for other in early or (peers if role.exclusive else ())]
    counts = (
        job_state.pods.count(PodPhase.PENDING, PodPhase.PLACED, role=name, ours=not gang, grouped=bool(gang))
        for name in triggers or [None]
    )
    if not any(counts):
        return 0
    # A gang that is not the job's own needs them only as far as the other pods fall short of its size.
    return gang.minimum - sum(other.left for other in early) if gang else role.minimum


def _needed_to_keep_running(job_state: JobState, role: Role) -> int:
    """Return how many pods of this role a running gang must have. It is 0 if it does not run, or needs none."""
    resolved, overrides, job_pods = job_state.resolved, job_state.overrides, job_state.pods
    gang = overrides.named_gangs.get(role.name)
    if not isinstance(resolved.kind, JobKind) or overrides.start_only or (gang and overrides.reading):
        return 0
    if gang:
        return gang.minimum if job_pods.count(PodPhase.PLACED, grouped=True) else 0
    if (minimum := overrides.memberships[role.name].minimum) <= 1:
        return 0
    peers = [other.name for other in resolved.job.roles if other.after == role.after]
    if not any(job_pods.count(PodPhase.PLACED, role=name, ours=True) for name in peers):
        return 0
    return minimum if len(peers) == 1 else role.minimum


def _groups(job_state: JobState, role: Role, pods: int) -> list[tuple[str, int]]:
    """Divide so many pods among the role's exclusive groups, if it has any. Groups that have succeeded come last."""
    if role.exclusive is None or not role.count:
        return [("", pods)]
    size = role.count // len(role.exclusive.groups)

    def succeeded(group: str) -> int:
        return job_state.pods.count(PodPhase.SUCCEEDED, slot=role.slot(group))

    return [(group, size) for group in sorted(role.exclusive.groups, key=succeeded)[: pods // size]]


def _why_inadmissible(job_state: JobState) -> Cause | None:
    """Say why a waiting job cannot be admitted, whatever the quota."""
    terms, status = job_state.resolved.terms, job_state.admission_status
    if cause := terms.hindrance:
        return cause
    if waits := next((needs.waits for needs in job_state.resolved.needs.values() if needs.waits), ""):
        # What its claims cost is not known.
        return Cause(WAITING_FOR_DEVICE, waits)
    if status and status.ended and status.stop:
        return Cause(status.stop.ground.value, status.stop.message)
    if status and status.unrecorded and status.stop:
        return Cause(REQUEUED, status.stop.message)
    if old := job_state.pods.overdue_blockers():
        return Cause(STOPPING, f"it can start again only once its old pod {old[0]} has finished terminating")
    return too_large() if sum(role.left for role in job_state.resolved.job.roles) > MOST_EXPECTED else None


def _prototype(job_state: JobState, span: _Span, policy: Policy) -> Member:
    """Return the member that each of these expected pods is a copy of."""
    resolved, overrides, role = job_state.resolved, job_state.overrides, span.role
    source, terms, grant = resolved.source, resolved.terms, overrides.grants.get(role.name)
    stop = job_state.admission_status.stop if job_state.admission_status else None
    keeps_place = terms.readiness and terms.readiness.keeps_place
    requeued_at = stop.time if stop and stop.ground is Ground.NOT_READY and not keeps_place else None
    label = {resolved.kind.label: resolved.id.name} if resolved.kind.label and not resolved.kind.name_of else {}
    pod = replace(
        terms.as_created(role.name, role.template),
        labels={**role.template.labels, **label, **role.labels},
        created=requeued_at or queued_at(source),
        priority=_priority(terms),
        expected=True,
    )
    pod = pod_with_devices(pod, policy.devices).needing(resolved.needs.get(role.name))
    if role.exclusive and span.group:
        pod = role.exclusive.confine(pod, span.group)
    membership = overrides.named_gangs.get(role.name) or overrides.memberships[role.name]
    if job_state.phase is Phase.WAITING:
        sets = tuple(PodSet(each.name, each.left) for each in resolved.job.roles)
        membership = replace(
            membership,
            minimum=max(sum(each.minimum for each in sets), 1),
            pod_sets=sets,
            pod_set=role.name,
            obstacle=_why_inadmissible(job_state),
            topology=terms.topology,
            admission="Wanted",
        )
        if resolved.id.is_growth:
            # Its job runs, so it is not starved, and no capacity is left idle for it.
            membership = replace(membership, conduct=replace(membership.conduct, starves_after=math.inf))
    elif grant:
        pod, membership = grant.confine(pod), without_minimums(membership)
    elif not role.later:
        # The job may be about to fail for the loss, so nobody is evicted until the replacement exists.
        pod, membership = replace(pod, never_preempts=True), replace(membership, replacement=True)
    membership = with_annotators(InheritedMetadata.of([source]).merged_into(pod), membership, overrides.queue, policy)
    membership = with_prerequisites(pod, membership, job_state)
    if overrides.reading:
        pod, membership = overrides.reading.applied(pod, membership)
    membership = overrides.with_eviction_limits(role.name, membership)
    return Member(pod, membership, job_state.key, terms.exchange.charges(pod, grant))


def _priority(terms: Terms) -> int:
    return terms.implied_priority if terms.priority is None else terms.priority


def with_replacement_slots(resolved: ResolvedJob, status: AdmissionStatus | None) -> ResolvedJob:
    """Fill the roles of an admitted group of pods up to what was granted, so that its missing pods keep their quota.

    Their replacements will be ungated on the old admission.
    """
    job = resolved.job
    if not (isinstance(resolved.kind, PodJobKind) and status and status.holds_quota and job.roles):
        return resolved
    roles = {role.name: role for role in job.roles}
    for grant in status.grants:
        if role := roles.get(grant.role):
            missing = max(grant.count - role.count, 0)
            roles[role.name] = replace(role, count=role.count + missing, left=role.left + missing)
        elif requests := status.sizes.get(grant.role):
            template = replace(job.roles[0].template, requests=requests)
            roles[grant.role] = Role.like(template, grant.role, grant.count, minimum=0)
    return resolved._replace(job=replace(job, roles=tuple(roles.values())))


def budget_request_of(resolved: ResolvedJob, job_pods: JobPods, status: AdmissionStatus | None) -> BudgetRequest | None:
    """Return what the job needs of its namespace's budget, if anything. It is the same whether or not it gets that."""
    job, terms = resolved.job, resolved.terms
    if (pods := sum(role.left for role in job.roles)) <= SMALL_JOB_PODS:
        return None
    if job.outcome or resolved.source.terminating or terms.halt or terms.obstacle not in (None, _OVER_BUDGET):
        return None
    if terms.prerequisite or (terms.element_waits and terms.queue):
        return None
    if terms.queue:
        if status and (status.ended or status.holds_quota):
            return None
    elif job.suspended or not job_pods.count(PodPhase.PENDING, PodPhase.PLACED, ours=True):
        return None
    else:
        later = (role for role in job.roles if role.later)
        pods = sum(max(min(role.minimum, role.left) - job_pods.count(*ARRIVED, role=role.name), 0) for role in later)
    rank = (not job_pods.count(PodPhase.PLACED), -_priority(terms), resolved.source.created)
    return BudgetRequest(rank, resolved.id.key, pods) if SMALL_JOB_PODS < pods <= MOST_EXPECTED else None


def replace_request(queue: BudgetQueue, old: BudgetRequest | None, new: BudgetRequest | None) -> BudgetQueue:
    requests = list(queue)
    if old:
        del requests[bisect_left(requests, old)]
    if new:
        requests.insert(bisect_left(requests, new), new)
    return tuple(requests)


def jobs_within_budget(queue: BudgetQueue) -> set[str]:
    """Serve the requests in order. A job that is too large for what is left holds up no smaller one."""
    jobs, left = set(), MOST_IN_A_NAMESPACE
    for request in queue:
        if request.pods <= left:
            jobs.add(request.job)
            left -= request.pods
    return jobs


def with_budget_obstacle(resolved: ResolvedJob, *, over_budget: bool) -> ResolvedJob:
    """Set or clear the obstacle of a job that waits for its turn. Return the same object if nothing changes."""
    if over_budget == (resolved.terms.obstacle is _OVER_BUDGET):
        return resolved
    return resolved._replace(terms=replace(resolved.terms, obstacle=_OVER_BUDGET if over_budget else None))
