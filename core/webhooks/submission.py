"""Runs the plugins' mutators and converters on a job or a pod that is submitted to the API server."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import msgspec

from moorage.core.decode.job import read_job
from moorage.core.decode.metadata import Wire
from moorage.core.errors import FieldError, PluginError
from moorage.core.framework.jobs import JobKind
from moorage.core.framework.webhooks import Converter, Mutator, Submission
from moorage.core.model.meta import Manifest, Owner, kind_id
from moorage.core.model.objects import POD, Kind
from moorage.core.model.pod import KUBE_SCHEDULER
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy


class _Metadata(Wire):
    labels: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()


class _Resources(Wire):
    limits: dict[str, Any] | None = None


class _Container(Wire):
    resources: _Resources = msgspec.field(default_factory=_Resources)


class _PodSpec(Wire):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[Any, ...] = ()


def mutators(policy: Policy) -> list[Mutator]:
    return [mutator for _, mutator in _mutators_by_plugin(policy)]


def submitted_kinds(policy: Policy) -> list[Kind[Any]]:
    """List the kinds of job that mutators are given. A placeholder has nothing to suspend, and creates no pods."""
    return [kind.kind for kind in policy.job_kinds.values() if not kind.placeholder]


def labels_of_parts(policy: Policy) -> list[str]:
    """List the labels that mark a pod as part of a job, which is held back by suspending that job.

    Labels are needed because an operator may set a pod's owner only later.
    """
    return sorted({kind.label for kind in policy.job_kinds.values() if kind.suspend and kind.label and not kind.wraps})


def makers_of_parts(policy: Policy, *, pods: bool) -> list[str]:
    """List the kinds whose pods, or else whose child jobs, are parts of them, and so are not mutated."""
    kinds = policy.job_kinds.items()
    return sorted(name for name, kind in kinds if not (kind.apart or kind.encloses or (pods and kind.part)))


def passes_labels_on(kind: JobKind) -> bool:
    """Say whether the kind's children are queued in its place, and so need its labels in its templates."""
    return bool(kind.apart or kind.part)


def resubmit(manifest: dict[str, Any], former: Manifest, namespace_labels: Mapping[str, str], policy: Policy) -> None:
    """Mutate an update of a job that passes labels on, in place, or raise FieldError to refuse it."""
    kind = policy.job_kinds.get(kind_id(manifest["apiVersion"], manifest["kind"]))
    if kind is None or not passes_labels_on(kind):
        return
    suspended = get_path(manifest, kind.suspend)
    submit(manifest, namespace_labels, policy, former)
    if kind.suspend:
        # To suspend on an update would undo an admission.
        set_path(manifest, kind.suspend, suspended)


def submit(
    manifest: dict[str, Any],
    namespace_labels: Mapping[str, str],
    policy: Policy,
    former: Manifest | None = None,
    found: Mapping[tuple[str, str], Manifest | None] = MappingProxyType({}),
) -> bool:
    """Mutate a new job or pod in place, or raise FieldError to refuse it. Return whether any mutator was asked.

    `found` has what `objects_to_read` names, by kind id and name.
    """
    kind, asked = policy.job_kinds.get(kind_id(manifest["apiVersion"], manifest["kind"])), False
    for plugin, mutator in _matching(manifest, namespace_labels, policy, is_new=former is None):
        with refuse_on_error(plugin):
            objects = [found.get((each.id, name)) for each, name in mutator.reads(manifest)] if mutator.reads else []
        if mutator.reads and not (objects and objects[0]):
            continue
        spec, asked = read_job(kind, manifest) if kind else None, True
        submission = Submission(manifest, kind, spec, namespace_labels, policy.record.scheduler_names[0], former)
        with refuse_on_error(plugin):
            if mutator.adapt:
                mutator.adapt(submission, objects)
            if mutator.mutate(submission):
                break
    return asked


def objects_to_read(
    manifest: dict[str, Any], namespace_labels: Mapping[str, str], policy: Policy
) -> list[tuple[Kind[Any], str]]:
    """Name the objects of its namespace that the mutators of a new job or pod need."""
    wanted: list[tuple[Kind[Any], str]] = []
    for plugin, mutator in _matching(manifest, namespace_labels, policy, is_new=True):
        with refuse_on_error(plugin):
            wanted += mutator.reads(manifest) if mutator.reads else ()
    return wanted


