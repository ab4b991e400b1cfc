"""Does to manifests what the API server would on creation, and then takes them through the controller's decoders."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from moorage.adapters.simulator import budgets
from moorage.adapters.simulator.manifests import Manifest, Note
from moorage.adapters.simulator.slips import likely_slips
from moorage.adapters.simulator.spelling import is_core_kind
from moorage.core.config import convert
from moorage.core.decode.decoder import Decoder
from moorage.core.errors import FieldError, MoorageError, did_you_mean
from moorage.core.events import AnyObject
from moorage.core.model.objects import NAMESPACE, POD, Object
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import parse_seconds
from moorage.core.policy import Policy

ARRIVAL = "moorage.dev/simulate-arrival"
RUNTIME = "moorage.dev/simulate-runtime"

_PRIORITY_CLASS = "PriorityClass.scheduling.k8s.io"
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_DEFAULT_GRACE = 30
_NAME_LABEL = "kubernetes.io/metadata.name"


@dataclass(frozen=True)
class Arrival:
    object: AnyObject
    time: float = 0.0
    # None is for ever.
    runtime: float | None = None
    grace: float = _DEFAULT_GRACE
    budget: budgets.Budget | None = dataclasses.field(default=None, compare=False)


class _Name(msgspec.Struct):
    name: str


class _PriorityClass(msgspec.Struct, rename="camel"):
    metadata: _Name
    value: int
    global_default: bool = False
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


_Classes = dict[str, _PriorityClass]


def admit(manifests: Iterable[Manifest], policy: Policy, note: Note) -> list[Arrival]:
    decoders = {decoder.kind.id: decoder for decoder in policy.decoders()}
    useful = list(_useful(manifests, [*decoders, _PRIORITY_CLASS], note))
    priorities = _priorities(manifest for manifest in useful if manifest.kind_id == _PRIORITY_CLASS)
    admitted: dict[tuple[str, str, float], tuple[Manifest, Arrival]] = {}
    for serial, manifest in enumerate(manifest for manifest in useful if manifest.kind_id in decoders):
        with manifest.blamed():
            arrival = _admit(copy.deepcopy(manifest.content), serial, decoders[manifest.kind_id], priorities)
        created = arrival.object
        # An object that arrives again at another time is an edit. A pod cannot be edited.
        version = (created.kind, created.key, 0 if isinstance(created, Pod) else arrival.time)
        first, earlier = admitted.setdefault(version, (manifest, arrival))
        if earlier != arrival:
            raise MoorageError(
                f"{manifest.origin}: metadata.name: {created.kind} {created.key} differs from the one in {first.origin}"
            )
    arrivals = [arrival for _, arrival in admitted.values()]
    for slip in likely_slips([(manifest, arrival.object) for manifest, arrival in admitted.values()], policy.kinds):
        note(slip)
    return _dated([*_implied_namespaces(arrivals), *arrivals])


def _useful(manifests: Iterable[Manifest], kinds: list[str], note: Note) -> Iterator[Manifest]:
    skipped: Counter[str] = Counter()
    first_skipped: dict[str, Manifest] = {}
    for manifest in manifests:
        if "/" not in (version := manifest.content["apiVersion"]) and version != "v1":
            raise MoorageError(f"{manifest.origin}: apiVersion: expected v1 or GROUP/VERSION, not {version!r}")
        if manifest.kind_id in kinds:
            yield manifest
            continue
        if version == "v1" and not is_core_kind(name := manifest.content["kind"]):
            hint = did_you_mean(name.capitalize(), kinds)
            raise MoorageError(f"{manifest.origin}: kind: apiVersion v1 has no {name!r}{hint}")
        skipped[manifest.kind_id] += 1
        first_skipped.setdefault(manifest.kind_id, manifest)
    for kind, count in skipped.items():
        others = f" and {count - 1} more" if count > 1 else ""
        note(f"{first_skipped[kind].origin}{others}: skipped, as the simulator has no use for a {kind}")


def _priorities(manifests: Iterable[Manifest]) -> _Classes:
    """Give each class by name, and the default under the empty name."""
    classes = {name: _PriorityClass(_Name(name), value) for name, value in _SYSTEM_PRIORITIES.items()}
    for manifest in manifests:
        with manifest.blamed():
            declared = convert(manifest.content, _PriorityClass, "")
        classes[declared.metadata.name] = declared
    defaults = (each for each in classes.values() if each.global_default)
    return classes | {"": min(defaults, key=lambda each: each.value, default=_PriorityClass(_Name(""), 0))}


def _admit(content: dict[str, Any], serial: int, decoder: Decoder, priorities: _Classes) -> Arrival:
    _complete_metadata(content, serial, decoder)
    # Decoding first vouches for the structure that the pod's own defaults go on to rely on.
    created = _decode(content, decoder)
    time = _seconds(created, ARRIVAL) or 0.0
    if decoder.kind.id == budgets.KIND:
        return Arrival(created, time, budget=budgets.Budget(content, partial(_decode, decoder=decoder)))
    if decoder.kind is not POD:
        return Arrival(created, time)
    if _complete_pod(content, priorities):
        created = _decode(content, decoder)
    grace = content["spec"].get("terminationGracePeriodSeconds", _DEFAULT_GRACE)
    grace = convert(grace, Annotated[float, msgspec.Meta(ge=0, le=2**32)], "spec.terminationGracePeriodSeconds")
    return Arrival(created, time, _seconds(created, RUNTIME), grace)


def _decode(content: dict[str, Any], decoder: Decoder) -> AnyObject:
    try:
        return decoder.decode(msgspec.json.encode(content)).object
    except UnicodeEncodeError as error:
        raise FieldError("", f"it holds text that is not Unicode: {error.reason}") from None


def _complete_metadata(content: dict[str, Any], serial: int, decoder: Decoder) -> None:
    if not isinstance(metadata := content.get("metadata"), dict):
        raise FieldError("metadata", "required, as a mapping")
    if "name" not in metadata and isinstance(metadata.get("generateName"), str):
        metadata["name"] = f"{metadata['generateName']}{serial:05}"
    metadata["namespace"] = (metadata.get("namespace") or "default") if decoder.kind.namespaced else ""
    for field in ("name", "namespace"):
        if "/" in str(metadata.get(field)):
            raise FieldError(f"metadata.{field}", "may not contain '/'")
    metadata.setdefault("uid", f"{decoder.kind.id}/{metadata['namespace']}/{metadata.get('name')}")
    spec = content.get("spec")
    _require_text(metadata.get("labels"), "metadata.labels")
    _require_text(metadata.get("annotations"), "metadata.annotations")
    _require_text(
        spec.get("nodeSelector") if decoder.kind is POD and isinstance(spec, dict) else None, "spec.nodeSelector"
    )
    if decoder.kind.id == NAMESPACE.id and isinstance(metadata.setdefault("labels", {}), dict):
        metadata["labels"][_NAME_LABEL] = metadata.get("name")


def _require_text(entries: Any, field: str) -> None:
    for key, value in entries.items() if isinstance(entries, dict) else ():
        if not isinstance(value, str):
            raise FieldError(f"{field}.{key}", "must be text, as the API server requires; put the value in quotes")


def _complete_pod(content: dict[str, Any], priorities: _Classes) -> bool:
    """Resolve the priority and merge label keys into affinity terms. Say whether that changed anything."""
    spec, changed = content["spec"], False
    if not spec.get("containers"):
        raise FieldError("spec.containers", "required")
    if "priority" not in spec:
        name = str(spec.get("priorityClassName", ""))
        if name not in priorities:
            raise FieldError(
                "spec.priorityClassName",
                f"no PriorityClass {name} is among the manifests{did_you_mean(name, priorities)}",
            )
        spec["priority"] = priorities[name].value
        changed = bool(spec["priority"])
    declared = priorities.get(str(spec.get("priorityClassName", "")))
    if declared and declared.preemption_policy == "Never" and "preemptionPolicy" not in spec:
        spec["preemptionPolicy"], changed = "Never", True
    labels = content["metadata"].get("labels", {})
    for term in _affinity_terms(spec.get("affinity", {})):
        for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
            for key in convert(term.get(field, []), list[str], f"spec.affinity...{field}"):
                if key in labels and "labelSelector" in term:
                    requirement = {"key": key, "operator": operator, "values": [labels[key]]}
                    term["labelSelector"].setdefault("matchExpressions", []).append(requirement)
                    changed = True
    return changed


def _affinity_terms(affinity: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for side in (affinity.get("podAffinity", {}), affinity.get("podAntiAffinity", {})):
        yield from side.get("requiredDuringSchedulingIgnoredDuringExecution", ())
        yield from (term["podAffinityTerm"] for term in side.get("preferredDuringSchedulingIgnoredDuringExecution", ()))


def _seconds(created: AnyObject, annotation: str) -> float | None:
    try:
        return parse_seconds(created.annotations[annotation]) if annotation in created.annotations else None
    except ValueError as error:
        raise FieldError(f"metadata.annotations.{annotation}", str(error)) from None


def _implied_namespaces(arrivals: list[Arrival]) -> Iterator[Arrival]:
    declared = {arrival.object.name for arrival in arrivals if arrival.object.kind == NAMESPACE.id}
    for name in sorted({arrival.object.namespace for arrival in arrivals} - declared - {""}):
        yield Arrival(Object(kind=NAMESPACE.id, name=name, uid=f"Namespace//{name}", labels={_NAME_LABEL: name}))


def _dated(arrivals: list[Arrival]) -> list[Arrival]:
    """Make each pod as old as its arrival. Pods dumped from a cluster keep their order, before time 0."""
    newest = max((arrival.object.created for arrival in arrivals), default=0.0)

    def dated(arrival: Arrival) -> Arrival:
        if not isinstance(pod := arrival.object, Pod):
            return arrival
        age = newest - pod.created if pod.created and not (arrival.time or pod.node) else 0.0
        leaves = arrival.time + arrival.grace if pod.terminating else 0.0
        return dataclasses.replace(arrival, object=replace(pod, created=arrival.time - age, started=0.0, leaves=leaves))

    return list(map(dated, arrivals))
