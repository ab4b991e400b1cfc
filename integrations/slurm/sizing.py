"""What a job's options make its container ask for. Every pod is alike, and sized for the fullest node."""

import math
import re
from typing import Any, NamedTuple

from moorage.core.errors import MoorageError
from moorage.core.model.quantity import format_amount, parse_amount
from moorage.integrations.shared.gpus import GPU, MIG_PREFIX
from moorage.integrations.slurm.request import Gpus, Request

_AMD_GPU = "amd.com/gpu"
_MIG_PROFILE = re.compile(r"(?:.*_)?((?:[0-9]+c\.)?[0-9]+g\.[0-9]+gb)", re.IGNORECASE)


class Size(NamedTuple):
    """What srun's steps have to share on each node.

    Attributes:
        gpu_variable: The variable that picks among them, where they are whole devices.
    """

    cpus: int
    gpus: int
    gpu_variable: str
    gpu_model: str


def size_container(container: dict[str, Any], request: Request) -> Size:
    """Set the container's resources from the request. What the options say nothing of stays as the template has it."""
    resources = container.setdefault("resources", {})
    requests, limits = resources.setdefault("requests", {}), resources.setdefault("limits", {})
    tasks = max(request.tasks)
    usual = parse_amount("cpu", requests.get("cpu", limits.get("cpu", 0)))
    # A template's half a CPU is enough for the one task that nobody has sized.
    implied = usual if usual and tasks == 1 else max(usual, 1000 * tasks)
    millis = implied if request.cpus is None else math.ceil(request.cpus * 1000)
    requests["cpu"] = format_amount("cpu", millis)
    if "cpu" in limits and parse_amount("cpu", limits["cpu"]) < millis:
        limits["cpu"] = requests["cpu"]
    if request.memory_bytes:
        requests["memory"] = limits["memory"] = _binary(request.memory_bytes)
    if request.gpus:
        for amounts in (requests, limits):
            for name in [name for name in amounts if is_gpu(name)]:
                del amounts[name]
    for gpus in request.gpus:
        name = _resource_of(gpus)
        requests[name] = limits[name] = str(int(limits.get(name, 0)) + gpus.per_node)
    if not limits:
        del resources["limits"]
    devices = {name: parse_amount(name, amount) for name, amount in limits.items() if is_gpu(name)}
    variable = "CUDA_VISIBLE_DEVICES" if GPU in devices else "ROCR_VISIBLE_DEVICES" if _AMD_GPU in devices else ""
    cpus = max(-(-millis // 1000), tasks * math.ceil(request.cpus_per_task))
    return Size(cpus, sum(devices.values()), variable, _model(request))


def _binary(size: int) -> str:
    """`format_amount` would give 4000Mi as 4194304k."""
    unit, scale = next((unit, 2**power) for unit, power in (("Gi", 30), ("Mi", 20), ("", 0)) if size % 2**power == 0)
    return f"{size // scale}{unit}"


def is_gpu(resource: str) -> bool:
    return resource.endswith("/gpu") or resource.startswith(MIG_PREFIX)


def _resource_of(gpus: Gpus) -> str:
    profile = _MIG_PROFILE.fullmatch(gpus.type)
    return gpus.resource or (MIG_PREFIX + profile[1].lower() if profile else GPU)


def _model(request: Request) -> str:
    model = next((gpus.type for gpus in request.gpus if gpus.type and _resource_of(gpus) == GPU), "")
    if model and not re.search("[A-Za-z0-9]", model):
        raise MoorageError(f"{model!r} names no model of GPU")
    return model
