"""What users take for one workload, as the state shows it: a job, or else a gang or a lone pod."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moorage.core.framework.jobs import Phase
from moorage.core.model.meta import Meta
from moorage.core.model.objects import POD
from moorage.core.model.workload import Member, MemberPhase
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase

DELETED, FAILED, SUCCEEDED = "Deleted", "Failed", "Succeeded"


def workload_view_key(member: Member | None) -> str | None:
    """Return the key of the `WorkloadView` that this member is in. None for another scheduler's pod."""
    return (member.job or member.workload_key) if member and member.membership else None


class WorkloadView(NamedTuple):
    """A read-only view of one workload in one state, for reports and traces. A job may have no pods yet."""

    key: str
    job_state: JobState | None
    workload_pods: WorkloadPods | None
    state: ClusterState

    @classmethod
    def of(cls, key: str, state: ClusterState) -> "WorkloadView":
        return cls(key, state.jobs.get(key), state.workloads.get(key), state)

    @property
    def exists(self) -> bool:
        return self.job_state is not None or self.workload_pods is not None

    @property
    def created(self) -> float:
        if self.job_state:
            return self.job_state.resolved.source.created
        assert self.workload_pods is not None
        return self.workload_pods.oldest[0]

    @property
    def uid(self) -> str:
        """Its job's uid, or its lone pod's. A gang of bare pods has none, and is told by its name and `created`."""
        if self.job_state:
            return self.job_state.resolved.source.uid
        first = next(self._members())
        return first.pod.uid if first.membership and first.membership.kind == "pod" else ""

    @property
    def queue(self) -> str:
        if self.job_state and self.job_state.resolved.terms.queue:
            return self.job_state.resolved.terms.queue
        return min(key.membership.queue for key in self.workload_pods.groups) if self.workload_pods else ""

    @property
    def annotations(self) -> Mapping[str, str]:
        """The annotations that have its `traceparent`: the job's own, a template's or the oldest pod's."""
        objects: list[Meta] = []
        if self.job_state:
            objects = [self.job_state.resolved.source, *(role.template for role in self.job_state.resolved.job.roles)]
        # An admitted job is traced from before it has pods.
        if not (self.job_state and self.job_state.resolved.terms.queue):
            pods = (member.pod for member in self._members() if "traceparent" in member.pod.annotations)
            objects += sorted(pods, key=lambda pod: (pod.created, pod.name))
        return next((each.annotations for each in objects if "traceparent" in each.annotations), {})

    @property
    def has_nodes(self) -> bool:
        if self.job_state:
            return self.job_state.pods.count(PodPhase.PLACED, PodPhase.LEAVING) > 0
        return bool(self.workload_pods and self.workload_pods.allocated)

    @property
    def under_way(self) -> bool:
        """Whether it has pods on nodes, or is admitted."""
        return self.has_nodes or bool(self.job_state and self.job_state.phase is Phase.ADMITTED)

    @property
    def untouched(self) -> bool:
        """Whether it shows no sign that any leader has dealt with it."""
        if self.under_way or (self.job_state and self.job_state.admission_status):
            return False
        pods = filter(None, (self.state.pods.get(member.pod.key) for member in self._members()))
        return not any(pod.node or (pod.reported and not pod.gates) for pod in pods)

    @property
    def running_since(self) -> float | None:
        if not self.has_nodes:
            return None
        pods = (self.state.pods.get(member.pod.key) for member in self._members())
        return min((pod.started for pod in pods if pod and pod.started), default=None)

    @property
    def queued_since(self) -> float | None:
        if self.under_way:
            return None
        admission_status = self.job_state and self.job_state.admission_status
        return admission_status.stop.time if admission_status and admission_status.stop else self.created

    @property
    def outcome(self) -> str:
        """Succeeded, Failed or Deleted, and empty until then."""
        if not self.exists:
            return DELETED
        if self.job_state:
            resolved = self.job_state.resolved
            if resolved.job.outcome or resolved.source.owners[0].kind != POD.name or self.workload_pods is None:
                return resolved.job.outcome
        assert self.workload_pods is not None
        if self.workload_pods.allocated or not all(member.pod.finished for member in self._members()):
            return ""
        return FAILED if any(self.workload_pods.having(MemberPhase.OUT)) else SUCCEEDED

    def _members(self) -> Iterator[Member]:
        """Yield its members. Those that may have succeeded come last, so that a search for a live one is short."""
        groups = self.workload_pods.groups.items() if self.workload_pods else ()
        for _, group in sorted(groups, key=lambda item: item[0].phase is MemberPhase.STARTED):
            yield from group.values()
