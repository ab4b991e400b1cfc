"""The model and the share of a GPU that a pod asks for, and the device that a reservation pod reports."""

import re
from collections.abc import Mapping
from decimal import Decimal

import msgspec

from moorage.core.decode.metadata import Wire
from moorage.core.model.gpus import GPU, GPU_MODEL, THOUSANDTHS, with_profiles
from moorage.core.model.pod import GpuShare
from moorage.core.model.resources import Resources
from moorage.core.model.selectors import NodeTerm, Requirement
from moorage.core.paths import get_path

FRACTION, MEMORY, DEVICES = SHARE_KEYS = ("gpu-fraction", "gpu-memory", "gpu-fraction-num-devices")
MODELS = "moorage.dev/gpu-model"

_MOST_MODELS = 16
_MOST_DEVICES = 1024


class _Reporting(Wire):
    status: dict[str, object] = {}


def gpu_share(annotations: Mapping[str, str], requests: Resources) -> GpuShare | None:
    if annotations.keys().isdisjoint(SHARE_KEYS):
        return None
    try:
        if (FRACTION in annotations) == (MEMORY in annotations):
            raise ValueError(f"a share of a GPU needs either {FRACTION} or {MEMORY}, and not both")
        if GPU in with_profiles(requests):
            asked = FRACTION if FRACTION in annotations else MEMORY
            raise ValueError(f"{asked} cannot go with a request for a whole GPU or a MIG profile")
        devices = _whole(DEVICES, annotations.get(DEVICES, "1"), "devices", _MOST_DEVICES)
        if MEMORY in annotations:
            return GpuShare(memory=_whole(MEMORY, annotations[MEMORY], "MiB", 10**8), devices=devices)
        return GpuShare(thousandths=_thousandths(annotations[FRACTION].strip()), devices=devices)
    except ValueError as error:
        return GpuShare(problem=str(error))


def of_models(terms: tuple[NodeTerm, ...] | None, models: str) -> tuple[NodeTerm, ...]:
    """Narrow a pod's node affinity to the models that it lists."""
    named = Requirement(GPU_MODEL, "Spells", tuple(models[:1024].split(",")[:_MOST_MODELS]))
    return tuple(
        NodeTerm((*term.match_expressions, named), term.match_fields)
        for term in ((NodeTerm(),) if terms is None else terms)
    )


def reported_device(raw: bytes | msgspec.Raw) -> str:
    """Its init container leaves the UUID as its termination message, so the pod needs no credentials."""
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
