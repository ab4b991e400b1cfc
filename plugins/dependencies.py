"""Keeps a job waiting for other jobs, by its annotation moorage.dev/after, or for a time, by moorage.dev/not-before.

A term that has been met is noted in another annotation, so that it stays met when the other job is deleted.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core.api import (
    DEPENDENCY,
    DEPENDENCY_NEVER_SATISFIED,
    INVALID_WORKLOAD,
    POD,
    About,
    Annotator,
    Cause,
    Lookup,
    Membership,
    Object,
    Pod,
    Terms,
    Translator,
    hookimpl,
)
from moorage.plugins.keys import key_annotator

_AFTER, _MET, _ENDED = "moorage.dev/after", "moorage.dev/after-met", "moorage.dev/ended"
_MOST_TERMS = 1000
# The search for a cycle follows at most so many terms, since each of their jobs is then watched for this one.
_MOST_STEPS = 50
# Noted in place of the terms once the job has started.
_ALL = "*"
_TERM = re.compile(
    r"(?:(succeeded|failed|ended|started):)?(?:([A-Za-z][A-Za-z0-9]{0,62})/)?([a-z0-9][-a-z0-9.]{0,252})"
)
_VERBS = {"succeeded": "succeed", "failed": "fail", "ended": "end", "started": "start"}


class _Term(NamedTuple):
    """One job to wait for. `kind` is empty where only its name was given."""

    text: str
    condition: str
    kind: str
    name: str


@hookimpl
def moorage_about() -> About:
    return About(rank=48)


@hookimpl
def moorage_translators() -> list[Translator]:
    return [Translator(_translate)]


@hookimpl
def moorage_annotators() -> list[Annotator]:
    return [key_annotator("not-before", _with_start), Annotator(_refuse_without_a_job)]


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
    if _AFTER not in pod.annotations or has_job:
        return membership
    cause = Cause(INVALID_WORKLOAD, f"{_AFTER} counts only on a job, and pod {pod.name} has none")
    return replace(membership, obstacle=membership.obstacle or cause)


@lru_cache(maxsize=256)
def _parse(text: str) -> tuple[_Term, ...]:
    if "," in text and "|" in text:
        raise ValueError("join its terms with commas, for all of them, or with |, for any one, but not with both")
    words = [word.strip() for word in re.split("[,|]", text, maxsplit=_MOST_TERMS) if word.strip()]
    if len(words) > _MOST_TERMS:
        raise ValueError(f"it may name {_MOST_TERMS:,} jobs")
    terms = []
    for word in words:
        if not (match := _TERM.fullmatch(word)):
            raise ValueError(f"{word[:64]!r} is not a job, such as prepare, Job/prepare or ended:prepare")
        terms.append(_Term(word, match[1] or "succeeded", match[2] or "", match[3]))
    return tuple(terms)


def _noted(job: Object[Any]) -> list[str]:
    """List the terms that are noted as met. The note begins with the job's uid, so a copy of the job has none."""
    uid, _, terms = job.annotations.get(_MET, "").partition(" ")
    return terms.split(",") if uid == job.uid and terms else []


def _is_running(job: Object[Any]) -> bool:
    return bool(job.job and job.job.ready and not job.job.suspended and any(role.left for role in job.job.roles))


def _unmet(job: Object[Any]) -> list[_Term]:
    """List the terms that the job still waits for, as far as its annotations say."""
    text, met = job.annotations.get(_AFTER, ""), set(_noted(job))
    terms = () if _ALL in met else _parse(text)
    unmet = [term for term in terms if term.text not in met]
    return [] if "|" in text and len(unmet) < len(terms) else unmet


def _find(term: _Term, namespace: str, lookup: Lookup) -> Object[Any] | None:
    found = lookup.jobs(term.name, namespace, term.kind)
    # A TrainJob's JobSet has its name, say.
    uids = {each.uid for each in found}
    found = [each for each in found if not (each.controller and each.controller.uid in uids)]
    if len(found) > 1:
        raise ValueError(f"{term.name} could be {' or '.join(map(_title, found))}")
    return found[0] if found else None


def _title(job: Object[Any]) -> str:
    return f"{job.kind.partition('.')[0]}/{job.name}"


def _outcome(job: Object[Any]) -> str:
    """A kind that has no deadline is suspended for good at its time limit, and so never says that it has failed."""
    if job.job is None:
        return ""
    return job.job.outcome.lower() or ("failed" if _ENDED in job.annotations and job.job.suspended else "")