def _matching(
    manifest: dict[str, Any], namespace_labels: Mapping[str, str], policy: Policy, *, is_new: bool
) -> Iterator[tuple[str, Mutator]]:
    """Yield the mutators to ask. Each is matched only in its turn, since an earlier one may have set its label."""
    name = kind_id(manifest["apiVersion"], manifest["kind"])
    is_pod = name not in policy.job_kinds
    is_submitted = name == POD.id if is_pod else not policy.job_kinds[name].placeholder
    if not is_submitted or _is_somebodys_part(manifest, policy, is_pod=is_pod):
        return
    for plugin, mutator in _mutators_by_plugin(policy):
        if mutator.label:
            matches = mutator.label in (get_path(manifest, ("metadata", "labels")) or ())
        elif mutator.annotation:
            matches = is_pod and get_path(manifest, ("metadata", "annotations", mutator.annotation)) is not None
        elif mutator.namespaces is not None:
            named = {**namespace_labels, "kubernetes.io/metadata.name": get_path(manifest, ("metadata", "namespace"))}
            matches = is_new and mutator.namespaces.matches(named)
        else:
            matches = namespace_labels.get(mutator.namespace_label) not in (None, mutator.opt_out)
            matches &= not is_pod or _is_governed(manifest, policy)
        if matches and (mutator.pods or not is_pod):
            yield plugin, mutator


def _is_governed(pod: Manifest, policy: Policy) -> bool:
    """Say whether a namespace's rules bind this pod: it is ours, or would take a device through kube-scheduler."""
    scheduler, ours = get_path(pod, ("spec", "schedulerName")), policy.record.scheduler_names
    if scheduler in ours or scheduler not in (None, "", KUBE_SCHEDULER):
        return scheduler in ours
    try:
        spec = msgspec.convert(pod.get("spec") or {}, _PodSpec)
    except msgspec.ValidationError as error:
        raise FieldError.of(error, under="spec") from None
    limited = (name for each in (*spec.containers, *spec.init_containers) for name in each.resources.limits or ())
    return bool(spec.resource_claims) or any("/" in name for name in limited)


def convert(manifest: dict[str, Any], version: str | None, policy: Policy) -> bool:
    """Convert a manifest in place, by default to the watched version. Return False if no plugin converts its kind."""
    name = kind_id(manifest["apiVersion"], manifest["kind"])
    for plugin, converter in policy.webhooks:
        if isinstance(converter, Converter) and converter.kind.id == name:
            with refuse_on_error(plugin):
                converter.convert(manifest, version or converter.kind.api_version)
            return True
    return False


@contextmanager
def refuse_on_error(plugin: str) -> Iterator[None]:
    """Turn a plugin's exception into a refusal. A ValueError is meant for the user; any other names the plugin."""
    try:
        yield
    except (FieldError, ValueError) as error:
        raise FieldError("", str(error)) from None
    except Exception as error:
        raise FieldError("", str(PluginError(plugin, error))) from error


def _mutators_by_plugin(policy: Policy) -> list[tuple[str, Mutator]]:
    found = [(plugin, each) for plugin, each in policy.webhooks if isinstance(each, Mutator)]
    return sorted(found, key=lambda pair: pair[1].tier)


def _is_somebodys_part(manifest: dict[str, Any], policy: Policy, *, is_pod: bool) -> bool:
    labels, owners = (get_path(manifest, ("metadata", field)) for field in ("labels", "ownerReferences"))
    if not (labels or owners):
        return False
    try:
        metadata = msgspec.convert({"labels": labels or {}, "ownerReferences": owners or ()}, _Metadata)
    except msgspec.ValidationError as error:
        raise FieldError.of(error, under="metadata") from None
    if is_pod and not metadata.labels.keys().isdisjoint(labels_of_parts(policy)):
        return True
    controllers = [owner.kind_id for owner in metadata.owner_references if owner.controller]
    return any(name in makers_of_parts(policy, pods=is_pod) for name in controllers)
