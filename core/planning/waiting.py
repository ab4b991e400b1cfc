"""What becomes of an admitted candidate that cannot start now: a remedy if there is one, and else a reason."""

import dataclasses
import logging
from collections.abc import Callable, Hashable
from functools import partial

from moorage.core.errors import PluginError
from moorage.core.events import Decision, Held
from moorage.core.framework.eviction import Consolidation
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Cause
from moorage.core.model.queue import Pool
from moorage.core.model.resources import total
from moorage.core.planning import wording
from moorage.core.planning.bench import Bench
from moorage.core.planning.candidates import Candidate
from moorage.core.planning.case import Case
from moorage.core.planning.changes import Changes
from moorage.core.planning.failure import Failure
from moorage.core.planning.queues.tree import Book
from moorage.core.planning.room import provisioning
from moorage.core.planning.room.consolidation import consolidate
from moorage.core.planning.room.holds import overdue_at, repeats
from moorage.core.planning.room.preemption import conceivable, preempt
from moorage.core.planning.room.reservation import starve
from moorage.core.planning.setback import Setback, Wakes
from moorage.core.reasons import OVER_LIMIT, OVER_SHARE, PREEMPTING, UNSCHEDULABLE, WAITING_IN_LINE

log = logging.getLogger(__name__)

_MOST_FUTILE = 4096

# A reason, and how to word it.
_Why = tuple[str, Callable[[], str]]


