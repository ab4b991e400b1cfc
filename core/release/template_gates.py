"""Scheduling gates that stand in jobs' pod templates, and so come back with each new pod.

A suspended job's templates lose them. A running job's cannot change, so somebody must lift them until it ends.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.fold.jobs.building import resolve_job
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.jobs import JobKind
from moorage.core.model.job import RELEASED
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import Object
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.release.plan import ReleaseStep, mark_released
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobId, ResolvedJob


class GatedJob(NamedTuple):
    """An unfinished job whose templates have these gates, which its admission would lift."""

    kind: JobKind
    source: Object[Any]
    gates: frozenset[str]
    suspended: bool


def gates_in_templates(kind: JobKind, job: Manifest) -> frozenset[str]:
    """Name the gates in the job's templates. A job that cannot be read has none."""
    with suppress(FieldError, TypeError, KeyError):
        lists = (get_path(role.template, ("spec", "schedulingGates")) or () for role in read_job(kind, job).roles)
        return frozenset(gate["name"] for gates in lists for gate in gates)
    return frozenset()


def gated_jobs(state: ClusterState, policy: Policy, gates_by_job: Mapping[JobId, frozenset[str]]) -> Iterator[GatedJob]:
    for job, gates in sorted(gates_by_job.items()):
        resolved = _resolved(job, state, policy) if job.kind in policy.jobs_by_name else None
        if resolved is None or resolved.job.outcome or resolved.source.terminating:
            continue
        if isinstance(resolved.kind, JobKind) and resolved.kind.suspend and (ours := gates & resolved.terms.gates):
            yield GatedJob(resolved.kind, resolved.source, ours, resolved.job.suspended)


def _resolved(job: JobId, state: ClusterState, policy: Policy) -> ResolvedJob | None:
    """Return the job or, if it only has the pods of a parent of the same name, that one."""
    kind = policy.jobs_by_name[job.kind]
    parents = (each for each in policy.job_kinds.values() if isinstance(kind, JobKind) and each.child_kind == kind.kind)
    candidates = (job, *(job._replace(kind=each.name) for each in parents))
    return next(filter(None, (resolve_job(each, (), state, policy) for each in candidates)), None)


def plan_template_gates(jobs: Collection[GatedJob]) -> Iterator[ReleaseStep]:
    """Take the gates out of the suspended jobs, and mark the others as released, by which they are followed."""
    for job in jobs:
        if job.suspended:
            action = f"take the gate {' and '.join(sorted(job.gates))} out of its templates"
            yield ReleaseStep(job.kind.kind, job.source, action, partial(_remove_gates, kind=job.kind, gates=job.gates))
        elif RELEASED not in job.source.annotations and not (job.source.job and job.source.job.edited):
            yield ReleaseStep(job.kind.kind, job.source, f"add {RELEASED}", mark_released)


def _remove_gates(job: dict[str, Any], kind: JobKind, gates: Collection[str]) -> Changed | None:
    if not get_path(job, kind.suspend) or gates_in_templates(kind, job).isdisjoint(gates):
        return None
    if kind.reset_status_field and get_path(job, kind.reset_status_field):
        set_path(job, kind.reset_status_field, None)
        return Changed.STATUS
    for path in [(*role.path, "schedulingGates") for role in read_job(kind, job).roles if role.path]:
        set_path(job, path, [each for each in get_path(job, path) or () if each["name"] not in gates] or None)
    return Changed.OBJECT
