"""Reads the annotation moorage.dev/requeue, which is "false" on a Job whose program must not run twice."""

from typing import Any

from msgspec.structs import replace

from moorage.core.api import INVALID_WORKLOAD, Cause, Lookup, Object, Terms

_REQUEUE = "moorage.dev/requeue"


def translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    value = source.annotations.get(_REQUEUE, "true").strip().lower()
    if value == "true":
        return terms
    if value == "false" and source.kind == "Job.batch":
        return replace(terms, requeue=False)
    problem = "it counts only on a Job" if value == "false" else f"{value[:64]!r} is neither true nor false"
    return replace(terms, obstacle=terms.obstacle or Cause(INVALID_WORKLOAD, f"{_REQUEUE}: {problem}"))
