"""Turns --dependency, --begin, --hold and --nice into the annotations by which Moorage keeps any job waiting."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any

from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import annotations, labels, status
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.elements import array_of, id_of, is_finished, position_with_id
from moorage.integrations.slurm.request import Awaited, Batch
from moorage.integrations.slurm.sbatch.start import begin_time

Manifest = dict[str, Any]
# Lists the namespace's objects of an API version and a kind that match a label selector.
Find = Callable[[str, str, str], Iterable[Manifest]]

# Slurm takes a job that it no longer knows to have ended, as `inactive` does.
_CONDITIONS = {"after": "started", "afterok": "succeeded", "aftercorr": "succeeded", "afternotok": "failed"}
_MOST_TERMS = _MOST_RUNS = 1000


def waiting_annotations(batch: Batch, now: datetime, find: Find | None, note: Callable[[str], None]) -> dict[str, str]:
    """Without `find`, as when there is no cluster, every id is taken to be that of a job like this one."""
    request, found = batch.request, {}
    after = _After(batch, now, find, note)
    if request.hold:
        found["moorage.dev/hold"] = "true"
    if request.nice:
        found["moorage.dev/nice"] = str(request.nice)
    if text := after.text():
        found["moorage.dev/after"] = text
        found |= {"moorage.dev/if-never-met": "cancel"} if request.dependency.kills else {}
    if (begin := max(begin_time(request.begin, now), after.begin)) > now:
        found["moorage.dev/not-before"] = begin.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    return found


class _After:
    """Writes the value of moorage.dev/after. `begin` then has the time that a delay after a running job ends."""

    def __init__(self, batch: Batch, now: datetime, find: Find | None, note: Callable[[str], None]) -> None:
        self._batch, self._find, self._note, self.begin = batch, find, note, now
        self._dependency = batch.request.dependency
        if len(self._dependency.terms) > _MOST_TERMS:
            raise _too_many(len(self._dependency.terms))
        lowest = min((each.job_id for each in self._dependency.terms), default=0)
        self._jobs = list(find("batch/v1", "Job", f"{keys.LAST_ID}>{lowest - 1}")) if lowest and find else []

    def text(self) -> str:
        # Each of Slurm's terms becomes some of ours, which must all be met. One that becomes none is met already.
        groups = [self._terms(each) for each in self._dependency.terms]
        if self._dependency.singleton and self._find:
            earlier = filter(self._is_unfinished_namesake, self._find("batch/v1", "Job", keys.JOB_ID))
            groups.append([f"inactive:Job/{keys.job_name(each)}" for each in sorted(map(id_of, earlier))])
        if (count := sum(map(len, groups))) > _MOST_TERMS:
            raise _too_many(count)
        if self._dependency.needs_one:
            return "|".join(dict.fromkeys(map(",".join, groups))) if all(groups) else ""
        return ",".join(dict.fromkeys(term for group in groups for term in group))

    def _terms(self, awaited: Awaited) -> list[str]:
        kind, job_id, index, minutes = awaited
        job = next((each for each in self._jobs if id_of(each) <= job_id <= int(labels(each)[keys.LAST_ID])), None)
        if job is None and self._find:
            if kind in ("afterok", "afternotok"):
                raise _refusal(awaited, "this namespace has no job with that id, so how it ended is not known")
            return []
        if job is None and index is not None:
            raise _refusal(awaited, "an element can be found only with a cluster")
        position = _position(awaited, job) if job else None
        if kind == "after" and position is not None:
            raise _refusal(awaited, "Kubernetes does not say which elements have started; name the whole array")
        name = keys.job_name(id_of(job) if job else job_id)
        if minutes and not self._dependency.needs_one and job and (start := self._start_of(job, name)):
            self.begin = max(self.begin, start + timedelta(minutes=minutes))
            return []
        elements = self._pairs(awaited, job) if kind == "aftercorr" else ""
        elements = elements or ("" if position is None else f"[{position}]")
        delay = f"+{minutes * 60}" if minutes else ""
        return [f"{_CONDITIONS.get(kind, 'inactive')}:Job/{name}{elements}{delay}"]

    def _start_of(self, job: Manifest, name: str) -> datetime | None:
        """Return when a job that is no array started, if it has."""
        pods = (
            self._find("v1", "Pod", f"batch.kubernetes.io/job-name={name}") if self._find and not array_of(job) else ()
        )
        starts = (status(pod).get("startTime") for pod in pods if status(pod).get("phase") != "Pending")
        return max(map(datetime.fromisoformat, filter(None, starts)), default=None)

    def _pairs(self, awaited: Awaited, job: Manifest | None) -> str:
        """Pair the elements that have the same index. Ours go by position, and Slurm's indexes may be any numbers."""
        own = self._batch.request.array
        if own is None or (theirs := array_of(job) if job else own) is None:
            return ""
        if self._dependency.kills:
            raise _refusal(awaited, "--kill-on-invalid-dep cannot cancel single elements")
        if own.throttle:
            self._note("aftercorr: an element whose counterpart has failed counts towards the %N until it is cancelled")
        if own.indexes == theirs.indexes:
            return "[each]"
        runs = _runs(own.indexes, theirs.indexes)
        if len(runs) > _MOST_RUNS:
            raise _refusal(awaited, "the arrays' indexes differ in too many places; give both the same --array")
        return f"[{' '.join(runs)}]" if runs else ""

    def _is_unfinished_namesake(self, job: Manifest) -> bool:
        said = annotations(job)
        is_namesake = (said.get(keys.JOB_NAME), said.get(keys.USER)) == (self._batch.request.name, self._batch.user)
        return is_namesake and not is_finished(job)


def _position(awaited: Awaited, job: Manifest) -> int | None:
    """Return the position of the element that is meant, or None for the whole job."""
    if awaited.array_index is None:
        size = int(labels(job)[keys.LAST_ID]) - id_of(job) + 1
        return position_with_id(job, awaited.job_id, size) if awaited.job_id > id_of(job) else None
    array = array_of(job) if awaited.job_id == id_of(job) else None
    if array is None or awaited.array_index not in array.indexes:
        raise _refusal(awaited, "that job has no such element")
    return bisect_left(array.indexes, awaited.array_index)


def _runs(own: Sequence[int], theirs: Sequence[int]) -> list[str]:
    """Write the positions that have equal indexes as OWN=THEIRS, or as FIRST-LAST=THEIRS where several follow on."""
    positions = {index: at for at, index in enumerate(theirs)}
    pairs = [(at, positions[index]) for at, index in enumerate(own) if index in positions]
    grouped = groupby(enumerate(pairs), lambda each: (each[1][0] - each[0], each[1][1] - each[0]))
    runs = ([pair for _, pair in run] for _, run in grouped)
    return [f"{run[0][0]}{f'-{run[-1][0]}' if run[1:] else ''}={run[0][1]}" for run in runs]


def _refusal(awaited: Awaited, problem: str) -> MoorageError:
    element = "" if awaited.array_index is None else f"_{awaited.array_index}"
    return MoorageError(f"--dependency={awaited.kind}:{awaited.job_id}{element}: {problem}")


def _too_many(count: int) -> MoorageError:
    return MoorageError(f"--dependency: a job can wait for {_MOST_TERMS:,} others, and this needs {count:,}")
