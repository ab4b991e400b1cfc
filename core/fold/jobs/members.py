"""Turns each real pod into a `Member`, which is the pod as the planner sees it: with its gang, queue and priority.

A job's pods get those from the job's `PodOverrides`, which are worked out here too.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from moorage.core.fold.devices.needs import pod_with_needs, with_shared_charges
from moorage.core.fold.jobs.ownership import with_orphan_terms
from moorage.core.fold.jobs.restarts import STRANDED, is_stranded, may_strand_others
from moorage.core.fold.start_terms import with_start_terms
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import AdmissionStatus, Grant, Ground
from moorage.core.model.job import ENDED, Role
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.resources import larger
from moorage.core.model.workload import WHOLE, Member, Membership, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, NOT_ADMITTED, SUSPENDED
from moorage.core.state.cluster import EMPTY, ClusterState
from moorage.core.state.jobs import JobState, PodOverrides, PodOwnership, PodPhase, ResolvedJob

# The most expected pods of one job. Each is a member, so this bounds what one manifest can cost.
MOST_EXPECTED = 20_000
# The usual grace period. It is assumed for a stopped job's pods until the API server gives theirs.
_GRACE_SECONDS = 30.0


def member_without_job(pod: Pod, state: ClusterState, policy: Policy, *, ever_owned: bool = True) -> Member:
    """Return the member for a pod that is in no job.

    `ever_owned=False` says that it neither has nor had a `PodOwnership`, so that its member follows from the pod alone.
    """
    ownership = state.ownerships.get(pod.key) if ever_owned else None
    # Start terms come with a bind, which changes the pod, or else in the pod's status.
    may_have_new_terms = pod.terms is not None
    pod = pod_with_needs(_with_decisions(pod, state), state, policy)
    if state.overdue and pod.key in state.overdue:
        return Member(pod, None)
    former = state.members.get(pod.key)
    if former and former.pod == pod and not (ever_owned or may_have_new_terms):
        return former
    if pod.scheduler not in policy.record.scheduler_names:
        member = Member(pod, None)
    elif ownership:
        member = ownership.applied(Member(*_own_membership(pod, ownership, policy)))
    else:
        member = Member(pod, policy.membership(pod, grouping=pod))
    member = with_start_terms(with_orphan_terms(member, state, policy) if state.orphans else member, state)
    member = with_shared_charges(member, state) if pod.devices else member
    return former if former is not None and former == member else member


def member_of_job(pod: Pod, job_state: JobState, state: ClusterState, policy: Policy) -> Member:
    """Return the member for one of a job's pods."""
    # If it waited for its claims to be generated, others could take the capacity that an expected pod kept for it.
    takes_over = pod.key in state.nominated_nodes
    pod = pod_with_needs(_with_decisions(pod, state), state, policy, from_template=takes_over)
    if pod.key in state.overdue:
        return Member(pod, None, job_state.key)
    member = state.ownerships[pod.key].applied(_with_overrides(pod, job_state, state, policy))
    member = with_start_terms(with_orphan_terms(member, state, policy) if state.orphans else member, state)
    return with_shared_charges(member, state) if pod.devices else member


def asked_membership(pod: Pod, state: ClusterState, policy: Policy) -> Membership | None:
    """Return the membership that the pod's keys ask for now, whatever it started with."""
    unbound, job_state = replace(state, start_terms=EMPTY), state.jobs.get(state.members[pod.key].job)
    if job_state:
        return member_of_job(pod, job_state, unbound, policy).membership
    return member_without_job(pod, unbound, policy).membership


def _with_decisions(pod: Pod, state: ClusterState) -> Pod:
    """Return the pod as if its decided bind or eviction had been done, and without the fields that those writes set.

    Its member then stays the same when the watch confirms what we decided, and no cache is invalidated.
    """
    key = pod.key
    assumed_node, evicted = state.assumed.get(key), key in state.evicting
    if not (assumed_node or evicted or pod.reported or pod.started or pod.terms):
        return pod
    node, terminating = pod.node or assumed_node or "", pod.terminating or evicted
    allotted = state.allotments.get(key, ()) if assumed_node else pod.allotted
    return replace(
        pod,
        node=node,
        allotted=allotted,
        terminating=terminating,
        reported=None,
        started=0.0,
        gang_minimum=0,
        terms=None,
    )


