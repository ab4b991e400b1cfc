"""The mutations of manifests that start, stop, requeue and end jobs, and those of their pods.

A `Mutation` changes a freshly read object in place, by as much as one write can carry, and says which write that is.
The caller writes it and calls again, until the mutation returns None. So each is safe to repeat after a conflict.
"""

import copy
import enum
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from moorage.core.decode.job import read_job, undo_of
from moorage.core.errors import FieldError
from moorage.core.framework.jobs import JobKind, RoleSpec
from moorage.core.model.admission import Grant, grants_digest
from moorage.core.model.job import ENDED, ENDING, RELEASED, REQUEUED, RESTORE, UNDO, UNTRACKED, Undo
from moorage.core.model.meta import Manifest, Owner, Path
from moorage.core.paths import format_path, get_path, set_path

_ANNOTATIONS = ("metadata", "annotations")
_DISRUPTION_TARGET = "DisruptionTarget"


class Changed(enum.Enum):
    """What a mutation changed, and so whether to write the object or its status subresource."""

    OBJECT = enum.auto()
    STATUS = enum.auto()


Mutation = Callable[[dict[str, Any]], Changed | None]


def revise_status(manifest: dict[str, Any], revise: Callable[[Manifest], Manifest]) -> Changed | None:
    """Replace an object's status with what `revise` makes of it."""
    if (revised := revise(stored := manifest.get("status") or {})) == stored:
        return None
    manifest["status"] = revised
    return Changed.STATUS


def revise_spec(manifest: dict[str, Any], revise: Callable[[Manifest], Manifest]) -> Changed | None:
    """Replace an object's spec with what `revise` makes of it."""
    if (revised := revise(stored := manifest.get("spec") or {})) == stored:
        return None
    manifest["spec"] = revised
    return Changed.OBJECT


def ungate(pod: dict[str, Any], gates: Collection[str], grant: Grant, marks: Mapping[str, str]) -> Changed | None:
    """Remove these scheduling gates from a pod, and give it the grant's selector and tolerations and these labels."""
    own = pod["spec"].get("schedulingGates") or []
    if all(each["name"] not in gates for each in own):
        return None
    for path, value in _flavor_fields(pod, ("spec",), grant):
        set_path(pod, path, value)
    pod["spec"]["schedulingGates"] = [each for each in own if each["name"] not in gates]
    pod["metadata"]["labels"] = {**pod["metadata"].get("labels", {}), **marks}
    return Changed.OBJECT


def requeue(job: dict[str, Any], kind: JobKind, message: str) -> Changed | None:
    """Suspend an evicted job that needs no admission, until `resume`. One that is suspended already stays so."""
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


def begin_ending(job: dict[str, Any], message: str) -> Changed | None:
    """Mark a job that has reached its time limit, and leave the rest of `end` for when its pods have stopped."""
    if get_path(job, (*_ANNOTATIONS, ENDED)):
        return None
    return annotate(job, {ENDED: message, ENDING: "true"})


def end(job: dict[str, Any], kind: JobKind, message: str) -> Changed | None:
    """End a job that has reached its time limit: by its deadline field if it has one, or else by suspending it."""
    if get_path(job, (*_ANNOTATIONS, ENDED)) and get_path(job, (*_ANNOTATIONS, ENDING)) is None:
        return None
    set_path(job, (*_ANNOTATIONS, ENDED), message)
    set_path(job, (*_ANNOTATIONS, ENDING), None)
    if kind.deadline:
        set_path(job, kind.deadline, 1)
    elif kind.suspend and read_job(kind, job).suspendable:
        set_path(job, kind.suspend, True)
    return Changed.OBJECT


def resume(job: dict[str, Any], kind: JobKind) -> Changed | None:
    """Undo `requeue`. A job that was ended meanwhile stays suspended."""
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


