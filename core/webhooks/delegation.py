"""Prepares pods for another scheduler, through its `Delegate`: in the webhook, or offline in a job's templates.

Jobs are resolved by the same code as in the controller, so that a pod and its group cannot disagree.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.fold.jobs.building import job_info, job_state_of, resolve_job
from moorage.core.fold.jobs.ownership import is_part_of_a_job, ownership_of
from moorage.core.framework.jobs import JobKind, JobProjector, Lookup, RoleSpec
from moorage.core.framework.webhooks import DelegatedJob
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import POD, Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.terms import Terms
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.state.cluster import EMPTY, ClusterState
from moorage.core.state.jobs import InheritedMetadata, JobId, JobPods, PodOwnership, ResolvedJob
from moorage.core.webhooks.submission import passes_labels_on, refuse_on_error

_SCHEDULER = ("spec", "schedulerName")


def awaits_delegate(pod: Manifest, policy: Policy) -> bool:
    """Say whether the pod names a scheduler that we delegate to, and is not yet prepared for it."""
    delegate = policy.delegates.get(str(get_path(pod, _SCHEDULER)))
    return delegate is not None and not all(get_path(pod, path) for path in delegate.prepared)


def decorate(pod: dict[str, Any], role: str, job: DelegatedJob, policy: Policy) -> None:
    """Have the delegate change the pod in place."""
    delegate = policy.delegates[get_path(pod, _SCHEDULER)]
    with refuse_on_error(next(plugin for plugin, each in policy.webhooks if each is delegate)):
        delegate.decorate(pod, role, job)


class ObjectToRead(NamedTuple):
    """An object in the pod's namespace that the caller should fetch."""

    kind: Kind[Any]
    name: str


class PodLineage:
    """A new pod and the jobs that it descends from, found without I/O.

    Call `wanted`, fetch that object and `add` it, until nothing is wanted. Then ask for the `job`. `_found` has the
    pod's own jobs, nearest first. `_is_own` says whether the last wanted object is one, and not something that a plugin
    looks up.
    """

    def __init__(self, pod: Manifest, policy: Policy) -> None:
        self._policy = policy
        self._pod: Pod = _decoded(pod, POD, policy)
        self._state = ClusterState(pods=EMPTY.insert(self._pod.key, self._pod))
        self._asked: set[tuple[str, str]] = set()
        self._found: dict[tuple[str, str], tuple[Object[Any], Manifest]] = {}
        self._resolved: ResolvedJob | None = None
        self._wanted: Kind[Any] = POD
        self._is_own = True
        delegate = policy.delegates.get(self._pod.scheduler)
        self._other_kinds = {kind.id for kind in (delegate.reads if delegate else ())}

    def wanted(self) -> ObjectToRead | None:
        ownership = ownership_of(self._pod, self._policy, Lookup(self._state.objects))
        self._resolved = self._resolved_by(ownership) if ownership else None
        reads = {read for each in (ownership, self._resolved) if each for read in each.reads}
        # The delegate's own kinds go first, since what they say may spare the reading of other jobs.
        for kind, key in sorted(reads - self._asked, key=lambda read: (read[0] not in self._other_kinds, read)):
            if kind in self._policy.job_kinds or kind in self._other_kinds:
                self._asked.add((kind, key))
                self._wanted, self._is_own = self._policy.kinds[kind], self._is_of_the_pod(kind, key, ownership)
                return ObjectToRead(self._wanted, key.partition("/")[2])
        return None

    def add(self, manifest: Manifest | None) -> None:
        """Take the object that was last wanted, or None if there is none. Only the pod's own jobs must be readable."""
        if manifest is None:
            return
        try:
            found = _decoded(manifest, self._wanted, self._policy)
        except FieldError as error:
            if not self._is_own:
                return
            raise FieldError(f"{self._wanted.name} {manifest['metadata']['name']} cannot be read", str(error)) from None
        self._state = _with_object(self._state, found)
        if self._is_own:
            self._found[found.kind, found.name] = (found, manifest)

    def _is_of_the_pod(self, kind: str, key: str, ownership: PodOwnership | None) -> bool:
        job = self._resolved.kind if self._resolved else None
        child = job.child_kind.id if isinstance(job, JobKind) and job.child_kind else ""
        is_owner = kind == child or bool(ownership and (kind, key) in ownership.reads)
        return is_owner and kind in self._policy.job_kinds

    def job(self) -> tuple[str, DelegatedJob] | None:
        """Return the pod's role and its job, or None if that has gone."""
        if (resolved := self._resolved) and isinstance(kind := resolved.kind, JobKind):
            pod_kind = self._policy.job_kinds[kind.child_kind.id] if kind.child_kind else kind
            found = self._found.get((pod_kind.kind.id, resolved.id.name))
            templates = {role.name: role.template for role in read_job(pod_kind, found[1]).roles} if found else {}
            return resolved.job.role_of(self._pod), DelegatedJob(resolved.source, resolved.terms, templates)
        owners = [found for found, _ in self._found.values()]
        if not owners:
            return None
        return ("", DelegatedJob(replace(InheritedMetadata.of(owners).merged_into(owners[0]), job=None), Terms(), {}))

    def _resolved_by(self, ownership: PodOwnership) -> ResolvedJob | None:
        state = replace(self._state, ownerships=EMPTY.insert(self._pod.key, ownership))
        return resolve_job(ownership.job, [self._pod.key], state, self._policy) if ownership.job else None


