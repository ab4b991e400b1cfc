"""Works out claims, job states and members from the facts alone."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.fold.jobs.absentees import with_absentees
from moorage.core.fold.jobs.backlog import Ticket, front, in_line, ticket_of
from moorage.core.fold.jobs.charter import ResolvedJob, goes_by_its_eldest, resolve_job
from moorage.core.fold.jobs.claims import JobId, ownership_of
from moorage.core.fold.jobs.crew import JobPods
from moorage.core.fold.jobs.drafting import admission_status_of, job_state_of
from moorage.core.fold.jobs.following import plain_member
from moorage.core.fold.jobs.gathering import eldest, lead_of
from moorage.core.fold.jobs.settling import job_pods_member
from moorage.core.framework.jobs import Lookup
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import EMPTY, ClusterState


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
    known: list[tuple[ResolvedJob, JobPods, str, Ticket | None]] = []
    lines: dict[str, list[Ticket]] = defaultdict(list)
    for job, keys in pods_by_job.items():
        first = eldest(keys, state)
        if resolved := resolve_job(job, [first] if goes_by_its_eldest(job, policy) else keys, state, policy):
            resolved = with_absentees(resolved, admission_status_of(resolved, state))
            job_pods = JobPods.of(keys, resolved, state, policy)
            if ticket := ticket_of(resolved, job_pods, admission_status_of(resolved, state)):
                lines[job.namespace].append(ticket)
            known.append((resolved, job_pods, first, ticket))
    backlogs = {namespace: tuple(sorted(tickets)) for namespace, tickets in lines.items()}
    ahead = {key for backlog in backlogs.values() for key in front(backlog)}
    members, jobs = dict[str, Member](), {}
    for found, job_pods, first, ticket in known:
        resolved, job = in_line(found, behind=ticket is not None and ticket.job not in ahead), found.id
        job_state = jobs[job.key] = job_state_of(
            resolved, job_pods, admission_status_of(resolved, state), lead_of(first, job.key, state), policy, None
        )
        members |= {key: job_pods_member(state.pods[key], job_state, state, policy) for key in pods_by_job[job]}
        for key, role, index in job_state.expected_keys():
            members[key] = job_state.expected_member(role, index, state) or members[key]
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
        state, members=HashTrieMap(members), jobs=HashTrieMap(jobs), readers=indexed, backlogs=HashTrieMap(backlogs)
    )
