"""Draws up a job's dossier: its phase, and the pods that are expected of it."""

from msgspec.structs import replace

from moorage.core.extensions.jobs import Phase
from moorage.core.jobs.charter import Charter
from moorage.core.jobs.crew import Crew, Presence
from moorage.core.jobs.dossier import Dossier
from moorage.core.jobs.expected import expected_pods
from moorage.core.jobs.gathering import TIMED_OUT, Lead, is_dissolved
from moorage.core.jobs.treatment import treatment_of
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import format_seconds
from moorage.core.model.reading import Reading
from moorage.core.model.stage import Step
from moorage.core.model.tenure import Tenure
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
        treatment, models = former.treatment, {slot: each.model for slot, each in former.expected.items()}
        if phase is Phase.WAITING and former.crew.stuck_in_the_way() != crew.stuck_in_the_way():
            models = {}
    else:
        treatment, models = treatment_of(charter, tenure, phase, policy, reading, dissolved=dissolved), {}
    dossier = Dossier(charter, crew, tenure, phase, treatment, {}, lead)
    return dossier._replace(expected=expected_pods(dossier, policy, models))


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
