"""Answers a what-if: runs two forks of the cluster, with the proposed change and without, and reports the
difference.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.events import Admit, Bind, Deleted, Evict, Observed, Record
from moorage.core.framework.webhooks import WEBHOOKS
from moorage.core.insight.answers import Outcome, Prediction, Ref
from moorage.core.insight.context import OutOfTimeError, QueryContext
from moorage.core.insight.forecast.caveats import overruns, unknown_users
from moorage.core.insight.forecast.changes import clone_node
from moorage.core.insight.forecast.expected_start import LEAVING_SECONDS, Goal
from moorage.core.insight.questions import MOST_MANIFESTS, MOST_NEW_NODES, AskWhatIf, RefusedError
from moorage.core.insight.status import status_of
from moorage.core.insight.targets import find, key_of, ref_of
from moorage.core.insight.workload_index import Entry, WorkloadIndex
from moorage.core.model.job import ENDED, REQUEUED, UNDO
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import NAMESPACE, NODE, POD
from moorage.core.model.pod import ALLOTTED, Cause, Pod, is_node_bound
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.model.workload import Member
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.reasons import INVALID_QUEUE
from moorage.core.simulation.api_server import PRIORITY_CLASS, Arrival
from moorage.core.simulation.fork import Fork
from moorage.core.simulation.manifest import Manifest, manifests_of
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import EVERYTHING, Visibility

DRAIN = "moorage.dev/what-if-drain"
DRAINED = "Drained"

# Validates and decodes manifests under a policy, and reports what is suspect in them to its last argument.
ToArrivals = Callable[[list[Manifest], Policy, Callable[[str], None]], list[Arrival]]


class Proposal:
    """A what-if's request, validated and decoded, and ready to be applied to a fork."""

    def __init__(self, asked: AskWhatIf, context: QueryContext, to_arrivals: ToArrivals) -> None:
        self.notes: list[str] = []
        self._asked = asked
        self._context = context
        self._state = context.state
        self._drains = list(asked.drain)
        if sum(asked.clone.values()) > MOST_NEW_NODES:
            raise MoorageError(f"a what-if may add {MOST_NEW_NODES:,} nodes")
        if len(manifests := list(islice(self._manifests(), MOST_MANIFESTS + 1))) > MOST_MANIFESTS:
            raise MoorageError(f"a what-if may have {MOST_MANIFESTS:,} manifests")
        self._arrivals = self._decode(list(map(self._completed, manifests)), to_arrivals)

    def apply(self, fork: Fork) -> list[Member]:
        """Make the change in a fork, and return the pods that are drained."""
        for arrival in self._arrivals:
            self._delete_namesake(arrival, fork)
        # So that what is drained can go to the nodes that are added.
        for arrival in (each for each in self._arrivals if isinstance(each.object, Node) and each.time <= fork.now):
            fork.record(Observed(arrival.object))
        for name, count in sorted(self._asked.clone.items()):
            clone_node(_node(name, fork.state), count, fork)
        drains = dict.fromkeys(self._drains)
        drained = [member for name in drains for member in self._drain(_node(name, fork.state), fork)]
        fork.expect(each for each in self._arrivals if not isinstance(each.object, Node) or each.time > fork.now)
        return drained

    def _manifests(self) -> Iterator[Manifest]:
        origins = self._asked.origins
        for at, content in enumerate(self._asked.manifests):
            for manifest in manifests_of([content], "manifest"):
                yield dataclasses.replace(manifest, origin=origins[at] if at < len(origins) else f"manifests[{at}]")

    def _completed(self, manifest: Manifest) -> Manifest:
        """Fill in a manifest's defaults, and refuse one that reaches beyond the asker's namespaces."""
        metadata, kinds = manifest.content.get("metadata"), self._context.policy.kinds
        if not isinstance(metadata, dict):
            return manifest
        if manifest.kind_id == NODE.id:
            self._complete_node(manifest.content)
        elif manifest.kind_id == POD.id or manifest.kind_id in self._context.policy.job_kinds:
            _as_submitted(manifest.content)
        metadata["namespace"] = metadata.get("namespace") or self._asked.namespace or "default"
        kind = kinds.get(manifest.watched_as(self._context.policy))
        namespace = metadata["namespace"] if kind and kind.namespaced else ""
        if kind is NAMESPACE:
            namespace = metadata.get("name")
        if not self._context.visibility.sees(str(namespace)):
            message = f"{manifest.origin}: you may not list pods in namespace {namespace}"
            raise RefusedError(HTTPStatus.FORBIDDEN, message)
        if _selects_hidden_namespaces(manifest.content, self._context.visibility):
            message = f"{manifest.origin}: its pod affinity looks at namespaces in which you may not list pods"
            raise RefusedError(HTTPStatus.FORBIDDEN, message)
        return manifest

    def _complete_node(self, content: dict[str, Any]) -> None:
        """Note a drain annotation, and fill in a manifest of an existing node from that node."""
        metadata, name = content["metadata"], str(content["metadata"].get("name"))
        annotations = metadata.get("annotations")
        if isinstance(annotations, dict) and annotations.pop(DRAIN, "") in ("true", True):
            self._drains.append(_node(name, self._state).name)
        known, spec, labels = (
            self._state.observed_nodes.get(name),
            content.get("spec") or {},
            metadata.get("labels") or {},
        )
        offers = any(get_path(content, ("status", field)) for field in ("allocatable", "capacity"))
        if known and not offers and isinstance(spec, dict) and isinstance(labels, dict):
            metadata["labels"] = {**known.labels, **labels}
            content["spec"] = {"taints": msgspec.json.decode(msgspec.json.encode(known.taints)), **spec}
            amounts = {resource: format_amount(resource, amount) for resource, amount in known.allocatable.items()}
            content["status"] = {"allocatable": amounts}

    def _decode(self, manifests: list[Manifest], to_arrivals: ToArrivals) -> list[Arrival]:
        given = {(each.kind_id, str(get_path(each.content, ("metadata", "name")))) for each in manifests}
        namespaces = {str(get_path(each.content, ("metadata", "namespace"))) for each in manifests}
        around = self._objects_around(namespaces)
        context = [each for each in around if (each.kind_id, each.content["metadata"]["name"]) not in given]
        arrivals = to_arrivals([*context, *manifests], self._context.policy, self.notes.append)

        def is_new(arrival: Arrival) -> bool:
            kind, name = arrival.object.kind, arrival.object.name
            if kind not in (NAMESPACE.id, PRIORITY_CLASS, WEBHOOKS.id) or (kind, name) in given:
                return True
            return kind == NAMESPACE.id and name not in self._state.objects(kind)

        return [self._dated(each) for each in arrivals if is_new(each)]

    def _objects_around(self, namespaces: set[str]) -> Iterator[Manifest]:
        """Yield the cluster's PriorityClasses and these Namespaces, which the API server reads to create a pod."""
        for name, found in sorted(self._state.objects(PRIORITY_CLASS).items()):
            head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}}
            yield Manifest(f"PriorityClass {name}", {**head, "value": 0, **found.extra})
        for found in filter(None, map(self._state.objects(NAMESPACE.id).get, sorted(namespaces))):
            metadata = {"name": found.name, "labels": dict(found.labels)}
            yield Manifest(f"Namespace {found.name}", {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def _dated(self, arrival: Arrival) -> Arrival:
        """Move an arrival to the fork's time. An edit of an existing object keeps its uid and its age."""
        time = self._context.now + arrival.time
        made: Any = replace(arrival.object, created=time)
        known = self._state.objects(made.kind).get(made.key)
        if known and not (arrival.job or isinstance(made, Pod)):
            made = replace(made, uid=known.uid, created=known.created)
        return dataclasses.replace(arrival, object=made, time=time)

    def submitted(self) -> Iterator[Ref]:
        """Name the jobs and pods among the manifests."""
        return filter(None, map(self._ref_of, self._arrivals))

    def _ref_of(self, arrival: Arrival) -> Ref | None:
        made = arrival.object
        if not (arrival.job or isinstance(made, Pod)):
            return None
        kind = self._context.policy.job_kinds[made.kind].name if arrival.job else made.kind
        return Ref(kind=kind, namespace=made.namespace, name=made.name)

    def _delete_namesake(self, arrival: Arrival, fork: Fork) -> None:
        made, ref = arrival.object, self._ref_of(arrival)
        if ref is None or (known := fork.state.objects(made.kind).get(made.key)) is None:
            return
        self.notes.append(f"{ref.kind} {made.key} exists, and is taken to be deleted and submitted again")
        if target := find(ref, fork.state, fork.policy):
            for pod in filter(None, (fork.state.pods.get(each.pod.key) for each in target.members)):
                fork.drop(pod)
        fork.record(Deleted(made.kind, made.key, known.uid))

    def _drain(self, node: Node, fork: Fork) -> list[Member]:
        fork.record(Observed(replace(node, unschedulable=True)))
        there = (fork.state.pods.get(pod.key) for pod in fork.state.loads.get(node.name, NO_USAGE).pods)
        going = [fork.state.members[pod.key] for pod in there if pod and not (pod.terminating or is_node_bound(pod))]
        for member in going:
            fork.delete(fork.state.pods[member.pod.key], Cause(DRAINED, f"node {node.name} is drained"))
        return going


def _selects_hidden_namespaces(content: Any, visibility: Visibility) -> bool:
    """Say whether a pod affinity term, anywhere in the manifest, selects namespaces that the asker may not see.

    Where such a pod would go would reveal the labels of others' pods.
    """
    parts = [content] if visibility != EVERYTHING else []
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, dict):
            named = listed if isinstance(listed := part.get("namespaces"), list) else []
            hidden = any(not visibility.sees(str(each)) for each in named)
            if "topologyKey" in part and (hidden or part.get("namespaceSelector") is not None):
                return True
            parts += part.values()
    return False


def _as_submitted(content: dict[str, Any]) -> None:
    """Strip what a cluster adds to an object, so that the output of `kubectl get` counts as a new submission."""
    if content.pop("status", None) and content["kind"] == POD.name and isinstance(content.get("spec"), dict):
        content["spec"].pop("nodeName", None)
    for name in ("resourceVersion", "creationTimestamp", "deletionTimestamp"):
        content["metadata"].pop(name, None)
    if isinstance(annotations := content["metadata"].get("annotations"), dict):
        ours = (ENDED, REQUEUED, UNDO, ALLOTTED)
        content["metadata"]["annotations"] = {key: annotations[key] for key in annotations if not key.startswith(ours)}


def _node(name: str, state: ClusterState) -> Node:
    if (node := state.observed_nodes.get(name)) is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"there is no node {name}{did_you_mean(name, state.nodes)}")
    return node


