"""What is kept of Slurm jobs that have ended: the Job for a time, and the highest id for good."""

from collections.abc import Mapping
from typing import Any

# A Job's ttlSecondsAfterFinished, unless its template has one.
KEPT_SECONDS = 14 * 24 * 3600
# The name of a ConfigMap in each namespace, which `Cluster.submit` writes.
ID_RECORD = "slurm-last-id"


def recorded_id(record: Mapping[str, Any] | None) -> int:
    """Return 0 if there is no record, or it holds no id."""
    text = ((record or {}).get("data") or {}).get("id", "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 18 else 0