def _own_membership(pod: Pod, ownership: PodOwnership, policy: Policy) -> tuple[Pod, Membership]:
    """Return the pod and its membership as plugins and its dialect give them, for a pod outside any job's gang."""
    reading, named = ownership.reading, ownership.group
    group = named.membership if named else reading.group if reading else None
    membership = policy.membership(ownership.inherited.merged_into(pod), grouping=pod, group=group)
    if named:
        pod, membership = named.with_priority(pod), named.with_topology(membership)
    return reading.applied(pod, membership) if reading else (pod, membership)


def _with_overrides(pod: Pod, job_state: JobState, state: ClusterState, policy: Policy) -> Member:
    overrides, job_pod, ownership = job_state.overrides, job_state.pods.by_key[pod.key], state.ownerships[pod.key]
    with_inherited = ownership.inherited.merged_into(pod)
    if overrides.finished:
        pod = replace(pod, never_preempts=True)
    if not pod.node and (nominated := state.nominated_nodes.get(pod.key)):
        pod = replace(pod, nominated=nominated)
    if pod.scheduler not in policy.record.scheduler_names:
        # Another scheduler's pod counts in a queue only while it has a node, in a job that we admitted.
        if not (overrides.grants and job_pod.phase in (PodPhase.PLACED, PodPhase.LEAVING)):
            return Member(pod, None, job_state.key)
    elif job_pod.grouped:
        pod, own = _own_membership(pod, ownership, policy)
        own = replace(own, obstacle=overrides.stopped) if overrides.stopped else own
        own = with_prerequisites(pod, own, job_state)
        if overrides.priority is not None and ownership.reading is None:
            pod = replace(pod, priority=overrides.priority)
        return Member(pod, overrides.with_eviction_limits(job_pod.role, own), job_state.key)
    gang = overrides.memberships.get(job_pod.role) or overrides.memberships[WHOLE]
    gang = gang if job_pod.ours else without_minimums(gang)
    membership = with_prerequisites(pod, with_annotators(with_inherited, gang, overrides.queue, policy), job_state)
    if pod.finished and pod.created < job_state.resolved.since:
        pod = replace(pod, succeeded=False, created=job_state.resolved.since)
    pod = ownership.group.with_priority(pod) if ownership.group and not overrides.queue else pod
    if overrides.priority is not None:
        pod = replace(pod, priority=overrides.priority)
    if overrides.reading and ownership.reading:
        pod, membership = overrides.reading.for_member(ownership.reading).applied(pod, membership)
    if overrides.leaves is not None and not pod.finished:
        pod = replace(pod, terminating=True, leaves=pod.leaves or overrides.leaves)
    if not pod.node and (grown := _past_admission(pod, job_pod.role, job_state, policy)):
        membership = replace(membership, obstacle=grown)
    charges = overrides.exchange.charges(pod, overrides.grants.get(job_pod.role))
    return Member(pod, overrides.with_eviction_limits(job_pod.role, membership), job_state.key, charges)


def with_prerequisites(pod: Pod, membership: Membership, job_state: JobState) -> Membership:
    """Add the time and the other job's element that the pod waits for, if its job's terms name any."""
    terms = job_state.resolved.terms
    if terms.not_before is not None:
        membership = replace(membership, not_before=max(terms.not_before, membership.not_before or 0.0))
    if is_stranded(pod, job_state.resolved.job):
        return replace(membership, obstacle=STRANDED)
    if terms.element_waits and not (terms.queue or membership.obstacle):
        membership = replace(membership, obstacle=terms.element_waits.of(pod))
    return membership


def pods_with_other_prerequisites(old: JobState, new: JobState, state: ClusterState) -> list[str]:
    """List the pods for which `with_prerequisites` now gives another result."""
    before, after = old.resolved.terms, new.resolved.terms
    if may_strand_others(old.resolved.job, new.resolved.job):
        return list(new.pods.by_key)
    if (before.not_before, before.element_waits) == (after.not_before, after.element_waits):
        return []
    was, now = before.element_waits, after.element_waits
    if before.not_before != after.not_before or not (was and now):
        return list(new.pods.by_key)
    return [key for key in new.pods.by_key if was.of(state.pods[key]) != now.of(state.pods[key])]


