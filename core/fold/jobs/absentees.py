"""Keeps the places of a group's missing pods, since their replacements are let through on its old admission."""

from msgspec.structs import replace

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.framework.jobs import PodJobKind
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.job import Role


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
