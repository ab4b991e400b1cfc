"""What each event means for jobs: the fold's way in to claims, job states and members.

Brings one job's job state and its members up to date, redoing only what a change has touched.

Works out claims, job states and members from the facts alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import Admit, Evict
from moorage.core.fold.indexes import put, put_member
from moorage.core.fold.jobs.admission import admitted, sighted, stopped
from moorage.core.fold.jobs.building import (
    admission_status_of,
    goes_by_its_eldest,
    is_made_of_pods,
    job_pod_of,
    job_pods_of,
    job_state_of,
    resolve_job,
)
from moorage.core.fold.jobs.expected_pods import exchanged, expected_member, front, in_line, ticket_of, with_absentees
from moorage.core.fold.jobs.gang_timeout import eldest, lead_of, progressed
from moorage.core.fold.jobs.members import overridden_member, planner_pod
from moorage.core.fold.jobs.ownership import (
    affects_ownership,
    follow_owners,
    may_have_job,
    own_membership,
    ownership_of,
    remember_terms,
    with_former_terms,
)
from moorage.core.framework.jobs import Lookup, Phase
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.stage import PinnedQueue, Stage, Step
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import DEFERRAL, EMPTY, JOB, ClusterState
from moorage.core.state.jobs import (
    BudgetRequest,
    JobId,
    JobPods,
    JobState,
    OldestPod,
    OwnerId,
    PodPhase,
    Reads,
    ResolvedJob,
)


def follow_pod(state: ClusterState, key: str, policy: Policy, *, reclaim: bool = False) -> ClusterState:
    """`reclaim` says that it may have another job than it had."""
    pod, old = state.pods.get(key), state.ownerships.get(key)
    if old is None and not (pod and reclaim and may_have_job(pod, policy)):
        return put_member(state, key, plain_member(pod, state, policy, claimed=False) if pod else None, policy)
    new = old if pod else None
    if pod and reclaim:
        new = ownership_of(pod, policy, Lookup(state.objects), state.orphans.get(key))
    if new != old:
        state = follow_owners(state, key, old, new)
        readers = refile(state.dependents, key, old.reads if old else NO_READS, new.reads if new else NO_READS)
        state = replace(state, ownerships=put(state.ownerships, key, new), dependents=readers)
    if not (pod and new and new.job and not pod.node):
        state = (
            replace(state, nominated_nodes=state.nominated_nodes.discard(key))
            if key in state.nominated_nodes
            else state
        )
    if old and old.job and not (new and new.job == old.job):
        state = settle(state, old.job, policy, leaving=key)
    if new and new.job:
        return settle(state, new.job, policy, pod=pod)
    return put_member(state, key, plain_member(pod, state, policy) if pod else None, policy)


def follow_object(
    state: ClusterState, kind: str, old: Object[Any] | None, new: Object[Any] | None, policy: Policy
) -> ClusterState:
    changed = new or old
    assert changed is not None
    readers = {*state.dependents.get((kind, changed.key), ()), *state.dependents.get((kind, ""), ())}
    jobs = {state.jobs[key].resolved.id for key in readers if key in state.jobs}
    if (job_kind := policy.job_kinds.get(kind)) and not job_kind.part:
        jobs.add(JobId(job_kind.name, changed.namespace, changed.name))
    pods = sorted(key for key in readers if key in state.ownerships) if affects_ownership(old, new, policy) else []
    if new and new.terminating:
        # Settling its job takes the pods' flavors away, so their terms are recorded first.
        owner = OwnerId(kind, new.name)
        for key in (key for key in pods if owner in state.ownerships[key].owners):
            state = remember_terms(state, key, owner)
    for job in sorted(jobs):
        state = settle(state, job, policy, resolve_again=True)
    for key in pods:
        if (
            state.ownerships[key].orphan
            and (workload := state.members[key].workload_key)
            and workload in state.deferrals
        ):
            state = replace(
                state, deferrals=state.deferrals.remove(workload), change_log=state.change_log.then(DEFERRAL, workload)
            )
        state = follow_pod(state, key, policy, reclaim=True)
    return state


def plain_member(pod: Pod, state: ClusterState, policy: Policy, *, claimed: bool = True) -> Member:
    """Unless it is or was `claimed`, its member follows from the pod alone."""
    claim = state.ownerships.get(pod.key) if claimed else None
    seen = planner_pod(pod, state)
    if state.overdue and pod.key in state.overdue:
        return Member(seen, None)
    former = state.members.get(pod.key)
    if former and former.pod == seen and not claimed:
        return former
    if pod.scheduler not in policy.record.scheduler_names:
        member = Member(seen, None)
    elif claim:
        member = claim.applied(Member(*own_membership(claim, seen, policy)))
    else:
        member = Member(seen, policy.membership(seen, grouping=seen))
    member = with_former_terms(member, state, policy) if state.orphans else member
    return former if former is not None and former == member else member


def assume(state: ClusterState, place: Binding, node: str | None) -> ClusterState:
    allotments = state.allotments.insert(place.pod, place.allotment) if node and place.allotment else state.allotments
    return replace(state, assumed=put(state.assumed, place.pod, node), allotments=allotments)


def seat(state: ClusterState, place: Binding, node: str | None, policy: Policy) -> ClusterState:
    """Give an expected pod room on a node, or take that away."""
    member = state.members.get(place.pod)
    if member is None or member.pod.uid != place.uid:
        return state
    state = assume(state, place, node)
    job_state = state.jobs[member.job]
    return put_member(state, place.pod, expected_member(job_state, *job_state.numbered(place.pod), state), policy)


def unseat_if_idle(state: ClusterState, pod: str, policy: Policy) -> ClusterState:
    """After this pod's bind has failed, free the room of its job's expected pods if no real one is placed.

    They would otherwise keep room that they cannot use, while the pod that brings them waits for some.
    """
    member = state.members.get(pod)
    job_state = state.jobs.get(member.job) if member else None
    if job_state and job_state.phase is Phase.FREE and not job_state.pods.count(PodPhase.PLACED):
        for key in [key for key, _, _ in job_state.expected_keys() if key in state.assumed]:
            state = seat(state, Binding(key, state.members[key].pod.uid, ""), None, policy)
    return state


def admit(state: ClusterState, decision: Admit, policy: Policy) -> ClusterState:
    job_state = state.jobs.get(decision.workload)
    if job_state is None or job_state.phase is not Phase.WAITING:
        return state
    for place in decision.places:
        state = assume(state, place, place.node)
    decided = state.admission_statuses.insert(job_state.key, admitted(job_state, decision, state.time))
    return settle(replace(state, admission_statuses=decided), job_state.resolved.id, policy)


def stop(state: ClusterState, evict: Evict, policy: Policy) -> ClusterState:
    """End the admission status of each admitted job that it strikes."""
    if evict.spares_job:
        return state
    struck = {member.job for victim in evict.victims if (member := state.members.get(victim.pod))}
    workload_pods = state.workloads.get(evict.workload) if evict.hold else None
    rival = workload_pods.workload().queue if workload_pods else ""
    for key in sorted(struck if evict.hold else {*struck, evict.workload}):
        if (job_state := state.jobs.get(key)) and job_state.phase is Phase.ADMITTED:
            decided = state.admission_statuses.insert(key, stopped(job_state, evict, rival, state.time))
            state = settle(replace(state, admission_statuses=decided), job_state.resolved.id, policy)
    return state


def stage(state: ClusterState, workload: str, step: Step, policy: Policy) -> ClusterState:
    stages = state.stages.insert(workload, Stage(step, state.time))
    state = replace(state, stages=stages, change_log=state.change_log.then(DEFERRAL, workload))
    return settle(state, state.jobs[workload].resolved.id, policy) if workload in state.jobs else state


def found(state: ClusterState, job_state: JobState, policy: Policy) -> ClusterState:
    """Only a decision founds a job, since until all kinds are listed its pods may be read wrongly."""
    if (
        not (job_state.oldest_pod and goes_by_its_eldest(job_state.resolved.id, policy))
        or job_state.key in state.pinned_queues
    ):
        return state
    founding = PinnedQueue(
        job_state.resolved.source.created, job_state.oldest_pod.reading.queue, job_state.oldest_pod.reading.accounts
    )
    return replace(state, pinned_queues=state.pinned_queues.insert(job_state.key, founding))


def resume(state: ClusterState, policy: Policy) -> ClusterState:
    """Note what has changed since the admission statuses were recorded."""
    for _, job_state in sorted(state.jobs.items(), key=lambda item: item[0]):
        state = settle(state, job_state.resolved.id, policy) if job_state.admission_status else state
    return state


NO_READS: Reads = frozenset()


def job_pods_member(pod: Pod, job_state: JobState, state: ClusterState, policy: Policy) -> Member:
    if pod.key in state.overdue:
        return Member(planner_pod(pod, state), None, job_state.key)
    member = state.ownerships[pod.key].applied(overridden_member(job_state, planner_pod(pod, state), state, policy))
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
        if resolve_again or not (old and old.oldest_pod and old.oldest_pod.pod == first) or (pod and pod.key == first):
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
    job_pods = job_pods_of(job_pods.by_key, resolved, state, policy) if recounted else job_pods
    job_pods = job_pods.having(pod.key, job_pod_of(pod, resolved, state, policy)) if pod else job_pods
    if (admission_status := admission_status_of(resolved, state)) and (
        seen := sighted(admission_status, resolved, state.time)
    ) is not admission_status:
        state, admission_status = (
            replace(state, admission_statuses=state.admission_statuses.insert(job.key, seen)),
            seen,
        )
    state, moved = _line_up(state, job, old, ticket := ticket_of(resolved, job_pods, admission_status))
    resolved = in_line(resolved, behind=ticket is not None and job.key not in front(state.budget_queues[job.namespace]))
    state, oldest_pod = _led(state, first, resolved, job_pods)
    if (
        old
        and pod is None
        and old.resolved is resolved
        and old.pods is job_pods
        and (old.admission_status, old.oldest_pod) == (admission_status, oldest_pod)
    ):
        # What mirrors it may have changed all the same.
        return replace(state, change_log=state.change_log.then(JOB, job.key))
    new = job_state_of(resolved, job_pods, admission_status, oldest_pod, policy, old)
    state = _file(state, job.key, old, new)
    state = _renew_expected(state, old, new, pod, policy)
    everybody = recounted or (old is not None and old.overrides != new.overrides)
    for key in sorted(job_pods.by_key) if everybody else [pod.key] if pod else ():
        state = put_member(state, key, job_pods_member(state.pods[key], new, state, policy), policy)
    return _settle_all(state, moved, policy)


def _line_up(
    state: ClusterState, job: JobId, old: JobState | None, new: BudgetRequest | None
) -> tuple[ClusterState, list[str]]:
    """Also name the other jobs that have thereby come to the front of the line, or left it."""
    if (former := ticket_of(old.resolved, old.pods, old.admission_status) if old else None) == new:
        return state, []
    after = exchanged(before := state.budget_queues.get(job.namespace, ()), former, new)
    moved = (front(before) ^ front(after)) - {job.key}
    return replace(state, budget_queues=put(state.budget_queues, job.namespace, after or None)), sorted(moved)


def _settle_all(state: ClusterState, jobs: Iterable[str], policy: Policy) -> ClusterState:
    for key in jobs:
        state = settle(state, state.jobs[key].resolved.id, policy) if key in state.jobs else state
    return state


def _renewed(former: ResolvedJob | None, made: ResolvedJob | None) -> ResolvedJob | None:
    return former if made == former else made


def _eldest(old: JobState | None, job_pods: JobPods, pod: Pod | None, state: ClusterState) -> str:
    former, others = old.oldest_pod.pod if old and old.oldest_pod else "", [pod.key] if pod else []
    if former and (former not in job_pods.by_key or former in others):
        return eldest(_with(job_pods, pod), state)
    return eldest([*filter(None, [former]), *others], state) if others else former


def _led(
    state: ClusterState, first: str, resolved: ResolvedJob, job_pods: JobPods
) -> tuple[ClusterState, OldestPod | None]:
    oldest_pod = lead_of(first, resolved.id.key, state)
    if oldest_pod and (stage := progressed(oldest_pod, resolved, job_pods, state)) != oldest_pod.stage:
        return replace(state, stages=put(state.stages, resolved.id.key, stage)), oldest_pod._replace(stage=stage)
    return state, oldest_pod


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
    readers = refile(state.dependents, key, *reads)
    return replace(
        state, jobs=put(state.jobs, key, new), dependents=readers, change_log=state.change_log.then(JOB, key)
    )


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
        state = put_member(state, key, expected_member(new, slot, index, state), policy)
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


def with_members(state: ClusterState, policy: Policy) -> ClusterState:
    claims = {
        key: claim
        for key, pod in state.pods.items()
        if (claim := ownership_of(pod, policy, Lookup(state.objects), state.orphans.get(key)))
    }
    state = replace(state, ownerships=HashTrieMap(claims), members=EMPTY)
    pods_by_job: dict[JobId, list[str]] = defaultdict(list)
    for kind in (kind for kind in policy.job_kinds.values() if not kind.part):
        pods_by_job.update(
            (JobId(kind.name, each.namespace, each.name), []) for each in state.objects(kind.kind.id).values()
        )
    for key, claim in claims.items():
        if claim.job:
            pods_by_job[claim.job].append(key)
    known: list[tuple[ResolvedJob, JobPods, str, BudgetRequest | None]] = []
    lines: dict[str, list[BudgetRequest]] = defaultdict(list)
    for job, keys in pods_by_job.items():
        first = eldest(keys, state)
        if resolved := resolve_job(job, [first] if goes_by_its_eldest(job, policy) else keys, state, policy):
            resolved = with_absentees(resolved, admission_status_of(resolved, state))
            job_pods = job_pods_of(keys, resolved, state, policy)
            if ticket := ticket_of(resolved, job_pods, admission_status_of(resolved, state)):
                lines[job.namespace].append(ticket)
            known.append((resolved, job_pods, first, ticket))
    budget_queues = {namespace: tuple(sorted(tickets)) for namespace, tickets in lines.items()}
    ahead = {key for backlog in budget_queues.values() for key in front(backlog)}
    members, jobs = dict[str, Member](), {}
    for found, job_pods, first, ticket in known:
        resolved, job = in_line(found, behind=ticket is not None and ticket.job not in ahead), found.id
        job_state = jobs[job.key] = job_state_of(
            resolved, job_pods, admission_status_of(resolved, state), lead_of(first, job.key, state), policy, None
        )
        members |= {key: job_pods_member(state.pods[key], job_state, state, policy) for key in pods_by_job[job]}
        for key, role, index in job_state.expected_keys():
            members[key] = expected_member(job_state, role, index, state) or members[key]
    for key, pod in state.pods.items():
        members[key] = members.get(key) or plain_member(pod, state, policy)
    readers: dict[Any, dict[str, bool]] = defaultdict(dict)
    reads = {key: claim.reads for key, claim in claims.items()} | {
        key: each.resolved.reads for key, each in jobs.items()
    }
    for reader in reads:
        for read in reads[reader]:
            readers[read][reader] = True
    indexed = HashTrieMap({read: HashTrieMap(found) for read, found in readers.items()})
    return replace(
        state,
        members=HashTrieMap(members),
        jobs=HashTrieMap(jobs),
        dependents=indexed,
        budget_queues=HashTrieMap(budget_queues),
    )
