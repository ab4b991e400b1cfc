"""Reads --constraint. Nodes have no Slurm features, so a feature is a model of GPU or else a node label."""

import itertools
import math
import re

from moorage.integrations.shared.gpus import MODEL_LABEL
from moorage.integrations.slurm.request import Constraint
from moorage.integrations.slurm.sbatch.words import shown

_MODEL = re.compile(
    r"((nvidia|tesla)[-_]?)?(a(2|10g?|16|30|40|[18]00|[2-6][05]00)|g?b[123]00|g?h(20|[128]00)|k[248]0|l(4|20|40s?)"
    r"|p(4|40|100)|t4|v100s?|(rtx|gtx|titan|quadro)[a-z0-9]*|[0-9]{2,3}gb)([-_][-\w]*)?",
    re.IGNORECASE | re.ASCII,
)
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_WORD}(={_WORD})?", re.ASCII)
_MOST_CHOICES = 16


def constraint(text: str, nodes: int) -> Constraint:
    """Read features joined by & or a comma, each of which may be a choice: a|b alone, or (a|b), or [a|b]."""
    if "*" in text:
        raise ValueError("all of a job's nodes are alike, so a feature cannot have a count")
    parts = re.split("[&,]", text) if text else []
    models, labels, shared = [], [], set()
    for part in parts:
        enclosed = part[:1] + part[-1:] in ("()", "[]")
        choices = tuple((part[1:-1] if enclosed else part).split("|"))
        if not all(map(_LABEL.fullmatch, choices)) or (len(choices) > 1 and len(parts) > 1 and not enclosed):
            raise ValueError("expected GPU models or node labels, as in a100, ib&disk=ssd or (a100|h100)&ib")
        are_models = {bool(_MODEL.fullmatch(choice)) for choice in choices}
        if len(are_models) > 1:
            raise ValueError(f"{shown(part)} must be a choice of GPU models or of node labels, and not of both")
        if True in are_models:
            models.append([re.sub(r"(?i)(?<=[-_])([0-9]+g)\b", r"\1b", choice) for choice in choices])
        else:
            labels.append(choices)
        if part.startswith("[") and len(choices) > 1 and nodes > 1:
            shared |= {MODEL_LABEL if True in are_models else choice.partition("=")[0] for choice in choices}
    if len(shared) > 1:
        raise ValueError("all nodes can be held to one GPU model, or one value of one label, as in [rack=a|rack=b]")
    if max(math.prod(map(len, models)), math.prod(map(len, labels))) > _MOST_CHOICES:
        raise ValueError(f"has over {_MOST_CHOICES} combinations")
    return Constraint(
        models=tuple("-".join(each) for each in itertools.product(*models) if each),
        labels=tuple(each for each in itertools.product(*labels) if each),
        shared_label=next(iter(shared), ""),
    )
