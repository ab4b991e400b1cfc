"""The simulated API server: defaults a manifest, runs the webhooks on it, and decodes it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, Literal

import msgspec

from moorage.core.config import convert
from moorage.core.decode.decoder import Decoder
from moorage.core.errors import FieldError, did_you_mean
from moorage.core.events import AnyObject
from moorage.core.model.objects import NAMESPACE, POD
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import parse_seconds
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.simulation import budgets
from moorage.core.simulation.manifest import Manifest
from moorage.core.webhooks import submission

ARRIVAL = "moorage.dev/simulate-arrival"
RUNTIME = "moorage.dev/simulate-runtime"
PRIORITY_CLASS = "PriorityClass.scheduling.k8s.io"
STORAGE = (
    "PersistentVolumeClaim",
    "PersistentVolume",
    *(f"{name}.storage.k8s.io" for name in ("StorageClass", "CSIStorageCapacity", "CSINode")),
)
NAME_LABEL = "kubernetes.io/metadata.name"

_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_DEFAULT_GRACE = 30

Decode = Callable[[dict[str, Any]], AnyObject]


@dataclass(frozen=True)
class Arrival:
    """An object that is created in the simulated cluster at `time`.

    - `runtime`: seconds for which a pod, or each pod of a job, runs. None is for ever.
    - `grace`: seconds that a deleted pod takes to terminate.
    - `budget`: for a PodDisruptionBudget, the controller that keeps its status.
    - `job`: for a job, its stored manifest, and the API server through which its operator creates pods.
    - `stored`: for storage, or a pod with ephemeral volumes, its manifest and a decoder for objects made from it.
    """

    object: AnyObject
    time: float = 0.0
    runtime: float | None = None
    grace: float = _DEFAULT_GRACE
    budget: budgets.Budget | None = dataclasses.field(default=None, compare=False)
    job: "tuple[Manifest, ApiServer] | None" = dataclasses.field(default=None, compare=False)
    stored: tuple[dict[str, Any], Decode] | None = dataclasses.field(default=None, compare=False)


class _Metadata(msgspec.Struct):
    """The one field of its metadata that is read."""

    name: str


class _PriorityClass(msgspec.Struct, rename="camel"):
    """The fields of a PriorityClass that default a pod's."""

    metadata: _Metadata
    value: int
    global_default: bool = False
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


_Classes = dict[str, _PriorityClass]


class ApiServer:
    """Turns manifests into arrivals. It looks up PriorityClasses and Namespaces among `manifests`."""

    def __init__(self, manifests: Sequence[Manifest], policy: Policy) -> None:
        self.manifests = manifests
        self._policy = policy
        self._decoders = {decoder.kind.id: decoder for decoder in policy.decoders()}
        self._priorities = _priorities(manifest for manifest in manifests if manifest.kind_id == PRIORITY_CLASS)
        namespaces = (manifest.content for manifest in manifests if manifest.kind_id == NAMESPACE.id)
        self._namespaces = {str(get_path(each, ("metadata", "name"))): each for each in namespaces}
        self._named = {_identity(manifest): manifest.content for manifest in manifests}
        self._serial = count()

    def create(self, manifest: Manifest, *, in_cluster: bool = False) -> Arrival:
        """Do what a real API server does on creation. `in_cluster` says that some manifests came from a cluster."""
        with manifest.blamed():
            content, kind = copy.deepcopy(manifest.content), manifest.watched_as(self._policy)
            _complete_metadata(content, next(self._serial), self._decoders[kind])
            submission.convert(content, None, self._policy)
            # Decode first: that validates the structure that the webhooks and the pod's defaults rely on.
            created = self.decode(content)
            mutated = self._mutate(content)
            defaulted = kind == POD.id and _complete_pod(content, self._priorities, in_cluster)
            if mutated or defaulted:
                created = self.decode(content)
            arrival = Arrival(created, _seconds(created, ARRIVAL) or 0.0)
            if kind == budgets.KIND:
                return dataclasses.replace(arrival, budget=budgets.Budget(content, self.decode))
            if kind in self._policy.job_kinds:
                job = (Manifest(manifest.origin, content), self)
                return dataclasses.replace(arrival, runtime=_seconds(created, RUNTIME), job=job)
            if not isinstance(created, Pod):
                return dataclasses.replace(arrival, stored=(content, self.decode)) if kind in STORAGE else arrival
            if any(claim.ephemeral for claim in created.volume_claims) and STORAGE[0] in self._decoders:
                self._check_claim_templates(content)
                arrival = dataclasses.replace(arrival, stored=(content, self.decode))
            return dataclasses.replace(arrival, runtime=_seconds(created, RUNTIME), grace=_grace(content["spec"]))

    def decode(self, content: dict[str, Any]) -> AnyObject:
        decoder = self._decoders[Manifest("", content).watched_as(self._policy)]
        try:
            return decoder.decode(msgspec.json.encode(content)).object
        except UnicodeEncodeError as error:
            raise FieldError("", f"it holds text that is not Unicode: {error.reason}") from None

    def _check_claim_templates(self, pod: dict[str, Any]) -> None:
        for at, volume in enumerate(pod["spec"]["volumes"]):
            try:
                spec = get_path(volume, ("ephemeral", "volumeClaimTemplate", "spec")) or {}
                self.decode({"apiVersion": "v1", "kind": STORAGE[0], "metadata": {"name": "-"}, "spec": spec})
            except FieldError as error:
                raise FieldError(f"spec.volumes[{at}].ephemeral.volumeClaimTemplate", str(error)) from None

    def _mutate(self, content: dict[str, Any]) -> bool:
        """Run the mutating webhooks, and say whether it may have changed. A cluster's dump has had them already."""
        metadata = content["metadata"]
        labels = get_path(self._namespaces.get(metadata["namespace"]), ("metadata", "labels"))
        labels = labels if isinstance(labels, dict) else {}
        if "resourceVersion" in metadata or metadata["namespace"] == "kube-system":
            return False
        wanted = submission.objects_to_read(content, labels, self._policy)
        found = {(kind.id, name): self._named.get((kind.id, metadata["namespace"], name)) for kind, name in wanted}
        return submission.submit(content, labels, self._policy, found=found)


