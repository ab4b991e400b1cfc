"""RayCluster, and RayJob and RayService, which each have one."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from moorage.core.api import JobKind, JobSpec, Manifest, Outcome, Path, RoleSpec, format_path, get_path
from moorage.integrations.jobs.reading import child, count, field, items, kind, outcome, role, text

# Labels: of a pod, with the name of its group; and of a job.
GROUP = "ray.io/group"
PRIORITY_CLASS = "ray.io/priority-class-name"

_VERSION = "ray.io/v1"
_HEAD_GROUP = "headgroup"
_SHUTDOWN = ("spec", "shutdownAfterJobFinishes")
_FAULT_TOLERANT = ("metadata", "annotations", "ray.io/ft-enabled")
_SUBMITTER = ("spec", "submitterPodTemplate")
_ELASTIC = "kueue.x-k8s.io/elastic-job"
_NOT_ELASTIC = f'a cluster with enableInTreeAutoscaling would outgrow its quota, unless it has {_ELASTIC}: "true"'
_CLUSTER = kind(_VERSION, "RayCluster")


def _read_cluster(
    job: Manifest, spec: Path = ("spec",), status: Path = ("status",), other_roles: Collection[str] = ()
) -> JobSpec:
    scaling = field(job, (*spec, "enableInTreeAutoscaling"), bool, False)
    groups = _groups(job, spec)
    names = _role_names(groups, taken={"head", *other_roles})
    labels = {"ray.io/node-type": "head"} | ({} if _HEAD_GROUP in groups else {GROUP: _HEAD_GROUP})
    # With fault tolerance the workers outlive their head.
    tolerant = get_path(job, (*spec, "gcsFaultToleranceOptions")) or text(job, _FAULT_TOLERANT).lower() == "true"
    head = role(job, "head", (*spec, "headGroupSpec", "template"), labels=labels, replaceable=bool(tolerant))
    if scaling:
        head = _with_autoscaler(head, get_path(job, (*spec, "autoscalerOptions", "resources")))
    is_elastic = text(job, ("metadata", "annotations", _ELASTIC)) == "true"
    return JobSpec(
        roles=[head, *(_workers(job, path, names[group], scaling=scaling) for group, path in groups.items())],
        priority_class=text(job, ("metadata", "labels", PRIORITY_CLASS)),
        ready=text(job, (*status, "state")) == "ready",
        objection=_NOT_ELASTIC if scaling and not is_elastic else "",
        start_only=True,
    )


def _with_autoscaler(head: RoleSpec, resources: Manifest | None) -> RoleSpec:
    """Add the container that KubeRay adds to the head's pod."""
    usual = {"cpu": "500m", "memory": "512Mi"}
    container = {
        "name": "autoscaler",
        "resources": {"requests": usual, "limits": usual} if resources is None else resources,
    }
    spec = {**head.template["spec"], "containers": [*head.template["spec"]["containers"], container]}
    return replace(head, template={**head.template, "spec": spec})


def _read_own_cluster(job: Manifest) -> JobSpec:
    """KubeRay finishes a suspend, with all the pods gone, before it resumes. A RayJob gets a new cluster instead."""
    cluster = _read_cluster(job)
    return replace(cluster, roles=[replace(each, blocks_restart=True) for each in cluster.roles])


def _groups(job: Manifest, spec: Path) -> dict[str, Path]:
    """Return the place of each worker group, by its name."""
    groups: dict[str, Path] = {}
    for path in items(job, (*spec, "workerGroupSpecs")):
        if groups.setdefault(name := text(job, (*path, "groupName")), path) != path:
            raise ValueError(f"{format_path(path)}.groupName: another group is named {name[:64]!r}")
    return groups