SECONDS = 5.0

_FORECAST_SECONDS = 1.0
_MOST_FORECASTS = 50


@dataclass
class _Effect:
    """The start or the eviction of one workload: when and why it began, and the pods with their nodes.

    `places` has the pods that were only expected.
    """

    time: float = 0.0
    queue: str = ""
    cause: Cause = Cause("", "")  # noqa: RUF009 - it is immutable
    pods: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)

    def note(self, member: Member, time: float, cause: Cause | None = None) -> None:
        if not (self.pods or self.places):
            self.time, self.cause = time, cause or self.cause
            self.queue = member.membership.queue if member.membership else ""
        pods = self.places if member.pod.expected else self.pods
        pods[member.pod.key] = "" if member.pod.gates else member.pod.node

    def withdraw(self, member: Member, time: float) -> bool:
        """Take back a placement of this same instant, which never ran. Say whether there was one."""
        own = self.places if member.pod.expected else self.pods
        return time == self.time and own.pop(member.pod.key, None) is not None


class _Run:
    """One fork, run until victims have had time to leave, with who started, who was evicted and who still waits."""

    def __init__(self, context: QueryContext, index: WorkloadIndex, proposal: Proposal | None) -> None:
        self.starts: dict[str, _Effect] = defaultdict(_Effect)
        self.evictions: dict[str, _Effect] = defaultdict(_Effect)
        self._planner = context.planner
        self.fork = fork = context.fork()
        fork.listener = self
        drained = proposal.apply(fork) if proposal else []
        for member in drained:
            self.evictions[key_of(member)].note(member, fork.now, Cause(DRAINED, f"node {member.pod.node} is drained"))
        for _ in fork.running(until=fork.now + LEAVING_SECONDS):
            pass
        fork.listener = context.planner
        self.waits = {each.target.key: each for each in index.entries(fork.state, context) if each.status.waits}

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        self._planner.saw(record, before, after)
        match event := record.event:
            case Bind(bindings=places):
                for member in filter(None, (after.members.get(each.pod) for each in places)):
                    self.starts[key_of(member)].note(member, record.time)
            case Admit(workload) if workload in after.jobs:
                for key, _, _ in after.jobs[workload].expected_keys():
                    self.starts[workload].note(after.members[key], record.time)
            case Evict(victims=victims):
                for member in filter(None, (before.members.get(each.pod) for each in victims)):
                    if not self.starts[key_of(member)].withdraw(member, record.time):
                        self.evictions[key_of(member)].note(member, record.time, event.cause)


