"""Tries one candidate. The result is its bindings, or a failure that knows what could change it."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from moorage.core.errors import PluginError
from moorage.core.events import Binding
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import WHOLE, enclosing_sets
from moorage.core.planning.batches import Batch, can_be_helped, find_helpers
from moorage.core.planning.candidates import Candidate
from moorage.core.planning.failure import Failure
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.judge import Judge
from moorage.core.planning.memo import Changes, Memo
from moorage.core.planning.search import Search
from moorage.core.planning.shapes import Shape, Shapes
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, UNSCHEDULABLE

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_FAILURES = 1024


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
        elif any(changes.workloads.values()):
            # A rule that declared nothing may have read its pod's workload.
            self._failures = {key: failure for key, failure in self._failures.items() if not failure.undeclared}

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
        need = candidate.need
        if failure.message is not None and (failure.blocked_batch is None or not need.shortfall):
            return failure.message
        batches = self._batches(candidate)
        if failure.blocked_batch is not None:
            return f"{need.title} waits for {batches[failure.blocked_batch].pods[0].name}: {failure.message}"
        if failure.dead_end is None:
            try:
                fitted, stuck, summary = self._at_dead_end(candidate, batches, self._judge.summary)
            except PluginError as error:
                return error.cause.message
            failure.dead_end = (fitted, batches.index(stuck), summary)
        fitted, stuck_at, summary = failure.dead_end
        if not need.shortfall:
            return summary
        lead = f"{need.title} {'is partly bound, and ' if need.partly_bound else ''}has room for {fitted} of the"
        needed = f"{max(*need.shortfall.values(), fitted + 1)} pod(s) that must start together"
        caveat = ", though the search was too large to finish" if failure.gave_up else ""
        return f"{lead} {needed}{caveat}. \nFor {batches[stuck_at].pods[-1].name}, {summary}"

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
        able, blocked = self._prechecked(candidate, batches)
        if blocked:
            failure = Failure(signature, blocked[1].reason, blocked[1].message, blocked_batch=batches.index(blocked[0]))
            failure.watch(applied.rule for batch in batches for applied in batch.shape.prechecks)
            return failure
        if not candidate.need.shortfall:
            return self._place_one(able[0], signature)
        with self._memo.trial():
            search = self._search(candidate, able)
            if search.run():
                return tuple(Binding(pod.key, pod.uid, pod.node) for pod in self._memo.tentative)
        return _lack_of_nodes(signature, batches, gave_up=search.gave_up)

    def _place_one(self, batch: Batch, signature: Hashable) -> tuple[Binding, ...] | Failure:
        pod, shape = batch.next_pod, batch.shape
        row = self._judge.best(pod, shape, self._judge.feasible(pod, shape.filters))
        if row is not None:
            return (Binding(pod.key, pod.uid, self._memo.table.nodes[row].name),)
        failure = _lack_of_nodes(signature, [batch])
        local = [applied for applied in shape.filters if applied.cache_key]
        if any(applied.rule.enforces_requests for applied in local) and not self._judge.feasible(pod, local).any():
            failure.needs_free = pod.requests
        return failure

    def _search(self, candidate: Candidate, batches: list[Batch]) -> Search:
        find_helpers(batches, self._memo.selected_label_keys)
        return Search(self._memo, self._judge, batches, candidate.need.shortfall)

    def _prechecked(self, candidate: Candidate, batches: list[Batch]) -> tuple[list[Batch], tuple[Batch, Cause] | None]:
        """Return the batches that may be placed and, if they are too few, another and what holds it back."""
        obstacles = {batch: self._judge.obstacle(batch.next_pod, batch.shape) for batch in batches}
        able = [batch for batch in batches if obstacles[batch] is None]
        if len(able) == len(batches):
            return able, None
        for name, missing in (candidate.need.shortfall or {WHOLE: 1}).items():
            if sum(len(batch.pods) for batch in able if name in batch.sets) < missing:
                return able, next((batch, cause) for batch, cause in obstacles.items() if cause and name in batch.sets)
        return able, None

    def _at_dead_end(
        self, candidate: Candidate, batches: list[Batch], ask: Callable[[Pod, Shape], T]
    ) -> tuple[int, Batch, T]:
        """Place as many members as go greedily, and ask about one that does not."""
        able, _ = self._prechecked(candidate, batches)
        with self._memo.trial():
            stuck = self._search(candidate, able).dive() or able[0]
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
    return Failure(candidate, error.cause.reason, error.cause.message, undeclared=True)


def _lack_of_nodes(signature: Hashable, batches: Sequence[Batch], *, gave_up: bool = False) -> Failure:
    failure = Failure(signature, UNSCHEDULABLE, retry_on_room=True, gave_up=gave_up)
    for batch in batches:
        failure.watch(applied.rule for applied in (*batch.shape.prechecks, *batch.shape.filters))
        helpable = filter(can_be_helped, batch.shape.filters)
        failure.retry_on_arrival += [(applied.rule.helped_by, batch.pods[0]) for applied in helpable]
    return failure
