"""Kueue's webhooks: holding back new work that has its queue label, and converting between v1beta1 and v1beta2."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from moorage.core.api import Kind, Manifest, Mutator, Path, Submission, get_path, set_path
from moorage.integrations.kueue import stateful_sets
from moorage.integrations.kueue.keys import (
    GATE,
    GROUP,
    MANAGED,
    MAX_EXEC_TIME,
    NATIVE_QUEUE,
    PARENT,
    POD_GROUP,
    POD_SET,
    PREBUILT,
    PRIORITY_CLASS,
    QUEUE_NAME,
    ROLE_HASH,
    WRAPPER,
)
from moorage.integrations.kueue.objects import LOCAL_QUEUE, VERSION
from moorage.integrations.kueue.scope import takes_kind, takes_namespace, takes_pod, unlabelled_namespaces
from moorage.integrations.kueue.settings import Settings

_DEFAULT_QUEUE = "moorage.dev/default-local-queue"
_LABELS = ("metadata", "labels")
_PASSED_ON = (QUEUE_NAME, PRIORITY_CLASS, MAX_EXEC_TIME)
# What tells the roles of a pod group apart, beside its containers' resources.
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "runtimeClassName", "priority", "topologySpreadConstraints")


def suspend_or_label(submission: Submission) -> None:
    """Suspend a job, or pass the labels on to what it makes."""
    manifest, kind, spec = submission.manifest, submission.kind, submission.spec
    if kind is None or spec is None:
        return
    if not (kind.apart or kind.part):
        if kind.suspend and spec.suspendable:
            set_path(manifest, kind.suspend, True)
        return
    labels = {key: value for key in _PASSED_ON if (value := get_path(manifest, (*_LABELS, key)))}
    for template in [kind.child] if kind.child else [role.path[:-1] for role in spec.roles]:
        set_path(manifest, (*template, *_LABELS), {**(get_path(manifest, (*template, *_LABELS)) or {}), **labels})


def _is_in_scope(submission: Submission, settings: Settings) -> bool:
    namespace = get_path(submission.manifest, ("metadata", "namespace"))
    kind = submission.kind.kind.id if submission.kind else "Pod"
    is_taken = takes_kind(kind, settings) and takes_namespace(namespace, submission.namespace_labels, settings)
    if is_taken and kind == "Pod":
        labels = get_path(submission.manifest, _LABELS) or {}
        is_taken = takes_pod(labels, namespace, submission.namespace_labels, settings)
    return is_taken and not _is_admitted_with_its_owner(submission, settings)


def _is_admitted_with_its_owner(submission: Submission, settings: Settings) -> bool:
    """Say whether an AppWrapper or an outside controller made it once admitted. Its pods then name their pod set."""
    templates = [role.template for role in submission.spec.roles] if submission.spec else [submission.manifest]
    labelled = [labels for each in templates if POD_SET in (labels := get_path(each, _LABELS) or {})]
    owners = get_path(submission.manifest, ("metadata", "ownerReferences")) or () if labelled else ()
    kinds = (".".join([str(each.get("kind")), *reversed(str(each.get("apiVersion")).split("/"))]) for each in owners)
    is_wrapped = bool(owners) and any(WRAPPER in each for each in labelled)
    return is_wrapped or any(map(settings.integrations.external_frameworks.count, kinds))


def _names_no_queue(submission: Submission) -> bool:
    labels = get_path(submission.manifest, _LABELS) or {}
    return not (labels.get(QUEUE_NAME) or labels.get(NATIVE_QUEUE))


def _hold(submission: Submission, settings: Settings) -> None:
    """Hold back what names no queue, until it is given one."""
    if not (_names_no_queue(submission) and _is_in_scope(submission, settings)):
        return
    kind, spec = submission.kind, submission.spec
    if kind is None or spec is None:
        _gate(submission.manifest)
    elif kind.suspend and spec.suspendable and not (kind.apart or kind.part):
        set_path(submission.manifest, kind.suspend, True)


def _default(submission: Submission, settings: Settings) -> None:
    if _names_no_queue(submission) and _is_in_scope(submission, settings):
        set_path(submission.manifest, (*_LABELS, QUEUE_NAME), submission.namespace_labels[_DEFAULT_QUEUE])


def _to_the_queue_named_default(submission: Submission, settings: Settings) -> None:
    """A namespace that has a default among Moorage's own queues keeps that."""
    has_other = "moorage.dev/default-queue" in submission.namespace_labels
    if _names_no_queue(submission) and _is_in_scope(submission, settings) and not has_other:
        set_path(submission.manifest, (*_LABELS, QUEUE_NAME), "default")


