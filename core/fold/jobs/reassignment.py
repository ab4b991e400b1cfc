"""Folds the decision `Reassign`, which changes where an admitted job's missing pods are to run."""

from msgspec.structs import replace

from moorage.core.events import Reassign
from moorage.core.fold.jobs.index import place_expected, update_job
from moorage.core.framework.jobs import Phase
from moorage.core.policy import Policy
from moorage.core.state.cluster import JOB, ClusterState


def reassign_job(state: ClusterState, reassign: Reassign, policy: Policy) -> ClusterState:
    job_state = state.jobs.get(reassign.workload)
    if not (job_state and job_state.phase is Phase.ADMITTED and (status := job_state.admission_status)):
        return state
    revised = replace(status, grants=reassign.grants or status.grants, unhealthy=reassign.unhealthy)
    since = state.time if status.lacks_nodes_since is None else status.lacks_nodes_since
    revised = replace(revised, lacks_nodes_since=since if revised.unhealthy or revised.awaits_domains else None)
    if revised != status:
        state = replace(state, admission_statuses=state.admission_statuses.insert(job_state.key, revised))
        state = update_job(state, job_state.resolved.id, policy)
    for place in reassign.places:
        state = place_expected(state, place, place.node or None, policy)
    return replace(state, change_log=state.change_log.then(JOB, job_state.key))
