"""Warnings about manifests that can be simulated, but are probably not what their author meant.

The decoders skip misspelt fields in silence, so those are found by the Kubernetes client's own schema.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from kubernetes_asyncio import client
from msgspec import inspect

from moorage.core.errors import did_you_mean
from moorage.core.events import AnyObject
from moorage.core.model.node import Node
from moorage.core.model.objects import Kind, warnings_for
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import parse_thousandths
from moorage.core.simulation.manifest import Manifest

_PREFIX = "moorage.dev/"
_NAMES = (
    "gang gang-size queue time-limit topology-required topology-preferred preemptible held element-size gpu-model shard"
    " topology-slices topology-roles checkpoint-interval last-checkpoint user hold priority-class after not-before"
    " first-hosts"
    " if-never-met nice"
)
_OF_JOBS = "spark-executors spark-executor-requests requeue scalable default-queue require-queue default-local-queue"
_WRITTEN = "requeued ended digest admitted written gpu-container gpu-slot submission after-met after-reason cancelled"
_OF_ENDS = "ending evictions"
_OF_RESTARTS = "requeue-code restarts index-restarts queued-at"
_OF_SLURM = "slurm-job-id slurm-last-id slurm-job-name slurm-user slurm-nodes slurm-array"
_SIMULATED = "simulate-arrival simulate-runtime"
_GROUPS = (_NAMES, _OF_JOBS, _WRITTEN, _OF_ENDS, _OF_RESTARTS, _OF_SLURM, _SIMULATED)
_KEYS = [_PREFIX + name for group in _GROUPS for name in group.split()]
_OF_PODS_ALONE = (f"{_PREFIX}element-size", f"{_PREFIX}gpu-model", f"{_PREFIX}first-hosts")
_HOSTNAME = "kubernetes.io/hostname"


def lint(objects: Sequence[tuple[Manifest, AnyObject]], kinds: Mapping[str, Kind[Any]]) -> Iterator[str]:
    nodes = {each.name for _, each in objects if isinstance(each, Node)}
    pods = [each for _, each in objects if isinstance(each, Pod)]
    topologies = {term.topology_key for pod in pods for term in pod.affinity}
    topologies |= {constraint.topology_key for pod in pods for constraint in pod.spread}
    for manifest, each in objects:
        warnings = [*unknown_fields(manifest.content), *_unread_keys(each)]
        if isinstance(each, Node):
            warnings += _in_node(each, topologies)
        elif isinstance(each, Pod):
            warnings += _in_pod(each, manifest.content["spec"], nodes)
        elif manifest.content["apiVersion"].startswith(_PREFIX):
            warnings += unread_fields(manifest.content, kinds[each.kind].schema)
        else:
            warnings += (remark for _, remark in warnings_for(each, kinds[each.kind]))
        yield from (f"{manifest.origin}: {warning}" for warning in warnings)


def _unread_keys(each: AnyObject) -> Iterator[str]:
    for key in _OF_PODS_ALONE:
        if key in each.annotations and not isinstance(each, Pod):
            yield f"metadata.annotations.{key}: it counts only in a pod's template"
    for field, keys in (("labels", each.labels), ("annotations", each.annotations)):
        for key in keys:
            if key.startswith(_PREFIX) and key not in _KEYS:
                hint = did_you_mean(key.removeprefix(_PREFIX), (known.removeprefix(_PREFIX) for known in _KEYS))
                yield f"metadata.{field}.{key}: Moorage does not read this key{hint}"


def _in_node(node: Node, topologies: set[str]) -> Iterator[str]:
    if "pods" not in node.allocatable:
        yield f"status.allocatable.pods: node {node.name} offers no pods, so it takes none"
    if _HOSTNAME in topologies and _HOSTNAME not in node.labels:
        yield f"metadata.labels: node {node.name} lacks {_HOSTNAME}, which a kubelet sets and some pod's rules go by"


def _in_pod(pod: Pod, spec: dict[str, Any], nodes: set[str]) -> Iterator[str]:
    if pod.node and pod.node not in nodes:
        yield f"spec.nodeName: node {pod.node} is not among the manifests{did_you_mean(pod.node, nodes)}"
    for field in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(field, ())):
            for warning in _in_resources(container.get("resources", {})):
                yield f"spec.{field}[{index}].resources: {warning}, which an API server refuses"


def _in_resources(resources: dict[str, Any]) -> Iterator[str]:
    limits = resources.get("limits", {})
    for name, asked in (limits | resources.get("requests", {})).items():
        if "/" in name and parse_thousandths(asked) % 1000:
            yield f"{asked} is not a whole number of {name}"
        if name in limits and parse_thousandths(asked) > parse_thousandths(limits[name]):
            yield f"the request for {name} is above its limit"


_ENVELOPE = {"apiVersion", "kind", "metadata", "status"}


def is_core_kind(name: str) -> bool:
    return any("kind" in _fields(f"{prefix}{name}") for prefix in ("V1", "CoreV1"))


def unknown_fields(content: dict[str, Any]) -> Iterator[str]:
    """Describe each field that the core kind of this manifest does not have."""
    if content["apiVersion"] == "v1":
        yield from _unknown(content, f"V1{content['kind']}", "")


def unread_fields(content: dict[str, Any], schema: Any) -> Iterator[str]:
    """Describe each field that the schema of one of Moorage's own kinds does not have."""
    yield from _unread({key: content[key] for key in content.keys() - _ENVELOPE}, inspect.type_info(schema), "")


def _unread(value: Any, expected: Any, path: str) -> Iterator[str]:
    expected = next((each for each in getattr(expected, "types", ()) if isinstance(each, inspect.StructType)), expected)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unread(item, getattr(expected, "item_type", None), f"{path}[{index}]")
    elif isinstance(value, dict):
        fields = {field.encode_name: field.type for field in getattr(expected, "fields", ())}
        for key, item in sorted(value.items()):
            field = f"{path}.{key}".lstrip(".")
            if fields and key not in fields:
                yield f"{field}: unknown field, ignored{did_you_mean(key, fields)}"
            else:
                yield from _unread(item, fields.get(key) or getattr(expected, "value_type", None), field)


def _unknown(value: Any, type_name: str, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown(item, type_name, f"{path}[{index}]")
    elif isinstance(value, dict) and (fields := _fields(type_name)):
        for key, item in value.items():
            field = f"{path}.{key}".lstrip(".")
            if key in fields:
                yield from _unknown(item, fields[key], field)
            else:
                yield f"{field}: unknown field, ignored{did_you_mean(key, fields)}"


@cache
def _fields(type_name: str) -> dict[str, str]:
    """Map the fields of a model of the Kubernetes client to their types' names."""
    model = getattr(client, re.sub(r"^list\[(.*)\]$", r"\1", type_name, flags=re.IGNORECASE), None)
    if not hasattr(model, "attribute_map"):
        return {}
    fields = {field: model.openapi_types[attribute] for attribute, field in model.attribute_map.items()}  # type: ignore[union-attr]
    # Only Kubernetes 1.35 has this one, so later clients lack it.
    return fields | {"workloadRef": "object"} if type_name == "V1PodSpec" else fields
