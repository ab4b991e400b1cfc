"""What a job still waits for: its terms, less those that are noted as met in moorage.dev/after-met.

A term is noted so that it stays met when the other job is deleted. The note begins with the job's uid, so a copy of the
job has none. A term with a delay is noted with the time at which it was met, after an @.
"""

import math
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from moorage.core.api import Lookup, Object
from moorage.plugins.dependencies.syntax import Term, parse
from moorage.plugins.dependencies.verdicts import Verdict, Verdicts, find, judge, judge_elements

AFTER, MET = "moorage.dev/after", "moorage.dev/after-met"
# Noted in place of the terms once the job has started.
ALL = "*"


class Unmet(NamedTuple):
    """A term that is not met for the whole job. `elements` is set if it may be met for some of the job's elements."""

    term: Term
    job: Object[Any] | None
    verdict: Verdict
    elements: Verdicts | None = None


def noted(job: Object[Any]) -> dict[str, str]:
    """Return the terms that are noted as met, each with its time if it has one."""
    uid, _, listed = job.annotations.get(MET, "").partition(" ")
    entries = (entry.partition("@") for entry in listed.split(",") if entry and uid == job.uid)
    return {text: time if re.fullmatch("[0-9]{1,11}", time) else "" for text, _, time in entries}


class Progress:
    """Judges all of one job's terms. Making one raises ValueError if they make no sense.

    Attributes:
        alternatives: The unmet terms of each alternative that has any.
        begin: Once an alternative is met, the time at which the job may start. It is infinite until then.
    """

    def __init__(self, job: Object[Any], lookup: Lookup) -> None:
        self._job, self._lookup, self._met = job, lookup, noted(job)
        self.alternatives: list[list[Unmet]] = []
        parsed = () if ALL in self._met else parse(job.annotations.get(AFTER, ""))
        self.begin = math.inf if parsed else 0.0
        for terms in parsed:
            if unmet := list(self._unmet(terms))[::-1]:
                self.alternatives.append(unmet)
            else:
                ends = (float(self._met.get(term.text) or 0) + term.delay for term in terms if term.delay)
                self.begin = min(self.begin, max(ends, default=0.0))

    @property
    def note(self) -> str:
        """The value for moorage.dev/after-met. Empty if there is nothing to note."""
        entries = ",".join(f"{text}@{time}" if time else text for text, time in self._met.items())
        return entries and f"{self._job.uid} {entries}"

    @property
    def verdicts(self) -> Verdicts:
        """While no alternative is met: the verdict for each element, or else a single one for the whole job."""
        each = (
            [np.array([unmet.verdict], np.uint8) if unmet.elements is None else unmet.elements for unmet in terms]
            for terms in self.alternatives
        )
        verdicts: Verdicts = reduce(np.minimum, (reduce(np.maximum, terms) for terms in each))
        return verdicts

    def _unmet(self, terms: tuple[Term, ...]) -> Iterator[Unmet]:
        """Yield them from the last, and note those that are newly met."""
        is_held = False
        for term in reversed(terms):
            # These can neither fail nor be missed, so one that is unmet is enough to watch. In a chain of jobs that
            # each name all the earlier ones, the end of one then costs little.
            needs_no_note = term.condition == "inactive" and not (term.delay or term.pairs)
            if term.text in self._met or (needs_no_note and is_held):
                continue
            other = find(term, self._job.namespace, self._lookup)
            if (verdict := judge(term, other)) is not Verdict.MET:
                is_held |= needs_no_note
                yield Unmet(
                    term, other, verdict, judge_elements(term, other, self._job) if other and term.pairs else None
                )
            elif other and term.pairs and (elements := judge_elements(term, other, self._job)).any():
                yield Unmet(term, other, Verdict.NEVER, elements)
            elif other and not needs_no_note:
                # A job that is absent is never noted, since it may only be that the watch has yet to list it.
                self._met[term.text] = str(math.ceil(self._lookup.time)) if term.delay else ""
