"""A submitted Job as Slurm would tell of it: one element, or an array of them, each in one of Slurm's states."""

import enum
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from moorage.core.errors import MoorageError
from moorage.core.model.admission import Ground
from moorage.core.model.evictions import EVICTIONS, Evicted, evictions_in
from moorage.core.model.job import ENDED, REQUEUED
from moorage.core.reasons import BEGIN_TIME, HELD, NOT_ADMITTED, WAITING_IN_LINE
from moorage.integrations.kjob import keys as kjob
from moorage.integrations.kjob import pods as reading
from moorage.integrations.kjob.pods import Manifest, annotations, condition, labels, status
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.cancelling import Run, is_cancelled, snapshot_of
from moorage.integrations.slurm.request import Array, parse_array

HOLD = "moorage.dev/hold"
_AFTER_REASON = "moorage.dev/after-reason"

_SLURM_REASONS = {HELD: "JobHeldUser", "Unschedulable": "Resources", WAITING_IN_LINE: "Priority"}
# The reasons of DisruptionTarget that Kubernetes gives when a node is unreachable, is deleted or shuts down.
_NODE_FAILURES = {"DeletionByTaintManager", "DeletionByPodGC", "TerminationByKubelet", Ground.NODE_FAILURES.value}
# The entrypoint's exit status once it has been told to end, and its termination message once it has lost a node.
_TERMINATED, _LOST_A_NODE = 143, "NODE_FAIL"
_STUCK_SECONDS = 60


class State(enum.Enum):
    """Slurm's job states."""

    COMPLETING = "CG"
    PENDING = "PD"
    RUNNING = "R"
    # Never given, as a job that is suspended here starts afresh. Scripts ask for it all the same.
    SUSPENDED = "S"
    COMPLETED = "CD"
    CANCELLED = "CA"
    FAILED = "F"
    TIMEOUT = "TO"
    NODE_FAIL = "NF"
    PREEMPTED = "PR"
    OUT_OF_MEMORY = "OOM"


ACTIVE = frozenset({State.COMPLETING, State.PENDING, State.RUNNING})


class Element(NamedTuple):
    """A job, or one element of a job array, with its state.

    Attributes:
        array_index: None outside an array.
        pods: The latest attempt on each of its nodes.
        run: Where and since when it ran, if it was cancelled or evicted, and so may have lost its pods.
    """

    job: Manifest
    position: int
    array_index: int | None
    state: State
    reason: str
    pods: Sequence[Manifest]
    run: Run | None = None

    @property
    def exit_code(self) -> int:
        """The script's exit status, once it has failed. It is 1 if that went with the pod."""
        if self.state not in (State.FAILED, State.OUT_OF_MEMORY):
            return 0
        return next(filter(None, map(reading.failure_code, sorted(self.pods, key=reading.order))), 1)


class JobId(NamedTuple):
    """A job id as it was typed: 123, 123_4 or 123_[1-3]."""

    text: str
    number: int
    indexes: frozenset[int] | None

    @classmethod
    def parse(cls, text: str) -> "JobId":
        if not (match := re.fullmatch(r"([0-9]{1,18})(?:_([0-9]+|\[[^]]*\]|\*))?", text)):
            raise MoorageError(f"{text!r} is not a job id, such as 123, 123_4 or 123_[1-3]")
        try:
            indexes = None if match[2] in (None, "*") else frozenset(parse_array(match[2].strip("[]")).indexes)
        except MoorageError as error:
            raise MoorageError(f"{text!r} is not a job id: {error}") from None
        return cls(text, int(match[1]), indexes)

    def positions(self, jobs: Sequence[Manifest]) -> tuple[Manifest, range | set[int]] | None:
        """Find the job and its elements that are meant. An array's own id means all, and the next ids one each."""
        for job in sorted((job for job in jobs if id_of(job) <= self.number), key=id_of, reverse=True):
            array, offset = array_of(job), self.number - id_of(job)
            if self.indexes is not None:
                chosen = {at for at, index in enumerate(array.indexes if array else ()) if index in self.indexes}
                return (job, chosen) if chosen and not offset else None
            size = len(array.indexes) if array else 1
            if offset < size:
                return job, {position_with_id(job, self.number, size)} if offset else range(size)
        return None


