"""Applies a job's options to its templates: each mode's own flags, and then what every pod is given."""

import copy
import shlex
from collections.abc import Callable, Iterable, Mapping

from moorage.core.decode.gpus import SHARE_KEYS
from moorage.core.errors import MoorageError, did_you_mean
from moorage.core.model.quantity import parse_amount
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.options import JobOptions
from moorage.integrations.kjob.profiles import Manifest
from moorage.integrations.shared.gpus import GPU, MIG_PREFIX


def _job(job: Manifest, options: JobOptions) -> list[Manifest]:
    counts = {"parallelism": options.parallelism, "completions": options.completions}
    job["spec"] |= {field: _count(field, count) for field, count in counts.items() if count is not None}
    _run(job["spec"]["template"]["spec"], options)
    return [job["spec"]["template"]]


def _retried_job(job: Manifest, options: JobOptions) -> list[Manifest]:
    """Left unsaid, Kubernetes would run a program that fails six more times."""
    spec = job["spec"]
    field = "backoffLimitPerIndex" if "backoffLimitPerIndex" in spec else "backoffLimit"
    spec[field] = spec.get(field, 0) if options.retries is None else _count("retries", options.retries)
    return _job(job, options)


def _interactive(pod: Manifest, options: JobOptions) -> list[Manifest]:
    _run(pod["spec"], options)
    pod["spec"]["containers"][0] |= {"tty": True, "stdin": True}
    return [pod]


def _ray_job(job: Manifest, options: JobOptions) -> list[Manifest]:
    spec = job["spec"]
    if options.cmd is not None:
        spec["entrypoint"] = options.cmd if isinstance(options.cmd, str) else shlex.join(options.cmd)
    if options.command:
        spec["entrypoint"] = shlex.join(options.command)
    if options.raycluster:
        spec.pop("rayClusterSpec", None)
        spec["clusterSelector"] = {**spec.get("clusterSelector", {}), "ray.io/cluster": options.raycluster}
        job["metadata"]["labels"].pop(keys.LOCAL_QUEUE, None)
    submitter = [spec["submitterPodTemplate"]] if "submitterPodTemplate" in spec else []
    return [*_ray_groups(spec.get("rayClusterSpec", {}), options), *submitter]


def _ray_groups(cluster: Manifest, options: JobOptions) -> list[Manifest]:
    groups = {group["groupName"]: group for group in cluster.get("workerGroupSpecs", ())}
    sizes = (
        ("replicas", "replicas", options.replicas),
        ("min-replicas", "minReplicas", options.min_replicas),
        ("max-replicas", "maxReplicas", options.max_replicas),
    )
    for flag, field, counts in sizes:
        for name, count in (counts or {}).items():
            if name not in groups:
                hint = did_you_mean(name, groups) or f" (there are: {', '.join(groups) or 'none'})"
                raise MoorageError(f"--{flag}: the template has no worker group {name}{hint}")
            groups[name][field] = _count(flag, count)
    pods = [group["template"] for group in (cluster["headGroupSpec"], *groups.values())] if cluster else []
    if options.image:
        for pod in pods:
            pod["spec"]["containers"][0]["image"] = options.image
    return pods


def main_container(pod: Manifest, options: JobOptions) -> Manifest:
    containers: list[Manifest] = pod["containers"]
    return next((each for each in containers if each["name"] == options.worker_container), containers[0])


def _run(pod: Manifest, options: JobOptions) -> None:
    # Left unsaid it is Always, which no Job may have and which would keep a finished shell's GPUs.
    pod.setdefault("restartPolicy", "Never")
    container = main_container(pod, options)
    if options.image:
        container["image"] = options.image
    if options.cmd is not None:
        container["command"] = _words(options.cmd)
    if options.command:
        # The kubelet would expand $(NAME) and $$.
        container["command"] = [word.replace("$", "$$") for word in options.command]
        container.pop("args", None)
    if options.request:
        resources = container.setdefault("resources", {})
        resources["requests"] = dict(options.request)
        if limits := _limits(resources.get("limits", {}), options.request):
            resources["limits"] = limits


def _words(command: str | tuple[str, ...]) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise MoorageError(f"--cmd: {str(error).lower()}") from None
    if not words:
        raise MoorageError("--cmd is empty")
    return words


