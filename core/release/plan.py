"""The steps of `moorage release`: letting go of jobs and gated pods, and taking back what plugins put on nodes.

No step suspends a job, or touches the templates of one that runs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import AnyObject, Observed, Started
from moorage.core.fold.events import advance
from moorage.core.fold.jobs.building import job_pod_of, resolve_job
from moorage.core.fold.jobs.mutations import Changed, Mutation, end, restore, resume, ungate
from moorage.core.fold.jobs.ownership import ownership_of
from moorage.core.framework.jobs import JobKind, Lookup
from moorage.core.framework.pod_keeping import PodKeeper
from moorage.core.framework.view import Projector
from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.gpus import RESERVATIONS, RESERVED_SLOT
from moorage.core.model.job import ENDED, ENDING, RELEASED, REQUEUED
from moorage.core.model.meta import Meta
from moorage.core.model.objects import NODE, POD, Kind
from moorage.core.model.pod import Pod
from moorage.core.model.queue import FINALIZERS, IN_USE
from moorage.core.paths import get_path, set_path
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobId, ResolvedJob
from moorage.core.state.keeper_site import ClusterKeeperSite
from moorage.core.state.site import ClusterSite

_ANNOTATIONS = ("metadata", "annotations")


class ReleaseStep(NamedTuple):
    """One change to one object, with `action` as the user is told it.

    `change` is applied to the live object until it changes nothing more. If it is None, the object is deleted.
    """

    kind: Kind[Any]
    target: Meta
    action: str
    change: Mutation | None = None


class LeftAlone(NamedTuple):
    """Something that stays as it is, and why."""

    object: str
    why: str


def title(kind: str, target: Meta) -> str:
    return f"{kind} {target.key}"


def plan_jobs(state: ClusterState, policy: Policy, others: Collection[str]) -> Iterator[ReleaseStep | LeftAlone]:
    """Resume and restore the jobs that we suspended. One with a label in `others` is another system's to resume."""
    for kind in (kind for kind in policy.job_kinds.values() if kind.suspend):
        for _, found in sorted(state.objects(kind.kind.id).items()):
            resolved = resolve_job(JobId(kind.name, found.namespace, found.name), (), state, policy)
            if resolved and not (resolved.job.outcome or found.terminating):
                yield from _plan_job(resolved, kind, theirs=any(label in resolved.source.labels for label in others))


def _plan_job(resolved: ResolvedJob, kind: JobKind, *, theirs: bool) -> Iterator[ReleaseStep | LeftAlone]:
    source, job, name = resolved.source, resolved.job, title(kind.name, resolved.source)
    if ENDING in source.annotations and (ended := source.annotations.get(ENDED)):
        yield ReleaseStep(kind.kind, source, "end", partial(end, kind=kind, message=ended))
    if REQUEUED in source.annotations and (theirs or resolved.terms.queue or ENDED in source.annotations):
        yield ReleaseStep(kind.kind, source, f"remove {REQUEUED}", _forget_requeueing)
    elif REQUEUED in source.annotations:
        yield ReleaseStep(kind.kind, source, "resume", partial(resume, kind=kind))
    if source.problem and resolved.terms.queue:
        yield LeftAlone(name, f"it cannot be read: {source.problem}")
    elif job.edited and not job.suspended:
        if RELEASED not in source.annotations:
            yield ReleaseStep(kind.kind, source, f"add {RELEASED}", mark_released)
        yield LeftAlone(name, "it runs, so it keeps what its admission changed in its templates")
    elif job.suspended and resolved.terms.queue and RELEASED not in source.annotations:
        why = _why_suspended(resolved)
        action = ", ".join(filter(None, ("restore" if job.edited else "", "" if why else "resume")))
        if action:
            yield ReleaseStep(kind.kind, source, action, partial(_restore_and_resume, kind=kind, resumed=not why))
        if why:
            yield LeftAlone(name, f"it stays suspended: {why}")
    elif job.edited:
        yield ReleaseStep(kind.kind, source, "restore", partial(restore, kind=kind))


def _why_suspended(resolved: ResolvedJob) -> str:
    """Say why the job should stay suspended, or return "" if it only waits for admission."""
    if ended := resolved.source.annotations.get(ENDED):
        return ended
    if resolved.terms.halt:
        return resolved.terms.halt.message
    admission_status = _admission(resolved)
    has_started = admission_status and (resolved.job.edited or admission_status.ready_changed is not None)
    return "somebody suspended it while it was admitted" if has_started else ""


def _admission(resolved: ResolvedJob) -> AdmissionStatus | None:
    """Return the admission that the cluster has on record for the job, if it still stands."""
    admission_status = resolved.terms.recorded
    return admission_status if admission_status and admission_status.holds_quota else None


def _restore_and_resume(job: dict[str, Any], kind: JobKind, *, resumed: bool) -> Changed | None:
    """Undo our edits of a suspended job, and mark it as released.

    The mark lands with the last change, so that a second release neither misses the job nor overrules its owner.
    """
    if not get_path(job, kind.suspend) or get_path(job, (*_ANNOTATIONS, RELEASED)):
        return None
    restored = restore(job, kind)
    if restored is Changed.STATUS or (restored and resumed):
        # Templates may change only while it stays suspended.
        return restored
    set_path(job, (*_ANNOTATIONS, RELEASED), "true")
    if resumed:
        set_path(job, kind.suspend, False)
    return Changed.OBJECT


def mark_released(job: dict[str, Any]) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, RELEASED)):
        return None
    set_path(job, (*_ANNOTATIONS, RELEASED), "true")
    return Changed.OBJECT


def _forget_requeueing(job: dict[str, Any]) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, REQUEUED)) is None:
        return None
    set_path(job, (*_ANNOTATIONS, REQUEUED), None)
    return Changed.OBJECT


