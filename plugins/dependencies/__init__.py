"""Keeps a job waiting for other jobs, by its annotation moorage.dev/after, or for a time, by moorage.dev/not-before."""

import math
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    DEPENDENCY_NEVER_SATISFIED,
    INVALID_WORKLOAD,
    POD,
    About,
    Annotator,
    Cause,
    ElementWaits,
    Lookup,
    Membership,
    Object,
    Pod,
    Terms,
    Translator,
    hookimpl,
)
from moorage.plugins.dependencies.causes import why_never, why_waiting
from moorage.plugins.dependencies.progress import AFTER, ALL, MET, Progress
from moorage.plugins.dependencies.verdicts import Verdict, array_of, is_array, is_running
from moorage.plugins.keys import key_annotator

_IF_NEVER, _CANCELLED, _REASON = "moorage.dev/if-never-met", "moorage.dev/cancelled", "moorage.dev/after-reason"


@hookimpl
def moorage_about() -> About:
    return About(rank=48)


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("not-before", _with_start), Annotator(_refuse_without_a_job, AFTER)]


def _with_start(membership: Membership, text: str) -> Membership:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        time = None
    if time is None or time.tzinfo is None:
        raise ValueError("expected a time with its zone, such as 2027-05-10T08:00:00Z")
    return replace(membership, not_before=time.timestamp())


def _refuse_without_a_job(pod: Pod, membership: Membership) -> Membership:
    has_job = pod.expected or membership.admission or (pod.owners and membership.kind != "pod")
    if AFTER not in pod.annotations or has_job:
        return membership
    cause = Cause(INVALID_WORKLOAD, f"{AFTER} counts only on a job, and pod {pod.name} has none")
    return replace(membership, obstacle=membership.obstacle or cause)


def _is_misplaced(source: Object[Any]) -> bool:
    if AFTER in source.annotations:
        return source.kind == POD.id
    return bool(source.job and any(AFTER in role.template.annotations for role in source.job.roles))


def _translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    if _is_misplaced(source):
        return replace(terms, prerequisite=Cause(INVALID_WORKLOAD, f"{AFTER} counts only on a job, not on its pods"))
    if AFTER not in source.annotations or (source.job and source.job.outcome):
        return terms
    # From its start on, an edit must not hold back the replacement of a lost pod, which would stop the whole gang.
    # The elements of an array are gangs of their own, and those that have yet to start may still have to wait.
    if is_running(source) and not is_array(source):
        return replace(terms, notes={**terms.notes, MET: f"{source.uid} {ALL}"})
    try:
        terms = _with_progress(source, terms, Progress(source, lookup), lookup)
    except ValueError as error:
        terms = replace(terms, prerequisite=Cause(INVALID_WORKLOAD, f"{AFTER}: {error}"))
    return _with_reason(source, terms) if terms.cancel or (source.job and source.job.suspended) else terms


def _with_reason(source: Object[Any], terms: Terms) -> Terms:
    """Note why a suspended or cancelled job does not run, since it has no pods whose condition could say so."""
    cause = terms.prerequisite or (terms.element_waits.of_all if terms.element_waits else None)
    if not (cause or _REASON in source.annotations):
        return terms
    return replace(terms, notes={**terms.notes, _REASON: cause.reason if cause else ""})


def _with_progress(source: Object[Any], terms: Terms, progress: Progress, lookup: Lookup) -> Terms:
    if (if_never := source.annotations.get(_IF_NEVER, "wait").strip()) not in ("wait", "cancel"):
        raise ValueError(f"{_IF_NEVER} must be wait or cancel, not {if_never[:64]!r}")
    if progress.note:
        terms = replace(terms, notes={**terms.notes, MET: progress.note})
    if if_never == "cancel" and (message := source.annotations.get(_CANCELLED)):
        return _cancelled(terms, message)
    if progress.begin < math.inf:
        return replace(terms, not_before=progress.begin or terms.not_before)
    verdicts = progress.verdicts
    waiting = why_waiting(source, progress, lookup) if Verdict.WAITS in verdicts else None
    never = why_never(progress) if Verdict.NEVER in verdicts else None
    if any(unmet.elements is not None for each in progress.alternatives for unmet in each):
        if not is_array(source) or if_never == "cancel":
            raise ValueError(f"its elements can wait one by one only with moorage.dev/element-size, and no {_IF_NEVER}")
        indexes, size = array_of(source)
        waits = ElementWaits(indexes.label, size, verdicts.tobytes(), (None, waiting, never))
        return replace(terms, element_waits=waits) if verdicts.any() else terms
    cause = never or waiting
    if if_never == "cancel" and cause and cause.reason == DEPENDENCY_NEVER_SATISFIED:
        return _cancelled(terms, f"cancelled, since {cause.message}")
    return replace(terms, prerequisite=cause)


def _cancelled(terms: Terms, message: str) -> Terms:
    cause = Cause(DEPENDENCY_NEVER_SATISFIED, message)
    return replace(terms, prerequisite=cause, cancel=message, notes={**terms.notes, _CANCELLED: message})