class Waiting:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._moves = tactic.most if (tactic := bench.policy.tactic(Consolidation)) else 0
        # The signatures for which no victims could be found, with when to look again.
        self._futile: dict[Hashable, float] = {}

    def catch_up(self, changes: Changes) -> None:
        if self._futile and (changes.affect_eviction or len(self._futile) > _MOST_FUTILE):
            self._futile.clear()

    def refused(self, case: Case, cause: Cause) -> Setback:
        return self._setback(case, _fixed(cause), stuck=True)

    def beyond_its_share(self, case: Case, book: Book) -> Setback:
        case.wakes.on_anything = True
        message = f"queue {book.name} has its share, and the room that is free is due to other queues"
        return self._setback(case, _fixed(Cause(OVER_SHARE, message)))

    def behind(self, case: Case, head: Candidate) -> Decision | Setback:
        """One that could never start says so instead, since that is what its owner needs to know."""
        if self._is_stuck(case, provisioning.pools_for(case)) and not isinstance(
            placed := case.place(case.ignored), tuple
        ):
            return self.unplaced(case, placed)
        message = f"queue {case.book.name} starts its workloads strictly in order, and {head.need.title} is ahead"
        return self._setback(case, _fixed(Cause(WAITING_IN_LINE, message)))

    def unplaced(self, case: Case, failure: Failure | None) -> Decision | Setback:
        """A failure of None means that a limit kept it from the nodes."""
        pools = provisioning.pools_for(case)
        stuck = self._is_stuck(case, pools)
        case.wakes.failure = failure.whatever_ends() if stuck and failure else failure
        case.wakes.queues.update(book.name for book in case.book.limited)
        over_limit = self._over_limit(case)
        if stuck or case.candidate.members[0].pod.key in self._bench.state.stuck:
            # One that is no longer stuck is first told so, since its queue's share does not count it until then.
            why = over_limit or self._in_pools(case, pools) or self._lack_of_nodes(case, failure, stuck=stuck)
            return self._setback(case, why, stuck=stuck, shared=not pools)
        try:
            return self._remedy(case, failure, pools, over_limit)
        except PluginError as error:
            log.debug("a plugin failed", extra={"workload": case.need.key})
            case.wakes.on_anything = True
            return self._setback(case, _fixed(error.cause))

    def _remedy(
        self, case: Case, failure: Failure | None, pools: list[Pool], over_limit: _Why | None
    ) -> Decision | Setback:
        hold, why = case.hold, over_limit
        if hold and hold.purpose is Purpose.PROVISIONING:
            return self._await_nodes(case, hold, failure, pools, over_limit)
        lapse = self._fault(case, hold, over_limit) if hold else ""
        if hold and hold.purpose is Purpose.PREEMPTION and not lapse:
            return self._holding(case, hold, (PREEMPTING, partial(wording.preempting, case, hold)))
        if pools and not over_limit:
            case.wakes.on_room = case.wakes.on_victims = True
            if isinstance(provided := provisioning.provision(case, pools), Held):
                return provided
            why = _fixed(provided)
        decision = self._evict(case, over_limit) or starve(case, sound=bool(hold and not lapse))
        if decision and not (hold and lapse and repeats(decision, hold)):
            return decision
        why = why or self._lack_of_nodes(case, failure, stuck=False)
        if case.barred:
            why = why[0], partial(wording.barred, why[1])
        if hold and (decision or not lapse):
            # A faulty hold that is kept only because no plan is better hangs on all that a plan does.
            case.wakes.on_anything |= bool(decision)
            return self._holding(case, hold, why)
        setback = self._setback(case, why, shared=not (pools or (case.starved and case.book.limited)))
        setback.lapse = lapse
        return setback

    def _evict(self, case: Case, over_limit: _Why | None) -> Decision | None:
        moves = self._moves if case.need.conduct.moves is None else case.need.conduct.moves
        moves *= case.may_evict and not (over_limit or case.need.workload.running)
        evicts = conceivable(case)
        case.wakes.on_victims |= case.barred
        if not (moves or evicts):
            case.wakes.prospect = partial(_has_prospects, self._bench, case.candidate, case.now)
            return None
        case.wakes.on_victims = True
        if (again := self._futile.get(key := (case.signature, case.seniors), case.now)) > case.now:
            case.wakes.by(again)
            return None
        decision = (consolidate(case, moves) if moves else None) or (preempt(case) if evicts else None)
        if (
            decision is None
            and not case.wakes.on_anything
            and not (case.wakes.failure and case.wakes.failure.undeclared)
        ):
            self._futile[key] = case.wakes.at
        return decision

    def _fault(self, case: Case, hold: Hold, over_limit: _Why | None) -> str:
        if hold.purpose is Purpose.RESERVATION and not case.starved:
            return "it is no longer starved"
        if not (hold.nodes or over_limit):
            return "it has its quota, and lacks nodes"
        return self._bench.holds.fault(hold, case.ask, case.now)

    def _await_nodes(
        self, case: Case, hold: Hold, failure: Failure | None, pools: list[Pool], over_limit: _Why | None
    ) -> Decision | Setback:
        pool, headroom = next((pool for pool in pools if pool.name == hold.pool), None), case.headroom(case.ignored)
        if pool is None or failure is None or headroom.exceeded(headroom.left(), (*case.sure_region, pool.name)):
            return self._setback(case, over_limit or (OVER_LIMIT, lambda: f"pool {hold.pool} will no longer take it"))
        if bind := provisioning.start_first_pods(case):
            return bind
        if case.now >= hold.since + pool.timeout:
            return provisioning.give_up(case, hold, pool)
        case.wakes.by(hold.since + pool.timeout, repeats=case.need.key in self._bench.state.requeued)
        return self._holding(case, hold, (UNSCHEDULABLE, partial(wording.lack_of_nodes, case, failure)))

    def _holding(self, case: Case, hold: Hold, why: _Why) -> Setback:
        reason, message = why
        case.wakes.hold = hold.key
        case.wakes.on_room |= hold.purpose is Purpose.RESERVATION
        for time in map(overdue_at, self._bench.holds.awaited(hold)):
            if time > case.now:
                case.wakes.by(time)
        setback = self._setback(case, (reason, lambda: wording.with_hold(case, hold, message())))
        setback.holding = True
        return setback

    def _is_stuck(self, case: Case, pools: list[Pool]) -> bool:
        if not self._bench.policy.queues:
            return False
        headroom = case.headroom(())
        if headroom.exceeded(unused := headroom.unused()):
            return True
        if any(provisioning.could_ever_take(pool, case) for pool in pools):
            return False
        return not self._bench.bare.could_fit(case.ask, headroom.fence(unused, of_pools=False))

    def _over_limit(self, case: Case) -> _Why | None:
        """A pool's limit is to blame if it would keep the pods off the nodes even were those empty."""
        if not case.book.limited:
            return None
        bare, headroom = self._bench.bare, case.headroom(case.ignored)
        limit = headroom.exceeded(left := headroom.left())
        if (
            limit is None
            and (fence := headroom.fence(left, of_pools=False))
            and not bare.could_fit(case.ask, fence)
            and bare.could_fit(case.ask)
        ):
            limit = next(limit for limit, amount in left.items() if amount < case.ask.most[limit.account[1]])
        return None if limit is None else (OVER_LIMIT, partial(wording.over_limit, case, limit))

    def _in_pools(self, case: Case, pools: list[Pool]) -> _Why | None:
        causes = [provisioning.obstacle_in(pool, case) for pool in pools]
        case.wakes.on_victims |= bool(pools)
        return _fixed(causes[0]) if causes and causes[0] and all(causes) else None

    def _lack_of_nodes(self, case: Case, failure: Failure | None, *, stuck: bool) -> _Why:
        """No more of a queue's pods may ask an autoscaler for nodes than its limits would let run."""
        assert failure is not None
        if case.book.limited:
            causes, headroom = self._bench.state.causes, case.headroom(())
            pods = (member.pod for member in case.candidate.members)
            marked = (pod for pod in pods if (cause := causes.get(pod.key)) and cause.reason == UNSCHEDULABLE)
            if limit := headroom.exceeded(
                headroom.left_by_marks(total(self._bench.ledger.pods[pod.key].requests for pod in marked), stuck=stuck)
            ):
                return OVER_LIMIT, lambda: f"{limit}, which the pods that already wait for nodes would use up"
        return UNSCHEDULABLE, partial(wording.lack_of_nodes, case, failure)

    def _setback(self, case: Case, why: _Why, *, stuck: bool = False, shared: bool = False) -> Setback:
        wakes: Wakes = case.wakes
        if (votes := self._bench.votes).concern(self._bench.queues.info(case.book)):
            wakes.queues.update(votes.watched(case.applicant))
            wakes.on_anything |= votes.undeclared
        if case.now < case.evicts_at:
            wakes.starves_at = min(wakes.starves_at, case.evicts_at)
        if case.singular:
            wakes.workload = case.need.key
        fence = case.fence()
        # What a growing pool has left changes with every queue's holds.
        pooled = bool(fence and self._bench.ledger.growing)
        wakes.on_room |= pooled
        if shared and wakes.failure and not (case.singular or case.left_out or pooled):
            wakes.yard = (case.ask.signature, case.time_limit, case.starved, fence and fence.key, stuck)
        else:
            wakes.failure = _watching(wakes.failure, case)
        return Setback(case.signature, *why, wakes, stuck=stuck)


def _watching(failure: Failure | None, case: Case) -> Failure:
    """Whatever its rules use bears on whether it is stuck, and on which members a precheck leaves out."""
    watching = Failure() if failure is None else dataclasses.replace(failure, retry_on=set(failure.retry_on))
    watching.watch((case.left_out or case.ask).rules())
    return watching


def _fixed(cause: Cause) -> _Why:
    return cause.reason, lambda: cause.message


def _has_prospects(bench: Bench, candidate: Candidate, now: float) -> bool:
    try:
        return conceivable(Case(bench, candidate, now))
    except PluginError:
        return True
