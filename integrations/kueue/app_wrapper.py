"""CodeFlare's AppWrapper, which wraps whole objects of other kinds so that they are admitted together."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from moorage.core.api import Grant, JobKind, JobSpec, Manifest, Outcome, Path, RoleSpec, format_path, get_path
from moorage.integrations.jobs.reading import conditions, count, items, kind, role, text
from moorage.integrations.kueue.keys import MULTI_KUEUE, POD_SET, QUEUE_NAME, WRAPPER

_COMPONENTS, _SUSPEND = ("spec", "components"), ("spec", "suspend")
_STEP = r"\.([^.\[\]]+)|\[([0-9]{1,9})\]"

# The path of a pod template within an AppWrapper, and how many pods are made of it.
_PodSet = tuple[Path, int]


def _read(wrapper: Manifest) -> JobSpec:
    components = list(items(wrapper, _COMPONENTS))
    is_admitted = any(get_path(wrapper, (*each, "podSetInfos")) for each in components)
    if not (is_admitted or text(wrapper, ("metadata", "labels", QUEUE_NAME))):
        return JobSpec(apart=True)
    roles = [each for own in _roles_by_component(wrapper) for each in own]
    is_remote = text(wrapper, ("spec", "managedBy")) == MULTI_KUEUE
    objection = "" if roles else "none of its components has podSets, or is of a kind whose pods AppWrapper knows"
    return JobSpec(
        roles=roles,
        outcome=_outcome(wrapper),
        ready="PodsReady" in conditions(wrapper),
        objection=f"managedBy {MULTI_KUEUE} is not supported" if is_remote else objection,
    )


def _outcome(wrapper: Manifest) -> Outcome:
    """A failed one needs its quota for as long as its components are kept."""
    phase = text(wrapper, ("status", "phase"))
    has_failed = phase == "Failed" and "ResourcesDeployed" not in conditions(wrapper)
    return "Succeeded" if phase == "Succeeded" else "Failed" if has_failed else ""


def _roles_by_component(wrapper: Manifest) -> Iterator[list[RoleSpec]]:
    """Name the roles as Kueue names their pod sets. Nothing says in what order their pods come, so none waits."""
    stem, index = text(wrapper, ("metadata", "name")) or "wrapper", 0
    for component in items(wrapper, _COMPONENTS):
        roles = []
        for at, (template, pods) in enumerate(_pod_sets(wrapper, component)):
            name, index = f"{stem}-{index}", index + 1
            spec = role(wrapper, name, template, labels={POD_SET: name}, count=pods, minimum=0)
            gates = get_path(wrapper, (*component, "podSetInfos", at, "schedulingGates"))
            if gates and not get_path(wrapper, _SUSPEND):
                # `moorage release` must know that its later pods will have these.
                gated = {**spec.template["spec"], "schedulingGates": gates}
                spec = replace(spec, template={**spec.template, "spec": gated})
            roles.append(spec)
        yield roles


def _pod_sets(wrapper: Manifest, component: Path) -> list[_PodSet]:
    """Return those that are declared or else inferred. Declaring too few pods saves no quota."""
    inferred = dict(_inferred(wrapper, (*component, "template")))
    declared = []
    for each in items(wrapper, (*component, "podSets")):
        template = (*component, *_parse_path(wrapper, (*each, "path")))
        declared.append((template, max(count(wrapper, (*each, "replicas"), 1), inferred.get(template, 0))))
    if undeclared := declared and inferred.keys() - {template for template, _ in declared}:
        raise ValueError(f"{format_path((*component, 'podSets'))}: it leaves out {min(map(format_path, undeclared))}")
    return declared or list(inferred.items())


def _parse_path(wrapper: Manifest, field: Path) -> Path:
    given = text(wrapper, field)
    if not re.fullmatch(f"template(?:{_STEP})*", given):
        raise ValueError(f"{format_path(field)}: expected a path such as template.spec.template, not {given[:64]!r}")
    return ("template", *(key or int(index) for key, index in re.findall(_STEP, given)))


def _inferred(wrapper: Manifest, wrapped: Path) -> Iterator[_PodSet]:
    """Yield the pod sets of the kinds that AppWrapper's controller knows, in its order."""
    spec = (*wrapped, "spec")
    match text(wrapper, (*wrapped, "apiVersion")), text(wrapper, (*wrapped, "kind")):
        case "v1", "Pod":
            yield wrapped, 1
        case "apps/v1", "Deployment" | "StatefulSet":
            yield from _replicated(wrapper, spec)
        case "batch/v1", "Job":
            yield (*spec, "template"), _width(wrapper, spec)
        case "jobset.x-k8s.io/v1alpha2", "JobSet":
            for each in items(wrapper, (*spec, "replicatedJobs")):
                job = (*each, "template", "spec")
                yield (*job, "template"), count(wrapper, (*each, "replicas"), 1) * _width(wrapper, job)
        case "kubeflow.org/v1", "PyTorchJob":
            for name in ("Master", "Worker"):
                yield from _replicated(wrapper, (*spec, "pytorchReplicaSpecs", name))
        case "ray.io/v1", "RayCluster" | "RayJob" as name:
            cluster = spec if name == "RayCluster" else (*spec, "rayClusterSpec")
            yield (*cluster, "headGroupSpec", "template"), 1
            for each in items(wrapper, (*cluster, "workerGroupSpecs")):
                yield from _replicated(wrapper, each)


def _replicated(wrapper: Manifest, path: Path) -> Iterator[_PodSet]:
    if get_path(wrapper, (*path, "template")):
        yield (*path, "template"), count(wrapper, (*path, "replicas"), 1)


def _width(wrapper: Manifest, job: Path) -> int:
    parallelism = count(wrapper, (*job, "parallelism"), 1)
    return min(parallelism, count(wrapper, (*job, "completions"), parallelism))


def _pod_set_infos(wrapper: Manifest, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    """Say what AppWrapper's controller is to add to each template as it creates the components."""
    granted = {grant.role: grant for grant in grants}
    for index, roles in enumerate(_roles_by_component(wrapper)):
        if roles:
            yield (*_COMPONENTS, index, "podSetInfos"), [_info(granted[each.name]) for each in roles]


def _info(grant: Grant) -> dict[str, Any]:
    fields = {
        "labels": {**grant.labels, POD_SET: grant.role},
        "annotations": dict(grant.annotations),
        "nodeSelector": dict(grant.node_labels),
        "tolerations": list(msgspec.to_builtins(grant.tolerations)),
        "schedulingGates": [{"name": grant.topology.gate}] if grant.topology else [],
    }
    return {name: value for name, value in fields.items() if value}


def _components(wrapper: Manifest) -> list[Manifest]:
    return [get_path(wrapper, (*each, "template")) for each in items(wrapper, _COMPONENTS)]


KIND = JobKind(
    kind("workload.codeflare.dev/v1beta2", "AppWrapper"),
    _read,
    label=WRAPPER,
    suspend=_SUSPEND,
    adjust=_pod_set_infos,
    wraps=_components,
)
