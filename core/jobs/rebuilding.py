"""Works out claims, dossiers and members from the facts alone."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.extensions.jobs import Lookup
from moorage.core.jobs.absentees import with_absentees
from moorage.core.jobs.backlog import Ticket, front, in_line, ticket_of
from moorage.core.jobs.charter import Charter, charter_of, goes_by_its_eldest
from moorage.core.jobs.claims import JobId, claim_of
from moorage.core.jobs.crew import Crew
from moorage.core.jobs.drafting import dossier_of, tenure_of
from moorage.core.jobs.following import plain_member
from moorage.core.jobs.gathering import eldest, lead_of
from moorage.core.jobs.settling import crew_member
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state import EMPTY, ClusterState


def with_members(state: ClusterState, policy: Policy) -> ClusterState:
    claims = {
        key: claim
        for key, pod in state.pods.items()
        if (claim := claim_of(pod, policy, Lookup(state.objects), state.orphans.get(key)))
    }
    state = replace(state, claims=HashTrieMap(claims), members=EMPTY)
    crews: dict[JobId, list[str]] = defaultdict(list)
    for kind in (kind for kind in policy.job_kinds.values() if not kind.part):
        crews.update((JobId(kind.name, each.namespace, each.name), []) for each in state.objects(kind.kind.id).values())
    for key, claim in claims.items():
        if claim.job:
            crews[claim.job].append(key)
    known: list[tuple[Charter, Crew, str, Ticket | None]] = []
    lines: dict[str, list[Ticket]] = defaultdict(list)
    for job, keys in crews.items():
        first = eldest(keys, state)
        if charter := charter_of(job, [first] if goes_by_its_eldest(job, policy) else keys, state, policy):
            charter = with_absentees(charter, tenure_of(charter, state))
            crew = Crew.of(keys, charter, state, policy)
            if ticket := ticket_of(charter, crew, tenure_of(charter, state)):
                lines[job.namespace].append(ticket)
            known.append((charter, crew, first, ticket))
    backlogs = {namespace: tuple(sorted(tickets)) for namespace, tickets in lines.items()}
    ahead = {key for backlog in backlogs.values() for key in front(backlog)}
    members, jobs = dict[str, Member](), {}
    for found, crew, first, ticket in known:
        charter, job = in_line(found, behind=ticket is not None and ticket.job not in ahead), found.id
        dossier = jobs[job.key] = dossier_of(
            charter, crew, tenure_of(charter, state), lead_of(first, job.key, state), policy, None
        )
        members |= {key: crew_member(state.pods[key], dossier, state, policy) for key in crews[job]}
        for key, role, index in dossier.expected_keys():
            members[key] = dossier.expected_member(role, index, state) or members[key]
    for key, pod in state.pods.items():
        members[key] = members.get(key) or plain_member(pod, state, policy)
    readers: dict[Any, dict[str, bool]] = defaultdict(dict)
    reads = {key: claim.reads for key, claim in claims.items()} | {
        key: each.charter.reads for key, each in jobs.items()
    }
    for reader in reads:
        for read in reads[reader]:
            readers[read][reader] = True
    indexed = HashTrieMap({read: HashTrieMap(found) for read, found in readers.items()})
    return replace(
        state, members=HashTrieMap(members), jobs=HashTrieMap(jobs), readers=indexed, backlogs=HashTrieMap(backlogs)
    )
