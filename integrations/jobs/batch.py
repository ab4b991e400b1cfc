"""Job and CronJob, and JobSet, which is made of Jobs."""

from collections.abc import Iterator, Sequence
from typing import Any

from moorage.core.api import Grant, JobKind, JobSpec, Manifest, Path, RoleSpec, dig
from moorage.core.model.limits import MOST_ROLES, at_most
from moorage.integrations.jobs.reading import child, conditions, count, items, kind, outcome, role, text

JOB_NAME, INDEX = "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index"

JOB_SET = kind("jobset.x-k8s.io/v1alpha2", "JobSet")
_EQUAL_COMPLETIONS = "kueue.x-k8s.io/job-completions-equal-parallelism"


def _width(job: Manifest, spec: Path) -> tuple[int, int]:
    """Return how many pods a Job runs at once, and how many in all."""
    parallelism = count(job, (*spec, "parallelism"), 1)
    completions = count(job, (*spec, "completions"), parallelism)
    return min(parallelism, completions), completions


def _read_job(job: Manifest, spec: Path = ("spec",)) -> JobSpec:
    (width, runs), succeeded = _width(job, spec), count(job, ("status", "succeeded"), 0)
    uncounted = len(dig(job, ("status", "uncountedTerminatedPods", "succeeded")) or ())
    indexed = text(job, (*spec, "completionMode")) == "Indexed"
    main = role(
        job,
        "main",
        (*spec, "template"),
        count=width,
        left=runs - succeeded,
        minimum=0,
        runs=runs,
        index_label=INDEX if indexed else "",
    )
    ready = count(job, ("status", "ready"), 0) + succeeded + uncounted >= width
    fixed = _has_equal_completions(job) and not indexed
    objection = f"{_EQUAL_COMPLETIONS} needs an Indexed Job, since no other's completions may change" if fixed else ""
    return JobSpec(
        roles=[main], minimum=1, outcome=outcome(conditions(job), "Complete"), ready=ready, objection=objection
    )


def _has_equal_completions(job: Manifest) -> bool:
    return text(job, ("metadata", "annotations", _EQUAL_COMPLETIONS)).lower() == "true"


def _shrink(job: Manifest, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    for grant in (grant for grant in grants if grant.count < _width(job, ("spec",))[0]):
        yield ("spec", "parallelism"), grant.count
        if _has_equal_completions(job):
            yield ("spec", "completions"), grant.count


def _first_run(cron_job: Manifest, others: Sequence[Manifest]) -> Manifest:
    template = cron_job["spec"]["jobTemplate"]
    spec = template["spec"] | ({"suspend": True} if cron_job["spec"].get("suspend") else {})
    return child(cron_job, "batch/v1", "Job", spec, template.get("metadata"))


def _read_job_set(job: Manifest) -> JobSpec:
    statuses = {text(job, (*each, "name")): each for each in items(job, ("status", "replicatedJobsStatus"))}
    in_order = text(job, ("spec", "startupPolicy", "startupPolicyOrder")) == "InOrder"
    roles: dict[str, RoleSpec] = {}
    unready, unfinished = set(), set()
    paths = list(items(job, ("spec", "replicatedJobs")))
    # Following their dependencies is quadratic, so it cannot wait for the check of what was read.
    at_most(MOST_ROLES, len(paths), "roles")
    for path in paths:
        name, replicas = text(job, (*path, "name")), count(job, (*path, "replicas"), 1)
        (width, runs), status = _width(job, (*path, "template", "spec")), statuses.get(name, ("nowhere",))
        done = count(job, (*status, "succeeded"), 0)
        after, awaited = _prerequisites(job, path, roles)
        roles[name] = role(
            job,
            name,
            (*path, "template", "spec", "template"),
            labels={"jobset.sigs.k8s.io/replicatedjob-name": name},
            count=replicas * width,
            left=(replicas - done) * width,
            runs=replicas * runs,
            later=any(roles[other].after == after and roles[other].count for other in (roles if in_order else awaited)),
            after=after,
        )
        unfinished |= {name} if done < replicas else set()
        unready |= {name} if count(job, (*status, "ready"), 0) + done < replicas else set()
    ready = not any(unfinished.isdisjoint(roles[name].after) for name in unready)
    return JobSpec(roles=list(roles.values()), outcome=outcome(conditions(job), "Completed"), ready=ready)


def _prerequisites(job: Manifest, path: Path, earlier: dict[str, RoleSpec]) -> tuple[tuple[str, ...], list[str]]:
    """Name the roles that must have succeeded before this one starts, and those that must only be ready."""
    after, awaited = set[str](), list[str]()
    for each in items(job, (*path, "dependsOn")):
        if (name := text(job, (*each, "name"))) not in earlier:
            raise ValueError(f"spec.replicatedJobs[{path[-1]}].dependsOn: no earlier replicated job is named {name!r}")
        after.update(earlier[name].after)
        (after.add if text(job, (*each, "status")) == "Complete" else awaited.append)(name)
    return tuple(sorted(after)), awaited


JOBS = [
    JobKind(
        kind("batch/v1", "Job"),
        _read_job,
        label=JOB_NAME,
        suspend=("spec", "suspend"),
        deadline=("spec", "activeDeadlineSeconds"),
        latch=("status", "startTime"),
        adjust=_shrink,
    ),
    JobKind(
        kind("batch/v1", "CronJob"),
        lambda job: _read_job(job, ("spec", "jobTemplate", "spec")),
        apart=True,
        child=("spec", "jobTemplate"),
        spawn=_first_run,
    ),
]
SETS = [JobKind(JOB_SET, _read_job_set, label="jobset.sigs.k8s.io/jobset-name", suspend=("spec", "suspend"))]
