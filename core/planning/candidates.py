"""Splits a workload into what is placed in one go: its missing minimum, or else each pending pod alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.core.errors import PluginError
from moorage.core.model.pod import Cause
from moorage.core.model.workload import WHOLE, Member, Membership, Roster, Standing, Workload, minimums
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_WORKLOAD, WAITING_FOR_GANG

Rank = tuple[Any, ...]


class Need(NamedTuple):
    """What a workload with pending pods asks of the planner."""

    key: str
    workload: Workload
    rank: Rank
    # How many more pods must start together, in each pod set. Empty if they may start one by one.
    shortfall: Mapping[str, int]
    partly_bound: bool
    obstacle: Cause | None

    @property
    def together(self) -> bool:
        return bool(self.shortfall or self.obstacle)

    @property
    def title(self) -> str:
        return f"{self.workload.kind} {self.workload.namespace}/{self.workload.name}"


@dataclass(frozen=True, eq=False, slots=True)
class Candidate:
    need: Need
    members: tuple[Member, ...]

    @property
    def rank(self) -> Rank:
        return (*self.need.rank, self.members[0].pod.name)


def need_of(key: str, roster: Roster, policy: Policy) -> Need | None:
    declared = {membership for membership, _ in roster.having(Standing.PENDING)}
    if not declared:
        return None
    workload, started = roster.workload(), roster.count(Standing.STARTED)
    obstacle = _contradiction(workload, declared)
    least = {} if obstacle else minimums(next(iter(declared)))
    shortfall = {name: minimum - started[name] for name, minimum in least.items() if minimum > started[name]}
    partly_bound = bool(shortfall and started)
    if shortfall == {WHOLE: 1} and not partly_bound:
        shortfall = {}
    try:
        keys = _order_keys(workload, policy)
    except PluginError as error:
        keys, obstacle = [0] * len(policy.orders), error.cause
    rank = (not partly_bound, *keys, workload.created, workload.namespace, workload.name, workload.kind)
    need = Need(key, workload, rank, shortfall, partly_bound, obstacle)
    return need if obstacle or not shortfall else need._replace(obstacle=_absentees(need, least, roster))


def _contradiction(workload: Workload, declared: set[Membership]) -> Cause | None:
    if obstacles := [membership.obstacle for membership in declared if membership.obstacle]:
        return min(obstacles, key=lambda cause: (cause.reason, cause.message))
    if len({(membership.minimum, membership.pod_sets) for membership in declared}) == 1:
        return None
    sizes = sorted({membership.minimum for membership in declared})
    what = f"size: {', '.join(map(str, sizes))}" if len(sizes) > 1 else "pod sets"
    return Cause(
        INVALID_WORKLOAD, f"the pods of {workload.kind} {workload.namespace}/{workload.name} disagree on its {what}"
    )


def _absentees(need: Need, least: Mapping[str, int], roster: Roster) -> Cause | None:
    pending = roster.count(Standing.PENDING)
    for name, missing in need.shortfall.items():
        if pending[name] < missing:
            present = least[name] - missing + pending[name]
            role = f" in {name}" if name else ""
            message = f"{need.title} has {present} of the {least[name]} pods that it needs{role}"
            if out := roster.count(Standing.OUT)[name]:
                message += f", not counting {out} gated, failed or terminating"
            return Cause(WAITING_FOR_GANG, message)
    return None


def _order_keys(workload: Workload, policy: Policy) -> list[float]:
    keys = []
    for plugin, order in policy.orders:
        try:
            key = order.key(workload)
            if not isinstance(key, int | float) or key != key:
                raise TypeError(f"an order's key must be a number, not {key!r}")
        except Exception as error:
            raise PluginError(plugin, error) from error
        keys.append(key)
    return keys
