"""How decisions and sightings change a job's tenure."""

from msgspec.structs import replace

from moorage.core.events import Admit, Evict
from moorage.core.jobs.charter import Charter
from moorage.core.jobs.dossier import Dossier
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause
from moorage.core.model.resources import Resources
from moorage.core.model.tenure import Ground, Stop, Tenure
from moorage.core.model.terms import Readiness
from moorage.core.reasons import STOPPING

OUT_OF_SYNC = "OutOfSync"

_USUAL = Readiness(0, 0)
# Two to the power of more would only overflow.
_MOST_DOUBLINGS = 32


def admitted(dossier: Dossier, admit: Admit, time: float) -> Tenure:
    past = dossier.tenure or Tenure(uid="")
    return Tenure(
        uid=dossier.charter.source.uid,
        queue=dossier.charter.terms.queue,
        grants=admit.grants,
        sizes={role.name: dict(role.template.requests) for role in dossier.charter.job.roles},
        since=time,
        spent=past.spent,
        setbacks=past.setbacks,
    )


def halt_of(dossier: Dossier) -> Cause | None:
    """Say why an admitted job must stop, whatever the time."""
    charter, grants = dossier.charter, dossier.treatment.grants
    for role in () if charter.terms.halt else charter.job.roles:
        granted = grants[role.name].count if role.name in grants else 0
        # One that was admitted in part shrinks only as it is resumed.
        if role.left > granted and not (charter.job.suspended and role.name in charter.terms.least):
            return Cause(OUT_OF_SYNC, f"it was admitted with {granted} pod(s) of {role.name}, and has {role.left}")
        size = dossier.tenure.sizes.get(role.name) if dossier.tenure else None
        if size and (grown := _grown(charter, role, size)):
            return Cause(OUT_OF_SYNC, f"the pods of {role.name} ask for more {min(grown)} than it was admitted with")
    if charter.job.suspended and not charter.terms.halt and (old := dossier.crew.stuck_in_the_way()):
        return Cause(STOPPING, f"its old pod {old[0]} is still there")
    return charter.terms.halt


def _grown(charter: Charter, role: Role, admitted: Resources) -> list[str]:
    """Name the resources of which the role's pods now ask for more than they were admitted with."""
    wanted = role.template.requests
    grown = [name for name, amount in wanted.items() if amount > admitted.get(name, 0)]
    if not charter.id.part:
        return grown
    # A rolling update replaces one part at a time, and a part keeps its old pods until it is its turn.
    if role.later and any(charter.unplaced.get(other.name) for other in charter.job.roles if not other.later):
        # Its turn has come, and these pods will follow.
        return grown
    new_pods = charter.unplaced.get(role.name, ())
    return [name for name in grown if any(requests.get(name, 0) >= wanted[name] for requests in new_pods)]


def stopped(dossier: Dossier, evict: Evict, rival: str, time: float) -> Tenure:
    assert dossier.tenure is not None
    tenure, halt = dossier.tenure, halt_of(dossier) if evict.ground is Ground.HALTED else None
    reason = halt.reason if halt else ""
    stop = Stop(
        ground=evict.ground, time=time, message=evict.message, reason=reason, rival=rival, borrowing=evict.borrowing
    )
    tenure = replace(
        tenure, stop=stop, spent=tenure.spent + time - tenure.since, ended=evict.ground is Ground.TIME_LIMIT
    )
    if evict.ground is not Ground.NOT_READY and reason != OUT_OF_SYNC:
        return tenure
    readiness = dossier.charter.terms.readiness or _USUAL
    if not reason and readiness.retries is not None and tenure.setbacks >= readiness.retries:
        return replace(tenure, ended=True)
    # A job that is resized once loses no time. One that somebody keeps resizing back does.
    pause = 0 if reason and not tenure.setbacks else readiness.backoff * 2 ** min(tenure.setbacks, _MOST_DOUBLINGS)
    return replace(tenure, setbacks=tenure.setbacks + 1, not_before=time + min(pause, readiness.longest))


def sighted(tenure: Tenure, charter: Charter, time: float) -> Tenure:
    """Return the same one where the job shows nothing new."""
    if tenure.ended and charter.terms.halt:
        return replace(tenure, ended=False, spent=0.0, setbacks=0, not_before=0.0)
    ready = charter.job.ready and not charter.job.suspended
    if tenure.grants and not tenure.stop and tenure.ready != ready and not charter.job.outcome:
        return replace(tenure, ready=ready, ready_changed=time)
    return tenure