def _limits(limits: Mapping[str, str], requests: Mapping[str, str]) -> dict[str, str]:
    """Raise the limits to suit the requests: a device's must equal its request, and none may be below one."""
    raised = dict(limits)
    for name, quantity in requests.items():
        try:
            amount = parse_amount(name, quantity)
        except ValueError as error:
            raise MoorageError(f"--request {name}: {error}") from None
        exact = "/" in name or name.startswith("hugepages-")
        if not exact and name not in ("cpu", "memory", "ephemeral-storage"):
            hint = did_you_mean(name, ("cpu", "memory")) if "gpu" not in name else " (did you mean nvidia.com/gpu?)"
            raise MoorageError(f"--request: there is no resource {name}{hint}")
        if exact or parse_amount(name, limits.get(name, quantity)) < amount:
            raised[name] = quantity
    return raised


def _count(flag: str, count: int) -> int:
    if not 0 <= count < 2**31:
        raise MoorageError(f"--{flag} must be from 0 to {2**31 - 1:,}")
    return count


APPLY_FLAGS: Mapping[keys.Mode, Callable[[Manifest, JobOptions], list[Manifest]]] = {
    keys.JOB: _retried_job,
    keys.PYTORCH: _retried_job,
    keys.INTERACTIVE: _interactive,
    keys.RAY_JOB: _ray_job,
    keys.RAY_CLUSTER: lambda cluster, options: _ray_groups(cluster["spec"], options),
    keys.SLURM: _job,
}

_SHARED_MEMORY = "/dev/shm"


def add_common_settings(
    pod: Manifest, options: JobOptions, bundles: Iterable[Manifest], variables: Mapping[str, str]
) -> None:
    """Give a pod or a template its labels, scheduler name, volume bundles and environment variables."""
    metadata, spec = pod.setdefault("metadata", {}), pod["spec"]
    metadata["labels"] = {**metadata.get("labels", {}), **(options.pod_template_label or {})}
    metadata["annotations"] = {**metadata.get("annotations", {}), **(options.pod_template_annotation or {})}
    spec.setdefault("schedulerName", "moorage")
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    # The kubelet would expand $(NAME).
    own = {"envVars": [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()]}
    for bundle in (*bundles, own):
        _extend(spec, "volumes", bundle.get("volumes", ()))
        for container in containers:
            _extend(container, "volumeMounts", bundle.get("containerVolumeMounts", ()))
            _extend(container, "env", bundle.get("envVars", ()))


def add_gpu_support(pod: Manifest, *, shared_memory: bool) -> None:
    """Give a pod that asks for GPUs their tolerations, and more shared memory than a container's usual 64 MiB."""
    spec, annotations = pod["spec"], pod["metadata"]["annotations"]
    amounts = (
        each for container in spec["containers"] for each in container.get("resources", {}).get("limits", {}).items()
    )
    asked = {name for name, amount in amounts if str(amount) != "0"}
    # Such nodes are tainted with the name of the resource.
    taints = {name for name in asked if name.endswith("/gpu")}
    if any(name.startswith(MIG_PREFIX) for name in asked) or any(key in annotations for key in SHARE_KEYS):
        taints.add(GPU)
    tolerated = {toleration.get("key") for toleration in spec.get("tolerations", ())}
    lacking = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in sorted(taints - tolerated)]
    _extend(spec, "tolerations", lacking)
    lacking = [each for each in spec["containers"] if not _mounts_shared_memory(each)]
    if (taints or shared_memory) and lacking and not spec.get("hostIPC"):
        _extend(spec, "volumes", [{"name": "moorage-shm", "emptyDir": {"medium": "Memory"}}])
        for container in lacking:
            _extend(container, "volumeMounts", [{"name": "moorage-shm", "mountPath": _SHARED_MEMORY}])


def _mounts_shared_memory(container: Manifest) -> bool:
    return any(mount["mountPath"].rstrip("/") == _SHARED_MEMORY for mount in container.get("volumeMounts", ()))


def _extend(holder: Manifest, field: str, items: Iterable[Manifest]) -> None:
    if added := copy.deepcopy(list(items)):
        holder[field] = [*holder.get(field, ()), *added]
