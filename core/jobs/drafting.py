"""Draws up a job's dossier: its phase, and the pods that are expected of it."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.extensions.jobs import Phase
from moorage.core.jobs.charter import Charter
from moorage.core.jobs.claims import Heritage
from moorage.core.jobs.crew import ARRIVED, Crew, Presence
from moorage.core.jobs.dossier import Dossier, Expected
from moorage.core.jobs.gathering import TIMED_OUT, Lead, is_dissolved
from moorage.core.jobs.treatment import MOST_EXPECTED, too_large, treatment_of, unganged, with_annotators
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_seconds
from moorage.core.model.reading import Reading
from moorage.core.model.stage import Step
from moorage.core.model.tenure import Ground, Tenure
from moorage.core.model.workload import WHOLE, Member, PodSet
from moorage.core.policy import Policy
from moorage.core.state import ClusterState


def tenure_of(charter: Charter, state: ClusterState) -> Tenure | None:
    decided = state.tenures.get(charter.id.key)
    tenure = decided if decided and decided.uid == charter.source.uid else charter.terms.recorded
    return tenure if charter.terms.queue else None


def dossier_of(
    charter: Charter, crew: Crew, tenure: Tenure | None, lead: Lead | None, policy: Policy, former: Dossier | None
) -> Dossier:
    """`former` only spares work."""
    phase, dissolved = _phase(charter, crew, tenure), is_dissolved(lead, charter, crew)
    reading = _reading(charter, lead)
    if (
        former
        and (former.tenure, former.phase) == (tenure, phase)
        and (former.treatment.reading, former.treatment.dissolved) == (reading, dissolved)
        and _is_alike(former.charter, charter)
    ):
        treatment, models = former.treatment, {role: each.model for role, each in former.expected.items()}
    else:
        treatment, models = treatment_of(charter, tenure, phase, policy, reading, dissolved=dissolved), {}
    dossier = Dossier(charter, crew, tenure, phase, treatment, {}, lead)
    expected = {
        role.name: Expected(models.get(role.name) or _expected_model(dossier, role, policy), first, yielded, end)
        for role, first, yielded, end in _expected_ranges(dossier)
        if first < end
    }
    return dossier._replace(expected=expected)


def _reading(charter: Charter, lead: Lead | None) -> Reading | None:
    if lead is None or charter.terms.queue:
        return None
    if lead.step is Step.FAILED:
        seconds = format_seconds(lead.reading.conduct.gathers or 0)
        return replace(
            lead.reading, obstacle=Cause(TIMED_OUT, f"{charter.id.title} found no room for its gang in {seconds}")
        )
    return lead.reading


def _is_alike(former: Charter, charter: Charter) -> bool:
    """What the cluster has recorded counts only by way of the tenure."""
    return former is charter or (
        former.source == charter.source and replace(former.terms, recorded=charter.terms.recorded) == charter.terms
    )


def _phase(charter: Charter, crew: Crew, tenure: Tenure | None) -> Phase:
    job = charter.job
    if not charter.terms.queue:
        return Phase.FREE
    if job.outcome or charter.source.terminating:
        return Phase.FINISHED
    if tenure and tenure.grants and not tenure.stop:
        return Phase.ADMITTED
    held_back = job.suspended and not job.edited if job.suspendable else not crew.count(Presence.PENDING)
    return Phase.WAITING if held_back and not crew.count(Presence.PLACED, Presence.LEAVING) else Phase.STOPPING


def _refusal(dossier: Dossier) -> Cause | None:
    """Say why a waiting job cannot be admitted, whatever the quota."""
    terms, tenure = dossier.charter.terms, dossier.tenure
    if cause := terms.halt or terms.obstacle:
        return cause
    if tenure and tenure.ended and tenure.stop:
        return Cause(tenure.stop.ground.value, tenure.stop.message)
    return too_large() if sum(role.left for role in dossier.charter.job.roles) > MOST_EXPECTED else None


def _expected_ranges(dossier: Dossier) -> Iterator[tuple[Role, int, int, int]]:
    crew, roles, treatment = dossier.crew, dossier.charter.job.roles, dossier.treatment
    if dossier.phase is Phase.WAITING:
        # One pod is enough to carry the reason.
        yield from ((role, 0, 0, 1) for role in roles[:1]) if _refusal(dossier) else ((r, 0, 0, r.left) for r in roles)
    elif dossier.phase is Phase.ADMITTED:
        for role in (role for role in roles if role.name in treatment.grants):
            first = crew.count(Presence.PLACED, Presence.LEAVING, role=role.name)
            end = min(role.left, treatment.grants[role.name].count, MOST_EXPECTED)
            yield role, first, first + crew.count(Presence.PENDING, role=role.name, ours=True), end
    elif dossier.phase is Phase.FREE and not treatment.memberships[WHOLE].obstacle:
        if treatment.reading and treatment.reading.obstacle:
            return
        for role in (role for role in roles if role.later and role.name in treatment.memberships):
            # Where all its roles come later, any of its pods calls for them.
            fellows: list[str | None] = [other.name for other in roles if other.after == role.after and not other.later]
            if any(crew.count(Presence.PENDING, Presence.PLACED, role=name, ours=True) for name in fellows or [None]):
                first = crew.count(*ARRIVED, role=role.name)
                yield role, first, first, min(role.minimum, role.left)


def _expected_model(dossier: Dossier, role: Role, policy: Policy) -> Member:
    charter, treatment, tenure = dossier.charter, dossier.treatment, dossier.tenure
    source, terms, grant = charter.source, charter.terms, treatment.grants.get(role.name)
    requeued = tenure.stop.time if tenure and tenure.stop and tenure.stop.ground is Ground.NOT_READY else None
    label = {charter.kind.label: charter.id.name} if charter.kind.label and not charter.kind.name_of else {}
    pod = replace(
        role.template,
        labels={**role.template.labels, **label, **role.labels},
        created=requeued or source.created,
        priority=terms.implied_priority if terms.priority is None else terms.priority,
        requests=dossier.requests(role),
        expected=True,
    )
    membership = treatment.memberships[role.name]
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
    membership = with_annotators(Heritage.of([source]).below(pod), membership, treatment.queue, policy)
    if treatment.reading:
        pod, membership = treatment.reading.applied(pod, membership)
    return Member(pod, membership, dossier.key, terms.exchange.charges(pod.requests, grant))
