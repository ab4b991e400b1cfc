"""Elastic jobs: which roles may grow while their job runs, and how its Workload follows their size.

Kueue replaces the Workload with a new *slice* each time that the job grows. Here the one Workload is edited.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from moorage.core.api import AdmissionStatus, Job, JobInfo, Lookup, Manifest, Object
from moorage.integrations.jobs.ray import GROUP as RAY_GROUP
from moorage.integrations.kueue.foreign import finished_condition, prebuilt_for
from moorage.integrations.kueue.keys import ELASTIC, MIN_PARALLELISM, PREBUILT, is_elastic
from moorage.integrations.kueue.objects import WORKLOAD, Workload
from moorage.integrations.kueue.topology import PREFERRED, REQUIRED

SCALE_UP_PENDING = "ScaleUpPending"

_KINDS = ("Job.batch", "RayCluster.ray.io", "RayJob.ray.io")


def elastic_roles(source: Object[Any], job: Job) -> tuple[str, ...]:
    """Name the roles that may grow. Raise ValueError if the job asks for that and cannot have it."""
    if source.annotations.get(ELASTIC, "false") == "false":
        return ()
    if not is_elastic(source):
        raise ValueError(f'{ELASTIC} must be "true" or "false", and is {source.annotations[ELASTIC][:64]!r}')
    if source.kind not in _KINDS:
        raise ValueError(f"{ELASTIC} is only for a Job, a RayCluster or a RayJob")
    if MIN_PARALLELISM in source.annotations or prebuilt_for(source):
        raise ValueError(f"{ELASTIC} cannot go with {PREBUILT if prebuilt_for(source) else MIN_PARALLELISM}")
    names = _scalable_roles(source, job)
    # A role's domain goes into its template's node selector, so it is chosen at the start and binds all later pods.
    for role in (role for role in job.roles if role.name in names):
        if PREFERRED in role.template.annotations:
            raise ValueError(f"{ELASTIC} cannot go with {PREFERRED}")
        if REQUIRED in role.template.annotations and job.suspended and not role.count:
            raise ValueError(f"{role.name} must start with at least one pod, to be given the domain of {REQUIRED}")
    return names


def as_admitted(recorded: AdmissionStatus, source: Object[Any], workload: Object[Workload]) -> AdmissionStatus:
    """Make the grants elastic if the Workload says that they are. An edit of the job counts from its next admission."""
    if not (is_elastic(workload) and source.job and source.kind in _KINDS):
        return recorded
    roles = _scalable_roles(source, source.job)
    # A topology assignment of Kueue's has no places for further pods.
    grants = (replace(each, gate=ELASTIC, topology=None) if each.role in roles else each for each in recorded.grants)
    return replace(recorded, grants=tuple(grants))


def _scalable_roles(source: Object[Any], job: Job) -> tuple[str, ...]:
    """Of Ray's, only the workers. KubeRay copies the head's template for a clean-up that must not wait for a gate."""
    return tuple(role.name for role in job.roles if source.kind == _KINDS[0] or role.labels.keys() == {RAY_GROUP})


def slices_of(job: Object[Any], lookup: Lookup) -> list[Object[Workload]]:
    """List the Workloads that the job controls and that no other has replaced. The one that counts is the last."""

    def is_replaced(each: Object[Workload]) -> bool:
        finished = finished_condition(each.body.status) if each.body else None
        return each.terminating or bool(finished and finished.get("reason") == "WorkloadSliceReplaced")

    current = (each for each in lookup.controlled(WORKLOAD, job.uid) if not is_replaced(each))
    return sorted(current, key=lambda each: (bool(each.body and each.body.status.get("admission")), each.created))


def admitted_sizes(info: JobInfo) -> dict[str, int]:
    """Return the count that the pod set of each elastic role should have: the role's own, unless that lacks quota."""
    every = info.admission_status.grants if info.admission_status else ()
    grants = {grant.role: grant for grant in every if grant.gate}
    roles = ((role, grants[role.name].count) for role in info.job.roles if role.name in grants)
    return {role.name: role.count if role.left <= granted else granted for role, granted in roles}


def with_sizes(spec: Manifest, sizes: Mapping[str, int]) -> Manifest:
    pod_sets = [
        {**each, "count": sizes[each["name"]]} if each.get("name") in sizes else each for each in spec["podSets"]
    ]
    return {**spec, "podSets": pod_sets}
