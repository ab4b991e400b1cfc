"""Makes a Job run a script: one pod for each node of each element."""

import base64
import posixpath
import secrets
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.model.evictions import EVICTIONS
from moorage.integrations.slurm import (
    files,
    grace,
    inside,
    keys,
    machines,
    placement,
    requeueing,
    reservation,
    script,
    sizing,
)
from moorage.integrations.slurm.request import Batch, format_indexes
from moorage.integrations.slurm.retention import KEPT_SECONDS

Manifest = dict[str, Any]

_ROOT = "/slurm"
_PASSING_VOLUMES = {"configMap", "downwardAPI", "emptyDir", "ephemeral", "image", "projected", "secret"}
# What a template may say of them would run the script twice, or end the job early.
_OURS_ALONE = ("backoffLimit", "backoffLimitPerIndex", "maxFailedIndexes", "podFailurePolicy", "successPolicy")
_MOST_ANNOTATION = 200_000


def run_in(job: Manifest, batch: Batch, note: Callable[[str], None], cluster: machines.Asking | None) -> list[Manifest]:
    """Change the Job, and return its children. Without a cluster, the job is not held against any machines."""
    name, template = keys.job_name(batch.job_id), job["spec"]["template"]
    container = _worker(template["spec"], batch.container, note)
    inside.start_where_submitted(container, batch.environment)
    size = sizing.size_container(container, batch.request)
    _identify(job["metadata"], name, batch)
    _count(job, batch)
    if batch.request.requeue:
        requeueing.allow(job["spec"], container)
    placement.confine(job, batch.request, size.gpu_model)
    if batch.elements > 1 and batch.nodes > 1 and batch.request.only_nodes:
        note("with --nodelist, a machine runs a node of only one element at a time")
    if batch.request.reservation:
        reservation.enter(job, batch.request.reservation, cluster, note)
    if batch.request.exclusive and cluster:
        batch = replace(batch, request=machines.take_whole(job, container, batch.request, cluster))
        size = sizing.size_container(container, batch.request)
    elif batch.request.exclusive:
        note("--exclusive: with no cluster to give a machine's size, these objects do not ask for whole machines")
    is_sized = cluster or not batch.request.exclusive
    copied = script.provide(template["spec"], container, batch, size if is_sized else None, note)
    _warn_of_lost_output(template["spec"], container, batch, note)

    def child(kind: str, **fields: object) -> Manifest:
        metadata = {"name": name, "namespace": job["metadata"]["namespace"], "labels": {keys.JOB_ID: str(batch.job_id)}}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}

    children = [child("ConfigMap", **files.config_map_fields(batch, size))]
    _start(template["spec"], container, name, batch, note)
    hidden = {
        "environment": files.copied_environment(copied),
        "token": secrets.token_hex().encode() * (batch.nodes > 1),
    }
    if data := {key: base64.b64encode(value).decode() for key, value in hidden.items() if value}:
        children.append(child("Secret", data=data))
        _mount(template["spec"], [container], "secret", {"secret": {"secretName": name}})
    if batch.nodes > 1:
        selector = {"batch.kubernetes.io/job-name": name}
        headless = {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True}
        children.append(child("Service", spec=headless))
        template["spec"]["subdomain"] = name
        # So that what `hostname` prints on one node leads to it from another.
        searches = template["spec"].setdefault("dnsConfig", {}).setdefault("searches", [])
        searches.append(f"{name}.{job['metadata']['namespace']}.svc.cluster.local")
    return [*inside.provide_commands(job, container, children[0], batch, cluster, note), *children]


def _worker(pod: Manifest, name: str, note: Callable[[str], None]) -> Manifest:
    containers = {container["name"]: container for container in pod["containers"]}
    if name and name not in containers:
        raise MoorageError(f"--worker-container: the template has no container {name}{did_you_mean(name, containers)}")
    worker: Manifest = containers[name] if name else pod["containers"][0]
    if len(containers) > 1:
        note(f"the script runs in the container {worker['name']}; the job ends only when the template's others have")
    return worker


