"""The smallest changes that would start a workload now. Each is made in a fork, and kept only if the planner agrees."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from moorage.core.errors import near_matches
from moorage.core.framework.queues import Queue
from moorage.core.insight.answers import Change, Suggestion
from moorage.core.insight.context import QueryContext
from moorage.core.insight.forecast.changes import Action, apply_change, describe
from moorage.core.insight.forecast.goal import Goal
from moorage.core.insight.status import Status, job_of
from moorage.core.insight.targets import Target
from moorage.core.model.gpus import cost_of
from moorage.core.model.node import Node
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.diagnosis import Shortage
from moorage.core.reasons import INVALID_QUEUE
from moorage.core.simulation.api_server import PRIORITY_CLASS

Changes = list[Change]

_MOST_OF_A_KIND = 3
# Others that wait may take what is added first, so up to so many times its own need are tried.
_MOST_TIMES = 64
_STEPS = {"cpu": 100, "memory": 2**26, "ephemeral-storage": 2**30}
# To ask for less than this part would be another job.
_SMALLEST_PART = 8
_PARTS = 40
# From here on, classes are the system's and Moorage's own.
_SYSTEM_PRIORITY = 1_000_000_000


class Suggester:
    def __init__(
        self, context: QueryContext, target: Target, status: Status, shortages: Sequence[Shortage], goal: Goal
    ) -> None:
        """`target` is the whole workload, even where the goal is one of its pods."""
        self._context = context
        self._state = context.state
        self._target = target
        self._status = status
        self._shortages = shortages
        self._goal = goal
        job = job_of(target)
        waiting = [each.pod for each in target.members if not (each.pod.node or each.pod.finished)]
        self._pods = waiting or [role.template for role in (job.roles if job else ())]
        path = [each for each in context.planner.view(self._state).queues() if each.spec.name == status.queue]
        self._queues: list[Queue] = [each.spec for each in path[0].path] if path else []
        self._most_times = min(_MOST_TIMES, max(len(self._state.causes) - len(waiting), 0))
        # For what works: how many pods it evicts, and how many of its own it leaves waiting.
        self._effects: dict[tuple[Change, ...], tuple[int, int] | None] = {}

    def each(self) -> Iterator[Suggestion]:
        """Those that its owner can make come first."""
        if not self._pods:
            return
        own = [self._edits, self._time_limit]
        # To submit it again would end the pods that run.
        own += [] if self._status.placed else [self._rewrites, self._lower_requests, self._fewer_pods, self._priority]
        for search in (*own, self._queue_edits, self._more_quota_or_nodes, self._uncordoning):
            for changes in search():
                yield self._suggestion(changes)

    def corrections(self) -> Changes:
        """List what must be put right first, even if that alone starts nothing."""
        ours = self._context.policy.record.scheduler_names
        if self._status.cause.reason == INVALID_QUEUE:
            view = self._context.planner.view(self._state)
            leaves = [each.spec.name for each in view.queues() if each.declared and not each.children]
            near = near_matches(self._status.queue, leaves, _MOST_OF_A_KIND)
            return [Change(action=Action.SET_QUEUE, value=name) for name in near]
        astray = not (self._status.pending or self._status.placed) and any(
            pod.scheduler not in ours for pod in self._pods
        )
        return [Change(action=Action.SET_SCHEDULER_NAME, value=ours[0])] if astray else []

    def _suggestion(self, changes: Changes) -> Suggestion:
        effects = self._effects[tuple(changes)]
        assert effects is not None
        evicts, left = effects
        partly = f" (it starts in part, and {left} pod(s) still wait)" if left else ""
        return Suggestion(message=describe(changes) + partly, changes=changes, evicts=evicts)

    def _works(self, changes: Changes) -> bool:
        if (key := tuple(changes)) not in self._effects:
            fork = self._context.fork()
            for change in changes:
                apply_change(change, self._target, fork)
            self._effects[key] = None
            if self._goal.is_met_now(fork):
                left = sum(each.phase is MemberPhase.PENDING for each in self._goal.members(fork.state))
                self._effects[key] = sum(len(evict.victims) for _, evict, _ in fork.evictions), left
        return self._effects[key] is not None

    def _working(self, changes: Iterator[Change]) -> Iterator[Changes]:
        return filter(self._works, ([change] for change in changes))

    def _least(self, changes: Callable[[int], Changes], most: int) -> Iterator[Changes]:
        """Bisect for the first of so many steps that works, if the first or the last does."""
        low, high = 0, 0 if self._works(changes(0)) else most
        if not self._works(changes(high)):
            return
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._works(changes(middle)) else (middle, high)
        yield changes(high)

    def _edits(self) -> Iterator[Changes]:
        job, changes = job_of(self._target), self.corrections()
        if job and job.suspended and self._target.source and not self._status.pending:
            changes.append(Change(action=Action.RESUME))
        if (pending := self._status.pending) and pending.membership and pending.membership.topology:
            changes.append(Change(action=Action.DROP_TOPOLOGY))
        return self._working(iter(changes))

    def _time_limit(self) -> Iterator[Changes]:
        """Work that ends before a reservation begins may use its room."""
        context, pending = self._context, self._status.pending
        own = (pending.membership.time_limit if pending and pending.membership else 0) or math.inf
        starts = (context.planner.expected_start(self._state, hold) for hold in self._state.holds.values())
        # In whole minutes, less one in which to make the change.
        limits = {(start - context.now) // 60 * 60 - 60 for start in starts if start is not None}
        longest = sorted((limit for limit in limits if 0 < limit < own), reverse=True)[:_MOST_OF_A_KIND]
        changes = (Change(action=Action.SET_TIME_LIMIT, value=format_seconds(limit)) for limit in longest)
        return islice(self._working(changes), 1)

    def _rewrites(self) -> Iterator[Changes]:
        pods = self._pods if self._status.pending else []
        changes = [Change(action=Action.DROP_NODE_SELECTOR)] * any(pod.node_terms is not None for pod in pods)
        changes += [Change(action=Action.DROP_POD_AFFINITY)] * any(pod.affinity or pod.spread for pod in pods)
        taints = {taint for node in self._state.nodes.values() for taint in node.taints}
        # Kubernetes' own say that a node is unwell.
        keys = {
            each.key for each in taints if "kubernetes.io/" not in each.key and not all(map(each.tolerated_by, pods))
        }
        changes += [Change(action=Action.TOLERATE, target=key) for key in sorted(keys)[:_MOST_OF_A_KIND]]
        return self._working(iter(changes))

    def _lower_requests(self) -> Iterator[Changes]:
        """All are lowered in step only where no one by itself will do."""
        resources = sorted({name for pod in self._pods for name in pod.requests} - {"pods"})
        asked = {name: max(pod.requests.get(name, 0) for pod in self._pods) for name in resources}
        alone = False
        for resource, amount in asked.items():
            step = _STEPS.get(resource, 1)
            highest, lowest = (amount - 1) // step, max(-(-amount // _SMALLEST_PART // step), 1)
            for changes in (
                self._least(partial(_lowered, resource, highest, step), highest - lowest) if highest >= lowest else ()
            ):
                alone = True
                yield changes
        if not alone and len(_all_lowered(asked, _PARTS - 1 - _PARTS // _SMALLEST_PART)) > 1:
            yield from self._least(partial(_all_lowered, asked), _PARTS - 1 - _PARTS // _SMALLEST_PART)

    def _fewer_pods(self) -> Iterator[Changes]:
        job, pending = job_of(self._target), self._status.pending
        if job and job.roles and self._target.source:
            role = max(job.roles, key=lambda role: role.count)
            change, size = Change(action=Action.SHRINK, target=role.name), role.count
        else:
            change = Change(action=Action.SET_GANG_SIZE)
            size = min(pending.membership.minimum, len(self._pods) + 1) if pending and pending.membership else 1
        if size > 1:
            yield from self._least(lambda step: [replace(change, value=str(size - 1 - step))], size - 2)

    def _priority(self) -> Iterator[Changes]:
        own = max(pod.priority for pod in self._pods)
        classes = ((each.extra.get("value", 0), name) for name, each in self._state.objects(PRIORITY_CLASS).items())
        if higher := [name for value, name in sorted(classes) if own < value < _SYSTEM_PRIORITY]:
            yield from self._least(
                lambda at: [Change(action=Action.SET_PRIORITY_CLASS, value=higher[at])], len(higher) - 1
            )

    def _queue_edits(self) -> Iterator[Changes]:
        if closed := [
            Change(action=Action.OPEN_QUEUE, target=each.name) for each in self._queues if each.state != "Open"
        ]:
            yield from filter(self._works, [closed])
        for name, most in ((each.name, each.max_running) for each in self._queues if each.max_running is not None):
            yield from self._least(partial(_more_running, name, most), self._most_times)

    def _more_quota_or_nodes(self) -> Iterator[Changes]:
        """Where a limit binds, nodes are sought only if lifting that is not enough."""
        if self._shortages and (lifted := next(self._least(self._raised, self._most_times), None)):
            yield lifted
            return
        most = len(self._pods) + self._most_times
        for node in self._models():
            plenty = _with_nodes([], node.name, most)
            for *quota, _ in self._least(partial(self._raised, beside=plenty), self._most_times):
                yield from self._least(partial(_with_nodes, quota, node.name), most)
                return

    def _raised(self, times: int, beside: Sequence[Change] = ()) -> Changes:
        own, changes = self._queues[0] if self._queues else None, {}
        for each in sorted(self._shortages, key=lambda each: each.short_by):
            (pool, resource), more = each.account, each.short_by + times * each.needed
            if own and own.admission:
                action, queue, amount = Action.RAISE_QUOTA, own.name, own.guarantee.get(each.account, 0) + more
            else:
                action, queue, amount = Action.RAISE_LIMIT, each.queue, each.limit + more
            value = format_amount(resource, amount)
            changes[queue, each.account] = Change(
                action=action, target=queue, resource=resource, pool=pool, value=value
            )
        return [*changes.values(), *beside]

    def _models(self) -> list[Node]:
        """Choose one node of each of the smallest types that could take its largest pod."""
        pod = max(self._pods, key=lambda pod: sorted(pod.requests.items(), reverse=True))
        admission = self._queues[0].admission if self._queues else None
        flavors = [flavor.labels for group in admission.groups for flavor in group.flavors] if admission else [{}]
        types: dict[object, Node] = {}
        for _, node in sorted(self._state.nodes.items()):
            kind = (frozenset(node.allocatable.items()), self._context.policy.devices.model_on(node), node.taints)
            if kind not in types and not node.unschedulable and _could_take(node, pod):
                types |= {kind: node} if any(labels.items() <= node.labels.items() for labels in flavors) else {}
        return sorted(types.values(), key=lambda node: sorted(node.allocatable.items(), reverse=True))[:_MOST_OF_A_KIND]

    def _uncordoning(self) -> Iterator[Changes]:
        cordoned = (node for _, node in sorted(self._state.nodes.items()) if node.unschedulable)
        fitting = (node for node in cordoned if any(_could_take(node, pod) for pod in self._pods[:_MOST_TIMES]))
        changes = (Change(action=Action.UNCORDON, target=node.name) for node in islice(fitting, _MOST_OF_A_KIND))
        return islice(self._working(changes), 1)


def _could_take(node: Node, pod: Pod) -> bool:
    """It only spares trials."""
    large = all(node.allocatable.get(name, 0) >= amount for name, amount in cost_of(pod).items())
    taints = (each for each in node.taints if each.effect != "PreferNoSchedule" and "kubernetes.io/" not in each.key)
    selected = pod.node_terms is None or any(term.matches(node.name, node.labels) for term in pod.node_terms)
    # A flavor may give a job that is yet to be admitted its tolerations.
    return large and selected and (pod.expected or all(taint.tolerated_by(pod) for taint in taints))


def _lowered(resource: str, highest: int, size: int, step: int) -> Changes:
    value = format_amount(resource, (highest - step) * size)
    return [Change(action=Action.LOWER_REQUEST, resource=resource, value=value)]


def _all_lowered(asked: Mapping[str, int], step: int) -> Changes:
    sizes = {name: _STEPS.get(name, 1) for name in asked}
    units = {name: max(amount * (_PARTS - 1 - step) // _PARTS // sizes[name], 1) for name, amount in asked.items()}
    lower = (name for name in asked if units[name] * sizes[name] < asked[name])
    return [change for name in lower for change in _lowered(name, units[name], sizes[name], 0)]


def _more_running(queue: str, most: int, step: int) -> Changes:
    return [Change(action=Action.RAISE_MAX_RUNNING, target=queue, value=str(most + 1 + step))]


def _with_nodes(first: Changes, node: str, step: int) -> Changes:
    return [*first, Change(action=Action.ADD_NODES, target=node, value=str(step + 1))]