def _past_admission(pod: Pod, role: str, job_state: JobState, policy: Policy) -> Cause | None:
    """Hold a pod back if it asks for more devices than its job was admitted with.

    It may ask for more CPU and memory, since webhooks add sidecars that no template shows.
    """
    overrides = job_state.overrides
    if not overrides.sizes:
        return None
    # The sizes in the terms have a LimitRange's defaults. A pod that has no role was admitted with nothing.
    size = larger(overrides.sizes.get(role, {}), job_state.resolved.terms.sizes.get(role, {}))
    asked = policy.devices.with_partitions(pod.needing(None).requests)
    admitted = policy.devices.with_partitions(size)
    if more := [name for name in policy.devices.resources if asked.get(name, 0) > admitted.get(name, 0)]:
        return Cause(NOT_ADMITTED, f"{pod.name} asks for more {min(more)} than its job was admitted with")
    return _claims_past_admission(pod, role, overrides) if pod.claim_sources else None


def _claims_past_admission(pod: Pod, role: str, overrides: PodOverrides) -> Cause | None:
    """Hold a pod back if its claims cost more than its job was admitted with, as after a template was replaced."""
    claims = pod.devices.claims if pod.devices else ()
    if (admitted := overrides.sizes.get(role)) is None or all(
        each.spec in overrides.admitted_claims for each in claims
    ):
        return None
    without = overrides.exchange.quota_of(pod.needing(None))
    for name, amount in sorted(overrides.exchange.quota_of(pod).items()):
        if amount > max(without.get(name, 0), admitted.get(name, 0)):
            return Cause(NOT_ADMITTED, f"the claims of {pod.name} ask for more {name} than its job was admitted with")
    return None


def without_minimums(membership: Membership) -> Membership:
    """Return a membership that counts towards the minimums that others declare, and declares none itself."""
    return replace(membership, minimum=1, pod_sets=tuple(replace(each, minimum=0) for each in membership.pod_sets))


def with_annotators(pod: Pod, membership: Membership, queue: str, policy: Policy) -> Membership:
    """Run the annotators on a job's pod. If the job needs admission, they cannot move it out of its `queue`."""
    annotated = policy.annotated(pod, membership)
    return replace(annotated, queue=queue, admission=membership.admission) if queue else annotated


def overrides_of(
    resolved: ResolvedJob,
    status: AdmissionStatus | None,
    phase: Phase,
    policy: Policy,
    reading: Reading | None,
    *,
    dissolved: bool,
) -> PodOverrides:
    job, terms = resolved.job, resolved.terms
    # A job that is stopping keeps its grants, since its pods cost quota until they have gone.
    granted = status if phase in (Phase.ADMITTED, Phase.STOPPING) and status and status.grants else None
    grants = {grant.role: grant for grant in granted.grants} if granted else {}
    gang_roles = () if dissolved else _gang_roles(resolved, policy)
    return PodOverrides(
        memberships=dict(_memberships(resolved, gang_roles, phase, grants)),
        priority=terms.priority,
        queue=granted.queue if granted else terms.queue,
        grants=grants,
        exchange=terms.exchange,
        sizes=granted.sizes if granted else {},
        admitted_claims=_admitted_claims(granted, resolved) if granted and resolved.needs else frozenset(),
        leaves=granted.stop.time + _GRACE_SECONDS if granted and granted.stop else None,
        reading=reading,
        dissolved=dissolved,
        stopped=_why_stopped(resolved),
        finished=bool(job.outcome),
        named_gangs={} if terms.queue else dict(_named_gangs(gang_roles, reading, policy)),
        start_only=job.start_only,
        preemptible=job.preemptible or bool(job.outcome),
        irreplaceable=frozenset(role.name for role in job.roles if not role.replaceable),
        fewest={role.name: role.fewest for role in job.roles if terms.minimum is None},
    )


