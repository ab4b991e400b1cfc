"""The changes that can be suggested: how each is applied in a fork, and how it is described."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict, replace

from moorage.core.events import Deleted, Observed
from moorage.core.fold.queues import translate
from moorage.core.framework.queueing import QueueSource
from moorage.core.framework.queues import Queue
from moorage.core.insight.answers import Change
from moorage.core.insight.targets import Target
from moorage.core.model.dra import RESOURCE_SLICE
from moorage.core.model.job import Job, Role
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Pod, Toleration, is_node_bound
from moorage.core.model.quantity import parse_amount, parse_quota, parse_seconds, quantities
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import PRIORITY_CLASS, Arrival
from moorage.core.simulation.fork import Fork

HOSTNAME = "kubernetes.io/hostname"
QUEUE, TIME_LIMIT = "moorage.dev/queue", "moorage.dev/time-limit"
GANG_SIZE, TOPOLOGY = "moorage.dev/gang-size", "moorage.dev/topology-required"
HOLD = "moorage.dev/hold"

_QUEUE_OVERRIDE: Kind[Any] = Kind("insight.moorage.dev/v1", "AmendedQueue", "amendedqueues", namespaced=False)


class Action(StrEnum):
    """The kinds of change, as docs/api.md lists them. Those in `_RESUBMITTING` cost the workload its age."""

    RAISE_LIMIT = "RaiseLimit"
    RAISE_QUOTA = "RaiseQuota"
    RAISE_MAX_RUNNING = "RaiseMaxRunning"
    RAISE_BUDGET = "RaiseBudget"
    RAISE_USER_LIMIT = "RaiseUserLimit"
    RAISE_USER_MAX_RUNNING = "RaiseUserMaxRunning"
    RAISE_MAX_TIME_LIMIT = "RaiseMaxTimeLimit"
    OPEN_QUEUE = "OpenQueue"
    ADD_NODES = "AddNodes"
    UNCORDON = "Uncordon"
    SET_QUEUE = "SetQueue"
    SET_TIME_LIMIT = "SetTimeLimit"
    SET_GANG_SIZE = "SetGangSize"
    DROP_TOPOLOGY = "DropTopology"
    RESUME = "Resume"
    RELEASE_HOLD = "ReleaseHold"
    LOWER_REQUEST = "LowerRequest"
    SHRINK = "Shrink"
    DROP_NODE_SELECTOR = "DropNodeSelector"
    DROP_POD_AFFINITY = "DropPodAffinity"
    TOLERATE = "Tolerate"
    SET_PRIORITY_CLASS = "SetPriorityClass"
    SET_SCHEDULER_NAME = "SetSchedulerName"


def with_queue_overrides(policy: Policy) -> Policy:
    """Extend a policy so that a fork can replace any queue, whatever dialect that came from."""
    source = QueueSource(_QUEUE_OVERRIDE, lambda found: [found.body] if found.body else [])
    return dataclasses.replace(policy, queues=(("what-if", source), *policy.queues)) if policy.queues else policy


def apply_change(change: Change, target: Target, fork: Fork) -> None:
    if target.source:
        # An earlier change may have been to it too.
        target = target._replace(source=fork.state.objects(target.source.kind)[target.source.key])
    match change.action:
        case Action.RAISE_LIMIT | Action.RAISE_QUOTA | Action.RAISE_MAX_RUNNING | Action.OPEN_QUEUE:
            _override_queue(change, fork)
        case (
            Action.RAISE_BUDGET | Action.RAISE_USER_LIMIT | Action.RAISE_USER_MAX_RUNNING | Action.RAISE_MAX_TIME_LIMIT
        ):
            _override_rule(change, fork)
        case Action.RELEASE_HOLD:
            _set_key(target, fork, "annotations", HOLD, "")
        case Action.ADD_NODES:
            clone_node(fork.state.nodes[change.target], int(change.value), fork)
        case Action.UNCORDON:
            node = fork.state.observed_nodes[change.target]
            taints = tuple(each for each in node.taints if each.key != "node.kubernetes.io/unschedulable")
            fork.record(Observed(replace(node, unschedulable=False, taints=taints)))
        case Action.RESUME:
            assert target.source is not None
            assert target.source.job is not None
            fork.start_job(target.key)
            fork.record(Observed(replace(target.source, job=replace(target.source.job, suspended=False))))
        case Action.SET_QUEUE:
            _set_key(target, fork, "labels", QUEUE, change.value)
        case Action.SET_TIME_LIMIT | Action.SET_GANG_SIZE | Action.DROP_TOPOLOGY:
            keys: Mapping[str, str] = {Action.SET_TIME_LIMIT: TIME_LIMIT, Action.SET_GANG_SIZE: GANG_SIZE}
            _set_key(target, fork, "annotations", keys.get(change.action, TOPOLOGY), change.value)
        case _:
            _resubmit(change, target, fork)


def clone_node(node: Node, count: int, fork: Fork) -> None:
    """Add nodes like this one, each with copies of its ResourceSlices and of its DaemonSet and static pods."""
    slices = fork.state.objects(RESOURCE_SLICE.id).values()
    own_slices = sorted(
        (each for each in slices if each.body and each.body.spec.node_name == node.name), key=attrgetter("key")
    )
    node = node.as_observed()
    node_bound = [pod.needing(None) for pod in fork.state.loads.get(node.name, NO_USAGE).pods if is_node_bound(pod)]
    for name in (f"{node.name}-new-{index}" for index in range(1, count + 1)):
        labels = {**node.labels, HOSTNAME: name} if HOSTNAME in node.labels else node.labels
        fork.record(Observed(replace(node, name=name, uid=f"Node//{name}", labels=labels, created=fork.now)))
        for each in own_slices:
            spec = each.body.spec
            spec = replace(spec, node_name=name, pool=replace(spec.pool, name=f"{spec.pool.name}/{name}"))
            fork.record(Observed(replace(each, name=f"{each.name}-{name}", body=replace(each.body, spec=spec))))
        for pod in node_bound:
            fork.record(Observed(replace(pod, name=f"{pod.name}-{name}", uid=f"{pod.uid}/{name}", node=name)))


def _override_queue(change: Change, fork: Fork) -> None:
    queues, account = translate(fork.state, fork.policy).queues, (change.pool, change.resource)
    if (queue := queues.get(change.target)) is None:
        return
    overrides: dict[str, Queue] = {}
    fractional = change.resource == fork.policy.devices.gpu.resource
    if change.action == Action.OPEN_QUEUE:
        overrides[queue.name] = dataclasses.replace(queue, state="Open")
    elif change.action == Action.RAISE_MAX_RUNNING:
        overrides[queue.name] = dataclasses.replace(queue, max_running=int(change.value))
    elif change.action == Action.RAISE_LIMIT:
        limit = {**queue.limit, account: parse_quota(change.resource, change.value, fractional=fractional)}
        overrides[queue.name] = dataclasses.replace(queue, limit=limit)
    else:
        # Quota that is added to a queue is added to all above it, and moves the limits that go by it.
        more = parse_quota(change.resource, change.value, fractional=fractional) - queue.guarantee.get(account, 0)
        while queue and queue.name not in overrides:
            guarantee = {**queue.guarantee, account: queue.guarantee.get(account, 0) + more}
            limit = {key: amount + more * (key == account) for key, amount in queue.limit.items()}
            overrides[queue.name] = dataclasses.replace(queue, guarantee=guarantee, limit=limit)
            queue = queues.get(queue.parent)
    for name, each in overrides.items():
        fork.record(Observed(Object(kind=_QUEUE_OVERRIDE.id, name=name, body=each)))


def _override_rule(change: Change, fork: Fork) -> None:
    queue, name = translate(fork.state, fork.policy).queues[change.target], change.resource
    fractional = name == fork.policy.devices.gpu.resource
    amount = {name: parse_quota(name, change.value, fractional=fractional)} if name else {}
    if change.action == Action.RAISE_MAX_TIME_LIMIT:
        queue = dataclasses.replace(queue, max_time_limit=parse_seconds(change.value))
    elif change.action == Action.RAISE_USER_MAX_RUNNING:
        queue = dataclasses.replace(queue, user_max_running=int(change.value))
    elif change.action == Action.RAISE_USER_LIMIT:
        queue = dataclasses.replace(queue, user_limit={**queue.user_limit, **amount})
    elif queue.budget:
        queue = dataclasses.replace(queue, budget=queue.budget._replace(hours={**queue.budget.hours, **amount}))
    fork.record(Observed(Object(kind=_QUEUE_OVERRIDE.id, name=queue.name, body=queue)))


def _waiting_pods(target: Target, fork: Fork) -> list[Pod]:
    pods = filter(None, (fork.state.pods.get(member.pod.key) for member in target.members))
    return [pod for pod in pods if not (pod.node or pod.terminating or pod.finished)]


def _set_key(target: Target, fork: Fork, field: str, key: str, value: str) -> None:
    """Set a label or an annotation, or remove it if the value is empty.

    A job passes its keys on to its pods, but a pod's own come first, so those are changed too.
    """

    def changed(meta: Any) -> Any:
        others = {name: text for name, text in getattr(meta, field).items() if name != key}
        return replace(meta, **{field: others | ({key: value} if value else {})})

    def inheriting(pod: Pod) -> Pod:
        result: Pod = changed(pod) if key in getattr(pod, field) or not target.source else pod
        return result

    if (source := target.source) and source.job:
        roles = tuple(replace(role, template=inheriting(role.template)) for role in source.job.roles)
        fork.record(Observed(replace(changed(source), job=replace(source.job, roles=roles))))
    for pod in _waiting_pods(target, fork):
        fork.record(Observed(inheriting(pod)))


def _resubmit(change: Change, target: Target, fork: Fork) -> None:
    """Delete the workload's job and waiting pods, and create them again with the change."""
    pods, source, changed = _waiting_pods(target, fork), target.source, _pod_change(change, fork)
    for pod in pods:
        fork.drop(pod)
    if source and source.job:
        job = _changed_job(change, source.job, changed)
        fork.record(Deleted(source.kind, source.key, source.uid))
        fork.record(Observed(replace(source, created=fork.now, job=job)))
        if change.action == Action.SHRINK:
            own = [pod for pod in pods if job.role_of(pod) == change.target]
            pods = [pod for pod in pods if pod not in own[int(change.value) :]]
    for pod in pods:
        fork.create(Arrival(changed(replace(pod, reported=None, nominated=""))))


