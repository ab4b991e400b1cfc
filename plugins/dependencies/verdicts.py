"""Judges one term of moorage.dev/after against the job that it names."""

import enum
from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.core.api import Indexes, Lookup, Object
from moorage.plugins.dependencies.syntax import Term

_ENDED, _ELEMENT_SIZE = "moorage.dev/ended", "moorage.dev/element-size"
_MOST_INDEXES = 100_000


class Verdict(enum.IntEnum):
    """Whether a term is met. Of terms that must all be met the highest counts, and of alternatives the lowest."""

    MET = 0
    WAITS = 1
    NEVER = 2


# One verdict for each element of the waiting job.
Verdicts = NDArray[np.uint8]


def find(term: Term, namespace: str, lookup: Lookup) -> Object[Any] | None:
    found = lookup.jobs(term.name, namespace, term.kind)
    # A TrainJob's JobSet has its name, say.
    uids = {each.uid for each in found}
    found = [each for each in found if not (each.controller and each.controller.uid in uids)]
    if len(found) > 1:
        raise ValueError(f"{term.name} could be {' or '.join(map(title, found))}")
    return found[0] if found else None


def title(job: Object[Any]) -> str:
    return f"{job.kind.partition('.')[0]}/{job.name}"


def outcome(job: Object[Any]) -> str:
    """Return succeeded, failed, or nothing while it has not ended.

    A kind that has no deadline is suspended for good at its time limit, and so never says that it has failed.
    """
    if job.job is None:
        return ""
    return job.job.outcome.lower() or ("failed" if _ENDED in job.annotations and job.job.suspended else "")


def is_running(job: Object[Any]) -> bool:
    return bool(job.job and job.job.ready and not job.job.suspended and any(role.left for role in job.job.roles))


def outcome_for(term: Term, job: Object[Any]) -> str:
    """Return the outcome of the job, or of the one element that the term names."""
    if term.element is None:
        return outcome(job)
    indexes, size = array_of(job)
    first, end = term.element * size, (term.element + 1) * size
    if end > indexes.count:
        raise ValueError(f"{title(job)} has no element {term.element}; they are numbered from 0")
    succeeded, failed = (_overlap(ranges, first, end) for ranges in (indexes.succeeded, indexes.failed))
    return "succeeded" if succeeded == size else "failed" if succeeded + failed == size else outcome(job)


def judge(term: Term, job: Object[Any] | None) -> Verdict:
    """Judge the term for the waiting job as a whole. Raise ValueError if it names an element that cannot exist."""
    if job is None:
        return Verdict.MET if term.condition == "inactive" else Verdict.WAITS
    if job.job and job.job.presumed:
        return Verdict.MET
    if term.condition == "started" and _has_started(job):
        return Verdict.MET
    return _of_outcome(term, outcome_for(term, job))


def judge_elements(term: Term, job: Object[Any], waiting: Object[Any]) -> Verdicts:
    """Judge the term for each element of the waiting job. One that has no counterpart goes by the whole other job."""
    (own, own_size), (theirs, size) = array_of(waiting), array_of(job)
    if max(own.count, theirs.count) > _MOST_INDEXES:
        raise ValueError(f"elements can be paired only between jobs of up to {_MOST_INDEXES:,} completions")
    whole, count = judge(term, job), theirs.count // size
    succeeded, failed = (
        _marked(ranges, count * size).reshape(count, size) for ranges in (theirs.succeeded, theirs.failed)
    )
    by_element = np.full(count, whole, np.uint8)
    by_element[(succeeded | failed).all(axis=1)] = _of_outcome(term, "failed")
    by_element[succeeded.all(axis=1)] = _of_outcome(term, "succeeded")
    verdicts = np.full(own.count // own_size, whole, np.uint8)
    for run in term.pairs:
        length = max(min(run.length, len(verdicts) - run.own, count - run.theirs), 0)
        verdicts[run.own : run.own + length] = by_element[run.theirs : run.theirs + length]
    return verdicts


def array_of(job: Object[Any]) -> tuple[Indexes, int]:
    """Return the job's indexes, and how many of them make one element."""
    if not (job.job and job.job.indexes):
        raise ValueError(f"{title(job)} has no elements, since it is not an Indexed Job")
    size = job.job.roles[0].template.annotations.get(_ELEMENT_SIZE, "")
    return job.job.indexes, max(int(size), 1) if size.isascii() and size.isdecimal() and len(size) < 10 else 1


def is_array(job: Object[Any]) -> bool:
    return bool(job.job and job.job.indexes and _ELEMENT_SIZE in job.job.roles[0].template.annotations)


def _of_outcome(term: Term, ending: str) -> Verdict:
    if not ending:
        return Verdict.WAITS
    return Verdict.NEVER if term.condition in ("succeeded", "failed") and term.condition != ending else Verdict.MET


def _has_started(job: Object[Any]) -> bool:
    """An array has started once all its elements have."""
    if job.job and job.job.indexes and is_array(job):
        return job.job.indexes.all_started
    return is_running(job)


def _overlap(ranges: tuple[tuple[int, int], ...], first: int, end: int) -> int:
    """Count the indexes from `first` to before `end` that are in the ranges."""
    near = ranges[max(bisect_left(ranges, (first, 0)) - 1, 0) : bisect_left(ranges, (end, 0))]
    return sum(max(min(stop, end) - max(start, first), 0) for start, stop in near)


def _marked(ranges: tuple[tuple[int, int], ...], count: int) -> NDArray[np.bool_]:
    marks = np.zeros(count, np.bool_)
    for first, end in ranges:
        marks[first:end] = True
    return marks