def id_of(job: Manifest) -> int:
    """Return 0 for a job that has none."""
    text = labels(job).get(keys.JOB_ID, "")
    return int(text) if text.isdecimal() else 0


def element_id(job: Manifest, position: int, size: int) -> int:
    """Return the SLURM_JOB_ID of the element at this position, in a job of `size` elements."""
    return id_of(job) + (position + _id_shift(job)) % size


def position_with_id(job: Manifest, number: int, size: int) -> int:
    """The inverse of `element_id`."""
    return (number - id_of(job) - _id_shift(job)) % size


def _id_shift(job: Manifest) -> int:
    """An array's own id is its last element's. Earlier releases, whose jobs lack EVICTIONS, gave it to the first."""
    return 1 if EVICTIONS in annotations(job) else 0


def array_of(job: Manifest) -> Array | None:
    with suppress(KeyError, MoorageError):
        array = parse_array(annotations(job)[keys.ARRAY])
        at_once = job["spec"].get("parallelism", 1) // nodes_of(job)
        return Array(array.indexes, array.throttle or (at_once if at_once < len(array.indexes) else None))
    return None


def is_finished(job: Manifest) -> bool:
    return bool(condition(job, "Complete") or condition(job, "Failed"))


def cancelled_in(config_map: Manifest | None) -> set[int]:
    listed = ((config_map or {}).get("data") or {}).get(keys.CANCELLED_KEY, "")
    return {int(line) for line in listed.split() if line.isdecimal() and len(line) < 10}


