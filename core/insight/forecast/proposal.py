"""Makes in a fork what a what-if asks for: its manifests, new nodes and drains."""

import dataclasses
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.events import Deleted, Observed
from moorage.core.framework.webhooks import WEBHOOKS
from moorage.core.insight.answers import Ref
from moorage.core.insight.context import QueryContext
from moorage.core.insight.forecast.changes import clone_node
from moorage.core.insight.questions import MOST_MANIFESTS, MOST_NEW_NODES, AskWhatIf, RefusedError
from moorage.core.insight.targets import find
from moorage.core.model.job import ENDED, REQUEUED, UNDO
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.objects import NAMESPACE, NODE, POD
from moorage.core.model.pod import ALLOTTED, Cause, Pod, is_node_bound
from moorage.core.model.quantity import format_amount
from moorage.core.model.workload import Member
from moorage.core.paths import get_path
from moorage.core.policy import Policy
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

    def make(self, fork: Fork) -> list[Member]:
        """Return the pods that are drained."""
        for arrival in self._arrivals:
            self._make_way(arrival, fork)
        # So that what is drained can go to the nodes that are added.
        for arrival in (each for each in self._arrivals if isinstance(each.object, Node) and each.time <= fork.now):
            fork.record(Observed(arrival.object))
        for name, count in sorted(self._asked.clone.items()):
            clone_node(_node(name, fork.state), count, fork)
        drained = [
            member for name in dict.fromkeys(self._drains) for member in self._drain(_node(name, fork.state), fork)
        ]
        fork.expect(each for each in self._arrivals if not isinstance(each.object, Node) or each.time > fork.now)
        return drained

    def _manifests(self) -> Iterator[Manifest]:
        origins = self._asked.origins
        for at, content in enumerate(self._asked.manifests):
            for manifest in manifests_of([content], "manifest"):
                yield dataclasses.replace(manifest, origin=origins[at] if at < len(origins) else f"manifests[{at}]")

    def _completed(self, manifest: Manifest) -> Manifest:
        metadata, kinds = manifest.content.get("metadata"), self._context.policy.kinds
        if not isinstance(metadata, dict):
            return manifest
        if manifest.kind_id == NODE.id:
            self._complete_node(manifest.content)
        elif manifest.kind_id == POD.id or manifest.kind_id in self._context.policy.job_kinds:
            _make_new(manifest.content)
        metadata["namespace"] = metadata.get("namespace") or self._asked.namespace or "default"
        kind = kinds.get(manifest.watched_as(self._context.policy))
        namespace = (
            metadata.get("name") if kind is NAMESPACE else metadata["namespace"] if kind and kind.namespaced else ""
        )
        if not self._context.visibility.sees(str(namespace)):
            raise RefusedError(
                HTTPStatus.FORBIDDEN, f"{manifest.origin}: you may not list pods in namespace {namespace}"
            )
        if _looks_beyond(manifest.content, self._context.visibility):
            message = f"{manifest.origin}: its pod affinity looks at namespaces in which you may not list pods"
            raise RefusedError(HTTPStatus.FORBIDDEN, message)
        return manifest

    def _complete_node(self, content: dict[str, Any]) -> None:
        """A manifest of a node that exists need not repeat what that has."""
        metadata, name = content["metadata"], str(content["metadata"].get("name"))
        if isinstance(annotations := metadata.get("annotations"), dict) and annotations.pop(DRAIN, "") in (
            "true",
            True,
        ):
            self._drains.append(_node(name, self._state).name)
        known, spec, labels = self._state.nodes.get(name), content.get("spec") or {}, metadata.get("labels") or {}
        offers = any(get_path(content, ("status", field)) for field in ("allocatable", "capacity"))
        if known and not offers and isinstance(spec, dict) and isinstance(labels, dict):
            metadata["labels"] = {**known.labels, **labels}
            content["spec"] = {"taints": msgspec.json.decode(msgspec.json.encode(known.taints)), **spec}
            amounts = {resource: format_amount(resource, amount) for resource, amount in known.allocatable.items()}
            content["status"] = {"allocatable": amounts}

    def _decode(self, manifests: list[Manifest], to_arrivals: ToArrivals) -> list[Arrival]:
        given = {(each.kind_id, str(get_path(each.content, ("metadata", "name")))) for each in manifests}
        namespaces = {str(get_path(each.content, ("metadata", "namespace"))) for each in manifests}
        context = [
            each
            for each in self._objects_around(namespaces)
            if (each.kind_id, each.content["metadata"]["name"]) not in given
        ]
        arrivals = to_arrivals([*context, *manifests], self._context.policy, self.notes.append)

        def is_new(arrival: Arrival) -> bool:
            kind, name = arrival.object.kind, arrival.object.name
            if kind not in (NAMESPACE.id, PRIORITY_CLASS, WEBHOOKS.id) or (kind, name) in given:
                return True
            return kind == NAMESPACE.id and name not in self._state.objects(kind)

        return [self._dated(each) for each in arrivals if is_new(each)]

    def _objects_around(self, namespaces: set[str]) -> Iterator[Manifest]:
        """The API server reads these as it takes a pod in."""
        for name, found in sorted(self._state.objects(PRIORITY_CLASS).items()):
            head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}}
            yield Manifest(f"PriorityClass {name}", {**head, "value": 0, **found.extra})
        for found in filter(None, map(self._state.objects(NAMESPACE.id).get, sorted(namespaces))):
            metadata = {"name": found.name, "labels": dict(found.labels)}
            yield Manifest(f"Namespace {found.name}", {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def _dated(self, arrival: Arrival) -> Arrival:
        time = self._context.now + arrival.time
        made: Any = replace(arrival.object, created=time)
        known = self._state.objects(made.kind).get(made.key)
        if known and not (arrival.job or isinstance(made, Pod)):
            made = replace(made, uid=known.uid, created=known.created)
        return dataclasses.replace(arrival, object=made, time=time)

    def submitted(self) -> Iterator[Ref]:
        return filter(None, map(self._ref_of, self._arrivals))

    def _ref_of(self, arrival: Arrival) -> Ref | None:
        made = arrival.object
        if not (arrival.job or isinstance(made, Pod)):
            return None
        kind = self._context.policy.job_kinds[made.kind].name if arrival.job else made.kind
        return Ref(kind=kind, namespace=made.namespace, name=made.name)

    def _make_way(self, arrival: Arrival, fork: Fork) -> None:
        made, ref = arrival.object, self._ref_of(arrival)
        if ref is None or (known := fork.state.objects(made.kind).get(made.key)) is None:
            return
        self.notes.append(f"{ref.kind} {made.key} exists, and is taken to be deleted and submitted again")
        target = find(ref, fork.state, fork.policy)
        for pod in filter(None, (fork.state.pods.get(each.pod.key) for each in target.members)) if target else ():
            fork.drop(pod)
        fork.record(Deleted(made.kind, made.key, known.uid))

    def _drain(self, node: Node, fork: Fork) -> list[Member]:
        fork.record(Observed(replace(node, unschedulable=True)))
        there = (fork.state.pods.get(pod.key) for pod in fork.state.loads.get(node.name, NO_USAGE).pods)
        going = [fork.state.members[pod.key] for pod in there if pod and not (pod.terminating or is_node_bound(pod))]
        for member in going:
            fork.delete(fork.state.pods[member.pod.key], Cause(DRAINED, f"node {node.name} is drained"))
        return going


def _looks_beyond(content: Any, visibility: Visibility) -> bool:
    """Where such a pod would go would tell what labels others' pods have. A template can be anywhere in a manifest."""
    parts = [content] if visibility != EVERYTHING else []
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, dict):
            named = part.get("namespaces") if isinstance(part.get("namespaces"), list) else []
            unseen = part.get("namespaceSelector") is not None or not all(
                visibility.sees(str(each)) for each in named or ()
            )
            if unseen and "topologyKey" in part:
                return True
            parts += part.values()
    return False


def _make_new(content: dict[str, Any]) -> None:
    """What `kubectl get` printed is taken as what was once submitted."""
    if content.pop("status", None) and content["kind"] == POD.name and isinstance(content.get("spec"), dict):
        content["spec"].pop("nodeName", None)
    for field in ("resourceVersion", "creationTimestamp", "deletionTimestamp"):
        content["metadata"].pop(field, None)
    if isinstance(annotations := content["metadata"].get("annotations"), dict):
        ours = (ENDED, REQUEUED, UNDO, ALLOTTED)
        content["metadata"]["annotations"] = {
            key: text for key, text in annotations.items() if not key.startswith(ours)
        }


def _node(name: str, state: ClusterState) -> Node:
    if (node := state.nodes.get(name)) is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"there is no node {name}{did_you_mean(name, state.nodes)}")
    return node