def _changed_job(change: Change, job: Job, changed: Callable[[Pod], Pod]) -> Job:
    def changed_role(role: Role) -> Role:
        if change.action == Action.SHRINK and role.name == change.target:
            count = int(change.value)
            return replace(role, count=count, left=min(role.left, count), minimum=min(role.minimum, count))
        if change.action == Action.SET_PRIORITY_CLASS:
            role = replace(role, priority_class=change.value)
        if change.action == Action.LOWER_REQUEST:
            # It would be sized from its containers again.
            requests = quantities(changed(role.template).requests)
            role = replace(role, sizing={"containers": [{"resources": {"requests": requests}}]})
        return replace(role, template=changed(role.template))

    own = change.value if job.priority_class and change.action == Action.SET_PRIORITY_CLASS else job.priority_class
    return replace(job, roles=tuple(map(changed_role, job.roles)), priority_class=own)


def _capped(requests: Mapping[str, int], resource: str, most: int) -> dict[str, int]:
    return {name: min(amount, most) if name == resource else amount for name, amount in requests.items()}


def _pod_change(change: Change, fork: Fork) -> Callable[[Pod], Pod]:
    """Return the function that makes a change to one pod or template."""
    match change.action:
        case Action.LOWER_REQUEST:
            name, most = change.resource, parse_amount(change.resource, change.value)
            return lambda pod: replace(pod, requests=_capped(pod.requests, name, most))
        case Action.DROP_NODE_SELECTOR:
            return lambda pod: replace(pod, node_terms=None)
        case Action.DROP_POD_AFFINITY:
            return lambda pod: replace(pod, affinity=(), spread=())
        case Action.TOLERATE:
            return lambda pod: replace(pod, tolerations=(*pod.tolerations, Toleration(change.target, "Exists")))
        case Action.SET_SCHEDULER_NAME:
            return lambda pod: replace(pod, scheduler=change.value)
        case Action.SET_PRIORITY_CLASS:
            facts = fork.state.objects(PRIORITY_CLASS)[change.value].extra
            never = facts.get("preemptionPolicy") == "Never"
            return lambda pod: replace(pod, priority=facts["value"], priority_class=change.value, never_preempts=never)
    return lambda pod: pod


