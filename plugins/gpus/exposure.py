"""Tells a container of its shared GPUs.

The webhook points its variables at annotations. The bind writes those, and the downward API does the rest.
"""

from collections.abc import Sequence
from typing import Any

from moorage.core.api import ALLOTTED, GPU, Cause, GpuSeat, Lookup, Pod, Progress, get_path, set_path
from moorage.plugins.gpus.runtime import CLUSTER_POLICY, RUNTIME_CLASS, Runtime, detect
from moorage.plugins.gpus.shared_gpus import DEVICE_NAMES

_CONTAINER = "gpu-fraction-container-name"
_PORTION = f"{ALLOTTED}gpu-portion"
_VARIABLES = {"NVIDIA_VISIBLE_DEVICES": DEVICE_NAMES, "GPU_PORTION": _PORTION, "RUNAI_NUM_OF_GPUS": _PORTION}
# What the webhook chose. The scheduler keeps neither a pod's containers nor its class.
_EXPOSED_TO, _POD_CLASS = "moorage.dev/gpu-container", "moorage.dev/gpu-runtime-class"
_NRI_PREFIX = "nvidia.cdi.k8s.io/container."
_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_NOT_EXPOSED = "GpuNotExposed"


def expose_share(pod: dict[str, Any]) -> None:
    """Give the chosen container the variables that will name its GPUs and its part of them."""
    containers = [each for field in ("containers", "initContainers") for each in get_path(pod, ("spec", field)) or ()]
    name = get_path(pod, ("metadata", "annotations", _CONTAINER))
    if (chosen := next((each for each in containers if name in (None, each.get("name"))), None)) is None:
        raise ValueError(f"{_CONTAINER}: the pod has no container {name!r}")
    ours = [
        {
            "name": variable,
            "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}},
        }
        for variable, key in _VARIABLES.items()
    ]
    # They come first, so that the others can refer to them.
    chosen["env"] = [*ours, *(each for each in chosen.get("env") or () if each.get("name") not in _VARIABLES)]
    set_path(pod, ("metadata", "annotations", _EXPOSED_TO), chosen.get("name"))


def tolerate_gpu_nodes(pod: dict[str, Any]) -> None:
    """Add the toleration that the admission plugin ExtendedResourceToleration gives a pod that asks for a whole GPU.

    Clouds taint their GPU nodes so. Without it a share could not use the node that an autoscaler adds for it.
    """
    tolerations = pod["spec"].get("tolerations") or []
    if not any(each.get("key") == GPU for each in tolerations):
        pod["spec"]["tolerations"] = [*tolerations, dict(_TOLERATION)]


def set_runtime_class(pod: dict[str, Any], lookup: Lookup, configured_class: str) -> None:
    """Give a pod that names no class the one that it needs, if that was configured or exists."""
    needed = detect(lookup.all(CLUSTER_POLICY), configured_class).class_name
    if not pod["spec"].get("runtimeClassName") and (configured_class or lookup.get(RUNTIME_CLASS, needed)):
        pod["spec"]["runtimeClassName"] = needed
    set_path(pod, ("metadata", "annotations", _POD_CLASS), pod["spec"].get("runtimeClassName") or "")


def ready(pod: Pod, seat: GpuSeat, uuids: Sequence[str], runtime: Runtime, configured_class: str) -> Progress:
    """Return the annotations that name these GPUs to the pod's container, and a warning if that will not get them."""
    # A pod from an earlier release has no such annotation, and was given the configured class.
    pods_class, container = pod.annotations.get(_POD_CLASS, configured_class), pod.annotations.get(_EXPOSED_TO)
    names = runtime.device_names(uuids, pods_class)
    annotations = {DEVICE_NAMES: names, _PORTION: f"{float(seat.part):.4g}"}
    problem = ""
    if container is None:
        problem = "it was created without Moorage's webhook, so no container is told of its GPU"
    elif runtime.nri:
        annotations[_NRI_PREFIX + container] = names
    elif not runtime.serves(pods_class):
        problem = f"it was created without the RuntimeClass {runtime.class_name}, which it needs to get its GPU"
    return Progress(annotations=annotations, warning=Cause(_NOT_EXPOSED, problem) if problem else None)
