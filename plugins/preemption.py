"""Evicts lower priorities in the same queue, and reclaims what other queues have borrowed."""

from moorage.core.api import About, Preemption, Victim, hookimpl


@hookimpl
def moorage_about() -> About:
    return About(rank=300)


@hookimpl
def moorage_tactics() -> list[Preemption]:
    return [
        Preemption(name="Always", within=True, across=True, cost=_cost),
        Preemption(name="WithinQueue", within=True, across=False, cost=_cost),
        Preemption(name="AcrossQueues", within=False, across=True, cost=_cost),
        Preemption(name="Never", within=False, across=False, cost=_cost),
    ]


def _cost(victim: Victim) -> tuple[float, ...]:
    """One queue's priorities mean nothing in another, except in the dialects' trees, which have their own rules."""
    by_priority = victim.queue.path[-1].spec.apart or (
        victim.asker and victim.asker.spec.name == victim.queue.spec.name
    )
    return victim.worth, not victim.extra, victim.priority if by_priority else 0
