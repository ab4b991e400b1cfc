"""Bounds the expected pods of a namespace's large jobs, since a few lines of a manifest call for thousands of those.

Such jobs stand in line. Those at its front are tried as usual, and the rest have an obstacle until they get there.
"""

from bisect import bisect_left
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.fold.jobs.crew import ARRIVED, JobPods, PodPhase
from moorage.core.fold.jobs.treatment import MOST_EXPECTED
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.pod import Cause
from moorage.core.reasons import WAITING_IN_LINE

MOST_IN_A_NAMESPACE = 50_000
# A job of so many pods costs no more than its manifest could in other ways.
SMALL = 100

_BEHIND = Cause(
    WAITING_IN_LINE,
    f"its namespace's large jobs are tried {MOST_IN_A_NAMESPACE:,} pods at a time, and others are ahead",
)


class Ticket(NamedTuple):
    rank: tuple[bool, int, float]
    job: str
    pods: int


# In order.
Backlog = tuple[Ticket, ...]


def ticket_of(resolved: ResolvedJob, job_pods: JobPods, admission_status: AdmissionStatus | None) -> Ticket | None:
    """It does not depend on the job's place in line."""
    job, terms = resolved.job, resolved.terms
    if (pods := sum(role.left for role in job.roles)) <= SMALL:
        return None
    if job.outcome or resolved.source.terminating or terms.halt or terms.obstacle not in (None, _BEHIND):
        return None
    if terms.queue:
        if admission_status and (admission_status.ended or (admission_status.grants and not admission_status.stop)):
            return None
    elif job.suspended or not job_pods.count(PodPhase.PENDING, PodPhase.PLACED, ours=True):
        return None
    else:
        later = (role for role in job.roles if role.later)
        pods = sum(max(min(role.minimum, role.left) - job_pods.count(*ARRIVED, role=role.name), 0) for role in later)
    priority = terms.implied_priority if terms.priority is None else terms.priority
    rank = (not job_pods.count(PodPhase.PLACED), -priority, resolved.source.created)
    return Ticket(rank, resolved.id.key, pods) if SMALL < pods <= MOST_EXPECTED else None


def exchanged(backlog: Backlog, old: Ticket | None, new: Ticket | None) -> Backlog:
    tickets = list(backlog)
    if old:
        del tickets[bisect_left(tickets, old)]
    if new:
        tickets.insert(bisect_left(tickets, new), new)
    return tuple(tickets)


def front(backlog: Backlog) -> set[str]:
    """One that is too large for what is left holds up no smaller one."""
    jobs, room = set(), MOST_IN_A_NAMESPACE
    for ticket in backlog:
        if ticket.pods <= room:
            jobs.add(ticket.job)
            room -= ticket.pods
    return jobs


def in_line(resolved: ResolvedJob, *, behind: bool) -> ResolvedJob:
    if behind == (resolved.terms.obstacle is _BEHIND):
        return resolved
    return resolved._replace(terms=replace(resolved.terms, obstacle=_BEHIND if behind else None))
