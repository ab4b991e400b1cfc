"""Splits a workload into scheduling units: its missing minimum as one, or else each pending pod alone."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core.errors import PluginError, blame
from moorage.core.model.limits import MOST_MEMBERS
from moorage.core.model.pod import Cause, Mention
from moorage.core.model.set_choice import SetChoice, has_choice
from moorage.core.model.workload import (
    USUAL,
    WHOLE,
    Conduct,
    Member,
    MemberPhase,
    Membership,
    Topology,
    Workload,
    enclosing_sets,
    minimums,
)
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.policy import Policy
from moorage.core.reasons import HELD, INVALID_WORKLOAD, WAITING_FOR_GANG

# A sort key. The lowest is tried first.
Rank = tuple[Any, ...]

# The subqueue that goes before all others. Each of those has the name of a queue.
URGENT = ""

_NO_SETS = frozenset[str]()


class PendingWorkload(NamedTuple):
    """A workload that has pending pods, summed up for the planner.

    Attributes:
        shortfall: How many more pods must start together, in each pod set. It is empty if they may start one by one.
        partly_bound: Some of its pods have started, but fewer than its minimum.
        obstacle: Why it cannot be tried at all, as when some of its pods are missing.
        admission: "Wanted" or "Granted" for a job that needs admission.
        conduct: Its overrides of the plugins' policy.
        taker: The user or the tenant whose turn it needs, if its queue has turns.
        left_out: The pod sets that it can do without, and whose pods are not to start now.
    """

    key: str
    workload: Workload
    rank: Rank
    shortfall: Mapping[str, int]
    partly_bound: bool
    obstacle: Cause | None
    topology: Topology | None
    admission: str
    conduct: Conduct
    taker: str | None
    left_out: frozenset[str] = frozenset()

    @property
    def together(self) -> bool:
        """Whether all its pending pods are one unit."""
        return bool(self.shortfall or self.obstacle or self.admission == "Wanted")

    @property
    def begun(self) -> bool:
        """Whether any of its pods have started."""
        return self.partly_bound or self.workload.running

    @property
    def order_keys(self) -> Rank:
        """Its rank without the last four keys, which are its age, namespace, name and kind."""
        return self.rank[:-4]

    @property
    def title(self) -> str:
        return title_of(self.workload)

    @property
    def mention(self) -> Mention:
        return mention_of(self.workload)


class SchedulingUnit:
    """What one cycle schedules: a pod, a gang's minimum, or a job that wants admission.

    Attributes:
        key: The key that its hold has or would have: the workload's, or that of a pod that starts alone.
        subqueue: Where it waits in the scheduling queue: under the name of its queue, or in URGENT.
        position: Its key in its subqueue: its rank, after its taker if there are turns there.
        cached_classes: The placer's cache: what of the cluster its members' shapes depend on, and their `PodClass`es.
    """

    __slots__ = ("cached_classes", "key", "members", "pending", "position", "rank", "subqueue")

    def __init__(self, pending: PendingWorkload, members: tuple[Member, ...]) -> None:
        self.pending = pending
        self.members = members
        first = members[0]
        self.rank: Rank = (*pending.rank, -first.membership.precedence if first.membership else 0, first.pod.name)
        self.key = pending.key if pending.together else members[0].pod.key
        # A nominated pod has evicted others, perhaps before a restart, and nobody else is to get their capacity.
        nominated = any(member.pod.nominated for member in members)
        urgent = pending.partly_bound or pending.admission == "Granted" or nominated
        self.subqueue = URGENT if urgent else pending.workload.queue
        self.position: Rank = self.rank if urgent or pending.taker is None else (pending.taker, self.rank)
        self.cached_classes: tuple[object, list[Any]] | None = None

    @property
    def candidates(self) -> Sequence[Member]:
        """The members that may be placed: those of no pod set that is left out."""
        if not (left_out := self.pending.left_out):
            return self.members
        return [
            each for each in self.members if each.membership and left_out.isdisjoint(enclosing_sets(each.membership))
        ]


def title_of(workload: Workload) -> str:
    return f"{workload.kind} {workload.namespace}/{workload.name}"


def mention_of(workload: Workload) -> Mention:
    return Mention(workload.namespace, title_of(workload), "workload")


def pending_workload_of(
    key: str,
    workload_pods: WorkloadPods,
    policy: Policy,
    usage_and_taker: Callable[[str, Workload, WorkloadPods], tuple[float, str | None]],
) -> PendingWorkload | None:
    """Sum up a workload, or return None if it has no pending pod.

    `usage_and_taker` gives its usage if its queue's order is Fair, and its taker if that has turns.
    """
    declared = {membership for membership, _ in workload_pods.having(MemberPhase.PENDING)}
    if not declared:
        return None
    workload, started = workload_pods.workload(), workload_pods.count(MemberPhase.STARTED)
    if wanting := {membership for membership in declared if membership.admission == "Wanted"}:
        # Whatever is left of an earlier admission has no part in the next.
        declared, started, workload = wanting, Counter(), replace(workload, running=False)
    if workload_pods.allocated and any(
        each.is_gang and each.obstacle and each.obstacle.reason == HELD for each in declared
    ):
        # A gang that runs would be released if it could not replace its members.
        declared = {
            replace(each, obstacle=None) if each.obstacle and each.obstacle.reason == HELD else each
            for each in declared
        }
    topologies = {traits.membership.topology for traits in workload_pods.groups if traits.phase is not MemberPhase.OUT}
    topologies.discard(None)
    obstacle = _contradiction(workload, declared, len(topologies))
    least = {} if obstacle else minimums(one := next(iter(declared)))
    shortfall = {name: minimum - started[name] for name, minimum in least.items() if minimum > started[name]}
    partly_bound, left_out = bool(shortfall and started), _NO_SETS
    if least and one.pod_sets and has_choice(one):
        choice = SetChoice(one, started, workload_pods.count(MemberPhase.PENDING))
        shortfall, partly_bound = choice.shortfall(), bool(started and choice.lack(WHOLE))
        least = {name: started[name] + missing for name, missing in shortfall.items()}
        left_out = frozenset(choice.left_out(shortfall))
    # A gang that needs its minimum only to start can use each further pod that fits.
    one_by_one = all(each.start_only for each in declared) if partly_bound else shortfall == {WHOLE: 1}
    if one_by_one:
        shortfall = {}
    if (conduct := workload_pods.conduct).own_priorities:
        priorities = (traits.priority for traits in workload_pods.groups if traits.phase is MemberPhase.PENDING)
        workload = replace(workload, priority=max(priorities))
    ranked = workload
    # Pods that have succeeded count towards the minimum, but a job with no others must not wait behind every new one.
    has_minimum = workload.running and conduct.by_minimum and bool(workload_pods.allocated)
    if not conduct.by_priority or has_minimum != workload.running:
        ranked = replace(workload, priority=workload.priority * conduct.by_priority, running=has_minimum)
    try:
        keys = _order_keys(ranked, policy)
    except PluginError as error:
        keys, obstacle = [0] * len(policy.orders), error.cause
    usage, taker = usage_and_taker(key, workload, workload_pods)
    rank = (not partly_bound, *keys, usage, workload.created, workload.namespace, workload.name, workload.kind)
    topology = topologies.pop() if len(topologies) == 1 else None
    admission = max(membership.admission for membership in declared)
    pending = PendingWorkload(
        key, workload, rank, shortfall, partly_bound, obstacle, topology, admission, conduct, taker, left_out
    )
    if obstacle or not shortfall:
        return pending
    return pending._replace(obstacle=_too_few_pods(pending, least, workload_pods))


def _contradiction(workload: Workload, declared: set[Membership], topologies: int) -> Cause | None:
    """Return an obstacle that some pod declares, or else what the pods disagree on, if anything."""
    if obstacles := [membership.obstacle for membership in declared if membership.obstacle]:
        return min(obstacles, key=lambda cause: (cause.reason, cause.message))
    if len(declared) == 1 and topologies <= 1:
        return None
    if len(sizes := sorted({membership.minimum for membership in declared})) > 1:
        what = f"size: {', '.join(map(str, sizes))}"
    elif len({membership.pod_sets for membership in declared}) > 1:
        what = "pod sets"
    elif len(queues := sorted({membership.queue for membership in declared})) > 1:
        what = f"queue: {', '.join(queues)}"
    elif len({membership.preemptible for membership in declared if membership.conduct == USUAL}) > 1:
        what = "being preemptible"
    elif topologies > 1:
        what = "topology"
    else:
        return None
    return Cause(INVALID_WORKLOAD, f"the pods of {title_of(workload)} disagree on its {what}")


def _too_few_pods(pending: PendingWorkload, least: Mapping[str, int], workload_pods: WorkloadPods) -> Cause | None:
    """Say why the gang's pending pods cannot make up its minimum, if that is so."""
    if (size := max(least.values())) > MOST_MEMBERS:
        return Cause(INVALID_WORKLOAD, f"{pending.title} needs {size:,} pods, and a gang may have {MOST_MEMBERS:,}")
    waiting = workload_pods.count(MemberPhase.PENDING)
    for name, missing in pending.shortfall.items():
        if waiting[name] < missing:
            present = least[name] - missing + waiting[name]
            role = f" in {name}" if name else ""
            message = f"{pending.title} has {present} of the {least[name]} pods that it needs{role}"
            if out := workload_pods.count(MemberPhase.OUT)[name]:
                message += f", not counting {out} gated, failed or terminating"
            return Cause(WAITING_FOR_GANG, message)
    return None


