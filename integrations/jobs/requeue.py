"""Reads the annotation moorage.dev/requeue, which is "false" on a Job whose program must not run twice."""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import INVALID_WORKLOAD, Cause, Lookup, Object, Terms

_REQUEUE = "moorage.dev/requeue"


def translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    if _REQUEUE not in source.annotations:
        is_misplaced = source.job and any(_REQUEUE in role.template.annotations for role in source.job.roles)
        return _refused(terms, "it counts only on a Job, not on its pods") if is_misplaced else terms
    value = source.annotations[_REQUEUE].strip().lower()
    if value == "true":
        return terms
    if value == "false" and source.kind == "Job.batch":
        return replace(terms, requeue=False)
    problem = "it counts only on a Job" if value == "false" else f"{value[:64]!r} is neither true nor false"
    return _refused(terms, problem)


def _refused(terms: Terms, problem: str) -> Terms:
    return replace(terms, obstacle=terms.obstacle or Cause(INVALID_WORKLOAD, f"{_REQUEUE}: {problem}"))
