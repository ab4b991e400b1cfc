"""What each event means for jobs: the fold's way in to claims, dossiers and members."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from moorage.core.events import Admit, Evict
from moorage.core.extensions.jobs import Lookup, Phase
from moorage.core.indexes import put, put_member
from moorage.core.jobs import tenures
from moorage.core.jobs.charter import goes_by_its_eldest
from moorage.core.jobs.claims import JobId, OwnerId, bears_on_claims, claim_of, may_claim
from moorage.core.jobs.crew import Presence
from moorage.core.jobs.dossier import Dossier
from moorage.core.jobs.orphans import follow_owners, remember_terms, with_former_terms
from moorage.core.jobs.settling import NO_READS, refile, settle
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.stage import Founding, Stage, Step
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state import DEFERRAL, ClusterState


def follow_pod(state: ClusterState, key: str, policy: Policy, *, reclaim: bool = False) -> ClusterState:
    """`reclaim` says that it may have another job than it had."""
    pod, old = state.pods.get(key), state.claims.get(key)
    if old is None and not (pod and reclaim and may_claim(pod, policy)):
        return put_member(state, key, plain_member(pod, state, policy, claimed=False) if pod else None, policy)
    new = old if pod else None
    if pod and reclaim:
        new = claim_of(pod, policy, Lookup(state.objects), state.orphans.get(key))
    if new != old:
        state = follow_owners(state, key, old, new)
        readers = refile(state.readers, key, old.reads if old else NO_READS, new.reads if new else NO_READS)
        state = replace(state, claims=put(state.claims, key, new), readers=readers)
    if not (pod and new and new.job and not pod.node):
        state = replace(state, seats=state.seats.discard(key)) if key in state.seats else state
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
    jobs = {state.jobs[key].charter.id for key in readers if key in state.jobs}
    if (job_kind := policy.job_kinds.get(kind)) and not job_kind.part:
        jobs.add(JobId(job_kind.name, changed.namespace, changed.name))
    pods = sorted(key for key in readers if key in state.claims) if bears_on_claims(old, new, policy) else []
    if new and new.terminating:
        # Settling its job takes the pods' flavors away, so their terms are recorded first.
        owner = OwnerId(kind, new.name)
        for key in (key for key in pods if owner in state.claims[key].owners):
            state = remember_terms(state, key, owner)
    for job in sorted(jobs):
        state = settle(state, job, policy, recharter=True)
    for key in pods:
        if state.claims[key].orphan and (workload := state.members[key].workload_key) and workload in state.deferrals:
            state = replace(
                state, deferrals=state.deferrals.remove(workload), trail=state.trail.then(DEFERRAL, workload)
            )
        state = follow_pod(state, key, policy, reclaim=True)
    return state


def plain_member(pod: Pod, state: ClusterState, policy: Policy, *, claimed: bool = True) -> Member:
    """Unless it is or was `claimed`, its member follows from the pod alone."""
    claim = state.claims.get(pod.key) if claimed else None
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
    dossier = state.jobs[member.job]
    return put_member(state, place.pod, dossier.expected_member(*dossier.numbered(place.pod), state), policy)


def unseat_if_idle(state: ClusterState, pod: str, policy: Policy) -> ClusterState:
    """After this pod's bind has failed, free the room of its job's expected pods if no real one is placed.

    They would otherwise keep room that they cannot use, while the pod that brings them waits for some.
    """
    member = state.members.get(pod)
    dossier = state.jobs.get(member.job) if member else None
    if dossier and dossier.phase is Phase.FREE and not dossier.crew.count(Presence.PLACED):
        for key in [key for key, _, _ in dossier.expected_keys() if key in state.assumed]:
            state = seat(state, Binding(key, state.members[key].pod.uid, ""), None, policy)
    return state


def admit(state: ClusterState, decision: Admit, policy: Policy) -> ClusterState:
    dossier = state.jobs.get(decision.workload)
    if dossier is None or dossier.phase is not Phase.WAITING:
        return state
    for place in decision.places:
        state = assume(state, place, place.node)
    decided = state.tenures.insert(dossier.key, tenures.admitted(dossier, decision, state.time))
    return settle(replace(state, tenures=decided), dossier.charter.id, policy)


def stop(state: ClusterState, evict: Evict, policy: Policy) -> ClusterState:
    """End the tenure of each admitted job that it strikes."""
    if evict.spares_job:
        return state
    struck = {member.job for victim in evict.victims if (member := state.members.get(victim.pod))}
    roster = state.workloads.get(evict.workload) if evict.hold else None
    rival = roster.workload().queue if roster else ""
    for key in sorted(struck if evict.hold else {*struck, evict.workload}):
        if (dossier := state.jobs.get(key)) and dossier.phase is Phase.ADMITTED:
            decided = state.tenures.insert(key, tenures.stopped(dossier, evict, rival, state.time))
            state = settle(replace(state, tenures=decided), dossier.charter.id, policy)
    return state


def stage(state: ClusterState, workload: str, step: Step, policy: Policy) -> ClusterState:
    stages = state.stages.insert(workload, Stage(step, state.time))
    state = replace(state, stages=stages, trail=state.trail.then(DEFERRAL, workload))
    return settle(state, state.jobs[workload].charter.id, policy) if workload in state.jobs else state


def found(state: ClusterState, dossier: Dossier, policy: Policy) -> ClusterState:
    """Only a decision founds a job, since until all kinds are listed its pods may be read wrongly."""
    if not (dossier.lead and goes_by_its_eldest(dossier.charter.id, policy)) or dossier.key in state.foundings:
        return state
    founding = Founding(dossier.charter.source.created, dossier.lead.reading.queue, dossier.lead.reading.accounts)
    return replace(state, foundings=state.foundings.insert(dossier.key, founding))


def resume(state: ClusterState, policy: Policy) -> ClusterState:
    """Note what has changed since the tenures were recorded."""
    for _, dossier in sorted(state.jobs.items(), key=lambda item: item[0]):
        state = settle(state, dossier.charter.id, policy) if dossier.tenure else state
    return state
