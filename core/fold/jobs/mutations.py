"""The changes to manifests that start, stop, requeue and end jobs.

Each is made on the live object, in place, one write at a time, and says what it changed until nothing is left to do.
"""

import copy
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from moorage.core.decode.job import read_job, undo_of
from moorage.core.errors import FieldError
from moorage.core.framework.jobs import JobKind
from moorage.core.model.admission import Grant, grants_digest
from moorage.core.model.job import ENDED, RELEASED, REQUEUED, RESTORE, UNDO, UNTRACKED, Undo
from moorage.core.model.meta import Manifest, Path
from moorage.core.paths import format_path, get_path, set_path

_ANNOTATIONS = ("metadata", "annotations")
_DISRUPTION_TARGET = "DisruptionTarget"


class Changed(enum.Enum):
    OBJECT = enum.auto()
    STATUS = enum.auto()


Mutation = Callable[[dict[str, Any]], Changed | None]


def ungate(pod: dict[str, Any], gate: str, grant: Grant, marks: Mapping[str, str]) -> Changed | None:
    gates = pod["spec"].get("schedulingGates") or []
    if all(each["name"] != gate for each in gates):
        return None
    for path, value in _confinement(pod, ("spec",), grant):
        set_path(pod, path, value)
    pod["spec"]["schedulingGates"] = [each for each in gates if each["name"] != gate]
    pod["metadata"]["labels"] = {**pod["metadata"].get("labels", {}), **marks}
    return Changed.OBJECT


def requeue(job: dict[str, Any], kind: JobKind, message: str) -> Changed | None:
    """One that its owner has suspended stays so."""
    if get_path(job, kind.suspend):
        return None
    if needed := read_job(kind, job).to_suspend:
        former = [(path, get_path(job, path)) for path, _ in needed]
        set_path(job, (*_ANNOTATIONS, RESTORE), msgspec.json.encode(former).decode())
        for path, value in needed:
            set_path(job, path, value)
    set_path(job, kind.suspend, True)
    set_path(job, (*_ANNOTATIONS, REQUEUED), message)
    return Changed.OBJECT


def end(job: dict[str, Any], kind: JobKind, message: str) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, ENDED)):
        return None
    set_path(job, (*_ANNOTATIONS, ENDED), message)
    if kind.deadline:
        set_path(job, kind.deadline, 1)
    elif kind.suspend and read_job(kind, job).suspendable:
        set_path(job, kind.suspend, True)
    return Changed.OBJECT


def resume(job: dict[str, Any], kind: JobKind) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, REQUEUED)) is None:
        return None
    set_path(job, (*_ANNOTATIONS, REQUEUED), None)
    if not get_path(job, (*_ANNOTATIONS, ENDED)):
        set_path(job, kind.suspend, False)
        _restore_requeued(job, kind)
    return Changed.OBJECT


def _restore_requeued(job: dict[str, Any], kind: JobKind) -> None:
    """Put back the fields that had to change for the job to be suspended.

    Its owner can write the annotation too, so that is followed only if it names just the fields that we would change.
    """
    if (text := get_path(job, (*_ANNOTATIONS, RESTORE))) is None:
        return
    set_path(job, (*_ANNOTATIONS, RESTORE), None)
    with suppress(ValueError, RecursionError, FieldError):
        former, restored = msgspec.json.decode(text, type=list[tuple[Path, Any]]), copy.deepcopy(job)
        for path, before in former:
            if path and isinstance(get_path(restored, path[:-1]), dict):
                set_path(restored, path, before)
        if [path for path, _ in former] == [path for path, _ in read_job(kind, restored).to_suspend]:
            job.update(restored)


def mark_disrupted(pod: dict[str, Any], message: str, time: str) -> Changed | None:
    """Give a pod the condition by which a Job's podFailurePolicy tells an eviction from a failure."""
    conditions = get_path(pod, ("status", "conditions")) or []
    if any((each.get("type"), each.get("status")) == (_DISRUPTION_TARGET, "True") for each in conditions):
        return None
    condition = {"type": _DISRUPTION_TARGET, "status": "True", "reason": "PreemptionByScheduler", "message": message}
    others = [each for each in conditions if each.get("type") != _DISRUPTION_TARGET]
    set_path(pod, ("status", "conditions"), [*others, condition | {"lastTransitionTime": time}])
    return Changed.STATUS


def untrack(pod: dict[str, Any], finalizer: str) -> Changed | None:
    """Take off the finalizer by which a job's controller would count the pod's eviction as a failure.

    A pod that has ended keeps it, so that its outcome is counted. The annotation lets `track` put it back.
    """
    finalizers = pod["metadata"].get("finalizers") or []
    if finalizer not in finalizers or _is_ending(pod):
        return None
    pod["metadata"]["finalizers"] = [each for each in finalizers if each != finalizer]
    set_path(pod, (*_ANNOTATIONS, UNTRACKED), finalizer)
    return Changed.OBJECT


def track(pod: dict[str, Any], finalizer: str) -> Changed | None:
    """Undo `untrack` for a pod that was not evicted after all. Without the finalizer its success would not count."""
    if get_path(pod, (*_ANNOTATIONS, UNTRACKED)) is None or _is_ending(pod):
        return None
    set_path(pod, (*_ANNOTATIONS, UNTRACKED), None)
    if finalizer:
        pod["metadata"]["finalizers"] = list(dict.fromkeys([*pod["metadata"].get("finalizers", ()), finalizer]))
    return Changed.OBJECT


