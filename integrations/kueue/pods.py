"""Plain pods and pod groups, which a scheduling gate holds back."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection

from moorage.core.api import MOST_MEMBERS, Job, Pod, PodJobKind, Role, at_most
from moorage.integrations.kueue.keys import GATE, GROUP, MANAGED, POD_GROUP, QUEUE_NAME, ROLE_HASH

ALONE, TOGETHER = "Pod", "Pods"

_TOTAL = f"{GROUP}/pod-group-total-count"


def _group_of(pod: Pod) -> str:
    return pod.labels.get(POD_GROUP) or pod.annotations.get(POD_GROUP, "")


def _is_managed(pod: Pod) -> bool:
    return GATE in pod.gates or MANAGED in pod.labels


def _is_annotated(pod: Pod, annotation: str, value: str) -> bool:
    return pod.annotations.get(f"{GROUP}/{annotation}", "").strip().lower() == value


def _role_of(pod: Pod) -> str:
    """Name a pod's role: by the webhook's annotation, or else by its requests, since admission changes the rest."""
    given = pod.annotations.get(ROLE_HASH, "")
    if re.fullmatch(r"[a-z0-9]{1,63}", given):
        return given
    return hashlib.sha256(f"{given}{sorted(pod.requests.items())}".encode()).hexdigest()[:8]


def _read_one(pods: Collection[Pod]) -> Job:
    (pod,) = pods
    ended = "Succeeded" if pod.succeeded else "Failed" if pod.finished else ""
    role = Role.like(pod, "main", 1, left=0 if pod.terminating else 1)
    return Job(roles=(role,), minimum=1, outcome=ended)  # type: ignore[arg-type]


def _read_group(pods: Collection[Pod]) -> Job:
    """Build the job of a pod group from the pods that it has now."""
    first, total = next(iter(pods)), _total(pods)
    done = [] if _is_annotated(first, "pod-group-serving", "true") else [pod for pod in pods if pod.succeeded]
    live = [pod for pod in pods if not (pod.finished or pod.terminating)]
    # Nothing keeps a pod that has succeeded from being deleted before the others have.
    succeeded = len(done) >= min(total, len(pods))
    not_retriable = (pod.finished and _is_annotated(pod, "retriable-in-group", "false") for pod in pods)
    if succeeded or (not live and any(not_retriable)):
        return Job(roles=(Role.like(first, _role_of(first), total),), outcome="Succeeded" if succeeded else "Failed")
    if _is_annotated(first, "pod-group-fast-admission", "true"):
        return Job(roles=(Role.like(first, _role_of(first), total, left=total - len(done), minimum=0),), minimum=1)
    # A failed pod keeps its place until another takes it, and the youngest of too many stay gated.
    failed = [pod for pod in pods if pod.finished and not (pod.terminating or (pod.succeeded and done))]
    counted = [*done, *sorted(live, key=lambda pod: GATE in pod.gates), *failed][:total]
    by_role: dict[str, list[Pod]] = defaultdict(list)
    for pod in counted:
        by_role[_role_of(pod)].append(pod)
    # A minimum that rose with each arrival would change every member each time.
    least = 0 if len(counted) < total and all(GATE in pod.gates for pod in counted) else None
    roles = tuple(
        Role.like(_sample(own), name, len(own), left=sum(not (pod.succeeded and done) for pod in own), minimum=least)
        for name, own in sorted(by_role.items())
    )
    return Job(roles=roles, objection=f"its group has fewer than its {total} pods" if len(counted) < total else "")


def _sample(pods: Collection[Pod]) -> Pod:
    """Pick a role's template. A pod that has finished may have the node selector of an earlier admission."""
    return min(pods, key=lambda pod: pod.finished)


def _total(pods: Collection[Pod]) -> int:
    totals = sorted({pod.annotations.get(_TOTAL, "").strip() for pod in pods})
    if len(totals) > 1:
        raise ValueError(f"its pods disagree on {_TOTAL}: {totals[0][:64]!r} and {totals[1][:64]!r}")
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", totals[0][:64]):
        raise ValueError(f"its pods need the annotation {_TOTAL}, as a number, and have {totals[0][:64]!r}")
    at_most(MOST_MEMBERS, total := int(totals[0][:64]), f"pods by {_TOTAL}")
    return total


KINDS = [
    PodJobKind(
        name=TOGETHER,
        label=QUEUE_NAME,
        name_of=lambda pod: _group_of(pod) if _is_managed(pod) else "",
        read=_read_group,
        role_of=_role_of,
    ),
    PodJobKind(name=ALONE, label=QUEUE_NAME, name_of=lambda pod: pod.name if _is_managed(pod) else "", read=_read_one),
]
