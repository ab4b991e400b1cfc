"""Tries one candidate: admission, then quota and nodes together, and failing that, whatever can be done for it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from moorage.core.errors import PluginError, did_you_mean
from moorage.core.events import Admit, Bind, Decision, Released
from moorage.core.model.pod import Cause
from moorage.core.planning import gathering
from moorage.core.planning.admission.hearing import Hearing
from moorage.core.planning.bench import Bench
from moorage.core.planning.candidates import URGENT, Candidate
from moorage.core.planning.case import Case
from moorage.core.planning.changes import Changes
from moorage.core.planning.diagnosis import Diagnosis, Shortage
from moorage.core.planning.failure import Failure
from moorage.core.planning.fit_errors import FitErrors
from moorage.core.planning.gang_release import goes_on
from moorage.core.planning.overdue import stuck_pods
from moorage.core.planning.placer import unreadable
from moorage.core.planning.queues.fence import Fence
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.setback import Setback, Wakes
from moorage.core.planning.waiting import Waiting
from moorage.core.reasons import INVALID_QUEUE, OVER_LIMIT, STOPPING, UNSCHEDULABLE, WAITING_FOR_GANG
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)


class Attempts:
    def __init__(self, bench: Bench, head_of: Callable[[str], Candidate | None]) -> None:
        """`head_of` gives the candidate that nobody in a queue may overtake."""
        self._bench = bench
        self._head_of = head_of
        self._waiting = Waiting(bench)

    def catch_up(self, changes: Changes) -> None:
        self._waiting.catch_up(changes)

    def attempt(self, candidate: Candidate, now: float) -> Decision | Setback:
        try:
            outcome = self._attempt(candidate, now)
        except PluginError as error:
            log.debug("a plugin failed", extra={"workload": candidate.need.key})
            outcome = _alone(candidate, error.cause, Wakes(on_anything=True))
        if not isinstance(outcome, Setback):
            return outcome
        # Without queues there is no demand to leave it out of.
        outcome.stuck &= bool(self._bench.policy.queues)
        if not outcome.holding and candidate.key in self._bench.state.holds:
            return Released(candidate.need.key, candidate.key, outcome.lapse or message_of(outcome))
        return outcome

    def borrows(self, candidate: Candidate, bind: Admit | Bind, now: float) -> bool:
        """Say whether the bind would take its queue beyond its share."""
        bench = self._bench
        if isinstance(bind, Admit):
            return bench.queues.several and Hearing(Case(bench, candidate, now)).borrows(bind)
        if (
            candidate.need.partly_bound
            or candidate.need.admission
            or not (bench.queues.several and bench.queues.shares.scarce)
        ):
            return False
        try:
            return Case(bench, candidate, now).rights().borrows(bench.ledger.capacity.region(bind.bindings[0].node))
        except PluginError:
            return True

    def could_reclaim(self, candidate: Candidate, now: float) -> bool:
        try:
            if candidate.need.obstacle or unreadable(candidate):
                return False
            case = Case(self._bench, candidate, now)
            if candidate.need.admission == "Wanted" and case.book.queue.admission:
                return Hearing(case).could_do_without_borrowing()
            return case.could_reclaim
        except PluginError:
            return False

    def fit_errors(self, candidate: Candidate, now: float) -> FitErrors | None:
        """Say node by node why the candidate does not fit, if it is admitted and does not."""
        case = self._admit(candidate, now)
        if (
            isinstance(case, Setback)
            or case.need.admission == "Wanted"
            or not isinstance(case.place(case.ignored), Failure)
        ):
            return None
        return self._bench.placer.fit_errors(case.ask, _showing_holds_to_blame(case))

    def diagnose(self, candidate: Candidate, now: float) -> Diagnosis:
        outcome = self.attempt(candidate, now)
        if not isinstance(outcome, Setback):
            return Diagnosis(outcome)
        found = Diagnosis(Cause(outcome.reason, message_of(outcome)), outcome.stuck)
        with suppress(PluginError):
            if outcome.reason in (OVER_LIMIT, UNSCHEDULABLE) and isinstance(case := self._admit(candidate, now), Case):
                return Hearing(case).figures(found) if case.need.admission == "Wanted" else _figures(case, found)
        return found

    def _attempt(self, candidate: Candidate, now: float) -> Decision | Setback:
        if isinstance(case := self._admit(candidate, now), Setback):
            return case
        if case.need.admission == "Wanted":
            head = self._head_of(case.book.name) if case.book.queue.order == "StrictFIFO" and not case.hold else None
            return Hearing(case).run(head if head and head.rank < candidate.rank else None)
        if case.book.queue.order == "StrictFIFO" and candidate.lane != URGENT and not case.hold:
            if case.need.begun:
                case.wakes.queues.add(case.book.name)
            if (head := self._head_of(case.book.name)) and head.rank < candidate.rank:
                return self._waiting.behind(case, head)
        placed = case.place(case.ignored)
        if not isinstance(placed, tuple):
            return gathering.begin(case) or self._waiting.unplaced(case, placed)
        book = _bound_by_its_share(case, placed[0].node)
        return self._waiting.beyond_its_share(case, book) if book else case.bind(placed)

    def _admit(self, candidate: Candidate, now: float) -> Case | Setback:
        bench, need = self._bench, candidate.need
        if cause := need.obstacle or unreadable(candidate):
            if cause.reason in (STOPPING, WAITING_FOR_GANG):
                cause = Cause(cause.reason, cause.message + stuck_pods(bench.state, need.key))
            return _alone(candidate, cause, Wakes())
        if cause := _awaited_from_operator(candidate, bench.state) or bench.queues.lobby.objection(need.key):
            return _alone(candidate, cause, Wakes(workload=need.key))
        book = bench.ledger.book(need.workload.queue)
        granted = need.admission == "Granted"
        if not granted and (book.problem or book.children or bool(book.queue.admission) != bool(need.admission)):
            return _alone(candidate, Cause(INVALID_QUEUE, self._refusal_by(book.name)), Wakes())
        case = Case(bench, candidate, now)
        if need.admission == "Wanted":
            cause = self._objection(case)
            return Hearing(case).refused(cause) if cause else case
        prechecked = bench.placer.precheck(need, case.ask)
        if isinstance(prechecked, Cause):
            case.wakes.failure = Failure()
            case.wakes.failure.watch(applied.rule for batch in case.ask.batches for applied in batch.shape.prechecks)
            return self._waiting.refused(case, prechecked)
        if prechecked is not case.ask:
            case.left_out, case.ask = case.ask, prechecked
        if not granted and (cause := self._objection(case)):
            return self._waiting.refused(case, cause)
        return case

    def _objection(self, case: Case) -> Cause | None:
        votes = self._bench.votes
        return votes.objection(case.applicant) if votes.concern(self._bench.queues.info(case.book)) else None

    def _refusal_by(self, queue: str) -> str:
        books = self._bench.ledger.tree.books
        book = books[queue]
        if not book.declared and book.problem:
            return book.problem + did_you_mean(queue, (name for name, other in books.items() if other.declared))
        if not (book.problem or book.children):
            return f"queue {queue} {'takes only jobs that it admits' if book.queue.admission else 'admits no jobs'}"
        return book.problem or f"queue {queue} has children, and work goes to those, such as {min(book.children)}"


def _awaited_from_operator(candidate: Candidate, state: ClusterState) -> Cause | None:
    """No room is held for the missing pods of a gang that goes on without them, since they might never come."""
    if not candidate.need.partly_bound:
        return None
    missing = sum(bool(member.membership and member.membership.replacement) for member in candidate.members)
    if missing and goes_on(candidate.need.key, state):
        return Cause(WAITING_FOR_GANG, f"{candidate.need.title} waits for its operator to create more of its pods")
    return None


def _showing_holds_to_blame(case: Case) -> Fence | None:
    """Held room is counted only where it is the cause. Return the case's fence."""
    bench, fence = case.bench, case.fence()
    bench.holds.show(bench.holds.pins)
    if bench.fitter.fit(case.ask, fence):
        bench.holds.show(case.ignored)
    return fence


