"""What every pod of a submitted job is given, whatever the mode."""

import copy
from collections.abc import Iterable, Mapping

from moorage.core.api import GPU
from moorage.core.decode.gpus import SHARE_KEYS
from moorage.integrations.kjob.options import JobOptions
from moorage.integrations.kjob.source import Manifest
from moorage.integrations.shared.schema import MIG_PREFIX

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
    _extend(
        spec,
        "tolerations",
        [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in sorted(taints - tolerated)],
    )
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
