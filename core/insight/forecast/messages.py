"""Suggested changes in words."""

from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from moorage.core.insight.answers import Change
from moorage.core.insight.forecast.changes import GANG_SIZE, QUEUE, TIME_LIMIT, TOPOLOGY, Action

_AGAIN = "submit it again "
_WORDS: Mapping[str, str] = {
    Action.RAISE_LIMIT: "raise the limit of queue {target} to {value} {resource}{pool}",
    Action.RAISE_QUOTA: "raise the quota of queue {target} to {value} {resource}{pool}",
    Action.RAISE_MAX_RUNNING: "let queue {target} run {value} workloads at a time",
    Action.OPEN_QUEUE: "open queue {target}",
    Action.ADD_NODES: "add {value} node(s) like {target}",
    Action.UNCORDON: "uncordon node {target}",
    Action.SET_QUEUE: f"set its label {QUEUE} to {{value}}",
    Action.SET_TIME_LIMIT: f"set its annotation {TIME_LIMIT} to {{value}}",
    Action.SET_GANG_SIZE: f"let it start with fewer pods, by setting its annotation {GANG_SIZE} to {{value}}",
    Action.DROP_TOPOLOGY: f"remove its annotation {TOPOLOGY}",
    Action.RESUME: "resume it",
    Action.LOWER_REQUEST: "submit it again with at most {value} {resource} for each pod",
    Action.SHRINK: "submit it again with {value} pod(s) of {target}",
    Action.DROP_NODE_SELECTOR: "submit it again without its node selector and required node affinity",
    Action.DROP_POD_AFFINITY: "submit it again without its pod affinity and spread constraints",
    Action.TOLERATE: "submit it again with a toleration for the taint {target}",
    Action.SET_PRIORITY_CLASS: "submit it again with a higher priority, that of the PriorityClass {value}",
    Action.SET_SCHEDULER_NAME: "submit it again with the schedulerName {value}",
}


def _worded(change: Change) -> str:
    return _WORDS[change.action].format_map(asdict(change) | {"pool": f" in {change.pool}" if change.pool else ""})


def worded(changes: Iterable[Change], *more: str) -> str:
    before, again, after = ", and ".join([*map(_worded, changes), *more]).partition(_AGAIN)
    return before + again + after.replace(_AGAIN, "")