def _figures(case: Case, found: Diagnosis) -> Diagnosis:
    left = case.headroom(case.ignored).left()
    limits = (Shortage(limit.book.name, limit.account, limit.amount, amount, 0) for limit, amount in left.items())
    wanted = (each._replace(needed=case.ask.requests.get(each.account[1], 0)) for each in limits)
    found = found._replace(shortages=tuple(each for each in wanted if each.needed > max(each.left, 0)))
    if not isinstance(case.place(case.ignored), Failure):
        return found
    return found._replace(objections=case.bench.placer.objections(case.ask, _showing_holds_to_blame(case)))


def _bound_by_its_share(case: Case, node: str) -> Book | None:
    """A queue that holds nothing may start one workload, or gangs larger than their shares would wait for ever."""
    if not (case.book.capped and case.bench.queues.several) or case.hold or case.need.partly_bound:
        return None
    region = case.bench.ledger.capacity.region(node)
    busy = (book for book in case.book.capped if book.total.running)
    return next((book for book in busy if case.plain_rights.takes_from_a_sibling(book, region)), None)


def message_of(setback: Setback) -> str:
    try:
        return setback.message()
    except PluginError as error:
        return error.cause.message


def _alone(candidate: Candidate, cause: Cause, wakes: Wakes) -> Setback:
    return Setback(candidate, cause.reason, lambda: cause.message, wakes, stuck=True)
