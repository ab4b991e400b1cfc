"""Says why a job waits for others, and finds the cycles among them."""

from collections.abc import Iterator
from typing import Any

from moorage.core.api import DEPENDENCY, DEPENDENCY_NEVER_SATISFIED, Cause, Lookup, Object
from moorage.plugins.dependencies.progress import AFTER, ALL, Progress, Unmet, noted
from moorage.plugins.dependencies.syntax import parse
from moorage.plugins.dependencies.verdicts import Verdict, find, judge, outcome, outcome_for, title

# The search for a cycle follows at most so many terms, since each of their jobs is then watched for this one.
_MOST_STEPS = 50
_VERBS = {"succeeded": "succeed", "failed": "fail", "ended": "end", "started": "start", "inactive": "end"}


def why_never(progress: Progress) -> Cause:
    """Give the cause for a job or an element whose verdict is NEVER."""
    every = [unmet for terms in progress.alternatives for unmet in terms]
    lost = [each for each in every if each.verdict is Verdict.NEVER and each.elements is None]
    term, job, _, elements = first = (lost or [each for each in every if each.elements is not None])[0]
    assert job is not None
    ending = outcome_for(term, job) if elements is None else "failed" if term.condition == "succeeded" else "succeeded"
    return Cause(DEPENDENCY_NEVER_SATISFIED, f"it waits for {_awaited(first)}, and that has {ending}")


def why_waiting(source: Object[Any], progress: Progress, lookup: Lookup) -> Cause:
    """Give the cause for a job or an element whose verdict is WAITS."""
    every = [unmet for terms in progress.alternatives for unmet in terms]
    awaited = [each for each in every if each.verdict is Verdict.WAITS] or every
    # In every cycle some job waits for one that is no older, so only such a job need search.
    may_cycle = any(job and (job.created, job.name) >= (source.created, source.name) for _, job, _, _ in awaited)
    if may_cycle and len(progress.alternatives) == 1 and (cycle := _cycle(source, lookup)):
        return Cause(DEPENDENCY_NEVER_SATISFIED, f"its dependencies form a cycle: {' waits for '.join(cycle)}")
    first = min(awaited, key=lambda each: each.job is not None)
    joint = "and" if len(progress.alternatives) == 1 else "or"
    more = f", {joint} for {len(awaited) - 1} other job(s)" if len(awaited) > 1 else ""
    if first.job is None:
        name = "/".join(filter(None, (first.term.kind, first.term.name)))
        return Cause(DEPENDENCY, f"it waits for {name}{more}, and namespace {source.namespace} has no job {name}")
    return Cause(DEPENDENCY, f"it waits for {_awaited(first)}{more}")


def _awaited(unmet: Unmet) -> str:
    term, job = unmet.term, unmet.job
    assert job is not None
    part = "its counterpart in " if term.pairs else "" if term.element is None else f"element {term.element} of "
    return f"{part}{title(job)} to {_VERBS[term.condition]}"


def _cycle(source: Object[Any], lookup: Lookup) -> list[str]:
    """Name the jobs of a cycle that this one is in or waits behind, by a depth-first search."""
    path, seen, stack = [title(source)], {title(source)}, [_required(source, lookup)]
    steps = 0
    while stack and steps < _MOST_STEPS:
        if (job := next(stack[-1], None)) is None:
            del stack[-1], path[-1]
            continue
        steps += 1
        if (name := title(job)) in path:
            return [*path, name]
        if name not in seen:
            seen.add(name)
            path.append(name)
            stack.append(_required(job, lookup))
    return []


def _required(job: Object[Any], lookup: Lookup) -> Iterator[Object[Any]]:
    """Yield the jobs that it cannot start without."""
    met = noted(job)
    try:
        alternatives = () if outcome(job) or ALL in met else parse(job.annotations.get(AFTER, ""))
        terms = alternatives[0][:_MOST_STEPS] if len(alternatives) == 1 else ()
        for term in (term for term in terms if term.text not in met and not term.pairs):
            if (found := find(term, job.namespace, lookup)) and judge(term, found) is not Verdict.MET:
                yield found
    except ValueError:
        # That job's own message says so.
        return
