"""The changes to jobs, pods and the other system's objects with which work passes from one side to the other.

They are made while neither side acts. None suspends a job, or touches the templates of one that runs.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import msgspec

from moorage.core.fold.jobs.mutations import Changed, restore
from moorage.core.framework.jobs import JobKind
from moorage.core.framework.takeover import Difference, Takeover
from moorage.core.handover.snapshot import Snapshot, step_if_needed
from moorage.core.model.admission import grants_digest
from moorage.core.model.job import UNDO, Undo
from moorage.core.paths import get_path, set_path
from moorage.core.release.plan import ReleaseStep

FINALIZERS_BEFORE = "moorage.dev/finalizers-before-migration"
_FINALIZERS, _FORMER = ("metadata", "finalizers"), ("metadata", "annotations", FINALIZERS_BEFORE)
_UNDO = ("metadata", "annotations", UNDO)


def plan_taking(snapshot: Snapshot, takeover: Takeover) -> Iterator[ReleaseStep]:
    """Remove the system's finalizers, and note what it changed in the jobs that it started, to undo on an eviction."""
    change = partial(_remove_finalizers, theirs=takeover.finalizers)
    for (kind, _), manifest in sorted(snapshot.manifests.items()):
        if theirs := [each for each in get_path(manifest, _FINALIZERS) or () if each in takeover.finalizers]:
            action = f"remove the finalizer {' and '.join(theirs)}"
            yield from step_if_needed(snapshot.policy.kinds[kind], manifest, action, change)
    for _, job in snapshot.jobs():
        status = job.info.admission_status
        if not (takeover.before_admission and job.kind and job.manifest and status and status.grants):
            continue
        changed = ((path, before, get_path(job.manifest, path)) for path, before in takeover.before_admission(job))
        fields = [
            (path, before, now if isinstance(now, int) else None) for path, before, now in changed if before != now
        ]
        noting = partial(_note_undo, kind=job.kind, undo=Undo(grants_digest(status.grants), fields))
        yield from step_if_needed(job.kind.kind, job.manifest, f"add {UNDO}", noting)


def plan_giving_back(snapshot: Snapshot, takeover: Takeover) -> Iterator[ReleaseStep]:
    """Undo `plan_taking`, and make the jobs that Moorage admitted look like the system's own."""
    change = partial(_restore_finalizers, theirs=takeover.finalizers)
    for (kind, _), manifest in sorted(snapshot.manifests.items()):
        if any(each in (get_path(manifest, _FORMER) or "") for each in takeover.finalizers):
            yield from step_if_needed(snapshot.policy.kinds[kind], manifest, "put its finalizers back", change)
        # Finished jobs too: the other system could run one again, and the note would then be of an earlier admission.
        job_kind = snapshot.policy.job_kinds.get(kind) if takeover.before_admission else None
        if job_kind and get_path(manifest, _UNDO) is not None:
            action = "restore" if get_path(manifest, job_kind.suspend) else f"remove {UNDO}"
            yield from step_if_needed(job_kind.kind, manifest, action, partial(_forget_undo, kind=job_kind))
    for _, job in snapshot.jobs():
        for each in takeover.hand_back(job) if takeover.hand_back else ():
            if found := job.read(each.kind, each.name):
                yield from step_if_needed(each.kind, found, each.action, partial(_amend, change=each.change))


def objections(snapshot: Snapshot, takeover: Takeover) -> Iterator[Difference]:
    """Yield the jobs that would come to harm if the system were in charge again."""
    for name, job in snapshot.jobs():
        try:
            why = takeover.objection(job) if takeover.objection else ""
        except Exception as error:  # noqa: BLE001 - few CRDs check their templates, and one job must not hide the rest
            why = f"it cannot be checked: {type(error).__name__}: {error}"
        if why:
            yield Difference(name, why, blocks=True)


def _remove_finalizers(manifest: dict[str, Any], theirs: Collection[str]) -> Changed | None:
    if set(theirs).isdisjoint(former := get_path(manifest, _FINALIZERS) or ()):
        return None
    set_path(manifest, _FORMER, ",".join(former))
    set_path(manifest, _FINALIZERS, [each for each in former if each not in theirs] or None)
    return Changed.OBJECT


def _restore_finalizers(manifest: dict[str, Any], theirs: Collection[str]) -> Changed | None:
    """A tenant can write the annotation too, so only the system's own finalizers are taken from it."""
    if (text := get_path(manifest, _FORMER)) is None:
        return None
    set_path(manifest, _FORMER, None)
    if "deletionTimestamp" not in manifest["metadata"]:
        present = get_path(manifest, _FINALIZERS) or []
        former = (each for each in text.split(",") if each in theirs or each in present)
        set_path(manifest, _FINALIZERS, list(dict.fromkeys([*former, *present])) or None)
    return Changed.OBJECT


def _note_undo(job: dict[str, Any], kind: JobKind, undo: Undo) -> Changed | None:
    if get_path(job, kind.suspend) or get_path(job, _UNDO) is not None:
        return None
    set_path(job, _UNDO, msgspec.json.encode(undo).decode())
    return Changed.OBJECT


def _forget_undo(job: dict[str, Any], kind: JobKind) -> Changed | None:
    """Restore a suspended job. One that runs is restored by the other system, from its own record."""
    if get_path(job, kind.suspend):
        return restore(job, kind)
    if get_path(job, _UNDO) is None:
        return None
    set_path(job, _UNDO, None)
    return Changed.OBJECT


def _amend(manifest: dict[str, Any], change: Callable[[dict[str, Any]], None]) -> Changed | None:
    before = copy.deepcopy(manifest)
    change(manifest)
    return None if manifest == before else Changed.OBJECT