def what_if(context: QueryContext, index: WorkloadIndex, proposal: Proposal) -> Prediction:
    try:
        with context.planner.within(SECONDS):
            anyway, changed = _Run(context, index, None), _Run(context, index, proposal)
    except OutOfTimeError:
        message = f"the planner did not come to rest in the {SECONDS:g} seconds that a what-if has"
        raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
    set_back = {key for key, effect in anyway.starts.items() if _size(effect) > _size(changed.starts[key])}
    waits = [entry for key, entry in changed.waits.items() if key not in anyway.waits or key in set_back]
    waits += _left_to_others(proposal, changed.fork.state, context, changed.waits)
    listed = {entry.target.key for entry in waits}
    others = [entry for key, entry in changed.waits.items() if key not in listed and entry.status.pending]
    others = others[:_MOST_FORECASTS]
    starts = _expected_starts(context, changed, [*waits[:_MOST_FORECASTS], *others])
    starts_anyway = _expected_starts(context, anyway, [anyway.waits[each.target.key] for each in others])
    waits += _delayed(others, starts_anyway, starts)
    last = changed.fork.state
    return Prediction(
        as_of=context.moment,
        starts=_beyond(changed.starts, anyway.starts, context),
        waits=[_waiting(entry, starts.get(entry.target.key), context) for entry in waits],
        evictions=_beyond(changed.evictions, anyway.evictions, context),
        notes=[*proposal.notes, *unknown_users(proposal.submitted(), last, context), *overruns(last, context)],
    )