def _identity(manifest: Manifest) -> tuple[str, str, str]:
    namespace, name = (get_path(manifest.content, ("metadata", field)) for field in ("namespace", "name"))
    return manifest.kind_id, str(namespace or "default"), str(name)


def _priorities(manifests: Iterable[Manifest]) -> _Classes:
    """Give each class by name, and the default under the empty name."""
    classes = {name: _PriorityClass(_Metadata(name), value) for name, value in _SYSTEM_PRIORITIES.items()}
    for manifest in manifests:
        with manifest.blamed():
            declared = convert(manifest.content, _PriorityClass, "")
        classes[declared.metadata.name] = declared
    defaults = (each for each in classes.values() if each.global_default)
    return classes | {"": min(defaults, key=lambda each: each.value, default=_PriorityClass(_Metadata(""), 0))}


def _grace(spec: dict[str, Any]) -> float:
    given, allowed = spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE), msgspec.Meta(ge=0, le=2**32)
    return float(convert(given, Annotated[float, allowed], "spec.terminationGracePeriodSeconds"))


def _complete_metadata(content: dict[str, Any], serial: int, decoder: Decoder) -> None:
    """Fill in the name, namespace and uid, and refuse metadata that an API server would."""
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
    if decoder.kind is POD and isinstance(spec, dict):
        _require_text(spec.get("nodeSelector"), "spec.nodeSelector")
    if decoder.kind.id == NAMESPACE.id and isinstance(metadata.setdefault("labels", {}), dict):
        metadata["labels"][NAME_LABEL] = metadata.get("name")


def _require_text(entries: Any, field: str) -> None:
    if not isinstance(entries, dict):
        return
    for key, value in entries.items():
        if not isinstance(value, str):
            raise FieldError(f"{field}.{key}", "must be text, as the API server requires; put the value in quotes")


def _complete_pod(content: dict[str, Any], priorities: _Classes, in_cluster: bool) -> bool:
    """Resolve the priority and merge label keys into affinity terms. Say whether that changed anything."""
    spec, changed = content["spec"], False
    if not spec.get("containers"):
        raise FieldError("spec.containers", "required")
    if "priority" not in spec:
        name = str(spec.get("priorityClassName", ""))
        if name not in priorities:
            where = "in the cluster or among the manifests" if in_cluster else "among the manifests"
            hint = did_you_mean(name, priorities)
            raise FieldError("spec.priorityClassName", f"no PriorityClass {name} is {where}{hint}")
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