def _is_ending(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"] or get_path(pod, ("status", "phase")) in ("Succeeded", "Failed")


def hand_over(job: dict[str, Any], kind: JobKind, labels: Mapping[str, str]) -> Changed | None:
    if labels.items() <= (own := job["metadata"].get("labels") or {}).items():
        return None
    job["metadata"]["labels"] = {**own, **labels}
    set_path(job, kind.suspend, True)
    return Changed.OBJECT


def start(job: dict[str, Any], kind: JobKind, grants: Sequence[Grant], shrinkable: Collection[str]) -> Changed | None:
    undo = undo_of(job)
    if undo and undo.grants != grants_digest(grants):
        return stop(job, kind)
    if not get_path(job, kind.suspend) or _has_outgrown(job, kind, grants, shrinkable):
        return None
    if undo is None:
        fields = [(path, value) for path, value in _admission(job, kind, grants) if get_path(job, path) != value]
        if fields and _unlatch(job, kind):
            return Changed.STATUS
        noted = [(path, get_path(job, path), value if isinstance(value, int) else None) for path, value in fields]
        set_path(job, (*_ANNOTATIONS, UNDO), msgspec.json.encode(Undo(grants_digest(grants), noted)).decode())
        for path, value in fields:
            set_path(job, path, copy.deepcopy(value))
        if fields and kind.child_kind:
            # Its operator passes the changes on to a job that takes them only while it is suspended.
            return Changed.OBJECT
    elif kind.child_kind and undo.fields and all(get_path(job, path) == before for path, before, _ in undo.fields):
        paths = ", ".join(format_path(path) for path, _, _ in undo.fields)
        raise FieldError("", f"it stays suspended, since the API server did not keep its flavor in any of {paths}")
    set_path(job, (*_ANNOTATIONS, RELEASED), None)
    set_path(job, kind.suspend, False)
    return Changed.OBJECT


def _has_outgrown(job: Manifest, kind: JobKind, grants: Sequence[Grant], shrinkable: Collection[str]) -> bool:
    """The watch will then show it, and the job is admitted anew."""
    granted = {grant.role: grant.count for grant in grants}
    roles = (role for role in read_job(kind, job).roles if role.name not in shrinkable)
    return any(
        min(role.count, role.count if role.left is None else role.left) > granted.get(role.name, 0) for role in roles
    )


def stop(job: dict[str, Any], kind: JobKind) -> Changed | None:
    if not get_path(job, kind.suspend):
        set_path(job, (*_ANNOTATIONS, RELEASED), None)
        set_path(job, kind.suspend, True)
        return Changed.OBJECT
    return restore(job, kind)


def restore(job: dict[str, Any], kind: JobKind) -> Changed | None:
    """Undo what its admission changed. That would restart the pods of a job that runs, so such a one is left."""
    if not get_path(job, kind.suspend) or (undo := undo_of(job)) is None:
        return None
    if undo.fields and _unlatch(job, kind):
        return Changed.STATUS
    for path, before, number in reversed(undo.fields):
        # A count that its owner has changed meanwhile stays as it is.
        if (
            path[:1] == ("spec",)
            and isinstance(get_path(job, path[:-1]), dict)
            and number in (None, get_path(job, path))
        ):
            set_path(job, path, before)
    set_path(job, (*_ANNOTATIONS, UNDO), None)
    return Changed.OBJECT


def _unlatch(job: dict[str, Any], kind: JobKind) -> bool:
    latched = bool(kind.reset_status_field and get_path(job, kind.reset_status_field))
    if latched:
        set_path(job, kind.reset_status_field, None)
    return latched


def _admission(job: Manifest, kind: JobKind, grants: Sequence[Grant]) -> Iterator[tuple[Path, Any]]:
    granted = {grant.role: grant for grant in grants}
    for role in read_job(kind, job).roles:
        if role.path and (grant := granted.get(role.name)) and (grant.node_labels or grant.tolerations):
            if get_path(job, role.path) is None and role.path[-1] == "spec":
                # Its operator would have made the template up, and it is written out to have somewhere to put these.
                template = copy.deepcopy(dict(role.template))
                for path, value in _confinement(template, ("spec",), grant):
                    set_path(template, path, value)
                yield role.path[:-1], template
            else:
                yield from _confinement(job, role.path, grant)
    yield from kind.adjust(job, grants) if kind.adjust else ()


def _confinement(manifest: Manifest, spec: Path, grant: Grant) -> list[tuple[Path, Any]]:
    selector, tolerations = (
        get_path(manifest, (*spec, "nodeSelector")) or {},
        get_path(manifest, (*spec, "tolerations")) or [],
    )
    more = [each for each in msgspec.to_builtins(grant.tolerations) if each not in tolerations]
    fields = {
        "nodeSelector": grant.node_labels and {**selector, **grant.node_labels},
        "tolerations": more and [*tolerations, *more],
    }
    return [((*spec, name), value) for name, value in fields.items() if value]