def _admitted_claims(status: AdmissionStatus, resolved: ResolvedJob) -> frozenset[str]:
    """After a restart they are told by their age. The time of an object's creation is rounded down to a second."""
    older = (needs for needs in resolved.needs.values() if needs.written + 1 <= status.since)
    return frozenset([*status.claims, *(claim.spec for needs in older for claim in needs.claims)])


def _gang_roles(resolved: ResolvedJob, policy: Policy) -> Sequence[Role]:
    """Return the roles that the job's gang waits for. Unless it needs admission, it waits for no other scheduler's.

    If no template names us, something else sets the pods' scheduler, and all the roles count.
    """
    ours = [role for role in resolved.job.roles if role.template.scheduler in policy.record.scheduler_names]
    return ours if ours and not resolved.terms.queue else resolved.job.roles


def _named_gangs(roles: Sequence[Role], reading: Reading | None, policy: Policy) -> Iterator[tuple[str, Membership]]:
    """Yield each role whose pods join a dialect's group, or a gang that the template's labels name."""
    for role in roles:
        if reading and (group := reading.group):
            # An operator names a PodGroup's tasks after its roles.
            own = next((each.name for each in group.pod_sets if each.name.lower() == role.name.lower()), WHOLE)
            yield role.name, replace(group, pod_set=own)
        elif (gang := policy.grouped(role.template)) and not gang.obstacle and gang.minimum > 1:
            yield role.name, gang


def _memberships(
    resolved: ResolvedJob, gang_roles: Sequence[Role], phase: Phase, grants: Mapping[str, Grant]
) -> Iterator[tuple[str, Membership]]:
    """Yield each role with its gang. Roles that start after the same roles are one gang, as is an admitted job."""
    base = Membership(kind=resolved.id.kind, name=resolved.id.title, obstacle=_obstacle(resolved, phase))
    if resolved.job.outcome or resolved.source.terminating:
        # Its pods may now go one by one.
        yield WHOLE, base
        return
    gangs: dict[tuple[str, ...], list[Role]] = {(): []}
    for role in gang_roles:
        gangs.setdefault(() if resolved.terms.queue else role.after, []).append(role)
    for after, roles in gangs.items():
        minimum, by_role = _minimums(resolved, roles, grants)
        # One role needs no pod set of its own, and a workload of single pods is cheaper without any.
        has_sets = len(roles) > 1 or all(role.later for role in roles)
        gang = replace(
            base,
            name=f"{base.name}-after-{'-'.join(after)}" if after else base.name,
            minimum=minimum,
            pod_sets=tuple(PodSet(*each) for each in by_role.items()) if has_sets else (),
            admission="Granted" if grants else "",
        )
        if not after:
            yield WHOLE, gang
        yield from ((role.name, replace(gang, pod_set=role.name) if has_sets else gang) for role in roles)


def _minimums(resolved: ResolvedJob, roles: Sequence[Role], grants: Mapping[str, Grant]) -> tuple[int, dict[str, int]]:
    """Return how many pods of these roles must start together: in all, and by role."""
    by_role = {role.name: min(role.minimum, role.left) for role in roles}
    overall = (resolved.job.minimum if resolved.terms.minimum is None else resolved.terms.minimum) or 0
    if roles:
        overall = min(overall, sum(role.left for role in roles))
    if grants:
        # An admitted job has capacity held for the pods that come later, so its first pods need not wait for them.
        early = [role for role in roles if role.name in grants and not (role.later or role.after)]
        counts = {role.name: min(role.left, grants[role.name].count) for role in early}
        by_role = {name: min(minimum, counts.get(name, 0)) for name, minimum in by_role.items()}
        overall = min(overall, sum(counts.values()))
    return max(overall, sum(by_role.values()), 1), by_role


def _why_stopped(resolved: ResolvedJob) -> Cause | None:
    if (ended := resolved.source.annotations.get(ENDED)) and not resolved.terms.cancel:
        return Cause(Ground.TIME_LIMIT.value, ended)
    if resolved.job.suspended and not resolved.terms.queue:
        return Cause(SUSPENDED, f"{resolved.id.full_title} is suspended")
    return None if resolved.terms.queue else resolved.terms.prerequisite


def _obstacle(resolved: ResolvedJob, phase: Phase) -> Cause | None:
    """Say why the pods of the job's own gang must wait, if they must."""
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
