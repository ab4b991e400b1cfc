"""Which of a node's GPUs each task sees."""

from __future__ import annotations

import re
from collections.abc import Sequence

_COUNTED = re.compile(r"(single|per_task):([1-9][0-9]{0,3})")
_LISTED = re.compile(r"(map|mask)_gpu:((?:(?:0x)?[0-9a-f]{1,32}(?:\*[1-9][0-9]{0,2})?(?:,|$))+)")


def checked(binding: str) -> str:
    bound_to(binding, [0], 0)
    return binding


def bound_to(binding: str, gpus: Sequence[int], local_rank: int) -> Sequence[int]:
    """Raise ValueError for a --gpu-bind that is not known. In a pod, no GPU is closer than another."""
    binding = re.sub("^verbose(,|$)", "", binding.lower())
    if binding in ("", "none", "closest"):
        return gpus
    if counted := _COUNTED.fullmatch(binding):
        count = int(counted[2])
        is_single = counted[1] == "single"
        places = [local_rank // count] if is_single else range(local_rank * count, (local_rank + 1) * count)
    elif listed := _LISTED.fullmatch(binding):
        items = (item.partition("*") for item in listed[2].split(",") if item)
        entries = [entry for entry, _, times in items for _ in range(int(times or 1))]
        entry = entries[local_rank % len(entries)]
        places = [int(entry)] if listed[1] == "map" else [bit for bit in range(len(gpus)) if int(entry, 16) >> bit & 1]
    else:
        raise ValueError("expected none, closest, single:N, per_task:N, map_gpu:LIST or mask_gpu:LIST")
    return sorted({gpus[place % len(gpus)] for place in places})
