"""Volcano's own Job. In a cluster its controller makes a PodGroup, which then counts instead."""

from dataclasses import replace

from moorage.core.api import JobKind, JobSpec, Kind, Manifest, Path, RoleSpec, get_path
from moorage.integrations.jobs.reading import count, items, outcome, role, text
from moorage.integrations.volcano.keys import HIGHEST_TIER, QUEUE_ANNOTATION, SCHEDULER, TASK, TOPOLOGY_MODE


def _read(job: Manifest) -> JobSpec:
    roles = [_task(job, path) for path in items(job, ("spec", "tasks"))]
    phase = text(job, ("status", "state", "phase"))
    minimum = count(job, ("spec", "minAvailable"), 0)
    if 0 < minimum < sum(each.minimum or 0 for each in roles):
        # As in a PodGroup, the tasks' minimums then do not count.
        roles = [replace(each, minimum=0) for each in roles]
    return JobSpec(
        roles=roles,
        minimum=minimum or None,
        priority_class=text(job, ("spec", "priorityClassName")),
        outcome=outcome({"Failed" if phase == "Terminated" else phase}, "Completed"),
        ready=phase == "Running",
    )


def _task(job: Manifest, path: Path) -> RoleSpec:
    """Read a task, with its template as Volcano's controller completes it."""
    name, replicas = text(job, (*path, "name")) or f"default{path[-1]}", count(job, (*path, "replicas"), 0)
    own = role(job, name, (*path, "template")).template
    metadata = own.get("metadata") or {}
    annotations = {**(metadata.get("annotations") or {}), QUEUE_ANNOTATION: text(job, ("spec", "queue"))}
    if isinstance(asked := get_path(job, ("spec", "networkTopology")), dict):
        annotations |= {
            TOPOLOGY_MODE: str(asked.get("mode", "hard")),
            HIGHEST_TIER: str(asked.get("highestTierAllowed", "")),
        }
    scheduler = own["spec"].get("schedulerName") or text(job, ("spec", "schedulerName")) or SCHEDULER
    # Without a minimum of its own it needs all its replicas, unless the job as a whole needs fewer.
    partitions, size = (count(job, (*path, "partitionPolicy", key), 0) for key in ("minPartitions", "partitionSize"))
    usual = 0 if count(job, ("spec", "minAvailable"), 0) else partitions * size or replicas
    least = count(job, (*path, "minAvailable"), usual)
    return RoleSpec(
        name=name,
        template={
            "metadata": metadata | {"annotations": annotations},
            "spec": own["spec"] | {"schedulerName": scheduler},
        },
        labels={TASK: name},
        count=replicas,
        minimum=least,
        later=bool(get_path(job, (*path, "dependsOn", "name"))),
    )


KIND = JobKind(
    Kind("batch.volcano.sh/v1alpha1", "Job", "jobs", optional=True),
    _read,
    label="volcano.sh/job-name",
    title="VolcanoJob",
)
