"""The admitted jobs that block admission until their pods are ready, as with Kueue's `blockAdmission`."""

from moorage.core.framework.jobs import Phase
from moorage.core.planning.cache.changes import Changes
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState


class UnreadyJobs:
    """Keeps their keys, so that no cycle has to look at every job."""

    def __init__(self) -> None:
        self._keys: set[str] = set()

    def block(self, job_state: JobState) -> bool:
        """Say whether this job may not be admitted yet."""
        return bool(self._keys) and _takes_turns(job_state)

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        blocked = bool(self._keys)
        self._keys -= changes.jobs
        self._keys.update(key for key in changes.jobs if (job_state := state.jobs.get(key)) and _blocks(job_state))
        changes.admission_unblocked = blocked and not self._keys


def _takes_turns(job_state: JobState) -> bool:
    readiness = job_state.resolved.terms.readiness
    return readiness is not None and readiness.blocks


def _blocks(job_state: JobState) -> bool:
    status = job_state.admission_status
    is_starting = status is not None and not (status.ready or status.awaits_checks)
    return job_state.phase is Phase.ADMITTED and is_starting and _takes_turns(job_state)
