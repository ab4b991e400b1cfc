"""What a job makes of its pods: their gangs and minimums, their queue, and what holds them back."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage.core.fold.jobs.ownership import own_membership
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import AdmissionStatus, Grant, Ground
from moorage.core.model.job import ENDED, Role
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.workload import WHOLE, Member, Membership, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, NOT_ADMITTED, SUSPENDED
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodOverrides, PodPhase, ResolvedJob

# Each is a member, so this bounds what one manifest can cost.
MOST_EXPECTED = 20_000
# The usual grace period, for a stopped job's pods until the API server says theirs.
_GRACE_SECONDS = 30.0


def overrides_of(
    resolved: ResolvedJob,
    admission_status: AdmissionStatus | None,
    phase: Phase,
    policy: Policy,
    reading: Reading | None,
    *,
    dissolved: bool,
) -> PodOverrides:
    terms = resolved.terms
    granted = (
        admission_status
        if phase in (Phase.ADMITTED, Phase.STOPPING) and admission_status and admission_status.grants
        else None
    )
    grants = {grant.role: grant for grant in granted.grants} if granted else {}
    leaves = granted.stop.time + _GRACE_SECONDS if granted and granted.stop else None
    # No gang waits for a role that is another scheduler's. If all are, something else sets their pods' scheduler.
    ours = [role for role in resolved.job.roles if role.template.scheduler in policy.record.scheduler_names]
    roles = () if dissolved else ours if ours and not terms.queue else resolved.job.roles
    memberships = dict(_memberships(resolved, roles, phase, grants))
    return PodOverrides(
        memberships=memberships,
        priority=terms.priority,
        queue=granted.queue if granted else terms.queue,
        grants=grants,
        exchange=terms.exchange,
        leaves=leaves,
        reading=reading,
        dissolved=dissolved,
        stopped=_why_stopped(resolved),
        finished=bool(resolved.job.outcome),
        gangs={} if terms.queue else dict(_other_gangs(roles, reading, policy)),
        start_only=resolved.job.start_only,
        preemptible=resolved.job.preemptible or bool(resolved.job.outcome),
        irreplaceable=frozenset(role.name for role in resolved.job.roles if not role.replaceable),
        fewest={role.name: role.fewest for role in resolved.job.roles if resolved.terms.minimum is None},
    )


def _other_gangs(roles: Sequence[Role], reading: Reading | None, policy: Policy) -> Iterator[tuple[str, Membership]]:
    for role in roles:
        if reading and (group := reading.group):
            # An operator names a PodGroup's tasks after its roles.
            own = next((each.name for each in group.pod_sets if each.name.lower() == role.name.lower()), WHOLE)
            yield role.name, replace(group, pod_set=own)
        elif (gang := policy.grouped(role.template)) and not gang.obstacle and gang.minimum > 1:
            yield role.name, gang


def _memberships(
    resolved: ResolvedJob, every: Sequence[Role], phase: Phase, grants: Mapping[str, Grant]
) -> Iterator[tuple[str, Membership]]:
    job, identity = resolved.job, resolved.id
    alone = Membership(kind=identity.kind, name=identity.title, obstacle=_obstacle(resolved, phase))
    if job.outcome or resolved.source.terminating:
        # Its pods may now go one by one.
        yield WHOLE, alone
        return
    gangs: dict[tuple[str, ...], list[Role]] = {(): []}
    for role in every:
        gangs.setdefault(() if resolved.terms.queue else role.after, []).append(role)
    for after, roles in gangs.items():
        least = {role.name: min(role.minimum, role.left) for role in roles}
        whole = job.minimum if resolved.terms.minimum is None else resolved.terms.minimum
        if roles and whole is not None:
            whole = min(whole, sum(role.left for role in roles))
        if grants:
            # Its room is held, so those that come later need not be waited for.
            early = {role.name: min(role.left, grants[role.name].count) for role in roles if _is_early(role, grants)}
            least = {name: min(minimum, early.get(name, 0)) for name, minimum in least.items()}
            whole = whole and min(whole, sum(early.values()))
        gang = replace(
            alone,
            name="-after-".join([alone.name, "-".join(after)]) if after else alone.name,
            minimum=max(whole or 0, sum(least.values()), 1),
            # One role needs no set of its own, and a workload of single pods is cheaper without any.
            pod_sets=tuple(PodSet(*each) for each in least.items())
            if len(roles) > 1 or all(role.later for role in roles)
            else (),
            admission="Granted" if grants else "",
        )
        if not after:
            yield WHOLE, gang
        yield from ((role.name, replace(gang, pod_set=role.name) if gang.pod_sets else gang) for role in roles)


def _is_early(role: Role, grants: Mapping[str, Grant]) -> bool:
    return role.name in grants and not (role.later or role.after)


def _why_stopped(resolved: ResolvedJob) -> Cause | None:
    if ended := resolved.source.annotations.get(ENDED):
        return Cause(Ground.TIME_LIMIT.value, ended)
    if resolved.job.suspended and not resolved.terms.queue:
        return Cause(SUSPENDED, f"{resolved.id.full_title} is suspended")
    return None


def _obstacle(resolved: ResolvedJob, phase: Phase) -> Cause | None:
    terms = resolved.terms
    if stopped := _why_stopped(resolved):
        return stopped
    if phase is Phase.ADMITTED:
        return None
    if phase is not Phase.FREE:
        return terms.halt or terms.obstacle or Cause(NOT_ADMITTED, f"{resolved.id.full_title} is not admitted")
    if sum(role.minimum for role in resolved.job.roles if role.later) > MOST_EXPECTED:
        return too_large()
    return terms.obstacle


def too_large() -> Cause:
    return Cause(INVALID_WORKLOAD, f"a job may have room held for at most {MOST_EXPECTED:,} pods")


def unganged(membership: Membership) -> Membership:
    """Return one that counts towards the minimums that others declare, and declares none itself."""
    return replace(membership, minimum=1, pod_sets=tuple(replace(each, minimum=0) for each in membership.pod_sets))


def with_annotators(pod: Pod, membership: Membership, queue: str, policy: Policy) -> Membership:
    annotated = policy.annotated(pod, membership)
    return replace(annotated, queue=queue, admission=membership.admission) if queue else annotated


def overridden_member(job_state: JobState, pod: Pod, state: ClusterState, policy: Policy) -> Member:
    """`pod` is as `planner_pod` gives it."""
    overrides, job_pod = job_state.overrides, job_state.pods.by_key[pod.key]
    claim = state.ownerships[pod.key]
    heir = claim.inherited.merged_into(pod)
    if overrides.finished:
        pod = replace(pod, never_preempts=True)
    if not pod.node and (seat := state.nominated_nodes.get(pod.key)):
        pod = replace(pod, nominated=seat)
    if pod.scheduler not in policy.record.scheduler_names:
        if not (overrides.grants and job_pod.phase in (PodPhase.PLACED, PodPhase.LEAVING)):
            return Member(pod, None, job_state.key)
    elif not job_pod.ours:
        pod, own = own_membership(claim, pod, policy)
        own = replace(own, obstacle=overrides.stopped) if overrides.stopped else own
        return Member(pod, overrides.guarded(job_pod.role, own), job_state.key)
    membership = overrides.memberships.get(job_pod.role) or overrides.memberships[WHOLE]
    membership = with_annotators(heir, membership if job_pod.ours else unganged(membership), overrides.queue, policy)
    if pod.finished and pod.created < job_state.resolved.since:
        pod = replace(pod, succeeded=False, created=job_state.resolved.since)
    if overrides.priority is not None:
        pod = replace(pod, priority=overrides.priority)
    if overrides.reading and claim.reading:
        pod, membership = overrides.reading.for_member(claim.reading).applied(pod, membership)
    if overrides.leaves is not None and not pod.finished:
        pod = replace(pod, terminating=True, leaves=pod.leaves or overrides.leaves)
    charges = overrides.exchange.charges(pod.requests, overrides.grants.get(job_pod.role))
    return Member(pod, overrides.guarded(job_pod.role, membership), job_state.key, charges)


def planner_pod(pod: Pod, state: ClusterState) -> Pod:
    """Return the pod as the planner sees it. The watch's word on what we decided must then change nothing."""
    key = pod.key
    assumed_node, evicted = state.assumed.get(key), key in state.evicting
    if not (assumed_node or evicted or pod.reported or pod.started):
        return pod
    node, terminating = pod.node or assumed_node or "", pod.terminating or evicted
    allotted = state.allotments.get(key, ()) if assumed_node else pod.allotted
    return replace(
        pod, node=node, allotted=allotted, terminating=terminating, reported=None, started=0.0, gang_minimum=0
    )
