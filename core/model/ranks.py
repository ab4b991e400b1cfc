"""A pod's rank, which is its number within its role. Neighbouring ranks talk most, so they are placed close."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.model.pod import Pod

_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_INDEX_LABELS = (
    "training.kubeflow.org/replica-index",
    "batch.kubernetes.io/job-completion-index",
    _WORKER_INDEX,
    "apps.kubernetes.io/pod-index",
)
_JOB_INDEX, _JOBS = "jobset.sigs.k8s.io/job-index", "jobset.sigs.k8s.io/replicatedjob-replicas"
_MOST_DIGITS = 9


class PodIndex(NamedTuple):
    """A pod's numbers as its operator labelled it: that of its Job within a JobSet, and its own within that."""

    job: int
    pod: int


class RankKeys(NamedTuple):
    """A dialect's keys on a pod: a `label` with its number, and an annotation with an `offset` to subtract from any."""

    label: str = ""
    offset: str = ""


_NO_KEYS = RankKeys()


def index_of(pod: Pod, keys: RankKeys = _NO_KEYS) -> PodIndex | None:
    """Read the pod's numbers, or return None if it has none."""
    label = next((label for label in (keys.label, *_INDEX_LABELS) if label in pod.labels), "")
    if (number := _number(pod.labels.get(label))) is None:
        return None
    # A LeaderWorkerSet's leader has the number 0, and is a role of its own.
    offset = _number(pod.annotations.get(keys.offset)) or int(label == _WORKER_INDEX)
    return PodIndex(_number(pod.labels.get(_JOB_INDEX)) or 0, max(number - offset, 0))


def with_rank(pod: Pod, rank: int) -> Pod:
    """Return a stand-in pod that `index_of` reads as having this rank."""
    labels = {key: value for key, value in pod.labels.items() if key != _JOB_INDEX}
    return replace(pod, labels={**labels, _INDEX_LABELS[0]: str(rank)})


def rank_in_role(pod: Pod, count: int, keys: RankKeys) -> int | None:
    """Return the pod's rank in a role of so many pods, or None if it has none below that count."""
    if (index := index_of(pod, keys)) is None:
        return None
    in_a_job = count // (_number(pod.labels.get(_JOBS)) or 1)
    rank = index.job * in_a_job + index.pod
    return rank if index.pod < in_a_job and rank < count else None


def ranks_among(indexes: Iterable[PodIndex | None]) -> list[int] | None:
    """Return the ranks of one role's pods, whose count is not known. None if one is missing or repeated."""
    given = list(indexes)
    known = [index for index in given if index is not None]
    if len(set(known)) < len(given):
        return None
    in_a_job = max((index.pod for index in known), default=0) + 1
    return [index.job * in_a_job + index.pod for index in known]


def rank_order(pod: Pod) -> tuple[bool, PodIndex]:
    """A key for a stable sort by rank, with the pods that have none last."""
    index = index_of(pod)
    return index is None, index or PodIndex(0, 0)


def _number(text: str | None) -> int | None:
    return int(text) if text and len(text) <= _MOST_DIGITS and text.isascii() and text.isdigit() else None
