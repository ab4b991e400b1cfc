"""Kubeflow's training jobs, which differ only in their names."""

from functools import partial
from typing import Any

from moorage.core.api import JobKind, JobSpec, Manifest, did_you_mean, get_path
from moorage.integrations.jobs.reading import conditions, count, field, kind, outcome, role, text

_PREFIX = "training.kubeflow.org/"
_POLICY = ("spec", "runPolicy", "schedulingPolicy")

# The version, the field that has the replica specs, and their types in order.
_TABLE = {
    "TFJob": ("v1", "tfReplicaSpecs", ("Chief", "Master", "PS", "Worker", "Evaluator")),
    "PyTorchJob": ("v1", "pytorchReplicaSpecs", ("Master", "Worker")),
    "XGBoostJob": ("v1", "xgbReplicaSpecs", ("Master", "Worker")),
    "PaddleJob": ("v1", "paddleReplicaSpecs", ("Master", "Worker")),
    "JAXJob": ("v1", "jaxReplicaSpecs", ("Worker",)),
    "MPIJob": ("v2beta1", "mpiReplicaSpecs", ("Launcher", "Worker")),
}
# The training operator has an MPIJob of its own. A cluster has its CRD or the MPI operator's, since they share a name.
_OTHER_VERSIONS = {"MPIJob": ("kubeflow.org/v1",)}
# The job ends when the first of these that it has does.
_LEADERS = ("chief", "master", "launcher", "worker")


def _read(job: Manifest, specs: str, types: tuple[str, ...]) -> JobSpec:
    order = [each.lower() for each in types]
    # The operators take a type in any case.
    given = {each.lower(): each for each in field(job, ("spec", specs), dict[str, Any], dict[str, Any]())}
    if unknown := sorted(given.keys() - order):
        name = given[unknown[0]]
        raise ValueError(f"spec.{specs}.{name}: it is not one of {', '.join(types)}{did_you_mean(name, types)}")
    replicas = {name: count(job, ("spec", specs, given[name], "replicas"), 1) for name in order if name in given}
    available = count(job, (*_POLICY, "minAvailable"), None)
    elastic = count(job, ("spec", "elasticPolicy", "minReplicas"), None)
    staged = text(job, ("spec", "launcherCreationPolicy")) == "WaitForWorkersReady" and bool(replicas.get("worker"))
    leader = next((name for name in _LEADERS if name in replicas), None)
    roles = [
        role(
            job,
            name,
            ("spec", specs, given[name], "template"),
            labels={f"{_PREFIX}replica-type": name} | ({f"{_PREFIX}job-role": name} if "launcher" in order else {}),
            count=number,
            minimum=_minimum(name, available, elastic),
            later=staged and name == "launcher",
            leads=name == leader,
            replaceable=_is_replaceable(job, specs, given[name]),
            # The operator would count an old pod of the same name as a failure.
            blocks_restart=True,
        )
        for name, number in replicas.items()
    ]
    true = conditions(job)
    return JobSpec(
        roles=roles,
        minimum=available,
        priority_class=text(job, (*_POLICY, "priorityClass")),
        outcome=outcome(true, "Succeeded"),
        ready="Running" in true,
    )


def _is_replaceable(job: Manifest, specs: str, name: str) -> bool:
    """Say whether the operator takes the loss of such a pod without failing the job or spending a retry."""
    if get_path(job, ("spec", "runPolicy", "backoffLimit")) is not None:
        return False
    if specs == "tfReplicaSpecs":
        return name.lower() == "worker" and field(job, ("spec", "enableDynamicWorker"), bool, False)
    # By field, the restart policy that is the default of each kind that restarts at all.
    usual = {"pytorchReplicaSpecs": "OnFailure", "paddleReplicaSpecs": "OnFailure", "jaxReplicaSpecs": "Never"}
    policy = text(job, ("spec", specs, name, "restartPolicy")) or usual.get(specs)
    return specs in usual and policy in ("OnFailure", "Always")


def _minimum(name: str, available: int | None, elastic: int | None) -> int | None:
    """No number of workers can do without the one that leads them."""
    if name in _LEADERS[:-1]:
        return None
    return elastic if name == "worker" and elastic is not None else None if available is None else 0


KINDS = [
    JobKind(
        kind(f"kubeflow.org/{version}", name, *_OTHER_VERSIONS.get(name, ())),
        partial(_read, specs=specs, types=types),
        label=f"{_PREFIX}job-name",
        suspend=("spec", "runPolicy", "suspend"),
        # The MPI operator reads the deadline only when it creates the launcher.
        deadline=() if name == "MPIJob" else ("spec", "runPolicy", "activeDeadlineSeconds"),
    )
    for name, (version, specs, types) in _TABLE.items()
]
