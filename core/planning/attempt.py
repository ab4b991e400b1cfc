"""Tries one candidate. The result is its bindings, or a failure that knows what could change it."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from moorage.core.errors import PluginError
from moorage.core.events import Binding
from moorage.core.extensions import NodeRule, Rule
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import WHOLE, enclosing_sets
from moorage.core.planning.answers import things_used
from moorage.core.planning.candidates import Candidate
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.judge import Judge
from moorage.core.planning.memo import Changes, Memo
from moorage.core.planning.search import Batch, Search, can_be_helped
from moorage.core.planning.shapes import Shape, Shapes
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, UNSCHEDULABLE

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_FAILURES = 1024


@dataclass(eq=False)
class Failure:
    # Candidates with the same signature fail together.
    signature: Hashable
    reason: str
    # None for a lack of nodes, whose wording is dear and seldom needed.
    message: str | None = None
    retry_on_anything: bool = False
    retry_on_room: bool = False
    retry_on: set[str] = field(default_factory=set)
    retry_on_arrival: list[tuple[Callable[[Pod, Pod], bool], Pod]] = field(default_factory=list)
    # For a lack of nodes: how many members fitted, the place of one that did not, and why.
    dead_end: tuple[int, int, str] | None = None

    @property
    def restless(self) -> bool:
        """Whether anything but freed room could change it."""
        return bool(self.retry_on_anything or self.retry_on or self.retry_on_arrival)

    def worth_retrying(self, changes: Changes) -> bool:
        if self.retry_on_anything or (self.retry_on_room and changes.loosened) or self.retry_on & changes.touched:
            return True
        try:
            return any(helped_by(pod, other) for helped_by, pod in self.retry_on_arrival for other in changes.arrivals)
        except Exception:  # noqa: BLE001 - a needless retry is harmless
            return True


class Attempts:
    def __init__(self, memo: Memo, policy: Policy) -> None:
        self._memo = memo
        self._judge = Judge(memo)
        self._shapes = Shapes(policy)
        # Good until the next change that affects placement.
        self._failures: dict[Hashable, Failure] = {}

    def catch_up(self, changes: Changes) -> None:
        self._judge.answers.catch_up(changes)
        if changes.affect_placement:
            self._failures.clear()

    def attempt(self, candidate: Candidate) -> tuple[Binding, ...] | Failure:
        if cause := candidate.need.obstacle or _unreadable(candidate):
            return Failure(candidate, cause.reason, cause.message)
        try:
            batches = self._batches(candidate)
            signature = (tuple(candidate.need.shortfall.items()), *((b.shape, b.sets, len(b.pods)) for b in batches))
            if known := self._failures.get(signature):
                return known
            result = self._place(candidate, batches, signature)
        except PluginError as error:
            return _plugin_failure(candidate, error)
        if isinstance(result, Failure):
            if len(self._failures) >= _MOST_FAILURES:
                self._failures.clear()
            self._failures[signature] = result
        return result

    def message(self, candidate: Candidate, failure: Failure) -> str:
        if failure.message is not None:
            return failure.message
        batches = self._batches(candidate)
        if failure.dead_end is None:
            try:
                fitted, stuck, summary = self._at_dead_end(candidate, batches, self._judge.summary)
            except PluginError as error:
                return error.cause.message
            failure.dead_end = (fitted, batches.index(stuck), summary)
        fitted, stuck_at, summary = failure.dead_end
        if not (shortfall := candidate.need.shortfall):
            return summary
        needed, example = max(*shortfall.values(), fitted + 1), batches[stuck_at].pods[-1].name
        lead = f"{candidate.need.title} has room for {fitted} of the {needed} pod(s) that must start together"
        return f"{lead}. \nFor {example}, {summary}"

    def fit_errors(self, candidate: Candidate) -> FitErrors | None:
        """Say node by node why the candidate does not fit, if a lack of nodes is what it waits for."""
        failure = self.attempt(candidate)
        if not isinstance(failure, Failure) or failure.message is not None:
            return None
        return self._at_dead_end(candidate, self._batches(candidate), self._judge.fit_errors)[2]

    def _batches(self, candidate: Candidate) -> list[Batch]:
        batches: dict[tuple[Shape, tuple[str, ...]], Batch] = {}
        for member in candidate.members:
            assert member.membership is not None
            if not member.pod.problem:
                key = (self._shapes.of(member.pod, self._memo.selected_label_keys), enclosing_sets(member.membership))
                if key not in batches:
                    batches[key] = Batch(*key)
                batches[key].pods.append(member.pod)
        return list(batches.values())

    def _place(self, candidate: Candidate, batches: list[Batch], signature: Hashable) -> tuple[Binding, ...] | Failure:
        able, obstacle = self._prechecked(candidate, batches)
        if obstacle:
            failure = Failure(signature, obstacle.reason, obstacle.message)
            return _watching(failure, (applied.rule for batch in batches for applied in batch.shape.prechecks))
        if not candidate.need.shortfall:
            pod, shape = able[0].next_pod, able[0].shape
            row = self._judge.best(pod, shape, self._judge.feasible(pod, shape.filters))
            if row is None:
                return _lack_of_nodes(signature, batches, gave_up=False)
            return (Binding(pod.key, pod.uid, self._memo.table.nodes[row].name),)
        with self._memo.trial():
            search = Search(self._memo, self._judge, able, candidate.need.shortfall)
            if search.run():
                return tuple(Binding(pod.key, pod.uid, pod.node) for pod in self._memo.tentative)
        return _lack_of_nodes(signature, batches, gave_up=search.gave_up)

    def _prechecked(self, candidate: Candidate, batches: list[Batch]) -> tuple[list[Batch], Cause | None]:
        """Return the batches that may be placed and, if they are too few, what holds the others back."""
        obstacles = {batch: self._judge.obstacle(batch.next_pod, batch.shape) for batch in batches}
        able = [batch for batch in batches if obstacles[batch] is None]
        if len(able) == len(batches):
            return able, None
        for name, missing in (candidate.need.shortfall or {WHOLE: 1}).items():
            if sum(len(batch.pods) for batch in able if name in batch.sets) < missing:
                return able, next(cause for batch, cause in obstacles.items() if cause and name in batch.sets)
        return able, None

    def _at_dead_end(
        self, candidate: Candidate, batches: list[Batch], ask: Callable[[Pod, Shape], T]
    ) -> tuple[int, Batch, T]:
        """Place as many members as go greedily, and ask about one that does not."""
        able, _ = self._prechecked(candidate, batches)
        with self._memo.trial():
            stuck = Search(self._memo, self._judge, able, candidate.need.shortfall).dive() or able[0]
            return len(self._memo.tentative), stuck, ask(stuck.pods[-1], stuck.shape)


def _unreadable(candidate: Candidate) -> Cause | None:
    """Blame a pod that could not be decoded, unless its gang can do without it."""
    broken = next((member.pod for member in candidate.members if member.pod.problem), None)
    if broken is None:
        return None
    memberships = [member.membership for member in candidate.members if not member.pod.problem]
    readable = Counter(name for membership in memberships if membership for name in enclosing_sets(membership))
    if Counter(candidate.need.shortfall or {WHOLE: 1}) <= readable:
        return None
    return Cause(INVALID_WORKLOAD, f"pod {broken.name} cannot be read: {broken.problem}")


def _plugin_failure(candidate: Candidate, error: PluginError) -> Failure:
    log.debug("a plugin failed", exc_info=error, extra={"workload": candidate.need.key})
    return Failure(candidate, error.cause.reason, error.cause.message, retry_on_anything=True)


def _lack_of_nodes(signature: Hashable, batches: Sequence[Batch], *, gave_up: bool) -> Failure:
    # A search that gave up proved nothing: any change might let it through.
    failure = Failure(signature, UNSCHEDULABLE, retry_on_room=True, retry_on_anything=gave_up)
    for batch in batches:
        _watching(failure, (applied.rule for applied in (*batch.shape.prechecks, *batch.shape.filters)))
        helpable = filter(can_be_helped, batch.shape.filters)
        failure.retry_on_arrival += [(applied.rule.helped_by, batch.pods[0]) for applied in helpable]
    return failure


def _watching(failure: Failure, rules: Iterable[Rule]) -> Failure:
    for rule in rules:
        failure.retry_on |= things_used(rule)
        failure.retry_on_anything |= rule.reads is None or (isinstance(rule, NodeRule) and rule.depends is None)
    return failure