def _default_queue_for(job: Manifest) -> list[tuple[Kind[Any], str]]:
    labels = get_path(job, _LABELS) or {}
    return [] if labels.get(QUEUE_NAME) or labels.get(NATIVE_QUEUE) else [(LOCAL_QUEUE, "default")]


def _mutate(submission: Submission, settings: Settings) -> bool:
    if not (get_path(submission.manifest, (*_LABELS, QUEUE_NAME)) and _is_in_scope(submission, settings)):
        return False
    if submission.spec is None:
        _gate(submission.manifest)
    elif submission.spec.objection:
        raise ValueError(f"it cannot have the label {QUEUE_NAME}: {submission.spec.objection}")
    elif submission.kind and (submission.kind.apart or submission.kind.part) and _has_key(submission, PREBUILT):
        raise ValueError(f"a {submission.kind.name} cannot have {PREBUILT}, since it is not admitted as one job")
    else:
        suspend_or_label(submission)
    return True


def _has_key(submission: Submission, key: str) -> bool:
    return any(get_path(submission.manifest, ("metadata", field, key)) for field in ("labels", "annotations"))


def _gate(pod: dict[str, Any]) -> None:
    spec = pod["spec"]
    if spec.get("nodeName"):
        return
    if {"name": GATE} not in (gates := spec.get("schedulingGates") or []):
        spec["schedulingGates"] = [*gates, {"name": GATE}]
    set_path(pod, (*_LABELS, MANAGED), "true")
    grouped = any(get_path(pod, ("metadata", field, POD_GROUP)) for field in ("labels", "annotations"))
    if grouped and not get_path(pod, path := ("metadata", "annotations", ROLE_HASH)):
        sizes = [each.get("resources") for field in ("initContainers", "containers") for each in spec.get(field) or ()]
        facts = msgspec.json.encode([sizes, [spec.get(field) for field in _PLACEMENT]], order="sorted")
        set_path(pod, path, hashlib.sha256(facts).hexdigest()[:8])


def mutators(settings: Settings) -> Iterator[Mutator]:
    yield Mutator(partial(_default, settings=settings), namespace_label=_DEFAULT_QUEUE, tier=0)
    mutate = partial(_mutate, settings=settings)
    yield Mutator(mutate, label=QUEUE_NAME, pods=True, tier=1, passes_on=_PASSED_ON)
    yield Mutator(
        mutate,
        name="default-local-queue",
        namespaces=unlabelled_namespaces(settings),
        reads=_default_queue_for,
        adapt=lambda submission, _: _to_the_queue_named_default(submission, settings),
        optional=True,
        tier=1,
    )
    yield Mutator(
        mutate,
        name="kueue-parent",
        annotation=PARENT,
        reads=stateful_sets.parent_and_its_workload,
        adapt=stateful_sets.label_pod,
        pods=True,
        tier=1,
    )
    if settings.manage_jobs_without_queue_name:
        # Every pod of those namespaces then needs the webhook, so pods are taken only if they are asked for.
        pods = settings.integrations.frameworks is not None and takes_kind("Pod", settings)
        namespaces = unlabelled_namespaces(settings)
        yield Mutator(partial(_hold, settings=settings), namespaces=namespaces, name="no-queue", pods=pods, tier=3)


_OLD = f"{GROUP}/v1beta1"

# By kind, as v1beta1 and v1beta2 have them.
_RENAMED: dict[str, list[tuple[Path, Path]]] = {
    "ClusterQueue": [(("spec", "cohort"), ("spec", "cohortName"))],
    "LocalQueue": [(("status", "flavorUsage"), ("status", "flavorsUsage"))],
    "Workload": [
        (("status", "accumulatedPastExexcutionTimeSeconds"), ("status", "accumulatedPastExecutionTimeSeconds"))
    ],
}
_POD_CLASS = "scheduling.k8s.io/priorityclass"
_CLASSES = {
    f"{GROUP}/workloadpriorityclass": {"group": GROUP, "kind": "WorkloadPriorityClass"},
    _POD_CLASS: {"group": "scheduling.k8s.io", "kind": "PriorityClass"},
}


