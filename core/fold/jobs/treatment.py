"""What a job makes of its pods: their gangs and minimums, their queue, and what holds them back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import AdmissionStatus, Grant, Ground
from moorage.core.model.job import ENDED, Role
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.terms import ResourceTransformations
from moorage.core.model.workload import WHOLE, Membership, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, NOT_ADMITTED, SUSPENDED

# Each is a member, so this bounds what one manifest can cost.
MOST_EXPECTED = 20_000
# The usual grace period, for a stopped job's pods until the API server says theirs.
_GRACE_SECONDS = 30.0


class PodOverrides(NamedTuple):
    """All of a job that its real pods' members depend on."""

    # By role, and under WHOLE for a pod that has none.
    memberships: Mapping[str, Membership]
    priority: int | None
    queue: str
    grants: Mapping[str, Grant]
    exchange: ResourceTransformations
    # When its pods should have gone, if it is being stopped.
    leaves: float | None
    # Its eldest pod's, unless it needs admission; and whether its roles have ceased to be a gang.
    reading: Reading | None
    dissolved: bool
    # Why none of its pods may start, whatever gang they are in; and whether it has finished, and so evicts nobody.
    stopped: Cause | None
    finished: bool
    # By role, the gang that its pods join in place of the job's own: one that their labels or a dialect name.
    gangs: Mapping[str, Membership]
    # As the job has them; and the roles whose pods it cannot lose.
    start_only: bool
    preemptible: bool
    irreplaceable: frozenset[str]
    fewest: Mapping[str, int | None]

    def guarded(self, role: str, membership: Membership) -> Membership:
        """Add what keeps an eviction or a gang release from failing the job, whatever gang the pod is in."""
        if self.preemptible and not (self.start_only or role in self.irreplaceable):
            return membership
        return replace(
            membership,
            start_only=self.start_only,
            preemptible=membership.preemptible and self.preemptible,
            replaceable=role not in self.irreplaceable,
            fewest=self.fewest.get(role) if membership.pod_set == role else None,
        )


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