def _size(effect: _Effect) -> int:
    return max(len(effect.pods), len(effect.places))


def _beyond(effects: dict[str, _Effect], anyway: dict[str, _Effect], context: QueryContext) -> list[Outcome]:
    """List the effects that reach more pods than they do without the proposal."""
    more = ((key, each) for key, each in sorted(effects.items()) if _size(each) > _size(anyway.get(key) or _Effect()))
    outcomes = (
        Outcome(
            workload=ref_of(key),
            queue=effect.queue,
            pods=_size(effect),
            nodes=sorted({*(effect.pods or effect.places).values()} - {""}),
            time=timestamp(effect.time),
            reason=effect.cause.reason,
            message=context.visibility.message_of(effect.cause),
        )
        for key, effect in more
    )
    return [_as_seen(each, context) for each in outcomes]


def _left_to_others(
    proposal: Proposal, state: ClusterState, context: QueryContext, listed: Collection[str]
) -> Iterator[Entry]:
    """Yield the submitted work that is kube-scheduler's. The index omits it, but its submitter expects an answer."""
    for target in filter(None, (find(ref, state, context.policy) for ref in proposal.submitted())):
        status = status_of(target, state, context)
        if status.waits and not status.queue and {target.key, *map(key_of, target.members)}.isdisjoint(listed):
            yield Entry(target, status)


def _expected_starts(context: QueryContext, run: _Run, waits: list[Entry]) -> dict[str, float]:
    """Run a fork on to find when each starts: `math.inf` for never, and no entry if the time ran out."""
    if not waits:
        return {}
    goals, starts = {each.target.key: Goal.of(each.target, run.fork.state) for each in waits}, dict[str, float]()
    with suppress(OutOfTimeError), context.planner.within(_FORECAST_SECONDS):
        for now in run.fork.running():
            starts |= {key: now for key, goal in goals.items() if key not in starts and goal.is_met(run.fork.state)}
            if len(starts) == len(goals):
                break
        return dict.fromkeys(goals, math.inf) | starts
    return starts


def _delayed(entries: list[Entry], anyway: Mapping[str, float], changed: Mapping[str, float]) -> Iterator[Entry]:
    """Yield the workloads that wait anyway, but start later with the proposal."""
    for target, status in entries:
        if (was := anyway.get(target.key, math.inf)) < changed.get(target.key, was):
            cause = Cause("Delayed", f"it waits anyway, but would have started at {timestamp(was, 'seconds')}")
            yield Entry(target, status._replace(cause=cause))


def _waiting(entry: Entry, start: float | None, context: QueryContext) -> Outcome:
    target, status = entry
    outcome = Outcome(
        workload=target.ref,
        queue=status.queue,
        pods=sum(not (each.pod.node or each.pod.finished) for each in target.members) or len(target.members),
        time=None if start is None or start == math.inf else timestamp(start),
        reason=status.cause.reason,
        message=context.visibility.message_of(status.cause),
    )
    return _as_seen(outcome, context)


def _as_seen(outcome: Outcome, context: QueryContext) -> Outcome:
    """Hide what the asker may not see."""
    if outcome.workload and not context.visibility.sees(outcome.workload.namespace):
        # The name of a queue that does not exist is its submitter's own text.
        queue = "" if outcome.reason == INVALID_QUEUE else outcome.queue
        return replace(outcome, workload=None, message="", queue=queue)
    return outcome
