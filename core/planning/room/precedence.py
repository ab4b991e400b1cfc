"""Whose held room a candidate may take: that of whoever it could evict, were they running."""

from moorage.core.model.resources import total
from moorage.core.planning.case import Case
from moorage.core.planning.queues.tally import Entry


def outranked_at_home(case: Case) -> frozenset[str]:
    if not (case.book.preemption and case.book.preemption[1].within):
        return frozenset()
    holds, priority = case.bench.holds, case.need.workload.priority
    return frozenset(
        key for key in case.bench.ledger.held_in.get(case.book.name, ()) if holds.priorities[key] < priority
    )


def outranked(case: Case) -> frozenset[str]:
    ledger = case.bench.ledger
    elsewhere = (key for queue, keys in ledger.held_in.items() if queue != case.book.name for key in keys)
    if not (ledger.held_in and case.could_reclaim):
        return outranked_at_home(case)
    return outranked_at_home(case).union(key for key in elsewhere if _outranks(case, key, ledger.held[key]))


def _outranks(case: Case, key: str, held: list[Entry]) -> bool:
    if held[0].workload == case.need.key or not case.plain_rights.outranks(held):
        return False
    other, requests = case.bench.ledger.book(held[0].queue), total(entry.requests for entry in held)
    return not (key in case.seniors and case.plain_rights.yields_to(other, requests, held[0].pools))
