"""What a real Kueue needs of the jobs that Moorage has queued, if it is to go on with them.

Kueue stops a job whose Workload it does not take to match, so what cannot be amended is objected to beforehand.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from moorage.core.api import POD, Amendment, Kind, Manifest, MovedJob, Path, RoleSpec, get_path, set_path
from moorage.integrations.kueue.foreign import prebuilt_for
from moorage.integrations.kueue.keys import (
    DIGEST,
    ELASTIC,
    GROUP,
    MANAGED,
    MAX_EXEC_TIME,
    PARENT,
    POD_SET,
    QUEUE_NAME,
    ROLE_HASH,
    TOPOLOGY_GATE,
    WORKLOAD_NAME,
)
from moorage.integrations.kueue.objects import VERSION, WORKLOAD
from moorage.integrations.kueue.pods import ALONE, TOGETHER
from moorage.integrations.kueue.templates import bare_template
from moorage.integrations.kueue.terms import find_workload

IN_USE = f"{GROUP}/resource-in-use"
_ANNOTATIONS = ("metadata", "annotations")
# Only a Workload whose spec Moorage wrote has it.
_DIGEST = (*_ANNOTATIONS, DIGEST)
# The kinds of job of which Kueue makes the same pod sets as Moorage.
_READ_ALIKE = frozenset(
    [
        ALONE,
        TOGETHER,
        "Job.batch",
        "JobSet.jobset.x-k8s.io",
        *(f"{name}Job.kubeflow.org" for name in ("JAX", "MPI", "Paddle", "PyTorch", "TF", "XGBoost")),
    ]
)
_RAY_CLUSTERS: dict[str, Path] = {"RayCluster.ray.io": ("spec",), "RayJob.ray.io": ("spec", "rayClusterSpec")}
_DEPLOYMENT: Kind[None] = Kind("apps/v1", "Deployment", "deployments")
_STATEFUL_SET: Kind[None] = Kind("apps/v1", "StatefulSet", "statefulsets")
# By field manager of Kueue's, the fields of a Workload's status that it removes by leaving them out of an apply.
_APPLIED = {
    "kueue-admission": ("f:admission", "f:admissionChecks", "f:requeueState", "f:unhealthyNodes"),
    "kueue-reclaimable-pods": ("f:reclaimablePods",),
}


def _workload(job: MovedJob) -> Manifest | None:
    found = find_workload(job.info.source, job.lookup)
    return job.read(WORKLOAD, found.name) if found else None


def pod_sets_of(job: MovedJob) -> dict[str, Manifest]:
    return {each.get("name", "main"): each for each in get_path(_workload(job), ("spec", "podSets")) or ()}


def _assignments(workload: Manifest | None) -> dict[str, Manifest]:
    listed = get_path(workload, ("status", "admission", "podSetAssignments")) or ()
    return {each.get("name", "main"): each for each in listed}


def objection(job: MovedJob) -> str:
    if parent := _unmarked_parent(job):
        return (
            f"Kueue queues the pods of a {parent} only by an annotation in its template. New pods would run without"
            " quota until Kueue adds that, at its next update, which restarts them all"
        )
    workload, source = _workload(job), job.info.source
    if job.info.job.suspended or source.kind == WORKLOAD.id or not (assignments := _assignments(workload)):
        # Kueue makes or mends the Workload of a job that waits.
        return ""
    is_ours = get_path(workload, _DIGEST) is not None
    if is_ours and not _is_read_alike(job):
        kind = source.kind.partition(".")[0]
        return f"Kueue may make other pod sets of this {kind} than Moorage did, and would then restart it"
    if is_ours and get_path(workload, (*_ANNOTATIONS, ELASTIC)):
        return "it is elastic, and lacks the annotations by which Kueue would ungate its later pods"
    limit = source.labels.get(MAX_EXEC_TIME, "").strip().lstrip("0")
    if limit != str(get_path(workload, ("spec", "maximumExecutionTimeSeconds")) or ""):
        return f"its label {MAX_EXEC_TIME} is not its Workload's limit, so Kueue would restart it"
    if job.manifest and QUEUE_NAME not in source.labels:
        return f"it has no label {QUEUE_NAME} of its own, so Kueue would never evict it or free its quota"
    pod_sets = pod_sets_of(job)
    roles = [RoleSpec(name="main", template=pod) for pod, _ in job.pods] if source.kind == ALONE else job.roles
    for role in roles:
        if role.name not in pod_sets or _has_changed(role, pod_sets[role.name], assignments, in_full=is_ours):
            return f"its role {role.name} has changed since its Workload was made, so Kueue would restart it"
    for template in (role.template for role in job.roles):
        is_gated = {"name": TOPOLOGY_GATE} in (get_path(template, ("spec", "schedulingGates")) or ())
        if is_gated and not get_path(template, (*_ANNOTATIONS, WORKLOAD_NAME)):
            return f"its template lacks the annotation {WORKLOAD_NAME}, so Kueue would not ungate its later pods"
    return ""


def _is_read_alike(job: MovedJob) -> bool:
    """Say whether Kueue is known to make the same pod sets of the job as Moorage."""
    source = job.info.source
    if f"{GROUP}/elastic-job" in source.annotations:
        return False
    if source.kind not in _RAY_CLUSTERS:
        return source.kind in _READ_ALIKE
    # For each of these Kueue adds a container or requests to the head.
    cluster = get_path(job.manifest, _RAY_CLUSTERS[source.kind])
    is_tolerant = "gcsFaultToleranceOptions" in cluster or "ray.io/ft-enabled" in source.annotations
    has_sidecar = get_path(job.manifest, ("spec", "submissionMode")) == "SidecarMode"
    if is_tolerant or has_sidecar or cluster.get("enableInTreeAutoscaling"):
        return False
    # It also ignores a group's bounds, and whether the group is suspended.
    counts = [
        each.get("replicas", 1) * max(each.get("numOfHosts", 1), 1) for each in cluster.get("workerGroupSpecs", ())
    ]
    return counts == [role.count for role in job.roles[1 : len(counts) + 1]]


def _unmarked_parent(job: MovedJob) -> str:
    """Name the kind of the pods' parent, if that has the queue label and Kueue has never marked its template."""
    if not job.pods or get_path(pod := job.pods[0][0], (*_ANNOTATIONS, PARENT)):
        return ""
    if (kind := job.info.source.kind) not in (ALONE, TOGETHER):
        return str(kind).partition(".")[0]
    for owner in pod["metadata"].get("ownerReferences", ()):
        parents = {
            "StatefulSet": (_STATEFUL_SET, owner["name"]),
            "ReplicaSet": (_DEPLOYMENT, owner["name"].rpartition("-")[0]),
        }
        if parent := parents.get(owner["kind"]):
            found = job.lookup.get(*parent, job.info.source.namespace)
            return parent[0].name if found and QUEUE_NAME in found.labels else ""
    return ""