_WORDS: Mapping[str, str] = {
    Action.RAISE_LIMIT: "raise the limit of queue {target} to {value} {resource}{pool}",
    Action.RAISE_QUOTA: "raise the quota of queue {target} to {value} {resource}{pool}",
    Action.RAISE_MAX_RUNNING: "let queue {target} run {value} workloads at a time",
    Action.RAISE_BUDGET: "raise the budget of queue {target} to {value} {resource} hours",
    Action.RAISE_USER_LIMIT: "let each user of queue {target} hold {value} {resource}",
    Action.RAISE_USER_MAX_RUNNING: "let each user of queue {target} run {value} workloads at a time",
    Action.RAISE_MAX_TIME_LIMIT: "raise the longest time limit of queue {target} to {value}",
    Action.OPEN_QUEUE: "open queue {target}",
    Action.ADD_NODES: "add {value} node(s) like {target}",
    Action.UNCORDON: "uncordon node {target}",
    Action.SET_QUEUE: f"set its label {QUEUE} to {{value}}",
    Action.SET_TIME_LIMIT: f"set its annotation {TIME_LIMIT} to {{value}}",
    Action.SET_GANG_SIZE: f"let it start with fewer pods, by setting its annotation {GANG_SIZE} to {{value}}",
    Action.DROP_TOPOLOGY: f"remove its annotation {TOPOLOGY}",
    Action.RESUME: "resume it",
    Action.RELEASE_HOLD: "release it, with `moorage hold --release`",
}
_RESUBMITTING: Mapping[str, str] = {
    Action.LOWER_REQUEST: "with at most {value} {resource} for each pod",
    Action.SHRINK: "with {value} pod(s) of {target}",
    Action.DROP_NODE_SELECTOR: "without its node selector and required node affinity",
    Action.DROP_POD_AFFINITY: "without its pod affinity and spread constraints",
    Action.TOLERATE: "with a toleration for the taint {target}",
    Action.SET_PRIORITY_CLASS: "with a higher priority, that of the PriorityClass {value}",
    Action.SET_SCHEDULER_NAME: "with the schedulerName {value}",
}


def describe(changes: Iterable[Change]) -> str:
    """Put changes into one sentence. Those that resubmit the workload share one "submit it again"."""
    phrases, opening = [], "submit it again "
    for change in changes:
        if change.action in _RESUBMITTING:
            template, opening = opening + _RESUBMITTING[change.action], ""
        else:
            template = _WORDS[change.action]
        phrases.append(template.format_map(asdict(change) | {"pool": f" in {change.pool}" if change.pool else ""}))
    return ", and ".join(phrases)
