"""Which pods a job is expected to have, and what they will look like. The planner holds room and quota for them.

A job that waits for admission expects all its pods, and an admitted one those that have no node yet. Any other job
expects two sorts: pods that its operator creates only once others run, such as a launcher; and replacements for the
members that a running gang has lost, which an operator may create only after a backoff.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.extensions.jobs import JobKind, Phase
from moorage.core.jobs.claims import Heritage
from moorage.core.jobs.crew import ARRIVED, Presence
from moorage.core.jobs.dossier import Dossier, Expected
from moorage.core.jobs.treatment import MOST_EXPECTED, too_large, unganged, with_annotators
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.tenure import Ground
from moorage.core.model.workload import WHOLE, Member, PodSet
from moorage.core.policy import Policy
from moorage.core.reasons import STOPPING


class _Span(NamedTuple):
    """The expected pods of a role, or of one of its exclusive groups. `Expected` describes the numbers."""

    role: Role
    group: str
    first: int
    yielded: int
    end: int


def expected_pods(dossier: Dossier, policy: Policy, models: Mapping[str, Member]) -> dict[str, Expected]:
    """Return them by slot. `models` are those from before, if they still hold, and only spare work."""
    expected = {}
    for span in _spans(dossier):
        if span.first < span.end:
            slot = span.role.slot(span.group)
            model = models.get(slot) or _model(dossier, span, policy)
            expected[slot] = Expected(model, span.first, span.yielded, span.end)
    return expected


def _spans(dossier: Dossier) -> Iterator[_Span]:
    if dossier.phase is Phase.WAITING:
        return _awaiting_admission(dossier)
    if dossier.phase is Phase.ADMITTED:
        return _admitted(dossier)
    treatment = dossier.treatment
    held_back = treatment.memberships[WHOLE].obstacle or (treatment.reading and treatment.reading.obstacle)
    return _of_a_free_job(dossier) if dossier.phase is Phase.FREE and not held_back else iter(())


def _awaiting_admission(dossier: Dossier) -> Iterator[_Span]:
    roles = dossier.charter.job.roles
    if _refusal(dossier):
        # One pod is enough to carry the reason.
        yield from (_Span(role, "", 0, 0, 1) for role in roles[:1])
        return
    for role in roles:
        yield from (_Span(role, group, 0, 0, size) for group, size in _groups(dossier, role, role.left))


def _admitted(dossier: Dossier) -> Iterator[_Span]:
    crew, grants = dossier.crew, dossier.treatment.grants
    for role in dossier.charter.job.roles:
        if role.name not in grants:
            continue
        for group, size in _groups(dossier, role, min(role.left, grants[role.name].count, MOST_EXPECTED)):
            slot = role.slot(group)
            first = crew.count(Presence.PLACED, Presence.LEAVING, slot=slot)
            yield _Span(role, group, first, first + crew.count(Presence.PENDING, slot=slot, ours=True), size)


def _of_a_free_job(dossier: Dossier) -> Iterator[_Span]:
    for role in dossier.charter.job.roles:
        if role.name not in dossier.treatment.memberships:
            continue
        needed = _needed_later(dossier, role) if role.later else _needed_to_go_on(dossier, role)
        for group, size in _groups(dossier, role, min(needed, role.left)):
            first = dossier.crew.count(*ARRIVED, slot=role.slot(group))
            yield _Span(role, group, first, first, size)


def _needed_later(dossier: Dossier, role: Role) -> int:
    """Return how many pods of a `later` role need room, which is none until the job has others."""
    roles, crew, gang = dossier.charter.job.roles, dossier.crew, dossier.treatment.gangs.get(role.name)
    stage = [other for other in roles if other.after == role.after]
    early = [other for other in stage if not other.later]
    # Where all of a job's roles come later, any of its pods calls for them.
    names: list[str | None] = [other.name for other in early or (stage if role.exclusive else ())]
    counts = (
        crew.count(Presence.PENDING, Presence.PLACED, role=name, ours=not gang, grouped=bool(gang))
        for name in names or [None]
    )
    if not any(counts):
        return 0
    # A gang that is not the job's own counts on them only as far as the other pods fall short of its size.
    return gang.minimum - sum(other.left for other in early) if gang else role.minimum


def _needed_to_go_on(dossier: Dossier, role: Role) -> int:
    """Return how many pods of this role a gang that runs must have. It is 0 if it does not run, or needs none."""
    charter, treatment, crew = dossier.charter, dossier.treatment, dossier.crew
    gang = treatment.gangs.get(role.name)
    if not isinstance(charter.kind, JobKind) or treatment.start_only or (gang and treatment.reading):
        return 0
    if gang:
        return gang.minimum if crew.count(Presence.PLACED, grouped=True) else 0
    if (whole := treatment.memberships[role.name].minimum) <= 1:
        return 0
    stage = [other.name for other in charter.job.roles if other.after == role.after]
    if not any(crew.count(Presence.PLACED, role=name, ours=True) for name in stage):
        return 0
    return whole if len(stage) == 1 else role.minimum


def _groups(dossier: Dossier, role: Role, pods: int) -> list[tuple[str, int]]:
    """Divide so many pods among the role's exclusive groups, if it has any, with those that are done last."""
    if role.exclusive is None or not role.count:
        return [("", pods)]
    size = role.count // len(role.exclusive.groups)

    def succeeded(group: str) -> int:
        return dossier.crew.count(Presence.SUCCEEDED, slot=role.slot(group))

    return [(group, size) for group in sorted(role.exclusive.groups, key=succeeded)[: pods // size]]


def _refusal(dossier: Dossier) -> Cause | None:
    """Say why a waiting job cannot be admitted, whatever the quota."""
    terms, tenure = dossier.charter.terms, dossier.tenure
    if cause := terms.halt or terms.obstacle:
        return cause
    if tenure and tenure.ended and tenure.stop:
        return Cause(tenure.stop.ground.value, tenure.stop.message)
    if old := dossier.crew.stuck_in_the_way():
        return Cause(STOPPING, f"it can start again only once its old pod {old[0]} has finished terminating")
    return too_large() if sum(role.left for role in dossier.charter.job.roles) > MOST_EXPECTED else None


def _model(dossier: Dossier, span: _Span, policy: Policy) -> Member:
    """Return the member that each of these expected pods is a copy of."""
    charter, treatment, tenure, role = dossier.charter, dossier.treatment, dossier.tenure, span.role
    source, terms, grant = charter.source, charter.terms, treatment.grants.get(role.name)
    requeued = tenure.stop.time if tenure and tenure.stop and tenure.stop.ground is Ground.NOT_READY else None
    label = {charter.kind.label: charter.id.name} if charter.kind.label and not charter.kind.name_of else {}
    pod = replace(
        terms.as_created(role.name, role.template),
        labels={**role.template.labels, **label, **role.labels},
        created=requeued or source.created,
        priority=terms.implied_priority if terms.priority is None else terms.priority,
        expected=True,
    )
    if role.exclusive and span.group:
        pod = role.exclusive.confine(pod, span.group)
    membership = treatment.gangs.get(role.name) or treatment.memberships[role.name]
    if dossier.phase is Phase.WAITING:
        sets = tuple(PodSet(each.name, each.left) for each in charter.job.roles)
        membership = replace(
            membership,
            minimum=max(sum(each.minimum for each in sets), 1),
            pod_sets=sets,
            pod_set=role.name,
            obstacle=_refusal(dossier),
            topology=terms.topology,
            admission="Wanted",
        )
    elif grant:
        pod, membership = grant.confine(pod), unganged(membership)
    elif not role.later:
        # The job may be about to fail for the loss, so nobody is evicted until the replacement exists.
        pod, membership = replace(pod, never_preempts=True), replace(membership, replacement=True)
    membership = with_annotators(Heritage.of([source]).below(pod), membership, treatment.queue, policy)
    if treatment.reading:
        pod, membership = treatment.reading.applied(pod, membership)
    return Member(
        pod, treatment.guarded(role.name, membership), dossier.key, terms.exchange.charges(pod.requests, grant)
    )
