"""What a pod asks of devices: a share of a GPU, certain models, or partitions."""

import re
from collections.abc import Mapping
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from moorage.core.decode.metadata import Wire
from moorage.core.events import AnyObject
from moorage.core.model.gpus import RESERVATIONS, RESERVED_SLOT, THOUSANDTHS, DeviceTypes, GpuSeat
from moorage.core.model.objects import Object
from moorage.core.model.pod import GpuShare, Pod
from moorage.core.model.selectors import NodeTerm, Requirement
from moorage.core.paths import get_path

FRACTION, MEMORY, DEVICES = SHARE_KEYS = ("gpu-fraction", "gpu-memory", "gpu-fraction-num-devices")
MODELS = "moorage.dev/gpu-model"

_MOST_MODELS = 16
_MOST_DEVICES = 1024


class _Reporting(Wire):
    status: dict[str, object] = {}


def with_devices(found: AnyObject, devices: DeviceTypes) -> AnyObject:
    """Apply `pod_with_devices` to a pod, or to a job's templates."""
    if isinstance(found, Pod):
        return pod_with_devices(found, devices)
    if isinstance(found, Object) and found.job:
        roles = tuple(replace(role, template=pod_with_devices(role.template, devices)) for role in found.job.roles)
        return replace(found, job=replace(found.job, roles=roles))
    return found


def pod_with_devices(pod: Pod, devices: DeviceTypes) -> Pod:
    """Fill in all that depends on a vendor's names, so that the pod alone then says what it costs.

    Doing so again changes nothing, so it also serves for pods from an older log and for those made from a template.
    """
    gpu = devices.gpu
    if pod.namespace == RESERVATIONS and RESERVED_SLOT in pod.labels:
        # Its GPU is counted through the pods that share it, so that evicting those frees it.
        return replace(pod, requests={name: amount for name, amount in pod.requests.items() if name != gpu.resource})
    if models := pod.annotations.get(MODELS):
        pod = replace(pod, node_terms=_of_models(pod.node_terms, gpu.model_label, models))
    if pod.share and gpu.resource in devices.with_partitions(pod.requests):
        pod = replace(pod, share=gpu_share(pod.annotations, also_whole=True))
    shared, partitions = gpu.resource if pod.share or GpuSeat.of(pod) else "", devices.partitions_in(pod.requests)
    if (shared, partitions) == (pod.shared_device, pod.partitions):
        return pod
    return replace(pod, shared_device=shared, partitions=partitions)


def gpu_share(annotations: Mapping[str, str], *, also_whole: bool = False) -> GpuShare | None:
    """Read the share that annotations ask for. `also_whole` says that the pod requests a GPU or a partition too."""
    if annotations.keys().isdisjoint(SHARE_KEYS):
        return None
    try:
        if (FRACTION in annotations) == (MEMORY in annotations):
            raise ValueError(f"a share of a GPU needs either {FRACTION} or {MEMORY}, and not both")
        if also_whole:
            asked = FRACTION if FRACTION in annotations else MEMORY
            raise ValueError(f"{asked} cannot go with a request for a whole GPU or a MIG profile")
        devices = _whole(DEVICES, annotations.get(DEVICES, "1"), "devices", _MOST_DEVICES)
        if MEMORY in annotations:
            return GpuShare(memory=_whole(MEMORY, annotations[MEMORY], "MiB", 10**8), devices=devices)
        return GpuShare(thousandths=_thousandths(annotations[FRACTION].strip()), devices=devices)
    except ValueError as error:
        return GpuShare(problem=str(error))


def _of_models(terms: tuple[NodeTerm, ...] | None, label: str, models: str) -> tuple[NodeTerm, ...]:
    """Narrow a pod's node affinity to the models that it lists."""
    named = Requirement(label, "Spells", tuple(models[:1024].split(",")[:_MOST_MODELS]))
    return tuple(
        term if named in term.match_expressions else NodeTerm((*term.match_expressions, named), term.match_fields)
        for term in ((NodeTerm(),) if terms is None else terms)
    )


def reported_device(raw: bytes | msgspec.Raw) -> str:
    """Return a reservation pod's GPU. Its init container's termination message has it, which takes no credentials."""
    status = msgspec.json.decode(raw, type=_Reporting).status
    return str(get_path(status, ("initContainerStatuses", 0, "state", "terminated", "message")) or "").strip()[:200]


def _thousandths(text: str) -> int:
    if not (re.fullmatch(r"([0-9]{1,9}\.?|[0-9]{0,9}\.[0-9]{1,20})([eE]-?[0-9])?", text) and 0 < Decimal(text) < 1):
        raise ValueError(f"{FRACTION} must be a number above 0 and below 1, such as 0.5, and not {text[:64]!r}")
    return int((Decimal(text) * THOUSANDTHS).to_integral_value("ROUND_CEILING"))


def _whole(key: str, text: str, unit: str, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text.strip()) and 0 < int(text) <= most):
        raise ValueError(f"{key} must be a whole number of {unit} from 1 to {most:,}, and not {text[:64]!r}")
    return int(text)