def _identify(metadata: Manifest, name: str, batch: Batch) -> None:
    del metadata["generateName"]
    metadata["name"] = name
    metadata["labels"] |= {keys.JOB_ID: str(batch.job_id), keys.LAST_ID: str(batch.job_id + batch.elements - 1)}
    said = {keys.JOB_NAME: batch.request.name, keys.USER: batch.user, keys.NODES: str(batch.nodes)}
    if batch.request.array:
        said[keys.ARRAY] = format_indexes(batch.request.array.indexes)
    if sum(map(len, said.values())) > _MOST_ANNOTATION:
        raise MoorageError(f"the job's name and its array's indexes take over {_MOST_ANNOTATION:,} characters")
    metadata["annotations"] |= said | {EVICTIONS: ""}


def _count(job: Manifest, batch: Batch) -> None:
    spec, array = job["spec"], batch.request.array
    at_once = min(array.throttle or batch.elements, batch.elements) if array else 1
    for field in _OURS_ALONE:
        spec.pop(field, None)
    spec |= {
        "completionMode": "Indexed",
        "completions": batch.elements * batch.nodes,
        "parallelism": at_once * batch.nodes,
    }
    spec |= {"backoffLimitPerIndex" if array else "backoffLimit": 0, "podReplacementPolicy": "Failed"}
    spec.setdefault("ttlSecondsAfterFinished", KEPT_SECONDS)
    spec["template"]["spec"]["restartPolicy"] = "Never"
    if not batch.request.requeue:
        job["metadata"]["annotations"]["moorage.dev/requeue"] = "false"
    if array:
        spec["template"]["metadata"]["annotations"]["moorage.dev/element-size"] = str(batch.nodes)
    elif batch.nodes > 1:
        job["metadata"]["labels"]["moorage.dev/gang"] = job["metadata"]["name"]


def _start(pod: Manifest, container: Manifest, name: str, batch: Batch, note: Callable[[str], None]) -> None:
    env = [
        {"name": "SLURM_NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # A pod's index goes in place of the @. A lone pod finds its own name in /etc/hosts.
        {"name": "SLURM_NODE_NAMES", "value": f"{name}-@.{name}" if batch.nodes > 1 else f"{name}-@"},
        *grace.provide(pod, batch.request.alarm, note),
    ]
    container.pop("args", None)
    container |= {"command": ["bash", f"{_ROOT}/scripts/entrypoint.sh"], "env": [*container.get("env", ()), *env]}
    readers = [container]
    if batch.init_image:
        init = _init_container(container, batch.init_image) | {"env": env}
        pod["initContainers"] = [init, *pod.get("initContainers", ())]
        readers.append(init)
        _mount(pod, [*pod["initContainers"], *pod["containers"]], "env", {"emptyDir": {}})
    _mount(pod, readers, "scripts", {"configMap": {"name": name, "defaultMode": 0o755}})


def _init_container(worker: Manifest, image: str) -> Manifest:
    command = ["sh", f"{_ROOT}/scripts/init.sh"]
    return {"name": "slurm-init-env", "image": image, "command": command, **inside.like_worker(worker)}


def _mount(pod: Manifest, containers: list[Manifest], folder: str, source: Manifest) -> None:
    pod["volumes"] = [*pod.get("volumes", ()), {"name": f"slurm-{folder}", **source}]
    for container in containers:
        mount = {"name": f"slurm-{folder}", "mountPath": f"{_ROOT}/{folder}"}
        container["volumeMounts"] = [*container.get("volumeMounts", ()), mount]


def _warn_of_lost_output(pod: Manifest, container: Manifest, batch: Batch, note: Callable[[str], None]) -> None:
    lasting = {each["name"] for each in pod.get("volumes", ()) if each.keys() - _PASSING_VOLUMES - {"name"}}
    mounts = sorted(container.get("volumeMounts", ()), key=lambda mount: -len(mount["mountPath"]))
    for pattern in dict.fromkeys(filter(None, (files.output_pattern(batch), batch.request.error))):
        path = posixpath.normpath(posixpath.join(container.get("workingDir", ""), batch.request.chdir, pattern))
        under = next((each for each in mounts if path.startswith(each["mountPath"].rstrip("/") + "/")), None)
        if path == "/dev/null" or (under and under["name"] in lasting and not under.get("readOnly")):
            continue
        if not path.startswith("/") and any(mount["name"] in lasting for mount in mounts):
            note(f"{path} is kept only if the image's working directory is on a volume; --chdir names another")
        else:
            note(f"no volume keeps {path}, so the output lasts only as long as the pod's log")
