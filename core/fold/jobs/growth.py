"""Elastic jobs, which may shrink and grow while they run.

A role is elastic if its `Grant` has a `gate`, which holds back its pods beyond the grant. The pods that such roles lack
quota for are the job's *growth*: a job of its own in the state, which waits for admission like any other, in the same
queue and flavors. When that is admitted its grants are added to the job's, and it is gone.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.checks import checks_for
from moorage.core.model.job import Job, Role
from moorage.core.model.pod import Cause
from moorage.core.reasons import NOT_ADMITTED
from moorage.core.state.jobs import LIVE, JobPods, ResolvedJob


def status_after_resize(
    status: AdmissionStatus, resolved: ResolvedJob, job_pods: JobPods, time: float
) -> AdmissionStatus:
    """Give up the quota that the job no longer needs, and note since when it needs more.

    Others may take what is given up, so to have it back is to grow. Return the same object if nothing changes.
    """
    job = resolved.job
    # A job that has no roles has not shrunk: they are in a child that is missing for now.
    if not (status.holds_quota and (job.suspendable or resolved.is_placeholder) and job.roles) or job.outcome:
        return status
    roles, grants, shrunk = {role.name: role for role in job.roles}, list[Grant](), dict(status.shrunk)
    for grant in status.grants:
        role = roles.get(grant.role)
        grants.append(replace(grant, count=pods_covered(role, grant, job_pods) if role else 0) if grant.gate else grant)
        # A job may restart the pods that are done, and a placeholder has given them up.
        count = 0 if role is None else role.left if resolved.is_placeholder else role.count
        if not grant.gate and count < shrunk.get(grant.role, grant.count):
            shrunk[grant.role] = count
    since = time if status.outgrown is None else status.outgrown
    outgrown = since if _lacking(job, grants) else None
    if (tuple(grants), shrunk, outgrown) == (status.grants, status.shrunk, status.outgrown):
        return status
    return replace(status, grants=tuple(grants), shrunk=shrunk, outgrown=outgrown)


def pods_covered(role: Role, grant: Grant, job_pods: JobPods) -> int:
    """Return for how many pods a grant is still needed. An elastic role's count until its operator has deleted them."""
    return min(grant.count, max(role.left, job_pods.count(*LIVE, role=role.name)) if grant.gate else role.left)


def _lacking(job: Job, grants: Sequence[Grant]) -> list[tuple[Role, Grant]]:
    """List the elastic roles that need more pods than their grants cover."""
    elastic = {grant.role: grant for grant in grants if grant.gate}
    pairs = ((role, elastic[role.name]) for role in job.roles if role.name in elastic)
    return [(role, grant) for role, grant in pairs if role.left > grant.count]


def growth_of(resolved: ResolvedJob, status: AdmissionStatus | None) -> ResolvedJob | None:
    """Return the job's growth, if it has outgrown its admission."""
    job, terms = resolved.job, resolved.terms
    if not (status and status.holds_quota) or status.outgrown is None:
        return None
    if job.outcome or resolved.source.terminating or terms.halt or not (lacking := _lacking(job, status.grants)):
        return None
    roles = []
    for role, grant in lacking:
        pods = dict.fromkeys(("count", "left", "minimum"), role.left - grant.count)
        roles.append(replace(role, template=grant.confine(role.template), later=False, after=(), **pods))
    more = Job(roles=tuple(roles), suspendable=True, suspended=True, preemptible=job.preemptible)
    obstacle = terms.obstacle
    if checks := checks_for(terms.checks, status.grants):
        why = f"the admission check {checks[0].name} has passed only the pods that it has"
        obstacle = obstacle or Cause(NOT_ADMITTED, why)
    # Its pods are confined to the job's topology domains already, and the job's own deadlines cover them.
    terms = replace(terms, queue=status.queue, obstacle=obstacle, topology=None, readiness=None, recorded=None)
    return resolved._replace(
        id=resolved.id.of_growth,
        source=replace(resolved.source, job=more, created=status.outgrown),
        job=more,
        terms=terms,
        reads=frozenset(),
        adds_to={grant.role: grant for grant in status.grants},
    )


def status_after_growth(status: AdmissionStatus, more: Sequence[Grant]) -> AdmissionStatus:
    added = {grant.role: grant.count for grant in more}
    grants = tuple(replace(grant, count=grant.count + added.get(grant.role, 0)) for grant in status.grants)
    return replace(status, grants=grants, outgrown=None)
