"""Places a run of single pods in one step, so that the caches catch up once for the run and not once for each pod.

It changes no decision. Each bind of a run is the one that a cycle would give after the binds before it, and the rest of
the run is dropped as soon as the state changes in any other way. So it is used only where a bind can alter nothing
that the next pod depends on but the load of its node.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice

from moorage.core.errors import PluginError
from moorage.core.events import Bind
from moorage.core.model.objects import POD
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.context import CycleContext
from moorage.core.planning.cycle import why_not_tried, with_queue_terms
from moorage.core.planning.queue.scheduling_queue import SchedulingQueue
from moorage.core.planning.unit import URGENT, SchedulingUnit
from moorage.core.state.cluster import JOB, ChangeLog, ClusterState

# So many take about 10 ms, in which the event loop waits.
_LONGEST_RUN = 64


class Lookahead:
    """The binds that are to follow the last decision, if nothing else happens.

    Attributes:
        _last: The bind that was given out last, and the change log of the state that it was decided in.
        _since, _until: The times between which the run holds.
        _length: How long the next run may be. It doubles with each that is used up, and starts again after one that is
            dropped, so that a cluster in which other things keep happening wastes little.
    """

    def __init__(self) -> None:
        self._binds: deque[Bind] = deque()
        self._last: tuple[Bind, ChangeLog] | None = None
        self._since = self._until = 0.0
        self._length = 0

    def peek(self, state: ClusterState, now: float) -> Bind | None:
        """Return the next bind of the run, if the last one is all that has happened since it was decided."""
        if self._last is None:
            return None
        last, change_log = self._last
        if not (self._since <= now < self._until and _is_only_bound(last, change_log, state)):
            self._last, self._length = None, 0
            self._binds.clear()
        elif not self._binds:
            self._last, self._length = None, min(2 * self._length + 1, _LONGEST_RUN)
        return self._binds[0] if self._binds else None

    def take(self, state: ClusterState) -> Bind:
        """Give out the bind that `peek` has just returned."""
        bind = self._binds.popleft()
        self._last = bind, state.change_log
        return bind

    def follow(
        self,
        ctx: CycleContext,
        bind: Bind,
        queue: SchedulingQueue,
        context: Callable[[SchedulingUnit], CycleContext],
        next_timer: Callable[[], float | None],
    ) -> None:
        """Place the units behind the one that `bind` has just been decided for, up to the first that needs a cycle."""
        if not (_is_independent(ctx) and (followers := queue.in_fixed_order(ctx.unit)) and _is_steady(ctx)):
            return
        self._last, self._since, self._until = (bind, ctx.state.change_log), ctx.now, ctx.now + ctx.time_limit
        if not self._length:
            return
        self._until, node_cache = min(self._until, next_timer() or self._until), ctx.cache.node_cache
        with node_cache.trial():
            for unit in islice(followers, self._length):
                (binding,) = bind.bindings
                if binding.allotment:
                    return
                node_cache.place(ctx.request.pod_classes[0].pods[0], node_cache.table.rows[binding.node])
                ctx = context(unit)
                if (following := _place(ctx)) is None:
                    return
                self._binds.append(bind := following)
                self._until = min(self._until, ctx.now + ctx.time_limit)


def _place(ctx: CycleContext) -> Bind | None:
    try:
        if why_not_tried(ctx) or not _is_independent(ctx) or _is_voted_on_by_usage(ctx):
            return None
        places = ctx.cache.node_finder.fit(ctx.request)
    except PluginError:
        # Its own cycle will say so.
        return None
    return with_queue_terms(ctx, Bind(ctx.pending.key, places)) if places else None


def _is_voted_on_by_usage(ctx: CycleContext) -> bool:
    votes = ctx.cache.votes
    return votes.apply_to(ctx.cache.queues.info(ctx.queue_node)) and any(votes.watched(ctx.applicant))


def _is_only_bound(bind: Bind, before: ChangeLog, state: ClusterState) -> bool:
    (binding,) = bind.bindings
    member = state.members.get(binding.pod)
    if member is None or member.pod.node != binding.node or member.phase is not MemberPhase.STARTED:
        return False
    link, changed = state.change_log, list[tuple[str, str] | None]()
    while link is not before and link.earlier is not None and len(changed) < 3:
        changed.append(link.change)
        link = link.earlier
    return link is before and changed in ([(POD.id, binding.pod)], [(POD.id, binding.pod), (JOB, member.job)])


def _is_steady(ctx: CycleContext) -> bool:
    """Say whether more pods can start in the unit's queue without bearing on any limit, share or hold."""
    cache, queue_node, queues = ctx.cache, ctx.queue_node, ctx.cache.queues
    if (
        ctx.state.holds
        or ctx.state.below_min_since
        or ctx.state.admission_statuses
        or cache.quota_cache.declared.reservations
    ):
        return False
    if queue_node.limited or queue_node.by_user or queue_node.budgeted or queue_node.queue.order != "FIFO":
        return False
    if queues.several_in_use and (queues.shares.scarce or cache.quota_cache.capacity.pools or queue_node.share_bound):
        return False
    return not (queues.enqueuer.has_waiting or cache.votes.undeclared)


def _is_independent(ctx: CycleContext) -> bool:
    """Say whether it is one pod whose start moves no other in the queue, and whose rules declare what they read."""
    pending = ctx.pending
    if pending.together or pending.topology or pending.admission or ctx.unit.subqueue == URGENT:
        return False
    workload_pods = ctx.state.workloads[pending.key]
    if pending.workload.running and workload_pods.allocated:
        keeps_order = not pending.conduct.own_priorities
    else:
        keeps_order = sum(map(len, workload_pods.groups.values())) == 1
    pod_class = ctx.request.pod_classes[0]
    return keeps_order and pod_class.shape.is_declared and not (pod_class.shape.prechecks or pod_class.pods[0].expected)
