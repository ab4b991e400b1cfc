"""How a container learns its share: from annotations that land with the bind, through the downward API."""

from collections.abc import Sequence
from typing import Any

from moorage.core.api import ALLOTTED, Cause, GpuSeat, Pod, Progress, get_path, set_path

CONTAINER = "gpu-fraction-container-name"

_UUIDS, _PORTION = f"{ALLOTTED}gpu-uuids", f"{ALLOTTED}gpu-portion"
_VARIABLES = {"NVIDIA_VISIBLE_DEVICES": _UUIDS, "GPU_PORTION": _PORTION, "RUNAI_NUM_OF_GPUS": _PORTION}
_WIRED = "moorage.dev/gpu-container"
_UNWIRED = Cause("GpuNotExposed", "it was created without Moorage's webhook, so no container is told of its GPU")


def wire(pod: dict[str, Any], runtime_class_name: str) -> None:
    containers = [each for field in ("containers", "initContainers") for each in get_path(pod, ("spec", field)) or ()]
    name = get_path(pod, ("metadata", "annotations", CONTAINER))
    if (chosen := next((each for each in containers if name in (None, each.get("name"))), None)) is None:
        raise ValueError(f"{CONTAINER}: the pod has no container {name!r}")
    ours = [
        {
            "name": variable,
            "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}},
        }
        for variable, key in _VARIABLES.items()
    ]
    # They come first, so that the others can refer to them.
    chosen["env"] = [*ours, *(each for each in chosen.get("env") or () if each.get("name") not in _VARIABLES)]
    set_path(pod, ("metadata", "annotations", _WIRED), chosen.get("name"))
    if runtime_class_name:
        pod["spec"].setdefault("runtimeClassName", runtime_class_name)


def ready(pod: Pod, seat: GpuSeat, uuids: Sequence[str]) -> Progress:
    annotations = {_UUIDS: ",".join(uuids), _PORTION: f"{float(seat.part):.4g}"}
    return Progress(annotations=annotations, warning=None if _WIRED in pod.annotations else _UNWIRED)
