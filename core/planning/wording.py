"""The messages of waits that involve limits and holds."""

from collections.abc import Callable

from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.planning.candidates import title_of
from moorage.core.planning.case import Case
from moorage.core.planning.failure import Failure
from moorage.core.planning.queues.headroom import Limit

_MOST_NAMES = 3


def lack_of_nodes(case: Case, failure: Failure) -> str:
    """Held room is the cause only if it would fit there. Otherwise the nodes are described without their holds."""
    bench, ignored = case.bench, case.ignored
    if held := held_for_others(case, case.place):
        return held
    if bench.ledger.held.keys() - ignored:
        placed = case.place(ignored := frozenset(bench.ledger.held))
        failure = placed if isinstance(placed, Failure) else failure
    bench.holds.show(ignored)
    headroom = case.headroom(ignored)
    message = bench.placer.message(case.need, case.ask, failure, headroom.fence(headroom.left()))
    later = sum(pod.expected for pod in case.ask.pods())
    if not later or case.need.begun or case.need.admission or bench.ledger.capacity.scalable:
        return message
    return (
        f"{message.rstrip('.')}. \n{later} of its pods are created only later, so an autoscaler adds no node for them "
        "unless a Pool with scaling lets the first ones start."
    )


def held_for_others(case: Case, place: Callable[[frozenset[str]], tuple[Binding, ...] | Failure | None]) -> str:
    """Return nothing unless it would fit but for holds. `place` is given those to ignore."""
    held, pins = case.bench.ledger.held, case.bench.holds.pins
    if not ((binding := held.keys() - case.ignored) and isinstance(placed := place(frozenset(held)), tuple)):
        return ""
    nodes = {each.node for each in placed}
    there = [key for key in binding if not nodes.isdisjoint(pins.get(key, ()))]
    return f"the room that it would fit is held for {_holders(case, there or list(binding))}"


def barred(message: Callable[[], str]) -> str:
    return f"{message().rstrip('.')}. \nIt has traded places with other work too often, so for now it evicts nobody."


def over_limit(case: Case, limit: Limit) -> str:
    """As with nodes, holds are named only where they are the cause."""
    held = case.bench.ledger.held
    headroom = case.headroom(held)
    left, wanted = headroom.left()[limit], case.ask.requests.get(limit.account[1], 0)
    holders = [key for key in held.keys() - case.ignored if headroom.counts(held[key], [limit])]
    if holders and wanted <= left:
        return f"{limit}, and what is left of that is held for {_holders(case, holders)}"
    taken, needed = (format_amount(limit.account[1], amount) for amount in (limit.amount - left, wanted))
    return f"{limit}, of which {taken} are taken, and {needed} more are needed"


def preempting(case: Case, hold: Hold) -> str:
    leaving = len(case.bench.holds.awaited(hold))
    return f"{case.need.title} waits for {leaving} pod(s) to leave the room that it has been given"


def with_hold(case: Case, hold: Hold, message: str) -> str:
    if hold.purpose is Purpose.PREEMPTION:
        return message
    if hold.purpose is Purpose.PROVISIONING:
        return f"{message.rstrip('.')}. \nIt is admitted on quota, and waits for pool {hold.pool} to grow."
    what, when = f"Room on {len(hold.nodes)} node(s)" if hold.nodes else "Quota", _when(case, hold)
    if not (when or case.need.shortfall):
        return message
    return (
        f"{message.rstrip('.')}. \n{what} is held for it{when or ', but not all that it waits for has a time limit'}."
    )


def _holders(case: Case, keys: list[str]) -> str:
    state = case.bench.state
    holds = {state.holds[key].workload: state.holds[key] for key in sorted(keys)}
    named = [
        title_of(state.workloads[key].workload()) + _when(case, hold)
        for key, hold in holds.items()
        if key in state.workloads
    ]
    more = f" and {len(named) - _MOST_NAMES} more" if len(named) > _MOST_NAMES else ""
    return "; ".join(named[:_MOST_NAMES]) + more


def _when(case: Case, hold: Hold) -> str:
    start = case.bench.holds.expected_start(hold)
    return "" if start is None else f", expected to start by {timestamp(start, 'seconds')}"
