"""Parses the annotation moorage.dev/after."""

import re
from functools import lru_cache
from typing import NamedTuple

_MOST_TERMS = 1000
# Each of these is worked out for every element of the array.
_MOST_PAIRED_TERMS = 10
_MOST_RUNS = 1000
_NUMBER = "[0-9]{1,9}"
_TERM = re.compile(
    r"(?:(?P<condition>succeeded|failed|ended|started|inactive):)?(?:(?P<kind>[A-Za-z][A-Za-z0-9]{0,62})/)?"
    rf"(?P<name>[a-z0-9][-a-z0-9.]{{0,252}})(?:\[(?P<elements>[^]]+)\])?(?:\+(?P<delay>{_NUMBER}))?"
)
_RUN = re.compile(f"({_NUMBER})(?:-({_NUMBER}))?=({_NUMBER})")


class Run(NamedTuple):
    """So many consecutive elements of the waiting array, each paired with one of as many in the other job."""

    own: int
    theirs: int
    length: int


class Term(NamedTuple):
    """One job to wait for.

    Attributes:
        kind: Empty where only its name was given.
        element: Set if only this element of it counts.
        pairs: Set if each element of the waiting job has a counterpart of its own in it.
        delay: For how many seconds more to wait once the condition is met.
    """

    text: str
    condition: str
    kind: str
    name: str
    element: int | None = None
    pairs: tuple[Run, ...] = ()
    delay: int = 0


@lru_cache(maxsize=256)
def parse(text: str) -> tuple[tuple[Term, ...], ...]:
    """Return the alternatives, each as the terms that must all be met. Raise ValueError if the text is malformed."""
    if text.count(",") + text.count("|") >= _MOST_TERMS:
        raise ValueError(f"it may name {_MOST_TERMS:,} jobs")
    words = ([word.strip() for word in part.split(",") if word.strip()] for part in text.split("|"))
    alternatives = tuple(tuple(map(_term, each)) for each in words if each)
    if sum(bool(term.pairs) for terms in alternatives for term in terms) > _MOST_PAIRED_TERMS:
        raise ValueError(f"it may pair its elements with those of {_MOST_PAIRED_TERMS} jobs")
    return alternatives


def _term(word: str) -> Term:
    if not (match := _TERM.fullmatch(word)):
        raise ValueError(f"{word[:64]!r} is not a job, such as prepare, Job/prepare, ended:prepare or prepare[4]")
    term = Term(
        word, match["condition"] or "succeeded", match["kind"] or "", match["name"], delay=int(match["delay"] or 0)
    )
    if not (elements := match["elements"]):
        return term
    if term.condition == "started":
        raise ValueError(f"{word[:64]!r}: a Job does not say which of its elements have started")
    if re.fullmatch(_NUMBER, elements):
        return term._replace(element=int(elements))
    if term.delay:
        raise ValueError(f"{word[:64]!r}: a delay holds for the whole job, so it cannot follow each element")
    return term._replace(pairs=(Run(0, 0, 10**9),) if elements == "each" else _runs(elements))


def _runs(text: str) -> tuple[Run, ...]:
    runs = []
    for word in text.split(maxsplit=_MOST_RUNS) or [""]:
        match = _RUN.fullmatch(word)
        if not match or (length := int(match[2] or match[1]) - int(match[1]) + 1) < 1:
            raise ValueError(
                f"expected [4], [each], or up to {_MOST_RUNS:,} pairs as in [0=7 1-3=10], not {word[:64]!r}"
            )
        runs.append(Run(int(match[1]), int(match[3]), length))
    return tuple(runs)