def convert(manifest: dict[str, Any], version: str) -> None:
    """Change the manifest, in place, into that API version."""
    if (given := manifest["apiVersion"]) == version:
        return
    if {given, version} != {_OLD, VERSION}:
        unknown = given if version == VERSION else version
        raise ValueError(f"apiVersion: only {_OLD} and {VERSION} are known, not {unknown}")
    manifest["apiVersion"] = version
    for paths in _RENAMED.get(manifest["kind"], ()):
        source, target = paths if version == VERSION else reversed(paths)
        if (value := _pop_path(manifest, source)) is not None:
            set_path(manifest, target, value)
    if manifest["kind"] == "ClusterQueue" and version == VERSION:
        _upgrade_cluster_queue(manifest)
    elif manifest["kind"] == "Workload":
        (_upgrade_workload if version == VERSION else _downgrade_workload)(manifest)


def _pop_path(manifest: Any, path: Path) -> Any:
    value = get_path(manifest, path)
    set_path(manifest, path, None)
    return value


def _upgrade_cluster_queue(queue: dict[str, Any]) -> None:
    if names := _pop_path(queue, ("spec", "admissionChecks")):
        rules = ("spec", "admissionChecksStrategy", "admissionChecks")
        set_path(queue, rules, [*(get_path(queue, rules) or ()), *({"name": name} for name in names)])
    for field, old in (("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt")):
        if get_path(queue, path := ("spec", "flavorFungibility", field)) == old:
            set_path(queue, path, "MayStopSearch")


def _assigned_topologies(workload: dict[str, Any], having: str) -> Iterator[dict[str, Any]]:
    assignments = get_path(workload, ("status", "admission", "podSetAssignments")) or ()
    field = "topologyAssignment"
    return (each[field] for each in assignments if get_path(each, (field, having)) is not None)


def _upgrade_workload(workload: dict[str, Any]) -> None:
    name, source = (_pop_path(workload, ("spec", field)) for field in ("priorityClassName", "priorityClassSource"))
    if source and source not in _CLASSES:
        raise ValueError(f"spec.priorityClassSource: it is not one of {', '.join(_CLASSES)}")
    if name:
        set_path(workload, ("spec", "priorityClassRef"), {**_CLASSES[source or _POD_CLASS], "name": name})
    for topology in _assigned_topologies(workload, "domains"):
        topology["slices"] = [_slice(domains)] if (domains := topology.pop("domains")) else []


def _slice(domains: list[dict[str, Any]]) -> dict[str, Any]:
    """Put all the domains in one slice, since Kueue's CRD allows fewer slices than a job can have nodes."""
    levels = zip(*(domain["values"] for domain in domains), strict=True)
    return {
        "domainCount": len(domains),
        "podCounts": {"individual": [domain["count"] for domain in domains]},
        "valuesPerLevel": [{"individual": {"roots": list(values)}} for values in levels],
    }


def _downgrade_workload(workload: dict[str, Any]) -> None:
    """Convert to v1beta1. A reference that it cannot spell stays, since one failure would fail a whole list."""
    name = get_path(workload, ("spec", "priorityClassRef", "name"))
    for source, kind in _CLASSES.items():
        if get_path(workload, ("spec", "priorityClassRef")) == {**kind, "name": name}:
            del workload["spec"]["priorityClassRef"]
            workload["spec"] |= {"priorityClassName": name, "priorityClassSource": source}
    for topology in _assigned_topologies(workload, "slices"):
        topology["domains"] = [domain for each in topology.pop("slices") for domain in _domains(each)]


def _domains(sliced: dict[str, Any]) -> Iterator[dict[str, Any]]:
    def value(level: dict[str, Any], at: int) -> str:
        own = level.get("individual")
        return str(f"{own.get('prefix', '')}{own['roots'][at]}{own.get('suffix', '')}" if own else level["universal"])

    counts, levels = sliced["podCounts"], sliced["valuesPerLevel"]
    named = max((len(get_path(level, ("individual", "roots")) or ()) for level in levels), default=0) or 1
    if sliced["domainCount"] != named:
        raise ValueError(f"topologyAssignment: a slice has a domainCount of {sliced['domainCount']}, and names {named}")
    for at in range(named):
        yield {
            "values": [value(level, at) for level in levels],
            "count": counts["individual"][at] if "individual" in counts else counts["universal"],
        }