def _role_names(groups: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Name each group's role: the group's name in lower case or, if that is taken, the same with a digest.

    Admissions are recorded by role, so adding a group at the end must not rename the others.
    """
    names: dict[str, str] = {}
    used = {"", *taken}
    for group in groups:
        if (name := group.lower()) in used:
            name = f"{name[:48] or 'workers'}-{hashlib.sha256(group.encode()).hexdigest()[:8]}"
        names[group] = name
        used.add(name)
    return names


def _workers(job: Manifest, group: Path, name: str, *, scaling: bool) -> RoleSpec:
    label, least = text(job, (*group, "groupName")), count(job, (*group, "minReplicas"), 0)
    replicas = min(max(count(job, (*group, "replicas"), 0), least), count(job, (*group, "maxReplicas"), 2**31))
    hosts = 0 if field(job, (*group, "suspend"), bool, False) else count(job, (*group, "numOfHosts"), 1)
    # KubeRay calls a cluster ready only with all its replicas. What an autoscaler adds is no part of the gang.
    minimum = (least if scaling else replicas) * hosts
    if label == _HEAD_GROUP:
        # KubeRay counts the head, which has that label too, as one of the group.
        minimum = max(minimum - 1, 0)
    sizes = {"count": replicas * hosts, "minimum": minimum, "fewest": least if hosts == 1 else None}
    return role(job, name, (*group, "template"), labels={GROUP: label}, **sizes)


def _read_job(job: Manifest) -> JobSpec:
    state = text(job, ("status", "jobDeploymentStatus"))
    ended: Outcome = "Failed" if state == "ValidationFailed" else outcome({state}, "Complete")
    submits = text(job, ("spec", "submissionMode")) in ("", "K8sJobMode")
    if get_path(job, ("spec", "clusterSelector")):
        roles = [replace(_submitter(job), later=False)] if submits else []
        return JobSpec(roles=roles, outcome=ended, suspendable=False)
    other_roles = ["submitter"] if submits else []
    cluster = _read_cluster(job, ("spec", "rayClusterSpec"), ("status", "rayClusterStatus"), other_roles)
    # The loss of a worker may fail the program that it runs, while a suspend starts that again.
    head, *workers = (replace(each, fewest=None) for each in cluster.roles)
    lasting = not field(job, _SHUTDOWN, bool, False)
    return replace(
        cluster,
        roles=[replace(head, leads=not submits, replaceable=False), *workers, *([_submitter(job)] if submits else [])],
        outcome=ended,
        scaled_in=text(job, ("status", "rayClusterName")),
        suspendable=not lasting,
        # KubeRay refuses a suspend without the first, and the first beside the second.
        to_suspend=[(_SHUTDOWN, True), (("spec", "deletionStrategy"), None)] if lasting else (),
        # Until its cluster has been whole, nothing is submitted to that.
        start_only=state != "Initializing",
        objection="a RayJob can be suspended only with shutdownAfterJobFinishes" if lasting else cluster.objection,
    )


def _submitter(job: Manifest) -> RoleSpec:
    if get_path(job, _SUBMITTER):
        return role(job, "submitter", _SUBMITTER, later=True, leads=True)
    image = get_path(job, ("spec", "rayClusterSpec", "headGroupSpec", "template", "spec", "containers", 0, "image"))
    resources = {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
    spec = {
        "containers": [{"name": "ray-job-submitter", "image": image, "resources": resources}],
        "restartPolicy": "Never",
    }
    # With a cluster selector only KubeRay knows the image, so no template can be written.
    path = (*_SUBMITTER, "spec") if image else ()
    return RoleSpec(name="submitter", template={"spec": spec}, path=path, later=True, leads=True)


def _its_cluster(service: Manifest, others: Sequence[Manifest]) -> Manifest:
    return child(service, _VERSION, "RayCluster", service["spec"]["rayClusterConfig"], service["metadata"])


KINDS = [
    JobKind(
        _CLUSTER,
        _read_own_cluster,
        label="ray.io/cluster",
        suspend=("spec", "suspend"),
        standalone={"ray.io/node-type": "redis-cleanup"},
    ),
    JobKind(
        kind(_VERSION, "RayJob"),
        _read_job,
        suspend=("spec", "suspend"),
        deadline=("spec", "activeDeadlineSeconds"),
        scaled_in=_CLUSTER,
    ),
    # During an upgrade it has two clusters, each a gang of its own.
    JobKind(
        kind(_VERSION, "RayService"),
        lambda job: _read_cluster(job, ("spec", "rayClusterConfig")),
        apart=True,
        spawn=_its_cluster,
    ),
]
