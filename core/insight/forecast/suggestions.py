"""The smallest changes that would start a workload now. Each is made in a fork, and kept only if the planner agrees."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from moorage.core.errors import near_matches
from moorage.core.framework.queues import Queue
from moorage.core.insight.answers import Change, Suggestion
from moorage.core.insight.context import QueryContext
from moorage.core.insight.forecast.changes import Action, apply_change, describe
from moorage.core.insight.forecast.expected_start import Goal
from moorage.core.insight.forecast.queue_rules import REASONS, QueueRules
from moorage.core.insight.status import Status, job_of
from moorage.core.insight.targets import Target
from moorage.core.model.gpus import cost_of
from moorage.core.model.node import Node
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import format_amount, format_seconds
from moorage.core.model.workload import MemberPhase
from moorage.core.planning.messages import Shortage
from moorage.core.reasons import HELD, INVALID_QUEUE, OVER_TIME_LIMIT
from moorage.core.simulation.api_server import PRIORITY_CLASS

Changes = list[Change]

_MOST_OF_A_KIND = 3
_MOST_RESERVATIONS = 10
# Others that wait may take what is added first, so up to so many times its own need are tried.
_MOST_TIMES = 64
_STEPS = {"cpu": 100, "memory": 2**26, "ephemeral-storage": 2**30}
# To ask for less than this part would be another job.
_SMALLEST_PART = 8
_PARTS = 40
# From here on, classes are the system's and Moorage's own.
_SYSTEM_PRIORITY = 1_000_000_000


class Suggester:
    """Searches for the changes that would start one workload.

    `_effects` has each set of changes that was tried: None if it failed, or else how many pods it evicts and how many
    of the workload's own it leaves waiting.
    """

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
        self._rules = QueueRules(context, target, status)
        self._most_times = min(_MOST_TIMES, max(len(self._state.causes) - len(waiting), 0))
        self._effects: dict[tuple[Change, ...], tuple[int, int] | None] = {}

    def each(self, *applied: Change) -> Iterator[Suggestion]:
        """Yield the suggestions, first those that the workload's owner can make. Each begins with what is `applied`."""
        if not self._pods:
            return
        own = [self._edits, self._time_limit]
        # To submit it again would end the pods that run.
        if not self._status.placed:
            own += [self._relaxed_constraints, self._lower_requests, self._fewer_pods, self._priority]
        for search in (*own, self._queue_edits, self._more_quota_or_nodes, self._uncordoning):
            for changes in search():
                yield self._suggestion(changes, applied)

    def corrections(self) -> Changes:
        """List the fixes that must come first even if they alone start nothing, as for a misspelt queue or a hold."""
        if self._status.cause.reason == HELD:
            return [Change(action=Action.RELEASE_HOLD)]
        if self._status.cause.reason == OVER_TIME_LIMIT and self._rules.longest:
            return [Change(action=Action.SET_TIME_LIMIT, value=format_seconds(self._rules.longest))]
        ours = self._context.policy.record.scheduler_names
        if self._status.cause.reason == INVALID_QUEUE:
            view = self._context.planner.view(self._state)
            leaves = [each.spec.name for each in view.queues() if each.declared and not each.children]
            near = near_matches(self._status.queue, leaves, _MOST_OF_A_KIND)
            return [Change(action=Action.SET_QUEUE, value=name) for name in near]
        if self._status.pending or self._status.placed or all(pod.scheduler in ours for pod in self._pods):
            return []
        return [Change(action=Action.SET_SCHEDULER_NAME, value=ours[0])]

    def _suggestion(self, changes: Changes, applied: Sequence[Change]) -> Suggestion:
        effects = self._effects[tuple(changes)]
        assert effects is not None
        evicts, left = effects
        partly = f" (it starts in part, and {left} pod(s) still wait)" if left else ""
        changes = [*applied, *changes]
        return Suggestion(message=describe(changes) + partly, changes=changes, evicts=evicts)

    def _works(self, changes: Changes) -> bool:
        """Try changes in a fork, and say whether the workload starts."""
        if (key := tuple(changes)) not in self._effects:
            fork = self._context.fork()
            for change in changes:
                apply_change(change, self._target, fork)
            self._effects[key] = None
            if self._goal.is_met_now(fork):
                left = sum(each.phase is MemberPhase.PENDING for each in self._goal.members(fork.state))
                self._effects[key] = sum(len(each.evict.victims) for each in fork.evictions), left
        return self._effects[key] is not None

    def _working(self, changes: Iterable[Change]) -> Iterator[Changes]:
        return filter(self._works, ([change] for change in changes))

    def _bisect(self, changes: Callable[[int], Changes], most: int) -> Iterator[Changes]:
        """Yield the changes of the lowest step up to `most` that works. If neither end works, yield nothing."""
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
        return self._working(changes)

    def _time_limit(self) -> Iterator[Changes]:
        """Try time limits with which it ends before room or nodes are kept for others, or within its budget."""
        if self._status.cause.reason == OVER_TIME_LIMIT:
            return iter(())
        context, own, covered = self._context, self._rules.time_limit, self._rules.covered_seconds()
        starts = [context.planner.expected_start(self._state, hold) for hold in self._state.holds.values()]
        calendar = context.planner.view(self._state).reservations()
        # In whole minutes, less one in which to make the change.
        limits = {(start - context.now) // 60 * 60 - 60 for start in starts if start is not None}
        longest = sorted((limit for limit in limits if 0 < limit < own), reverse=True)[:_MOST_OF_A_KIND]
        before = sorted({(each.start - context.now) // 60 * 60 - 60 for each in calendar})
        others = [limit for limit in before if 0 < limit < own][:_MOST_RESERVATIONS]
        others += [covered // 60 * 60] if 60 <= covered < own else []
        longest = sorted({*longest, *others}, reverse=True)
        changes = (Change(action=Action.SET_TIME_LIMIT, value=format_seconds(limit)) for limit in longest)
        return islice(self._working(changes), 1)

    def _relaxed_constraints(self) -> Iterator[Changes]:
        pods = self._pods if self._status.pending else []
        changes = [Change(action=Action.DROP_NODE_SELECTOR)] * any(pod.node_terms is not None for pod in pods)
        changes += [Change(action=Action.DROP_POD_AFFINITY)] * any(pod.affinity or pod.spread for pod in pods)
        taints = {taint for node in self._state.nodes.values() for taint in node.taints}
        # Kubernetes' own taints say that a node is unhealthy, so they are never suggested.
        untolerated = (each.key for each in taints if not all(map(each.tolerated_by, pods)))
        keys = {key for key in untolerated if "kubernetes.io/" not in key}
        changes += [Change(action=Action.TOLERATE, target=key) for key in sorted(keys)[:_MOST_OF_A_KIND]]
        return self._working(changes)

    def _lower_requests(self) -> Iterator[Changes]:
        """Lower each request alone, or all together if no single one will do."""
        # What a claim asks for is no request that could be lowered.
        requests = [pod.needing(None).requests for pod in self._pods]
        resources = sorted({name for each in requests for name in each} - {"pods"})
        asked = {name: max(each.get(name, 0) for each in requests) for name in resources}
        alone = False
        for resource, amount in asked.items():
            step = _STEPS.get(resource, 1)
            highest, lowest = (amount - 1) // step, max(-(-amount // _SMALLEST_PART // step), 1)
            if highest < lowest:
                continue
            for changes in self._bisect(partial(_lowered, resource, highest, step), highest - lowest):
                alone = True
                yield changes
        if not alone and len(_all_lowered(asked, _PARTS - 1 - _PARTS // _SMALLEST_PART)) > 1:
            yield from self._bisect(partial(_all_lowered, asked), _PARTS - 1 - _PARTS // _SMALLEST_PART)

    def _fewer_pods(self) -> Iterator[Changes]:
        job, pending = job_of(self._target), self._status.pending
        if job and job.roles and self._target.source:
            role = max(job.roles, key=lambda role: role.count)
            change, size = Change(action=Action.SHRINK, target=role.name), role.count
        else:
            change = Change(action=Action.SET_GANG_SIZE)
            size = min(pending.membership.minimum, len(self._pods) + 1) if pending and pending.membership else 1
        if size > 1:
            yield from self._bisect(lambda step: [replace(change, value=str(size - 1 - step))], size - 2)

    def _priority(self) -> Iterator[Changes]:
        own = max(pod.priority for pod in self._pods)
        classes = ((each.extra.get("value", 0), name) for name, each in self._state.objects(PRIORITY_CLASS).items())
        if higher := [name for value, name in sorted(classes) if own < value < _SYSTEM_PRIORITY]:
            changes = [Change(action=Action.SET_PRIORITY_CLASS, value=name) for name in higher]
            yield from self._bisect(lambda at: [changes[at]], len(changes) - 1)

    def _queue_edits(self) -> Iterator[Changes]:
        closed = [Change(action=Action.OPEN_QUEUE, target=each.name) for each in self._queues if each.state != "Open"]
        if closed and self._works(closed):
            yield closed
        for name, most in ((each.name, each.max_running) for each in self._queues if each.max_running is not None):
            yield from self._bisect(partial(_more_running, name, most), self._most_times)
        if self._status.cause.reason in REASONS and self._rules.raised(0):
            yield from self._bisect(self._rules.raised, self._most_times)

    def _more_quota_or_nodes(self) -> Iterator[Changes]:
        """Raise the limits that bind, and add nodes only if that is not enough."""
        if self._shortages and (lifted := next(self._bisect(self._raised, self._most_times), None)):
            yield lifted
            return
        most = len(self._pods) + self._most_times
        for node in self._node_types():
            plenty = _with_nodes([], node.name, most)
            for *quota, _ in self._bisect(partial(self._raised, beside=plenty), self._most_times):
                yield from self._bisect(partial(_with_nodes, quota, node.name), most)
                return

    def _raised(self, times: int, beside: Sequence[Change] = ()) -> Changes:
        """Return the changes that cover each shortage, plus so many times the workload's own need."""
        own, changes = self._queues[0] if self._queues else None, {}
        # A shortage with no queue is of the cluster's size, which is no setting.
        for each in sorted((each for each in self._shortages if each.queue), key=lambda each: each.short_by):
            (pool, resource), more = each.account, each.short_by + times * each.needed
            if own and own.admission:
                action, queue, amount = Action.RAISE_QUOTA, own.name, own.guarantee.get(each.account, 0) + more
            else:
                action, queue, amount = Action.RAISE_LIMIT, each.queue, each.limit + more
            change = Change(action=action, target=queue, resource=resource, pool=pool)
            changes[queue, each.account] = replace(change, value=format_amount(resource, amount))
        return [*changes.values(), *beside]

    def _node_types(self) -> list[Node]:
        """Choose one node of each of the smallest types that could take its largest pod."""
        pod = max(self._pods, key=lambda pod: sorted(pod.requests.items(), reverse=True))
        admission = self._queues[0].admission if self._queues else None
        flavors = [flavor.labels for group in admission.groups for flavor in group.flavors] if admission else [{}]
        types: dict[object, Node] = {}
        for _, node in sorted(self._state.nodes.items()):
            kind = (frozenset(node.allocatable.items()), self._context.policy.devices.model_on(node), node.taints)
            if kind in types or node.unschedulable or not _could_take(node, pod):
                continue
            if any(labels.items() <= node.labels.items() for labels in flavors):
                types[kind] = node
        return sorted(types.values(), key=lambda node: sorted(node.allocatable.items(), reverse=True))[:_MOST_OF_A_KIND]

    def _uncordoning(self) -> Iterator[Changes]:
        cordoned = (node for _, node in sorted(self._state.nodes.items()) if node.unschedulable)
        fitting = (node for node in cordoned if any(_could_take(node, pod) for pod in self._pods[:_MOST_TIMES]))
        changes = (Change(action=Action.UNCORDON, target=node.name) for node in islice(fitting, _MOST_OF_A_KIND))
        return islice(self._working(changes), 1)


def _could_take(node: Node, pod: Pod) -> bool:
    """Check roughly whether a pod could fit on the empty node. It only saves trials in forks."""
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
