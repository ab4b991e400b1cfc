"""Volcano's part in `moorage migrate`. Only its scheduler is stopped: its controllers and its admission stay."""

from collections.abc import Callable
from typing import Any

from moorage.core.api import Lookup, Pod, Takeover
from moorage.integrations.shared.flags import changed_flags
from moorage.integrations.volcano.keys import SCHEDULER

_GATE = "scheduling.volcano.sh/queue-allocation-gate"
# The scheduler's flags that change what it schedules or where, with their defaults.
_FLAGS = {"scheduler-name": SCHEDULER, "default-queue": "default", "node-selector": "", "priority-class": "true"}


def _settings(
    config: dict[str, Any] | None, namespace: str, image: str, flag: Callable[[str], list[str]]
) -> dict[str, Any]:
    return {"namespace": namespace, **changed_flags(flag, _FLAGS)}


def _difference(pod: Pod, lookup: Lookup) -> str:
    if _GATE in pod.gates:
        return f"only Volcano's scheduler lifts its gate {_GATE}, so it and any like it would never start"
    return ""


TAKEOVER = Takeover(settings=_settings, config_maps={"configMap": "scheduler-conf"}, pod_difference=_difference)
