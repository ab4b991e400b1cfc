"""The index behind the list of workloads."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sortedcontainers import SortedDict

from moorage.core.insight.context import QueryContext
from moorage.core.insight.status import NOT_SERVED, OTHER_SCHEDULER, Status, status_of
from moorage.core.insight.targets import Target, key_of, target_of, traced_to
from moorage.core.model.objects import POD
from moorage.core.model.pod import KUBE_SCHEDULER
from moorage.core.policy import Policy
from moorage.core.state.cluster import CAUSE, JOB, ClusterState
from moorage.core.state.jobs import Reads


class Entry(NamedTuple):
    """A workload with its status."""

    target: Target
    status: Status


class WorkloadIndex:
    """Every workload with its status. It is updated from the change log of whichever state it is given."""

    def __init__(self) -> None:
        self._state = ClusterState()
        self._entries: SortedDict[str, Entry] = SortedDict()

    def entries(self, state: ClusterState, context: QueryContext) -> Iterable[Entry]:
        """Return the workloads of this state, by namespace, kind and name."""
        old, self._state = self._state, state
        if (changes := state.change_log.between(old.change_log)) is None:
            self._entries.clear()
            keys = {*state.jobs, *map(key_of, state.members.values())}
        else:
            pods = {key for kind, key in changes if kind in (POD.id, CAUSE)}
            members = filter(None, (each.members.get(key) for key in pods for each in (old, state)))
            keys = {*map(key_of, members), *(key for kind, key in changes if kind == JOB)}
            claims = filter(None, (each.ownerships.get(key) for key in pods for each in (old, state)))
            keys.update(job for claim in claims for job in _jobs_in(claim.reads, context.policy))
        for key in keys:
            if entry := self._entry(key, state, context):
                self._entries[key] = entry
            else:
                self._entries.pop(key, None)
        return self._entries.values()

    def _entry(self, key: str, state: ClusterState, context: QueryContext) -> Entry | None:
        target = target_of(key, state)
        if target is None or any(key_of(member) != key for member in target.members[:1]):
            return None
        if not target.members and target.source and any(traced_to(target.source, state)):
            # Its pods are listed under the group that they name.
            return None
        status = status_of(target, state, context)
        # Others' work is listed only where it waits for a scheduler that may not be there.
        unserved = status.cause.reason in (NOT_SERVED, OTHER_SCHEDULER) and (
            any(member.pod.scheduler != KUBE_SCHEDULER for member in target.members)
            or (status.cause.reason == NOT_SERVED and not _has_pods_elsewhere(target))
        )
        return Entry(target, status) if status.queue or unserved else None


def _has_pods_elsewhere(target: Target) -> bool:
    """The state does not trace another scheduler's pods to their job, so one that is not suspended may have some."""
    return bool(target.job_state and not target.job_state.resolved.job.suspended)


def _jobs_in(reads: Reads, policy: Policy) -> Iterator[str]:
    """Yield the keys of the jobs among the objects that a pod's ownership was resolved through."""
    kinds = policy.job_kinds
    return (key.replace("/", f"/{kinds[kind].name}/", 1) for kind, key in reads if kind in kinds and "/" in key)