def plan_gates(state: ClusterState, policy: Policy) -> Iterator[ReleaseStep | LeftAlone]:
    """Lift the scheduling gates that keep pods waiting for our admission."""
    lookup = Lookup(state.objects)
    found = ((key, ownership_of(pod, policy, lookup)) for key, pod in state.pods.items())
    ownerships = {key: ownership for key, ownership in found if ownership and ownership.job}
    state = replace(state, ownerships=HashTrieMap(ownerships))
    pods_by_job: dict[JobId, list[str]] = defaultdict(list)
    for key, ownership in sorted(ownerships.items()):
        assert ownership.job is not None
        pods_by_job[ownership.job].append(key)
    for job, keys in pods_by_job.items():
        gated = [pod for pod in map(state.pods.__getitem__, keys) if pod.gates and not pod.terminating]
        if not gated or (resolved := resolve_job(job, keys, state, policy)) is None:
            continue
        terms, admission_status = resolved.terms, _admission(resolved)
        for pod in (pod for pod in gated if not terms.gates.isdisjoint(pod.gates)):
            if terms.halt:
                yield LeftAlone(title(POD.name, pod), f"it stays gated: {terms.halt.message}")
                continue
            # The rest of an admitted group goes where its first pods went.
            grant = admission_status.grant(job_pod_of(pod, resolved, state, policy).role) if admission_status else None
            change: Mutation = partial(_ungate_unadmitted, gates=terms.gates, marks=terms.marks)
            if grant:
                change = partial(ungate, gates=terms.gates, grant=grant, marks=terms.marks)
            lifted = " and ".join(gate for gate in pod.gates if gate in terms.gates)
            yield ReleaseStep(POD, pod, f"lift the gate {lifted}", change)


def _ungate_unadmitted(pod: dict[str, Any], gates: Collection[str], marks: Collection[str]) -> Changed | None:
    """Lift the gate and drop our labels, with which the next queueing system would see a pod that runs unadmitted."""
    if changed := ungate(pod, gates, Grant(role="", count=1), {}):
        for label in marks:
            set_path(pod, ("metadata", "labels", label), None)
    return changed


def plan_finalizers(state: ClusterState, policy: Policy) -> Iterator[ReleaseStep]:
    """Let go of the Queues and Pools that are in use, since no controller will be there to."""
    for kind in sorted(policy.queue_kinds):
        for _, found in sorted(state.objects(kind).items()):
            if IN_USE in (found.extra.get(FINALIZERS) or ()):
                yield ReleaseStep(policy.kinds[kind], found, f"remove the finalizer {IN_USE}", _remove_finalizer)


def _remove_finalizer(manifest: dict[str, Any]) -> Changed | None:
    if IN_USE not in (finalizers := manifest["metadata"].get("finalizers") or []):
        return None
    finalizers.remove(IN_USE)
    return Changed.OBJECT


def plan_nodes(seen: ClusterState, policy: Policy) -> Iterator[ReleaseStep | LeftAlone]:
    """Remove the plugins' annotations from nodes, and delete the pods that plugins created.

    The plugins are shown a cluster in which nothing is held or decided, and say themselves what is then not needed.
    """
    state, _ = advance(ClusterState(), Started(policy.record), 0.0, policy)
    pods = (pod for pod in seen.pods.values() if pod.allotted or pod.namespace == RESERVATIONS)
    objects: list[AnyObject] = [*seen.nodes.values(), *pods]
    for each in objects:
        state, _ = advance(state, Observed(each), 0.0, policy)
    yield from sorted(_plan_annotations(state, policy), key=lambda step: step.target.name)
    yield from _plan_own_pods(state, policy)


def _plan_annotations(state: ClusterState, policy: Policy) -> Iterator[ReleaseStep]:
    view = Planner(policy).view(state)
    projectors = (each for _, each in policy.projectors if isinstance(each, Projector))
    for patch in (patch for projector in projectors for patch in projector.project(view) if patch.kind == NODE):
        node, asked = state.nodes[patch.name], get_path(patch.body, ("metadata", "annotations")) or {}
        if ours := {key: value for key, value in node.annotations.items() if key in asked and asked[key] is None}:
            change = partial(_remove_annotations, annotations=ours)
            yield ReleaseStep(NODE, node, f"remove {', '.join(sorted(ours))}", change)


def _remove_annotations(node: dict[str, Any], annotations: Mapping[str, str]) -> Changed | None:
    """Remove those that still have these values. One that somebody has changed since is theirs."""
    paths = {("metadata", "annotations", key): value for key, value in annotations.items()}
    unchanged = [path for path, value in paths.items() if get_path(node, path) == value]
    for path in unchanged:
        set_path(node, path, None)
    return Changed.OBJECT if unchanged else None


def _plan_own_pods(state: ClusterState, policy: Policy) -> Iterator[ReleaseStep | LeftAlone]:
    site = ClusterSite(state, policy.node_selector)
    unused = {pod.key for _, preparer in policy.preparers if preparer.sweep for pod in preparer.sweep(site)}
    for keeper in (each for _, each in policy.projectors if isinstance(each, PodKeeper)):
        followed = [key for key, pod in state.pods.items() if keeper.follows(pod)]
        changes = keeper.reconcile(ClusterKeeperSite(state, policy.node_selector, followed, lambda: None))
        unused |= {each.key for each in changes if isinstance(each, Pod)}
    for key, pod in sorted(state.pods.items()):
        if key in unused:
            yield ReleaseStep(POD, pod, "delete")
        elif pod.namespace == RESERVATIONS and RESERVED_SLOT in pod.labels and not pod.terminating:
            why = "its GPU is in use; release again once the pods that share it have ended"
            yield LeftAlone(title(POD.name, pod), why)
