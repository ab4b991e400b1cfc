"""Brings one job's dossier and its members up to date, redoing only what a change has touched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.extensions.jobs import Phase
from moorage.core.indexes import put, put_member
from moorage.core.jobs import tenures
from moorage.core.jobs.absentees import with_absentees
from moorage.core.jobs.backlog import Ticket, exchanged, front, in_line, ticket_of
from moorage.core.jobs.charter import Charter, charter_of, goes_by_its_eldest, is_made_of_pods
from moorage.core.jobs.claims import JobId, Reads
from moorage.core.jobs.crew import Crew, Presence, hand_of
from moorage.core.jobs.dossier import Dossier
from moorage.core.jobs.drafting import dossier_of, tenure_of
from moorage.core.jobs.gathering import Lead, eldest, lead_of, progressed
from moorage.core.jobs.orphans import with_former_terms
from moorage.core.model.pod import Pod
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state import EMPTY, JOB, ClusterState

NO_READS: Reads = frozenset()


def crew_member(pod: Pod, dossier: Dossier, state: ClusterState, policy: Policy) -> Member:
    if pod.key in state.overdue:
        return Member(policy.seen(pod, state), None, dossier.key)
    member = state.claims[pod.key].applied(dossier.member(policy.seen(pod, state), state, policy))
    return with_former_terms(member, state, policy) if state.orphans else member


def settle(
    state: ClusterState,
    job: JobId,
    policy: Policy,
    *,
    pod: Pod | None = None,
    leaving: str = "",
    recharter: bool = False,
) -> ClusterState:
    old = state.jobs.get(job.key)
    crew = old.crew if old else Crew()
    crew = crew.having(leaving, None) if leaving else crew
    first = _eldest(old, crew, pod, state)
    charter = old.charter if old else None
    if goes_by_its_eldest(job, policy):
        if job.key in state.foundings and (not first or state.pods[first].finished):
            state = replace(state, foundings=state.foundings.remove(job.key))
        if recharter or not (old and old.lead and old.lead.pod == first) or (pod and pod.key == first):
            charter = _renewed(charter, charter_of(job, filter(None, [first]), state, policy))
    elif old is None or recharter or is_made_of_pods(job, policy):
        charter = _renewed(charter, charter_of(job, _with(crew, pod), state, policy))
    if charter is None:
        if old is None:
            return state
        state, moved = _line_up(state, job, old, None)
        return _settle_all(_close(state, old, leaving, policy), moved, policy)
    charter = with_absentees(charter, tenure_of(charter, state))
    recounted = old is not None and _counts_by(old.charter) != _counts_by(charter)
    crew = Crew.of(crew.hands, charter, state, policy) if recounted else crew
    crew = crew.having(pod.key, hand_of(pod, charter, state, policy)) if pod else crew
    if (tenure := tenure_of(charter, state)) and (seen := tenures.sighted(tenure, charter, state.time)) is not tenure:
        state, tenure = replace(state, tenures=state.tenures.insert(job.key, seen)), seen
    state, moved = _line_up(state, job, old, ticket := ticket_of(charter, crew, tenure))
    charter = in_line(charter, behind=ticket is not None and job.key not in front(state.backlogs[job.namespace]))
    state, lead = _led(state, first, charter, crew)
    if old and pod is None and old.charter is charter and old.crew is crew and (old.tenure, old.lead) == (tenure, lead):
        # What mirrors it may have changed all the same.
        return replace(state, trail=state.trail.then(JOB, job.key))
    new = dossier_of(charter, crew, tenure, lead, policy, old)
    state = _file(state, job.key, old, new)
    state = _renew_expected(state, old, new, pod, policy)
    everybody = recounted or (old is not None and old.treatment != new.treatment)
    for key in sorted(crew.hands) if everybody else [pod.key] if pod else ():
        state = put_member(state, key, crew_member(state.pods[key], new, state, policy), policy)
    return _settle_all(state, moved, policy)


def _line_up(
    state: ClusterState, job: JobId, old: Dossier | None, new: Ticket | None
) -> tuple[ClusterState, list[str]]:
    """Also name the other jobs that have thereby come to the front of the line, or left it."""
    if (former := ticket_of(old.charter, old.crew, old.tenure) if old else None) == new:
        return state, []
    after = exchanged(before := state.backlogs.get(job.namespace, ()), former, new)
    moved = (front(before) ^ front(after)) - {job.key}
    return replace(state, backlogs=put(state.backlogs, job.namespace, after or None)), sorted(moved)


def _settle_all(state: ClusterState, jobs: Iterable[str], policy: Policy) -> ClusterState:
    for key in jobs:
        state = settle(state, state.jobs[key].charter.id, policy) if key in state.jobs else state
    return state


def _renewed(former: Charter | None, made: Charter | None) -> Charter | None:
    return former if made == former else made


def _eldest(old: Dossier | None, crew: Crew, pod: Pod | None, state: ClusterState) -> str:
    former, others = old.lead.pod if old and old.lead else "", [pod.key] if pod else []
    if former and (former not in crew.hands or former in others):
        return eldest(_with(crew, pod), state)
    return eldest([*filter(None, [former]), *others], state) if others else former


def _led(state: ClusterState, first: str, charter: Charter, crew: Crew) -> tuple[ClusterState, Lead | None]:
    lead = lead_of(first, charter.id.key, state)
    if lead and (stage := progressed(lead, charter, crew, state)) != lead.stage:
        return replace(state, stages=put(state.stages, charter.id.key, stage)), lead._replace(stage=stage)
    return state, lead


def _with(crew: Crew, pod: Pod | None) -> Iterator[str]:
    yield from crew.hands
    if pod and pod.key not in crew.hands:
        yield pod.key


def _counts_by(charter: Charter) -> object:
    labels = [(role.name, role.labels, role.exclusive) for role in charter.job.roles if role.labels or role.exclusive]
    return bool(charter.terms.queue), labels, charter.since


def _close(state: ClusterState, old: Dossier, leaving: str, policy: Policy) -> ClusterState:
    """Any pods that it still has are claimed anew straight after."""
    state = _file(
        replace(state, tenures=state.tenures.discard(old.key), stages=state.stages.discard(old.key)), old.key, old, None
    )
    for key, _, _ in old.expected_keys():
        state = put_member(replace(state, assumed=state.assumed.discard(key)), key, None, policy)
    return state


def _file(state: ClusterState, key: str, old: Dossier | None, new: Dossier | None) -> ClusterState:
    reads = (each.charter.reads if each else NO_READS for each in (old, new))
    readers = refile(state.readers, key, *reads)
    return replace(state, jobs=put(state.jobs, key, new), readers=readers, trail=state.trail.then(JOB, key))


def _renew_expected(
    state: ClusterState, old: Dossier | None, new: Dossier, arrived: Pod | None, policy: Policy
) -> ClusterState:
    hand = new.crew.hands[arrived.key] if arrived else None
    waits_in = hand.slot if hand and hand.presence is Presence.PENDING and (hand.ours or hand.grouped) else None
    for slot, index in _stale(old, new):
        key, expected = new.expected_key(slot, index), new.expected.get(slot)
        keeps_room = expected and max(expected.first, expected.yielded) <= index < expected.end
        if (node := state.assumed.get(key)) and not (keeps_room and new.phase is not Phase.WAITING):
            state = replace(state, assumed=state.assumed.remove(key))
            if arrived and slot == waits_in:
                state = replace(state, seats=state.seats.insert(arrived.key, node))
        state = put_member(state, key, new.expected_member(slot, index, state), policy)
    return state


def _stale(old: Dossier | None, new: Dossier) -> Iterator[tuple[str, int]]:
    """Yield the expected pods that may have come, gone or changed."""
    before = old.expected if old else {}
    for slot in dict.fromkeys([*before, *new.expected]):
        was, now = before.get(slot), new.expected.get(slot)
        spans: Iterable[tuple[int, int]] = [(each.first, each.end) for each in (was, now) if each]
        if old and was and now and was.model == now.model and old.charter.source.uid == new.charter.source.uid:
            spans = [(min(pair), max(pair)) for pair in zip(was[1:], now[1:], strict=True)]
        yield from ((slot, index) for index in sorted({index for span in spans for index in range(*span)}))


def refile(readers: HashTrieMap[Any, Any], reader: str, old: Reads, new: Reads) -> HashTrieMap[Any, Any]:
    for read in old - new:
        rest = readers[read].remove(reader)
        readers = readers.insert(read, rest) if rest else readers.remove(read)
    for read in new - old:
        readers = readers.insert(read, readers.get(read, EMPTY).insert(reader, True))
    return readers
