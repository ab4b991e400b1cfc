"""Turns --dependency, --begin and --hold into the annotations by which Moorage keeps any job waiting."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from moorage.core.errors import MoorageError
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.request import Batch
from moorage.integrations.slurm.sbatch.start import begin_time

Manifest = dict[str, Any]
# Lists the namespace's Jobs that match a label selector.
FindJobs = Callable[[str], Iterable[Manifest]]

_CONDITIONS = {"after": "started", "afterok": "succeeded", "afternotok": "failed"}
_MOST_JOBS = 1000


def waiting_annotations(batch: Batch, now: datetime, find: FindJobs | None) -> dict[str, str]:
    """Without `find`, as when there is no cluster, every id is taken to be that of a job."""
    request, found = batch.request, {}
    if request.hold:
        found["moorage.dev/hold"] = "true"
    if (begin := begin_time(request.begin, now)) > now:
        found["moorage.dev/not-before"] = begin.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    if terms := _terms(batch, find):
        found["moorage.dev/after"] = ("|" if request.dependency.needs_one else ",").join(terms)
    return found


def _terms(batch: Batch, find: FindJobs | None) -> list[str]:
    dependency = batch.request.dependency
    ids = [job_id for _, job_id in dependency.terms]
    jobs = list(find(f"{keys.LAST_ID}>{min(ids) - 1}")) if ids and find else []
    known = [(kind, job_id) for kind, job_id in dependency.terms if not find or _is_known(kind, job_id, jobs)]
    # As in Slurm, a job that is not known has ended, which is enough for `?`.
    if dependency.needs_one and len(known) < len(ids):
        return []
    if dependency.singleton and find:
        known += [("afterany", _id(job)) for job in find(keys.JOB_ID) if _is_unfinished_namesake(job, batch)]
    terms = dict.fromkeys(f"{_CONDITIONS.get(kind, 'ended')}:Job/{keys.job_name(job_id)}" for kind, job_id in known)
    if len(terms) > _MOST_JOBS:
        raise MoorageError(f"--dependency: a job can wait for {_MOST_JOBS:,} others, and this needs {len(terms):,}")
    return list(terms)


def _id(job: Manifest) -> int:
    text = job["metadata"]["labels"].get(keys.JOB_ID, "")
    return int(text) if text.isdecimal() else 0


def _is_known(kind: str, job_id: int, jobs: list[Manifest]) -> bool:
    """Say whether the id is a job's, and refuse a term that could not be followed."""
    job = next((each for each in jobs if _id(each) <= job_id <= int(each["metadata"]["labels"][keys.LAST_ID])), None)
    problem = ""
    if job is None:
        if kind in ("afterok", "afternotok"):
            problem = "this namespace has no job with that id, so how it ended is not known"
    elif _id(job) != job_id:
        problem = f"that is an element of the array {_id(job)}, and a job can wait only for the whole array"
    elif kind == "after" and keys.ARRAY in job["metadata"].get("annotations", {}):
        problem = "a job cannot wait for an array to start; use afterany or afterok"
    if problem:
        raise MoorageError(f"--dependency={kind}:{job_id}: {problem}")
    return job is not None


def _is_unfinished_namesake(job: Manifest, batch: Batch) -> bool:
    said, conditions = job["metadata"].get("annotations", {}), job.get("status", {}).get("conditions") or ()
    if any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions):
        return False
    return (said.get(keys.JOB_NAME), said.get(keys.USER)) == (batch.request.name, batch.user)
