"""The GPUs that the options ask for, before it is known how many nodes share them."""

import re
from collections.abc import Callable

import msgspec

from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.words import shown

_COUNTED = re.compile(r"([0-9]{1,9})|([\w./+-]{1,317})(?::([0-9]{1,9}))?", re.ASCII)
_RESOURCE = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


class GpuDemand(msgspec.Struct, frozen=True):
    """The GPUs that the options ask for. Each count is 0 where it was not given.

    Attributes:
        resources: kjob's spelling: counts for each task by resource name.
    """

    type: str
    total: int
    per_node: int
    per_task: int
    resources: dict[str, int]


def read_gpus(choices: Choices) -> GpuDemand:
    readers: dict[str, Callable[[str], dict[str, int]]] = {
        "gres": _gres,
        "gpus": _models,
        "gpus-per-node": _models,
        "gpus-per-task": _counts,
    }
    asked = {name: counts for name, reader in readers.items() if (counts := choices.read(name, reader))}
    if "gres" in asked and "gpus-per-node" in asked:
        choices.forbid_together("gpus-per-node", "gres")
    if any("/" in kind for kind in asked.get("gpus-per-task", ())):
        choices.forbid_together("gpus-per-task", *(name for name in asked if name != "gpus-per-task"))
        return GpuDemand("", 0, 0, 0, asked["gpus-per-task"])
    models = {model: name for name, counts in asked.items() for model in counts if model}
    if len(models) > 1:
        raise choices[list(models.values())[-1]].error(f"a job has GPUs of one model, not {' and '.join(models)}")
    gres, total, per_node, per_task = (sum(asked.get(name, {}).values()) for name in readers)
    return GpuDemand(next(iter(models), ""), total, gres or per_node, per_task, {})


def _counts(text: str) -> dict[str, int]:
    """Read 2, a100, a100:2 or nvidia.com/gpu:2, or a list of them, in which the last count of a kind holds."""
    counts = {}
    for item in filter(None, text.split(",")):
        match = _COUNTED.fullmatch(item)
        if not match or item.startswith("-") or re.fullmatch(r"[0-9]*\.[0-9]+|[0-9]{10,}", item):
            raise ValueError("expected a whole number of GPUs, such as 2 or a100:2")
        kind = match[2] or ""
        if "/" in kind and not _RESOURCE.fullmatch(kind):
            raise ValueError(f"{shown(kind)} is not the name of a resource, such as nvidia.com/gpu")
        counts[kind] = int(match[1] or match[3] or 1)
    counts = {kind: count for kind, count in counts.items() if count}
    if len(counts) > 1 and not all("/" in kind for kind in counts):
        raise ValueError(f"a job has GPUs of one model, not {shown(' and '.join(kind or 'any' for kind in counts))}")
    return counts


def _models(text: str) -> dict[str, int]:
    if "/" in text:
        raise ValueError("only --gpus-per-task takes the name of a resource")
    return _counts(text)


def _gres(text: str) -> dict[str, int]:
    if text.lower() == "none":
        return {}
    items = []
    for item in filter(None, text.split(",")):
        name, colon, rest = re.sub("^gres[/:]", "", item).partition(":")
        if name != "gpu":
            raise ValueError(f"{shown(name)} is not supported, only gpu; request other resources in the template")
        if colon and not rest:
            raise ValueError("expected a count after the colon")
        items.append(rest or "1")
    return _models(",".join(items))