def is_a_job(manifest: Manifest, kind: JobKind, policy: Policy) -> bool:
    """Say whether the manifest is a job of its own, and not a part of another. Raise FieldError if unreadable."""
    return not is_part_of_a_job(_decoded(manifest, kind.kind, policy).controller, policy)


class PreparedJob(NamedTuple):
    """The objects that would be made for a job, and what would keep it from running.

    That obstacle, such as a missing PriorityClass, may not exist in the real cluster.
    """

    companions: list[Manifest]
    obstacle: Cause | None


def prepare(manifest: dict[str, Any], kind: JobKind, policy: Policy) -> PreparedJob:
    """Decorate a job's templates in place, as its pods would be."""
    source = _decoded(manifest, kind.kind, policy)
    roles, state = read_job(kind, manifest).roles, _with_object(ClusterState(), source)
    templates = {role.name: copy.deepcopy(role.template) for role in roles}
    named = get_path(manifest, ("metadata", "name"))
    identity = JobId(kind.name, source.namespace, source.name)
    resolved = resolve_job(identity, (), state, policy) if named and not passes_labels_on(kind) else None
    if resolved:
        job = DelegatedJob(resolved.source, resolved.terms, templates)
    else:
        name = "" if makes_jobs_later(manifest, kind) else source.name
        job = DelegatedJob(replace(source, name=name, job=None), Terms(), {})
    for role in (role for role in roles if role.path and awaits_delegate(role.template, policy)):
        _decorate_template(manifest, role, job, policy)
    companions = _companions(resolved, templates, state, policy) if resolved and job.terms.delegate else ()
    return PreparedJob(list(companions), job.terms.obstacle)


def makes_jobs_later(manifest: Manifest, kind: JobKind) -> bool:
    """Say whether the names of its pods' jobs are unknown until it is in a cluster."""
    return bool(kind.part or kind.spawn) or not get_path(manifest, ("metadata", "name"))


def _decorate_template(manifest: dict[str, Any], role: RoleSpec, job: DelegatedJob, policy: Policy) -> None:
    pod = copy.deepcopy(dict(role.template))
    decorate(pod, role.name if job.templates else "", job, policy)
    # Where a kind has no true template, its labels and annotations stand beside the fields of the pod's spec.
    metadata = (*role.path[:-1], "metadata") if role.path[-1] == "spec" else role.path
    for field in ("labels", "annotations"):
        if keys := get_path(pod, ("metadata", field)):
            set_path(manifest, (*metadata, field), keys)
    if get_path(pod, _SCHEDULER) != get_path(role.template, _SCHEDULER):
        set_path(manifest, (*role.path, "schedulerName"), get_path(pod, _SCHEDULER))


def _companions(
    resolved: ResolvedJob, templates: Mapping[str, Manifest], state: ClusterState, policy: Policy
) -> Iterator[Manifest]:
    info = job_info(job_state_of(resolved, JobPods(), None, None, policy, None), state)
    for plugin, projector in policy.projectors:
        with refuse_on_error(plugin):
            companion = projector.project(info, Lookup(state.objects)) if isinstance(projector, JobProjector) else None
        if companion and companion.body:
            yield companion.body(templates) if callable(companion.body) else companion.body


def _decoded(manifest: Manifest, kind: Kind[Any], policy: Policy) -> Any:
    """Decode a manifest. What is being created may have no name yet, and what is in a file no namespace."""
    if not isinstance(given := manifest.get("metadata"), dict):
        raise FieldError("metadata", "required, as a mapping")
    metadata = {**given, "name": given.get("name") or "-", "namespace": given.get("namespace") or "default"}
    try:
        return policy.decoder(kind).decode(msgspec.json.encode({**manifest, "metadata": metadata})).object
    except UnicodeEncodeError as error:
        raise FieldError("", f"it holds text that is not Unicode: {error.reason}") from None


def _with_object(state: ClusterState, found: Object[Any]) -> ClusterState:
    return replace(state, others=state.others.insert(found.kind, state.objects(found.kind).insert(found.key, found)))
