"""Says whether pending pods only replace what a running gang has lost, and so start on the gang's terms."""

import math

from moorage.core.model.gpus import cost_of
from moorage.core.model.resources import Resources, total
from moorage.core.model.start_terms import StartTerms
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.state.cluster import ClusterState


def terms_to_inherit(unit: SchedulingUnit, needed: Resources, state: ClusterState, now: float) -> StartTerms | None:
    """Return a running member's terms, if the unit asks for no more resources or time than the gang was given.

    `needed` is the most that its pods could take as they start together. The terms lapse when the gang's first time
    limit is up, or a gang could run for ever by replacing each member in turn.
    """
    running = state.workloads[unit.pending.key].running()
    agreed = (terms for member in running if (terms := state.start_terms.get(member.pod.key)))
    terms = max(agreed, key=lambda each: sum(each.gang.size.values()) if each.gang else -1, default=None)
    if terms is None or terms.queue not in ("", unit.pending.workload.queue):
        return None
    limit = terms.time_limit or math.inf
    if any(member.membership and (member.membership.time_limit or 0) > limit for member in unit.members):
        return None
    held = [cost_of(member.pod) for member in running]
    if terms.gang is None:
        # No size was recorded, as for a gang that an earlier release started.
        like_others = (any(_is_within(cost_of(member.pod), other) for other in held) for member in unit.members)
        return terms if all(like_others) else None
    return terms if terms.gang.covers(total([*held, needed])) and now < terms.gang.began + limit else None


def _is_within(amounts: Resources, most: Resources) -> bool:
    return all(amount <= most.get(name, 0) for name, amount in amounts.items())