def _order_keys(workload: Workload, policy: Policy) -> list[float]:
    keys = []
    for plugin, order in policy.orders:
        with blame(plugin):
            key = order.key(workload)
            if not isinstance(key, int | float) or key != key:
                raise TypeError(f"an order's key must be a number, not {key!r}")
        keys.append(key)
    return keys


def incomplete_set(unit: SchedulingUnit) -> Cause | None:
    """Say why a pod cannot start, if it is in an extra pod set that lacks some of its pods."""
    if not unit.pending.left_out or unit.candidates:
        return None
    membership = unit.members[0].membership
    assert membership is not None
    (name,) = unit.pending.left_out.intersection(enclosing_sets(membership))
    return Cause(WAITING_FOR_GANG, f"{unit.pending.title} has too few pods in {name}, which start together")


def unreadable(unit: SchedulingUnit) -> Cause | None:
    """Blame a pod that could not be decoded, unless its gang can do without it."""
    broken = next((member.pod for member in unit.candidates if member.pod.problem), None)
    if broken is None:
        return None
    memberships = [member.membership for member in unit.candidates if not member.pod.problem]
    readable = Counter(name for membership in memberships if membership for name in enclosing_sets(membership))
    if Counter(unit.pending.shortfall or {WHOLE: 1}) <= readable:
        return None
    return Cause(INVALID_WORKLOAD, f"pod {broken.name} cannot be read: {broken.problem}")
