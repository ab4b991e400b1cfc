"""Decodes jobs: a `JobKind` reads the manifest into a `JobSpec`, which is checked and made a `Job`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.core.decode.pod import read_pod
from moorage.core.errors import FieldError
from moorage.core.framework.jobs import JobKind, JobSpec, RoleSpec
from moorage.core.model.job import UNDO, Job, Role, Undo
from moorage.core.model.limits import MOST_ENTRIES, MOST_ROLES, at_most
from moorage.core.model.meta import Manifest
from moorage.core.model.pod import Pod
from moorage.core.paths import format_path, get_path

_APART = Job(apart=True)


def read_job(kind: JobKind, manifest: Manifest) -> JobSpec:
    """Call the kind's `read`. Raise FieldError whatever goes wrong, since few CRDs check their templates."""
    try:
        spec = kind.read(manifest)
        if not isinstance(spec, JobSpec):
            raise TypeError(f"read must return a JobSpec, not {spec!r}")
        at_most(MOST_ROLES, len(spec.roles), "roles")
    except FieldError:
        raise
    except msgspec.ValidationError as error:
        raise FieldError.of(error) from None
    except ValueError as error:
        raise FieldError("", str(error)) from None
    except Exception as error:
        raise FieldError("", f"it cannot be read as a {kind.name}: {type(error).__name__}: {error}") from error
    names = [role.name for role in spec.roles]
    if "" in names or len(set(names)) < len(names):
        raise FieldError("", f"its roles must each have a name of their own, and they have {names}")
    return spec


def decode_job(kind: JobKind, manifest: Manifest) -> Job:
    spec, metadata = read_job(kind, manifest), manifest["metadata"]
    if spec.apart:
        return _APART
    try:
        for field in ("labels", "annotations"):
            at_most(MOST_ENTRIES, len(metadata.get(field) or ()), field)
    except ValueError as error:
        raise FieldError("", str(error)) from None
    undo = undo_of(manifest)
    job = Job(
        roles=tuple(_role(role, metadata.get("namespace", "")) for role in spec.roles),
        minimum=spec.minimum,
        priority_class=spec.priority_class,
        outcome=spec.outcome,
        ready=spec.ready,
        objection=spec.objection,
        suspendable=bool(kind.suspend and spec.suspendable),
        suspended=bool(kind.suspend and get_path(manifest, kind.suspend)),
        start_only=spec.start_only,
        preemptible=spec.preemptible,
        needs_disruption_target=spec.needs_disruption_target,
        requeueable=bool(kind.suspend and spec.to_suspend),
        scaled_in=spec.scaled_in,
        indexes=spec.indexes,
        edited=(undo.grants or "?") if undo else "",
    )
    try:
        # msgspec's constructors check no types, and a wrong one could be logged and never be read back.
        return msgspec.json.decode(msgspec.json.encode(job), type=Job)
    except (TypeError, msgspec.ValidationError) as error:
        raise FieldError("", f"its kind read it wrongly: {error}") from None


def _role(role: RoleSpec, namespace: str) -> Role:
    metadata, spec = role.template.get("metadata") or {}, role.template.get("spec") or {}
    template = _template(role, namespace, metadata, spec)
    return Role(
        name=role.name,
        # An ephemeral volume's claim is named after its pod, and the others may wait for a first consumer.
        template=replace(template, volume_claims=()),
        claims=tuple(claim.name for claim in template.volume_claims if not claim.ephemeral),
        replaceable=role.replaceable,
        blocks_restart=role.blocks_restart,
        fewest=role.fewest,
        exclusive=role.exclusive,
        count=role.count,
        left=role.count if role.left is None else max(min(role.left, role.count), 0),
        minimum=role.count if role.minimum is None else min(role.minimum, role.count),
        labels=role.labels,
        later=role.later,
        after=role.after,
        priority_class=spec.get("priorityClassName") or "",
        sizing=_sizing(spec),
    )


def _template(role: RoleSpec, namespace: str, metadata: Manifest, spec: Manifest) -> Pod:
    try:
        keys = {field: metadata.get(field) or {} for field in ("labels", "annotations")}
        manifest = {"metadata": {"name": role.name, "namespace": namespace, **keys}, "spec": spec}
        pod = read_pod(manifest)
    except (FieldError, AttributeError) as error:
        where = format_path(role.path[:-1] if role.path[-1:] == ("spec",) else role.path) or f"role {role.name}"
        raise FieldError(where, str(error)) from None
    return replace(pod, node="", started=0.0, gates=())


def _sizing(spec: Manifest) -> Mapping[str, Any]:
    """Keep what `Role.sizing` needs. That goes into the log, so only fields that decoding has checked are kept."""
    kept = _sized(spec, "overhead")
    if (runtime_class := spec.get("runtimeClassName")) and isinstance(runtime_class, str):
        kept["runtimeClassName"] = runtime_class
    for field in ("containers", "initContainers"):
        if containers := spec.get(field):
            kept[field] = [_sized(each, "restartPolicy") for each in containers]
    return kept


def _sized(part: Manifest, also: str) -> dict[str, Any]:
    """Keep the requests and limits of a container or a pod spec, and its field `also`."""
    resources = {key: value for key, value in (part.get("resources") or {}).items() if key in ("requests", "limits")}
    return {key: value for key, value in (("resources", resources), (also, part.get(also))) if value}


def undo_of(job: Manifest) -> Undo | None:
    """Read the job's `UNDO` annotation. One that cannot be read counts as having nothing to undo."""
    if (text := get_path(job, ("metadata", "annotations", UNDO))) is None:
        return None
    try:
        return msgspec.json.decode(text, type=Undo)
    except (msgspec.DecodeError, RecursionError):
        return Undo("", [])