def _is_met(term: _Term, job: Object[Any]) -> bool:
    outcome = _outcome(job)
    if job.job and job.job.presumed:
        return True
    if term.condition == "started":
        return bool(outcome) or _is_running(job)
    return bool(outcome) and term.condition in (outcome, "ended")


def _is_misplaced(source: Object[Any]) -> bool:
    if _AFTER in source.annotations:
        return source.kind == POD.id
    return bool(source.job and any(_AFTER in role.template.annotations for role in source.job.roles))


def _translate(source: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    if _is_misplaced(source):
        return replace(terms, prerequisite=Cause(INVALID_WORKLOAD, f"{_AFTER} counts only on a job, not on its pods"))
    if _AFTER not in source.annotations or (source.job and source.job.outcome):
        return terms
    if _is_running(source):
        # From now on an edit must not hold back the replacement of a lost pod, which would stop the whole gang.
        return replace(terms, notes={**terms.notes, _MET: f"{source.uid} {_ALL}"})
    try:
        others = {term: _find(term, source.namespace, lookup) for term in _unmet(source)}
    except ValueError as error:
        return replace(terms, prerequisite=Cause(INVALID_WORKLOAD, f"{_AFTER}: {error}"))
    met = [term.text for term, job in others.items() if job and _is_met(term, job)]
    noted = ",".join((*_noted(source), *met))
    needs_one = "|" in source.annotations[_AFTER]
    awaited = {} if needs_one and met else {term: job for term, job in others.items() if term.text not in met}
    return replace(
        terms,
        notes={**terms.notes, _MET: f"{source.uid} {noted}"} if noted else terms.notes,
        prerequisite=_why(source, awaited, lookup, needs_one=needs_one) if awaited else terms.prerequisite,
    )


def _why(source: Object[Any], awaited: dict[_Term, Object[Any] | None], lookup: Lookup, *, needs_one: bool) -> Cause:
    lost = {term: job for term, job in awaited.items() if job and _outcome(job)}
    if lost and (not needs_one or len(lost) == len(awaited)):
        term, job = next(iter(lost.items()))
        message = f"it waits for {_title(job)} to {_VERBS[term.condition]}, and that has {_outcome(job)}"
        return Cause(DEPENDENCY_NEVER_SATISFIED, message)
    # In every cycle some job waits for one that is no older, so only such a job need search.
    may_cycle = any(job and (job.created, job.name) >= (source.created, source.name) for job in awaited.values())
    if may_cycle and not needs_one and (cycle := _cycle(source, lookup)):
        return Cause(DEPENDENCY_NEVER_SATISFIED, f"its dependencies form a cycle: {' waits for '.join(cycle)}")
    term, found = min(
        ((term, job) for term, job in awaited.items() if term not in lost), key=lambda each: bool(each[1])
    )
    others = len(awaited) - len(lost) - 1
    more = f", {'or' if needs_one else 'and'} for {others} other job(s)" if others else ""
    if found is None:
        name = "/".join(filter(None, (term.kind, term.name)))
        return Cause(DEPENDENCY, f"it waits for {name}{more}, and namespace {source.namespace} has no job {name}")
    return Cause(DEPENDENCY, f"it waits for {_title(found)} to {_VERBS[term.condition]}{more}")


def _cycle(source: Object[Any], lookup: Lookup) -> list[str]:
    """Name the jobs of a cycle that this one is in or waits behind, by a depth-first search."""
    path, seen, stack = [_title(source)], {_title(source)}, [_required(source, lookup)]
    steps = 0
    while stack and steps < _MOST_STEPS:
        if (job := next(stack[-1], None)) is None:
            del stack[-1], path[-1]
            continue
        steps += 1
        if (title := _title(job)) in path:
            return [*path, title]
        if title not in seen:
            seen.add(title)
            path.append(title)
            stack.append(_required(job, lookup))
    return []


def _required(job: Object[Any], lookup: Lookup) -> Iterator[Object[Any]]:
    """Yield the jobs that it cannot start without."""
    try:
        is_free = "|" in job.annotations.get(_AFTER, "") or _outcome(job)
        for term in () if is_free else islice(_unmet(job), _MOST_STEPS):
            if (found := _find(term, job.namespace, lookup)) and not _is_met(term, found):
                yield found
    except ValueError:
        # That job's own message says so.
        return
