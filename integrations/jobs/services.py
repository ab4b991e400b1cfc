"""Deployment and StatefulSet, pod by pod; LeaderWorkerSet, group by group; and the coscheduling PodGroup."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from moorage.core.api import Exclusive, Job, JobKind, JobSpec, Manifest, Pod, RoleSpec, get_path
from moorage.integrations.jobs.reading import count, kind, role, text

_HASH = "pod-template-hash"
_LWS = "leaderworkerset.sigs.k8s.io/"
_SIZE, _GROUP_KEY, _GROUP_INDEX = f"{_LWS}size", f"{_LWS}group-key", f"{_LWS}group-index"
_EXCLUSIVE = f"{_LWS}exclusive-topology"


def _read_replicas(job: Manifest) -> JobSpec:
    main = role(job, "main", ("spec", "template"), count=count(job, ("spec", "replicas"), 1), minimum=0)
    return JobSpec(roles=[main], minimum=1)


def _deployment_of(pod: Pod) -> str:
    """A ReplicaSet has its Deployment's name and its template's hash, so ReplicaSets need not be watched."""
    owner = pod.controller
    return owner.name.removesuffix(f"-{pod.labels[_HASH]}") if owner and owner.kind == "ReplicaSet" else ""


def _read_groups(job: Manifest) -> JobSpec:
    group = ("spec", "leaderWorkerTemplate")
    size = count(job, (*group, "size"), 1)
    own = "leaderTemplate" if get_path(job, (*group, "leaderTemplate")) else "workerTemplate"
    leader = _sized(role(job, "leader", (*group, own), labels={f"{_LWS}worker-index": "0"}), size)
    # The workers' StatefulSet is made once the leader exists or, by some settings, has a node or is ready.
    workers = _sized(role(job, "worker", (*group, "workerTemplate"), count=max(size - 1, 0), later=True), size)
    return JobSpec(roles=[leader, workers] if workers.count else [leader], parts=count(job, ("spec", "replicas"), 1))


def _sized(spec: RoleSpec, size: int) -> RoleSpec:
    """Annotate the role's template with its group's size, as the operator does."""
    metadata = spec.template.get("metadata") or {}
    annotations = {**(metadata.get("annotations") or {}), _SIZE: str(size)}
    return dataclasses.replace(spec, template={**spec.template, "metadata": {**metadata, "annotations": annotations}})


def _read_group(whole: Job, pods: Sequence[Pod]) -> Job:
    """A group keeps the size of the revision that it was made from, until a rolling update replaces it."""
    leader, *others = whole.roles
    first = next((pod for pod in pods if whole.role_of(pod) == leader.name), pods[0])
    if not re.fullmatch("[1-9][0-9]{0,8}", size := first.annotations.get(_SIZE, "")):
        return whole
    if not (workers := int(size) - 1):
        return replace(whole, roles=(leader,))
    # The latest revision may have no workers.
    worker = others[0] if others else replace(leader, name="worker", labels={}, later=True)
    worker = replace(worker, count=workers, left=workers, minimum=workers)
    if (key := first.annotations.get(_EXCLUSIVE)) and (value := first.labels.get(_GROUP_KEY)):
        # The workers will be confined to their leader's domain.
        worker = replace(worker, exclusive=Exclusive(topology_key=key, label=_GROUP_KEY, groups=(value,)))
    return replace(whole, roles=(leader, worker))


def _confine_to_group(job: Manifest, pod: Pod) -> Pod:
    if not (key := text(job, ("metadata", "annotations", _EXCLUSIVE))):
        return pod
    leader = f"{pod.namespace}/{text(job, ('metadata', 'name'))}-{pod.labels[_GROUP_INDEX]}"
    group = hashlib.sha1(leader.encode(), usedforsecurity=False).hexdigest()
    exclusive = Exclusive(topology_key=key, label=_GROUP_KEY, groups=(group,))
    return exclusive.confine(replace(pod, annotations={**pod.annotations, _EXCLUSIVE: key}), group)


GANGS = [
    JobKind(
        kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"),
        _read_groups,
        label=f"{_LWS}name",
        part=_GROUP_INDEX,
        read_part=_read_group,
        mutate_pod=_confine_to_group,
    ),
    JobKind(
        kind("scheduling.x-k8s.io/v1alpha1", "PodGroup"),
        lambda job: JobSpec(minimum=count(job, ("spec", "minMember"), 1)),
        label="scheduling.x-k8s.io/pod-group",
    ),
]
APART = [
    JobKind(kind("apps/v1", "Deployment"), _read_replicas, label=_HASH, name_of=_deployment_of, apart=True),
    JobKind(kind("apps/v1", "StatefulSet"), _read_replicas, apart=True),
]