def _has_changed(role: RoleSpec, pod_set: Manifest, assignments: dict[str, Manifest], *, in_full: bool) -> bool:
    """Compare counts and containers, as Kueue does. It respells those that it writes, so there only images count."""
    granted = get_path(assignments, (role.name, "count")) if "minCount" in pod_set else None
    if role.count != (pod_set["count"] if granted is None else granted):
        return True
    stored, live = (
        [
            each if in_full else each.get("image")
            for field in ("initContainers", "containers")
            for each in spec.get(field) or ()
        ]
        for spec in (pod_set["template"]["spec"], bare_template(role.template)["spec"])
    )
    return bool(_without_defaults(stored) != _without_defaults(live))


def _without_defaults(value: Any) -> Any:
    """Drop what the Workload's CRD fills in, which the job's may not."""
    if isinstance(value, list):
        return list(map(_without_defaults, value))
    if isinstance(value, dict):
        return {
            key: _without_defaults(each) for key, each in value.items() if each and (key, each) != ("protocol", "TCP")
        }
    return value


def amendments(job: MovedJob) -> Iterator[Amendment]:
    if (workload := _workload(job)) is None:
        return
    name, source = workload["metadata"]["name"], job.info.source
    yield Amendment(
        WORKLOAD, name, "make it Kueue's", partial(_adopt_workload, kind="" if prebuilt_for(source) else source.kind)
    )
    for pod, role in job.pods:
        has_domains = get_path(_assignments(workload), (role, "topologyAssignment")) is not None
        change = partial(
            _adopt_pod, role=role if source.kind == TOGETHER else "", placed=(name, role) if has_domains else None
        )
        yield Amendment(POD, pod["metadata"]["name"], "make it Kueue's", change)


def _adopt_workload(workload: dict[str, Any], kind: str) -> None:
    _give_up_status_fields(workload["metadata"].get("managedFields") or [])
    if get_path(workload, _DIGEST) is None:
        return
    _add_finalizer(workload, IN_USE)
    if kind == TOGETHER:
        set_path(workload, (*_ANNOTATIONS, f"{GROUP}/is-group-workload"), "true")
    elif kind == ALONE:
        for owner in workload["metadata"].get("ownerReferences", ())[:1]:
            owner["controller"] = True


def _give_up_status_fields(managers: list[dict[str, Any]]) -> None:
    """Pass our fields to Kueue's field managers. Otherwise an eviction by Kueue would leave the admission standing."""
    ours = [each for each in managers if (each.get("manager"), each.get("subresource")) == ("moorage", "status")]
    for entry in ours:
        owned = get_path(entry, ("fieldsV1", "f:status")) or {}
        for manager, fields in _APPLIED.items():
            if not (moved := {field: owned.pop(field) for field in fields if field in owned}):
                continue
            identity = {"manager": manager, "operation": "Apply", "subresource": "status"}
            if (heir := next((each for each in managers if identity.items() <= each.items()), None)) is None:
                managers.append(heir := {**entry, **identity, "apiVersion": VERSION, "fieldsV1": {}})
            _merge(heir["fieldsV1"], {"f:status": moved})


def _merge(fields: dict[str, Any], more: dict[str, Any]) -> None:
    for key, inner in more.items():
        _merge(fields.setdefault(key, {}), inner)


def _adopt_pod(pod: dict[str, Any], role: str, placed: tuple[str, str] | None) -> None:
    """Give a pod what Kueue's webhook and its admission would have. `placed` names its Workload and its pod set."""
    if not get_path(pod, (*_ANNOTATIONS, PARENT)):
        _add_finalizer(pod, MANAGED)
    if role:
        set_path(pod, (*_ANNOTATIONS, ROLE_HASH), role)
    if placed:
        set_path(pod, (*_ANNOTATIONS, WORKLOAD_NAME), placed[0])
        set_path(pod, ("metadata", "labels", POD_SET), placed[1])


def _add_finalizer(manifest: dict[str, Any], finalizer: str) -> None:
    present = manifest["metadata"].get("finalizers") or []
    if finalizer not in present and "deletionTimestamp" not in manifest["metadata"]:
        manifest["metadata"]["finalizers"] = [*present, finalizer]