def elements_of(job: Manifest, pods: Iterable[Manifest], cancelled: Collection[int] = ()) -> list[Element]:
    nodes, array = nodes_of(job), array_of(job)
    # The Job controller may replace the pods of a job that has been ended, but none of those is placed.
    ended, evictions = ENDED in annotations(job), evictions_in(annotations(job))
    pods = (pod for pod in pods if pod["spec"].get("nodeName") or not ended)
    latest = {reading.index_of(pod) or 0: pod for pod in sorted(pods, key=reading.order)}
    lost = defaultdict[int, list[Evicted]](list)
    for at, eviction in evictions.items():
        lost[at // nodes].append(eviction)
    members = defaultdict[int, list[Manifest]](list)
    for at, pod in latest.items():
        members[at // nodes].append(pod)
    completed, failed = (numbers_in(status(job).get(name, "")) for name in ("completedIndexes", "failedIndexes"))
    finished, idle = ended or is_finished(job), _why_no_pods(job, array)
    stopped, snapshot = is_cancelled(job), snapshot_of(job)
    held = annotations(job).get(HOLD, "").lower() == "true"
    failed = numbers_in(snapshot.failed) if stopped else failed

    def state_of(position: int, index: int | None) -> tuple[State, str]:
        own, span = members.get(position, []), range(position * nodes, (position + 1) * nodes)
        live = [pod for pod in own if not reading.has_ended(pod)]
        if ended or position in lost:
            live = [pod for pod in live if not _is_stuck(pod)]
        if completed.issuperset(span):
            return State.COMPLETED, ""
        if live and not (finished or stopped) and index not in cancelled and "deletionTimestamp" not in job["metadata"]:
            state, reason = _state_of_pods(live)
            return state, "JobHeldUser" if held and not any(pod["spec"].get("nodeName") for pod in live) else reason
        if any(pod["spec"].get("nodeName") for pod in live):
            return State.COMPLETING, ""
        if index in cancelled or "deletionTimestamp" in job["metadata"]:
            return State.CANCELLED, ""
        if stopped and failed.isdisjoint(span) and not any(map(_failed_by_itself, own)):
            return State.CANCELLED, annotations(job).get(_AFTER_REASON, "")
        if finished or stopped or position in lost or not failed.isdisjoint(span):
            return _ending(job, own, lost.get(position, ()))
        # The Job controller has yet to count pods that ended of themselves.
        uncounted = not all(map(_comes_again, own)) and not job["spec"].get("suspend")
        return (State.COMPLETING, "") if uncounted else (State.PENDING, "JobHeldUser" if held else idle)

    runs = snapshot.runs | {at: _run_of(gone, members.get(at, ())) for at, gone in lost.items()}
    indexes: Sequence[int | None] = array.indexes if array else [None]
    return [
        Element(job, at, index, *state_of(at, index), members.get(at, ()), runs.get(at))
        for at, index in enumerate(indexes)
    ]


def _run_of(lost: Sequence[Evicted], pods: Sequence[Manifest]) -> Run:
    hosts = [*(each.node for each in lost), *(pod["spec"].get("nodeName") for pod in pods)]
    return Run(lost[0].start, list(dict.fromkeys(filter(None, hosts))), lost[-1].end)


def _comes_again(pod: Manifest) -> bool:
    return bool(condition(pod, "DisruptionTarget")) or reading.asked_to_be_requeued(pod)


def _failed_by_itself(pod: Manifest) -> bool:
    disturbed = "deletionTimestamp" in pod["metadata"] or _comes_again(pod)
    return status(pod).get("phase") == "Failed" and not disturbed and reading.failure_code(pod) != _TERMINATED


def _is_stuck(pod: Manifest) -> bool:
    """A pod on a dead node stays long after its grace period."""
    with suppress(KeyError, ValueError):
        return reading.seconds_at(pod["metadata"]["deletionTimestamp"]) + _STUCK_SECONDS < datetime.now(UTC).timestamp()
    return False


def _has_lost_a_node(pod: Manifest) -> bool:
    ends = (each.get("state", {}).get("terminated", {}) for each in status(pod).get("containerStatuses", ()))
    return any(end.get("message", "").strip() == _LOST_A_NODE for end in ends)


def _state_of_pods(live: Sequence[Manifest]) -> tuple[State, str]:
    if all("deletionTimestamp" in pod["metadata"] or ENDED in annotations(pod) for pod in live):
        return State.COMPLETING, ""
    if any(status(pod).get("phase") == "Running" for pod in live):
        return State.RUNNING, ""
    reason = next(filter(None, (reading.obstacle(pod)[0] for pod in live)), "")
    return State.PENDING, _SLURM_REASONS.get(reason, reason)


def _ending(job: Manifest, pods: Sequence[Manifest], lost: Sequence[Evicted]) -> tuple[State, str]:
    if condition(job, "Complete"):
        return State.COMPLETED, ""
    # How a cancelled Job ended says nothing of an element that had ended before.
    job_is_cause = not is_cancelled(job)
    causes = {reading.state(pod) for pod in pods} | {job_is_cause and condition(job, "Failed").get("reason")}
    if "OOMKilled" in causes:
        return State.OUT_OF_MEMORY, "OutOfMemory"
    stops = {each.reason for each in lost} | {condition(pod, "DisruptionTarget").get("reason") for pod in pods}
    stops -= {None}
    is_marked = (job_is_cause and ENDED in annotations(job)) or any(ENDED in annotations(pod) for pod in pods)
    if "DeadlineExceeded" in causes or Ground.TIME_LIMIT.value in stops or is_marked:
        return State.TIMEOUT, "TimeLimit"
    if stops - _NODE_FAILURES:
        return State.PREEMPTED, ""
    # The other nodes also lose one whose script could not start.
    if stops or ((failed := list(filter(_failed_by_itself, pods))) and all(map(_has_lost_a_node, failed))):
        return State.NODE_FAIL, "NodeDown"
    return State.FAILED, "NonZeroExitCode" if pods else "Evicted"


def _why_no_pods(job: Manifest, array: Array | None) -> str:
    if not job["spec"].get("suspend"):
        return "JobArrayTaskLimit" if array and array.throttle and status(job).get("active") else ""
    if REQUEUED in annotations(job):
        return "Requeued"
    if kjob.LOCAL_QUEUE not in labels(job):
        return "JobHeldUser"
    return annotations(job).get(_AFTER_REASON) or (BEGIN_TIME if _is_early(job) else NOT_ADMITTED)


def _is_early(job: Manifest) -> bool:
    with suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(annotations(job)["moorage.dev/not-before"]) > datetime.now(UTC)
    return False


def numbers_in(ranges: str) -> set[int]:
    """Read the Job controller's 1,3-5."""
    bounds = (part.partition("-") for part in ranges.split(",") if part)
    return {number for first, _, last in bounds for number in range(int(first), int(last or first) + 1)}


def as_ranges(rising: Sequence[int]) -> str:
    """Write what `numbers_in` reads. Unlike Slurm's lists of indexes, a Job's have no steps."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(rising), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
