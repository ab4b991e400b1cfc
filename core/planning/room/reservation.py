"""Holds, for a starved workload, the room that frees soonest."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from moorage.core.events import Bind, Decision, Held, Released
from moorage.core.framework.eviction import Reservation
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Pod, is_node_bound
from moorage.core.model.quantity import format_seconds
from moorage.core.planning.case import Case
from moorage.core.planning.room.clearing import Clearing
from moorage.core.planning.room.holds import overdue_at
from moorage.core.planning.room.leavers import Leavers, Unit
from moorage.core.planning.room.precedence import outranked, outranked_at_home
from moorage.core.planning.room.preemption import places_of

# Pods end before their limits, so other nodes may come to free sooner than the held ones.
_REVIEW_SECONDS = 60.0

# Their pods are replaced when they end, and seldom do.
_SERVICES = ("ReplicaSet", "ReplicationController", "StatefulSet")


def starve(case: Case, *, sound: bool) -> Decision | None:
    """Begin, renew or end its reservation, if it is time. `sound` says that the one that it has still serves."""
    hold, reservation = case.hold if sound else None, case.bench.policy.tactic(Reservation)
    if reservation is None or not case.starved:
        case.wakes.starves_at = case.starves_at
        return None
    if hold is None:
        return None if case.pausing else reserve(case, reservation.depth)
    if released := give_up(case, hold, reservation.patience):
        return released
    if case.now < (review := review_at(case, hold)):
        case.wakes.by(review)
        return None
    better, promised = reserve(case, reservation.depth), case.bench.holds.expected_start(hold)
    if (
        isinstance(better, Held)
        and promised is not None
        and (better.hold.start or promised + 1) > max(promised, case.now)
    ):
        better = None
    return better or Held(case.need.key, replace(hold, since=case.now, began=hold.first_held))


def review_at(case: Case, hold: Hold) -> float:
    return hold.since + _REVIEW_SECONDS if case.bench.state.last_freed_at > hold.since else math.inf


def give_up(case: Case, hold: Hold, patience: float) -> Released | None:
    """Nodes must not idle for ever behind a pod that never ends, nor a gang starve behind pods that are merely long."""
    if hold.start is not None:
        return None
    last = case.last_pause(Purpose.RESERVATION)
    lasts = max(patience, 2 * last.seconds if last else 0)
    if case.now < hold.first_held + lasts:
        case.wakes.by(hold.first_held + lasts, repeats=True)
        return None
    message = f"after {format_seconds(lasts)}, the pods that it waits for still run, and have no time limit"
    return Released(case.need.key, hold.key, message, requeue=lasts)


def reserve(case: Case, depth: int) -> Bind | Held | None:
    bench, wakes = case.bench, case.wakes
    # It will start later, so it can backfill nothing. Another queue's hold is not its to take, but costs it no turn.
    own = frozenset([case.hold.key] if case.hold else [])
    ignored = outranked_at_home(case) | own
    wakes.on_unreserved = True
    if len(rivals := _rivals(case) - own) >= depth and len(rivals - outranked(case)) >= depth:
        return None
    wakes.on_room, wakes.on_victims = True, wakes.on_victims or len(case.ask.batches) > 1
    bench.holds.show(ignored)
    with bench.memo.lifting():
        clearing = Clearing(bench.fitter, bench.bare, case.ask, case.headroom(ignored), _Departures(case))
        plan = clearing.run()
    if plan is None:
        return None
    if not plan.going:
        return case.bind(plan.bindings)
    places = (
        plan.bindings
        if clearing.lacked_nodes
        else tuple(replace(each, node="", allotment=()) for each in plan.bindings)
    )
    start = max(case.now, *map(bench.holds.end, plan.going))
    return Held(
        case.need.key,
        case.new_hold(Purpose.RESERVATION, places, places_of(plan.going), start if start < math.inf else None),
    )


def _rivals(case: Case) -> set[str]:
    """Name the reservations of nodes that it could use, or of quota alone under a limit that it shares."""
    bench, rows, usable = case.bench, case.bench.memo.table.rows, case.bench.bare.usable(case.ask)

    def is_rival(key: str) -> bool:
        if pins := bench.holds.pins.get(key):
            return any(usable[rows[node]] for node in pins if node in rows)
        books = (book for entry in bench.ledger.held[key][:1] for book in bench.ledger.book(entry.queue).limited)
        return any(book in case.book.limited for book in books)

    return set(filter(is_rival, bench.holds.windows))


class _Departures(Leavers):
    """Pods cost the time at which they will have gone. Where that is unknown, the fewest are awaited."""

    patience = 16

    def __init__(self, case: Case) -> None:
        super().__init__()
        self._bench = case.bench
        self._now = case.now
        self._held = case.hold.nodes if case.hold else set()

    def stream(self) -> Iterator[Pod]:
        state, tenancy, table = self._bench.state, self._bench.ledger.tenancy, self._bench.memo.table
        yield from (pod for _, pod in sorted(tenancy.leaving.items()))
        yield from (state.members[key].pod for _, key in tenancy.deadlines)
        emptiest = (table.nodes[row].name for row in np.argsort(table.requested("pods"), kind="stable"))
        for nodes in (sorted(self._held), (node for node in emptiest if node not in self._held)):
            for load in filter(None, map(state.loads.get, nodes)):
                yield from (pod for pod in load.pods if self._bench.holds.end(pod) == math.inf)

    def unit(self, pod: Pod) -> Unit | None:
        member, end = self._bench.state.members.get(pod.key), self._bench.holds.end(pod)
        if member is None or not member.pod.node or overdue_at(pod) <= self._now:
            return None
        if end == math.inf and (
            not member.membership or is_node_bound(pod) or any(owner.kind in _SERVICES for owner in pod.owners)
        ):
            return None
        return Unit({pod.key: pod}, (max(end, self._now),), 1, pod.node not in self._held)
