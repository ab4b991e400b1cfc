"""Brings one job's job state and its members up to date, redoing only what a change has touched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.fold.indexes import put, put_member
from moorage.core.fold.jobs import tenures
from moorage.core.fold.jobs.absentees import with_absentees
from moorage.core.fold.jobs.backlog import Ticket, exchanged, front, in_line, ticket_of
from moorage.core.fold.jobs.charter import ResolvedJob, goes_by_its_eldest, is_made_of_pods, resolve_job
from moorage.core.fold.jobs.claims import JobId, Reads
from moorage.core.fold.jobs.crew import JobPods, PodPhase, job_pod_of
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.fold.jobs.drafting import admission_status_of, job_state_of
from moorage.core.fold.jobs.gathering import Lead, eldest, lead_of, progressed
from moorage.core.fold.jobs.orphans import with_former_terms
from moorage.core.framework.jobs import Phase
from moorage.core.model.pod import Pod
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import EMPTY, JOB, ClusterState

NO_READS: Reads = frozenset()


def job_pods_member(pod: Pod, job_state: JobState, state: ClusterState, policy: Policy) -> Member:
    if pod.key in state.overdue:
        return Member(policy.seen(pod, state), None, job_state.key)
    member = state.ownerships[pod.key].applied(job_state.member(policy.seen(pod, state), state, policy))
    return with_former_terms(member, state, policy) if state.orphans else member


def settle(
    state: ClusterState,
    job: JobId,
    policy: Policy,
    *,
    pod: Pod | None = None,
    leaving: str = "",
    resolve_again: bool = False,
) -> ClusterState:
    old = state.jobs.get(job.key)
    job_pods = old.pods if old else JobPods()
    job_pods = job_pods.having(leaving, None) if leaving else job_pods
    first = _eldest(old, job_pods, pod, state)
    resolved = old.resolved if old else None
    if goes_by_its_eldest(job, policy):
        if job.key in state.pinned_queues and (not first or state.pods[first].finished):
            state = replace(state, pinned_queues=state.pinned_queues.remove(job.key))
        if resolve_again or not (old and old.lead and old.lead.pod == first) or (pod and pod.key == first):
            resolved = _renewed(resolved, resolve_job(job, filter(None, [first]), state, policy))
    elif old is None or resolve_again or is_made_of_pods(job, policy):
        resolved = _renewed(resolved, resolve_job(job, _with(job_pods, pod), state, policy))
    if resolved is None:
        if old is None:
            return state
        state, moved = _line_up(state, job, old, None)
        return _settle_all(_close(state, old, leaving, policy), moved, policy)
    resolved = with_absentees(resolved, admission_status_of(resolved, state))
    recounted = old is not None and _counts_by(old.resolved) != _counts_by(resolved)
    job_pods = JobPods.of(job_pods.by_key, resolved, state, policy) if recounted else job_pods
    job_pods = job_pods.having(pod.key, job_pod_of(pod, resolved, state, policy)) if pod else job_pods
    if (admission_status := admission_status_of(resolved, state)) and (
        seen := tenures.sighted(admission_status, resolved, state.time)
    ) is not admission_status:
        state, admission_status = (
            replace(state, admission_statuses=state.admission_statuses.insert(job.key, seen)),
            seen,
        )
    state, moved = _line_up(state, job, old, ticket := ticket_of(resolved, job_pods, admission_status))
    resolved = in_line(resolved, behind=ticket is not None and job.key not in front(state.backlogs[job.namespace]))
    state, lead = _led(state, first, resolved, job_pods)
    if (
        old
        and pod is None
        and old.resolved is resolved
        and old.pods is job_pods
        and (old.admission_status, old.lead) == (admission_status, lead)
    ):
        # What mirrors it may have changed all the same.
        return replace(state, change_log=state.change_log.then(JOB, job.key))
    new = job_state_of(resolved, job_pods, admission_status, lead, policy, old)
    state = _file(state, job.key, old, new)
    state = _renew_expected(state, old, new, pod, policy)
    everybody = recounted or (old is not None and old.overrides != new.overrides)
    for key in sorted(job_pods.by_key) if everybody else [pod.key] if pod else ():
        state = put_member(state, key, job_pods_member(state.pods[key], new, state, policy), policy)
    return _settle_all(state, moved, policy)


def _line_up(
    state: ClusterState, job: JobId, old: JobState | None, new: Ticket | None
) -> tuple[ClusterState, list[str]]:
    """Also name the other jobs that have thereby come to the front of the line, or left it."""
    if (former := ticket_of(old.resolved, old.pods, old.admission_status) if old else None) == new:
        return state, []
    after = exchanged(before := state.backlogs.get(job.namespace, ()), former, new)
    moved = (front(before) ^ front(after)) - {job.key}
    return replace(state, backlogs=put(state.backlogs, job.namespace, after or None)), sorted(moved)


def _settle_all(state: ClusterState, jobs: Iterable[str], policy: Policy) -> ClusterState:
    for key in jobs:
        state = settle(state, state.jobs[key].resolved.id, policy) if key in state.jobs else state
    return state


def _renewed(former: ResolvedJob | None, made: ResolvedJob | None) -> ResolvedJob | None:
    return former if made == former else made


def _eldest(old: JobState | None, job_pods: JobPods, pod: Pod | None, state: ClusterState) -> str:
    former, others = old.lead.pod if old and old.lead else "", [pod.key] if pod else []
    if former and (former not in job_pods.by_key or former in others):
        return eldest(_with(job_pods, pod), state)
    return eldest([*filter(None, [former]), *others], state) if others else former


def _led(state: ClusterState, first: str, resolved: ResolvedJob, job_pods: JobPods) -> tuple[ClusterState, Lead | None]:
    lead = lead_of(first, resolved.id.key, state)
    if lead and (stage := progressed(lead, resolved, job_pods, state)) != lead.stage:
        return replace(state, stages=put(state.stages, resolved.id.key, stage)), lead._replace(stage=stage)
    return state, lead


def _with(job_pods: JobPods, pod: Pod | None) -> Iterator[str]:
    yield from job_pods.by_key
    if pod and pod.key not in job_pods.by_key:
        yield pod.key


def _counts_by(resolved: ResolvedJob) -> object:
    labels = [(role.name, role.labels, role.exclusive) for role in resolved.job.roles if role.labels or role.exclusive]
    return bool(resolved.terms.queue), labels, resolved.since


def _close(state: ClusterState, old: JobState, leaving: str, policy: Policy) -> ClusterState:
    """Any pods that it still has are claimed anew straight after."""
    state = _file(
        replace(
            state, admission_statuses=state.admission_statuses.discard(old.key), stages=state.stages.discard(old.key)
        ),
        old.key,
        old,
        None,
    )
    for key, _, _ in old.expected_keys():
        state = put_member(replace(state, assumed=state.assumed.discard(key)), key, None, policy)
    return state


def _file(state: ClusterState, key: str, old: JobState | None, new: JobState | None) -> ClusterState:
    reads = (each.resolved.reads if each else NO_READS for each in (old, new))
    readers = refile(state.readers, key, *reads)
    return replace(state, jobs=put(state.jobs, key, new), readers=readers, change_log=state.change_log.then(JOB, key))


def _renew_expected(
    state: ClusterState, old: JobState | None, new: JobState, arrived: Pod | None, policy: Policy
) -> ClusterState:
    job_pod = new.pods.by_key[arrived.key] if arrived else None
    waits_in = (
        job_pod.slot if job_pod and job_pod.phase is PodPhase.PENDING and (job_pod.ours or job_pod.grouped) else None
    )
    for slot, index in _stale(old, new):
        key, expected = new.expected_key(slot, index), new.expected.get(slot)
        keeps_room = expected and max(expected.first, expected.yielded) <= index < expected.end
        if (node := state.assumed.get(key)) and not (keeps_room and new.phase is not Phase.WAITING):
            state = replace(state, assumed=state.assumed.remove(key))
            if arrived and slot == waits_in:
                state = replace(state, nominated_nodes=state.nominated_nodes.insert(arrived.key, node))
        state = put_member(state, key, new.expected_member(slot, index, state), policy)
    return state


def _stale(old: JobState | None, new: JobState) -> Iterator[tuple[str, int]]:
    """Yield the expected pods that may have come, gone or changed."""
    before = old.expected if old else {}
    for slot in dict.fromkeys([*before, *new.expected]):
        was, now = before.get(slot), new.expected.get(slot)
        spans: Iterable[tuple[int, int]] = [(each.first, each.end) for each in (was, now) if each]
        if old and was and now and was.model == now.model and old.resolved.source.uid == new.resolved.source.uid:
            spans = [(min(pair), max(pair)) for pair in zip(was[1:], now[1:], strict=True)]
        yield from ((slot, index) for index in sorted({index for span in spans for index in range(*span)}))


def refile(readers: HashTrieMap[Any, Any], reader: str, old: Reads, new: Reads) -> HashTrieMap[Any, Any]:
    for read in old - new:
        rest = readers[read].remove(reader)
        readers = readers.insert(read, rest) if rest else readers.remove(read)
    for read in new - old:
        readers = readers.insert(read, readers.get(read, EMPTY).insert(reader, True))
    return readers
