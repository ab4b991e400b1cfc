"""The nodes' side of an attempt: what a candidate asks, whether that fits, and in what words it does not."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from moorage.core.framework.rules import Refusal
from moorage.core.model.pod import Allotment, Binding, Cause, Pod
from moorage.core.model.workload import WHOLE, Member, enclosing_sets
from moorage.core.planning.ask import Ask
from moorage.core.planning.batches import Batch, can_be_helped
from moorage.core.planning.candidates import Candidate, Need
from moorage.core.planning.changes import Changes
from moorage.core.planning.domains import within
from moorage.core.planning.failure import Failure
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.fitter import Fitter
from moorage.core.planning.queues.device_sizes import DeviceSizes
from moorage.core.planning.queues.fence import Fence
from moorage.core.planning.shapes import Shape, Shapes
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD

T = TypeVar("T")

_MOST_FAILURES = 1024


class Placer:
    def __init__(self, fitter: Fitter, policy: Policy, sizes: DeviceSizes) -> None:
        self._fitter = fitter
        self._sizes = sizes
        self._memo = fitter.memo
        self._judge = fitter.judge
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

    def batches(self, members: Iterable[Member]) -> list[Batch]:
        batches: dict[tuple[Shape, tuple[str, ...]], Batch] = {}
        for member in members:
            assert member.membership is not None
            if not member.pod.problem:
                pod = self._sizes.sized(member.pod)
                key = (self._shapes.of(pod, self._memo.selected_label_keys), enclosing_sets(member.membership))
                if key not in batches:
                    batches[key] = Batch(*key)
                batches[key].pods.append(pod)
        return list(batches.values())

    def ask(self, candidate: Candidate) -> Ask:
        """Ask for all its readable members."""
        need, basis = candidate.need, (self._memo.selected_label_keys, self._sizes.revision)
        if candidate.batches is None or candidate.batches[0] != basis:
            candidate.batches = basis, self.batches(candidate.members)
        anchors = self.anchors(need.key) if need.topology and need.begun else ()
        return Ask(candidate.batches[1], need.shortfall, need.topology, anchors)

    def allot(self, pod: Pod, node: str) -> Allotment:
        row = self._memo.table.rows.get(node)
        return () if row is None else self._judge.allot(pod, self._shapes.of(pod, self._memo.selected_label_keys), row)

    def anchors(self, workload: str) -> tuple[str, ...]:
        running = (member.pod for member in self._memo.state.workloads[workload].running())
        return tuple(dict.fromkeys(pod.node for pod in running if pod.key not in self._memo.lifted))

    def precheck(self, need: Need, ask: Ask) -> Ask | Cause:
        """Leave out the members that a precheck holds back or, if the rest are too few, return the cause."""
        obstacles = {batch: self._judge.obstacle(batch.pods[0], batch.shape) for batch in ask.batches}
        if not any(obstacles.values()):
            return ask
        able = [batch for batch in ask.batches if obstacles[batch] is None]
        for name, missing in ask.missing.items():
            if sum(len(batch.pods) for batch in able if name in batch.sets) < missing:
                batch, cause = next(
                    (batch, cause) for batch, cause in obstacles.items() if cause and name in batch.sets
                )
                lead = f"{need.title} waits for {batch.pods[0].name}: " if need.shortfall else ""
                return Cause(cause.reason, lead + cause.message)
        return Ask(able, ask.shortfall, ask.topology, ask.anchors)

    def place(self, ask: Ask, fence: Fence | None, hidden: frozenset[str]) -> tuple[Binding, ...] | Failure:
        """`hidden` names the holds that the memo is not showing."""
        setting = (hidden, fence.key if fence else None)
        if self._failures and (known := self._failures.get((ask.signature, setting))):
            return known
        if bindings := self._fitter.fit(ask, fence):
            return bindings
        if len(self._failures) >= _MOST_FAILURES:
            self._failures.clear()
        failure = self._failures[ask.signature, setting] = self._lack_of_nodes(ask)
        return failure

    def _lack_of_nodes(self, ask: Ask) -> Failure:
        failure = Failure(retry_on_room=True, gave_up=self._fitter.gave_up)
        failure.watch(ask.rules())
        # A gang's search tries one pick for each member, and any change may lead to others.
        failure.undeclared |= bool(ask.shortfall) and any(batch.shape.allotters for batch in ask.batches)
        for batch in ask.batches:
            helpable = filter(can_be_helped, batch.shape.filters)
            failure.retry_on_arrival += [(applied.rule.helped_by, batch.pods[0]) for applied in helpable]
        if not ask.shortfall:
            pod, local = ask.batches[0].pods[0], [each for each in ask.batches[0].shape.filters if each.cache_key]
            if any(applied.rule.enforces_requests for applied in local) and not self._judge.feasible(pod, local).any():
                failure.needs_free = pod.requests
        return failure

    def message(self, need: Need, ask: Ask, failure: Failure, fence: Fence | None) -> str:
        if failure.dead_end is None:
            failure.dead_end = self._at_dead_end(ask, fence, self._judge.summary)
        fitted, stuck_at, summary = failure.dead_end
        if not need.shortfall:
            return summary
        lead = f"{need.title} {'is partly bound, and ' if need.partly_bound else ''}has room for {fitted} of the"
        needed = f"{max(*need.shortfall.values(), fitted + 1)} pod(s) that must start together"
        where = f" in one {' and '.join(ask.topology.required)}" if ask.topology and ask.topology.required else ""
        caveat = ", though the search was too large to finish" if failure.gave_up else ""
        return f"{lead} {needed}{where}{caveat}. \nFor {ask.batches[stuck_at].pods[-1].name}, {summary}"

    def fit_errors(self, ask: Ask, fence: Fence | None) -> FitErrors:
        return self._at_dead_end(ask, fence, self._judge.fit_errors)[2]

    def objections(self, ask: Ask, fence: Fence | None) -> Counter[tuple[str, str]]:
        return self._at_dead_end(ask, fence, self._judge.objections)[2]

    def _at_dead_end(self, ask: Ask, fence: Fence | None, question: Callable[[Pod, Shape], T]) -> tuple[int, int, T]:
        """Place as many members as go greedily, and ask about one that does not."""
        confining = None
        if ask.topology and (labels := " and ".join(ask.topology.required)):
            which = "that the workload runs in" if ask.anchors else "with the most room"
            domain = self._fitter.domains(ask, fence).roomiest()
            reason = f"were not in the {labels} {which}" if domain.any() else f"didn't have the label {labels}"
            confining = within(domain, Refusal(f"node(s) {reason}"))
        with self._memo.trial():
            search = self._fitter.search(ask, fence, confining)
            stuck = search.dive() or search.batches[0]
            at = next(at for at, batch in enumerate(ask.batches) if batch.pods is stuck.pods)
            return len(self._memo.tentative), at, question(stuck.pods[-1], stuck.shape)


def unreadable(candidate: Candidate) -> Cause | None:
    """Blame a pod that could not be decoded, unless its gang can do without it."""
    broken = next((member.pod for member in candidate.members if member.pod.problem), None)
    if broken is None:
        return None
    memberships = [member.membership for member in candidate.members if not member.pod.problem]
    readable = Counter(name for membership in memberships if membership for name in enclosing_sets(membership))
    if Counter(candidate.need.shortfall or {WHOLE: 1}) <= readable:
        return None
    return Cause(INVALID_WORKLOAD, f"pod {broken.name} cannot be read: {broken.problem}")
