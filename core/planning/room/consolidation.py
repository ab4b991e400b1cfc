"""Moves pods out of a waiting workload's way, if each of them fits elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from moorage.core.events import Bind, Evict, Held
from moorage.core.framework.eviction import Victim
from moorage.core.model.admission import Ground
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding
from moorage.core.model.resources import Resources, add
from moorage.core.model.workload import Member
from moorage.core.nodes.table import Mask
from moorage.core.planning.ask import Ask
from moorage.core.planning.case import Case
from moorage.core.planning.queues.headroom import Headroom
from moorage.core.planning.queues.tenancy import Place, merged
from moorage.core.planning.room.clearing import Clearing, Plan
from moorage.core.planning.room.leavers import Cost
from moorage.core.planning.room.preemption import decision_of
from moorage.core.planning.room.victims import Tenant, Victims
from moorage.core.reasons import UNSCHEDULABLE

_MOST_PLANS = 8


def consolidate(case: Case, most: int) -> Bind | Evict | Held | None:
    bench, table = case.bench, case.bench.memo.table
    bench.holds.show(case.ignored)
    for name, amount in case.ask.requests.items():
        # What a MIG profile costs in GPUs, no node need have.
        if (
            any(name in pod.requests for pod in case.ask.pods())
            and sum((table.allocatable(name) - table.requested(name)).clip(0)[table.in_pool].tolist()) < amount
        ):
            return None
    immovable: set[str] = set()
    for _ in range(_MOST_PLANS):
        movables = _Movables(case, immovable)
        with bench.memo.lifting():
            plan = Clearing(bench.fitter, bench.bare, case.ask, case.headroom(case.ignored), movables).run()
            case.wakes.by(movables.retry_at)
            if plan is None or sum(not pod.terminating for pod in plan.going) > most:
                return None
            homeless = _homeless(case, plan)
        if not homeless:
            return decision_of(case, plan, Ground.CONSOLIDATED, f"moved to open room for {case.need.title}")
        immovable.update(homeless)
    return None


def _homeless(case: Case, plan: Plan) -> list[str]:
    """Place the asker, and then each workload's moved pods. Name those of the first workload that do not fit."""
    bench, moved = case.bench, defaultdict[str, list[Member]](list)
    for pod in plan.going:
        if not pod.terminating and (workload := (member := bench.state.members[pod.key]).workload_key):
            moved[workload].append(replace(member, pod=replace(pod, node="", allotted=())))
    with bench.memo.trial():
        _settle(case, case.ask, plan.bindings)
        for workload, members in sorted(moved.items(), key=lambda item: (-len(item[1]), item[0])):
            assert members[0].membership is not None
            batches, topology = bench.placer.batches(members), members[0].membership.topology
            everyone = Counter(name for batch in batches for name in batch.sets for _ in batch.pods)
            ask = Ask(batches, everyone, topology, bench.placer.anchors(workload) if topology else ())
            headroom = Headroom(
                bench.ledger, bench.ledger.book(members[0].membership.queue), ask, (), bench.holds.windows
            )
            left = headroom.left(bench.state.members[member.pod.key].pod for member in members)
            fence = headroom.fence(left)
            bindings = None if headroom.exceeded(left) else bench.fitter.fit(ask, fence)
            if bindings is None or _is_coveted(case, bindings):
                return [member.pod.key for member in members]
            _settle(case, ask, bindings)
    return []


def _is_coveted(case: Case, bindings: tuple[Binding, ...]) -> bool:
    """Say whether some pod that already waits could take this room first, since it cannot be held."""
    bench, state = case.bench, case.bench.state
    nodes = {binding.node for binding in bindings}
    spaces = [add(state.nodes[node].allocatable, state.loads.get(node, NO_USAGE).requested, times=-1) for node in nodes]
    rows = [bench.memo.table.rows[node] for node in nodes]
    for key, entry in bench.ledger.pods.items():
        if "pending" not in entry.columns or entry.workload == case.need.key:
            continue
        member, told = state.members[key], state.causes.get(key)
        alone = member.membership is not None and member.membership.minimum <= 1
        fits = any(all(space.get(name, 0) >= amount for name, amount in entry.requests.items()) for space in spaces)
        if fits and (told is None or (alone and told.reason == UNSCHEDULABLE)):
            for batch in bench.placer.batches([member]):
                if bench.fitter.slots(batch)[rows].any():
                    case.wakes.on_anything = True
                    return True
    return False


def _settle(case: Case, ask: Ask, bindings: tuple[Binding, ...]) -> None:
    memo, pods = case.bench.memo, {pod.key: pod for pod in ask.pods()}
    for binding in bindings:
        memo.place(pods[binding.pod], memo.table.rows[binding.node], binding.allotment)


class _Movables(Victims):
    """Pods that something will start again, in a queue that will admit them, of no higher priority than the asker."""

    def __init__(self, case: Case, immovable: set[str]) -> None:
        super().__init__(case)
        self._priority = case.need.workload.priority
        self._immovable = immovable
        self._table = case.bench.memo.table
        self._free = {name: self._table.allocatable(name) - self._table.requested(name) for name in case.ask.most}
        self._roomy: dict[tuple[tuple[str, int], ...], Mask] = {}

    def _places(self) -> Iterator[Place]:
        lists = (places for footprints in self._ledger.tenancy.by_queue.values() for places in footprints.values())
        return takewhile(lambda place: place[0] <= self._priority, merged(lists))

    def _standing(self, tenant: Tenant, extra: bool) -> int | None:
        pod, book, priority = tenant.pod, tenant.book, tenant.gang.priority
        welcome = not (book.problem or book.children) and all(each.queue.state == "Open" for each in book.path)
        queued = book.queue.order == "StrictFIFO" and bool(book.total.pending)
        restartable = any(owner.controller for owner in pod.owners) and not pod.problem
        if queued or not (welcome and restartable) or priority > self._priority or pod.key in self._immovable:
            return None
        roomy, row = self._with_room_for(pod.requests), self._table.rows.get(pod.node)
        # A share may move to another device of its own node.
        return 0 if row is not None and (pod.share or np.count_nonzero(roomy) > roomy[row]) else None

    def _cost(self, victim: Victim) -> Cost:
        return (victim.priority,)

    def _with_room_for(self, requests: Resources) -> Mask:
        key = tuple((name, requests.get(name, 0)) for name in self._free)
        if key not in self._roomy:
            self._roomy[key] = np.logical_and.reduce([self._free[name] >= amount for name, amount in key if amount])
        return self._roomy[key]