def time_out(pod: dict[str, Any], message: str, finalizer: str, *, stays: bool) -> Changed | None:
    """Note on a pod that its time is up, and take this finalizer off. If it `stays`, have its kubelet stop it."""
    if _is_ending(pod):
        return None
    before = copy.deepcopy(pod)
    annotate(pod, {ENDED: message})
    if finalizer in (finalizers := pod["metadata"].get("finalizers") or []):
        pod["metadata"]["finalizers"] = [each for each in finalizers if each != finalizer]
    if stays:
        pod["spec"]["activeDeadlineSeconds"] = 1
    return None if pod == before else Changed.OBJECT


def has_started(pod: Manifest) -> bool:
    """Say whether the pod's kubelet has started its clock and a container."""
    status = pod.get("status") or {}
    initializes = any("running" in each.get("state", {}) for each in status.get("initContainerStatuses") or ())
    return bool(status.get("startTime")) and (status.get("phase") == "Running" or initializes)


def _is_ending(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"] or get_path(pod, ("status", "phase")) in ("Succeeded", "Failed")


def annotate(job: dict[str, Any], notes: Mapping[str, str]) -> Changed | None:
    if notes.items() <= (own := get_path(job, _ANNOTATIONS) or {}).items():
        return None
    set_path(job, _ANNOTATIONS, {**own, **notes})
    return Changed.OBJECT


def adopt(placeholder: dict[str, Any], owners: Sequence[Owner]) -> Changed | None:
    """Make a job, or its pods, the owner of a placeholder. Of two jobs that name the same one, the first gets it."""
    former = placeholder["metadata"].get("ownerReferences") or []
    if any(each.get("controller") or each.get("kind") == "Pod" for each in former):
        return None
    uids = {owner.uid for owner in owners}
    others = [each for each in former if each.get("uid") not in uids]
    placeholder["metadata"]["ownerReferences"] = [*msgspec.to_builtins(owners), *others]
    return Changed.OBJECT


def hand_over(job: dict[str, Any], kind: JobKind, labels: Mapping[str, str]) -> Changed | None:
    """Suspend a job, and give it the labels by which another system admits it."""
    if labels.items() <= (own := job["metadata"].get("labels") or {}).items():
        return None
    job["metadata"]["labels"] = {**own, **labels}
    set_path(job, kind.suspend, True)
    return Changed.OBJECT


def start(job: dict[str, Any], kind: JobKind, grants: Sequence[Grant], shrinkable: Collection[str]) -> Changed | None:
    """Write an admitted job's flavors and counts into it, note how to undo that, and unsuspend it.

    A job that still has the changes of an earlier admission is first stopped and restored.
    """
    undo = undo_of(job)
    if undo and undo.grants != grants_digest(grants):
        return stop(job, kind)
    if not get_path(job, kind.suspend):
        return None
    roles = read_job(kind, job).roles
    if _has_outgrown(roles, grants, shrinkable):
        return None
    if undo is None:
        wanted = _admission_fields(job, kind, roles, grants)
        fields = [(path, value) for path, value in wanted if get_path(job, path) != value]
        if fields and _reset_status(job, kind):
            return Changed.STATUS
        to_undo = [(path, get_path(job, path), value if isinstance(value, int) else None) for path, value in fields]
        set_path(job, (*_ANNOTATIONS, UNDO), msgspec.json.encode(Undo(grants_digest(grants), to_undo)).decode())
        for path, value in fields:
            set_path(job, path, copy.deepcopy(value))
        if fields and kind.child_kind:
            # Its operator passes the changes on to a child job, which takes them only while it is suspended.
            return Changed.OBJECT
    elif kind.child_kind and undo.fields and all(get_path(job, path) == before for path, before, _ in undo.fields):
        paths = ", ".join(format_path(path) for path, _, _ in undo.fields)
        raise FieldError("", f"it stays suspended, since the API server did not keep its flavor in any of {paths}")
    set_path(job, (*_ANNOTATIONS, RELEASED), None)
    set_path(job, kind.suspend, False)
    return Changed.OBJECT


def _has_outgrown(roles: Sequence[RoleSpec], grants: Sequence[Grant], shrinkable: Collection[str]) -> bool:
    """Say whether the live job has more pods than were granted. The watch will show that, and it is admitted anew."""
    granted = {grant.role: math.inf if grant.gate else grant.count for grant in grants}
    for role in roles:
        needed = role.count if role.left is None else min(role.count, role.left)
        if role.name not in shrinkable and needed > granted.get(role.name, 0):
            return True
    return False


def stop(job: dict[str, Any], kind: JobKind) -> Changed | None:
    """Suspend a job that is not admitted and, in a later write, `restore` it."""
    if not get_path(job, kind.suspend):
        set_path(job, (*_ANNOTATIONS, RELEASED), None)
        set_path(job, kind.suspend, True)
        return Changed.OBJECT
    return restore(job, kind)


def restore(job: dict[str, Any], kind: JobKind) -> Changed | None:
    """Undo what `start` changed. A job that is not suspended is left alone, since that would restart its pods."""
    if not get_path(job, kind.suspend) or (undo := undo_of(job)) is None:
        return None
    if undo.fields and _reset_status(job, kind):
        return Changed.STATUS
    for path, before, number in reversed(undo.fields):
        in_spec = path[:1] == ("spec",) and isinstance(get_path(job, path[:-1]), dict)
        # A count that its owner has changed meanwhile stays as it is.
        if in_spec and number in (None, get_path(job, path)):
            set_path(job, path, before)
    set_path(job, (*_ANNOTATIONS, UNDO), None)
    return Changed.OBJECT


def _reset_status(job: dict[str, Any], kind: JobKind) -> bool:
    """Clear the status field that keeps the job's templates from changing, and say whether it was set."""
    is_set = bool(kind.reset_status_field and get_path(job, kind.reset_status_field))
    if is_set:
        set_path(job, kind.reset_status_field, None)
    return is_set


def _admission_fields(
    job: Manifest, kind: JobKind, roles: Sequence[RoleSpec], grants: Sequence[Grant]
) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each field that these grants set in the job."""
    granted = {grant.role: grant for grant in grants}
    for role in () if kind.wraps else roles:
        if role.path and (grant := granted.get(role.name)) and _flavor_fields({}, role.path, grant):
            if get_path(job, role.path) is None and role.path[-1] == "spec":
                # The job leaves this template to its operator's defaults. It is written out, to hold the flavor.
                template = copy.deepcopy(dict(role.template))
                for path, value in _flavor_fields(template, ("spec",), grant):
                    set_path(template, path, value)
                yield role.path[:-1], template
            else:
                yield from _flavor_fields(job, role.path, grant)
    if kind.adjust:
        yield from kind.adjust(job, grants)


def _flavor_fields(manifest: Manifest, spec: Path, grant: Grant) -> list[tuple[Path, Any]]:
    """List the fields, with their values, that the grant sets in the pod spec at this path and in its metadata."""
    selector = get_path(manifest, (*spec, "nodeSelector")) or {}
    tolerations = get_path(manifest, (*spec, "tolerations")) or []
    more = [each for each in msgspec.to_builtins(grant.tolerations) if each not in tolerations]
    gates = get_path(manifest, (*spec, "schedulingGates")) or []
    names = filter(None, (grant.topology and grant.topology.gate, grant.gate))
    more_gates = [{"name": name} for name in names if {"name": name} not in gates]
    fields = {
        "schedulingGates": more_gates and [*gates, *more_gates],
        "nodeSelector": grant.node_labels and {**selector, **grant.node_labels},
        "tolerations": more and [*tolerations, *more],
    }
    # A SparkApplication's driver and executor have their labels and annotations beside their node selector.
    metadata = (*spec[:-1], "metadata") if spec[-1] == "spec" else spec
    keys = {(*metadata, "labels"): grant.labels, (*metadata, "annotations"): grant.annotations}
    return [
        *(((*spec, name), value) for name, value in fields.items() if value),
        *((path, {**(get_path(manifest, path) or {}), **added}) for path, added in keys.items() if added),
    ]
