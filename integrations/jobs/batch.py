"""Job and CronJob, and JobSet, which is made of Jobs."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from moorage.core.api import (
    MOST_ROLES,
    Exclusive,
    Grant,
    Indexes,
    JobKind,
    JobSpec,
    Manifest,
    Path,
    RoleSpec,
    at_most,
    get_path,
)
from moorage.integrations.jobs.reading import child, conditions, count, field, items, kind, outcome, role, text

JOB_NAME, INDEX = "batch.kubernetes.io/job-name", "batch.kubernetes.io/job-completion-index"

JOB_SET = kind("jobset.x-k8s.io/v1alpha2", "JobSet")
_EXCLUSIVE, _BY_NODE_SELECTOR = (f"alpha.jobset.sigs.k8s.io/{name}" for name in ("exclusive-topology", "node-selector"))
# The exit codes of a container that SIGTERM or SIGKILL ends. Launchers such as torchrun turn SIGTERM into 1.
_CODES_OF_A_STOP = (143, 137, 1)
_MOST_EXCLUSIVE_JOBS = 256
_INDEX_RANGE = re.compile("([0-9]{1,10})(?:-([0-9]{1,10}))?")
_EQUAL_COMPLETIONS = "kueue.x-k8s.io/job-completions-equal-parallelism"


def _width(job: Manifest, spec: Path) -> tuple[int, int]:
    """Return how many pods a Job runs at once, and how many in all."""
    parallelism = count(job, (*spec, "parallelism"), 1)
    completions = count(job, (*spec, "completions"), parallelism)
    return min(parallelism, completions), completions


def _read_job(job: Manifest, spec: Path = ("spec",)) -> JobSpec:
    (width, runs), succeeded = _width(job, spec), count(job, ("status", "succeeded"), 0)
    uncounted = len(get_path(job, ("status", "uncountedTerminatedPods", "succeeded")) or ())
    indexed = text(job, (*spec, "completionMode")) == "Indexed"
    failed = _ranges(text(job, ("status", "failedIndexes")))
    left = runs - succeeded - sum(end - first for first, end in failed)
    main = role(
        job,
        "main",
        (*spec, "template"),
        count=width,
        left=left,
        minimum=0,
        runs=runs,
        index_label=INDEX if indexed else "",
    )
    running = count(job, ("status", "ready"), 0) + uncounted
    completed = _ranges(text(job, ("status", "completedIndexes")))
    indexes = Indexes(label=INDEX, count=runs, succeeded=completed, failed=failed, all_started=running >= left)
    fixed = _has_equal_completions(job) and not indexed
    objection = f"{_EQUAL_COMPLETIONS} needs an Indexed Job, since no other's completions may change" if fixed else ""
    return JobSpec(
        roles=[main],
        minimum=1,
        outcome=outcome(conditions(job), "Complete"),
        ready=running + succeeded >= width,
        indexes=indexes if indexed else None,
        objection=objection,
        preemptible=not _fails_when_stopped(job, spec),
        needs_disruption_target=bool(get_path(job, (*spec, "podFailurePolicy"))),
    )


def _ranges(listed: str) -> tuple[tuple[int, int], ...]:
    """Read a list of indexes such as 1,3-5."""
    return tuple((int(first), int(last or first) + 1) for first, last in _INDEX_RANGE.findall(listed))


def _fails_when_stopped(job: Manifest, spec: Path) -> bool:
    """Say whether a Job's podFailurePolicy fails it for a pod that is told to stop.

    The controller applies that policy to every failed pod, even to one that it deleted itself for a suspend.
    """
    rules = list(items(job, (*spec, "podFailurePolicy", "rules")))
    for code in _CODES_OF_A_STOP:
        for rule in (rule for rule in rules if _matches_a_stop(job, rule, code)):
            if text(job, (*rule, "action")) == "FailJob":
                return True
            # A rule for one container says nothing of how the others end.
            if not text(job, (*rule, "onExitCodes", "containerName")):
                break
    return False


def _matches_a_stop(job: Manifest, rule: Path, code: int) -> bool:
    if operator := text(job, (*rule, "onExitCodes", "operator")):
        return (code in field(job, (*rule, "onExitCodes", "values"), list[int], list[int]())) == (operator == "In")
    return any(
        text(job, (*each, "type")) == "DisruptionTarget" and text(job, (*each, "status")) in ("", "True")
        for each in items(job, (*rule, "onPodConditions"))
    )


def _has_equal_completions(job: Manifest) -> bool:
    return text(job, ("metadata", "annotations", _EQUAL_COMPLETIONS)).lower() == "true"


def _shrink(job: Manifest, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    for grant in (grant for grant in grants if not grant.gate and grant.count < _width(job, ("spec",))[0]):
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
        exclusive = _exclusive(job, path, replicas) if width > 1 else None
        waits = any(roles[other].after == after and roles[other].count for other in (roles if in_order else awaited))
        roles[name] = role(
            job,
            name,
            (*path, "template", "spec", "template"),
            labels={"jobset.sigs.k8s.io/replicatedjob-name": name},
            count=replicas * width,
            left=(replicas - done) * width,
            runs=replicas * runs,
            # With an exclusive domain, a Job's other pods are refused until its first has a node.
            later=waits or exclusive is not None,
            exclusive=exclusive,
            after=after,
        )
        unfinished |= {name} if done < replicas else set()
        unready |= {name} if count(job, (*status, "ready"), 0) + done < replicas else set()
    ready = not any(unfinished.isdisjoint(roles[name].after) for name in unready)
    return JobSpec(
        roles=list(roles.values()),
        outcome=outcome(conditions(job), "Completed"),
        ready=ready,
        preemptible=not any(_fails_when_stopped(job, (*path, "template", "spec")) for path in paths),
        needs_disruption_target=any(get_path(job, (*path, "template", "spec", "podFailurePolicy")) for path in paths),
    )


def _exclusive(job: Manifest, path: Path, replicas: int) -> Exclusive | None:
    """Describe how each of a replicated job's Jobs gets a domain to itself, if JobSet's pod webhook sees to that."""
    for annotations in ((*path, "template", "metadata", "annotations"), ("metadata", "annotations")):
        if key := text(job, (*annotations, _EXCLUSIVE)):
            if not replicas or get_path(job, (*annotations, _BY_NODE_SELECTOR)) is not None:
                return None
            at_most(_MOST_EXCLUSIVE_JOBS, replicas, "Jobs with exclusive domains")
            namespace, name = (text(job, ("metadata", each)) for each in ("namespace", "name"))
            jobs = (f"{namespace}/{name}-{text(job, (*path, 'name'))}-{index}" for index in range(replicas))
            # That is the label's value as JobSet computes it.
            keys = tuple(hashlib.sha1(each.encode(), usedforsecurity=False).hexdigest() for each in jobs)
            return Exclusive(topology_key=key, label="jobset.sigs.k8s.io/job-key", groups=keys)
    return None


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
        reset_status_field=("status", "startTime"),
        adjust=_shrink,
        pod_finalizer="batch.kubernetes.io/job-tracking",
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
