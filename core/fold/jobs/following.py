"""What each event means for jobs: the fold's way in to claims, job states and members."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from moorage.core.events import Admit, Evict
from moorage.core.fold.indexes import put, put_member
from moorage.core.fold.jobs import tenures
from moorage.core.fold.jobs.charter import goes_by_its_eldest
from moorage.core.fold.jobs.claims import JobId, OwnerId, affects_ownership, may_have_job, ownership_of
from moorage.core.fold.jobs.crew import PodPhase
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.fold.jobs.orphans import follow_owners, remember_terms, with_former_terms
from moorage.core.fold.jobs.settling import NO_READS, refile, settle
from moorage.core.framework.jobs import Lookup, Phase
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.stage import PinnedQueue, Stage, Step
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import DEFERRAL, ClusterState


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
        readers = refile(state.readers, key, old.reads if old else NO_READS, new.reads if new else NO_READS)
        state = replace(state, ownerships=put(state.ownerships, key, new), readers=readers)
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
    readers = {*state.readers.get((kind, changed.key), ()), *state.readers.get((kind, ""), ())}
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
    seen = policy.seen(pod, state)
    if state.overdue and pod.key in state.overdue:
        return Member(seen, None)
    former = state.members.get(pod.key)
    if former and former.pod == seen and not claimed:
        return former
    if pod.scheduler not in policy.record.scheduler_names:
        member = Member(seen, None)
    elif claim:
        member = claim.applied(Member(*claim.alone(seen, policy)))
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
    return put_member(state, place.pod, job_state.expected_member(*job_state.numbered(place.pod), state), policy)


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
    decided = state.admission_statuses.insert(job_state.key, tenures.admitted(job_state, decision, state.time))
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
            decided = state.admission_statuses.insert(key, tenures.stopped(job_state, evict, rival, state.time))
            state = settle(replace(state, admission_statuses=decided), job_state.resolved.id, policy)
    return state


def stage(state: ClusterState, workload: str, step: Step, policy: Policy) -> ClusterState:
    stages = state.stages.insert(workload, Stage(step, state.time))
    state = replace(state, stages=stages, change_log=state.change_log.then(DEFERRAL, workload))
    return settle(state, state.jobs[workload].resolved.id, policy) if workload in state.jobs else state


def found(state: ClusterState, job_state: JobState, policy: Policy) -> ClusterState:
    """Only a decision founds a job, since until all kinds are listed its pods may be read wrongly."""
    if (
        not (job_state.lead and goes_by_its_eldest(job_state.resolved.id, policy))
        or job_state.key in state.pinned_queues
    ):
        return state
    founding = PinnedQueue(
        job_state.resolved.source.created, job_state.lead.reading.queue, job_state.lead.reading.accounts
    )
    return replace(state, pinned_queues=state.pinned_queues.insert(job_state.key, founding))


def resume(state: ClusterState, policy: Policy) -> ClusterState:
    """Note what has changed since the admission statuses were recorded."""
    for _, job_state in sorted(state.jobs.items(), key=lambda item: item[0]):
        state = settle(state, job_state.resolved.id, policy) if job_state.admission_status else state
    return state
