"""How far a submitted job has come, read from its root object, its pods and its Events."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from moorage.core.model.job import ENDED, REQUEUED
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.pods import (
    Manifest,
    annotations,
    condition,
    failure_code,
    has_ended,
    index_of,
    labels,
    obstacle,
    order,
    speaks_for,
    state,
    status,
)
from moorage.integrations.slurm.keys import NODES


class Phase(enum.StrEnum):
    """The state of a submitted job.

    Only a RayCluster, which has no end, is ever READY.
    """

    WAITING = enum.auto()
    SUSPENDED = enum.auto()
    RUNNING = enum.auto()
    # Of a RayCluster, which has no end.
    READY = enum.auto()
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()
    DELETED = enum.auto()


class Progress(NamedTuple):
    """A job's phase, with why it is in that.

    Attributes:
        tally: How many of its pods are done, such as "2/5 done".
        result: Its exit code.
    """

    phase: Phase
    why: str = ""
    tally: str = ""
    result: int = 0

    def __str__(self) -> str:
        head = f"{self.phase} with exit code {self.result}" if self.result > 1 else self.phase
        return f"{head}{f', {self.tally}' if self.tally else ''}{f': {self.why}' if self.why else ''}"


def progress(
    root: Manifest, pods: Sequence[Manifest], notices: Sequence[Manifest] = (), *, ever: Sequence[Manifest] = ()
) -> Progress:
    """Return how far a job has come. `notices` are its Events and its Workload; `ever` has its deleted pods too."""
    pods = [root] if root["kind"] == "Pod" else pods
    tally, ended = _tally(root), annotations(root).get(ENDED, "")
    phase, why = _final_phase(root)
    if phase is Phase.FAILED or (phase is None and ended and _is_suspended(root)):
        result = _result(root, pods if root["kind"] == "Pod" else ever or pods)
        return Progress(Phase.FAILED, ended or why, tally, result)
    if phase:
        return Progress(phase, tally=tally)
    if _is_suspended(root):
        return Progress(Phase.SUSPENDED, annotations(root).get(REQUEUED) or _latest_message(notices), tally)
    live = sorted((pod for pod in pods if not has_ended(pod)), key=order)
    stuck = next((": ".join(filter(None, why)) for why in map(obstacle, live) if any(why)), "")
    if any(pod["spec"].get("schedulingGates") for pod in live):
        stuck = _latest_message(notices) or stuck
    if any(state(pod) == "Running" for pod in live):
        return Progress(Phase.RUNNING, stuck and f"others wait: {stuck}", tally)
    # Between the last pod's end and the controller's verdict.
    if pods and not live and not status(root).get("active"):
        return Progress(Phase.RUNNING, tally=tally)
    return Progress(Phase.WAITING, stuck or ("" if live else _latest_message(notices)), tally)


def queue_of(root: Manifest) -> str:
    return labels(root).get(keys.LOCAL_QUEUE) or labels(root).get(keys.QUEUE, "")


def nodes_of(job: Manifest) -> int:
    """Return how many pods each element of a Slurm job has."""
    text = annotations(job).get(NODES, "")
    return max(int(text), 1) if text.isdecimal() and len(text) < 10 else 1


def time_of(event: Manifest) -> str:
    latest = (event.get("series") or {}).get("lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime")
    return str(latest or event["metadata"]["creationTimestamp"])


def _is_suspended(root: Manifest) -> bool:
    return bool(root.get("spec", {}).get("suspend"))


def _final_phase(root: Manifest) -> tuple[Phase | None, str]:
    now = status(root)
    why = now.get("message") or now.get("reason", "")
    match root["kind"]:
        case "Job":
            if failed := condition(root, "Failed"):
                return Phase.FAILED, failed.get("message", "")
            return Phase.SUCCEEDED if condition(root, "Complete") else None, ""
        case "Pod":
            why = why or ("" if state(root) in ("Failed", "Error") else state(root))
            return {"Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED}.get(now.get("phase", "")), why
        case "RayJob":
            if now.get("jobDeploymentStatus") not in ("Complete", "Failed", "ValidationFailed"):
                return None, ""
            return Phase.SUCCEEDED if now.get("jobStatus") == "SUCCEEDED" else Phase.FAILED, why
    if now.get("state") == "failed":
        return Phase.FAILED, why
    ready = now.get("state") == "ready" or condition(root, "RayClusterProvisioned")
    return Phase.READY if ready and not _is_suspended(root) else None, ""


def _tally(root: Manifest) -> str:
    completions = root["spec"].get("completions") or 1 if root["kind"] == "Job" else 1
    if completions <= 1:
        return ""
    failed = status(root).get("failed") if status(root).get("failedIndexes") else 0
    return f"{status(root).get('succeeded', 0)}/{completions} done" + (f", {failed} failed" if failed else "")


def _result(root: Manifest, pods: Sequence[Manifest]) -> int:
    # Those that someone stopped say only how they took it.
    own = [pod for pod in pods if speaks_for(root, pod) and (pod is root or "deletionTimestamp" not in pod["metadata"])]
    if labels(root).get(keys.MODE) == keys.SLURM.name:
        latest = {index_of(pod) or 0: pod for pod in sorted(own, key=order)}
        return max((failure_code(pod) for at, pod in latest.items() if at % nodes_of(root) == 0), default=0) or 1
    newest_first = sorted(own, key=lambda pod: order(pod)[1:], reverse=True)
    return next(filter(None, map(failure_code, newest_first)), 1)


def _latest_message(notices: Sequence[Manifest]) -> str:
    for workload in (each for each in notices if each["kind"] == "Workload"):
        if message := condition(workload, "QuotaReserved", "False").get("message"):
            return str(message)
    # The Job controller's own routine says nothing of why.
    routine = ("Suspended", "Resumed", "SuccessfulCreate", "SuccessfulDelete")
    informative = [each for each in notices if each["kind"] == "Event" and each.get("reason") not in routine]
    latest = max(informative, key=lambda event: (time_of(event), event["metadata"]["name"]), default={})
    return str(latest.get("message", ""))
