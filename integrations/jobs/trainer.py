"""Kubeflow Trainer's TrainJob, whose pods are those of a JobSet of the same name."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from moorage.core.api import Grant, JobKind, JobSpec, Manifest, Path, get_path, set_path
from moorage.integrations.jobs.batch import JOB_SET
from moorage.integrations.jobs.reading import child, conditions, count, items, kind, outcome, text


def _override_runtime(job: Manifest, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    """Give each role its flavors' node labels, tolerations and gate, in the field of every release of Trainer.

    Releases 2.0, 2.1 and 2.2 each have another under one API version, and the API server keeps only the one it serves.
    """
    templates: dict[str, dict[str, Any]] = {}
    for grant in grants:
        fields = {"nodeSelector": dict(grant.node_labels), "tolerations": list(msgspec.to_builtins(grant.tolerations))}
        fields["schedulingGates"] = [{"name": grant.topology.gate}] if grant.topology else []
        keys = {"labels": dict(grant.labels), "annotations": dict(grant.annotations)}
        if template := _filled({"metadata": _filled(keys), "spec": _filled(fields)}):
            templates[grant.role] = template
    if not templates:
        return
    jobs = [{"name": role, "template": {"spec": {"template": each}}} for role, each in templates.items()]
    patch = {
        "manager": "moorage.dev/admission",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}},
    }
    overrides: dict[str, list[Any]] = {
        "runtimePatches": [patch],
        "podTemplateOverrides": [{"targetJobs": [{"name": role}], **each} for role, each in templates.items()],
        "podSpecOverrides": [
            {"targetJobs": [{"name": role}], **each.get("spec", {})} for role, each in templates.items()
        ],
    }
    for name, ours in overrides.items():
        yield ("spec", name), [*(get_path(job, ("spec", name)) or ()), *ours]


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _render(job: Manifest, runtimes: Sequence[Manifest]) -> Manifest:
    """Only the number of nodes and their resources are taken from the TrainJob."""
    name, wanted = text(job, ("spec", "runtimeRef", "name")), text(job, ("spec", "runtimeRef", "kind"))
    wanted = wanted or "ClusterTrainingRuntime"
    matching = (each for each in runtimes if (each["kind"], get_path(each, ("metadata", "name"))) == (wanted, name))
    runtime = next(matching, None)
    if runtime is None:
        raise ValueError(f"spec.runtimeRef: no {wanted} {name} is among the manifests")
    job_set = child(job, JOB_SET.api_version, "JobSet", copy.deepcopy(get_path(runtime, ("spec", "template", "spec"))))
    nodes = count(job, ("spec", "trainer", "numNodes"), count(runtime, ("spec", "mlPolicy", "numNodes"), 1))
    for path in items(job_set, ("spec", "replicatedJobs")):
        if text(job_set, (*path, "name")) == "node":
            set_path(job_set, (*path, "template", "spec", "parallelism"), nodes)
            set_path(job_set, (*path, "template", "spec", "completions"), nodes)
            for container in items(job_set, (*path, "template", "spec", "template", "spec", "containers")):
                resources = get_path(job, ("spec", "trainer", "resourcesPerNode"))
                if resources and text(job_set, (*container, "name")) == "node":
                    set_path(job_set, (*container, "resources"), resources)
    return job_set


KINDS = [
    JobKind(
        kind("trainer.kubeflow.org/v1alpha1", "TrainJob"),
        lambda job: JobSpec(outcome=outcome(conditions(job), "Complete")),
        suspend=("spec", "suspend"),
        child_kind=JOB_SET,
        adjust=_override_runtime,
        spawn=_render,
        draws_on=("ClusterTrainingRuntime.trainer.kubeflow.org", "TrainingRuntime.trainer.kubeflow.org"),
    ),
]
