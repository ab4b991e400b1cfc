"""Lets go of jobs and gated pods. Nothing here suspends a job or touches the templates of one that runs."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.fold.jobs.building import job_pod_of, resolve_job
from moorage.core.fold.jobs.mutations import Changed, restore, resume, ungate
from moorage.core.fold.jobs.ownership import ownership_of
from moorage.core.framework.jobs import JobKind, Lookup
from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.job import ENDED, RELEASED, REQUEUED
from moorage.core.model.objects import POD
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.release.steps import Left, Step, title
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobId, ResolvedJob

_ANNOTATIONS = ("metadata", "annotations")


def for_jobs(state: ClusterState, policy: Policy, others: Collection[str]) -> Iterator[Step | Left]:
    """A job with one of the labels in `others` is another system's to resume."""
    for kind in (kind for kind in policy.job_kinds.values() if kind.suspend):
        for _, found in sorted(state.objects(kind.kind.id).items()):
            resolved = resolve_job(JobId(kind.name, found.namespace, found.name), (), state, policy)
            if resolved and not (resolved.job.outcome or found.terminating):
                yield from _for_job(resolved, kind, theirs=any(label in resolved.source.labels for label in others))


def _for_job(resolved: ResolvedJob, kind: JobKind, *, theirs: bool) -> Iterator[Step | Left]:
    source, job, name = resolved.source, resolved.job, title(kind.name, resolved.source)
    if REQUEUED in source.annotations and (theirs or resolved.terms.queue or ENDED in source.annotations):
        yield Step(kind.kind, source, f"remove {REQUEUED}", _forget_requeueing)
    elif REQUEUED in source.annotations:
        yield Step(kind.kind, source, "resume", partial(resume, kind=kind))
    if source.problem and resolved.terms.queue:
        yield Left(name, f"it cannot be read: {source.problem}")
    elif job.edited and not job.suspended:
        if RELEASED not in source.annotations:
            yield Step(kind.kind, source, f"add {RELEASED}", _mark)
        yield Left(name, "it runs, so it keeps what its admission changed in its templates")
    elif job.suspended and resolved.terms.queue and RELEASED not in source.annotations:
        why = _why_suspended(resolved)
        action = ", ".join(filter(None, ("restore" if job.edited else "", "" if why else "resume")))
        if action:
            yield Step(kind.kind, source, action, partial(_let_go, kind=kind, resumed=not why))
        if why:
            yield Left(name, f"it stays suspended: {why}")
    elif job.edited:
        yield Step(kind.kind, source, "restore", partial(restore, kind=kind))


def _why_suspended(resolved: ResolvedJob) -> str:
    """Say why, unless it is only that it waits for admission."""
    if ended := resolved.source.annotations.get(ENDED):
        return ended
    if resolved.terms.halt:
        return resolved.terms.halt.message
    admission_status = _admission(resolved)
    has_started = admission_status and (resolved.job.edited or admission_status.ready_changed is not None)
    return "somebody suspended it while it was admitted" if has_started else ""


def _admission(resolved: ResolvedJob) -> AdmissionStatus | None:
    admission_status = resolved.terms.recorded
    return admission_status if admission_status and admission_status.holds_quota else None


def _let_go(job: dict[str, Any], kind: JobKind, *, resumed: bool) -> Changed | None:
    """The mark lands with the last change, so that a second release neither misses the job nor overrules its owner."""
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


def _mark(job: dict[str, Any]) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, RELEASED)):
        return None
    set_path(job, (*_ANNOTATIONS, RELEASED), "true")
    return Changed.OBJECT


def _forget_requeueing(job: dict[str, Any]) -> Changed | None:
    if get_path(job, (*_ANNOTATIONS, REQUEUED)) is None:
        return None
    set_path(job, (*_ANNOTATIONS, REQUEUED), None)
    return Changed.OBJECT


def for_gates(state: ClusterState, policy: Policy) -> Iterator[Step | Left]:
    lookup = Lookup(state.objects)
    claims = {
        key: claim for key, pod in state.pods.items() if (claim := ownership_of(pod, policy, lookup)) and claim.job
    }
    state = replace(state, claims=HashTrieMap(claims))
    pods_by_job: dict[JobId, list[str]] = defaultdict(list)
    for key, claim in sorted(claims.items()):
        assert claim.job is not None
        pods_by_job[claim.job].append(key)
    for job, keys in pods_by_job.items():
        gated = [pod for pod in map(state.pods.__getitem__, keys) if pod.gates and not pod.terminating]
        if not gated or (resolved := resolve_job(job, keys, state, policy)) is None:
            continue
        terms, admission_status = resolved.terms, _admission(resolved)
        for pod in (pod for pod in gated if terms.gate in pod.gates):
            if terms.halt:
                yield Left(title(POD.name, pod), f"it stays gated: {terms.halt.message}")
                continue
            # The rest of an admitted group goes where its first pods went.
            grant = admission_status.grant(job_pod_of(pod, resolved, state, policy).role) if admission_status else None
            admitted = partial(ungate, gate=terms.gate, grant=grant, marks=terms.marks) if grant else None
            lift = admitted or partial(_lift, gate=terms.gate, marks=terms.marks)
            yield Step(POD, pod, f"lift the gate {terms.gate}", lift)


def _lift(pod: dict[str, Any], gate: str, marks: Collection[str]) -> Changed | None:
    """With the marks, whoever admits work next would take it for a trespasser."""
    if changed := ungate(pod, gate, Grant(role="", count=1), {}):
        for label in marks:
            set_path(pod, ("metadata", "labels", label), None)
    return changed
