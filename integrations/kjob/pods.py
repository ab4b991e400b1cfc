"""Which pods are a submitted job's, and what became of their containers."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from moorage.core.model.restarts import REQUEUE_CODE

Manifest = Mapping[str, Any]

JOB_UID = "batch.kubernetes.io/controller-uid"
_JOB_NAME = "batch.kubernetes.io/job-name"
_INDEX = "batch.kubernetes.io/job-completion-index"
_RAY_CLUSTER, _RAY_ROLE = "ray.io/cluster", "ray.io/node-type"


class Selection(NamedTuple):
    """A label selector and a field selector that list some of a job's pods."""

    labels: str = ""
    fields: str = ""


def labels(manifest: Manifest) -> Mapping[str, str]:
    return manifest["metadata"].get("labels") or {}


def annotations(manifest: Manifest) -> Mapping[str, str]:
    return manifest["metadata"].get("annotations") or {}


def status(manifest: Manifest) -> Manifest:
    return manifest.get("status") or {}


def condition(manifest: Manifest, kind: str, value: str = "True") -> Manifest:
    """Return the condition of this type if it has that status, or else an empty one."""
    found = status(manifest).get("conditions") or ()
    return next((each for each in found if (each.get("type"), each.get("status")) == (kind, value)), {})


def selections(root: Manifest) -> list[Selection]:
    name = root["metadata"]["name"]
    match root["kind"]:
        case "Pod":
            return [Selection(fields=f"metadata.name={name}")]
        case "Job":
            # With manualSelector the pods lack the usual label.
            own = root["spec"].get("selector", {}).get("matchLabels") or {JOB_UID: root["metadata"]["uid"]}
            return [Selection(",".join(f"{key}={value}" for key, value in own.items()))]
        case "RayJob":
            cluster = status(root).get("rayClusterName")
            return [Selection(f"{_JOB_NAME}={name}"), *([Selection(f"{_RAY_CLUSTER}={cluster}")] if cluster else [])]
    return [Selection(f"{_RAY_CLUSTER}={name}")]


def speaks_for(root: Manifest, pod: Manifest) -> bool:
    """Say whether the pod has the job's output. Ray gathers a job's in its submitter, and a cluster's in its head."""
    if root["kind"] == "RayJob":
        return _JOB_NAME in labels(pod)
    return root["kind"] != "RayCluster" or labels(pod).get(_RAY_ROLE) == "head"


def has_several(root: Manifest) -> bool:
    return root["kind"] == "Job" and int(root["spec"].get("completions") or root["spec"].get("parallelism", 1)) > 1


def container_names(root: Manifest) -> list[str]:
    """Name the job's containers. Ray's kinds give none, since their operator adds some."""
    spec = root["spec"].get("template", {}).get("spec", {}) if root["kind"] == "Job" else root.get("spec", {})
    return [each["name"] for each in (*spec.get("containers", ()), *spec.get("initContainers", ()))]


def index_of(pod: Manifest) -> int | None:
    text = annotations(pod).get(_INDEX, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def order(pod: Manifest) -> tuple[int, str, bool, str]:
    """Sort by index, then the earlier attempt first. Times are whole seconds, and of two the failed one came first."""
    metadata = pod["metadata"]
    failed = status(pod).get("phase") == "Failed"
    return index_of(pod) or 0, metadata.get("creationTimestamp", ""), not failed, metadata["name"]


def has_ended(pod: Manifest) -> bool:
    return status(pod).get("phase") in ("Succeeded", "Failed")


def with_logs(pod: Manifest, wanted: Sequence[str]) -> Iterator[str]:
    """Name those of the wanted containers that have started. By default an init container counts only if it failed."""
    main = {each["name"] for each in pod["spec"]["containers"]}
    for each in _statuses(pod):
        name, state = each["name"], each.get("state", {})
        chosen = name in wanted if wanted else name in main or (_code(each) and name not in _sidecars(pod))
        if chosen and ("running" in state or _code(each) is not None):
            yield name


def is_over(pod: Manifest, container: str) -> bool:
    """Say whether the container will write no more."""
    ended = any(each["name"] == container and "terminated" in each.get("state", {}) for each in _statuses(pod))
    return has_ended(pod) or (ended and pod["spec"].get("restartPolicy") == "Never")


def exit_code_of(pod: Manifest, container: str) -> int | None:
    """Return the exit code of the container's latest run that has ended."""
    return next((_code(each) for each in _statuses(pod) if each["name"] == container), None)


def asked_to_be_requeued(pod: Manifest) -> bool:
    return any(str(_code(each)) == annotations(pod).get(REQUEUE_CODE) for each in _statuses(pod))


def failure_code(pod: Manifest) -> int:
    """Return the exit code of the first container that failed, or 0. Sidecars are always killed, and do not count."""
    if asked_to_be_requeued(pod):
        return 0
    codes = (_code(each) for each in _statuses(pod) if each["name"] not in _sidecars(pod))
    code = next(filter(None, codes), 0)
    # A shell would read 256 as success.
    return code if 0 <= code < 256 else 1


def obstacle(pod: Manifest) -> tuple[str, str]:
    """Return the reason and the message of what keeps the pod from running, or two empty strings."""
    if unplaced := condition(pod, "PodScheduled", "False"):
        return unplaced.get("reason", ""), unplaced.get("message", "")
    waits = [each["state"]["waiting"] for each in _statuses(pod) if "waiting" in each.get("state", {})]
    # Every container says this while an earlier one has the real trouble.
    wait: Manifest = min(waits, key=lambda each: each.get("reason") == "PodInitializing", default={})
    return wait.get("reason", ""), wait.get("message", "")


def state(pod: Manifest) -> str:
    """Return the pod's state in one word, much as `kubectl get pods` has it."""
    if "deletionTimestamp" in pod["metadata"] and not has_ended(pod):
        return "Terminating"
    phase = status(pod).get("phase", "Pending")
    if phase == "Failed":
        ends = (each.get("state", {}).get("terminated", {}) for each in _statuses(pod))
        return str(status(pod).get("reason") or next((e.get("reason") for e in ends if e.get("exitCode")), "") or phase)
    return str((obstacle(pod)[0] if pod["spec"].get("nodeName") and not has_ended(pod) else "") or phase)


def seconds_at(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def ran_between(pods: Sequence[Manifest]) -> tuple[float | None, float | None]:
    """Return when the first pod started, and when the last ended if all have."""
    starts = [seconds_at(start) for pod in pods if (start := status(pod).get("startTime"))]
    runs = (each.get("state", {}).get("terminated", {}) for pod in pods for each in _statuses(pod))
    ends = [seconds_at(run["finishedAt"]) for run in runs if run.get("finishedAt")]
    return min(starts, default=None), max(ends + starts, default=None) if all(map(has_ended, pods)) else None


def _statuses(pod: Manifest) -> list[Manifest]:
    return [*status(pod).get("initContainerStatuses", ()), *status(pod).get("containerStatuses", ())]


def _sidecars(pod: Manifest) -> set[str]:
    return {each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy") == "Always"}


def _code(container: Manifest) -> int | None:
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    return int(ended["exitCode"]) if ended else None
