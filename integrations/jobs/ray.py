"""RayCluster, and RayJob and RayService, which each have one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moorage.core.api import JobKind, JobSpec, Manifest, Path, RoleSpec, dig
from moorage.integrations.jobs.reading import child, count, field, items, kind, outcome, role, text

# Labels: of a pod, with the name of its group; and of a job.
GROUP = "ray.io/group"
PRIORITY_CLASS = "ray.io/priority-class-name"

_VERSION = "ray.io/v1"
_SUBMITTER = ("spec", "submitterPodTemplate")


def _read_cluster(job: Manifest, spec: Path = ("spec",), status: Path = ("status",)) -> JobSpec:
    scaling = field(job, (*spec, "enableInTreeAutoscaling"), bool, False)
    head = role(
        job,
        "head",
        (*spec, "headGroupSpec", "template"),
        labels={"ray.io/node-type": "head", GROUP: "headgroup"},
    )
    return JobSpec(
        roles=[head, *_workers(job, spec, scaling=scaling)],
        priority_class=text(job, ("metadata", "labels", PRIORITY_CLASS)),
        ready=text(job, (*status, "state")) == "ready",
        objection="a cluster with enableInTreeAutoscaling would outgrow its quota" if scaling else "",
    )


def _workers(job: Manifest, spec: Path, *, scaling: bool) -> Iterator[RoleSpec]:
    for group in items(job, (*spec, "workerGroupSpecs")):
        name, least = text(job, (*group, "groupName")), count(job, (*group, "minReplicas"), 0)
        replicas = min(max(count(job, (*group, "replicas"), 0), least), count(job, (*group, "maxReplicas"), 2**31))
        hosts = 0 if field(job, (*group, "suspend"), bool, False) else count(job, (*group, "numOfHosts"), 1)
        # What an autoscaler adds must not become a part of the gang, or a full cluster would end the whole of it.
        minimum = least if least or scaling else replicas
        labels = {GROUP: name}
        yield role(
            job, name.lower(), (*group, "template"), labels=labels, count=replicas * hosts, minimum=minimum * hosts
        )


def _read_job(job: Manifest) -> JobSpec:
    ended = outcome({text(job, ("status", "jobDeploymentStatus"))}, "Complete")
    submits = text(job, ("spec", "submissionMode")) in ("", "K8sJobMode")
    if dig(job, ("spec", "clusterSelector")):
        roles = [replace(_submitter(job), later=False)] if submits else []
        return JobSpec(roles=roles, outcome=ended, suspendable=False)
    cluster = _read_cluster(job, ("spec", "rayClusterSpec"), ("status", "rayClusterStatus"))
    head, *workers = cluster.roles
    lasting = not field(job, ("spec", "shutdownAfterJobFinishes"), bool, False)
    return replace(
        cluster,
        roles=[replace(head, leads=not submits), *workers, *([_submitter(job)] if submits else [])],
        outcome=ended,
        suspendable=not lasting,
        objection="a RayJob can be suspended only with shutdownAfterJobFinishes" if lasting else cluster.objection,
    )


def _submitter(job: Manifest) -> RoleSpec:
    if dig(job, _SUBMITTER):
        return role(job, "submitter", _SUBMITTER, later=True, leads=True)
    image = dig(job, ("spec", "rayClusterSpec", "headGroupSpec", "template", "spec", "containers", 0, "image"))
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
    JobKind(kind(_VERSION, "RayCluster"), _read_cluster, label="ray.io/cluster", suspend=("spec", "suspend")),
    JobKind(
        kind(_VERSION, "RayJob"), _read_job, suspend=("spec", "suspend"), deadline=("spec", "activeDeadlineSeconds")
    ),
    # During an upgrade it has two clusters, each a gang of its own.
    JobKind(
        kind(_VERSION, "RayService"),
        lambda job: _read_cluster(job, ("spec", "rayClusterConfig")),
        apart=True,
        spawn=_its_cluster,
    ),
]
